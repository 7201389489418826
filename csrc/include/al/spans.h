// Element-wise kernels. Rows are cut into spans of one vector each: a GPU gives each lane a span, and the CPU runs
// through them with SIMD. Any length and any alignment are right; aligned rows are fastest.
//
//   al::launch(scale, al::span_grid<T>(rows, length), stream, params);                  in the launcher
//   al::for_each_span<T>(rows, length, [&](al::i64 row, auto span) {                    in the kernel
//     span.store(p.out + row * length, span.load(p.x + row * length) * p.factor);
//   });
#pragma once

#include <al/kernel.h>

namespace al {

constexpr int kSpanThreads = block_size(256);  // for AL_DECLARE_KERNEL
constexpr int kSpansPerLane = kGpu ? 1 : 1024;

#ifdef AL_KERNEL_PASS

// Elements [first, first + count) of a row, as N floats. The type in memory may differ from one pointer to the next.
template <int N>
struct Span {
  i64 first;
  int count;

  // Beyond `count`, the values are zero.
  template <class T>
  AL_DEVICE Vec<float, N> load(const T* row) const {
    return widen(load_any<N>(row + first, 1, count));
  }

  template <class T>
  AL_DEVICE void store(T* row, Vec<float, N> value) const {
    store_any(row + first, 1, count, narrow<T>(value));
  }
};

// Calls body(row, span) for this lane's spans. T, `rows` and `length` are those given to span_grid.
template <class T, class Body>
AL_DEVICE void for_each_span(i64 rows, i64 length, Body body) {
  constexpr int N = kVector<T>;
  const u64 per_row = u64(length + N - 1) / N, index = (u64(block_x()) * kSpanThreads + thread_x()) * kSpansPerLane;
  // A GPU's grid has under 2^31 lanes, and its 64-bit division is slow.
  i64 row = kGpu ? u32(index) / u32(per_row) : index / per_row;
  i64 first = (index - row * per_row) * N;
  for (int left = kSpansPerLane; left && row < rows; ++row, first = 0) {
    for (; left && first < length; --left, first += N) body(row, Span<N>{first, int(min<i64>(length - first, N))});
  }
}

#else

template <class T>
Grid span_grid(i64 rows, i64 length) {
  Grid grid;
  grid.blocks_x = ceil_div(rows * ceil_div(length, kVector<T>), kSpanThreads * kSpansPerLane);
  grid.threads_x = kSpanThreads;
  grid.bytes = 2 * rows * length * i64(sizeof(T));  // one read and one write; a kernel that moves more may say so
  return grid;
}

#endif

}  // namespace al
