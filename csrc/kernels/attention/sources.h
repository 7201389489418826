// Where a wave finds the packed codes and the scales of a tile of tokens. Both kinds of tile have:
//
//   load(run, side, half, token, channel)    `half` is token / 16, which is known at compile time
//   token_scale(side, half, token)           for int8
//
// A token that no row sees stands for the nearest that one does, so unused slots are never read.
#pragma once

#include "runs.h"
#include "work.h"

namespace attention {

// Each 16 tokens of a tile lie in one block.
struct TileBlocks {
  struct {
    int block, origin;  // the position of its slot 0
  } halves[2];

  template <class BlockWork>
  static AL_DEVICE TileBlocks of(const Params& p, const BlockWork& work, const Range& range, int first) {
    TileBlocks found;
    AL_EACH (half, 2) {
      const u32 number = u32(al::min(first + 16 * half, range.high)) / p.cache.block_size;
      found.halves[half] = {work.block_at(p, number), int(number * p.cache.block_size)};
    }
    return found;
  }
};

// In the cache itself.
struct CachedTile {
  using Offset = al::Pick<al::kPrefetches, al::u64, u32>;  // AMD adds 32 bits to a base that the wave shares

  const Cache& cache;
  const Range& range;
  TileBlocks blocks;
  int head, first;

  template <int Width>
  AL_DEVICE void load(Run<Width>& run, int side, int half, int token, u32 channel) const {
    const Plane &codes = cache.codes[side], &scales = cache.scales[side];
    run.template load<kAlignment>(at(codes, half, token, channel * kBits / 8));
    if constexpr (kGroups)
      run.words[run.kWords] = al::arch::load<u16>(at(scales, half, token, 2 * group_of(cache, channel)));
  }

  AL_DEVICE float token_scale(int side, int half, int token) const {
    return al::arch::load<float>(at(cache.scales[side], half, token, 0));
  }

  AL_DEVICE const u8* at(const Plane& plane, int half, int token, u32 byte) const {
    const u32 slot = al::min(al::max(first + token, range.low), range.high) - blocks.halves[half].origin;
    const u8* start = plane.row(u32(blocks.halves[half].block), 0, head);
    return start + byte + Offset(slot) * u32(plane.slot);
  }
};

// In LDS, still packed, for waves that share it. Rows are padded against bank conflicts.
template <int KeyBytesAtOnce, bool Strided>
class alignas(16) StagedTile {
  static constexpr int kRowBytes = D * kBits / 8, kTokenThreads = kWaves * al::kWave / kTileTokens;
  static constexpr int kKeyPitch = (al::ceil_div(kRowBytes, KeyBytesAtOnce) | 1) * KeyBytesAtOnce,
                       kValuePitch = (al::ceil_div(kRowBytes, 16) | 1) * 16;
  static constexpr int kScales = kGroups ? D / 32 : kFormat == kInt8,
                       kThreadScales = al::ceil_div(al::max(kScales, 1), kTokenThreads);
  using Scale = al::Pick<kGroups, u16, u32>;

 public:
  // A thread's scales wait in registers, since they are too small for a copy in the background.
  struct Scales {
    Scale at[2][kThreadScales];
  };

  // A few neighbouring threads take each token.
  template <class BlockWork>
  AL_DEVICE Scales start_filling(const Params& p, const BlockWork& work, const Range& range, int first) {
    const u32 position = al::min(al::max<int>(first + own_token(), range.low), range.high),
              number = position / p.cache.block_size;
    const u32 block = work.block_at(p, number), slot = position - number * p.cache.block_size;
    const auto row_in = [&](const Plane& plane) {
      return plane.row(block, 0, work.head) + slot * (Strided ? plane.slot : i64(u32(plane.slot)));
    };
    constexpr int kPass = kTokenThreads * kAlignment, kPasses = al::ceil_div(kRowBytes, kPass);
    constexpr bool kInBackground = al::kCopiesToShared && kAlignment >= 4;
    Scales scales = {};
    [[maybe_unused]] al::Pack<u8, kAlignment> pieces[2][kPasses] = {};
    const auto each_piece = [](auto visit) AL_INLINE {
      AL_EACH (pass, Strided ? 0 : kPasses) {
        const u32 offset = pass * kPass + own_part() * kAlignment;
        if (kRowBytes % kPass == 0 || offset < kRowBytes) visit(pass, offset);
      }
    };
    AL_EACH (side, 2) {
      each_piece([&](int pass, u32 offset) {
        const u8* from = row_in(p.cache.codes[side]) + offset;
        if constexpr (kInBackground) {
          al::copy_to_shared<kAlignment>(row(side, own_token()) + offset, from, true);
        } else {
          pieces[side][pass] = al::load<kAlignment>(from);
        }
      });
      if constexpr (Strided) {
        AL_NO_UNROLL
        for (u32 item = own_part(); item < kRowBytes / sizeof(Code); item += kTokenThreads) {
          al::arch::store(row(side, own_token()) + item * sizeof(Code),
                          al::arch::load<Code>(row_in(p.cache.codes[side]) + item * p.cache.codes[side].item));
        }
      }
      AL_EACH (i, kScales ? kThreadScales : 0) {
        scales.at[side][i] =
            al::arch::load<Scale>(row_in(p.cache.scales[side]) +
                                  (kGroups ? (Strided ? p.cache.scales[side].item : 2) *
                                                 group_of(p.cache, 32 * al::min<int>(own_scale(i), kScales - 1))
                                           : 0));
      }
    }
    AL_EACH (side, kInBackground ? 0 : 2)
      each_piece([&](int pass, u32 offset) { al::store(row(side, own_token()) + offset, pieces[side][pass]); });
    return scales;
  }

  // A barrier must follow.
  AL_DEVICE void finish_filling(const Scales& scales) {
    AL_EACH (side, 2)
      AL_EACH (i, kThreadScales) {
        if (own_scale(i) < kScales) scales_[side][own_scale(i)][own_token()] = scales.at[side][i];
      }
    al::wait_for_copies<0>();
  }

  template <int Width>
  AL_DEVICE void load(Run<Width>& run, int side, int, int token, u32 channel) const {
    run.template load<16>(row(side, token) + channel * kBits / 8);
    if constexpr (kGroups) run.words[run.kWords] = scales_[side][channel / 32][token];
  }

  AL_DEVICE float token_scale(int side, int, int token) const {
    return al::bit_cast<float>(u32(scales_[side][0][token]));
  }

 private:
  static AL_DEVICE u32 own_token() { return u32(al::thread_x()) / kTokenThreads; }
  static AL_DEVICE u32 own_part() { return u32(al::thread_x()) % kTokenThreads; }
  static AL_DEVICE int own_scale(int i) { return i * kTokenThreads + own_part(); }

  AL_DEVICE u8* row(int side, int token) { return side ? values_[token] : keys_[token]; }
  AL_DEVICE const u8* row(int side, int token) const { return side ? values_[token] : keys_[token]; }

  u8 keys_[kTileTokens][kKeyPitch], values_[kTileTokens][kValuePitch];
  Scale scales_[2][al::max(kScales, 1)][kTileTokens + 8];
};

}  // namespace attention
