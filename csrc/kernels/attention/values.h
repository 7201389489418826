// The values that a cache holds, in fp32, from any layout.
#pragma once

#include <al/decode.h>

#include "params.h"

namespace attention {

// One slot of one head of the keys or the values.
class Row {
 public:
  Row() = default;
  AL_DEVICE Row(const Cache& cache, int side, i64 block, int slot, int head)
      : cache_(&cache),
        side_(side),
        codes_(cache.codes[side].row(block, slot, head)),
        scales_(cache.scales[side].row(block, slot, head)) {}

  AL_DEVICE Code* codes(int channel) const {
    return reinterpret_cast<Code*>(codes_ + (channel >> (kBits == 4)) * cache_->codes[side_].item);
  }
  AL_DEVICE i64 step() const { return cache_->codes[side_].item / i64(sizeof(Code)); }
  AL_DEVICE float& scale() const { return *reinterpret_cast<float*>(scales_); }
  AL_DEVICE u16& word(int channel) const {
    return *reinterpret_cast<u16*>(scales_ + group_of(*cache_, channel) * cache_->scales[side_].item);
  }

  // N divides `channel` and 32.
  template <int N>
  AL_DEVICE al::Vec<float, N> values(int channel) const {
    constexpr int kCount = kBits == 4 ? N / 2 : N;
    return widened<N>(al::load_any<kCount>(codes(channel), step(), kCount), channel);
  }

#ifdef AL_CPU
  AL_DEVICE void prefetch() const {
    AL_EACH (line, al::ceil_div(D * kBits / 8, 64)) al::prefetch(codes_ + 64 * line);
    if (kGroups || kFormat == kInt8) al::prefetch(scales_);
  }

  // All of them. `Contiguous` is whether step() is 1.
  template <bool Contiguous, int N>
  AL_DEVICE void widen(al::Vec<float, N>* to) const {
    const Code* from = codes(0);
    AL_EACH (group, D / 32) {
      al::Vec<float, N> own[32 / N];  // so that no store comes between the reads of a group's scale
      AL_EACH (v, 32 / N) {
        const int channel = 32 * group + N * v;
        if constexpr (!Contiguous) {
          own[v] = values<N>(channel);
        } else if constexpr (kFp8) {
          own[v] = al::decode_e4m3_twice<N>(from + channel - v % 2 * N, kFormat == kE4m3fnuz, scale()).at[v % 2];
        } else {
          own[v] = widened<N>(al::load<kBits == 4 ? N / 2 : N>(from + (channel >> (kBits == 4))), 32 * group);
        }
      }
      AL_EACH (v, 32 / N) to[32 / N * group + v] = own[v];
    }
  }
#endif

  static AL_DEVICE float half_value(u16 bits) { return al::to_float(al::f16{bits}); }

 private:
  template <int N, class Raw>
  AL_DEVICE al::Vec<float, N> widened(Raw raw, int channel) const {
    if constexpr (kFormat == kDense) {
      return al::widen(al::bit_cast<al::Pack<T, N>>(raw));
    } else if constexpr (kFp8) {
      return al::decode_e4m3(raw, kFormat == kE4m3fnuz) * scale();
    } else if constexpr (kFormat == kInt4) {
      return (al::widen_nibbles<N>(raw) - float(word(channel) & 15)) * half_value(word(channel) & 0xfff0);
    } else {
      return al::widen_signed(raw) * (kGroups ? half_value(word(channel)) : scale());
    }
  }

  const Cache* cache_;
  int side_;
  u8 *codes_, *scales_;
};

}  // namespace attention
