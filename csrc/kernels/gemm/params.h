// What the gemm launcher and kernels share.
#pragma once

#include <al/tensor_map.h>

#include "../experts/sorting.h"
#include "../products/prepare.h"

namespace gemm {

using namespace products;

enum Case { kPlain, kGeneral, kTma, kTmaTransposed, kTmaGroups };  // as in configs/modules.json

// A kernel's compile-time shape. See docs/tuning.md.
struct Tile {
  int for_case;
  int rows, tokens, wave_rows, wave_tokens, bytes, read, resident;

  constexpr bool is_tma() const { return for_case >= kTma; }
  constexpr bool keeps_fp8() const { return kKind == kW8a8 && (is_tma() || (al::kMatrixFp8 && for_case == kPlain)); }
  constexpr int depth() const { return bytes / (kKind == kFloat32 ? 4 : keeps_fp8() ? 1 : 2); }  // columns of a stage

  // Blocks on a compute unit. One dense TMA tile keeps it busy, and the other places let the next launch start early.
  constexpr int working() const { return is_tma() && !kScaled ? 1 : resident; }

  // Two more waves load a TMA tile. They need two idle ones beside them to hand their registers on.
  constexpr bool hands_registers() const { return is_tma() && rows >= 128 && resident == 1; }
  constexpr int threads() const {
    return (rows / wave_rows * (tokens / wave_tokens) + 2 * is_tma() + 2 * hands_registers()) * al::kWave;
  }
};

// The result is cut into tiles, and K into stages. A worker is a block, or a pair of them with a tile of twice the
// size. Workers take whole tiles in turn, but the last ones may be split. Then `gang` neighbouring workers move
// together over as many neighbouring tiles, so that they still share a weight in L2. `sharers` such gangs divide the
// stages of `split_sets` such sets evenly, and write partial sums, which gemm_finish adds.
struct Params : Product {
  experts::Sorted sorted;  // if it has batches, they take the place of the tiles along the tokens

  int tile_rows, tile_tokens;  // of a block
  bool pairs;                  // two blocks in a cluster take neighbouring tokens, and each loads half of their weights
  u32 row_tiles, token_tiles;
  u32 band;  // tiles along the tokens that follow each other, so that a round's operands stay in L2
  u32 stages, workers;
  u32 gang, split_sets, sharers;
  float* partials;  // [sharers + split_sets - 1, blocks of a gang, tile_tokens, tile_rows]

  constexpr int paired() const { return al::kHopper && pairs; }
};

// An operand for the TMA. That takes 11 clocks to clear each row outside an array, so the last box has a map of its
// own.
struct Boxes {
  al::TensorMap whole, last;
  int rows, last_rows, end;  // of each; and of the operand

  constexpr int rows_from(int first) const { return first >= end ? 0 : end - first == last_rows ? last_rows : rows; }
  constexpr const al::TensorMap& map_from(int first) const { return end - first == last_rows ? last : whole; }
};

struct TileParams : Params {
  Boxes weight_boxes, x_boxes;
  al::TensorMap out_map;
  bool has_out_map;

  // Whether a tile's rows come in two boxes.
  constexpr bool halves_weight() const { return gated || pairs || weight.column != 1; }
};

constexpr int kTmaOutTokens = 32;  // in a box of the result

constexpr int kFinishThreads = al::block_size(256), kFinishSums = 1024;  // of a block
constexpr int kCpuRows = 480, kCpuTokens = 128;                          // the most in a tile

}  // namespace gemm

AL_DECLARE_KERNEL(gemm_finish, gemm::Params, gemm::kFinishThreads);
AL_DECLARE_KERNEL(gemm_cpu, gemm::Params, 1);

#define AL_DECLARE_TILE(name, ...) AL_DECLARE_KERNEL(name, gemm::TileParams, (gemm::Tile{__VA_ARGS__}.threads()))
