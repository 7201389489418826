// The cache's writer and reader. docs/attention.md has each format's arithmetic.
#include <al/codes.h>

#include "values.h"

namespace attention {
namespace {

using Floats = al::Vec<float, 8>;
using Bits = al::Vec<u32, 8>;

constexpr float kLeastScale = 1e-6f, kLargestHalf = 65504;

// This lane's channels of the transfer. A lane with none, or with a slot outside the cache, must still take part in
// reductions.
template <int LaneChannels>
struct Place {
  static constexpr int kLanes = row_lanes(LaneChannels);
  u32 token;
  int head, channel;
  bool exists;
  i64 number;  // of its slot

  template <class Element>
  AL_DEVICE explicit Place(const TransferParams<Element>& p) {
    const u32 own = al::block_x() * (kTransferThreads / kLanes) + u32(al::thread_x()) / kLanes,
              row = al::min(own, p.rows - 1);
    token = p.cache.by_heads.divide(row), head = row - token * p.cache.heads;
    channel = u32(al::thread_x()) % kLanes * LaneChannels;
    exists = own == row && channel < D, channel = al::min(channel, D - LaneChannels);
    number = p.slots.at(token);
  }

  // These wait for the slot's load.
  AL_DEVICE bool is_in(const Cache& cache) const {
    return exists && number >= 0 && number < i64(cache.blocks) * cache.block_size;
  }

  AL_DEVICE Row row_in(const Cache& cache, int side) const {
    const u32 slot = is_in(cache) ? number : 0, block = cache.by_block_size.divide(slot);
    return Row(cache, side, block, slot - block * cache.block_size, head);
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

AL_DEVICE Bits away(Floats values, float half) {
#ifdef AL_CPU  // g++ would take them one at a time
  values += al::bit_cast<Floats>((al::bit_cast<Bits>(values) & 0x80000000) | al::bit_cast<u32>(half));
  return Bits(__builtin_convertvector(values, al::Vec<al::i32, 8>));
#else
  Bits codes;
  AL_EACH (i, 8) codes[i] = away(values[i], half);
  return codes;
#endif
}

// What a group's codes are made with.
struct Scaling {
  float scale;
  int zero;
  u16 word;
  bool clamps = false;  // whether any value lies beyond the codes, which is rare
};

AL_DEVICE Scaling int4_scaling(float low, float high) {
  const float ideal = al::max(Divisor{15}.into(high - low), kLeastScale);
  u16 bits = al::from_float<al::f16>(ideal).bits & 0xfff0;
  if (Row::half_value(bits) < ideal) bits += 16;
  const auto zero_of = [&](const Divisor& scale) { return al::min(away(scale.into(-low)), 15); };
  const auto overflows = [&](const Divisor& scale) {
    return away(scale.into(low)) + zero_of(scale) < 0 || away(scale.into(high)) + zero_of(scale) > 15;
  };
  Divisor scale{Row::half_value(bits)};
  const bool tight = overflows(scale);
  if (tight) scale = {Row::half_value(bits += 16)};
  return {scale.value, zero_of(scale), u16(bits | zero_of(scale)), tight && overflows(scale)};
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
    if (by.clamps) values = clamped(values, -by.zero * by.scale, (15 - by.zero) * by.scale);
    u32 word = by.zero * 0x11111111u;
    AL_EACH (i, 8) word += u32(away(divisor.into(values[i]))) << 4 * i;
    return al::bit_cast<al::Pack<Code, 4>>(word);
  } else if constexpr (kFormat == kInt8) {
    Floats scaled = values * divisor.inverse;
    if (by.clamps) scaled = clamped(scaled, -128, 127);
    return al::bit_cast<al::Pack<Code, 8>>(al::arch::low_bytes<8>(away(scaled, 0.5f)));
  } else {
    AL_EACH (i, 8) values[i] = divisor.into(values[i]);
    return al::encode<al::Format::kInt8>(clamped(values, -128, 127), 1);
  }
}

// The channels that a lane quantises with one scale: its own on a GPU, where `lanes` share the scale, or on the CPU a
// whole group. pack(i) gives 8 of them.
template <class Source>
struct Span {
  int first, packs, lanes;
  Source pack;

