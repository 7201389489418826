// The cache's writer and reader. docs/attention.md has each format's arithmetic.
#include <al/codes.h>

#include "values.h"

namespace attention {
namespace {

using Floats = al::Vec<float, 8>;
using Bits = al::Vec<u32, 8>;

constexpr float kLeastScale = 1e-6f, kLargestHalf = 65504;

// This lane's row of the transfer. A lane with none, or with a slot outside the cache, must still take part in
// reductions.
struct Place {
  u32 token, block;
  int head, slot, channel;
  bool exists, cached;

  template <class Element>
  AL_DEVICE explicit Place(const TransferParams<Element>& p) {
    const u32 own = al::block_x() * (kTransferThreads / kRowLanes) + u32(al::thread_x()) / kRowLanes,
              row = al::min(own, p.rows - 1);
    token = row / p.cache.heads, head = row - token * p.cache.heads, channel = u32(al::thread_x()) % kRowLanes * 8;
    const i64 number = p.slots.at(token);
    exists = own == row && channel < D, channel = al::min(channel, D - 8);
    cached = exists && number >= 0 && number < i64(p.cache.blocks) * p.cache.block_size;
    block = cached ? u32(number) / p.cache.block_size : 0, slot = cached ? number - block * p.cache.block_size : 0;
  }
};

// NaN becomes the lower bound.
AL_DEVICE Floats clamped(Floats values, float low, float high) {
  return al::min(al::max(Floats{} + low, values), Floats{} + high);
}

// Divides by a normal number, with the rounding of a division, where no result overflows.
struct Divisor {
  float value, inverse = 1 / value;

