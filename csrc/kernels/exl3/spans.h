// A span of 128 values, spread over some neighbouring lanes: its Hadamard transform, and its loads and stores.
#pragma once

#include "params.h"

namespace exl3 {

// `count` columns, or N if that is fewer, and then zeros.
template <int N>
AL_DEVICE al::Vec<float, N> read(const Values& from, i64 row, int column, int count) {
  if (count <= 0) return al::Vec<float, N>{};
  const i64 at = row * from.row + column * from.column;
  if (from.wide) return al::widen(al::load_any<N>(static_cast<const float*>(from.data) + at, from.column, count));
  const auto halves = al::load_any<N>(static_cast<const f16*>(from.data) + at, from.column, count);
  return from.brain ? al::widen(al::bit_cast<al::Pack<al::bf16, N>>(halves)) : al::widen(halves);
}

template <class Floats, int N = al::kLength<Floats>>
AL_DEVICE void write(const Values& to, i64 row, int column, int count, Floats values) {
  if (count <= 0) return;
  const i64 at = row * to.row + column * to.column;
  if (to.wide) return al::store_any(static_cast<float*>(to.data) + at, to.column, count, al::narrow<float>(values));
  al::store_any(static_cast<f16*>(to.data) + at, to.column, count,
                to.brain ? al::bit_cast<al::Pack<f16, N>>(al::narrow<al::bf16>(values)) : al::narrow<f16>(values));
}

template <int Lanes>
struct Span {
  static constexpr int N = al::kGpu ? kSpan / Lanes : 8, kVectors = kSpan / Lanes / N;
  using Floats = al::Vec<float, N>;

  Floats at[kVectors];

  // Of a vector's first value.
  static AL_DEVICE int column(int vector) { return (u32(al::thread_x()) % Lanes * kVectors + vector) * N; }

  // Sylvester's, divided by the root of 128. Every lane of the span must take part.
  AL_DEVICE void transform() {
    AL_NO_UNROLL
    for (Floats& own : at) {
      own *= 0.08838834764831845f;
      AL_EACH (log2, N == 8 ? 3 : 2) {
        Floats other, signs;
        AL_EACH (i, N) other[i] = own[i ^ 1 << log2], signs[i] = i >> log2 & 1 ? -1 : 1;
        own = own * signs + other;
      }
      AL_EACH (log2, Lanes == 1 ? 0 : Lanes == 16 ? 4 : 5) {
        const float sign = al::thread_x() >> log2 & 1 ? -1 : 1;
        AL_EACH (i, N) own[i] = own[i] * sign + al::from_partner(own[i], 1 << log2);
      }
    }
    for (int distance = 1; distance < kVectors; distance *= 2) {
      for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const Floats low = at[i], high = at[i + distance];
        at[i] = low + high, at[i + distance] = low - high;
      }
    }
  }
};

}  // namespace exl3
