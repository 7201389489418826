// The CPU's way for a few tokens and a transposed weight. A vector holds sums of neighbouring outputs, so the weight is
// read as it lies.
#pragma once

#include "pieces.h"

namespace gemm {

constexpr int kFewTokens = 24;

template <class Unscaled>  // a template, so that other variants do not compile it
[[gnu::noinline]] static void across_outputs(const Unscaled& p, const Piece& piece) {
  constexpr int N = al::kSimdFloats, kDepth = 8;
  using Floats = al::Vec<float, N>;
  const int rows = al::min(p.tile_rows, p.outputs - piece.first_row), vectors = al::ceil_div(rows, N);
  const auto* const weight = p.weight.data + piece.expert * p.weight.expert + piece.first_row;
  Floats sums[kCpuRows / N][kFewTokens];
  for (int v = 0; v < vectors; ++v) __builtin_memset(sums[v], 0, piece.tokens * sizeof(Floats));
  for (int first = 0; first < p.k; first += kDepth) {
    const int depth = al::min(kDepth, p.k - first);
    float x[kFewTokens][kDepth];
    for (int t = 0; t < piece.tokens; ++t) {
      const auto* from = p.x.data + piece.token(t) * p.x.row + first * p.x.column;
      al::store(x[t], al::narrow<float>(al::widen(al::load_any<kDepth>(from, p.x.column, depth))));
    }
    for (int v = 0; v < vectors; ++v) {
      Floats weights[kDepth];
      AL_EACH (d, kDepth) {
        const auto* from = weight + (first + d) * p.weight.column + v * N;
        al::prefetch(from + 2 * kDepth * p.weight.column);
        weights[d] = d < depth ? al::widen(al::load_any<N>(from, 1, rows - v * N)) : Floats{};
      }
      for (int t = 0; t < piece.tokens; ++t) {
        Floats sum = sums[v][t];
        AL_EACH (d, kDepth) sum += weights[d] * x[t][d];
        sums[v][t] = sum;
      }
    }
  }
  for (int t = 0; t < piece.tokens; ++t) {
    for (int v = 0; v < vectors; ++v) finish(p, piece, t, v * N, [&](int) { return sums[v][t]; });
  }
}

}  // namespace gemm
