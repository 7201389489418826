// From the arguments of a C ABI to products. For launchers.
#pragma once

#include <aiter_lite/products.h>

#include "arena.h"
#include "prepare.h"

namespace products {

constexpr i64 kMostLength = 1 << 30;

template <class Element>
Scaled<Element> scaled(const void* data, const void* scale, const i64* layout) {
  return {static_cast<const Element*>(data),      scale,
          layout[AL_LAYOUT_EXPERT_STRIDE],        layout[AL_LAYOUT_ROW_STRIDE],
          layout[AL_LAYOUT_COLUMN_STRIDE],        layout[AL_LAYOUT_SCALE_EXPERT_STRIDE],
          layout[AL_LAYOUT_SCALE_ROW_STRIDE],     layout[AL_LAYOUT_SCALE_COLUMN_STRIDE],
          int(layout[AL_LAYOUT_SCALE_ROW_SHIFT]), int(layout[AL_LAYOUT_SCALE_COLUMN_SHIFT]),
          bool(layout[AL_LAYOUT_FNUZ]),           bool(layout[AL_LAYOUT_E8M0])};
}

template <class Element>
bool has_scales(const Scaled<Element>& m, int least_shift) {
  return m.scale && u32(m.row_shift) < 32 && m.column_shift >= least_shift && m.column_shift < 32;
}

// An empty array's pointer may be null, as torch's is.
inline bool is_valid(const Product& p, i64 matrices = 1) {
  if (p.k == 0 || p.outputs == 0 || matrices == 0) return true;
  if (!p.weight.data || !p.x.data || (p.order && kKind != kInt4)) return false;
  if ((p.silu && sizeof(InputElement) != 2) || (kKind == kW8a8 && !has_scales(p.x, 5))) return false;
  if (kKind == kInt4) return has_scales(p.weight, 5) && p.weight.column == 1 && p.weight.scale_column == kInt4ScaleRows;
  return !kScaled || has_scales(p.weight, 7);
}

inline bool are_lengths(i64 a, i64 b) { return a >= 0 && a <= kMostLength && b >= 0 && b <= kMostLength; }

// Whether a tile's 32-bit offsets reach every element of a matrix.
inline bool in_reach(i64 rows, i64 row_stride, i64 columns, i64 column_stride) {
  return double(rows) * __builtin_llabs(row_stride) + double(columns) * __builtin_llabs(column_stride) < 0x1p31;
}

// Whether its rows are made of aligned vectors of 16 bytes.
template <class Element>
bool has_vectors(const Scaled<Element>& m, i64 rows, i64 k) {
  constexpr i64 kBytes = sizeof(Element);
  return m.column == 1 && (reinterpret_cast<al::u64>(m.data) | (m.expert | m.row) * kBytes) % 16 == 0 &&
         in_reach(rows, m.row * kBytes / 16, k, 1);
}

// The arguments of al_linear and al_gemm. False if they are not valid.
inline bool read_linear(Product& p, i64 outputs, i64 k, void* out, const i64* out_strides, int out_is_float32,
                        const void* x, const void* x_scale, const i64* x_layout, const void* weight,
                        const void* weight_scale, const i64* weight_layout, const i32* order, const void* bias,
                        const i64* bias_strides, int bias_is_float32, const void* gate, i64 gate_stride,
                        int gate_is_float32, int silu) {
  p.weight = scaled<WeightElement>(weight, weight_scale, weight_layout);
  p.x = scaled<InputElement>(x, x_scale, x_layout);
  p.order = order, p.outputs = outputs, p.k = k, p.silu = silu, p.slots_per_input = 1;
  p.out = table(out, out_strides, out_is_float32), p.bias = table(bias, bias_strides, bias_is_float32);
  p.gate = {const_cast<void*>(gate), gate ? gate_stride : 0, 0, bool(gate_is_float32)};
  return out && is_valid(p);
}

// Keeps `count` tokens of a product with no experts, from `first` on.
inline void keep_tokens(Product& p, i64 first, int count) {
  p.slots = count, p.x.data += first * p.x.row;
  p.x.scale = static_cast<const char*>(p.x.scale) + first * p.x.scale_row * (p.x.e8m0 ? 1 : 4);
  p.out = from_row(p.out, first), p.bias = from_row(p.bias, first), p.gate = from_row(p.gate, first);
}

}  // namespace products
