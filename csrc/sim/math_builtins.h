// The builtins that work on one lane's values, after AMD's ISA manuals, in the mode that a kernel starts in: round to
// nearest even, with FP16_OVFL clear. Where a manual allows two readings, this takes the one that fewer kernels pass.
#pragma once

#include "machine.h"

namespace al::sim {

inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

// The code of a finite magnitude in a small float format, rounded to nearest even.
inline u32 encode(double magnitude, int mantissa_bits, int bias) {
  const int exponent = max(int(__builtin_bit_cast(u64, magnitude) >> 52) - 1023, 1 - bias);
  const u32 steps = __builtin_rint(__builtin_ldexp(magnitude, mantissa_bits - exponent));
  return ((exponent + bias - 1) << mantissa_bits) + steps;  // a carry out of the mantissa raises the exponent
}

// It does not saturate: NaN, infinity and whatever is "greater than max FP8 magnitude" give NaN.
inline u32 to_fp8(float x) {
  const u32 sign = __builtin_signbit(x) ? 0x80 : 0;
  const float magnitude = __builtin_fabsf(x);
  if (AL_GFX_ID >= 0x950) return sign | (magnitude <= 448 ? encode(magnitude, 3, 7) : 0x7f);  // e4m3fn
  if (!(magnitude <= 240)) return 0x80;                                                       // e4m3fnuz
  const u32 code = encode(magnitude, 3, 8);
  return code ? sign | code : 0;
}

inline float from_fp8(int code) {
  constexpr bool kFn = AL_GFX_ID >= 0x950;
  if (kFn ? (code & 0x7f) == 0x7f : code == 0x80) return __builtin_nanf("");
  const int exponent = code >> 3 & 15, steps = (code & 7) + (exponent ? 8 : 0);
  return __builtin_ldexpf(code & 0x80 ? -float(steps) : steps, max(exponent, 1) - (kFn ? 10 : 11));
}

// Only the scale's exponent field counts, as an e8m0. e2m1 has no NaN or infinity, and saturates.
inline u32 to_fp4(float x, float scale) {
  const int exponent = __builtin_bit_cast(u32, scale) >> 23 & 255;
  const double magnitude = __builtin_ldexp(__builtin_fabs(x), 127 - exponent);
  return (__builtin_signbit(x) ? 8 : 0) | (magnitude < 6 && exponent < 255 ? encode(magnitude, 1, 1) : 7);
}

}  // namespace al::sim

using namespace al::sim;

// The hardware is within 1 ulp of these three.
float __builtin_amdgcn_rsqf(float x) { return 1 / __builtin_sqrt(flushed(x)); }
float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }
float __builtin_amdgcn_exp2f(float x) { return flushed(__builtin_exp2f(x)); }

float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (a != a || b != b || c != c) return __builtin_fminf(__builtin_fminf(a, b), c);
  const auto larger = [](float x, float y) { return x > y || (x == y && !__builtin_signbit(x)) ? x : y; };
  const float largest = larger(larger(a, b), c);
  return largest == a ? larger(b, c) : largest == b ? larger(a, c) : larger(a, b);
}

unsigned __builtin_amdgcn_sad_u8(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += __builtin_abs(int(a >> shift & 255) - int(b >> shift & 255));
  return sum;
}

unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  const al::u64 bytes = al::u64(high) << 32 | low;
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned select = selectors >> shift & 255;
    unsigned byte = select == 12 ? 0 : 255;
    if (select < 12) byte = select < 8 ? bytes >> select * 8 & 255 : (bytes >> ((select - 8) * 16 + 15) & 1) * 255;
    result |= byte << shift;
  }
  return result;
}

int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high_half) {
  const int shift = high_half ? 16 : 0;
  return (old & ~(0xffffu << shift)) | (to_fp8(first) | to_fp8(second) << 8) << shift;
}

Floats2 __builtin_amdgcn_cvt_pk_f32_fp8(int word, bool high_half) {
  const int codes = high_half ? word >> 16 : word;
  return Floats2{from_fp8(codes & 255), from_fp8(codes >> 8 & 255)};
}

unsigned __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(unsigned old, float first, float second, float scale, int byte) {
  if (byte & ~3) fail("cvt_scalef32_pk_fp4_f32 writes byte 0 to 3, got %d", byte);
  return (old & ~(0xffu << byte * 8)) | (to_fp4(first, scale) | to_fp4(second, scale) << 4) << byte * 8;
}

// Descriptions of gfx1250 differ on whether the rest of the scale counts, so a scale for which it matters is refused.
unsigned __builtin_amdgcn_cvt_scalef32_pk8_fp4_f32(const Floats8& values, float scale) {
  const auto bits = __builtin_bit_cast(al::u32, scale);
  if (scale == scale && scale != 0x1p-127f && (bits == 0 || bits & 0x807fffff)) {
    fail("cvt_scalef32_pk8_fp4_f32 needs a power of two from 2^-127 up as its scale, got %g", scale);
  }
  unsigned result = 0;
  for (int i = 0; i < 8; ++i) result |= to_fp4(values[i], scale) << i * 4;
  return result;
}
