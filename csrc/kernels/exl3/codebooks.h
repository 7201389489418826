// The constants of the three codebooks. A state of 16 bits is first hashed, as state * multiplier + addend.
#pragma once

#include "params.h"

namespace exl3 {

struct Hash {
  u32 multiplier, addend;

  static constexpr Hash of(i64 codebook) {
    return codebook == k3Inst ? Hash{89226354, 64248484} : Hash{codebook == kMcg ? 0xcbac1fed : 0x83dcd12d, 0};
  }
};

// 3inst and mcg add the two halves of (hash & kKept) ^ kFlipped.
constexpr u32 kKept = 0x8fff8fff, kFlipped = 0x3b603b60;

// mul1 takes (1024 + the sum of the hash's bytes) * slope + intercept, with one rounding. These are the bits of fp16.
constexpr u32 kBits1024 = 0x6400, kSlopeBits = 0x1eee, kInterceptBits = 0xc931;

// Where a run of four steps ends in its tile's ring of bits, as a word and the bits that follow in that.
struct RunEnd {
  int word, shift;

  static constexpr RunEnd of(u32 run, u32 half_bits) {
    const u32 end = 2 * (run + 1) * half_bits;
    return {int((end - 1) / 32), int(-end % 32)};
  }
};

// The number of the run that holds inputs 2p, 2p + 1, 2p + 8 and 2p + 9 of a column.
constexpr u32 run_of(u32 column, u32 p) { return column % 8 * 8 + 2 * p + column / 8; }

// From the end of step j of a run to the end of the run. With half a bit, odd steps have the one more.
constexpr u32 bits_after(int j, u32 half_bits) { return (3 - j) / 2 * half_bits + (3 - j) % 2 * ((half_bits + 1) / 2); }

}  // namespace exl3
