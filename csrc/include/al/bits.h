// A GPU's instructions on the bytes, bits and pairs of fp16 in a word.
#pragma once

#include <al/convert.h>

#ifndef AL_CPU

namespace al {

// Four of the eight bytes of two words, by their numbers.
AL_DEVICE u32 pick_bytes(u32 low, u32 high, u32 a, u32 b, u32 c, u32 d) {
#ifdef AL_SM
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(a | b << 4 | c << 8 | d << 12));
  return low;
#else
  return __builtin_amdgcn_perm(high, low, a | b << 8 | c << 16 | d << 24);
#endif
}

// a * b + c for pairs of fp16. It may round twice.
AL_DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
#ifdef AL_SM
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
#else
  using Pair = Vec<_Float16, 2>;
  return bit_cast<u32>(bit_cast<Pair>(a) * bit_cast<Pair>(b) + bit_cast<Pair>(c));
#endif
}

// The same with one rounding.
AL_DEVICE u32 fused_pairs(u32 a, u32 b, u32 c) {
#ifdef AL_SM
  return multiply_add_pairs(a, b, c);
#else
  using Pair = Vec<_Float16, 2>;
  const Pair x = bit_cast<Pair>(a), y = bit_cast<Pair>(b), z = bit_cast<Pair>(c);
#ifdef AL_SIM
  const auto fused = [&](int i) { return _Float16(double(x[i]) * double(y[i]) + double(z[i])); };
  return bit_cast<u32>(Pair{fused(0), fused(1)});
#else
  return bit_cast<u32>(
      Pair{_Float16(__builtin_fmaf16(x[0], y[0], z[0])), _Float16(__builtin_fmaf16(x[1], y[1], z[1]))});
#endif
#endif
}

// The sum of the two fp16 of `a`, and that of `b`, as a pair.
AL_DEVICE u32 add_halves(u32 a, u32 b) {
#ifdef AL_SM
  asm("{.reg .b16 a0, a1, b0, b1; mov.b32 {a0, a1}, %0; mov.b32 {b0, b1}, %1; add.rn.f16 a0, a0, a1; add.rn.f16 b0, "
      "b0, b1; "
      "mov.b32 %0, {a0, b0};}"
      : "+r"(a)
      : "r"(b));
  return a;
#else
  using Pair = Vec<_Float16, 2>;
  return bit_cast<u32>(bit_cast<Pair>(pick_bytes(a, b, 0, 1, 4, 5)) + bit_cast<Pair>(pick_bytes(a, b, 2, 3, 6, 7)));
#endif
}

// `sum` plus the four unsigned bytes of a word.
AL_DEVICE u32 add_bytes(u32 word, u32 sum) {
#ifdef AL_SM
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(0x01010101));
  return sum;
#else
  return __builtin_amdgcn_sad_u8(word, 0, sum);
#endif
}

// The low word of both shifted right by less than 32 bits.
AL_DEVICE u32 funnel(u32 high, u32 low, u32 bits) {
#ifdef AL_SM
  asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(bits));
  return low;
#else
  return (u64(high) << 32 | low) >> bits % 32;
#endif
}

// From bit `first` on, which is 16 at most.
AL_DEVICE u32 sixteen_bits(u32 word, u32 first) { return word >> first & 0xffff; }

template <u32 Mask, u32 Bits>
AL_DEVICE u32 and_or(u32 word) {
#ifdef AL_SM  // nvcc would take two instructions, to keep both constants immediate
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(Mask), "n"(Bits));
  return word;
#else
  return (word & Mask) | Bits;
#endif
}

template <u32 Mask, u32 Bits>
AL_DEVICE u32 and_xor(u32 word) {
#ifdef AL_SM
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(Mask), "n"(Bits));
  return word;
#else
  return (word & Mask) ^ Bits;
#endif
}

}  // namespace al

#endif
