// What every gemm kernel does around its inner loop: finding its work, and writing its results.
#pragma once

#include "../products/epilogue.h"
#include "../products/operands.h"
#include "params.h"

namespace gemm {

// Some stages of one block's tile. In a pair, the second block's may lie wholly outside the result.
struct Piece {
  int expert, first_token, tokens, first_row;
  int first_stage, end_stage;
  int partial;  // where its sums go, or -1 if they are complete

  // A gated tile has gates in its first half, and their ups in the second.
  AL_DEVICE int unclamped_row(const Params& p, int r) const {
    const int half = p.tile_rows >> 1;
    return p.gated ? (first_row >> 1) + (r < half ? r : r - half + (p.outputs >> 1)) : first_row + r;
  }

  // Past the end these repeat the last, so that loads need no branch.
  AL_DEVICE int row(const Params& p, int r) const { return al::min(unclamped_row(p, r), p.outputs - 1); }
  AL_DEVICE int token(int t) const { return first_token + al::min(t, tokens - 1); }

  AL_DEVICE float* partial_sums(const Params& p) const {
    return p.partials + i64(partial) * (p.tile_tokens * p.tile_rows);
  }
};

// With no arithmetic between, clang 15 would choose between the two addresses, and copy the parameters to scratch.
AL_DEVICE u32 token_tiles(const Params& p) {
  return p.sorted.batches ? al::max(*p.sorted.batch_count, 0) : p.token_tiles;
}

// Tiles are numbered band by band, and within a band along the tokens first.
AL_DEVICE Piece whole_tile(const Params& p, u32 tile, u32 rank) {
  u32 band_first, width;
  if (p.sorted.batches) {
    const experts::Batch& near = p.sorted.batches[tile / p.row_tiles];
    band_first = near.band_first, width = near.band;
  } else {
    band_first = tile / (p.band * p.row_tiles) * p.band, width = al::min(p.band, p.token_tiles - band_first);
  }
  const u32 inside = tile - band_first * p.row_tiles, down = inside / width;
  const u32 along = ((band_first + inside - down * width) << p.paired()) + rank;
  const int first = along * p.tile_tokens;
  experts::Batch batch{0, first, al::min(p.slots - first, p.tile_tokens), 0, 0};
  if (p.sorted.batches) batch = p.sorted.batches[along];
  return {batch.expert, batch.first, batch.count, int(down * p.tile_rows), 0, int(p.stages), -1};
}

// The stages of the split sets are numbered through. These map a sharer to its first, and a stage to its sharer.
AL_DEVICE u32 first_shared(const Params& p, u32 sharer) { return sharer * p.split_sets * p.stages / p.sharers; }
AL_DEVICE u32 sharer_of(const Params& p, u32 stage) {
  return ((stage + 1) * p.sharers - 1) / (p.split_sets * p.stages);
}

// This block's pieces. A sharer has fewer stages than a tile, so at most two of them are partial.
class Pieces {
 public:
  AL_DEVICE explicit Pieces(const Params& p) : p_(p), next_(al::block_x() >> p.paired()) {}

  AL_DEVICE bool next(Piece& piece) {
    const Params& p = al::reread(p_);
    const u32 worker = al::block_x() >> p.paired(), rank = al::block_x() & p.paired();
    const u32 whole = token_tiles(p) * p.row_tiles - p.split_sets * p.gang;
    u32 tile = next_, begin = 0, end = p.stages;
    next_ += p.workers;
    int partial = -1;
    if (tile >= whole) {  // `whole` is then a multiple of the workers
      const u32 sharer = worker / p.gang;
      if (sharer >= p.sharers) return false;
      const u32 first = first_shared(p, sharer), last = first_shared(p, sharer + 1);
      const u32 set = first / p.stages + (tile - whole) / p.workers, origin = set * p.stages;
      if (origin >= last) return false;
      tile = whole + (set - sharer) * p.gang + worker, partial = al::block_x() + (set * p.gang << p.paired());
      begin = al::max(first, origin) - origin, end = al::min(last - origin, end);
    }
    piece = whole_tile(p, tile, rank);
    piece.first_stage = begin, piece.end_stage = end, piece.partial = partial;
    return true;
  }

 private:
  const Params& p_;
  u32 next_;
};

// Writes the results of token t from row r on. sums(r) gives a vector of the complete sums from there.
template <class Sums>
AL_DEVICE void finish(const Params& p, const Piece& piece, int t, int r, Sums sums) {
  const int column = (piece.first_row >> p.gated) + r, count = (p.outputs >> p.gated) - column;
  if (count <= 0) return;
  auto values = sums(r);
  if (p.gated) values = experts::swiglu(values, sums(r + p.tile_rows / 2), p.activation);
  write_results(p, piece.first_token + t, column, count, values);
}

// On a GPU, a block leaves the sums of some tokens in LDS as [token][Rows + kSumsPadding], and its threads share this.
constexpr int kSumsPadding = 4;

template <int Rows, int Threads>
AL_DEVICE void drain(const Params& p, const Piece& piece, const float* sums, int first, int tokens, int thread) {
  static_assert(Threads % (Rows / 4) == 0);
  const int start = u32(thread << p.gated) / (Rows / 4), r = 4 * thread - start * (Rows >> p.gated);
  AL_NO_UNROLL
  for (int t = start; t < al::min(tokens, piece.tokens - first); t += Threads / (Rows / 4) << p.gated) {
    const auto at = [&](int row) { return al::widen(al::load<4>(sums + t * (Rows + kSumsPadding) + row)); };
    if (piece.partial >= 0) {
      al::store(piece.partial_sums(p) + (first + t) * Rows + r, al::narrow<float>(at(r)));
    } else {
      finish(al::reread(p), piece, first + t, r, at);
    }
  }
}

}  // namespace gemm
