// The kernel for the CPU, and on a GPU for operands that no tile takes: any strides, alignment, k and scales.
//
// A block widens a piece of x into LDS, in the order in which the weights lie. Each wave then takes a few rows at a
// time, and its lanes, or the CPU's vectors, split the piece.
#define AL_RESIDENT_BLOCKS 2
#include "block.h"
#include "staged_rows.h"

namespace skinny {
namespace {

constexpr int kWaves = kStagedThreads / al::kWave;
constexpr int kSlots = 4;                            // whose sums a lane holds
constexpr int kStage = al::kGpu ? 4096 : 32768;      // floats
constexpr int kPerElement = kKind == kInt4 ? 8 : 1;  // columns in an element of the weight
constexpr int kPadding = kKind == kInt4 ? kInt4Block : N;

AL_DEVICE void stage(const Params& p, const Block& block, int slot, int first, int length, float* to) {
  const i64 row = block.input_row(slot);
  AL_NO_UNROLL
  for (int column = al::thread_x() * N; column < length; column += kStagedThreads * N) {
    Floats values = {};
    if (kKind == kInt4 && p.order) {
      for (int i = 0; i < al::min(N, p.k - first - column); ++i) {
        values[i] = read_ordered(p, block.expert, row, first + column + i);
      }
    } else if (first + column < p.k) {
      values = read_input<N>(p, p.x, row, first + column);
    }
    if (kKind == kInt4 && in_pairs(p)) {
      const auto halves = al::bit_cast<al::Vec<u32, N> >(values);
      AL_EACH (i, N / 2) {
        to[column / kInt4Block * (kInt4Block / 2) + staged_place(column % kInt4Block) + staged_place(2 * i)] =
            al::bit_cast<float>(halves[2 * i] >> 16 | halves[2 * i + 1]);
      }
    } else if (in_pairs(p)) {
      al::store(reinterpret_cast<T*>(to) + column, al::narrow<T>(values));
    } else {
      AL_UNROLL
      for (int i = 0; i < N; ++i) to[staged_place(column) + staged_place(i)] = values[i];
    }
  }
}

// Adds the products of a piece to totals[Slots][kStagedRows], for the rows from `first_row` on.
template <int Slots>
AL_DEVICE void add_piece(const Params& p, const Block& block, int first_row, int first, int length, const float* x,
                         int pitch, float* totals) {
  Row rows[kRows];
  AL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const int row = block.weight_row(first_row + r);
    rows[r] = {block.weights(row) + first / kPerElement * p.weight.column, kScaled ? block.scales(row) : nullptr};
  }
#ifdef AL_CPU
  add_rows<Slots>(p, rows, first, length / kPerElement, x, pitch, totals + first_row);
#else
  Floats sums[kRows][Slots] = {};
  const int count = length / kPerElement, lane = al::thread_x() % al::kWave;
  AL_NO_UNROLL
  for (int at = lane; at < count; at += al::kWave) add(p, rows, first, at, x, pitch, sums);
  AL_EACH (s, Slots) {
    float* own = totals + s * kStagedRows + first_row;
    AL_EACH (r, kRows) {
      const float sum = al::wave_reduce(al::Sum{}, sums[r][s][0], al::kWave);
      if (lane == 0) own[r] += sum;
    }
  }
#endif
}

// The CPU has a loop for each count, and a GPU pads.
template <int Slots, class... Arguments>
AL_DEVICE void add_slots(int count, const Arguments&... arguments) {
  if constexpr (!al::kGpu && Slots > 1) {
    if (count < Slots) return add_slots<Slots - 1>(count, arguments...);
  }
  add_piece<Slots>(arguments...);
}

AL_DEVICE void run(const Params& p) {
  constexpr int kSkew = al::kGpu ? 0 : 16;  // so that the slots' rows fall in different sets of the CPU's cache
  alignas(64) AL_SHARED float x[kStage + kStagedSlots * kSkew];
  AL_SHARED float totals[kStagedSlots * kStagedRows];
  al::wait_for_inputs();
  const Block block(p);
  if (block.expert < 0) return;

  const bool single = !al::kGpu && block.count == 1;
  const int slots = al::kGpu ? (block.count + kSlots - 1) / kSlots * kSlots : block.count;
  const int piece = slots > kSlots ? kStage / kStagedSlots : single ? kStage : kStage / kSlots, pitch = piece + kSkew;
  AL_NO_UNROLL
  for (int i = al::thread_x(); i < slots * kStagedRows; i += kStagedThreads) totals[i] = 0;
  for (int first = 0; first < p.k; first += piece) {
    const int length = al::min(piece, (p.k - first + kPadding - 1) / kPadding * kPadding);
    AL_NO_UNROLL
    for (int slot = 0; slot < slots; ++slot) stage(al::reread(p), block, slot, first, length, x + slot * pitch);
    al::barrier();
    AL_NO_UNROLL
    for (int row = al::thread_x() / al::kWave * kRows; row < block.rows(); row += kWaves * kRows) {
      for (int slot = 0; slot < slots; slot += kSlots) {
        add_slots<kSlots>(slots - slot, p, block, row, first, length, x + slot * pitch, pitch,
                          totals + slot * kStagedRows);
      }
    }
    al::barrier();
  }
  if (p.k == 0) al::barrier();
  const Block ending(al::reread(p));
  AL_NO_UNROLL
  for (int slot = 0; slot < ending.count; ++slot) {
    AL_NO_UNROLL
    for (int r = al::thread_x() << p.gated; r < ending.rows(); r += p.gated ? 2 * kStagedThreads : N * kStagedThreads) {
      const float* sums = totals + slot * kStagedRows;
      if (al::kGpu || p.gated) {
        ending.finish(slot, r, [&](int, int row) { return sums[row]; });
      } else {
        ending.finish_rows(slot, r, al::widen(al::load<N>(sums + r)));
      }
    }
  }
}

}  // namespace
}  // namespace skinny

AL_KERNEL(skinny_staged, p) { skinny::run(p); }
