// From the codes of a quantised format to floats, exactly. The reverse of codes.h.
#pragma once

#include <al/bits.h>
#include <al/formats.h>
#include <al/memory.h>

namespace al {

// The bits of fp16 values that are 2^-8 times the e4m3fn codes, or 2^-7 times the e4m3fnuz ones. A code is the high
// byte of a 16-bit field, and `ones` has the lowest bit of each field.
template <class Bits, class Field>
AL_DEVICE Bits e4m3_as_f16(Bits codes, bool fnuz, Field ones) {
  const auto each = [&](int bits) { return Field(ones * bits); };
  const Bits magnitude = codes >> 1 & each(0x3f80), sign = codes & each(0x8000);
  if (!fnuz) return sign | magnitude | ((magnitude + each(0x80)) & each(0x4000));  // all ones carry into NaN
  const Bits nan = sign & (each(0x8000) - magnitude);                              // negative zero
  return sign | magnitude | (nan - (nan >> 6));
}

#ifdef AL_CPU
// The same for a vector of codes, with no branch. Each is extended by its sign and moved up, which leaves one bit to
// clear.
template <int N>
AL_DEVICE Pack<f16, N> e4m3_as_f16(Pack<u8, N> codes, bool fnuz) {
  const Vec<u16, N> moved = arch::extend_signed<N>(codes.image) << 7;
  const u16 ignored = fnuz ? 0 : 0xc000, nan = fnuz ? 0xc000 : 0xff80;
  return {(moved & 0xbfff) | Vec<u16, N>((moved | ignored) == nan)};
}

// Two vectors of codes times `scale`, which is quicker than one at a time. 448 * scale must be finite.
template <int N>
AL_DEVICE Elements<Vec<float, N>, 2> decode_e4m3_twice(const u8* codes, bool fnuz, float scale) {
  const auto halves = bit_cast<Elements<Pack<f16, N>, 2>>(e4m3_as_f16(load<2 * N>(codes), fnuz));
  scale *= fnuz ? 128 : 256;
  return {{widen(halves.at[0]) * scale, widen(halves.at[1]) * scale}};
}
#endif

// N codes of e4m3fn or e4m3fnuz, on any target.
template <int N>
AL_DEVICE Vec<float, N> decode_e4m3(Pack<u8, N> codes, bool fnuz) {
#ifdef AL_CPU
  return widen(e4m3_as_f16(codes, fnuz)) * (fnuz ? 128.0f : 256.0f);
#else
  Vec<float, N> values;
  const auto bytes = bit_cast<Elements<u8, N>>(codes);
  AL_UNROLL
  for (int i = 0; i < N; ++i) {
    const u32 bits = u32(i32(u32(bytes.at[i]) << 24) >> 4) & 0x87f00000;
    const float value = bit_cast<float>(bits) * (fnuz ? 0x1p119f : 0x1p120f);
    const bool nan = fnuz ? bit_cast<u32>(value) == 0x80000000 : __builtin_fabsf(value) > 448;
    values[i] = nan ? bit_cast<float>(~0u) : value;
  }
  return values;
#endif
}

// N codes of int8.
template <int N>
AL_DEVICE Vec<float, N> widen_signed(Pack<u8, N> codes) {
#if defined(AL_CPU) && defined(__AVX2__) && !defined(__clang__)
  if constexpr (N == 8 || N == kSimdFloats) {  // g++ would convert in pieces
    Vec<i32, N> wide;
    asm("vpmovsxbd %1, %0" : "=v"(wide) : AL_ANYWHERE(codes.image));
    return __builtin_convertvector(wide, Vec<float, N>);
  }
#endif
  Vec<float, N> values;
  const auto bytes = bit_cast<Elements<i8, N>>(codes);
  AL_EACH (i, N) values[i] = bytes.at[i];
  return values;
}

// N unsigned codes of 4 bits, from the low half of each byte first.
template <int N>
AL_DEVICE Vec<float, N> widen_nibbles(Pack<u8, N / 2> codes) {
  const u64 all = bit_cast<Pick<N == 16, u64, Pick<N == 8, u32, u16>>>(codes);
  Vec<u32, N> words, shifts;
  AL_EACH (i, N) words[i] = i < 8 ? u32(all) : u32(all >> 32), shifts[i] = i % 8 * 4;
#ifdef AL_CPU
  if constexpr (N <= 8) words = Vec<u32, N>{} + u32(all);  // g++ would insert each
#endif
  return bit_cast<Vec<float, N>>((words >> shifts & 15u) | 0x4b000000u) - 0x1p23f;
}

#ifndef AL_CPU

// Two values that T holds exactly.
template <class T>
AL_DEVICE u32 exact_pair(float low, float high) {
  if constexpr (kSame<T, f16>) {
    return bit_cast<u32>(narrow<f16>(Vec<float, 2>{low, high}));
  } else {
    return pick_bytes(bit_cast<u32>(low), bit_cast<u32>(high), 2, 3, 6, 7);
  }
}

// Two codes of the target's own fp8, kNativeFp8, from the low or high half of a word, as a pair of T.
template <class T, bool High>
AL_DEVICE u32 fp8_pair(u32 word) {
#if (AL_GFX == 9 && AL_GFX_ID >= 0x940) || AL_GFX >= 12
  const auto values = __builtin_amdgcn_cvt_pk_f32_fp8(word, High);
#elif AL_SM >= 89
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(High ? word >> 16 : word)));
  if constexpr (kSame<T, f16>) return halves;
  const auto values = widen(bit_cast<Pack<f16, 2>>(halves));
