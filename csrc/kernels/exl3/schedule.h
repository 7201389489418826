// Which block of a product takes which inputs of which tile, and where its sums go.
#pragma once

#include "params.h"

namespace exl3 {

// A tile's 16 inputs fall into four runs: run p has the inputs 2p, 2p + 1, 2p + 8 and 2p + 9, as the trellis has them.
// In each 32 rotated inputs, pack p of 8 has run p of the first tile and then that of the second.
constexpr u32 operand_place(u32 input) { return input / 32 * 32 + input / 2 % 4 * 8 + input / 8 % 4 * 2 + input % 2; }

// Spans of inputs of one tile.
struct Segment {
  Format format;
  const u16* trellis;  // at its first input and column
  const f16* x;        // likewise, at its first row
  float* sums;
  u32 sums_pitch, x_pitch;
  int rows, spans;
};

class Schedule {
 public:
  AL_DEVICE explicit Schedule(const Product& p) : depth_(p.layers.k_spans()) {
    constexpr u32 kLeastShare = 2;
    const u32 batches = p.batches ? al::load_early(p.batch_count) : (p.rows + p.batch_rows() - 1) >> p.batch_log2;
    total_ = batches * p.layers.sides * p.layers.output_spans() * depth_;
    share_ = p.whole_tiles ? depth_ : al::max((total_ + p.blocks - 1) / p.blocks, kLeastShare);
  }

  // Calls visit(segment) for each of this block's.
  template <class Visit>
  AL_DEVICE void each_segment(const Product& given, Visit visit) const {
    const u32 end = al::min((al::block_x() + 1) * share_, total_);
    AL_NO_UNROLL
    for (u32 at = al::block_x() * share_; at < end;) {
      const Product& p = al::reread(given);
      const u32 tile = at / depth_, first = at - tile * depth_, count = al::min(depth_ - first, end - at);
      const u32 layer = tile / p.layers.output_spans(), span = tile - layer * p.layers.output_spans();
      const int number = layer >> (p.layers.sides - 1), side = layer & (p.layers.sides - 1);
      const experts::Batch batch =
          p.batches ? al::load_early(p.batches + number)
                    : experts::Batch{0, number * p.batch_rows(),
                                     al::min(p.batch_rows(), p.rows - number * p.batch_rows()), 0, 0};
      Format format = p.layers.format;
      if (p.layers.formats) format = al::load_early(p.layers.formats + batch.expert * p.layers.sides + side);
      const u32 row = side * p.rows + batch.first, x_pitch = depth_ * kSpan;
      visit(Segment{
          format,
          p.layers.trellis + format.offset + first * (kSpan / 16) * format.tile_row + span * 64 * u32(format.half_bits),
          p.rotated + al::u64(row) * x_pitch + first * kSpan, first ? extra(p, al::block_x(), 0) : sums(p, row, span),
          first ? kSpan : p.layers.output_spans() * kSpan, x_pitch, batch.count, int(count)});
      at += count;
    }
  }

  // The blocks after the first that share a tile are those from `first` up to `end`.
  struct Sharers {
    u32 first, end;
  };

  AL_DEVICE Sharers sharers(const Product& p, u32 batch, int side, u32 span) const {
    const u32 start = ((batch * p.layers.sides + side) * p.layers.output_spans() + span) * depth_;
    return {start / share_ + 1, (start + depth_ - 1) / share_ + 1};
  }

  // `row` counts through both sides.
  static AL_DEVICE float* sums(const Product& p, u32 row, u32 span) {
    return p.sums + (al::u64(row) * p.layers.output_spans() + span) * kSpan;
  }
  static AL_DEVICE float* extra(const Product& p, u32 block, u32 place) {
    return p.extras + (block * al::min(p.rows, p.batch_rows()) + place) * kSpan;
  }

 private:
  u32 depth_, total_, share_;
};

}  // namespace exl3
