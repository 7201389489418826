// Tiles in LDS, still packed, and how they get there. A token that no row sees is zeros.
#pragma once

#include "sources.h"

namespace attention {

// How the rows of a plane, of up to `Bytes`, are copied: in aligned pieces. If rows are less aligned than that, the
// pieces that cover them are taken whole, and a row lies as far into its first in LDS as it does in the cache.
template <int Bytes, int RowAlignment, int Piece>
struct Pieces {
  static constexpr int kPiece = Piece, kSlack = Piece - RowAlignment, kCount = al::ceil_div(Bytes + kSlack, Piece);

  // It is the same four tokens on, and in every block.
  static AL_DEVICE u32 lead(const Plane& plane, int head, u32 token) {
    return kSlack
               ? (u32(reinterpret_cast<al::u64>(plane.data)) + head * u32(plane.head) + token % 4 * u32(plane.slot)) %
                     Piece
               : 0;
  }
};

constexpr int kRowBytes = D * kBits / 8, kScaleBytes = kGroups ? D / 16 : 4;
constexpr bool kSlotScales = kGroups || kFormat == kInt8;

// Copies of 4 bytes are too slow for decoding.
template <Kind K>
using CodePieces = Pieces<kRowBytes, kAlignment, K == kNarrow && kFormat == kInt8 ? 16 : kAlignment>;
template <Kind K>
using ScalePieces =
    Pieces<kScaleBytes, sizeof(ScaleBits), kCopiesInBackground && K != kStrided ? 4 : sizeof(ScaleBits)>;

AL_DEVICE u32 scale_bytes(const Cache& cache) { return kGroups ? 2 * group_of(cache, D) : 4; }

// Rows are padded against bank conflicts.
template <Kind K, int KeyBytesAtOnce>
struct alignas(16) Stage {
  static constexpr int kSpan = CodePieces<K>::kCount * CodePieces<K>::kPiece,
                       kKeyUnit = CodePieces<K>::kSlack ? 16 : KeyBytesAtOnce;
  static constexpr int kKeyPitch = (al::ceil_div(kSpan, kKeyUnit) | 1) * kKeyUnit,
                       kValuePitch = (al::ceil_div(kSpan, 16) | 1) * 16,
                       kScalePitch = (al::ceil_div(ScalePieces<K>::kCount * ScalePieces<K>::kPiece, 4) | 1) * 4;

  u8 codes[kTileTokens * (kKeyPitch + kValuePitch)], scales[kSlotScales ? 2 * kTileTokens * kScalePitch : 16];

  static constexpr int codes_at(int side) { return side * kTileTokens * kKeyPitch; }
  static constexpr int scales_at(int side) { return side * kTileTokens * kScalePitch; }
  static constexpr int pitch(int side) { return side ? kValuePitch : kKeyPitch; }

  // Where a lane reads any stage. Only rows with slack differ between its even and odd tokens.
  struct Places {
    int codes[2][2], scales[2][2];

    AL_DEVICE Places(const Cache& cache, int head, const Origins& origins) {
      AL_EACH (side, 2)
        AL_EACH (odd, 2) {
          const u32 token = origins.tokens[side], channel = origins.channels[side],
                    scaled = origins.tokens[side || !kGroups];
          codes[side][odd] =
              token * pitch(side) + channel * kBits / 8 + CodePieces<K>::lead(cache.codes[side], head, token + odd);
          scales[side][odd] = scaled * kScalePitch + (kGroups ? 2 * group_of(cache, channel) : 0) +
                              ScalePieces<K>::lead(cache.scales[side], head, scaled + odd);
        }
    }
  };

  struct View {
    const Stage& stage;
    const Cache& cache;
    Places places;

    template <int Width>
    AL_DEVICE void load(Run<Width>& run, int side, int tokens, u32 channels) const {
      constexpr bool kSlack = CodePieces<K>::kSlack;
      run.template load<kSlack ? kAlignment : 16>(stage.codes + places.codes[side][kSlack ? tokens % 2 : 0] +
                                                  codes_at(side) + tokens * pitch(side) + channels * kBits / 8);
      if constexpr (kGroups)
        run.words[run.kWords] = al::arch::load<u16>(scales_of(side, tokens) + 2 * group_of(cache, channels));
    }

    AL_DEVICE float token_scale(int side, int tokens) const { return al::arch::load<float>(scales_of(side, tokens)); }

    AL_DEVICE const u8* scales_of(int side, int tokens) const {
      return stage.scales + places.scales[side][ScalePieces<K>::kSlack ? tokens % 2 : 0] + scales_at(side) +
             tokens * kScalePitch;
    }
  };
};

// A thread's part in copying a plane's rows, of `LeastBytes` or more. A few neighbouring threads take each
// token.
template <Kind K, class P, int LeastBytes>
class RowMover {
  static constexpr int kThreads = K == kNarrow ? al::kWave : kWaves * al::kWave;
  static constexpr int kLanes = al::max(P::kCount >= 8 ? 8 : P::kCount > 3 ? 4 : 2, kThreads / kTileTokens);
  static constexpr int kAtOnce = kThreads / kLanes, kTokens = kTileTokens / kAtOnce,
                       kTurns = al::ceil_div(P::kCount, kLanes);

