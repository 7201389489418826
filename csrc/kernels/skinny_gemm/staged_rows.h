// The staged kernel's inner loops: a few rows of the weight times a piece of x, for a few slots.
#pragma once

#include <al/dot.h>

#include "../products/int4_vectors.h"
#include "params.h"

namespace skinny {

constexpr int N = al::kGpu ? 1 : al::kSimdFloats;
using Floats = al::Vec<float, N>;

constexpr int kRows = al::kGpu ? 2 : 4;

// Whether x is staged as bf16, for the CPU's instruction that multiplies pairs.
AL_DEVICE bool in_pairs([[maybe_unused]] const Params& p) {
#ifdef AL_DOT_PAIRS
  if (kKind == kDense && al::kSame<T, al::bf16>) return p.weight.column == 1 && p.k % 32 == 0 && al::has_dot_pairs();
  if (kKind == kInt4 && al::kSame<T, al::bf16>) return al::has_dot_pairs();
#endif
  return false;
}

// One row of the weight, from the start of a piece.
struct Row {
  const WeightElement* data;
  const u32* scales;

  AL_DEVICE float fp8_scale(const Params& p, int column) const {
    return al::bit_cast<float>(scales[(column >> p.weight.column_shift) * p.weight.scale_column]);
  }
};

// Adds N elements of each row, from element `at` of the piece on, whatever their strides and wherever k ends.
template <int Rows, int Slots>
AL_DEVICE void add(const Params& p, const Row* rows, int first, int at, const float* x, int pitch,
                   Floats (&sums)[Rows][Slots]) {
  [[maybe_unused]] const Int4Places places(p, first, at);
  const auto multiply = [&](int r, Floats weights, int place) {
    AL_EACH (s, Slots) sums[r][s] += weights * al::widen(al::load<N>(x + s * pitch + place));
  };
  AL_EACH (r, Rows) {
    const auto weights = al::load_any<N>(rows[r].data + at * p.weight.column, p.weight.column, p.k - first - at);
#if AL_WEIGHT == 0 || AL_WEIGHT == 4
    multiply(r, al::widen(weights), at);
#elif AL_WEIGHT == 3
    const auto words = al::bit_cast<al::Vec<u32, N> >(weights);
    const Int4Groups<N> groups(rows[r].scales, places);
    AL_EACH (i, 8) multiply(r, nibble_values(words, i) * groups.scale + groups.offset, nibble_place(at, i));
#else
    multiply(r, al::decode_e4m3(weights, p.weight.fnuz) * rows[r].fp8_scale(p, first + at), at);
#endif
  }
}

#ifdef AL_CPU

constexpr int kLine = 64 / sizeof(WeightElement);

// Adds weights(r) times a vector of each slot's x. Left alone, g++ would load that again for each row.
template <int Rows, int Slots, class Weights>
AL_DEVICE void add_vectors(Floats (&sums)[Rows][Slots], const float* x, int pitch, Weights weights) {
  Floats own[Rows];
  AL_EACH (r, Rows) own[r] = weights(r);
  AL_EACH (s, Slots) {
    Floats input = al::widen(al::load<N>(x + s * pitch));
    al::arch::pin(input);
    AL_EACH (r, Rows) sums[r][s] += own[r] * input;
  }
}

// Adds a cache line of each row, which is inside k. Its columns share their scales, or in int4 the places of those.
template <int Rows, int Slots>
AL_DEVICE void add_line([[maybe_unused]] const Params& p, const Row* rows, [[maybe_unused]] int first, int at,
                        const float* x, int pitch, Floats (&sums)[Rows][Slots]) {
#if AL_WEIGHT == 0 || AL_WEIGHT == 4
  AL_EACH (v, kLine / N)
    add_vectors(sums, x + at + v * N, pitch, [&](int r) { return al::widen(al::load<N>(rows[r].data + at + v * N)); });
#elif AL_WEIGHT == 3
  const Int4Places places(p, first + 8 * at, 0);
  // Vector v of a block's x meets one nibble of N words.
  const auto codes = [&](int r, int v) AL_INLINE {
    return nibble_values(al::load<N>(rows[r].data + at + v * N % 16).image, v * N / 16);
  };
  const auto each_vector = [](auto take) AL_INLINE {
    AL_EACH (part, 16 / N)
      AL_EACH (nibble, 8) take(nibble * (16 / N) + part);
  };
  if constexpr (Slots == 1) {  // scaling sums is then less work than scaling weights
    Floats parts[Rows][1] = {}, x_sum = {};
    each_vector([&](int v) AL_INLINE {
      add_vectors(parts, x + 8 * at + v * N, pitch, [&](int r) AL_INLINE { return codes(r, v); });
      x_sum += al::widen(al::load<N>(x + 8 * at + v * N));
    });
    AL_EACH (r, Rows) {
      const Int4Groups<N> groups(rows[r].scales, places);
      sums[r][0] += parts[r][0] * groups.scale + x_sum * groups.offset;
    }
  } else {  // through memory, since the registers are full of sums
    Floats weights[Rows][kInt4Block / N];
    AL_EACH (r, Rows) {
      const Int4Groups<N> groups(rows[r].scales, places);
      each_vector([&](int v) AL_INLINE { weights[r][v] = codes(r, v) * groups.scale + groups.offset; });
    }
    _Pragma("GCC unroll 4")  // whole, it would take the weights back into registers
        for (int v = 0; v < kInt4Block / N; ++v)
            add_vectors(sums, x + 8 * at + v * N, pitch, [&](int r) { return weights[r][v]; });
  }
#else
  float scales[Rows];
  AL_EACH (r, Rows) scales[r] = rows[r].fp8_scale(p, first + at);
  AL_EACH (v, kLine / N / 2) {
    const int column = at + 2 * v * N;
    al::Elements<Floats, 2> weights[Rows];
    add_vectors(sums, x + column, pitch, [&](int r) {
      return (weights[r] = al::decode_e4m3_twice<N>(rows[r].data + column, p.weight.fnuz, scales[r])).at[0];
    });
    add_vectors(sums, x + column + N, pitch, [&](int r) { return weights[r].at[1]; });
  }
#endif
}

#ifdef AL_DOT_PAIRS
// The same for an x in pairs.
template <int Rows, int Slots>
AL_DEVICE void add_pairs(const Params& p, const Row* rows, int first, int at, const float* x, int pitch,
                         Floats (&sums)[Rows][Slots]) {
  [[maybe_unused]] const Int4Places places(p, first, at);
  const auto pairs = [](const void* from) { return al::load<32>(static_cast<const al::bf16*>(from)); };
  AL_EACH (r, Rows) {
#if AL_WEIGHT == 3
    const Int4Groups<N> groups(rows[r].scales, places);
    const auto words = al::bit_cast<al::Vec<u32, N> >(al::load<N>(rows[r].data + at));
    const auto shifts = (32 - groups.zero) * 0x01010101;
    const al::Vec<u32, N> bytes[] = {(words & 0x0f0f0f0f) + shifts, (words >> 4 & 0x0f0f0f0f) + shifts};
    Floats parts[Slots] = {};
    AL_EACH (i, 4) {
      const auto weights = al::pairs_less_32(bytes[i % 2] >> i / 2 * 8);
      AL_EACH (s, Slots) parts[s] = al::dot_pairs(parts[s], weights, pairs(x + s * pitch + 4 * at + N * i));
    }
    AL_EACH (s, Slots) sums[r][s] += parts[s] * groups.scale;
#else
    const auto weights = pairs(rows[r].data + at);
    AL_EACH (s, Slots) sums[r][s] = al::dot_pairs(sums[r][s], weights, pairs(x + s * pitch + at / 2));
#endif
  }
}
#endif

// Prefetches the rows that come after these, one whole row after another: memory serves one stream faster than several.
template <int Rows>
class Lookahead {
 public:
  AL_DEVICE Lookahead(const Params& p, const Row* rows, int count)
      : rows_(rows), distance_(kRows * p.weight.row), count_(count) {}

