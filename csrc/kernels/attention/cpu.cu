// The CPU's kernel, for any layout. A few tokens at a time are widened to fp32, and serve all of the block's rows.
#include "results.h"
#include "values.h"

namespace attention {
namespace {

constexpr int N = al::kSimdFloats, kVectors = D / N, kRows = wave_rows(kNarrow), kTokens = 16;
using Floats = al::Vec<float, N>;

struct State {
  Floats query[kVectors], sums[kVectors], divisors, scores[kTokens / N];
  float exponent;
  int position;
};

using Tile = Floats[kTokens][kVectors];

// A tile goes through each step for all rows in turn, so that one row's latencies hide behind the next.
AL_DEVICE void score(const Params& p, State& row, const Tile& keys, int first) {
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
    row.scores[part] = seen ? own : Floats{} + kMasked;
  }
}

// From scores to probabilities, with the running softmax.
AL_DEVICE void weigh(State& row) {
  Floats most = Floats{} + row.exponent;
  for (const Floats& scores : row.scores) most = al::max(most, scores);
  const float exponent = al::vector_reduce(al::Larger{}, most);
  if (exponent != row.exponent) {
    const float factor = power(row.exponent - exponent);
    for (Floats& sums : row.sums) sums *= factor;
    row.divisors *= factor, row.exponent = exponent;
  }
  for (Floats& scores : row.scores) row.divisors += scores = powers(scores - row.exponent);
}

template <int Rows>
AL_DEVICE void add_values(State* rows, const Tile& values) {
  constexpr int kAtOnce = Rows == 1 && kVectors % 8 == 0 ? 8 : kVectors % 4 == 0 ? 4 : 3;
  for (int begun = 0; begun < kVectors; begun += kAtOnce) {
    Floats sums[Rows][kAtOnce];
    AL_EACH (r, Rows)
      AL_EACH (v, kAtOnce) sums[r][v] = rows[r].sums[begun + v];
    for (int t = 0; t < kTokens; ++t) {
      AL_EACH (r, Rows) {
        const float weight = al::arch::load<float>(reinterpret_cast<const u8*>(rows[r].scores) + 4 * t);
        AL_EACH (v, kAtOnce) sums[r][v] += values[t][begun + v] * weight;
      }
    }
    AL_EACH (r, Rows)
      AL_EACH (v, kAtOnce) rows[r].sums[begun + v] = sums[r][v];
  }
}

AL_DEVICE void add_tile(const Params& p, State* rows, int count, const Tile& keys, const Tile& values, int first) {
  constexpr int kRowsAtOnce = N == 16 ? 4 : 2;
  for (int r = 0; r < count; ++r) score(p, rows[r], keys, first);
  for (int r = 0; r < count; ++r) weigh(rows[r]);
  int r = 0;
  for (; r + kRowsAtOnce <= count; r += kRowsAtOnce) add_values<kRowsAtOnce>(rows + r, values);
  for (; r < count; ++r) add_values<1>(rows + r, values);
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
  Row coming[kTokens][2];
  const auto look_up = [&](int first, int t) AL_INLINE {
    const Place place = work.place(p, within(first + t, range.low, range.high));
    AL_EACH (side, 2) (coming[t][side] = Row(p.cache, side, place.block, place.slot, work.head)).prefetch();
  };
  for (int t = 0; t < kTokens && range.high >= 0; ++t) look_up(range.begin, t);
  for (int first = range.begin; first < range.end && first <= range.high; first += kTokens) {
    Tile tiles[2];
    for (int t = 0; t < kTokens; ++t) {
      AL_EACH (side, 2) {
        const Row row = coming[t][side];
        row.step() == 1 ? row.widen<true, N>(tiles[side][t]) : row.widen<false, N>(tiles[side][t]);
      }
      look_up(first + kTokens, t);
    }
    int before = 0;  // the rows are in the order of their positions
    while (before < work.rows && rows[before].position < first) ++before;
    add_tile(p, rows + before, work.rows - before, tiles[0], tiles[1], first);
  }
  for (int r = 0; r < work.rows; ++r) {
    const float divisor = al::vector_reduce(al::Sum{}, rows[r].divisors);
    finish(p, work, r, true, rows[r].exponent, divisor, [&](auto take) AL_INLINE {
      for (int v = 0; v < kVectors; ++v) take(v * N, rows[r].sums[v]);
    });
  }
}

}  // namespace
}  // namespace attention

AL_KERNEL(attention_narrow, p) { attention::run(p); }
