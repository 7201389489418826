// The rows and tokens that a block of any attention kernel takes.
#pragma once

#include "spares.h"

namespace attention {

// The positions that some rows see, and the tiles of them that a split takes.
struct Range {
  int low, high, begin, end;
};

// Items are numbered so that sequence s starts at first_token(s) * group / BlockRows + s + 1. The spares follow them.
template <int BlockRows, int TileTokens = kTileTokens>
class Work {
 public:
  Work() = default;

  AL_DEVICE explicit Work(const Params& p, u32 number = al::block_x()) : rows(0), share{}, sequence_(0), first_row_(0) {
    const u32 rest = p.cache.by_heads.divide(number), spare = rest - p.items * p.splits;
    const bool is_spare = rest >= p.items * p.splits;
    head = number - rest * p.cache.heads, split = rest % p.splits;
    if (!is_spare) find_item(p, p.items - 1 - rest / p.splits);  // the longest first
    if (al::kGpu && p.spares) {
      const Dealer dealer(p);
      if (is_spare && spare >= dealer.first_of(p.batch)) return;
      if (is_spare) sequence_ = sequence_with(spare, p.batch - 1, [&](int s) { return dealer.first_of(s); });
      share = dealer.share_of(sequence_);
      if (is_spare && spare - share.first >= share.count) return;
      if (is_spare) split = p.splits + spare - share.first;
    }
    first_token_ = first_token_of(p, sequence_);
    const int count = queries_of(p, sequence_);
    rows = al::min(count * p.group - first_row_, BlockRows);
    first_position_ = length_of(p, sequence_) - count;
  }

  int head, split;
  int rows;  // none if not positive
  Share share;

  // Past the end, rows repeat the last.
  AL_DEVICE u32 number(int r) const { return first_row_ + al::min(r, rows - 1); }
  AL_DEVICE int token(const Params& p, int r) const { return first_token_ + own_token(p, r); }
  AL_DEVICE int query_head(const Params& p, int r) const { return (head - own_token(p, r)) * p.group + number(r); }
  AL_DEVICE int position(const Params& p, int r) const { return first_position_ + own_token(p, r); }

  AL_DEVICE int owner(const Params& p, int r) const { return p.splits > 1 ? token(p, r) : sequence_ + 1; }

  AL_DEVICE Range range(const Params& p, int first, int last) const {
    const int low = al::max(position(p, first) - p.window + 1, 0), high = position(p, last), origin = low & -16;
    const u32 tiles = high < 0 ? 0 : (high - origin) / TileTokens + 1, splits = p.splits + share.count,
              each = (tiles + splits - 1) / splits;
    return {low, high, int(origin + split * each * TileTokens),
            int(origin + al::min((split + 1) * each, tiles) * TileTokens)};
  }

  AL_DEVICE u32 entry(const Params& p, u32 number) const {
    return (p.table.data + sequence_ * p.table.row)[number * p.table.column];
  }

  AL_DEVICE Place place(const Params& p, u32 position) const {
    const u32 number = p.cache.by_block_size.divide(position);
    return {p.cache.block_for(entry(p, number)), position - number * p.cache.block_size};
  }

 private:
  AL_DEVICE void find_item(const Params& p, u32 item) {
    if (p.starts.data) {
      const auto item_of = [&](int s) { return u32(first_token_of(p, s - 1)) * p.group / BlockRows + s; };
      sequence_ = sequence_with(item, p.batch + 1, item_of) - 1,
      first_row_ = (item - item_of(sequence_ + 1)) * BlockRows;
    } else {
      const u32 each = (p.group + BlockRows - 1) / BlockRows;
      sequence_ = item / each, first_row_ = item % each * BlockRows;
    }
  }

  AL_DEVICE int own_token(const Params& p, int r) const { return p.by_group.divide(number(r)); }

  int sequence_, first_token_, first_row_, first_position_;
};

}  // namespace attention
