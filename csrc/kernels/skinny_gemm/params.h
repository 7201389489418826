// What the skinny_gemm launcher and kernels share.
#pragma once

#include "../products/prepare.h"

namespace skinny {

using namespace products;

enum Case { kPlain, kSilu, kSmallGroups, kChoices };  // as in configs/modules.json

constexpr int kVectorColumns = kKind == kInt4 ? 32 : 16 / sizeof(WeightElement);  // in 16 bytes of a weight's row

struct Params : Product {
  // A block takes some rows for one batch of slots.
  u32 batches, fast_blocks;      // the latter counts whichever changes from one block to the next:
  bool rows_first;               // the rows, or else the batches
  int block_rows, batch_slots;   // the former is a power of two on a GPU
  const experts::Group* groups;  // the batches, if they were routed; else, with ids, batch b is slot b alone
  bool routed_early;             // the batches may be read before wait_for_inputs()

  int split_log2;  // waves that share rows, and split k
  // For a tile of kChoices, batch b is token b. The waves that share rows then divide its choices first, and the block
  // writes their weighted sum.
  Table choice_weights;
  int choices_log2;
  int ahead;  // passes of a wave's loop that are prefetched while the kernel before drains
};

// A kernel's compile-time shape. See docs/tuning.md.
struct Tile {
  int matrix, tokens, rows, unroll, chunk, threads;

  // The waves of a block leave their sums in 32 KiB of LDS.
  constexpr int most_waves() const { return al::max(1, al::min(threads / al::kWave, 8192 / (tokens * rows))); }
};

constexpr int kStagedThreads = al::block_size(256);
constexpr int kStagedSlots = al::kGpu ? 4 : 16, kStagedRows = al::kGpu ? 32 : 256;  // the most in a block

}  // namespace skinny

AL_DECLARE_KERNEL(skinny_staged, skinny::Params, skinny::kStagedThreads);

#define AL_DECLARE_TILE(name, ...) \
  AL_DECLARE_KERNEL(name, skinny::Params, (skinny::Tile{__VA_ARGS__}.most_waves() * al::kWave))
