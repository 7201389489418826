// int4 weights as fp32 vectors, for kernels that stage x. A vector holds one nibble of each of N neighbouring words.
#pragma once

#include "operands.h"

namespace products {

// Where a column of x is staged, so that the 16 words of a block find each of their nibbles' columns in a row.
AL_DEVICE int staged_place(int column) {
  if (kKind != kInt4) return column;
  return (column & -kInt4Block) + (column >> 1 & 3) * 16 + (column & 1) * 64 + (column >> 3 & 3) * 4 +
         (column >> 5 & 3);
}

// The place of the first column that this nibble of the words from `word` on meets.
AL_DEVICE int nibble_place(u32 word, int nibble) { return word / 16 * kInt4Block + word % 16 + 16 * nibble; }

// 16 + code.
template <class Words>
AL_DEVICE auto nibble_values(Words words, u32 nibble) {
  const auto moved = nibble < 5 ? words * (1u << (19 - 4 * nibble) % 32) : words >> (4 * nibble - 19) % 32;
  return al::bit_cast<al::Vec<float, al::kLength<Words>>>((moved & 0x780000u) | 0x41800000u);
}

// Where, in any row's scales, the groups of N words from `word` on of the columns from `first` on are.
struct Int4Places {
  u32 at[4];
  bool differ;

  AL_DEVICE Int4Places(const Product& p, int first, u32 word) : differ(p.weight.column_shift < 7) {
    AL_EACH (i, 4) {
      const u32 column = al::min<u32>(first + (word + i) / 16 * kInt4Block + (word + i) % 4 * 32, p.k - 1);
      at[i] = (column >> p.weight.column_shift) * kInt4ScaleRows;
    }
  }
};

// What turns nibble values into weights. `scales` are the row's.
template <int N>
struct Int4Groups {
  al::Vec<float, N> scale, offset;
  al::Vec<u32, N> zero;

  AL_DEVICE Int4Groups(const u32* scales, const Int4Places& where) {
    const auto of = [&](int i) { return scales[where.at[i]]; };
    auto words = al::Vec<u32, N>{} + of(0);
    if (N > 1 && where.differ) {
#ifdef AL_CPU
      al::Vec<u32, N> places;
      AL_EACH (i, N) places[i] = i % 4;
      AL_EACH (i, 3) words = places == i + 1 ? al::Vec<u32, N>{} + of(i + 1) : words;  // a masked broadcast each
#endif
    }
    scale = al::bit_cast<al::Vec<float, N>>(words & ~31u);
    zero = words & 31u;
    offset = ((0x1p23f - 16) - al::bit_cast<al::Vec<float, N>>(zero | 0x4b000000u)) * scale;
  }
};

}  // namespace products