  template <class Op, class Of>
  AL_DEVICE float largest(Op op, Of of) const {
    Floats most = of(pack(0));
    AL_EACH (i, (al::kGpu ? kWriteChannels / 8 : packs) - 1) most = op(most, of(pack(i + 1)));
    return al::wave_reduce(op, al::vector_reduce(op, most), lanes);
  }
};

template <class Source>
AL_DEVICE Scaling scaling_of(const Span<Source>& span) {
  const float peak = span.largest(al::Peak{}, [](Floats values) { return values; });
  Scaling by = {al::max((kGroups ? al::min(peak, kLargestHalf) : peak) / 127, kLeastScale), 0, 0};
  if constexpr (kFormat == kInt4) {
    const auto within_half = [](float value) { return al::min(al::Larger{}(0.0f, value), kLargestHalf); };
    by = int4_scaling(-within_half(span.largest(al::Larger{}, [](Floats values) { return values * -1.0f; })),
                      within_half(span.largest(al::Larger{}, [](Floats values) { return values; })));
  } else if constexpr (kGroups) {
    by.word = al::from_float<al::f16>(by.scale).bits, by.scale = Row::half_value(by.word);
  }
  by.word = peak == peak ? by.word : 0x7e00, by.clamps |= !(peak <= kLargestHalf);
  return by;
}

template <class Source>
AL_DEVICE void write_span(const Cache& cache, const Row& row, bool wanted, const Span<Source>& span) {
  Scaling by = {kFp8 ? row.scale() : 1, 0, 0};
  if constexpr (kFormat == kInt8 || kGroups) {
    by = scaling_of(span);
    if (wanted && kGroups && (span.first & ((1 << cache.group_shift) - 1)) == 0) row.word(span.first) = by.word;
    if (wanted && !kGroups && span.first == 0) row.scale() = by.scale;
  }
  if (!wanted) return;
  const auto codes_of = [&](int i) {
    Floats values = span.pack(i);
    if (kGroups && by.clamps) values = clamped(values, -kLargestHalf, kLargestHalf);
    return encode(values, by);
  };
  if constexpr (al::kGpu) {
    constexpr int kPacks = kWriteChannels / 8, kBytes = kWriteChannels * kBits / 8,
                  kPiece = al::min(kBytes, kAlignment) / sizeof(Code);
    al::Elements<decltype(codes_of(0)), kPacks> codes;
    AL_EACH (i, kPacks) codes.at[i] = codes_of(i);
    const auto pieces = al::bit_cast<al::Elements<al::Pack<Code, kPiece>, kBytes / sizeof(Code) / kPiece>>(codes);
    AL_EACH (i, kBytes / int(sizeof(Code)) / kPiece)
      al::store_any(row.codes(span.first) + i * kPiece * row.step(), row.step(), kPiece, pieces.at[i]);
  } else {
    for (int i = 0; i < span.packs; ++i) al::store_any(row.codes(span.first + 8 * i), row.step(), 8, codes_of(i));
  }
}

AL_DEVICE void write(const TransferParams<const T>& p) {
  const Place<kWriteChannels> at(p);
  const int group = kFormat == kInt4 ? 32 : kGroups ? 1 << p.cache.group_shift : D;
  const auto load = [&](int side, int channel) {
    return al::load_any<8>(p.sides[side].at(at.token, at.head, channel), p.sides[side].channel, 8);
  };
  const auto write_side = [&](int side, int first, int channels, int lanes, auto pack) AL_INLINE {
    write_span(p.cache, at.row_in(p.cache, side), at.is_in(p.cache),
               Span<decltype(pack)>{first, channels / 8, lanes, pack});
  };
  if constexpr (al::kGpu) {
    al::Pack<T, 8> loaded[2][kWriteChannels / 8];
    AL_EACH (side, 2)
      AL_EACH (i, kWriteChannels / 8) loaded[side][i] = load(side, at.channel + 8 * i);
    const int lanes = kGroups ? al::min(group / kWriteChannels, 128 / kWriteChannels) : at.kLanes;
    AL_EACH (side, 2)
      write_side(side, at.channel, kWriteChannels, lanes, [&](int i) { return al::widen(loaded[side][i]); });
  } else if (at.is_in(p.cache)) {
    AL_EACH (side, 2)
      for (int first = 0; first < D; first += group)
        write_side(side, first, group, 1, [&](int i) { return al::widen(load(side, first + 8 * i)); });
  }
}

AL_DEVICE void read(const TransferParams<float>& p) {
  const Place<kReadChannels> at(p);
  AL_EACH (side, 2) {
    const Row row = at.row_in(p.cache, side);
    for (int channel = at.channel; at.exists && channel < D; channel += 8 * at.kLanes) {
      const Floats values = at.is_in(p.cache) ? row.values<8>(channel) : Floats{};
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
