// Hopper's kernel for many rows and a 16-bit cache. Two warpgroups have 64 rows each, and take turns at wgmma: one's
// softmax runs beside the other's products.
#define AL_RESIDENT_BLOCKS 1
#include "results.h"
#include "warpgroup_stages.h"

namespace attention {
namespace {

constexpr int kScores = kTokens / 2, kSums = D / 2;

class Multiplier {
 public:
  AL_DEVICE Multiplier(const Params& p, Shared& shared, u32 wave)
      : p_(p), shared_(shared), wave_(wave), factor_(p.softcap ? 1 : p.scale * kLog2E) {}

  AL_DEVICE void run() {
    if (group() == 1) pass_turn();
    each_work(p_, shared_, [&](const BlockWork& work, const Range& range) AL_INLINE {
      AL_EACH (i, 2) tops_[i] = -3e38f, divisors_[i] = 0;
      AL_EACH (i, kSums) sums_[i] = 0;
      all_see_from_ = work.position(p_, 64 * group() + 63) - p_.window + 1;
      all_see_to_ = work.position(p_, 64 * group());
      if (range.begin < range.end) take_tiles(work, range.begin, range.end);
      leave(work);
    });
    if (group() == 0) take_turn();
  }

 private:
  static AL_DEVICE u32 lane() { return al::lane(); }
  AL_DEVICE u32 group() const { return wave_ / 4; }
  AL_DEVICE int row(int i) const { return 16 * wave_ + lane() / 4 + 8 * i; }

  AL_DEVICE void take_turn() const { meet<2 * kGroup>(1 + group()); }
  AL_DEVICE void pass_turn() const { pass<2 * kGroup>(2 - group()); }
  static AL_DEVICE void release(Handover& handover) { handover.empty.arrive_in_block(0, lane() == 0); }

  // The fence covers all copies that have been waited for.
  static AL_DEVICE void await(Handover& handover, u32 parity) {
    handover.full.wait(parity);
    publish_stores();
  }

  AL_DEVICE void take_tiles(const BlockWork& work, int first, int end) {
    float scores[kScores];
    u32 weights[kScores / 2];
    shared_.of_queries.full.wait(queries_parity_), queries_parity_ ^= 1;
    await(shared_.of_sides[0][turn_.slot], turn_.parity);
    start_scores(scores);
    wait_for_multiplies<0>();
    hold(scores);
    release(shared_.of_sides[0][turn_.slot]);
    weigh<false>(scores, find_tops(scores, work, first), weights);
    AL_NO_UNROLL
    for (first += kTokens; first < end; first += kTokens) {
      Handover& values = shared_.of_sides[1][turn_.slot];
      const Turn<kStages> before = turn_;
      turn_.advance();
      values.full.wait(before.parity);
      await(shared_.of_sides[0][turn_.slot], turn_.parity);
      take_turn();
      start_scores(scores);
      start_sums(weights, before.slot);
      pass_turn();
      wait_for_multiplies<1>();
      hold(scores);
      release(shared_.of_sides[0][turn_.slot]);
      const Change change = find_tops(scores, work, first);
      wait_for_multiplies<0>();
      hold(sums_), hold(weights);
      release(values);
      weigh<true>(scores, change, weights);
    }
    release(shared_.of_queries);
    await(shared_.of_sides[1][turn_.slot], turn_.parity);
    start_sums(weights, turn_.slot);
    wait_for_multiplies<0>();
    hold(sums_), hold(weights);
    release(shared_.of_sides[1][turn_.slot]);
    turn_.advance();
  }

  AL_DEVICE void start_scores(float (&scores)[kScores]) const {
    const u32 a = operand_at(al::shared_address(shared_.queries)) + group() * (64 * 8);
    const u32 b = operand_at(al::shared_address(shared_.keys)) + uniform(turn_.slot) * (sizeof shared_.keys[0] / 16);
    begin_multiplies();
    AL_EACH (i, D / 16)
      Wide<kTokens>::multiply<T>(scores, a + i / 4 * (kRows * 8) + i % 4 * 2, b + i / 4 * (kTokens * 8) + i % 4 * 2, i);
    end_multiplies();
  }

  AL_DEVICE void start_sums(u32 (&weights)[kScores / 2], u32 slot) {
    const u32 b = operand_at(al::shared_address(shared_.values)) + uniform(slot) * (sizeof shared_.values[0] / 16);
    hold(sums_), hold(weights);
    begin_multiplies();
    AL_EACH (i, kTokens / 16) {
      const al::Vec<u32, 4> a{weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]};
      Wide<D>::multiply<T, true>(sums_, a, b + i / 4 * (sizeof shared_.values[0][0] / 16) + i % 4 * 128, true);
    }
    end_multiplies();
  }

  // For each of this lane's rows: what multiplies its sums so far, and what is added to its scores.
  struct Change {
    float corrections[2], offsets[2];
  };

