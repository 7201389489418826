// The arithmetic of the running softmax, and the way of a row's results to memory.
//
// Scores are in units of log 2, so that a probability is exp2(score - exponent) / divisor.
#pragma once

#include "work.h"

namespace attention {

constexpr float kLog2E = 1.44269504f, kNoExponent = -1e30f, kMasked = -__builtin_inff();

// A GPU raises probabilities by this much, so that small ones stay normal numbers in fp16.
template <class Half>
constexpr int kBoostLog2 = al::kSame<Half, al::f16> ? 14 : 0;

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
  const Floats ratio = scores * al::reciprocal(softcap), growth = powers(al::min(ratio * 2.0f, Floats{} + 64.0f));
  const Floats far = (growth - 1.0f) * al::rough_reciprocal(growth + 1.0f) * (softcap * kLog2E);
  const Floats squares = ratio * ratio, near = scores - scores * squares * (1 / (3 * kLog2E * kLog2E));
  constexpr float kNear = 0.002f;  // below it, growth - 1 would lose its digits
#ifdef AL_CPU
  return squares < kNear ? near : far;
#else
  AL_EACH (i, al::kLength<Floats>) scores[i] = squares[i] < kNear ? near[i] : far[i];
  return scores;
#endif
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

  // As the pieces of a row: see write_result.
  AL_DEVICE auto at(int channel) const {
    return [this, channel](auto take) AL_INLINE { take(channel, sums); };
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

// pieces(take) calls take(channel, sums) for this lane's part of a row. One lane `leads`. A row that sees nothing gives
// zeros.
template <class Pieces>
AL_DEVICE void write_result(const Params& p, int token, int head, bool leads, float exponent, float divisor,
                            Pieces pieces) {
  const float factor = divisor == 0 ? 0.0f : al::reciprocal(divisor);
  T* const row = p.out.at(token, head, 0);
  pieces([&](int channel, auto sums) AL_INLINE {
    al::store_any(row + channel * p.out.channel, p.out.channel, al::kLength<decltype(sums)>,
                  al::narrow<T>(sums * factor));
  });
  if (p.lse && leads) p.lse[row_number(p, token, head)] = (exponent + al::log2(divisor)) * (1 / kLog2E);
}

AL_DEVICE float* partial_at(const Params& p, int owner, int head, u32 split, Share share) {
  const u32 place = split < p.splits ? owner * p.splits + split : (p.owners - 1) * p.splits + share.first + split;
  return p.partials + row_number(p, place, head) * kPartial;
}

AL_DEVICE Share& share_at(const Params& p, int owner, int head) {
  return *reinterpret_cast<Share*>(partial_at(p, owner, head, 0, {}) + D + 2);
}

// A row that is not split skips the merge.
template <class BlockWork, class Pieces>
AL_DEVICE void finish(const Params& p, const BlockWork& work, int r, bool leads, float exponent, float divisor,
                      Pieces pieces) {
  const int owner = work.owner(p, r), head = work.query_head(p, r);
  if (p.spares && work.split == 0 && leads) share_at(p, owner, head) = work.share;
  if (p.splits + work.share.count == 1)
    return write_result(p, work.token(p, r), head, leads, exponent, divisor, pieces);
  float* const row = partial_at(p, owner, head, work.split, work.share);
  pieces([&](int channel, auto sums) AL_INLINE { al::store(row + channel, al::narrow<float>(sums)); });
  if (leads) row[D] = exponent, row[D + 1] = divisor;
}

}  // namespace attention
