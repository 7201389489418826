// Deals a call's spare blocks out to its long sequences, so that all blocks have about as many tokens. Only the device
// knows the lengths, so each wave works this out for itself. Sequences with several queries take no part.
#pragma once

#include <al/math.h>

#include "params.h"

namespace attention {

// Nothing that the index arrays hold can lead a kernel outside its operands.
AL_DEVICE int within(i64 value, int low, int high) { return al::min<i64>(al::max<i64>(value, low), high); }

// The tokens before the first sequence count as number -1, and those after the last as one more. Both are empty.
AL_DEVICE int first_token_of(const Params& p, int sequence) {
  if (!p.starts.data) return sequence;
  return sequence < 0 ? 0 : sequence > p.batch ? p.tokens : within(p.starts.at(sequence), 0, p.tokens);
}

AL_DEVICE int queries_of(const Params& p, int sequence) {
  return first_token_of(p, sequence + 1) - first_token_of(p, sequence);
}

AL_DEVICE bool is_sequence(const Params& p, int sequence) { return u32(sequence) < u32(p.batch); }

AL_DEVICE int length_of(const Params& p, int sequence) {
  return is_sequence(p, sequence) ? within(p.lengths.at(sequence), 0, p.longest) : 0;
}

// The last sequence up to `last` whose first number, which never falls, is not above `number`.
template <class FirstNumber>
AL_DEVICE int sequence_with(u32 number, int last, FirstNumber first_number) {
  int found = 0;
  AL_NO_UNROLL
  while (found < last) {
    const int middle = (found + last + 1) / 2;
    first_number(middle) <= number ? found = middle : last = middle - 1;
  }
  return found;
}

// Some consecutive spares.
struct Share {
  u32 first, count;
};

class Dealer {
 public:
  AL_DEVICE explicit Dealer(const Params& p) : p_(p) {
    const float total = sum_below(p.batch, [](float tokens) { return tokens; });
    per_token_ = al::min(float(p.spares + 1) / (total + 1), 1.0f / kLeastSplitTokens);
  }

  AL_DEVICE u32 first_of(int sequence) const {
    const float sum = sum_below(sequence, [&](float tokens) { return float(spares_for(tokens)); });
    return al::min<u32>(al::wave_wide(sum), p_.spares);
  }

  AL_DEVICE Share share_of(int sequence) const {
    const u32 count = al::wave_wide(is_sequence(p_, sequence) ? spares_for(tokens_of(sequence)) : 0),
              first = count ? first_of(sequence) : 0;
    return {first, al::min(count, p_.spares - first)};
  }

 private:
  AL_DEVICE float tokens_of(int sequence) const {
    return al::min(length_of(p_, sequence), p_.window) * (queries_of(p_, sequence) == 1);
  }

  AL_DEVICE u32 spares_for(float tokens) const {
    return al::max<int>(int(__builtin_fmaf(tokens, per_token_, 0.6f)) - p_.splits, 0);
  }

  template <class Of>
  AL_DEVICE float sum_below(int end, Of of) const {
    constexpr int kAtOnce = 2;
    float sum = 0;
    AL_NO_UNROLL
    for (int first = al::lane(); first < end; first += kAtOnce * al::kWave) {
      AL_EACH (i, kAtOnce)
        sum += of(tokens_of(al::min(first + i * al::kWave, end - 1))) * (first + i * al::kWave < end);
    }
    return al::wave_reduce(al::Sum{}, sum, al::kWave);
  }

  const Params& p_;
  float per_token_;  // blocks
};

}  // namespace attention
