// A lane makes one row's block of codes, or one group's word, at a time. Neighbouring lanes take neighbouring rows.
#include "params.h"

namespace repack {
namespace {

// Calls visit(row, item) for this lane's part of [rows, count].
template <class Visit>
AL_DEVICE void each_item(const Packed& to, int rows, int count, Visit visit) {
  const int first = al::block_x() * kBlockRows, end = al::min(first + kBlockRows, rows);
  constexpr int kRun = al::kGpu ? 1 : 4;  // so that the CPU uses the whole of each cache line, whatever the strides
  AL_NO_UNROLL
  for (int begun = al::block_y() * kRun; begun < count; begun += to.turns * kRun) {
    AL_NO_UNROLL
    for (int row = first + al::thread_x(); row < end; row += kThreads) {
      AL_NO_UNROLL
      for (int item = begun; item < al::min(begun + kRun, count); ++item) visit(row, item);
    }
  }
}

AL_DEVICE u32* group_at(const Packed& to, u32 row, int group) {
  return to.groups + (i64(row / kInt4ScaleRows) * to.group_count() + group) * kInt4ScaleRows + row % kInt4ScaleRows;
}

template <class WordOf>
AL_DEVICE void write_groups(const Packed& to, WordOf word_of) {
  each_item(to, (to.rows + kInt4ScaleRows - 1) & -kInt4ScaleRows, to.group_count(),
            [&](int row, int group) AL_INLINE { *group_at(to, row, group) = row < to.rows ? word_of(row, group) : 0; });
}

// word_of(row, column) packs 8 columns. What it gives for those past k is cleared.
template <class WordOf>
AL_DEVICE void write_codes(const Packed& to, WordOf word_of) {
  each_item(to, to.rows, to.blocks(), [&](int row, int block) AL_INLINE {
    AL_NO_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      al::Vec<u32, 4> words = {};
      AL_EACH (j, 4) {
        const int column = block * kInt4Block + 32 * j + 8 * quarter, left = to.k - column;
        if (left > 0) words[j] = word_of(row, column);
        if (left > 0 && left < 8) words[j] &= ((1u << (left + 1) / 2 * 4) - 1) | ((1u << left / 2 * 4) - 1) << 16;
      }
      al::arch::store(to.codes + (i64(row) * to.blocks() + block) * 16 + 4 * quarter, words);
    }
  });
}

AL_DEVICE u32 nibble(const Nibbles& from, u32 row, u32 column) {
  const u32 word = from.words[(from.down ? row / 8 : row) * from.row + (from.down ? column : column / 8) * from.column];
  return word >> from.shift(from.down ? row : column) & 15;
}

// Swaps the fields of `mask` with those `distance` bits above them.
AL_DEVICE u32 swapped(u32 word, u32 mask, int distance) {
  const u32 differences = (word ^ word >> distance) & mask;
  return word ^ differences ^ differences << distance;
}

AL_DEVICE void repack(const RepackParams& p) {
  write_groups(p.to, [&](int row, int group) AL_INLINE {
    const u32 zero = p.zero_offset + (p.zeros.words ? nibble(p.zeros, row, group) : 0);
    return products::int4_scale_bits(al::to_float(p.scales.data[row * p.scales.row + group * p.scales.column])) | zero;
  });
  const Nibbles codes = p.codes;
  if (!p.order && !codes.down && !codes.interleaved) {
    return write_codes(p.to, [&](int row, u32 column) AL_INLINE {
      return swapped(swapped(codes.words[row * codes.row + column / 8 * codes.column], 0x00f000f0, 4), 0xff00, 8);
    });
  }
  if (!al::kGpu && !p.order && codes.down && p.to.k % 8 == 0) {
    return write_codes(p.to, [&](u32 row, int column) AL_INLINE {
      const u32 *from = codes.words + row / 8 * codes.row + column * codes.column, shift = codes.shift(row);
      u32 word = 0;
      AL_EACH (i, 8) word |= (from[i * codes.column] >> shift & 15) << interleaved_shift(i);
      return word;
    });
  }
  write_codes(p.to, [&](int row, int column) AL_INLINE {
    const u32 last = p.to.k - 1;
    u32 word = 0;
    AL_EACH (i, 8) {
      const u32 own = al::min<u32>(column + i, last);
      word |= nibble(codes, row, p.order ? al::min<u32>(p.order[own], last) : own) << interleaved_shift(i);
    }
    return word;
  });
}

// Columns past k are zero.
template <int N>
AL_DEVICE al::Vec<float, N> values_at(const QuantizeParams& p, int row, int column) {
  const Floats& from = p.weight;
  return al::widen(al::load_any<N>(from.data + row * from.row + column * from.column, from.column, p.to.k - column));
}

constexpr float kSignedRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits

AL_DEVICE void find_scales(const QuantizeParams& p) {
  constexpr int N = al::kGpu ? 8 : al::kSimdFloats;
  write_groups(p.to, [&](int row, int group) AL_INLINE {
    al::Vec<float, N> highs = {}, lows = {}, peaks = {};
    const int end = al::min<i64>(i64(group + 1) << p.to.group_shift, p.to.k);
    for (int column = group << p.to.group_shift; column < end; column += N) {
      const auto values = values_at<N>(p, row, column);
      highs = al::Larger{}(highs, values), lows = al::Larger{}(lows, values * -1.0f), peaks = al::Peak{}(peaks, values);
    }
    const float above = al::vector_reduce(al::Larger{}, highs), below = al::vector_reduce(al::Larger{}, lows);
    if (!(al::vector_reduce(al::Peak{}, peaks) < __builtin_inff())) *p.fault = 1;
    const u32 scale = products::int4_scale_bits(
        al::max(p.symmetric ? al::max(above, below) / 7 : above / 15 + below / 15, 0x1p-126f));
    return scale |
           (p.symmetric ? 8
                        : al::bit_cast<u32>(al::min(below / al::bit_cast<float>(scale), 15.0f) + kSignedRounder) & 15);
  });
}

AL_DEVICE void round_to_codes(const QuantizeParams& p) {
  constexpr int N = al::kGpu ? 8 : al::min(8, al::kSimdFloats);
  write_codes(p.to, [&](int row, int column) AL_INLINE {
    const u32 group = *group_at(p.to, row, column >> p.to.group_shift);
    const float scale = products::int4_scale(group), zero = group & 31;
    u32 word = 0;
    AL_EACH (part, 8 / N) {
      const auto values = values_at<N>(p, row, column + part * N);
      AL_EACH (i, N) {
        const float code =
            al::min(al::max(values[i] / scale + kSignedRounder + zero, kSignedRounder), kSignedRounder + 15);
        word |= (al::bit_cast<u32>(code) & 15) << interleaved_shift(part * N + i);
      }
    }
    return word;
  });
}

}  // namespace
}  // namespace repack

AL_KERNEL(int4_repack, p) { repack::repack(p); }
AL_KERNEL(int4_find_scales, p) { repack::find_scales(p); }
AL_KERNEL(int4_round, p) { repack::round_to_codes(p); }
