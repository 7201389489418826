// The small kernels that run before and after a product.
#include "../experts/combine_kernel.h"
#include "../experts/sorting_kernels.h"
#include "../products/prepare_kernel.h"
#include "pieces.h"

// Adds the partial sums of the split tiles, in the order of k. block_y() counts the blocks' tiles.
AL_KERNEL(gemm_finish, p) {
  using namespace gemm;
  constexpr int kAtOnce = 4;
  const u32 tile = al::block_y() >> p.paired(), set = tile / p.gang;
  Piece piece = whole_tile(p, p.token_tiles * p.row_tiles - p.split_sets * p.gang + tile, al::block_y() & p.paired());
  const int first = sharer_of(p, set * p.stages), last = sharer_of(p, (set + 1) * p.stages - 1);
  const u32 at = al::block_x() * kFinishSums + al::thread_x() * 4, token = at / p.tile_rows;
  al::wait_for_inputs();
  if (!al::kGpu || int(token) >= piece.tokens) return;
  al::Vec<float, 4> sums = {};
  AL_NO_UNROLL
  for (int begun = first; begun <= last; begun += kAtOnce) {
    AL_EACH (i, kAtOnce) {  // with no branch, so that the loads overlap
      piece.partial = (al::min(begun + i, last) * p.gang << p.paired()) + al::block_y();
      const auto part = al::widen(al::load<4>(piece.partial_sums(p) + at));
      sums += begun + i <= last ? part : al::Vec<float, 4>{};
    }
  }
  const int column = piece.first_row + at - token * p.tile_rows;
  if (column < p.outputs) write_results(p, piece.first_token + token, column, p.outputs - column, sums);
}
