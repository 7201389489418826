// How the launcher splits sequences among blocks, and has their parts merged.
#pragma once

#include "params.h"

namespace attention {

// The fewest that keep the device evenly busy. On a GPU, each further round of blocks pays for starting and ending
// them.
inline u32 choose_splits(const Params& p, i64 blocks, i64 places, i64 room) {
  constexpr float kRoundCost = al::kGpu ? 0.25f : 0.01f;
  const i64 most = al::min<i64>(al::min<i64>(room, 128), al::min(p.longest, p.window) / kLeastSplitTokens);
  u32 best = 1;
  float best_speed = 0;
  for (i64 splits = 1; splits <= most && best_speed < 0.9f; ++splits) {
    const i64 rounds = al::ceil_div(blocks * splits, places);
    const float limit = 1 / (1 + kRoundCost * (rounds - 1)), speed = limit * (blocks * splits) / (rounds * places);
    if (limit < best_speed) break;
    if (speed > best_speed + 0.02f) best = splits, best_speed = speed;
  }
  return best;
}

// Where lengths may differ much, the device deals out further splits; in plain decoding, all but the first.
inline void add_spares(Params& p, int block_rows, i64 places, i64 room) {
  constexpr int kMostSequences = 1024;  // each block reads their lengths
  const bool plain = p.tokens == p.batch;
  const i64 round = al::ceil_div(places, p.cache.heads), splits = plain ? 1 : p.splits,
            owners = splits > 1 ? p.tokens : p.batch + 2;
  const i64 spares = (p.splits > 1 ? i64(p.batch) * p.splits : plain ? al::min<i64>(p.batch, round) : round) - 1;
  if (al::kGpu && spares > 0 && p.batch > 1 && p.batch <= kMostSequences && p.group <= block_rows &&
      al::min(p.longest, p.window) >= 4 * kLeastSplitTokens && owners * splits + spares <= room) {
    p.splits = splits, p.spares = spares, p.owners = owners;
  }
}

// `splits` is how many most rows have.
inline al_status merge(const Params& p, int splits, int units, al_stream stream) {
  const i64 rows = i64(p.owners) * p.cache.heads * p.group;
  const int parts = al::min<int>(al::ceil_div(splits, kMergeLoads / 2 + 1), kMergeThreads / kMergeLanes);
  al::Grid grid;
  grid.threads_x = al::ceil_div(parts * kMergeLanes, al::kWave) * al::kWave;
  grid.threads_y = rows < 2 * units ? 1 : kMergeThreads / grid.threads_x;
  grid.blocks_x = al::ceil_div(rows, grid.threads_y);
  grid.early_start = true, grid.bytes = rows * splits * kPartial * 4;
  return al::launch(attention_merge, grid, stream, p);
}

}  // namespace attention
