// A span of 128 values, spread over some neighbouring lanes: its Hadamard transform, and its loads and stores.
#pragma once

#include "params.h"

namespace exl3 {

// A row of Values.
class Row {
 public:
  AL_DEVICE Row(const Values& of, i64 number)
      : of_(of), start_(static_cast<u8*>(of.data) + number * of.row * (of.wide ? 4 : 2)) {}

  // `count` columns, or N if that is fewer, and then zeros.
  template <int N>
  AL_DEVICE al::Vec<float, N> read(u32 column, int count) const {
    if (count <= 0) return al::Vec<float, N>{};
    if (of_.wide) return al::widen(load<float, N>(column, count));
    const auto halves = load<f16, N>(column, count);
    return of_.brain ? al::widen(al::bit_cast<al::Pack<al::bf16, N>>(halves)) : al::widen(halves);
  }

  template <class Floats, int N = al::kLength<Floats>>
  AL_DEVICE void write(u32 column, int count, Floats values) const {
    if (count <= 0) return;
    if (of_.wide) return store(column, count, al::narrow<float>(values));
    store(column, count,
          of_.brain ? al::bit_cast<al::Pack<f16, N>>(al::narrow<al::bf16>(values)) : al::narrow<f16>(values));
  }

 private:
  template <class T, int N>
  AL_DEVICE al::Pack<T, N> load(u32 column, int count) const {
    const T* start = reinterpret_cast<const T*>(start_);
    if constexpr (N == 1) {
      return al::load<1>(start + column * of_.column);
    } else {
      return of_.in_packs ? al::load<N>(start + column) : al::gather<N>(start + column * of_.column, of_.column, count);
    }
  }

  template <class T, int N>
  AL_DEVICE void store(u32 column, int count, al::Pack<T, N> pack) const {
    T* start = reinterpret_cast<T*>(start_);
    of_.in_packs ? al::store(start + column, pack) : al::scatter(start + column * of_.column, of_.column, count, pack);
  }

  const Values& of_;
  u8* start_;
};

template <int Power>
constexpr int kLog2 = al::floor_log2(Power);

// A lane has vectors of N values.
template <int Lanes, int Length>
struct Span {
  static constexpr int N = Length, kVectors = kSpan / Lanes / N;
  using Floats = al::Vec<float, N>;

  Floats at[kVectors];

  // Of a vector's first value.
  static AL_DEVICE u32 column(int vector) { return (vector * Lanes + u32(al::thread_x()) % Lanes) * N; }

  // Calls visit(vector). A CPU has too many to unroll.
  template <class Visit>
  static AL_DEVICE void each(Visit visit) {
    if constexpr (al::kGpu) {
      AL_EACH (v, kVectors) visit(v);
    } else {
      for (int v = 0; v < kVectors; ++v) visit(v);
    }
  }

  // Sylvester's, not normalised. Every lane of the wave must take part.
  AL_DEVICE void transform() {
    each([&](int v) AL_INLINE {
      Floats& own = at[v];
      AL_EACH (log2, kLog2<N>) {
        Floats other, signs;
        AL_EACH (i, N) other[i] = own[i ^ 1 << log2], signs[i] = i >> log2 & 1 ? -1 : 1;
        own = own * signs + other;
      }
      AL_EACH (log2, kLog2<Lanes>) {
        const float sign = al::thread_x() >> log2 & 1 ? -1 : 1;
        AL_EACH (i, N) own[i] = own[i] * sign + al::from_partner(own[i], 1 << log2);
      }
    });
    AL_EACH (log2, kLog2<kVectors>)
      each([&](int v) AL_INLINE {
        if (v >> log2 & 1) return;
        const Floats low = at[v], high = at[v | 1 << log2];
        at[v] = low + high, at[v | 1 << log2] = low - high;
      });
  }
};

}  // namespace exl3