  AL_DEVICE float into(float x) const {
    if (!al::kGpu) return x / value;
    const float rough = x * inverse;
    return __builtin_fmaf(__builtin_fmaf(-rough, value, x), inverse, rough);
  }
};

// Adds `half` to the magnitude, and truncates.
AL_DEVICE int away(float value, float half = 0.49999997f) { return int(value + __builtin_copysignf(half, value)); }

// What a group's codes are made with.
struct Scaling {
  float scale;
  int zero;
  u16 word;
};

AL_DEVICE Scaling int4_scaling(float low, float high) {
  const float ideal = al::max(Divisor{15}.into(high - low), kLeastScale);
  u16 bits = al::from_float<al::f16>(ideal).bits & 0xfff0;
  if (Row::half_value(bits) < ideal) bits += 16;
  const auto zero_of = [&](const Divisor& scale) { return al::min(away(scale.into(-low)), 15); };
  Divisor scale{Row::half_value(bits)};
  if (away(scale.into(low)) + zero_of(scale) < 0 || away(scale.into(high)) + zero_of(scale) > 15)
    scale = {Row::half_value(bits += 16)};
  return {scale.value, zero_of(scale), u16(bits | zero_of(scale))};
}

AL_DEVICE auto encode(Floats values, const Scaling& by) {
  [[maybe_unused]] const Divisor divisor{by.scale};
  if constexpr (kFormat == kDense) {
    return al::bit_cast<al::Pack<Code, 8>>(al::narrow<T>(values));
  } else if constexpr (kFp8) {
    constexpr auto kCodes = kFormat == kE4m3fn ? al::Format::kE4m3fn : al::Format::kE4m3fnuz;
    AL_EACH (i, 8) values[i] /= by.scale;
    auto codes = al::bit_cast<al::u64>(
        al::encode<kCodes>(clamped(values, -al::largest_value(kCodes), al::largest_value(kCodes)), 1));
    AL_EACH (i, 8) {
      if (values[i] != values[i])
        codes = (codes & ~(0xffull << 8 * i)) | al::u64(kFormat == kE4m3fn ? 0x7f : 0x80) << 8 * i;
    }
    return al::bit_cast<al::Pack<Code, 8>>(codes);
  } else if constexpr (kFormat == kInt4) {
    u32 word = 0;
    AL_EACH (i, 8) word |= u32(al::min(al::max(away(divisor.into(values[i])) + by.zero, 0), 15)) << 4 * i;
    return al::bit_cast<al::Pack<Code, 4>>(word);
  } else if constexpr (kFormat == kInt8) {
    const Floats scaled = clamped(values * divisor.inverse, -128, 127);
    Bits codes;
    AL_EACH (i, 8) codes[i] = away(scaled[i], 0.5f);
    return al::bit_cast<al::Pack<Code, 8>>(al::arch::low_bytes<8>(codes));
  } else {
    AL_EACH (i, 8) values[i] = divisor.into(values[i]);
    return al::encode<al::Format::kInt8>(clamped(values, -128, 127), 1);
  }
}

// A GPU's lanes share a group, with 8 channels each. The CPU's one lane takes the groups in turn.
template <class Load>
AL_DEVICE void write_side(const TransferParams<const T>& p, const Place& at, int side, al::Pack<T, 8> loaded,
                          Load load) {
  const Row row(p.cache, side, at.block, at.slot, at.head);
  const int span = al::kGpu  ? 8
                   : kGroups ? 1 << p.cache.group_shift
                             : D,
            lanes = al::min(kRowLanes, kFormat == kInt4 ? 4
                                       : kGroups        ? 1 << p.cache.group_shift >> 3
                                                        : 32);
  for (int first = at.channel; first < (al::kGpu ? at.channel + 8 : D); first += span) {
    const auto input = [&](int channel) { return al::widen(al::kGpu ? loaded : load(side, channel)); };
    const auto in_range = [&](int channel) {
      return kGroups ? clamped(input(channel), -kLargestHalf, kLargestHalf) : input(channel);
    };
    const auto largest = [&](auto op, auto of) {
      Floats most = {};
      for (int channel = first; channel < first + span; channel += 8) most = op(most, of(channel));
      return al::wave_reduce(op, al::vector_reduce(op, most), lanes);
    };
    Scaling by = {kFp8 ? row.scale() : 1, 0, 0};
    if constexpr (kFormat == kInt8 || kGroups) {
      const float peak = largest(al::Peak{}, input);
      if constexpr (kFormat == kInt4) {
        by = int4_scaling(-largest(al::Larger{}, [&](int channel) { return 0.0f - in_range(channel); }),
                          largest(al::Larger{}, in_range));
      } else {
        by.scale = al::max((kGroups ? al::min(peak, kLargestHalf) : peak) / 127, kLeastScale);
        if (kGroups) by.word = al::from_float<al::f16>(by.scale).bits, by.scale = Row::half_value(by.word);
      }
      if (at.cached && (kGroups ? first & ((1 << p.cache.group_shift) - 1) : first) == 0) {
        if (kGroups) row.word(first) = peak == peak ? by.word : 0x7e00;
        if (!kGroups) row.scale() = by.scale;
      }
    }
    for (int channel = first; at.cached && channel < first + span; channel += 8) {
      const auto codes = encode(in_range(channel), by);
      if constexpr (al::kGpu && kFormat == kInt8) {  // its rows are aligned to 4 bytes only
        const auto words = al::bit_cast<al::Elements<al::Pack<Code, 4>, 2>>(codes);
        AL_EACH (w, 2) al::store_any(row.codes(channel + 4 * w), row.step(), 4, words.at[w]);
      } else {
        al::store_any(row.codes(channel), row.step(), 8, codes);
      }
    }
  }
}

AL_DEVICE void write(const TransferParams<const T>& p) {
  const Place at(p);
  if (!al::kGpu && !at.cached) return;
  const auto load = [&](int side, int channel) {
    return al::load_any<8>(p.sides[side].at(at.token, at.head, channel), p.sides[side].channel, 8);
  };
  const al::Pack<T, 8> loaded[] = {load(0, at.channel), load(1, at.channel)};
  AL_EACH (side, 2) write_side(p, at, side, loaded[side], load);
}

AL_DEVICE void read(const TransferParams<float>& p) {
  const Place at(p);
  AL_EACH (side, 2) {
    const Row row(p.cache, side, at.block, at.slot, at.head);
    for (int channel = at.channel; at.exists && channel < D; channel += 8 * kRowLanes) {
      const Floats values = at.cached ? row.values<8>(channel) : Floats{};
      al::store_any(p.sides[side].at(at.token, at.head, channel), p.sides[side].channel, 8, al::narrow<float>(values));
    }
  }
}

}  // namespace
}  // namespace attention

AL_KERNEL(attention_write, p) {
  al::wait_for_inputs();
  attention::write(p);
}

AL_KERNEL(attention_read, p) {
  al::wait_for_inputs();
  attention::read(p);
}
