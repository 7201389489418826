// The two ways in which a wave multiplies 32 inputs of kWaveTiles tiles' columns by the rows of a batch.
//
//   kColumns, column(i); kPacks, pack(j)   the columns of a tile that a lane decodes, and the packs of 8 inputs
//   kPitch                                 bytes from one row of x to the next in LDS, padded against bank conflicts
//   multiply(decoded, x, rows)             takes at least so many rows
#pragma once

#include <al/matrix.h>

#include "schedule.h"

namespace exl3 {

constexpr int kWaveTiles = 2;

template <int Rows, int Depth>
class MatrixEngine {
  static constexpr int kSide = al::matrix::kColumns;

 public:
  static constexpr int kColumns = al::matrix::kLaneRows, kPacks = al::matrix::kLanePacks / al::matrix::kTwins;
  static constexpr int kPitch = 2 * Depth + (kSide == 8 ? 64 : 16), kGroupRows = 16;
  using Decoded = al::matrix::Operand<f16, kColumns, kPacks>;

  static AL_DEVICE int column(int i) { return al::matrix::row(i); }
  static AL_DEVICE int pack(int j) { return (al::matrix::depth_lane() + al::matrix::twin()) * kPacks + j; }

  AL_DEVICE void multiply(const Decoded (&decoded)[kWaveTiles], const u8* x, int rows) {
    al::matrix::A<f16> weights[kWaveTiles];
    AL_EACH (t, kWaveTiles) weights[t] = al::matrix::join_twins(decoded[t]);
    x += al::matrix::column(0) * kPitch + al::matrix::depth_lane() * al::matrix::kLanePacks * 16;
    AL_EACH (group, Rows / kGroupRows) {
      if (group && group * kGroupRows >= rows) continue;
      AL_EACH (part, kGroupRows / kSide) {
        const int n = group * (kGroupRows / kSide) + part;
        if (n == 1 && rows <= kSide) continue;
        al::matrix::B<f16> inputs;
        AL_EACH (j, al::matrix::kLanePacks)
          inputs.at[0][j] = al::load<8>(reinterpret_cast<const f16*>(x + n * kSide * kPitch) + 8 * j);
        AL_EACH (t, kWaveTiles) al::matrix::multiply(sums_[t][n], weights[t], inputs);
      }
    }
  }

  AL_DEVICE void store(float* to, u32 pitch, int rows) const {
    AL_EACH (n, Rows / kSide)
      AL_EACH (e, al::matrix::kLaneSums) {
        const int row = n * kSide + al::matrix::sum_column(e);
        if (row >= rows) continue;
        AL_EACH (t, kWaveTiles)
          AL_EACH (i, kColumns) (to + row * pitch + column(0))[16 * t + 8 * i] = sums_[t][n].at[i][e];
      }
  }

 private:
  al::matrix::Sums sums_[kWaveTiles][Rows / kSide] = {};
};

// Four neighbouring lanes share a column.
template <int Rows, int Depth>
class DotEngine {
 public:
  static constexpr int kColumns = 64 / al::kWave, kPacks = 1, kPitch = 2 * Depth;
  using Decoded = al::matrix::Operand<f16, kColumns, kPacks>;

  static AL_DEVICE int column(int i) { return al::matrix::lane() / 4 + 8 * i; }
  static AL_DEVICE int pack(int) { return al::matrix::lane() % 4; }

  AL_DEVICE void multiply(const Decoded (&decoded)[kWaveTiles], const u8* x, int rows) {
    AL_EACH (row, Rows) {
      if (row >= rows) continue;
      const auto inputs = al::load<8>(reinterpret_cast<const f16*>(x + row * kPitch) + 8 * pack(0));
      AL_EACH (t, kWaveTiles)
        AL_EACH (i, kColumns) sums_[row][t][i] = al::dot(sums_[row][t][i], decoded[t].at[i][0], inputs);
      al::finish_sums(sums_[row]);
    }
  }

  AL_DEVICE void store(float* to, u32 pitch, int rows) const {
    AL_EACH (row, Rows) {
      if (row >= rows) continue;
      AL_EACH (t, kWaveTiles)
        AL_EACH (i, kColumns) {
          const float sum = al::wave_reduce(al::Sum{}, sums_[row][t][i], 4);
          if (pack(0) == 0) to[row * pitch + 16 * t + column(i)] = sum;
        }
    }
  }

 private:
  float sums_[Rows][kWaveTiles][kColumns] = {};
};

}  // namespace exl3
