// A GPU lane's runs of packed codes, and their widening in registers to pairs of 16-bit operands.
#pragma once

#include <al/decode.h>

#include "params.h"

namespace attention {

// Codes are widened to fp16, which takes the fewest instructions.
using Half = al::Pick<kFormat == kDense, T, al::f16>;

// Values with group scales enter halved, since a code times its scale may be a step beyond the largest fp16.
constexpr float kWidenedFactor = kGroups ? 2 : 1;

// A lane that has 1 / Lanes of a row takes it in runs of this many channels, at most 16 bytes. Unless they are
// `Aligned`, int8 rows come a word at a time, and neighbouring lanes should take neighbouring words.
template <int Lanes, bool Aligned>
constexpr int kRunWidth =
    al::min(lowest_bit(D / Lanes), kFormat == kInt8 && !Aligned ? 32 / Lanes + (Lanes == 16) * 2 : 128 / kBits);

constexpr bool kCopiesInBackground = al::kCopiesToShared && kAlignment >= 4;

template <int Width>
struct Run {
  static constexpr int kBytes = Width * kBits / 8, kWords = al::ceil_div(kBytes, 4);
  u32 words[kWords + kGroups];  // the codes, and then any scale of their group

  AL_DEVICE u32 scale() const { return kGroups ? words[kWords + kGroups - 1] : 0; }

  template <int Alignment>  // of its row
  AL_DEVICE void load(const u8* from) {
    constexpr int kPiece = al::min(kBytes, Alignment);
    if constexpr (kPiece >= 4) {
      AL_EACH (i, kBytes / kPiece) {
        const auto piece = al::arch::load<al::Vec<u32, kPiece / 4>>(from + i * kPiece);
        AL_EACH (w, kPiece / 4) words[i * (kPiece / 4) + w] = piece[w];
      }
    } else {
      AL_EACH (w, kWords) words[w] = 0;
      AL_EACH (i, kBytes / kPiece) {
        const u32 piece = al::arch::load<al::Pick<kPiece == 2, u16, u8>>(from + i * kPiece);
        words[i * kPiece / 4] |= piece << i * kPiece % 4 * 8;
      }
    }
  }
};

// `fields` has two 16-bit fields of codes, and `scales` the word of each. Returns code `index` of both.
AL_DEVICE u32 widen_pair(u32 fields, int index, [[maybe_unused]] u32 scales) {
  constexpr u32 kHalves = 0x38003800, kOnes = 0x3c003c00, kSigns = 0x80008000;
  if constexpr (kFormat == kDense) {
    return fields;
  } else if constexpr (kFp8) {
    if constexpr ((kFormat == kE4m3fnuz) == (al::kNativeFp8 == al::Format::kE4m3fnuz)) {
      const u32 paired = al::pick_bytes(fields, fields, 0, 2, 1, 3);
      return index ? al::fp8_pair<Half, true>(paired) : al::fp8_pair<Half, false>(paired);
    } else {
      const u32 small = al::e4m3_as_f16((index ? fields : fields << 8) & 0xff00ff00, kFormat == kE4m3fnuz, 0x10001u);
      return al::multiply_add_pairs(small, kFormat == kE4m3fnuz ? 0x58005800 : 0x5c005c00, kSigns);  // 128 or 256
    }
  } else if constexpr (kFormat == kInt4) {
    // A nibble stays where it is in its byte, as 1024 + code or 64 + code.
    const u32 bytes = index < 2 ? fields : fields >> 8;
    const u32 raised =
        index % 2 ? al::and_or<0x00f000f0, 0x54005400>(bytes) : al::and_or<0x000f000f, 0x64006400>(bytes);
    const u32 less_half_zero =
        index % 2 ? al::and_or<0x00f000f0, 0xd000d000>(scales << 4) : al::and_or<0x000f000f, 0xe000e000>(scales);
    return al::multiply_add_pairs(al::multiply_add_pairs(raised, kHalves, less_half_zero), scales & 0xfff0fff0, kSigns);
  } else {
    const u32 raised = al::pick_bytes(fields ^ 0x80808080, 0x64646464, index, 4, index + 2, 4);  // 1152 + code
    if (kFormat == kInt8) return al::multiply_add_pairs(raised, kOnes, 0xe480e480);
    return al::multiply_add_pairs(al::multiply_add_pairs(raised, kHalves, 0xe080e080), scales, kSigns);
  }
}

// Two channels of a run. They lie half a word apart, so a query's are put in the same order by channel_at.
template <int Width>
constexpr int kPairSpan = al::min(Width, 32 / kBits);

template <int Width>
constexpr int channel_at(int place) {
  constexpr int kSpan = kPairSpan<Width>;
  return place / kSpan * kSpan + place % kSpan / 2 + place % 2 * (kSpan / 2);
}

template <int Width>
AL_DEVICE u32 channel_pair(const Run<Width>& run, int pair) {
  constexpr int kEach = kPairSpan<Width> / 2;
  const u32 word = run.words[pair / kEach];
  return widen_pair(Run<Width>::kBytes == 2 ? al::pick_bytes(word, 0, 0, 4, 1, 4) : word, pair % kEach,
                    run.scale() * 0x10001);
}

// One channel of two tokens' runs.
template <int Width>
AL_DEVICE u32 token_pair(const Run<Width>& a, const Run<Width>& b, int channel) {
  constexpr int kEach = 16 / kBits;
  const int word = channel / (2 * kEach), byte = channel / kEach % 2 * 2;
  const u32 fields = al::pick_bytes(a.words[word], b.words[word], byte, byte + 1, byte + 4, byte + 5);
  return widen_pair(fields, channel % kEach, a.scale() | b.scale() << 16);
}

}  // namespace attention
