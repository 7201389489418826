// The kernel that makes x plain for a tile: contiguous, in the weight's order, and with the SiLU done.
#pragma once

#include "product.h"

namespace products {

struct PrepareParams {
  Product product;
  // The slot of each row, or -1 for none; if null, the row's own number. Only the gated product of experts reads
  // tokens: any other has its rows in that order already.
  const i32* sorted;
  T* prepared;  // [slots, prepared_pitch(k)]
};

constexpr int kPrepareThreads = al::block_size(128), kPrepareColumns = 1024;  // of a block

constexpr int prepared_pitch(int k) { return (k + 7) / 8 * 8; }

}  // namespace products

AL_DECLARE_KERNEL(products_prepare, products::PrepareParams, products::kPrepareThreads);

#ifndef AL_KERNEL_PASS

namespace products {

inline void read_prepared(Product& p, const T* prepared) {
  p.x.data = reinterpret_cast<const InputElement*>(prepared), p.x.row = prepared_pitch(p.k), p.x.column = 1;
  p.slots_per_input = 1, p.silu = false, p.order = nullptr;
}

// Launches it, and makes the product read its result.
inline al_status prepare(Product& p, const i32* sorted, T* prepared, al_stream stream) {
  al::Grid grid{al::ceil_div(p.k, kPrepareColumns), kPrepareThreads, p.slots};
  grid.early_start = true, grid.bytes = i64(p.slots) * p.k * 4;
  const al_status status = al::launch(products_prepare, grid, stream, {p, sorted, prepared});
  read_prepared(p, prepared);
  return status;
}

}  // namespace products

#endif
