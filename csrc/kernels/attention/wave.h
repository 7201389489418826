// A wave's pass over its tiles of tokens. Packed keys and values are widened in registers, straight into operands.
#pragma once

#include "engines.h"
#include "results.h"
#include "sources.h"

namespace attention {

AL_DEVICE float head_scale(const Params& p, int side, int head) {
  return al::arch::load<float>(p.cache.scales[side].row(0, 0, head));
}

template <Kind K>
class Wave {
 public:
  static constexpr int kRows = wave_rows(K), kChannels = D / slices(K);
  using E = al::Pick<kHasMatrix && K != kStrided,
                     MatrixEngine<al::max(kRows, 16), kChannels, K == kWide || (owns_stages(K) && kFormat != kInt8)>,
                     DotEngine<kRows>>;
  using BlockWork = Work<block_rows(K)>;
  static constexpr int kKeyWidth = E::kKeyWidth, kKeyRuns = D / E::kKeyLanes / kKeyWidth;
  static constexpr int kValueWidth = E::kValueWidth, kValueRuns = kChannels / E::kValueLanes / kValueWidth;
  static constexpr int kRunPairs = kKeyWidth / 2, kSumsAtOnce = al::min(kValueWidth, 4);

  // Pairs of query channels lie in LDS in the order in which lanes read them, a chunk at a time.
  static constexpr int kChunk = al::min(4, E::kStepPairs* E::kLaneTileRows),
                       kLeadRows = E::kTileRows / E::kLaneTileRows;

  struct alignas(16) Queries {
    u32 words[kRows * D / 2];
    float factors[kRows];  // from a row's products to its scores; not negative
    int positions[kRows];

    // `pair` counts within the row.
    AL_DEVICE void put(u32 row, u32 pair, u32 word) {
      const u32 own = pair / (E::kKeyLanes * kRunPairs) * kRunPairs + pair % kRunPairs,
                n = own * E::kLaneTileRows + row % E::kTileRows / kLeadRows;
      words[chunk_at(row / E::kTileRows, n / kChunk, row % kLeadRows, pair / kRunPairs % E::kKeyLanes) + n % kChunk] =
          word;
    }
  };

  AL_DEVICE Wave(const Params& p, const BlockWork& work, int first_row, const Queries& queries)
      : p_(p), queries_(queries), head_(work.head), block_rows_(work.rows), has_rows_(first_row < work.rows) {
    AL_EACH (i, E::kLaneRows) exponents_[i] = kNoExponent;
    all_see_from_ = work.position(p, first_row + kRows - 1) - p.window + 1, all_see_to_ = work.position(p, first_row);
  }

  static AL_DEVICE int first_channel() { return kChannels < D ? al::block_y() * kChannels : 0; }

  static AL_DEVICE Origins origins() {
    return {{E::first_key(), E::token(0)},
            {E::key_lane() * kKeyWidth, first_channel() + E::value_lane() * kValueWidth}};
  }

  // Whether any row may see the tile that starts there.
  AL_DEVICE bool sees(int first) const {
    return has_rows_ && first < all_see_to_ + kRows && first + kTileTokens + kRows > all_see_from_;
  }

  template <class Tile>
  AL_DEVICE void add(const Tile& tile, int first) {
    add(tile, first, [] {}, [] {});
  }

