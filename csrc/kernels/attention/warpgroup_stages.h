// The LDS of Hopper's prefill kernel, and the warpgroup that fills it. Operands lie as wgmma wants them: in boxes of 64
// channels, whose rows have their pieces of 16 bytes swizzled.
#pragma once

#include <al/arch/hopper.h>

#include "work.h"

namespace attention {

using namespace al::hopper;

constexpr int kRows = block_rows(kWarpgroups), kTokens = D <= 128 ? 128 : 64, kBoxes = al::ceil_div(D, 64);
constexpr int kStages = D <= 128 ? 3 : 2;
using BlockWork = Work<kRows, kTokens>;

// A buffer's two barriers.
struct Handover {
  Barrier full, empty;
};

struct alignas(1024) Shared {
  u8 queries[kBoxes][kRows][128];
  u8 keys[kStages][kBoxes][kTokens][128];
  u8 values[kStages][kTokens / 64][kBoxes][64][128];
  Handover of_queries, of_sides[2][kStages];
  BlockWork works[kMostBlockWorks];
  Range ranges[kMostBlockWorks];
};

// Calls visit(work, range) for each of this block's works that has rows.
template <class Visit>
AL_DEVICE void each_work(const Params& p, const Shared& shared, Visit visit) {
  AL_NO_UNROLL
  for (u32 own = 0; own < p.block_works; ++own) {
    if (shared.works[own].rows > 0) visit(shared.works[own], shared.ranges[own]);
  }
}

// Each wave copies runs of 16 rows, four rows at a time. A run of tokens lies in one block, and one that no row sees is
// zeros.
class Loader {
 public:
  AL_DEVICE Loader(const Params& p, Shared& shared, u32 wave) : p_(p), shared_(shared), wave_(wave) {}

  AL_DEVICE void run() {
    each_work(p_, shared_, [&](const BlockWork& work, const Range range) AL_INLINE {
      if (range.begin >= range.end) return;
      const u8* starts[2];
      AL_EACH (side, 2)
        starts[side] =
            al::step_on(p_.cache.codes[side].row(0, 0, work.head) + 16 * piece(), row(), p_.cache.codes[side].slot);
      Runs next = look_up(work, range, range.begin);
      AL_NO_UNROLL
      for (int first = range.begin; first < range.end; first += kTokens, turn_.advance()) {
        const Runs runs = next;
        next = look_up(work, range, first + kTokens);
        load_side<0>(starts[0], range, first, runs);
        if (first == range.begin) load_queries(work);
        load_side<1>(starts[1], range, first, runs);
      }
    });
    al::wait_for_copies<0>();
  }

 private:
  static constexpr int kRuns = kTokens / 64;  // of a wave

  struct Runs {
    u32 entries[kRuns], slots[kRuns];
  };

  static AL_DEVICE u32 row() { return u32(al::lane()) / 8; }
  static AL_DEVICE u32 piece() { return u32(al::thread_x()) % 8; }

  AL_DEVICE Runs look_up(const BlockWork& work, const Range& range, int first) const {
    Runs runs;
    AL_EACH (run, kRuns) {
      const int begun = first + 64 * run + 16 * wave_;
      const u32 number = p_.cache.by_block_size.divide(al::min(begun, range.high));
      runs.entries[run] = work.entry(p_, number), runs.slots[run] = begun - number * p_.cache.block_size;
    }
    return runs;
  }

  // Row 4 * step + row() of this wave's run among the 64 rows at `to`.
  AL_DEVICE void copy_row(u8* to, int step, int box_bytes, const void* from, bool wanted) const {
    to += (16 * wave_ + 4 * step + row()) * 128 + (piece() ^ row() ^ step % 2 * 4) * 16;
    AL_EACH (box, kBoxes) {
      if (64 * box + 64 <= D || 64 * box + 8 * piece() < D)
        al::copy_to_shared(to + box * box_bytes, static_cast<const u8*>(from) + 128 * box, wanted);
    }
  }

  AL_DEVICE void load_queries(const BlockWork work) {
    shared_.of_queries.empty.wait(queries_parity_ ^= 1);
    AL_EACH (i, kRows / 16) {
      const int r = i / 4 * 64 + 16 * wave_ + i % 4 * 4 + row();
      const T* from = p_.query.at(work.token(p_, r), work.query_head(p_, r), 0) + 8 * piece();
      copy_row(shared_.queries[0][i / 4 * 64], i % 4, sizeof shared_.queries[0], from, true);
    }
    shared_.of_queries.full.arrive_after_copies();
  }

  template <int Side>
  AL_DEVICE void load_side(const u8* start, const Range& range, int first, const Runs& runs) {
    const Plane& plane = p_.cache.codes[Side];
    const u32 past_low = first + 16 * wave_ + row() - range.low;
    Handover& handover = shared_.of_sides[Side][turn_.slot];
    handover.empty.wait(turn_.parity ^ 1);
    AL_EACH (run, kRuns) {
      const u8* from = al::step_on(start, p_.cache.block_for(runs.entries[run]), plane.block);
      AL_EACH (step, 4) {
        copy_row(Side ? shared_.values[turn_.slot][run][0][0] : shared_.keys[turn_.slot][0][64 * run], step,
                 Side ? sizeof shared_.values[0][0][0] : sizeof shared_.keys[0][0],
                 al::step_on(from, runs.slots[run] + 4 * step, plane.slot),
                 past_low + 64 * run + 4 * step <= u32(range.high - range.low));
      }
    }
    handover.full.arrive_after_copies();
  }

  const Params& p_;
  Shared& shared_;
  Turn<kStages> turn_;
  u32 wave_, queries_parity_ = 0;
};

}  // namespace attention
