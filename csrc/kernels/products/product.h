// A product of x and a weight, as the kernels and launchers of skinny_gemm and gemm see it.
#pragma once

#include <al/formats.h>

#include "../experts/activation.h"
#include "../experts/routing.h"
#include "int4_layout.h"

namespace products {

using al::i32;
using al::i64;
using al::u32;
using al::u64;
using al::u8;

enum Kind { kDense, kFp8, kW8a8, kInt4, kFloat32 };

using T = AL_DTYPE;
constexpr Kind kKind = Kind(AL_WEIGHT);
constexpr bool kFp8Weight = kKind == kFp8 || kKind == kW8a8;
constexpr bool kScaled = kFp8Weight || kKind == kInt4;
using InputElement = al::Pick<kKind == kW8a8, u8, al::Pick<kKind == kFloat32, float, T>>;
using WeightElement = al::Pick<kKind == kInt4, u32, al::Pick<kFp8Weight, u8, InputElement>>;
// What a GPU's instructions multiply. With fp8 on both sides that is fp16, which the hardware converts to.
using Half = al::Pick<kKind == kW8a8, al::f16, T>;

// An operand and its scales. Strides count elements.
template <class Element>
struct Scaled {
  const Element* data;
  const void* scale;
  i64 expert, row, column;
  i64 scale_expert, scale_row, scale_column;
  int row_shift, column_shift;
  bool fnuz, e8m0;
};

// Slots of x by the weight, or each by that of its expert. Without experts a slot is a token.
struct Product {
  Scaled<WeightElement> weight;
  Scaled<InputElement> x;
  const i32* order;  // [experts, k], or null
  int slots, outputs, k;
  bool silu;

  experts::Choices choices;  // with no ids if there are no experts
  u32 slots_per_input;       // slot s reads row s / slots_per_input of x

  Table out, bias, gate;  // T or fp32
  bool gated;             // the rows are gates and then ups, and out has their SwiGLU
  experts::Activation activation;
};

// Whether the GPU's convert instruction can read the fp8 codes.
inline bool has_native_codes(const Product& p) {
  return !kFp8Weight || !(p.weight.fnuz || p.x.fnuz) || al::kNativeFp8 == al::Format::kE4m3fnuz;
}

}  // namespace products
