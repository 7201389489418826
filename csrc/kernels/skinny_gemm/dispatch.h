// Which kernel a product takes, and its launch.
#pragma once

#include "../products/arguments.h"
#include "params.h"

// The builder lists the reachable tiles and launch rows in AL_TILES and AL_ROWS. See aiter_lite/jit/tuning.py.
#define AL_TILE(name, case, ...) AL_DECLARE_TILE(name, __VA_ARGS__);
AL_TILES
#undef AL_TILE

namespace skinny {

struct BuiltTile {
  al::Kernel<Params>* kernel;
  int for_case;
  Tile tile;
};

struct Launch {
  int waves, split, ahead;
};

struct LaunchRow {
  int tile;  // in kTiles
  i64 tokens, outputs, k;
  Launch launch;
};

// Each list ends with an entry that is not used, since it may have no other.
#define AL_TILE(name, case, ...) {&name, case, {__VA_ARGS__}},
inline const BuiltTile kTiles[] = {AL_TILES{nullptr, -1, {}}};
#define AL_ROW(tile, tokens, outputs, k, ...) {tile, tokens, outputs, k, {__VA_ARGS__}},
constexpr LaunchRow kLaunchRows[] = {AL_ROWS{-1, 0, 0, 0, {}}};

// No tile stands for the staged kernel.
struct Choice {
  const BuiltTile* built = nullptr;
  Launch launch = {};

  int batch_slots() const { return built ? built->tile.tokens : kStagedSlots; }
};

inline Choice first_row(Case wanted, i64 tokens, i64 outputs, i64 k) {
  for (const LaunchRow* row = kLaunchRows; row->tile >= 0; ++row) {
    if (kTiles[row->tile].for_case == wanted && tokens <= row->tokens && outputs <= row->outputs && k <= row->k) {
      return {&kTiles[row->tile], row->launch};
    }
  }
  return {};
}

inline Choice named(const i64* fields) {
  for (const BuiltTile* built = kTiles; built->kernel; ++built) {
    const Tile& t = built->tile;
    const i64 own[] = {built->for_case, t.matrix, t.tokens, t.rows, t.unroll, t.chunk, t.threads};
    if (!__builtin_memcmp(own, fields, sizeof own)) return {built, {int(fields[7]), int(fields[8]), int(fields[9])}};
  }
  return {};
}

inline bool is_plain(const Params& p) { return !p.order && has_vectors(p.x, p.slots, p.k); }

inline bool needs_preparing(const Params& p, const Choice& choice) {
  return choice.built && (!is_plain(p) || p.silu != (choice.built->for_case == kSilu));
}

inline bool suits_tiles(const Params& p) {
  const auto& w = p.weight;
  if (!al::kGpu || !has_vectors(w, p.outputs, p.k) || p.k == 0 || p.k % (kKind == kInt4 ? 8 : kVectorColumns))
    return false;
  if (!in_reach(p.outputs, w.scale_row, p.k >> 5, w.scale_column) || !in_reach(p.slots, p.k / 4, p.k, 1)) return false;
  if (!has_native_codes(p)) return false;
  return kKind != kW8a8 || (is_plain(p) && !p.x.e8m0 && p.x.column_shift >= 6 &&
                            in_reach(p.slots, p.x.scale_row, p.k >> 6, p.x.scale_column));
}

// `tokens` and `outputs` are what the launch rows see. `forced` names a row in their place.
inline Choice choose(const Params& p, i64 tokens, i64 outputs, bool can_prepare, const i64* forced = nullptr) {
  if (!suits_tiles(p)) return {};
  const bool small_groups = kKind == kInt4 && p.weight.column_shift < 7;
  Choice choice;
  if (forced) {
    choice = forced[0] == kChoices ? Choice{} : named(forced);
    if (choice.built && small_groups && choice.built->for_case != kSmallGroups) return {};
    if (choice.built && choice.built->for_case == kSilu && (!p.silu || needs_preparing(p, choice))) return {};
  } else {
    if (p.silu && !small_groups && is_plain(p)) choice = first_row(kSilu, tokens, outputs, p.k);
    if (!choice.built) choice = first_row(small_groups ? kSmallGroups : kPlain, tokens, outputs, p.k);
  }
  return needs_preparing(p, choice) && !(can_prepare && sizeof(InputElement) == 2) ? Choice{} : choice;
}

using al::floor_log2;

// Each block stages x, so there are as few as give every thread the same number.
inline int cpu_block_rows(i64 outputs) {
  outputs = al::max<i64>(outputs, 1);
  int threads = 1;
  al::compute_units(&threads);
  return al::ceil_div(outputs, al::ceil_div(outputs, i64(threads) * kStagedRows) * threads * 16) * 16;
}

// Sets the geometry, but for the batches.
inline al::Grid shape_blocks(Params& p, const Choice& choice) {
  al::Grid grid;
  grid.early_start = true;
  if (choice.built) {
    const Tile& tile = choice.built->tile;
    const int rows_log2 = floor_log2(tile.rows), least = p.gated && tile.rows == 1;  // a gate needs its up
    int waves_log2 = al::max(least, floor_log2(al::min(choice.launch.waves, tile.most_waves())));
    // No row is tuned on a k below 1024, where waves would be left with nothing to do.
    const int split = p.k < 1024 ? choice.launch.split * p.k / 1024 : choice.launch.split;
    p.split_log2 = al::min(floor_log2(split), waves_log2 - least);
    if (choice.built->for_case == kChoices) {
      waves_log2 = al::min(al::max(waves_log2, p.split_log2 + p.choices_log2), floor_log2(tile.most_waves()));
      p.split_log2 = al::min(p.split_log2 + p.choices_log2, waves_log2);
    }
    p.block_rows = 1 << (rows_log2 + waves_log2 - p.split_log2);
    p.ahead = choice.launch.ahead;
    grid.threads_x = al::kWave, grid.threads_y = 1 << waves_log2;
  } else {
    p.block_rows =
        al::kGpu ? al::min(1 << al::max(floor_log2(p.outputs / 256), 4), kStagedRows) : cpu_block_rows(p.outputs);
    grid.threads_x = kStagedThreads;
  }
  return grid;
}

// p.batches, p.batch_slots and p.slots are set, and are within the limits of a grid.
inline al_status launch(Params p, const Choice& choice, T* scratch, al_stream stream) {
  if (needs_preparing(p, choice)) {
    if (const al_status status = prepare(p, nullptr, scratch, stream)) return status;
  }
  al::Grid grid = shape_blocks(p, choice);
  // Blocks that may read the same weights are neighbours. A GPU's routed groups do not, and the empty ones come last.
  const i64 row_blocks = al::ceil_div(p.outputs, p.block_rows);
  p.rows_first = al::kGpu && p.groups;
  p.fast_blocks = p.rows_first ? row_blocks : p.batches;
  grid.blocks_x = row_blocks * p.batches;
  grid.bytes = i64(p.outputs) * p.k * al::min(p.slots, 1 << 10) * 2;
  return al::launch(choice.built ? *choice.built->kernel : skinny_staged, grid, stream, p);
}

}  // namespace skinny
