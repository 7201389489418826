// What the launcher and the kernels of repack share.
#pragma once

#include <al/kernel.h>

#include "../products/int4_layout.h"

namespace repack {

using al::i32;
using al::i64;
using al::u32;
using products::kInt4Block;
using products::kInt4ScaleRows;
using T = AL_DTYPE;

constexpr int kBlockRows = 64, kThreads = al::block_size(kBlockRows);

// Blocks in x divide the rows, and `turns` blocks in y take turns at the columns.
struct Packed {
  u32 *codes, *groups;
  int rows, k, group_shift, turns;

  constexpr int blocks() const { return (u32(k) + kInt4Block - 1) / kInt4Block; }
  constexpr int group_count() const { return ((k - 1) >> group_shift) + 1; }
};

constexpr u32 interleaved_shift(u32 index) { return index / 2 * 4 + index % 2 * 16; }

struct Nibbles {
  const u32* words;
  i64 row, column;
  bool down, interleaved;

  constexpr u32 shift(u32 index) const { return interleaved ? interleaved_shift(index % 8) : index % 8 * 4; }
};

struct Floats {
  const T* data;
  i64 row, column;
};

struct RepackParams {
  Packed to;
  Nibbles codes, zeros;
  Floats scales;
  int zero_offset;
  const i32* order;
};

struct QuantizeParams {
  Packed to;
  Floats weight;
  bool symmetric;
  i32* fault;
};

}  // namespace repack

AL_DECLARE_KERNEL(int4_repack, repack::RepackParams, repack::kThreads);
AL_DECLARE_KERNEL(int4_find_scales, repack::QuantizeParams, repack::kThreads);
AL_DECLARE_KERNEL(int4_round, repack::QuantizeParams, repack::kThreads);
