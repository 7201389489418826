// A GPU kernel, of the kind AL_KIND. A block's waves divide its rows; if those are few, they divide the tokens too.
#define AL_RESIDENT_BLOCKS 2
#include "wave.h"

namespace attention {
namespace {

using W = Wave<Kind(AL_KIND)>;
using E = W::E;

constexpr int kThreads = kWaves * al::kWave;

// The results leave through LDS in passes: of up to 16 rows and 128 channels of each wave.
constexpr int kPassRows = al::min(W::kRows, 16), kPassChannels = al::min(W::kChannels, 128 * 4 / al::max(E::kParts, 4)),
              kPitch = kPassChannels + 4;
constexpr int kPassLaneRows = E::kLaneRows * kPassRows / W::kRows;

using Staged = StagedTile<al::max(E::kKeyLanes* W::kKeyWidth* kBits / 8, 16), AL_KIND == kStrided>;
constexpr bool kStaged = AL_KIND != kNarrow;
constexpr int kStages =
    al::kCopiesToShared && AL_KIND == kWide && kWaves * sizeof(W::Queries) + 2 * sizeof(Staged) <= kLdsBytes ? 2 : 1;

union Shared {
  struct {
    W::Queries queries[kWaves];
    al::Pick<kStaged, Staged, u8> stages[kStages];
  } in;
  float out[kWaves * E::kParts][kPassRows][kPitch];
};

// A bf16 query that meets fp16 operands is scaled by a power of two, so that it fits.
AL_DEVICE void stage_queries(const Params& p, const W::BlockWork& work, int rows, Shared& shared) {
  constexpr int kRowsAtOnce = kThreads / kRowLanes, kLoads = al::min<int>(al::ceil_div(W::kRows, kRowsAtOnce), 4);
  const int own = u32(al::thread_x()) % kRowLanes * 8, channel = al::min(own, D - 8);
  AL_NO_UNROLL
  for (int first = 0; first < rows; first += kLoads * kRowsAtOnce) {
    const auto row_of = [&](int load) { return first + load * kRowsAtOnce + u32(al::thread_x()) / kRowLanes; };
    al::Pack<T, 8> loaded[kLoads];
    AL_EACH (load, kLoads)
      loaded[load] = al::load_any<8>(p.query.at(work.token(p, row_of(load)), work.query_head(p, row_of(load)), channel),
                                     p.query.channel, 8);
    AL_EACH (load, kLoads) {
      const auto given = al::widen(loaded[load]);
      al::Vec<float, 8> values;
      AL_EACH (i, 8) values[i] = given[channel_at<W::kKeyWidth>(i)];
      float factor = p.scale * kLog2E * (kFp8 ? head_scale(p, 0, work.head) : kWidenedFactor);
      if constexpr (!al::kSame<T, Half>) {
        const float peak = al::wave_reduce(al::Peak{}, al::vector_reduce(al::Peak{}, values), kRowLanes);
        const u32 unit = al::max(al::bit_cast<u32>(peak) >> 23, 15u) - 14;
        values *= al::bit_cast<float>((254 - unit) << 23), factor *= al::bit_cast<float>(unit << 23);
      }
      const u32 r = row_of(load), inside = r % W::kRows;
      if (int(r) >= rows || own >= D) continue;
      W::Queries& to = shared.in.queries[r / W::kRows];
      const auto pairs = al::bit_cast<al::Elements<u32, 4>>(al::narrow<Half>(values));
      AL_EACH (w, 4) to.put(inside, channel / 2 + w, pairs.at[w]);
      if (channel == 0) to.factors[inside] = factor, to.positions[inside] = work.position(p, r);
    }
  }
}

// All waves take each tile, from LDS. With two stages, the next arrives meanwhile.
template <class Stage, class Prepare>
AL_DEVICE void take_staged(const Params& p, const W::BlockWork& work, W& wave, Stage (&stages)[kStages],
                           Prepare prepare) {
  const Range range = work.range(p, 0, work.rows - 1);
  if (range.begin >= range.end) return;
  auto scales = stages[0].start_filling(p, work, range, range.begin);
  prepare();
  AL_NO_UNROLL
  for (int first = range.begin, turn = 0; first < range.end; first += kTileTokens, turn ^= kStages - 1) {
    const auto start_next = [&] {
      if (first + kTileTokens < range.end)
        scales = stages[turn ^ (kStages - 1)].start_filling(al::reread(p), work, range, first + kTileTokens);
    };
    stages[turn].finish_filling(scales);
    al::barrier();
    if (kStages == 2) start_next();
    if (wave.sees(first)) wave.add(stages[turn], first);
    if (kStages == 1) al::barrier(), start_next();
  }
}

// A wave takes every `turns`th tile, from the cache. If registers allow, it looks up their blocks a turn ahead.
template <class Prepare>
AL_DEVICE void take_turns(const Params& p, const W::BlockWork& work, W& wave, int first_row, int turn, int turns,
                          Prepare prepare) {
  const Range range = work.range(p, first_row, first_row + W::kRows - 1);
  int first = range.begin + turn * kTileTokens;
  const int end = first_row < work.rows ? range.end : first;
  constexpr bool kLooksAhead = D <= 128;
  TileBlocks next = kLooksAhead && first < end ? TileBlocks::of(p, work, range, first) : TileBlocks{};
  prepare();
  al::barrier();
  AL_NO_UNROLL
  for (; first < end; first += turns * kTileTokens) {
    const auto blocks_from = [&](int start) { return TileBlocks::of(al::reread(p), work, range, start); };
    const CachedTile tile{al::reread(p).cache, range, kLooksAhead ? next : blocks_from(first), work.head, first};
    if (kLooksAhead) next = blocks_from(first + turns * kTileTokens);
    wave.add(tile, first);
  }
}

// Joins the results of the waves that share rows, and writes them.
AL_DEVICE void leave(const Params& given, const W::BlockWork& work, const W& wave, int turns_log2, Shared& shared) {
  const int number = al::wave_number(), first_row = (number >> turns_log2) * W::kRows, turns = 1 << turns_log2;
  AL_EACH (pass, W::kRows / kPassRows)
    AL_EACH (piece, al::ceil_div(W::kChannels, kPassChannels)) {
      al::barrier();
      AL_EACH (own, kPassLaneRows) {
        const int i = pass * kPassLaneRows + own;
        float* to = shared.out[number * E::kParts + E::part()][E::row(i) % kPassRows];
        wave.each_sum(i, [&](u32 channel, auto sums) {
          if (first_row + E::row(i) < work.rows &&
              (kPassChannels == W::kChannels || channel / kPassChannels == u32(piece)))
            al::store(to + channel % kPassChannels, al::narrow<float>(sums));
        });
        const float divisor = wave.divisor(i);
        if (E::leads()) to[kPassChannels] = wave.exponent(i), to[kPassChannels + 1] = divisor;
      }
      al::barrier();
      AL_NO_UNROLL
      for (u32 at = al::thread_x(); at < u32(kWaves >> turns_log2) * kPassRows * (kPassChannels / 4); at += kThreads) {
        const int channel = at % (kPassChannels / 4) * 4, inside = at / (kPassChannels / 4) % kPassRows,
                  group = at / (kPassChannels / 4 * kPassRows);
        const int r = group * W::kRows + pass * kPassRows + inside;
        if (r >= work.rows || piece * kPassChannels + channel >= W::kChannels) continue;
        auto total = Partial<4>::none();
        AL_NO_UNROLL
        for (int part = 0; part < turns * E::kParts; ++part) {
          const float* from = shared.out[group * turns * E::kParts + part][inside];
          total.add({al::widen(al::load<4>(from + channel)), from[kPassChannels], from[kPassChannels + 1]});
        }
        finish(al::reread(given), work, r, W::first_channel() + piece * kPassChannels + channel, total);
      }
    }
}

template <bool Staged>
AL_DEVICE void run(const Params& given) {
  alignas(16) AL_SHARED Shared shared;
  al::wait_for_inputs();
  const W::BlockWork work(given);
  if (work.rows <= 0) return;
  AL_SHARED W::BlockWork kept;  // for the end, so that it takes no registers until then
  if (al::thread_x() == 0) kept = work;
  const int turns_log2 = Staged ? 0 : work.rows <= W::kRows ? 2 : work.rows <= 2 * W::kRows, turns = 1 << turns_log2;
  const int number = al::wave_number(), own = number >> turns_log2, first_row = own * W::kRows;
  const auto prepare = [&] {
    stage_queries(al::reread(given), work, al::ceil_div(work.rows, W::kRows) * W::kRows, shared);
  };
  W wave(al::reread(given), work, first_row, shared.in.queries[own]);
  if constexpr (Staged) {
    take_staged(al::reread(given), work, wave, shared.in.stages, prepare);
  } else {
    take_turns(al::reread(given), work, wave, first_row, number & (turns - 1), turns, prepare);
  }

  leave(given, kept, wave, turns_log2, shared);
}

}  // namespace
}  // namespace attention

#if AL_KIND == 0
AL_KERNEL(attention_narrow, p) { attention::run<attention::kStaged>(p); }
#elif AL_KIND == 1
AL_KERNEL(attention_wide, p) { attention::run<attention::kStaged>(p); }
#else
AL_KERNEL(attention_strided, p) { attention::run<attention::kStaged>(p); }
#endif