  // A staged tile's keys are not read after the first call back, nor its values before the second.
  template <class Tile, class AfterKeys, class BeforeValues>
  AL_DEVICE void add(const Tile& tile, int first, AfterKeys after_keys, BeforeValues before_values) {
    KeyRun keys[kKeyRuns][E::kKeyTokens];
    ValueRun values[kValueRuns][E::kLaneTokens];
    const auto load_keys = [&](int run) {
      AL_EACH (c, E::kKeyTokens) tile.load(keys[run][c], 0, E::key_step(c), run * E::kKeyLanes * kKeyWidth);
    };
    const auto load_values = [&](int run) {
      AL_EACH (n, E::kLaneTokens) tile.load(values[run][n], 1, E::step(n), run * E::kValueLanes * kValueWidth);
    };
    AL_EACH (run, kEarlyKeys ? kKeyRuns : 0) load_keys(run);
    float token_scales[2][E::kLaneTokens];
    const auto load_scales = [&] {
      AL_EACH (side, kFormat == kInt8 ? 2 : 0)
        AL_EACH (n, E::kLaneTokens) token_scales[side][n] = tile.token_scale(side, E::step(n));
    };
    if (kEarlyKeys) load_scales();
    AL_EACH (run, kEarlyValues ? kValueRuns : 0) load_values(run);
    if (kEarlyKeys) al::issue_loads();

    float scores[E::kKeyTokens][E::kLaneRows][E::kSums] = {};
    AL_EACH (step, kKeyRuns * kRunPairs / E::kStepPairs) {
      const int begun = step * E::kStepPairs;
      AL_EACH (w, kEarlyKeys ? 0 : E::kStepPairs) {
        if ((begun + w) % kRunPairs == 0) load_keys((begun + w) / kRunPairs);
      }
      u32 query[E::kLaneRows][E::kStepPairs];
      constexpr int kChunks = E::kStepPairs * E::kLaneTileRows / kChunk;
      AL_EACH (t, kRows / E::kTileRows)
        AL_EACH (c, kChunks) {
          const auto words = al::arch::load<al::Vec<u32, kChunk>>(
              queries_.words + chunk_at(t, step * kChunks + c, E::row(0), E::key_lane()));
          AL_EACH (w, kChunk)
            query[t * E::kLaneTileRows + w % E::kLaneTileRows][(c * kChunk + w) / E::kLaneTileRows] = words[w];
        }
      AL_EACH (c, E::kKeyTokens) {
        u32 key[E::kStepPairs];
        AL_EACH (w, E::kStepPairs) key[w] = channel_pair(keys[(begun + w) / kRunPairs][c], (begun + w) % kRunPairs);
        E::multiply(scores[c], query, key);
        if (kFinishesSums && D > 128) al::finish_sums(scores[c]), al::issue_loads();
      }
      if (kFinishesSums) al::finish_sums(scores);
      if (!kEarlyKeys && kFencesRuns) al::issue_loads();
    }

    if (!kEarlyKeys) load_scales();
    after_keys();
    u32 weights[E::kLaneRows][E::kLaneTokens / 2] = {};
    // Few rows need only half of the work. int8 on dot products has no registers for both ways.
    constexpr int kFew = K == kNarrow && (kHasMatrix || kFormat != kInt8) ? (E::kLaneRows + 1) / 2 : E::kLaneRows;
    if (kFew < E::kLaneRows && block_rows_ <= kFew * kLeadRows) {
      weigh<kFew>(first, scores, token_scales, weights);
    } else {
      weigh<E::kLaneRows>(first, scores, token_scales, weights);
    }
    before_values();
    AL_EACH (run, kValueRuns) {
      if (!kEarlyValues) load_values(run);
      AL_EACH (j, kValueWidth) {
        u32 value[E::kLaneTokens / 2];
        AL_EACH (w, E::kLaneTokens / 2) value[w] = token_pair(values[run][2 * w], values[run][2 * w + 1], j);
        E::multiply(sums_[run][j], weights, value);
        if (kFinishesSums) al::finish_sums(sums_[run][j]);
      }
      if (!kEarlyValues && kFencesRuns) al::issue_loads();
    }
  }

  // Calls visit(channel, sums) for this lane's sums of its row i. Channels count from the first.
  template <class Visit>
  AL_DEVICE void each_sum(int i, Visit visit) const {
    const float factor = (kFp8               ? head_scale(p_, 1, head_)
                          : kFormat == kInt8 ? value_unit_
                                             : kWidenedFactor) *
                         (1 / kBoost);
    AL_EACH (run, kValueRuns)
      AL_EACH (e, E::kSums)
        AL_EACH (part, kValueWidth / kSumsAtOnce) {
          al::Vec<float, kSumsAtOnce> sums;
          AL_EACH (j, kSumsAtOnce) sums[j] = sums_[run][part * kSumsAtOnce + j][i][e] * factor;
          visit((run * E::kValueLanes + E::sum_lane(e)) * kValueWidth + part * kSumsAtOnce, sums);
        }
  }

  AL_DEVICE float exponent(int i) const { return exponents_[i]; }
  AL_DEVICE float divisor(int i) const { return E::over_tokens(al::Sum{}, divisors_[i]) * (1 / kBoost); }

 private:
  using KeyRun = Run<kKeyWidth>;
  using ValueRun = Run<kValueWidth>;

  static constexpr float kBoostLog2 = attention::kBoostLog2<Half>, kBoost = 1 << attention::kBoostLog2<Half>;

  // A row's exponent may lie this far below its largest score, which makes rescaling rare.
  static constexpr float kLag = 1.9f;

  static constexpr bool kDirect = K == kNarrow && !owns_stages(K);

  // If registers allow, a tile's loads are all in flight together.
  static constexpr int kSideRegisters = kTileTokens * D * kBits / 32 / al::kWave;
  static constexpr bool kEarlyKeys = kDirect && (D <= 128 || al::kWave == 64);
  static constexpr bool kEarlyValues = kEarlyKeys && (kHasMatrix ? kSideRegisters <= 32 : kBits < 16 && D == 64);

  static constexpr bool kFencesRuns =
      !al::kPrefetches || (kDirect && kSideRegisters > 64);  // else the compiler loads them all first
  static constexpr bool kFinishesSums = E::kParts > 1;

  static AL_DEVICE u32 chunk_at(u32 tile, u32 chunk, u32 row, u32 key_lane) {
    const u32 lane = E::kLaneTileRows > 1 ? row * E::kKeyLanes + key_lane : key_lane * kLeadRows + row;
    return tile * E::kTileRows * (D / 2) + (chunk * kLeadRows * E::kKeyLanes + lane) * kChunk;
  }

