// What the attention launcher and kernels share.
#pragma once

#include <al/formats.h>
#include <al/kernel.h>

namespace attention {

using al::i32;
using al::i64;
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

constexpr int lowest_bit(int value) { return value & -value; }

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

// A matrix or vector of int32 or int64.
struct Integers {
  const void* data;
  i64 row, column;
  bool wide;

  constexpr i64 at(i64 in_row, i64 in_column = 0) const {
    const i64 place = in_row * row + in_column * column;
    return wide ? static_cast<const i64*>(data)[place] : static_cast<const i32*>(data)[place];
  }

  constexpr u32 low_word(u32 in_row, u32 in_column) const {
    return static_cast<const u32*>(data)[in_row * (row * (1 + wide)) + in_column * (column * (1 + wide))];
  }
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
  Integers table, lengths, starts;
  int tokens, batch, group, longest, window;
  float scale, softcap;
  u32 items, splits;
  float* partials;  // [tokens, heads, splits, kPartial]: unnormalised sums, their exponent and their divisor
};

constexpr int kPartial = D + 4;

// In a transfer, each lane takes 8 channels on a GPU.
constexpr int kRowLanes = !al::kGpu ? 1 : D <= 64 ? 8 : D <= 128 ? 16 : 32;
constexpr int kTransferThreads = al::block_size(256), kMergeThreads = al::block_size(256);

// The matrix tile serves where a lane's sums are its own part of the next operand.
#if defined(AL_SM) || AL_GFX >= 12 || (AL_GFX == 9 && (AL_GFX_ID == 0x90a || AL_GFX_ID >= 0x940))
constexpr bool kHasMatrix = true;
#else
constexpr bool kHasMatrix = false;
#endif

enum Kind { kNarrow, kWide, kStrided };  // of kernel: for a few rows, for many, and for any layout

constexpr int kTileTokens = 32, kWaves = al::kGpu ? 4 : 1;
#if AL_SM == 90
constexpr int kLdsBytes = 113 << 10;  // for each of two blocks
#elif defined(AL_SM)
constexpr int kLdsBytes = 48 << 10;
#else
constexpr int kLdsBytes = 64 << 10;
#endif
constexpr bool kMuchLds = kLdsBytes > 64 << 10, kHasWide = kHasMatrix && (D <= 128 || kMuchLds);

// Where registers are too few for the sums of all channels, two blocks take half of the values each.
constexpr int slices(Kind kind) {
  return kind == kNarrow && D > 128 && kHasMatrix && al::kWave == 32 && !kMuchLds ? 2 : 1;
}

constexpr int wave_rows(Kind kind) {
  if (!al::kGpu || (kind == kWide && D <= 128 && (kMuchLds || al::kWave == 64))) return 32;
  return kind == kStrided ? 1 : kHasMatrix ? 16 : D <= 128 ? 4 : 2;
}

}  // namespace attention

AL_DECLARE_KERNEL(attention_write, attention::TransferParams<const attention::T>, attention::kTransferThreads);
AL_DECLARE_KERNEL(attention_read, attention::TransferParams<float>, attention::kTransferThreads);
AL_DECLARE_KERNEL(attention_merge, attention::Params, attention::kMergeThreads);
AL_DECLARE_KERNEL(attention_narrow, attention::Params, attention::kWaves* al::kWave);
AL_DECLARE_KERNEL(attention_wide, attention::Params, attention::kWaves* al::kWave);
AL_DECLARE_KERNEL(attention_strided, attention::Params, attention::kWaves* al::kWave);
