// The way of the pipeline's operands from device memory, through registers, into LDS.
//
// Quantised values are widened on the way, exactly. Their scales go to LDS beside them, and apply to the fp32 sums.
#pragma once

#include "engine.h"
#include "pieces.h"

namespace gemm {
namespace {

constexpr int kThreads = kTile.threads(), kDepth = kTile.depth();
constexpr int kPackColumns = kDepth / kPacks, kPassRows = kThreads / kPacks;
static_assert(kPassRows % 8 == 0, "a block's threads must be a multiple of half of tile.bytes");
constexpr bool kAnyLayout = kTile.for_case == kGeneral;
constexpr bool kDirect = al::kCopiesToShared && kKind == kDense && !kAnyLayout;  // then no registers are needed

// A thread moves one pack of each of a few rows. Past the end of k, it loads from within the row and clears the pack.
template <bool IsWeight>
class Stream {
  static constexpr int kRows = IsWeight ? kTile.rows : kTile.tokens, kCount = al::ceil_div(kRows, kPassRows);
  static constexpr bool kNibbles = IsWeight && kKind == kInt4;
  using Element = al::Pick<IsWeight, WeightElement, InputElement>;
  using Raw = al::Pack<Element, kNibbles ? 1 : kPackColumns>;
  using Offset = al::Pick<kAnyLayout, i64, u32>;  // in bytes, from a base that the block shares

 public:
  AL_DEVICE Stream(const Params& p, const Scaled<Element>& matrix, const Piece& piece) : p_(p), matrix_(matrix) {
    // Neighbouring lanes take what lies nearest in memory.
    const bool transposed = kAnyLayout && matrix.row == 1 && matrix.column != 1;
    const u32 thread = al::thread_x();
    pack_ = transposed ? thread / kPassRows : thread % kPacks, row_ = transposed ? thread % kPassRows : thread / kPacks;
    const auto row_of = [&](int r) { return IsWeight ? piece.row(p, r) : piece.token(r); };
    base_ = reinterpret_cast<const u8*>(matrix.data + piece.expert * matrix.expert + row_of(0) * matrix.row);
    if (kNibbles) groups_ = weight_scales(p, piece.expert, 0);
    AL_EACH (i, kCount) {
      const int row = row_of(al::min(row_ + i * kPassRows, kRows - 1));
      offsets_[i] = Offset(row - row_of(0)) * Offset(matrix.row * sizeof(Element));
      if (kNibbles) group_offsets_[i] = scale_offset(p, row);
    }
  }

  AL_DEVICE void load(int stage) {
    const u32 column = locate(stage);
    AL_EACH (i, kCount) {
      if constexpr (kNibbles) {
        const u32 word = column / kInt4Block * 16 + column / 8 % 4 * 4 + column / 32 % 4;
        raw_[i] = al::load<1>(at(offsets_[i] + word * 4));
        group_words_[i] = groups_[group_offsets_[i] + (column >> matrix_.column_shift) * kInt4ScaleRows];
      } else if constexpr (kAnyLayout) {
        raw_[i] = al::gather<kPackColumns>(at(offsets_[i]) + column * matrix_.column, matrix_.column, p_.k - column);
      } else {
        raw_[i] = al::load<kPackColumns>(at(offsets_[i] + column * u32(sizeof(Element))));
      }
    }
  }

  AL_DEVICE void copy(int stage, u8* to) {
    const u32 column = locate(stage);
    AL_EACH (i, kCount) {
      if (kRows % kPassRows && row_ + i * kPassRows >= kRows) continue;
      al::copy_to_shared(to + i * kPassRows * kTile.bytes + MatrixEngine::place(row_, pack_),
                         at(offsets_[i] + column * u32(sizeof(Element))), inside_);
    }
  }

  AL_DEVICE void store(u8* stage) const {
    const auto write = [&](auto words_of) {
      AL_EACH (i, kCount) {
        if (kRows % kPassRows && row_ + i * kPassRows >= kRows) continue;
        E::template write<kRows>(stage, i * kPassRows, row_, pack_, words_of(i));
      }
    };
    write([&](int i) { return widened(i); });
    if (__builtin_expect(!inside_, 0)) write([](int) { return Words{}; });
  }

