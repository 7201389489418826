// Which kernel and grid a product takes, and its launch.
#pragma once

#include <aiter_lite/gemm.h>

#include "../products/arguments.h"
#include "cost.h"

// The builder lists the reachable tiles and launch rows in AL_TILES and AL_ROWS. See aiter_lite/jit/tuning.py.
#define AL_TILE(name, ...) AL_DECLARE_TILE(name, __VA_ARGS__);
AL_TILES
#undef AL_TILE

namespace gemm {

struct BuiltTile {
  al::Kernel<TileParams>* kernel;
  Tile tile;
};

struct LaunchRow {
  int tile;  // in kTiles
  i64 tokens, outputs, k;
  Speed speed;
};

// Each list ends with an entry that is not used, since it may have no other.
#define AL_TILE(name, ...) {&name, {__VA_ARGS__}},
inline const BuiltTile kTiles[] = {AL_TILES{nullptr, {}}};
#define AL_ROW(tile, tokens, outputs, k, ...) {tile, tokens, outputs, k, {__VA_ARGS__}},
constexpr LaunchRow kLaunchRows[] = {AL_ROWS{-1, 0, 0, 0, {}}};

// A matrix as the TMA sees it: with its contiguous axis along the rows.
template <class Element>
al::Boxed boxed(const Scaled<Element>& m, i64 matrices, i64 rows, i64 columns, int box_bytes, int box_rows) {
  constexpr i64 kBytes = sizeof(Element);
  if (m.column == 1)
    return {m.data, columns * kBytes, rows, matrices, m.row * kBytes, m.expert * kBytes, box_bytes, box_rows};
  return {m.data, m.row == 1 ? rows * kBytes : 0, columns, matrices, m.column * kBytes, m.expert * kBytes, 128, 64};
}

inline al::Boxed boxed_weight(const Product& p, int box_rows) {
  const i64 columns = kKind == kInt4 ? al::ceil_div(p.k, kInt4Block) * 16 : p.k;
  return boxed(p.weight, p.choices.ids.data ? p.choices.experts : 1, p.outputs, columns, kKind == kInt4 ? 64 : 128,
               box_rows);
}

inline al::Boxed boxed_x(const Product& p, int box_rows) { return boxed(p.x, 1, p.slots, p.k, 128, box_rows); }

inline bool suits(const Product& p, Case wanted) {
  if (wanted == kGeneral) return true;
  const auto& w = p.weight;
  if (p.k == 0 || !has_native_codes(p) || !in_reach(p.outputs, w.scale_row, p.k >> 5, w.scale_column)) return false;
  const int group_shift = al::min(kScaled ? w.column_shift : 31, kKind == kW8a8 ? p.x.column_shift : 31);
  if (wanted == kPlain) {
    const auto is_plain = [&](const auto& m, i64 rows) {
      return has_vectors(m, 0, 0) && m.row >= 0 && in_reach(rows, m.row * sizeof *m.data, p.k, 4);
    };
    return is_plain(w, p.gated ? p.outputs : 256) && is_plain(p.x, 256) && p.k * sizeof(InputElement) % 16 == 0 &&
           (kKind != kInt4 || w.scale_row >= 0) && (kKind != kW8a8 || !al::kMatrixFp8 || group_shift >= 6);
  }
  const bool transposed = w.column != 1 || p.x.column != 1;
  if (transposed && (kKind != kDense || (p.gated && p.outputs % 16))) return false;  // a box starts on 16 bytes
  const bool in_groups = group_shift < (kKind == kW8a8 ? 31 : 7);
  return wanted == (transposed  ? kTmaTransposed
                    : in_groups ? kTmaGroups
                                : kTma) &&
         boxed_weight(p, 0).is_mappable() && boxed_x(p, 0).is_mappable() && (group_shift >= 7 || kKind == kInt4) &&
         !p.x.e8m0 && in_reach(p.slots, p.x.scale_row, 0, 0);
}

// For experts, `token_tiles` is an estimate.
inline void count_tiles(Params& p, int rows, int tokens, int depth, bool pairs) {
  p.tile_rows = rows, p.tile_tokens = tokens, p.pairs = pairs, p.stages = al::ceil_div(p.k, depth);
  tokens <<= pairs;
  p.row_tiles = al::ceil_div(p.outputs, rows), p.token_tiles = al::ceil_div(p.slots, tokens);
  u32 most = al::max(2048 / tokens, 1);
  if (p.choices.ids.data) {
    const int active = al::max(al::min(p.slots, p.choices.experts), 1), usual = p.slots / active;
    const u32 each = al::ceil_div(usual + usual / 4, tokens);
    p.token_tiles = active * each, most = al::min<u32>(each, experts::kBand);
  }
  p.band = al::ceil_div(p.token_tiles, al::ceil_div(p.token_tiles, most));
  p.gang = 1, p.split_sets = p.sharers = 0;
}

struct Choice {
  const BuiltTile* built = nullptr;
  bool pairs = false;
  Grid grid = {};
  float ns = __builtin_inff();
};

struct Limits {
  int units;
  i64 partial_bytes;
  const i64* forced;  // AL_GEMM_FIELDS, or null

