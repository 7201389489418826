// What the EXL3 launcher and kernels share. A layer takes three steps, each a kernel:
//
//   rotate    x * suh, and the Hadamard transform, into fp16
//   product   times the decoded trellis, into fp32 sums
//   finish    the second transform, svh and the bias, and for experts the activation; or `combine`, which adds them
//
// For many tokens, `decode` and a GEMM take the product's place.
#pragma once

#include <al/divisor.h>

#include "../experts/activation.h"
#include "../experts/sorting.h"

namespace exl3 {

using al::f16;
using al::i32;
using al::i64;
using al::u16;
using al::u32;
using al::u8;

constexpr int kSpan = 128;  // of a transform; also the outputs of a tile, and the inputs in which it is dealt out

// As the C ABI has it.
enum Codebook { k3Inst, kMcg, kMul1 };
struct Format {
  i64 offset, tile_row, half_bits, codebook;
};

// A matrix of f16, of bf16 if it is `brain`, or of fp32 if it is `wide`.
struct Values : products::Table {
  bool brain;
  bool in_packs;  // whether its rows are whole, aligned packs of 8
};

// `sides` projections for each expert, or one layer.
struct Layers {
  const u16* trellis;
  const Format* formats;  // null for one layer
  Format format;
  const f16 *suh, *svh, *bias;
  int sides, k, outputs;

  constexpr u32 k_spans() const { return u32(k + kSpan - 1) / kSpan; }
  constexpr u32 output_spans() const { return u32(outputs + kSpan - 1) / kSpan; }
};

// What `rotate` found out about a row.
struct alignas(16) Note {
  i32 batch;  // -1 if it is in none
  i32 expert, place;
  float factor;  // that undoes its scaling into the range of fp16, and normalises both transforms
};

// Rows are multiplied in batches, which share an expert. A tile is a batch, a side and a span of outputs. All tiles'
// spans of inputs in a row are dealt out evenly to the blocks. The first of a tile's blocks writes `sums`, and any
// other its own part of `extras`.
struct Product {
  Layers layers;
  int rows, batch_log2;
  const experts::Batch* batches;  // null if the rows are simply cut in turn
  const i32 *batch_count, *batch_of;
  f16* rotated;   // [sides, rows, K], in the order of operand_place
  Note* notes;    // [sides, rows]
  float* sums;    // [sides, rows, N]
  float* extras;  // [blocks, min(rows, batch_rows()), kSpan]
  u32 blocks;
  bool whole_tiles;  // each block takes one, and there are no extras

  constexpr int batch_rows() const { return 1 << batch_log2; }
};

struct RotateParams {
  Product product;
  Values x;
  bool silu;
  const i32* sources;  // row r comes from row by_source.divide(sources[r]) of x, or from row r if this is null
  al::Divisor by_source;
  int x_rows;
  int parts_log2, block_sides;
};

struct FinishParams {
  Product product;
  Values out, bias, gate;
  experts::Activation activation;  // of two sides
};

struct CombineParams {
  Product product;
  Values out, weights;
  experts::Choices choices;
  const i32* places;
};

struct DecodeParams {
  f16* decoded;  // [N, K], in the order of operand_place
  const u16* trellis;
  Format format;
  u32 k_spans;
};

struct CutParams {
  const i32* bounds;
  int experts, first, rows, batch_rows, most_batches;
  experts::Sorted sorted;
};

// A transform's values are spread over some lanes.
constexpr int kRotateLanes = al::kGpu ? 8 : 1, kTurnThreads = al::block_size(32);
constexpr int finish_lanes(bool shared_tiles) { return !al::kGpu ? 1 : shared_tiles ? 32 : 8; }

constexpr int kRotateThreads = al::block_size(al::kMaxCluster > 1 ? 896 : 512), kFinishThreads = al::block_size(256);
constexpr int kProductThreads = al::block_size(4 * al::kWave), kDecodeThreads = al::block_size(4 * kSpan);

enum Kind { kFew, kMany, kPortable };  // of product kernel. The first two use the matrix tile

// RDNA3's operands take twice the registers, and leave none for the sums of 64 rows.
constexpr int batch_rows(Kind kind) { return !al::kGpu ? 32 : kind != kMany ? 16 : al::kGfx == 11 ? 32 : 64; }

// Blocks that a compute unit runs at once.
constexpr int resident(Kind kind) { return !al::kGpu ? 1 : kind == kFew ? 4 : 3; }

}  // namespace exl3

AL_DECLARE_KERNEL(exl3_cut, exl3::CutParams, experts::kThreads);
AL_DECLARE_KERNEL(exl3_decode, exl3::DecodeParams, exl3::kDecodeThreads);
AL_DECLARE_KERNEL(exl3_rotate, exl3::RotateParams, exl3::kRotateThreads);
AL_DECLARE_KERNEL(exl3_few, exl3::Product, exl3::kProductThreads);
AL_DECLARE_KERNEL(exl3_many, exl3::Product, exl3::kProductThreads);
AL_DECLARE_KERNEL(exl3_portable, exl3::Product, exl3::kProductThreads);
AL_DECLARE_KERNEL(exl3_finish, exl3::FinishParams, exl3::kFinishThreads);
AL_DECLARE_KERNEL(exl3_finish_shared, exl3::FinishParams, exl3::kFinishThreads);
AL_DECLARE_KERNEL(exl3_combine_shared, exl3::CombineParams, exl3::kFinishThreads);
AL_DECLARE_KERNEL(exl3_combine, exl3::CombineParams, exl3::kFinishThreads);
