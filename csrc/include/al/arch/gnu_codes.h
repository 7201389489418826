// Packing of codes for clang and g++, and AMD's convert instructions. See codes.h.
#pragma once

namespace al::arch {

template <int N>
AL_DEVICE Vec<u8, N> low_bytes(Vec<u32, N> words) {
#if defined(AL_CPU) && defined(__AVX512F__)
  if constexpr (N == 8 || N == 16) {  // g++ would take words that were floats one at a time
    Vec<u8, 16> bytes;
    asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(words));
    return load<Vec<u8, N>>(&bytes);
  }
#endif
  if constexpr (kGpu || kSimdFloats == 16) {
    return __builtin_convertvector(words, Vec<u8, N>);
  } else {  // g++ does the two halvings well, and the whole step one element at a time
    return __builtin_convertvector(__builtin_convertvector(words, Vec<u16, N>), Vec<u8, N>);
  }
}

// Each nibble is the top bit of `signs` and the low three bits of `words`.
template <int N>
AL_DEVICE Vec<u8, N / 2> nibbles(Vec<u32, N> words, Vec<u32, N> signs) {
  const auto pairs = bit_cast<Vec<u16, N / 2>>(low_bytes<N>((words & 7) | (signs >> 28 & 8)));
  return __builtin_convertvector(pairs | pairs >> 4, Vec<u8, N / 2>);
}

#ifdef AL_GFX

// The first CDNA3 parts have fnuz in hardware, and later ones the OCP formats.
constexpr bool kHasFnuz = AL_GFX_ID >= 0x940 && AL_GFX_ID < 0x950;
#if AL_GFX_ID == 0x950 || AL_GFX_ID >= 0x1250
#define AL_GFX_FP4 1
#else
#define AL_GFX_FP4 0
#endif

template <Format F>
constexpr bool kEncodes = F == Format::kE4m3fnuz ? kHasFnuz
                          : F == Format::kE4m3fn ? AL_GFX_ID == 0x950 || AL_GFX >= 12
                                                 : F == Format::kE2m1 && AL_GFX_FP4;

template <Format F, int N>
AL_DEVICE Vec<u8, N / codes_per_byte(F)> encode(Vec<float, N> value, float factor) {
  static_assert(N == 4 || N == 8);
  value *= factor;
  Vec<u32, N / 4> words = {};
  if constexpr (F == Format::kE2m1) {
#if AL_GFX_ID == 0x950
    words[0] = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(words[0], value[0], value[1], 1.0f, 0);
    words[0] = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(words[0], value[2], value[3], 1.0f, 1);
    if constexpr (N == 8) {
      words[0] = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(words[0], value[4], value[5], 1.0f, 2);
      words[0] = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(words[0], value[6], value[7], 1.0f, 3);
    }
#elif AL_GFX_FP4
    const Vec<float, 8> eight = {value[0],     value[1],     value[2],     value[3],
                                 value[4 % N], value[5 % N], value[6 % N], value[7 % N]};
    words[0] = __builtin_amdgcn_cvt_scalef32_pk8_fp4_f32(eight, 1.0f);
#endif
    if constexpr (N == 8) {
      return bit_cast<Vec<u8, 4>>(words[0]);
    } else {
      return bit_cast<Vec<u8, 2>>(u16(words[0]));
    }
  } else {
#if (AL_GFX == 9 && AL_GFX_ID >= 0x940) || AL_GFX >= 12
    // The instruction does not saturate, and a value may be a rounding error above the largest.
    constexpr float kLargest = largest_value(F);
    AL_UNROLL
    for (int i = 0; i < N; ++i) value[i] = __builtin_amdgcn_fmed3f(value[i], -kLargest, kLargest);
    AL_UNROLL
    for (int i = 0; i < N; i += 4) {
      const int low = __builtin_amdgcn_cvt_pk_fp8_f32(value[i], value[i + 1], 0, false);
      words[i / 4] = __builtin_amdgcn_cvt_pk_fp8_f32(value[i + 2], value[i + 3], low, true);
    }
#endif
    return bit_cast<Vec<u8, N>>(words);
  }
}

#else

template <Format>
constexpr bool kEncodes = false;
template <Format F, int N>
Vec<u8, N / codes_per_byte(F)> encode(Vec<float, N>, float);

#endif

}  // namespace al::arch