  bool allows(int field, i64 value) const { return !forced || forced[field] < 0 || forced[field] == value; }
};

// Keeps the cheapest grid of one tile, if that is better than `best`.
inline void consider(Params& p, const LaunchRow& row, bool pairs, const Limits& limits, Choice& best) {
  const Tile& tile = kTiles[row.tile].tile;
  count_tiles(p, tile.rows, tile.tokens, tile.depth(), pairs);
  const Costing costing{p, tile, row.speed, limits.units};
  const u32 places = al::max(limits.units * tile.working() >> p.paired(), 1);
  const i64 tiles = i64(p.row_tiles) * p.token_tiles;
  const auto offer = [&](i64 split, Grid grid) {
    const i64 stages = i64(grid.sets) * p.stages;
    const bool splits = grid.sets && grid.sets < grid.sharers && grid.sharers <= stages &&
                        stages * (grid.sharers + 1) < i64(1) << 32 &&
                        costing.partial_bytes(grid) <= limits.partial_bytes;
    if (!limits.allows(AL_GEMM_SPLIT, split) || (split != 1 && !splits)) return;
    if (const float ns = costing.ns(grid); ns < best.ns) best = {&kTiles[row.tile], pairs, grid, ns};
  };

  // Whole tiles are dealt evenly: a few workers alone in a last round would not fill the memory bus.
  offer(1, {p.sorted.batches ? places : u32(al::ceil_div(tiles, al::ceil_div(tiles, places))), 1, 0, 0});
  if (p.sorted.batches) return;
  const u32 gang = p.band == p.token_tiles && p.band * 4 <= places ? p.band : 1, gangs = places / gang,
            sets = tiles / gang % gangs;
  const u32 sharers = al::min<i64>(gangs, i64(sets) * p.stages);
  offer(0, {(tiles > sets * gang ? gangs : sharers) * gang, gang, sets, sharers});
  const u32 left = tiles % places;
  for (u32 parts = 2; parts <= 16 && left * parts <= places; parts += al::max(parts / 3, 1u))
    offer(parts, {tiles > places ? places : left * parts, 1, left, left * parts});
}

// The best case that the operands suit and a row covers. Each such row offers its tile, and the cheapest wins.
inline Choice choose(Params p, const Limits& limits) {
  Choice best;
  const bool named = limits.forced && limits.forced[AL_GEMM_TILE] >= 0;
  const i64 tokens = p.choices.ids.data ? p.slots / al::max(p.choices.experts, 1) : p.slots;
  constexpr Case kCases[] = {kTma, kTmaTransposed, kTmaGroups, kPlain, kGeneral};
  for (const Case wanted : kCases) {
    if (best.built || !limits.allows(AL_GEMM_CASE, wanted) || !suits(p, wanted)) continue;
    for (const LaunchRow* row = kLaunchRows; row->tile >= 0; ++row) {
      const Tile& tile = kTiles[row->tile].tile;
      const bool covers = tokens <= row->tokens && p.outputs <= row->outputs && p.k <= row->k;
      if (tile.for_case != wanted || !(named ? limits.allows(AL_GEMM_TILE, row->tile) : covers)) continue;
      const bool may_pair = tile.is_tma() && !p.sorted.batches && p.slots > tile.tokens;
      if (limits.allows(AL_GEMM_PAIRS, 0)) consider(p, *row, false, limits, best);
      if (may_pair && limits.allows(AL_GEMM_PAIRS, 1)) consider(p, *row, true, limits, best);
    }
  }
  return best;
}

// A transposed operand has its rows along a box's, so none of those is wholly outside.
inline al_status map_boxes(Boxes& boxes, al::Boxed array, int rows, int last_rows, bool transposed) {
  boxes.rows = rows, boxes.last_rows = transposed ? 0 : last_rows, boxes.end = transposed ? ~0u >> 1 : array.rows;
  const al_status status = al::encode(boxes.whole, array);
  array.box_rows = last_rows;
  return status || !boxes.last_rows ? status : al::encode(boxes.last, array);
}

inline al_status map_operands(TileParams& p) {
  const al::Boxed out{
      p.out.data, i64(p.outputs) * 2, p.slots, 1, p.out.row * 2, 0, 128, al::min(p.tile_tokens, kTmaOutTokens)};
  p.has_out_map = !p.sorted.batches && !p.out.wide && p.out.column == 1 && p.outputs % 8 == 0 && out.is_mappable() &&
                  !p.gate.data && p.bias.row == 0;
  const int rows = p.tile_rows >> p.halves_weight(), tokens = p.tile_tokens;
  al_status status =
      map_boxes(p.weight_boxes, boxed_weight(p, rows), rows, (p.outputs >> p.gated) % rows, p.weight.column != 1);
  if (!status) status = map_boxes(p.x_boxes, boxed_x(p, tokens), tokens, p.slots % tokens, p.x.column != 1);
  return status || !p.has_out_map ? status : al::encode(p.out_map, out);
}

inline al_status launch_on_gpu(const Params& product, const Choice& choice, al_stream stream) {
  if (!choice.built) return AL_INVALID_ARGUMENT;
  const Tile& tile = choice.built->tile;
  TileParams p = {};
  static_cast<Params&>(p) = product;
  count_tiles(p, tile.rows, tile.tokens, tile.depth(), choice.pairs);
  p.workers = choice.grid.workers, p.gang = choice.grid.gang, p.split_sets = choice.grid.sets,
  p.sharers = choice.grid.sharers;
  al::Grid grid{p.workers << p.paired(), tile.threads()};
  grid.cluster = 1 << p.paired(), grid.early_start = true;
  al_status status = tile.is_tma() ? map_operands(p) : AL_OK;
  if (!status) status = al::launch(*choice.built->kernel, grid, stream, p);
  grid = {al::ceil_div(tile.rows * al::min(tile.tokens, p.slots), kFinishSums), kFinishThreads,
          int(p.split_sets * p.gang << p.paired())};
  grid.early_start = true;
  return status ? status : al::launch<Params>(gemm_finish, grid, stream, p);
}

// Tiles are as large as they may be while each thread gets as many.
inline al_status launch_on_cpu(Params p, int threads, al_stream stream) {
  const auto even = [](i64 length, i64 parts, int unit) {
    return al::ceil_div(al::ceil_div(length, parts), unit) * unit;
  };
  const int tokens = p.sorted.batches ? kCpuTokens : even(p.slots, al::ceil_div(p.slots, kCpuTokens), 16);
  const i64 across = p.sorted.batches ? *p.sorted.batch_count : al::ceil_div(p.slots, tokens);
  const i64 parts = al::ceil_div(p.outputs, kCpuRows);
  const int rows = even(p.outputs, parts * across < 8 * threads ? even(parts, 1, threads) : parts, p.gated ? 96 : 48);
  count_tiles(p, rows, tokens, al::max(p.k, 1), false);
  al::Grid grid{p.workers = al::min<i64>(across * p.row_tiles, threads)};
  grid.bytes = al::min(double(p.slots) * p.outputs * p.k / 4, 1e18);  // what would take as long to copy
  return al::launch(gemm_cpu, grid, stream, p);
}

}  // namespace gemm
