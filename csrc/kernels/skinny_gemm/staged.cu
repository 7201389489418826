// The kernel for the CPU, and on a GPU for operands that no tile takes: any strides, alignment, k and scales.
//
// A block widens a piece of x into LDS, in the order in which the weights lie. Each wave then takes a few rows at a
// time, and its lanes, or the CPU's vectors, split the piece.
#define AL_RESIDENT_BLOCKS 2
#include <al/dot.h>

#include "../products/int4_vectors.h"
#include "block.h"

namespace skinny {
namespace {

constexpr int N = al::kGpu ? 1 : al::kSimdFloats;
using Floats = al::Vec<float, N>;

constexpr int kWaves = kStagedThreads / al::kWave;
constexpr int kRows = N == 16 ? 4 : 2, kSlots = 4;   // sums that a lane holds
constexpr int kStage = al::kGpu ? 4096 : 32768;      // floats
constexpr int kPerElement = kKind == kInt4 ? 8 : 1;  // columns in an element of the weight
constexpr int kPadding = kKind == kInt4 ? kInt4Block : N;

// Whether x is staged as bf16, for the CPU's instruction that multiplies pairs.
AL_DEVICE bool in_pairs([[maybe_unused]] const Params& p) {
#ifdef AL_DOT_PAIRS
  if (kKind == kDense && al::kSame<T, al::bf16>) return p.weight.column == 1 && p.k % 32 == 0 && al::has_dot_pairs();
  if (kKind == kInt4 && al::kSame<T, al::bf16>) return al::has_dot_pairs();
#endif
  return false;
}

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

// One row of the weight, from the start of a piece.
struct Row {
  const WeightElement* data;
  const u32* scales;
};

// Adds N elements of each row, from element `at` of the piece on. They are `Whole` if contiguous and all inside k.
template <int Slots, bool Whole>
AL_DEVICE void add(const Params& p, const Row (&rows)[kRows], int first, int at, const float* x, int pitch,
                   Floats (&sums)[kRows][Slots]) {
  [[maybe_unused]] const Int4Places places(p, first, at);
  const auto multiply = [&](int r, Floats weights, int place) {
    AL_UNROLL
    for (int s = 0; s < Slots; ++s) sums[r][s] += weights * al::widen(al::load<N>(x + s * pitch + place));
  };
  AL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto weights = [&](auto* from) {
      return Whole ? al::load<N>(from + at)
                   : al::load_any<N>(from + at * p.weight.column, p.weight.column, p.k - first - at);
    };
#if AL_WEIGHT == 0 || AL_WEIGHT == 4
    multiply(r, al::widen(weights(rows[r].data)), at);
#elif AL_WEIGHT == 3
    const auto words = al::bit_cast<al::Vec<u32, N> >(weights(rows[r].data));
    const Int4Groups<N> groups(rows[r].scales, places);
    Floats part = {}, x_sum = {};  // for one slot, scaling sums is less work than scaling weights
    AL_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const Floats codes = nibble_values(words, i);
      const int place = nibble_place(at, i);
      const Floats input = al::widen(al::load<N>(x + place));
      part += codes * input, x_sum += input;
      if (Slots > 1) multiply(r, codes * groups.scale + groups.offset, place);
    }
    if (Slots == 1) sums[r][0] += part * groups.scale + x_sum * groups.offset;
#else
    const u32 scale = rows[r].scales[((first + at) >> p.weight.column_shift) * p.weight.scale_column];
    multiply(r, al::decode_e4m3(weights(rows[r].data), p.weight.fnuz) * al::bit_cast<float>(scale), at);
#endif
  }
}

#ifdef AL_DOT_PAIRS
// The same for an x in pairs, and 32 elements of bf16 or 16 of int4.
template <int Slots>
AL_DEVICE void add_pairs(const Params& p, const Row (&rows)[kRows], int first, int at, const float* x, int pitch,
                         Floats (&sums)[kRows][Slots]) {
  [[maybe_unused]] const Int4Places places(p, first, at);
  const auto pairs = [](const void* from) { return al::load<32>(static_cast<const al::bf16*>(from)); };
  AL_EACH (r, kRows) {
#if AL_WEIGHT == 3
    const Int4Groups<N> groups(rows[r].scales, places);
    const auto words = al::bit_cast<al::Vec<u32, N> >(al::load<N>(rows[r].data + at));
    const auto shifts = (32 - groups.zero) * 0x01010101;
    const al::Vec<u32, N> bytes[] = {(words & 0x0f0f0f0f) + shifts, (words >> 4 & 0x0f0f0f0f) + shifts};
    Floats parts[Slots] = {};
    AL_EACH (i, 4) {
      const auto weights = al::pairs_less_32(bytes[i % 2] >> i / 2 * 8);
      AL_EACH (s, Slots) parts[s] = al::dot_pairs(parts[s], weights, pairs(x + s * pitch + 4 * at + N * i));
    }
    AL_EACH (s, Slots) sums[r][s] += parts[s] * groups.scale;
#else
    __builtin_prefetch(rows[r].data + at + (p.k > 2048 ? 512 : kRows * p.weight.row));  // short rows: the next ones
    const auto weights = pairs(rows[r].data + at);
    AL_EACH (s, Slots) sums[r][s] = al::dot_pairs(sums[r][s], weights, pairs(x + s * pitch + at / 2));
#endif
  }
}
#endif

// The next rows, and for groups of 128 the scales of the next 16.
[[maybe_unused]] AL_DEVICE void prefetch_rows(const Params& p, const Row (&rows)[kRows], int first, int at) {
  AL_EACH (r, kRows) __builtin_prefetch(rows[r].data + at + kRows * p.weight.row);
  if (kKind == kInt4) al::prefetch(rows[0].scales + p.weight.scale_row + first / 8 + at);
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
  Floats sums[kRows][Slots] = {};
  const int count = length / kPerElement, lane = al::thread_x() % al::kWave;
  int at = lane * N;
#ifdef AL_DOT_PAIRS
  for (const int end = in_pairs(p) ? count : 0; at < end; at += kKind == kInt4 ? N : 2 * N) {
    if (kKind == kInt4) prefetch_rows(p, rows, first, at);
    add_pairs(p, rows, first, at, x, pitch, sums);
  }
#endif
  if constexpr (!al::kGpu) {
    const int whole = kKind == kInt4 ? count : p.weight.column == 1 ? al::min(count, p.k - first) / N * N : 0;
    for (; at < whole; at += N) {
      prefetch_rows(p, rows, first, at);
      add<Slots, true>(p, rows, first, at, x, pitch, sums);
    }
  }
  if constexpr (al::kGpu || kKind != kInt4) {
    AL_NO_UNROLL
    for (; at < count; at += al::kWave * N) add<Slots, false>(p, rows, first, at, x, pitch, sums);
  }
  AL_EACH (s, Slots) {
    float* own = totals + s * kStagedRows + first_row;
#ifdef AL_CPU
    Floats each[N];
    AL_EACH (i, N) each[i] = sums[i % kRows][s];  // the repeats share their work
    const Floats reduced = al::reduce_each(al::Sum{}, each);
    AL_EACH (r, kRows) own[r] += reduced[r];
#else
    AL_EACH (r, kRows) {
      const float sum = al::wave_reduce(al::Sum{}, sums[r][s][0], al::kWave);
      if (lane == 0) own[r] += sum;
    }
#endif
  }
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
