// Division by a number that the launcher knows.
#pragma once

#include <al/target.h>

namespace al {

// Divides numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  u32 multiplier, shift;

  static Divisor of(u32 divisor) {
    const u32 shift = 31 + (divisor > 1 ? 32 - __builtin_clz(divisor - 1) : 0);
    return {u32((u64(1) << shift) / divisor + 1), shift};
  }
  constexpr u32 divide(u32 value) const { return u64(value) * multiplier >> shift; }
};

}  // namespace al
