// What every attention kernel does around its inner loop: finding its rows and tokens, and writing its results.
//
// Scores are in units of log 2, so that a probability is exp2(score - exponent) / divisor.
#pragma once

#include <al/math.h>

#include "params.h"

namespace attention {

constexpr float kLog2E = 1.44269504f, kNoExponent = -1e30f, kMasked = -__builtin_inff();

// Nothing that the index arrays hold can lead a kernel outside its operands.
AL_DEVICE int within(i64 value, int low, int high) { return al::min<i64>(al::max<i64>(value, low), high); }

// The positions that some rows see, and the tiles of them that a split takes.
struct Range {
  int low, high, begin, end;
};

// Items are numbered so that sequence s starts at first_token(s) * group / BlockRows + s. The tokens after the last
// sequence count as one more, which is empty.
template <int BlockRows>
class Work {
 public:
  Work() = default;

  AL_DEVICE explicit Work(const Params& p) {
    const u32 rest = u32(al::block_x()) / p.cache.heads, item = p.items - 1 - rest / p.splits;  // the longest first
    head = al::block_x() - rest * p.cache.heads, split = rest % p.splits;
    const auto start_of = [&](int s) {
      return s > p.batch ? p.tokens : s == 0 ? 0 : within(p.starts.at(s), 0, p.tokens);
    };
    int count = 1;
    if (p.starts.data) {
      const auto item_of = [&](int s) { return u32(start_of(s)) * p.group / BlockRows + s; };
      sequence_ = 0;
      for (int last = p.batch; sequence_ < last;) {
        const int middle = (sequence_ + last + 1) / 2;
        item_of(middle) <= item ? sequence_ = middle : last = middle - 1;
      }
      first_token_ = start_of(sequence_), count = start_of(sequence_ + 1) - first_token_;
      first_row_ = (item - item_of(sequence_)) * BlockRows;
    } else {
      const u32 each = (p.group + BlockRows - 1) / BlockRows;
      first_token_ = sequence_ = item / each, first_row_ = item % each * BlockRows;
    }
    rows = al::min(count * p.group - first_row_, BlockRows);
    first_position_ = (sequence_ < p.batch ? within(p.lengths.at(sequence_), 0, p.longest) : 0) - count;
  }

  int head, split;
  int rows;  // none if not positive

  // Past the end, rows repeat the last.
  AL_DEVICE u32 number(int r) const { return first_row_ + al::min(r, rows - 1); }
  AL_DEVICE int token(const Params& p, int r) const { return first_token_ + number(r) / p.group; }
  AL_DEVICE int query_head(const Params& p, int r) const { return head * p.group + number(r) % p.group; }
  AL_DEVICE int position(const Params& p, int r) const { return first_position_ + number(r) / p.group; }

  AL_DEVICE Range range(const Params& p, int first, int last) const {
    const int low = al::max(position(p, first) - p.window + 1, 0), high = position(p, last), origin = low & -16;
    const u32 tiles = high < 0 ? 0 : (high - origin) / kTileTokens + 1, each = (tiles + p.splits - 1) / p.splits;
    return {low, high, int(origin + split * each * kTileTokens),
            int(origin + al::min((split + 1) * each, tiles) * kTileTokens)};
  }

  AL_DEVICE int block_at(const Params& p, u32 number) const {
    return al::min<u32>(p.table.low_word(sequence_, number), p.cache.blocks - 1);
  }

 private:
  int sequence_, first_token_, first_row_, first_position_;
};

template <class Floats>
AL_DEVICE Floats powers(Floats exponents) {
  if constexpr (al::kGpu) return al::exp2_in_range(exponents);
#ifdef AL_CPU
  return exponents < -125.0f ? Floats{} : exponents == exponents ? al::exp2_in_range(exponents) : exponents;
#endif
}

AL_DEVICE float power(float exponent) { return powers(al::Vec<float, 1>{exponent})[0]; }

// cap * tanh(score / cap), both in units of log 2.
template <class Floats>
AL_DEVICE Floats soft_capped(Floats scores, float softcap) {
  const Floats growth = powers(al::min(scores * (2 * al::reciprocal(softcap)), Floats{} + 64.0f));
  return (growth - 1.0f) * al::rough_reciprocal(growth + 1.0f) * (softcap * kLog2E);
}

// Some channels of a row's result so far.
template <int N>
struct Partial {
  al::Vec<float, N> sums;
  float exponent, divisor;

  static AL_DEVICE Partial none() { return {al::Vec<float, N>{}, kNoExponent, 0}; }

  AL_DEVICE void add(const Partial& other) {
    const float larger = al::max(exponent, other.exponent), own = power(exponent - larger),
                its = power(other.exponent - larger);
    sums = sums * own + other.sums * its, divisor = divisor * own + other.divisor * its, exponent = larger;
  }

  // From kPartial floats.
  static AL_DEVICE Partial load(const float* row, int channel) {
    return {al::widen(al::load<N>(row + channel)), row[D], row[D + 1]};
  }

  AL_DEVICE void store(float* row, int channel) const {
    al::store(row + channel, al::narrow<float>(sums));
    if (channel == 0) row[D] = exponent, row[D + 1] = divisor;
  }
};

AL_DEVICE i64 row_number(const Params& p, int token, int head) { return i64(token) * (p.cache.heads * p.group) + head; }

// A row that sees nothing gives zeros.
template <int N>
AL_DEVICE void write_result(const Params& p, int token, int head, int channel, const Partial<N>& result) {
  const auto values = result.sums * (result.divisor == 0 ? 0.0f : al::reciprocal(result.divisor));
  al::store_any(p.out.at(token, head, channel), p.out.channel, N, al::narrow<T>(values));
  if (p.lse && channel == 0)
    p.lse[row_number(p, token, head)] = (result.exponent + al::log2(result.divisor)) * (1 / kLog2E);
}

template <int BlockRows, int N>
AL_DEVICE void finish(const Params& p, const Work<BlockRows>& work, int r, int channel, const Partial<N>& result) {
  const int token = work.token(p, r), head = work.query_head(p, r);
  if (p.splits == 1) return write_result(p, token, head, channel, result);
  result.store(p.partials + (row_number(p, token, head) * p.splits + work.split) * kPartial, channel);
}

}  // namespace attention
