// The packed form of 4-bit weights. docs/linear.md describes it.
#pragma once

#include <al/kernel.h>

namespace products {

constexpr int kInt4Block = 128;     // columns whose words are interleaved; a row is padded to whole blocks
constexpr int kInt4ScaleRows = 16;  // rows whose scales for one group lie together

#ifdef AL_KERNEL_PASS

// An int4 group's word is its fp32 scale, with the zero point in the five lowest bits.
AL_DEVICE float int4_scale(al::u32 word) { return al::bit_cast<float>(word & ~31u); }
AL_DEVICE float int4_zero_plus_16(al::u32 word) {
  return al::bit_cast<float>((word & 31) | 0x4b000000) - (0x1p23f - 16);
}

// Its five lowest bits are left for the zero point.
AL_DEVICE al::u32 int4_scale_bits(float scale) {
  return (al::bit_cast<al::u32>(scale) + (__builtin_fabsf(scale) < __builtin_inff() ? 16 : 0)) & ~31u;
}

#endif

}  // namespace products