  AL_DEVICE void step() {
    AL_EACH (line, Rows) __builtin_prefetch(rows_[row_].data + distance_ + at_ + line * kLine);
    if ((at_ += Rows * kLine) >= count_) at_ -= count_, row_ += row_ < Rows - 1;
  }

 private:
  const Row* rows_;
  i64 distance_;
  int count_, row_ = 0, at_ = 0;
};

// Adds `count` elements of kRows rows to totals[Slots][kStagedRows], in as many passes as the registers need.
template <int Slots>
AL_DEVICE void add_rows(const Params& p, const Row* rows, int first, int count, const float* x, int pitch,
                        float* totals) {
  constexpr int kAtOnce = N == 16 || Slots <= 2 ? kRows : kRows / 2;
  const int whole = kKind == kInt4 ? count : p.weight.column == 1 ? al::min(count, p.k - first) & -kLine : 0;
  for (int begun = 0; begun < kRows; begun += kAtOnce, rows += kAtOnce) {
    Floats sums[kAtOnce][Slots] = {};
    int at = 0;
    Lookahead<kAtOnce> lookahead(p, rows, count);
    const auto prefetch = [&]() AL_INLINE {
      lookahead.step();
      if (kKind == kInt4) al::prefetch(rows[0].scales + p.weight.scale_row + first / 8 + at);  // of the next 16 rows
    };
#ifdef AL_DOT_PAIRS
    for (const int end = in_pairs(p) ? count : 0; at < end; at += kLine)
      prefetch(), add_pairs(p, rows, first, at, x, pitch, sums);
#endif
    for (; at < whole; at += kLine) prefetch(), add_line(p, rows, first, at, x, pitch, sums);
    for (; kKind != kInt4 && at < count; at += N) add(p, rows, first, at, x, pitch, sums);
    AL_EACH (s, Slots) {
      Floats each[N];
      AL_EACH (i, N) each[i] = sums[i % kAtOnce][s];  // the repeats share their work
      const Floats reduced = al::reduce_each(al::Sum{}, each);
      AL_EACH (r, kAtOnce) totals[s * kStagedRows + begun + r] += reduced[r];
    }
  }
}

#endif

}  // namespace skinny