 public:
  AL_DEVICE RowMover(const Plane& plane, int head, u32 row_bytes, int lds_pitch) {
    const u32 byte = u32(al::thread_x()) % kLanes * P::kPiece, lead = P::lead(plane, head, token());
    place_ = token() * lds_pitch + byte, left_ = lead + row_bytes - byte;
    source_ = plane.row(0, 0, head) + al::u64(token() % 16) * u32(plane.slot) + byte - lead;
  }

  // Copies that go on in the background must be waited for. Others call meanwhile() between their loads and stores.
  template <class Meanwhile>
  AL_DEVICE void move(const CachedTile& tile, const Plane& plane, u8* to, int lds_pitch, Meanwhile meanwhile) const {
    const u32 seen = tile.seen() >> token();
    const auto each_piece = [&](auto visit) AL_INLINE {
      const u8* source = nullptr;
      AL_EACH (t, kTokens) {
        const int first = t * kAtOnce, half = kAtOnce > 16 ? token() / 16 : first / 16;
        source = first % 16
                     ? al::step_on(source, kAtOnce, plane.slot)
                     : al::step_on(al::step_on(source_, tile.block(half), plane.block), tile.slot(half), plane.slot);
        AL_EACH (turn, kTurns) {
          const int more = turn * kLanes * P::kPiece;
          if (more + (kLanes - 1) * P::kPiece < LeastBytes || more < left_)
            visit(t * kTurns + turn, to + place_ + first * lds_pitch + more, source + more, seen & 1u << first);
        }
      }
    };
    if constexpr (kCopiesInBackground) {  // past L1, an H100 decodes 4 to 12% slower
      each_piece([](int, u8* place, const u8* source, u32 wanted) {
        al::copy_to_shared<P::kPiece, K == kNarrow>(place, source, wanted);
      });
      meanwhile();
    } else {
      al::Pack<u8, P::kPiece> held[kTokens * kTurns] = {};
      each_piece([&](int n, u8*, const u8* source, u32 wanted) {
        if (wanted) held[n] = al::load<P::kPiece>(source);
      });
      meanwhile();
      each_piece([&](int n, u8* place, const u8*, u32) { al::store(place, held[n]); });
    }
  }

 private:
  static AL_DEVICE u32 token() { return u32(al::thread_x()) % kThreads / kLanes; }

  const u8* source_;
  int place_, left_;  // in LDS; and the bytes of its row from there on
};

// Fills stages from a plain cache. A narrow kernel's waves each do so alone.
template <Kind K, class Stage>
class Filler {
 public:
  AL_DEVICE Filler(const Cache& cache, int head)
      : codes_{{cache.codes[0], head, kRowBytes, Stage::pitch(0)}, {cache.codes[1], head, kRowBytes, Stage::pitch(1)}},
        scales_{{cache.scales[0], head, scale_bytes(cache), Stage::kScalePitch},
                {cache.scales[1], head, scale_bytes(cache), Stage::kScalePitch}} {}

  // The sides from `First` to `Last`. Both scales of int8 are read with the keys, and so come with them.
  template <int First, int Last, int Side = 0>
  AL_DEVICE void fill(Stage& stage, const CachedTile& tile) const {
    const auto rest = [&]() AL_INLINE {
      if constexpr (Side == 0) fill<First, Last, 1>(stage, tile);
    };
    const auto scales = [&]() AL_INLINE {
      if constexpr (kGroups ? Side >= First && Side <= Last : kSlotScales && First == 0) {
        scales_[Side].move(tile, tile.cache.scales[Side], stage.scales + Stage::scales_at(Side), Stage::kScalePitch,
                           rest);
      } else {
        rest();
      }
    };
    if constexpr (Side >= First && Side <= Last) {
      codes_[Side].move(tile, tile.cache.codes[Side], stage.codes + Stage::codes_at(Side), Stage::pitch(Side), scales);
    } else {
      scales();
    }
  }

 private:
  RowMover<K, CodePieces<K>, kRowBytes> codes_[2];
  RowMover<K, ScalePieces<K>, kFormat == kInt8Groups ? 2 : kScaleBytes> scales_[2];
};

// Fills a stage from any cache, an item at a time. Each token finds its own block, so those may have any size.
template <class Stage, class BlockWork>
AL_DEVICE void fill_by_items(Stage& stage, const Params& p, const BlockWork& work, const Range& range, int first) {
  constexpr int kLanes = kWaves * al::kWave / kTileTokens;
  const int token = u32(al::thread_x()) / kLanes, position = first + token;
  const Place place = work.place(p, al::min(position, range.high));
  const bool is_seen = position >= range.low && position <= range.high;
  const auto move = [&](auto zero, const Plane& plane, u32 row_bytes, u8* to) AL_INLINE {
    const u8* source = plane.row(place.block, place.slot, work.head);
    AL_NO_UNROLL
    for (u32 item = u32(al::thread_x()) % kLanes; item < row_bytes / sizeof zero; item += kLanes)
      al::arch::store(to + item * sizeof zero,
                      is_seen ? al::arch::load<decltype(zero)>(source + item * plane.item) : zero);
  };
  AL_EACH (side, 2) {
    move(Code{}, p.cache.codes[side], kRowBytes, stage.codes + Stage::codes_at(side) + token * Stage::pitch(side));
    if (kSlotScales) {
      move(ScaleBits{}, p.cache.scales[side], scale_bytes(p.cache),
           stage.scales + Stage::scales_at(side) + token * Stage::kScalePitch);
    }
  }
}

}  // namespace attention
