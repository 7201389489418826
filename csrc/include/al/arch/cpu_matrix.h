// The matrix tile on the CPU, whose one lane holds all of it. See matrix.h.
#pragma once

namespace al::matrix {

constexpr int kColumns = 16, kLaneRows = kRows, kLaneColumns = kColumns, kDepthLanes = 1, kLaneSums = kColumns;

AL_DEVICE int row(int i) { return i; }
AL_DEVICE int column(int i) { return i; }
AL_DEVICE int depth_lane() { return 0; }
AL_DEVICE int sum_column(int e) { return e; }

// B is transposed first, so that a row of sums is whole vectors and nothing is reduced across one.
template <class T>
inline void multiply(SumsOf<kRows, kColumns>& sums, const Operand<T, kRows, 4>& a, const Operand<T, kColumns, 4>& b) {
  using Floats = Vec<float, kSimdFloats>;
  float left[kRows][kDepth], right[kDepth][kColumns];
  for (int i = 0; i < kRows; ++i) {
    for (int pack = 0; pack < 4; ++pack) {
      arch::store(&left[i][8 * pack], widen(a.at[i][pack]));
      const auto values = widen(b.at[i][pack]);
      for (int e = 0; e < 8; ++e) right[8 * pack + e][i] = values[e];
    }
  }
  for (int j = 0; j < kColumns; j += kSimdFloats) {
    for (int i = 0; i < kRows; ++i) {
      auto sum = arch::load<Floats>(&sums.at[i][j]);
      for (int k = 0; k < kDepth; ++k) sum += arch::load<Floats>(&right[k][j]) * left[i][k];
      arch::store(&sums.at[i][j], sum);
    }
  }
}

}  // namespace al::matrix
