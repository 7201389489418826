// Dot products of 16-bit floats, summed in fp32.
#pragma once

#include <al/memory.h>
#include <al/reduce.h>

namespace al {

#if defined(AL_GFX) && AL_GFX_ID < 0x1250 &&                                                  \
    (AL_GFX_ID == 0x906 || AL_GFX_ID == 0x908 || AL_GFX_ID == 0x90a || AL_GFX_ID >= 0x1030 || \
     (AL_GFX == 9 && AL_GFX_ID >= 0x940))
#define AL_DOT_F16 1
#else
#define AL_DOT_F16 0
#endif
#if AL_DOT_F16 && (AL_GFX_ID == 0x950 || AL_GFX >= 11)
#define AL_DOT_BF16 1
#else
#define AL_DOT_BF16 0
#endif

// Whether dot() is an instruction for each pair. AMD's may take subnormal operands for zero.
template <class T>
constexpr bool kHasDot = kSame<T, f16> ? AL_DOT_F16 : kSame<T, bf16> && AL_DOT_BF16;

// sum + a[0] * b[0] + ... + a[N - 1] * b[N - 1], for an even N.
template <class T, int N>
AL_DEVICE float dot(float sum, Pack<T, N> a, Pack<T, N> b) {
  if constexpr (kHasDot<T>) {
    [[maybe_unused]] const auto x = bit_cast<Vec<u32, N / 2>>(a), y = bit_cast<Vec<u32, N / 2>>(b);
    AL_UNROLL
    for (int i = 0; i < N / 2; ++i) {
#if AL_DOT_F16
      using Halves = Vec<_Float16, 2>;
      const u32 left = x[i], right = y[i];
      if (kSame<T, f16>) sum = __builtin_amdgcn_fdot2(bit_cast<Halves>(left), bit_cast<Halves>(right), sum, false);
#endif
#if AL_DOT_BF16
      using Bits = Vec<short, 2>;
      if (kSame<T, bf16>)
        sum = __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Bits>(left), bit_cast<Bits>(right), sum, false);
#endif
    }
    return sum;
  } else if constexpr (kGpu) {
    const auto x = widen(a), y = widen(b);
    AL_UNROLL
    for (int i = 0; i < N; ++i) sum += x[i] * y[i];
    return sum;
  } else {
    return sum + vector_reduce(Sum{}, widen(a) * widen(b));
  }
}

#if defined(AL_CPU) && defined(__AVX512F__)
#define AL_DOT_PAIRS 1

// AVX512-BF16 is in no ISA level, so it is asked for at run time.
AL_DEVICE bool has_dot_pairs() { return __builtin_cpu_supports("avx512bf16"); }

// Adds the products of two neighbouring elements to each sum. It takes subnormal numbers for zero.
AL_DEVICE Vec<float, 16> dot_pairs(Vec<float, 16> sums, Pack<bf16, 32> a, Pack<bf16, 32> b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a.image), "v"(b.image));
  return sums;
}

// The lowest 6 bits of each half of a word, less 32.
AL_DEVICE Pack<bf16, 32> pairs_less_32(Vec<u32, 16> words) {
  static constexpr auto kTable = [] {
    Elements<u16, 64> table = {};
    for (int i = 0; i < 64; ++i) table.at[i] = __builtin_bit_cast(u32, i - 32.0f) >> 16;
    return table;
  }();
  asm("vpermi2w %2, %1, %0"
      : "+v"(words)
      : "v"(arch::load<Vec<u32, 16>>(kTable.at)), "v"(arch::load<Vec<u32, 16>>(kTable.at + 32)));
  return bit_cast<Pack<bf16, 32>>(words);
}
#endif

}  // namespace al
