// The cost model: how long a tile takes on a product, with its last round whole or split.
#pragma once

#include "params.h"

namespace gemm {

// What a launch row says of its tile, on a full GPU whose operands come from L2.
struct Speed {
  int columns_ns, tile_ns;  // for a block to multiply 128 columns, and to start and end a tile
};

// Fitted to sweeps on Hopper. The rates are for each compute unit.
constexpr float kMemoryBytesPerNs = 22, kCacheBytesPerNs = 32;
constexpr float kFinishNs = 2000;                     // for the launch that adds partial sums
constexpr float kPairFactor = 0.973f, kPairNs = 250;  // pairs load less, and start later
constexpr float kStraddleFactor = 1.1f;  // Stream-K's blocks are at different places in K, so L2 merges fewer requests
constexpr float kAloneFactor = 0.85f;    // for a block whose compute unit has room for more
constexpr float kBurstNs = 50'000,
                kPowerRows = 8;     // a longer run is held back by power, of which small tiles draw more
constexpr float kIdleGain = 0.06f;  // in clock rate, from the power that idle units leave

// As in Params.
struct Grid {
  u32 workers, gang, sets, sharers;
};

struct Costing {
  const Params& p;  // with its tiles counted
  const Tile& tile;
  Speed speed;
  int units;

  // Of one stage, while so many workers run: a little more than the slower of its arithmetic and its weights' way from
  // memory, which they take once for a band.
  float stage_ns(u32 active, float factor) const {
    const u32 blocks = active << p.paired();
    const float crowding = float((blocks + units - 1) / units) / tile.working(),
                filled = float(blocks) / (units * tile.working());
    const float multiplying = factor * speed.columns_ns * tile.depth() / 128.0f * al::max(crowding, kAloneFactor) *
                              (1 - kIdleGain * (1 - filled));
    const float weight_bytes = tile.rows * tile.depth() * (kKind == kInt4 ? 0.53f : sizeof(WeightElement));
    const float readers = p.sorted.batches
                              ? al::max(1.0f, float(p.token_tiles) / p.choices.experts)
                              : al::min<u32>(p.band << p.paired(), u32(p.slots + tile.tokens - 1) / tile.tokens);
    const float loading = blocks * weight_bytes / readers / (units * kMemoryBytesPerNs);
    const float slower = al::max(multiplying, loading), ratio = al::min(multiplying, loading) / slower;
    return slower * (1 + 0.12f * ratio * ratio * ratio * ratio);
  }

  i64 partial_bytes(Grid grid) const {
    return i64(grid.sharers + grid.sets - 1) * grid.gang * tile.rows * tile.tokens * 4 << p.paired();
  }

  float ns(Grid grid) const {
    const float alone = unpaired_ns(grid),
                drawn = al::max(alone - kBurstNs, 0.0f) * kPowerRows * (1.0f / tile.rows + 1.0f / tile.tokens);
    return p.pairs ? (alone + drawn) * kPairFactor + kPairNs : alone + drawn;
  }

  float unpaired_ns(Grid grid) const {
    const i64 rounds = al::ceil_div(i64(p.row_tiles) * p.token_tiles - grid.sets * grid.gang, grid.workers);
    const float whole = rounds ? rounds * (p.stages * stage_ns(grid.workers, 1) + speed.tile_ns) : 0;
    if (!grid.sets) return whole;
    const bool straddles = grid.sharers % grid.sets;
    const float bytes = partial_bytes({0, grid.gang, straddles ? grid.sets : 1, grid.sharers});
    return whole +
           al::ceil_div(i64(grid.sets) * p.stages, grid.sharers) *
               stage_ns(grid.sharers * grid.gang, straddles ? kStraddleFactor : 1) +
           speed.tile_ns * (1 + straddles) + kFinishNs + 2 * bytes / (units * kCacheBytesPerNs);
  }
};

}  // namespace gemm
