// A tile of tokens, as the cache holds it. Unused slots are never read. A wave reads any tile through a view:
//
//   load(run, side, tokens, channels)    so far past the lane's Origins, which is known at compile time
//   token_scale(side, tokens)            for int8, past the origin of the values on both sides
#pragma once

#include "runs.h"
#include "work.h"

namespace attention {

// Where a lane's first runs of keys and of values are in a tile.
struct Origins {
  int tokens[2], channels[2];
};

// Each 16 tokens of a tile lie in one block. These are the table's own words, so nothing waits for them until they are
// used.
struct TileBlocks {
  u32 entries[2];

  static AL_DEVICE u32 number(const Cache& cache, const Range& range, int first, int half) {
    return cache.by_block_size.divide(al::min(first + 16 * half, range.high));
  }

  template <class BlockWork>
  static AL_DEVICE TileBlocks of(const Params& p, const BlockWork& work, const Range& range, int first) {
    return {{work.entry(p, number(p.cache, range, first, 0)), work.entry(p, number(p.cache, range, first, 1))}};
  }
};

// In the cache itself. To be read there, the cache must be plain: its rows contiguous and aligned, and its strides
// within 32 bits. A token that no row sees then stands for the nearest that one does.
class CachedTile {
 public:
  // Unless it `exists`, no token is seen.
  AL_DEVICE CachedTile(const Cache& cache, const Range& range, TileBlocks blocks, int head, int first, bool exists)
      : cache(cache), head_(head), low_(range.low - first), high_(range.high - first) {
    seen_ = exists ? ~0u << al::max(low_, 0) % 32u & ~0u >> al::max(31 - high_, 0) % 32u : 0;
    AL_EACH (half, 2) {
      blocks_[half] = cache.block_for(blocks.entries[half]);
      slots_[half] = first + 16 * half - TileBlocks::number(cache, range, first, half) * cache.block_size;
    }
  }

  const Cache& cache;

  struct View {
    const CachedTile& tile;
    Origins origins;

    template <int Width>
    AL_DEVICE void load(Run<Width>& run, int side, int tokens, u32 channels) const {
      const u32 token = origins.tokens[side] + tokens, channel = origins.channels[side] + channels;
      run.template load<kAlignment>(tile.at(tile.cache.codes[side], tokens / 16, token, channel * kBits / 8));
      if constexpr (kGroups) {
        run.words[run.kWords] = al::arch::load<u16>(
            tile.at(tile.cache.scales[side], tokens / 16, token, 2 * group_of(tile.cache, channel)));
      }
    }

    AL_DEVICE float token_scale(int side, int tokens) const {
      return al::arch::load<float>(tile.at(tile.cache.scales[side], tokens / 16, origins.tokens[1] + tokens, 0));
    }
  };

  // Bit t is set if any row sees token t.
  AL_DEVICE u32 seen() const { return seen_; }

  // Where each 16 tokens start.
  AL_DEVICE u32 block(int half) const { return half ? blocks_[1] : blocks_[0]; }
  AL_DEVICE u32 slot(int half) const { return half ? slots_[1] : slots_[0]; }

 private:
  AL_DEVICE const u8* at(const Plane& plane, int half, int token, u32 byte) const {
    using Offset = al::Pick<al::kPrefetches, al::u64, u32>;  // AMD adds 32 bits to a base that the wave shares
    const u32 own = slot(half) - 16 * half + al::min(al::max(token, low_), high_);
    return plane.row(0, 0, head_) + al::u64(block(half)) * u32(plane.block) + byte + Offset(own) * u32(plane.slot);
  }

  int head_, low_, high_;
  u32 seen_, blocks_[2], slots_[2];
};

}  // namespace attention
