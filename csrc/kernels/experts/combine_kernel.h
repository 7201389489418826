// The weighted sum of each token's slots. One kernel unit of a module includes this.
#pragma once

#include "routing.h"

// A token's slots are added in their order, and an unused one is never multiplied.
AL_KERNEL(experts_combine, p) {
  using namespace experts;
  constexpr int N = al::kVector<float>, kAtOnce = al::kGpu ? 8 : 1;
  using Floats = al::Vec<float, N>;
  const int token = al::block_y(), top_k = p.choices.top_k;
  const int end = al::min(p.hidden, (al::block_x() + 1) * kCombineColumns);
  al::wait_for_inputs();
  AL_NO_UNROLL
  for (int column = al::block_x() * kCombineColumns + al::thread_x() * N; column < end; column += kCombineThreads * N) {
    Floats sums = {};
    for (int begun = 0; begun < top_k; begun += kAtOnce) {
      AL_UNROLL
      for (int j = begun; j < begun + kAtOnce; ++j) {  // with no branch, so that the loads overlap
        const int choice = al::min(j, top_k - 1);
        const bool used = (expert_of(p.choices, token, choice) >= 0) & (j < top_k);
        const float* partial = p.partials + (i64(token) * top_k + choice) * partial_pitch(p.hidden) + column;
        const Floats term = al::widen(al::load<N>(partial)) * read<AL_DTYPE>(p.weights, token, choice);
        sums += used ? term : Floats{};
      }
    }
    write<AL_DTYPE>(p.out, token, column, end - column, sums);
  }
}
