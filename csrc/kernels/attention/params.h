// What the attention launcher and kernels share.
#pragma once

#include <al/divisor.h>
#include <al/formats.h>
#include <al/kernel.h>

namespace attention {

using al::i32;
using al::i64;
using al::lowest_bit;
using al::u16;
using al::u32;
using al::u8;

enum Format { kDense, kE4m3fn, kE4m3fnuz, kInt8, kInt8Groups, kInt4 };  // as in configs/modules.json

using T = AL_DTYPE;
constexpr Format kFormat = Format(AL_FORMAT);
constexpr int D = AL_HEAD_SIZE;
constexpr bool kFp8 = kFormat == kE4m3fn || kFormat == kE4m3fnuz, kGroups = kFormat == kInt8Groups || kFormat == kInt4;
constexpr int kBits = kFormat == kDense ? 16 : kFormat == kInt4 ? 4 : 8;
using Code = al::Pick<kFormat == kDense, u16, u8>;  // an int4 one has two channels
using ScaleBits = al::Pick<kGroups, u16, u32>;

// What the fast kernels ask of a row's address. Two formats put scales between the rows.
constexpr int kAlignment = kFormat == kInt8 ? 4 : al::min(16, lowest_bit(kFormat == kInt4 ? D / 2 + D / 16 : D));

// An array of a cache. Strides count bytes.
struct Plane {
  u8* data;
  i64 block, slot, head, item;

  constexpr u8* row(i64 in_block, int in_slot, int in_head) const {
    return data + in_block * block + in_slot * slot + in_head * head;
  }
};

struct Cache {
  Plane codes[2], scales[2];  // of the keys, and of the values
  int blocks, block_size, heads, group_shift;
  al::Divisor by_block_size, by_heads;

  // What a block table's entry stands for, whatever it holds.
  constexpr u32 block_for(u32 entry) const { return al::min<u32>(entry, blocks - 1); }
};

// Where a token is in a cache.
struct Place {
  u32 block, slot;
};

constexpr u32 group_of(const Cache& cache, u32 channel) {
  return channel >> (kFormat == kInt4 ? 5 : cache.group_shift);
}

// [tokens, heads, D]. Strides count elements.
template <class Element>
struct Heads {
  Element* data;
  i64 token, head, channel;

  constexpr Element* at(i64 in_token, int in_head, int in_channel) const {
    return data + in_token * token + in_head * head + in_channel * channel;
  }
};

// A vector of int32 or int64.
struct Integers {
  const void* data;
  i64 step;
  bool wide;

  constexpr i64 at(i64 index) const {
    return wide ? static_cast<const i64*>(data)[index * step] : static_cast<const i32*>(data)[index * step];
  }
};

// The low words of a block table. Strides count words.
struct Table {
  const u32* data;
  i64 row, column;
};

template <class Element>
struct TransferParams {
  Cache cache;
  Heads<Element> sides[2];
  Integers slots;
  u32 rows;  // tokens * heads
};

// A block takes some rows of one sequence, a KV head, and one split of the tokens that those see. A row is a query
// token and one of the heads of its group.
struct Params {
  Cache cache;
  Heads<const T> query;
  Heads<T> out;
  float* lse;
  Table table;
  Integers lengths, starts;
  int tokens, batch, group, longest, window;
  float scale, softcap;
  u32 items, splits;  // each item has so many
  u32 spares;         // further splits, for long sequences
  u32 owners;         // of partial results: the tokens, or if only spares split them, the sequences from number -1 on
  u32 block_works;    // that a block takes in a row. It divides the KV heads
  al::Divisor by_group;
  float* partials;  // [owners * splits + spares, heads, kPartial]
};

// Unnormalised sums, their exponent and their divisor; and in a row's first, its Share of the spares.
constexpr int kPartial = D + 4;

constexpr int kLeastSplitTokens = 256;  // a tile or two for each wave

// The lanes that share a row if each takes so many channels.
constexpr int row_lanes(int channels) { return al::kGpu ? (D == 96 ? 128 : D) / channels : 1; }

// A GPU's lane writes 16 bytes of codes, or fewer where those would be many stores.
constexpr int kWriteChannels = kFormat == kInt8 ? 8 : 128 / kBits, kReadChannels = 8;
constexpr int kTransferThreads = al::block_size(256);

// In the merge, some sets of lanes take turns at the splits, with a few loads in flight.
constexpr int kMergeThreads = al::block_size(256), kMergeLanes = al::kGpu ? D / 4 : 1, kMergeLoads = al::kGpu ? 8 : 1;

// The matrix tile serves where a lane's sums are its own part of the next operand.
constexpr bool kHasMatrix = al::kHasMatrix && al::kGfx != 11;

// Of kernel: for a few rows, for many, for any layout, and in place of the second on Hopper.
enum Kind { kNarrow, kWide, kStrided, kWarpgroups };

constexpr int kTileTokens = 32, kWaves = al::kGpu ? 4 : 1;
constexpr int kLdsBytes = al::kHopper ? 113 << 10 : al::kMostLds;  // for each of two blocks
constexpr bool kMuchLds = kLdsBytes > 64 << 10, kHasWarpgroups = al::kHopper && kFormat == kDense;
constexpr bool kHasWide = kHasMatrix && (D <= 128 || kMuchLds) && !kHasWarpgroups;

// Whether each wave has room in LDS for a tile of its own, and can fill it in the background.
constexpr bool owns_stages(Kind kind) { return kind == kNarrow && kMuchLds && kAlignment >= 4; }

// The most sets of rows that a block has. Waves that share a set take turns at its tiles.
constexpr int row_sets(Kind kind) { return owns_stages(kind) ? 2 : kWaves; }

// Blocks that a compute unit runs at once.
constexpr int resident(Kind kind) { return !al::kGpu || kind == kWarpgroups || (owns_stages(kind) && D > 128) ? 1 : 2; }

// Where registers are too few for the sums of all channels, two blocks take half of the values each.
constexpr int slices(Kind kind) {
  return kind == kNarrow && D > 128 && kHasMatrix && al::kWave == 32 && !kMuchLds ? 2 : 1;
}

constexpr int wave_rows(Kind kind) {
  if (!al::kGpu || (kind == kWide && D <= 128 && (kMuchLds || al::kWave == 64))) return 32;
  return kind == kStrided ? 1 : kHasMatrix ? 16 : D <= 128 ? 4 : 2;
}

constexpr int kMostBlockWorks = 8;

constexpr int block_rows(Kind kind) { return kind == kWarpgroups ? 128 : row_sets(kind) * wave_rows(kind); }
constexpr int block_threads(Kind kind) { return (kind == kWarpgroups ? 12 : kWaves) * al::kWave; }

}  // namespace attention

AL_DECLARE_KERNEL(attention_write, attention::TransferParams<const attention::T>, attention::kTransferThreads);
AL_DECLARE_KERNEL(attention_read, attention::TransferParams<float>, attention::kTransferThreads);
AL_DECLARE_KERNEL(attention_merge, attention::Params, attention::kMergeThreads);
AL_DECLARE_KERNEL(attention_narrow, attention::Params, attention::kWaves* al::kWave);
AL_DECLARE_KERNEL(attention_wide, attention::Params, attention::kWaves* al::kWave);
AL_DECLARE_KERNEL(attention_strided, attention::Params, attention::kWaves* al::kWave);
AL_DECLARE_KERNEL(attention_warpgroups, attention::Params, attention::block_threads(attention::kWarpgroups));
