// See prepare.h. One kernel unit of a module includes this.
#pragma once

#include "operands.h"
#include "prepare.h"

// block_y() is the row.
AL_KERNEL(products_prepare, prepare) {
  using namespace products;
  constexpr int N = 8;
  const Product& p = prepare.product;
  al::wait_for_inputs();
  if (kKind == kW8a8 || kKind == kFloat32) return;
  const int slot = prepare.sorted ? prepare.sorted[al::block_y()] : al::block_y();
  const int expert = slot < 0 ? -1 : p.choices.ids.data ? experts::expert_of(p.choices, slot) : 0;
  const int end = expert < 0 ? 0 : al::min(p.k, (al::block_x() + 1) * kPrepareColumns);
  AL_NO_UNROLL
  for (int column = al::block_x() * kPrepareColumns + al::thread_x() * N; column < end; column += kPrepareThreads * N) {
    const u32 row = p.gated ? slot / p.slots_per_input : al::block_y();
    al::Vec<float, N> values = {};
    if (kKind == kInt4 && p.order) {
      AL_EACH (i, N) values[i] = read_ordered(p, expert, row, al::min(column + i, p.k - 1));
    } else {
      values = read_input<N>(p, p.x, row, column);
    }
    al::store(prepare.prepared + i64(al::block_y()) * prepared_pitch(p.k) + column, al::narrow<T>(values));
  }
}
