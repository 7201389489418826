// A GPU lane's way from the bits of a tile to operands of fp16.
#pragma once

#include <al/decode.h>

#include "codebooks.h"

namespace exl3 {

// `HalfBits` is 0 for any bitrate. Only the commonest is worth a loop of its own: its states lie at whole nibbles.
template <int HalfBits, bool Mul1>
class Decoder {
 public:
  static constexpr bool kNibbles = HalfBits == 8;

  // One of the lane's runs, in any tile.
  struct Run {
    u32 offsets[3], shift;  // of its last word and the two before, in bytes
  };

  AL_DEVICE explicit Decoder(const Format& format)
      : half_bits_(HalfBits ? HalfBits : format.half_bits), hash_(Hash::of(Mul1 ? i64(kMul1) : format.codebook)) {}

  AL_DEVICE Run run(u32 column, u32 p) const {
    const RunEnd end = HalfBits == 8 ? RunEnd{int(column % 8 * 4 + p), column < 8 ? 16 : 0}
                                     : RunEnd::of(run_of(column, p), half_bits_);
    Run found{{}, u32(end.shift)};
    AL_EACH (back, 3) found.offsets[back] = 4 * (end.word - back + (end.word < back ? 4 * half_bits_ : 0));
    return found;
  }

  // Its four weights, as two pairs.
  AL_DEVICE al::Vec<u32, 2> decode(const u8* tile, const Run& run) const {
    const auto word = [&](int back) { return al::arch::load<u32>(tile + run.offsets[back]); };
    const u32 last = al::funnel(word(1), word(0), run.shift);
    u32 states[4];
    if constexpr (HalfBits == 8) {
      AL_EACH (j, 4) {  // a shift to the left can run on the pipe that multiplies, which only mul1 keeps busy
        const int byte = (j < 2) + (j % 2 == 0 && !Mul1);
        states[j] = al::pick_bytes(j % 2 ? last : Mul1 ? last >> 4 : last << 4, 0, byte, byte + 1, 4, 4);
      }
    } else {
      states[0] = al::funnel(al::funnel(word(2), word(1), run.shift), last, bits_after(0, half_bits_)) & 0xffff;
      AL_EACH (j, 3) states[j + 1] = al::sixteen_bits(last, bits_after(j + 1, half_bits_));
    }
    return al::Vec<u32, 2>{pair(states[0], states[1]), pair(states[2], states[3])};
  }

 private:
  AL_DEVICE u32 pair(u32 first, u32 second) const {
    const u32 a = first * hash_.multiplier + hash_.addend, b = second * hash_.multiplier + hash_.addend;
    if constexpr (Mul1) {
      const u32 sums = al::add_bytes(a, al::add_bytes(b, kBits1024) * 0x10000 + kBits1024);
      return al::fused_pairs(sums, kSlopeBits * 0x10001, kInterceptBits * 0x10001);
    } else {
      return al::add_halves(al::and_xor<kKept, kFlipped>(a), al::and_xor<kKept, kFlipped>(b));
    }
  }

  u32 half_bits_;
  Hash hash_;
};

template <bool WithNibbles, class Use>
AL_DEVICE void with_decoder(const Format& format, Use use) {
  if (WithNibbles && format.half_bits == 8) {
    format.codebook == kMul1 ? use(Decoder<8, true>(format)) : use(Decoder<8, false>(format));
  } else {
    format.codebook == kMul1 ? use(Decoder<0, true>(format)) : use(Decoder<0, false>(format));
  }
}

}  // namespace exl3
