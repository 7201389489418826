// Reading a product's operands and their scales.
#pragma once

#include <al/decode.h>
#include <al/math.h>

#include "product.h"

namespace products {

// From an expert's first scale to the first of this row. Each is 32 bits: fp32, or an int4 group's word.
AL_DEVICE i64 scale_offset(const Product& p, u32 row) {
  const auto& w = p.weight;
  return kKind == kInt4 ? row / kInt4ScaleRows * w.scale_row + row % kInt4ScaleRows
                        : (row >> w.row_shift) * w.scale_row;
}

AL_DEVICE const u32* weight_scales(const Product& p, int expert, int row, int column = 0) {
  const auto& w = p.weight;
  return static_cast<const u32*>(w.scale) + expert * w.scale_expert + scale_offset(p, row) +
         (column >> w.column_shift) * w.scale_column;
}

AL_DEVICE const WeightElement* weight_row(const Product& p, int expert, int row) {
  return p.weight.data + expert * p.weight.expert + row * p.weight.row;
}

// Both roundings are those of the unfused sequence.
template <class Floats>
AL_DEVICE al::Pack<T, al::kLength<Floats>> silu_multiply(Floats gate, Floats up) {
  return al::narrow<T>(al::round_to<T>(al::silu(gate)) * up);
}

template <class Element>
AL_DEVICE float input_scale(const Scaled<Element>& x, i64 row, int column) {
  const i64 at = row * x.scale_row + (column >> x.column_shift) * x.scale_column;
  if (!x.e8m0) return static_cast<const float*>(x.scale)[at];
  const u32 code = static_cast<const u8*>(x.scale)[at];
  return al::bit_cast<float>(al::max(code << 23, 1u << 22) + ((code + 1) >> 8));  // 0 is 2^-127, and 255 is NaN
}

// Columns from `column` on of a row of x, in any layout. N divides `column`.
template <int N, class Element>
AL_DEVICE al::Vec<float, N> read_input(const Product& p, const Scaled<Element>& x, i64 row, int column) {
  const Element* from = x.data + row * x.row + column * x.column;
  const auto half = [&](int which) { return al::load_any<N>(from + which * p.k * x.column, x.column, p.k - column); };
  if constexpr (kKind == kW8a8) {
    const float scale = input_scale(x, row, column);
    return al::decode_e4m3(half(0), x.fnuz) * scale;  // loaded last: on gfx1030, clang 22 fails if it crosses a branch
  } else {
    const auto first = al::widen(half(0));
    return kKind != kFloat32 && p.silu ? al::widen(silu_multiply(first, al::widen(half(1)))) : first;
  }
}

// The value that meets one column of an expert's weight. An order that points outside x gives zero.
AL_DEVICE float read_ordered(const Product& p, int expert, i64 row, int column) {
  if (kKind == kInt4 && p.order) column = p.order[i64(expert) * p.k + column];
  return u32(column) < u32(p.k) ? read_input<1>(p, p.x, row, column)[0] : 0.0f;
}

#ifndef AL_CPU

// Where the hardware's fp8 is fnuz, e4m3fn codes are turned into those of half their values.
constexpr bool kHalvesCodes = al::kNativeFp8 == al::Format::kE4m3fnuz;

AL_DEVICE u32 native_codes(u32 codes, bool fnuz) { return kHalvesCodes && !fnuz ? al::halved_as_fnuz(codes) : codes; }

// 16 + the zero point of an int4 group's word, twice. It may be 32, which carries into the exponent.
AL_DEVICE u32 int4_zero_pair(u32 word) { return (word & 31) * (0x10001u << al::kNibblePlace<T>)+al::kSixteens<T>; }

// What makes up for halved codes.
AL_DEVICE float native_factor(const Product& p) {
  return (kHalvesCodes && kFp8Weight && !p.weight.fnuz ? 2 : 1) * (kHalvesCodes && kKind == kW8a8 && !p.x.fnuz ? 2 : 1);
}

#endif

}  // namespace products
