// How the pipeline's tile lies in LDS and in a wave's registers, and what multiplies it.
#pragma once

#include <al/matrix.h>

#include "params.h"
#include "schedule.h"

namespace gemm {
namespace {

constexpr Tile kTile{AL_TILE_CASE, AL_TILE_FIELDS};
constexpr int kPacks = kTile.bytes / 16;  // of a row in a stage
using Words = al::Vec<u32, 4>;

// 16-bit operands, or fp8 ones. A stage is [row][pack], with each row's packs permuted against bank conflicts.
struct MatrixEngine {
  static constexpr int kRows = al::matrix::kRows, kColumns = al::matrix::kColumns, kPerRead = 1;
  static constexpr int kLaneRows = al::matrix::kLaneRows, kLaneSums = al::matrix::kLaneSums, kSteps = kPacks / 4;
  using A = al::matrix::A<Half>;
  using B = al::matrix::B<Half>;

  static constexpr int stage_bytes(int rows) { return rows * kTile.bytes; }
  static AL_DEVICE int row(int i) { return al::matrix::row(i); }
  static AL_DEVICE int sum_column(int e) { return al::matrix::sum_column(e); }
  static AL_DEVICE u32 place(u32 row, u32 pack) { return row * kTile.bytes + (pack ^ row * kPacks / 8 % kPacks) * 16; }

  // The row is given in two parts, the first a multiple of 8 that is known at compile time.
  template <int Rows>
  static AL_DEVICE void write(u8* stage, int first, int row, int pack, Words words) {
    al::arch::store(stage + first * kTile.bytes + place(row, pack), words);
  }

  template <int Rows, bool IsA, class Fragment>
  static AL_DEVICE void read(Fragment* to, const u8* stage, int first_row, int step) {
    const u8* rows = stage + first_row * kTile.bytes;
    al::matrix::read<IsA>(*to, [&](int row, int pack) -> const void* { return rows + place(row, 4 * step + pack); });
  }

  template <class Sums>
  static AL_DEVICE void multiply(Sums& sums, const A& a, const B& b) {
    if constexpr (kTile.keeps_fp8()) {
      al::matrix::multiply_fp8(sums, a, b);
    } else {
      al::matrix::multiply(sums, a, b);
    }
  }
};

// fp32, and pairs of 16-bit values where there is no matrix instruction. A stage is [word][row], and a fragment is one
// register, so a wide read fills several.
struct SingleEngine {
  static constexpr int kRows = al::matrix::single::kRows, kColumns = al::matrix::single::kColumns,
                       kPerRead = kTile.read;
  static constexpr int kLaneRows = 1, kLaneSums = al::matrix::single::kLaneSums;
  static constexpr int kSteps = kTile.bytes / 4 / al::matrix::single::kDepth;
  using A = float;
  using B = float;

  static constexpr int pitch(int rows) { return rows + 4; }
  static constexpr int stage_bytes(int rows) { return pitch(rows) * kTile.bytes; }
  static AL_DEVICE int row(int i) { return al::matrix::single::row(i); }
  static AL_DEVICE int sum_column(int e) { return al::matrix::single::sum_column(e); }

  template <int Rows>
  static AL_DEVICE void write(u8* stage, int first, int row, int pack, Words words) {
    AL_EACH (i, 4) al::arch::store<u32>(stage + 4 * ((4 * pack + i) * pitch(Rows) + first + row), words[i]);
  }

  template <int Rows, bool IsA>
  static AL_DEVICE void read(float* to, const u8* stage, int first_row, int step) {
    using namespace al::matrix::single;
    const int at = (step * kDepth + depth_lane()) * pitch(Rows) + first_row + (IsA ? row(0) : column(0)) * kPerRead;
    const auto values = al::arch::load<al::Vec<float, kPerRead>>(stage + 4 * at);
    AL_EACH (i, kPerRead) to[i] = values[i];
  }

  template <class Sums>
  static AL_DEVICE void multiply(Sums& sums, float a, float b) {
    if constexpr (kKind == kFloat32) {
      al::matrix::single::multiply(sums, a, b);
    } else {
      using Pair = al::Pack<Half, 2>;
      sums.at[0][0] = al::dot(sums.at[0][0], al::bit_cast<Pair>(a), al::bit_cast<Pair>(b));
    }
  }
};

using E = al::Pick<kKind == kFloat32 || !al::kHasMatrix, SingleEngine, MatrixEngine>;
using Sums = al::matrix::SumsOf<E::kLaneRows, E::kLaneSums>;

constexpr int kRowFragments = kTile.wave_rows / E::kRows, kTokenFragments = kTile.wave_tokens / E::kColumns;
constexpr Schedule kSchedule({kRowFragments, E::kPerRead}, {kTokenFragments, E::kPerRead});

static_assert(kTile.bytes <= 128 && kTile.rows % kTile.wave_rows == 0 && kTile.tokens % kTile.wave_tokens == 0,
              "a tile must consist of whole waves' tiles, and have at most 128 bytes");
static_assert(kTile.wave_rows % (E::kRows * al::max(2, E::kPerRead)) == 0 &&
                  kTile.wave_tokens % (E::kColumns * al::max(2, E::kPerRead)) == 0,
              "a wave's tile must consist of whole reads, and of two sub-tiles each way");

// Within a wave's tile, the place of row `inside` of a fragment of `size` rows. The fragments of one read interleave.
constexpr int place_of(int fragment, int inside, int size) {
  return (fragment / E::kPerRead * size + inside) * E::kPerRead + fragment % E::kPerRead;
}

}  // namespace
}  // namespace gemm