 private:
  AL_DEVICE u32 locate(int stage) {
    const u32 wanted = stage * kDepth + pack_ * kPackColumns, column = al::min<u32>(wanted, (p_.k - 1) & -kPackColumns);
    inside_ = wanted == column;
    return column;
  }

  AL_DEVICE const Element* at(Offset offset) const { return reinterpret_cast<const Element*>(base_ + offset); }

  AL_DEVICE Words widened(int i) const {
    if constexpr (kNibbles) {
      auto words = al::bit_cast<Words>(al::unpack_nibbles<T>(al::bit_cast<u32>(raw_[i])));
      AL_EACH (w, 4) words[w] = al::subtract_pairs<T>(words[w], int4_zero_pair(group_words_[i]));
      return words;
    } else if constexpr (sizeof(Element) > 1) {
      return al::bit_cast<Words>(raw_[i]);
    } else if constexpr (kAnyLayout) {
      return al::bit_cast<Words>(al::narrow<Half>(al::decode_e4m3(raw_[i], matrix_.fnuz)));
    } else {
      auto codes = al::bit_cast<al::Vec<u32, kPackColumns / 4>>(raw_[i]);
      AL_EACH (w, kPackColumns / 4) codes[w] = native_codes(codes[w], matrix_.fnuz);
      if constexpr (kTile.keeps_fp8()) {
        return codes;
      } else {
        return al::bit_cast<Words>(al::unpack_fp8<Half>(codes[0], codes[1]));
      }
    }
  }

  const Params& p_;
  const Scaled<Element>& matrix_;
  const u8* base_;
  const u32* groups_ = nullptr;
  int row_, pack_;
  bool inside_ = false;
  Offset offsets_[kCount], group_offsets_[kCount] = {};
  Raw raw_[kCount];
  u32 group_words_[kCount] = {};
};

// A stage's scales, for each span of 64 bytes: those of the rows, and then for fp8 those of the tokens.
constexpr int kSpans = kTile.bytes / 64, kSpanScales = kScaled ? kTile.rows + (kKind == kW8a8 ? kTile.tokens : 0) : 0;

class ScaleStream {
  static constexpr int kRowPasses = kScaled ? al::ceil_div(kTile.rows, kThreads) : 0;
  static constexpr int kTokenPasses = kKind == kW8a8 ? al::ceil_div(kTile.tokens, kThreads) : 0;

 public:
  AL_DEVICE ScaleStream(const Params& p, const Piece& piece) : p_(p), piece_(piece) {}

  AL_DEVICE void load(int stage) {
    AL_EACH (span, kScaled ? kSpans : 0) {
      const int column = al::min(stage * kDepth + span * (kDepth / kSpans), p_.k - 1);
      AL_EACH (i, kRowPasses) {
        rows_[span][i] = *weight_scales(p_, piece_.expert, piece_.row(p_, al::min(own(i), kTile.rows - 1)), column);
      }
      AL_EACH (i, kTokenPasses) tokens_[span][i] = input_scale(p_.x, piece_.token(own(i)), column);
    }
  }

  AL_DEVICE void store(float* stage) const {
    const float factor = kAnyLayout ? 1 : native_factor(p_);
    AL_EACH (span, kScaled ? kSpans : 0) {
      float* to = stage + span * kSpanScales;
      AL_EACH (i, kRowPasses) {
        const u32 word = rows_[span][i];
        if (own(i) < kTile.rows) to[own(i)] = kKind == kInt4 ? int4_scale(word) : al::bit_cast<float>(word) * factor;
      }
      AL_EACH (i, kTokenPasses) {
        if (own(i) < kTile.tokens) to[kTile.rows + own(i)] = tokens_[span][i];
      }
    }
  }

 private:
  static AL_DEVICE int own(int pass) { return al::thread_x() + pass * kThreads; }

  const Params& p_;
  const Piece& piece_;
  u32 rows_[kSpans][al::max(kRowPasses, 1)];
  float tokens_[kSpans][al::max(kTokenPasses, 1)];
};

}  // namespace
}  // namespace gemm