#else
  const u32 spread = High ? (word >> 8 & 0xff00) | (word & 0xff000000) : (word << 8 & 0xff00) | word >> 8 << 24;
  const auto values = widen(bit_cast<Pack<f16, 2>>(e4m3_as_f16(spread, false, 0x10001u))) * 256.0f;
#endif
  return exact_pair<T>(values[0], values[1]);
}

// Eight codes of kNativeFp8, as an operand of dot() or of the matrix tile.
template <class T>
AL_DEVICE Pack<T, 8> unpack_fp8(u32 low, u32 high) {
  return bit_cast<Pack<T, 8>>(
      Vec<u32, 4>{fp8_pair<T, false>(low), fp8_pair<T, true>(low), fp8_pair<T, false>(high), fp8_pair<T, true>(high)});
}

// Four e4m3fn codes as the e4m3fnuz codes of half their values. Only negative zero and NaN change their bits.
AL_DEVICE u32 halved_as_fnuz(u32 codes) {
  const u32 magnitude = codes & 0x7f7f7f7f, nan = (magnitude + 0x01010101) & 0x80808080;
  return ((magnitude | (codes & (magnitude + 0x7f7f7f7f) & 0x80808080)) & ~(nan - (nan >> 7))) | nan;
}

// A nibble becomes 16 + its value as the top of a mantissa: this far from the lowest bit, beside these bits.
template <class T>
constexpr int kNibblePlace = kSame<T, f16> ? 6 : 3;
template <class T>
constexpr u32 kSixteens = kSame<T, f16> ? 0x4c004c00 : 0x41804180;

// A pair of 16 + nibble, from the nibbles that are in their place.
template <class T>
AL_DEVICE u32 placed_nibbles(u32 word) {
  return and_or<0x000f000fu << kNibblePlace<T>, kSixteens<T>>(word);
}

// 16 + each nibble of a word, in the order 0, 4, 1, 5, 2, 6, 3, 7.
template <class T>
AL_DEVICE Pack<T, 8> unpack_nibbles(u32 word) {
  constexpr int kPlace = kNibblePlace<T>;
  Vec<u32, 4> pairs;
  AL_EACH (i, 4) {
    pairs[i] = placed_nibbles<T>(4 * i < kPlace ? word << (kPlace - 4 * i) % 32u : word >> (4 * i - kPlace) % 32u);
  }
  return bit_cast<Pack<T, 8>>(pairs);
}

// a - b for pairs of T, where T holds the difference exactly.
template <class T>
AL_DEVICE u32 subtract_pairs(u32 a, u32 b) {
#ifdef AL_SM
  if constexpr (kSame<T, f16>) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));
  }
  return a;
#else
  if constexpr (kSame<T, f16>) return bit_cast<u32>(bit_cast<Vec<_Float16, 2>>(a) - bit_cast<Vec<_Float16, 2>>(b));
  const auto difference = widen(bit_cast<Pack<T, 2>>(a)) - widen(bit_cast<Pack<T, 2>>(b));
  return exact_pair<T>(difference[0], difference[1]);
#endif
}

#endif

}  // namespace al
