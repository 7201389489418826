// The dot and matrix instructions, with the layouts of AMD's matrix instruction calculator. Products are summed in
// double precision and rounded once; the hardware's order and rounding are not documented.
#pragma once

#include "math_builtins.h"

#pragma GCC diagnostic ignored "-Wpsabi"  // kernels are built for the same ISA as this file

namespace al::sim {

inline float value_of(short brain) { return __builtin_bit_cast(float, u32(u16(brain)) << 16); }

// gfx90a takes subnormal operands for zero.
inline float value_of(_Float16 half) {
  const float value = half;
  return AL_GFX_ID == 0x90a && __builtin_fabsf(value) < 0x1p-14f ? 0 : value;
}

template <class Pair>
float dot2(Pair a, Pair b, float c, bool clamp) {
  if (clamp) fail("the simulator has no dot product with a clamp");
  return double(value_of(a[0])) * value_of(b[0]) + double(value_of(a[1])) * value_of(b[1]) + c;
}

// These widen a lane's operand, and return how many elements it has.
template <class Halves>
int widen(const Halves& operand, float* to) {
  for (unsigned e = 0; e < sizeof operand / 2; ++e) to[e] = value_of(operand[e]);
  return sizeof operand / 2;
}

inline int widen(Single operand, float* to) { return *to = operand, 1; }

inline int widen(Codes codes, float* to) {
  for (int e = 0; e < 8; ++e) to[e] = from_fp8(codes >> 8 * e & 255);
  return 8;
}

inline int widen(Codes2 codes, float* to) { return widen(__builtin_bit_cast(Codes, codes), to); }

// Lane l holds row l % 16 of A and column l % 16 of B and D. A and B order the depth alike, so that order is left out.
template <class Operand, class Floats>
void multiply(const char* name, const Operand& a, const Operand& b, Floats& sums, bool modified = false) {
  constexpr int kSums = sizeof sums / 4;
  Lane& own = *session.lane;
  const int n = own.index % kWaveLanes, group = n / 16;
  const Lane* const wave = &own - n;
  if (modified) fail("the simulator has no %s with modifiers", name);
  const int elements = (widen(a, own.operands[0]), widen(b, own.operands[1]));
  u32 unused;
  if (!exchange(name, 0, 0, (n + 1) % kWaveLanes, unused)) fail("%s needs every lane of the wave", name);
  if (AL_GFX == 11 && memcmp(own.operands, wave[n % 16].operands, sizeof own.operands)) {
    fail("%s needs the same A and B in lanes %d and %d", name, n % 16, n);
  }
  for (int s = 0; s < kSums; ++s) {
    const int row = AL_GFX == 11 ? 2 * s + group : kSums * group + s;
    double sum = sums[s];
    for (int first = 0; first < (AL_GFX == 11 ? 16 : kWaveLanes); first += 16) {
      const float *left = wave[first + row].operands[0], *right = wave[first + n % 16].operands[1];
      for (int e = 0; e < elements; ++e) sum += double(left[e]) * right[e];
    }
    sums[s] = sum;
  }
  exchange(name, 1, 0, n, unused);  // so that no lane overwrites operands that another has yet to read
}

}  // namespace al::sim

using namespace al::sim;

float __builtin_amdgcn_fdot2(Halves2 a, Halves2 b, float c, bool clamp) { return dot2(a, b, c, clamp); }
float __builtin_amdgcn_fdot2_f32_bf16(Shorts2 a, Shorts2 b, float c, bool clamp) { return dot2(a, b, c, clamp); }

#define AL_DEFINE(form, name, Operand, modified) \
  form(name, Operand) {                          \
    auto sums = c;                               \
    multiply(#name, a, b, sums, modified);       \
    return sums;                                 \
  }
#if AL_GFX == 9
AL_DEFINE(AL_SIM_MFMA, 16x16x16f16, Halves4, cbsz || abid || blgp)
AL_DEFINE(AL_SIM_MFMA, 16x16x16bf16_1k, Shorts4, cbsz || abid || blgp)
AL_DEFINE(AL_SIM_MFMA, 16x16x4f32, Single, cbsz || abid || blgp)
AL_DEFINE(AL_SIM_MFMA, 16x16x32_fp8_fp8, Codes, cbsz || abid || blgp)
AL_DEFINE(AL_SIM_MFMA, 16x16x32_f16, Halves8, cbsz || abid || blgp)
AL_DEFINE(AL_SIM_MFMA, 16x16x32_bf16, Shorts8, cbsz || abid || blgp)
#elif AL_GFX_ID >= 0x1250
AL_DEFINE(AL_SIM_WMMA32, 16x16x32_f16, Halves16, negate_a || negate_b || c_mode)
AL_DEFINE(AL_SIM_WMMA32, 16x16x32_bf16, Shorts16, negate_a || negate_b || c_mode)
#elif AL_GFX == 12
AL_DEFINE(AL_SIM_WMMA, 16x16x16_f16_w32_gfx12, Halves8, false)
AL_DEFINE(AL_SIM_WMMA, 16x16x16_bf16_w32_gfx12, Shorts8, false)
AL_DEFINE(AL_SIM_WMMA, 16x16x16_fp8_fp8_w32_gfx12, Codes2, false)
#elif AL_GFX == 11
AL_DEFINE(AL_SIM_WMMA, 16x16x16_f16_w32, Halves16, false)
AL_DEFINE(AL_SIM_WMMA, 16x16x16_bf16_w32, Shorts16, false)
#endif
