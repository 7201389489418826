// The weighted sum of each token's slots. One kernel unit of a module includes this.
#pragma once

#include "routing.h"

namespace experts {

// A token's slots are added in their order, and an unused one is never multiplied. So many loads overlap.
template <int AtOnce, int N>
AL_DEVICE al::Vec<float, N> weighted_sum(const CombineParams& p, int token, int column) {
  const int top_k = p.choices.top_k;
  al::Vec<float, N> sums = {};
  for (int begun = 0; begun < top_k; begun += AtOnce) {
    AL_EACH (j, AtOnce) {
      const int choice = al::min(begun + j, top_k - 1), slot = token * top_k + choice;
      const bool used = (expert_of(p.choices, token, choice) >= 0) & (begun + j < top_k);
      const int row = p.places ? p.places[slot] * used : slot;
      const auto term = al::widen(al::load<N>(p.partials + i64(row) * partial_pitch(p.hidden) + column)) *
                        products::read<AL_DTYPE>(p.weights, token, choice);
      sums += used ? term : al::Vec<float, N>{};
    }
  }
  return sums;
}

}  // namespace experts

// block_y() is the token.
AL_KERNEL(experts_combine, p) {
  using namespace experts;
  constexpr int N = al::kVector<float>;
  const int token = al::block_y(), end = al::min(p.hidden, (al::block_x() + 1) * kCombineColumns);
  al::wait_for_inputs();
  AL_NO_UNROLL
  for (int column = al::block_x() * kCombineColumns + al::thread_x() * N; column < end; column += kCombineThreads * N) {
    const bool many = al::kGpu && p.choices.top_k > 4;
    products::write<AL_DTYPE>(p.out, token, column, end - column,
                              many ? weighted_sum<8, N>(p, token, column) : weighted_sum<2, N>(p, token, column));
  }
}
