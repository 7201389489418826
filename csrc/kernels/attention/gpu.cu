// A GPU kernel, of the kind AL_KIND. A block's waves divide its rows; if those are few, they divide the tokens too.
#define AL_RESIDENT_BLOCKS attention::resident(attention::Kind(AL_KIND))
#include "feeds.h"
#include "wave.h"

namespace attention {
namespace {

constexpr Kind kKind = Kind(AL_KIND);
using W = Wave<kKind>;
using E = W::E;

constexpr int kThreads = kWaves * al::kWave;

// The results leave through LDS in passes: of up to 16 rows and 128 channels of each wave.
constexpr int kPassRows = al::min(W::kRows, 16), kPassChannels = al::min(W::kChannels, 128 * 4 / al::max(E::kParts, 4)),
              kPitch = kPassChannels + 4;
constexpr int kPassLaneRows = E::kLaneRows * kPassRows / W::kRows;

using Staged = Stage<kKind, al::max(E::kKeyLanes* W::kKeyWidth* kBits / 8, 16)>;
constexpr bool kDoubles =
    al::kCopiesToShared && kKind == kWide && kWaves * sizeof(W::Queries) + 2 * sizeof(Staged) < kLdsBytes;

union Shared {
  struct {
    W::Queries queries[row_sets(kKind)];
    al::Pick<kKind != kNarrow || owns_stages(kKind), Staged, u8> stages[owns_stages(kKind) ? kWaves : 1 + kDoubles];
  } in;
  float out[kWaves * E::kParts][kPassRows][kPitch];
  // If one more block fitted, the next launch's would pile up on the units that finish first.
  u8 least[owns_stages(kKind) ? 2 * kLdsBytes / (resident(kKind) + 1) + 1024 : 1];
};

// A bf16 query that meets fp16 operands is scaled by a power of two, so that it fits.
AL_DEVICE void stage_queries(const Params& p, const W::BlockWork& work, int rows, Shared& shared) {
  constexpr int kRowLanes = row_lanes(8), kRowsAtOnce = kThreads / kRowLanes,
                kLoads = al::min<int>(al::ceil_div(W::kRows, kRowsAtOnce), 4);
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
      values *= __builtin_copysignf(1, factor), factor = __builtin_fabsf(factor);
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
        const int first = W::first_channel() + piece * kPassChannels + channel;
        finish(al::reread(given), work, r, first == 0, total.exponent, total.divisor, total.at(first));
      }
    }
}

template <Kind K>
AL_DEVICE void run(const Params& given) {
  alignas(16) AL_SHARED Shared shared;
  al::wait_for_inputs();
  const W::BlockWork work(given);
  if (work.rows <= 0) return;
  AL_SHARED W::BlockWork kept;  // for the end, so that it takes no registers until then
  if (al::thread_x() == 0) kept = work;
  const int turns_log2 = K != kNarrow ? 0 : work.rows <= W::kRows ? 2 : row_sets(K) == 2 || work.rows <= 2 * W::kRows;
  const int number = al::wave_number(), own = number >> turns_log2, first_row = own * W::kRows;
  const auto prepare = [&] {
    stage_queries(al::reread(given), work, al::ceil_div(work.rows, W::kRows) * W::kRows, shared);
  };
  W wave(al::reread(given), work, first_row, shared.in.queries[own]);
  const Range range = K == kNarrow ? work.range(al::reread(given), first_row, first_row + W::kRows - 1)
                                   : work.range(al::reread(given), 0, work.rows - 1);
  const int first = range.begin + (number - (own << turns_log2)) * kTileTokens;
  const Walk<W::BlockWork> walk{
      given, work, range, first, K != kNarrow || first_row < work.rows ? range.end : first, kTileTokens << turns_log2};
  if constexpr (K == kStrided) {
    take_by_items(walk, wave, shared.in.stages[0], prepare);
  } else if constexpr (K == kWide) {
    take_shared<K>(walk, wave, shared.in.stages, prepare);
  } else if constexpr (owns_stages(K)) {
    take_own(walk, wave, shared.in.stages[number], prepare);
  } else {
    take_directly(walk, wave, prepare);
  }
  leave(given, kept, wave, turns_log2, shared);
}

}  // namespace
}  // namespace attention

#if AL_KIND == 0
AL_KERNEL(attention_narrow, p) { attention::run<attention::kKind>(p); }
#elif AL_KIND == 1
AL_KERNEL(attention_wide, p) { attention::run<attention::kKind>(p); }
#else
AL_KERNEL(attention_strided, p) { attention::run<attention::kKind>(p); }
#endif
