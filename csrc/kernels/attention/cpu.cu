// The CPU's kernel, for any layout. A few tokens at a time are widened to fp32, and serve all of the block's rows.
#include "values.h"
#include "work.h"

namespace attention {
namespace {

constexpr int N = al::kSimdFloats, kVectors = D / N, kRows = wave_rows(kNarrow), kTokens = 16;
using Floats = al::Vec<float, N>;

struct State {
  Floats query[kVectors], sums[kVectors], divisors;
  float exponent;
  int position;
};

using Tile = Floats[kTokens][kVectors];

AL_DEVICE void add_tile(const Params& p, State& row, const Tile& keys, const Tile& values, int first) {
  Floats scores[kTokens / N], most = Floats{} + row.exponent;
  AL_EACH (part, kTokens / N) {
    Floats products[N] = {}, places;
    for (int v = 0; v < kVectors; ++v) {
      AL_EACH (t, N) products[t] += row.query[v] * keys[part * N + t][v];
    }
    Floats own = al::reduce_each(al::Sum{}, products);
    if (p.softcap) own = soft_capped(own, p.softcap);
    AL_EACH (t, N) places[t] = part * N + t;
    const int last = row.position - first;
    const auto seen = (places <= float(last)) & (places > float(i64(last) - p.window));
    scores[part] = seen ? own : Floats{} + kMasked;
    most = al::max(most, scores[part]);
  }
  const float exponent = al::vector_reduce(al::Larger{}, most);
  if (exponent != row.exponent) {
    const float factor = power(row.exponent - exponent);
    for (Floats& sums : row.sums) sums *= factor;
    row.divisors *= factor, row.exponent = exponent;
  }
  float weights[kTokens];
  AL_EACH (part, kTokens / N) {
    const Floats own = powers(scores[part] - exponent);
    row.divisors += own;
    al::store(weights + part * N, al::narrow<float>(own));
  }
  constexpr int kAtOnce = kVectors % 8 == 0 ? 8 : kVectors % 6 == 0 ? 6 : 4;
  for (int begun = 0; begun < kVectors; begun += kAtOnce) {
    Floats sums[kAtOnce];
    AL_EACH (v, kAtOnce) sums[v] = row.sums[begun + v];
    for (int t = 0; t < kTokens; ++t) {
      AL_EACH (v, kAtOnce) sums[v] += values[t][begun + v] * weights[t];
    }
    AL_EACH (v, kAtOnce) row.sums[begun + v] = sums[v];
  }
}

AL_DEVICE void run(const Params& p) {
  const Work<kRows> work(p);
  if (work.rows <= 0) return;
  State rows[kRows];
  for (int r = 0; r < work.rows; ++r) {
    rows[r] = State{}, rows[r].exponent = kNoExponent, rows[r].position = work.position(p, r);
    for (int v = 0; v < kVectors; ++v) {
      const T* from = p.query.at(work.token(p, r), work.query_head(p, r), v * N);
      rows[r].query[v] = al::widen(al::load_any<N>(from, p.query.channel, N)) * (p.scale * kLog2E);
    }
  }
  const auto range = work.range(p, 0, work.rows - 1);
  const auto block_at = [&](int position) { return p.cache.block_for(work.entry(p, position / p.cache.block_size)); };
  const auto locate = [&](int first, auto visit) AL_INLINE {
    const int block = block_at(first), origin = first - first % p.cache.block_size;
    for (int t = 0; t < kTokens; ++t) visit(t, block, within(first + t, range.low, range.high) - origin);
  };
  for (int first = range.begin; first < range.end && first <= range.high; first += kTokens) {
    Tile tiles[2];
    const int next = al::min(first + kTokens, range.high & -kTokens), next_block = block_at(next),
              next_slot = next % p.cache.block_size;
    locate(first, [&](int t, int block, int slot) AL_INLINE {
      AL_EACH (side, 2) {
        const u8* ahead = p.cache.codes[side].row(next_block, next_slot + t, work.head);
        AL_EACH (line, al::ceil_div(D * kBits / 8, 64)) al::prefetch(ahead + 64 * line);
        const Row row(p.cache, side, block, slot, work.head);
        AL_EACH (v, kVectors) tiles[side][t][v] = row.values<N>(v * N);
      }
    });
    for (int r = 0; r < work.rows; ++r) {
      if (first <= rows[r].position) add_tile(p, rows[r], tiles[0], tiles[1], first);
    }
  }
  for (int r = 0; r < work.rows; ++r) {
    const float divisor = al::vector_reduce(al::Sum{}, rows[r].divisors);
    for (int v = 0; v < kVectors; ++v)
      finish(p, work, r, v * N, Partial<N>{rows[r].sums[v], rows[r].exponent, divisor});
  }
}

}  // namespace
}  // namespace attention

AL_KERNEL(attention_narrow, p) { attention::run(p); }