  using Floats = al::Vec<float, E::kLaneTokens>;

  // From products to probabilities, with the running softmax. The scales of int8 values go into them, relative to the
  // largest so far. Most tiles need no mask and change no exponent, and then the matrix tile's lanes exchange nothing.
  template <int Live>  // of this lane's rows
  AL_DEVICE void weigh(int first, const float (&raw)[E::kKeyTokens][E::kLaneRows][E::kSums],
                       const float (&token_scales)[2][E::kLaneTokens],
                       u32 (&weights)[E::kLaneRows][E::kLaneTokens / 2]) {
    Floats scores[Live], value_scales = {};
    float factors[Live], offsets[Live], unit = value_unit_;
    AL_EACH (n, kFormat == kInt8 ? E::kLaneTokens : 0)
      value_scales[n] = token_scales[1][n], unit = al::Larger{}(unit, __builtin_fabsf(value_scales[n]));
    bool grows = unit != value_unit_;
    AL_EACH (i, Live) {
      AL_EACH (n, E::kLaneTokens)
        scores[i][n] = E::complete(raw[n / E::kSums][i][n % E::kSums]) * (kFormat == kInt8 ? token_scales[0][n] : 1.0f);
      factors[i] = queries_.factors[E::row(i)], offsets[i] = kBoostLog2 - exponents_[i];
      grows |= __builtin_fmaf(largest_of(scores[i]), factors[i], offsets[i]) > kBoostLog2 + kLag;
    }
    const bool at_edge = first < all_see_from_ || first + kTileTokens - 1 > all_see_to_;
    if (E::kParts > 1 || al::wave_any(grows) || at_edge || p_.softcap) {
      AL_EACH (i, Live) scores[i] *= factors[i], factors[i] = 1, offsets[i] = kBoostLog2;
      if (p_.softcap) {
        AL_EACH (i, Live) scores[i] = soft_capped(scores[i], p_.softcap);
      }
      if (at_edge) mask(scores, first);
      rescale(scores, unit);
    }
    if (kFormat == kInt8) value_scales *= al::arch::reciprocal(value_unit_);
    AL_EACH (i, Live) {
      AL_EACH (n, E::kLaneTokens) scores[i][n] = __builtin_fmaf(scores[i][n], factors[i], offsets[i]);
      const Floats own = powers(scores[i]);
      divisors_[i] += al::vector_reduce(al::Sum{}, own);
      const auto pairs = al::bit_cast<al::Elements<u32, E::kLaneTokens / 2>>(
          al::narrow<Half>(kFormat == kInt8 ? own * value_scales : own));
      AL_EACH (w, E::kLaneTokens / 2) weights[i][w] = pairs.at[w];
    }
  }

  static AL_DEVICE float largest_of(Floats scores) {
    float largest = scores[0];
    AL_EACH (n, E::kLaneTokens - 1) largest = al::Larger{}(largest, scores[n + 1]);
    return largest;
  }

  template <int Live>
  AL_DEVICE void mask(Floats (&scores)[Live], int first) const {
    AL_EACH (i, Live)
      AL_EACH (n, E::kLaneTokens) {
        if (u32(queries_.positions[E::row(i)] - first - E::token(n)) >= u32(p_.window)) scores[i][n] = kMasked;
      }
  }

  // Raises the exponents and the values' unit as far as is needed, and takes the exponents off the scores.
  template <int Live>
  AL_DEVICE void rescale(Floats (&scores)[Live], float lane_unit) {
    float largest[Live], unit_factor = 1;
    if constexpr (kFormat == kInt8) {
      const float unit = E::over_tokens(al::Larger{}, lane_unit);
      unit_factor = unit == value_unit_ ? 1 : value_unit_ * al::reciprocal(unit), value_unit_ = unit;
    }
    bool rescales = unit_factor != 1;
    AL_EACH (i, Live) {
      largest[i] = E::over_tokens(al::Larger{}, al::Larger{}(exponents_[i], largest_of(scores[i])));
      rescales |= largest[i] - exponents_[i] > kLag;
    }
    if (rescales)
      AL_EACH (i, Live) {
        const float factor = power(exponents_[i] - largest[i]);
        divisors_[i] *= factor, exponents_[i] = largest[i];
        AL_EACH (run, kValueRuns)
          AL_EACH (j, kValueWidth)
            AL_EACH (e, E::kSums) sums_[run][j][i][e] *= factor * unit_factor;
      }
    AL_EACH (i, Live) scores[i] -= exponents_[i];
  }

  const Params& p_;
  const Queries& queries_;
  int head_, block_rows_;
  bool has_rows_;
  int all_see_from_, all_see_to_;
  float exponents_[E::kLaneRows], divisors_[E::kLaneRows] = {};
  float value_unit_ = 1e-30f;
  float sums_[kValueRuns][kValueWidth][E::kLaneRows][E::kSums] = {};
};

}  // namespace attention