  AL_DEVICE Change find_tops(float (&scores)[kScores], const BlockWork& work, int first) {
    if (p_.softcap) {
      AL_EACH (i, kScores) scores[i] = soft_capped(al::Vec<float, 1>{scores[i] * (p_.scale * kLog2E)}, p_.softcap)[0];
    }
    if (first < all_see_from_ || first + kTokens - 1 > all_see_to_) {
      int distances[2];
      AL_EACH (r, 2) distances[r] = work.position(p_, row(r)) - first - lane() % 4 * 2;
      AL_EACH (i, kScores) {
        if (u32(distances[i / 2 % 2] - (i / 4 * 8 + i % 2)) >= u32(p_.window)) scores[i] = kMasked;
      }
    }
    Change change;
    auto& [corrections, offsets] = change;
    AL_EACH (r, 2) {
      float tops[] = {tops_[r], tops_[r]};
      AL_EACH (i, kScores / 2) tops[i % 2] = al::Larger{}(tops[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
      const float top = al::wave_reduce(al::Larger{}, al::Larger{}(tops[0], tops[1]), 4);
      corrections[r] = power((tops_[r] - top) * factor_), tops_[r] = top, offsets[r] = kBoostLog2<T> - top * factor_;
    }
    // So large an offset would have lost digits.
    if (al::wave_any(al::Larger{}(__builtin_fabsf(offsets[0]), __builtin_fabsf(offsets[1])) > 1024)) {
      AL_EACH (i, kScores) scores[i] -= tops_[i / 2 % 2];
      offsets[0] = offsets[1] = kBoostLog2<T>;
    }
    return change;
  }

  // From products to probabilities. The exponentials leave time for all the rest.
  template <bool HasSums>
  AL_DEVICE void weigh(const float (&scores)[kScores], const Change& change, u32 (&weights)[kScores / 2]) {
    AL_EACH (r, 2) divisors_[r] *= change.corrections[r];
    AL_EACH (i, kScores / 2) {
      al::Vec<float, 2> pair;
      AL_EACH (e, 2) pair[e] = power(__builtin_fmaf(scores[2 * i + e], factor_, change.offsets[i % 2]));
      divisors_[i % 2] += pair[0] + pair[1], weights[i] = al::bit_cast<u32>(al::narrow<T>(pair));
    }
    AL_EACH (i, HasSums ? kSums : 0) sums_[i] *= change.corrections[i / 2 % 2];
  }

  // Two neighbouring lanes trade halves, so that each has four channels in a row.
  AL_DEVICE void leave(const BlockWork work) const {
    constexpr float kUnboost = 1.0f / (1 << kBoostLog2<T>);
    const bool odd = lane() % 2;
    AL_EACH (r, 2) {
      const float divisor = al::wave_reduce(al::Sum{}, divisors_[r], 4) * kUnboost;
      al::Vec<float, 4> sums[D / 16];
      AL_EACH (j, D / 16)
        AL_EACH (e, 2) {
          const float low = sums_[8 * j + 2 * r + e] * kUnboost, high = sums_[8 * j + 4 + 2 * r + e] * kUnboost;
          const float other = al::from_partner(odd ? low : high, 1);
          sums[j][e] = odd ? other : low, sums[j][2 + e] = odd ? high : other;
        }
      if (row(r) >= work.rows) continue;
      const float exponent = al::max(tops_[r] * factor_, kNoExponent);
      finish(p_, work, row(r), lane() % 4 == 0, exponent, divisor, [&](auto take) AL_INLINE {
        AL_EACH (j, D / 16) take(16 * j + 8 * odd + (lane() & 2) * 2, sums[j]);
      });
    }
  }

  const Params& p_;
  Shared& shared_;
  u32 wave_, queries_parity_ = 0;
  Turn<kStages> turn_;
  float factor_;  // from a row's `tops_`, its largest product so far, to its exponent
  int all_see_from_, all_see_to_;
  float tops_[2], divisors_[2], sums_[kSums];
};

AL_DEVICE void run(const Params& p) {
  AL_SHARED Shared memory;
  Shared& shared = pinned(memory);
  const u32 wave = uniform(al::thread_x() / al::kWave);
  if (al::thread_x() <= 2 * kStages) {
    Handover& own = al::thread_x() ? shared.of_sides[al::thread_x() % 2][(al::thread_x() - 1) / 2] : shared.of_queries;
    own.full.start(kGroup), own.empty.start(8);
    publish_barriers();
  }
  al::wait_for_inputs();
  if (wave < p.block_works) {
    const BlockWork work(p, al::block_x() * p.block_works + wave);
    if (elected())
      shared.works[wave] = work, shared.ranges[wave] = work.rows > 0 ? work.range(p, 0, work.rows - 1) : Range{};
  }
  al::barrier();
  if (wave >= 8) {
    shrink_registers<56>();
    Loader(p, shared, wave - 8).run();
  } else {
    grow_registers<224>();
    Multiplier(p, shared, wave).run();
  }
}

}  // namespace
}  // namespace attention

AL_KERNEL(attention_warpgroups, p) { attention::run(p); }
