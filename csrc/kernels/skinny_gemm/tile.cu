// One tile: the GPU kernel for aligned operands. The launch rows decide which tiles are built.
//
// Weights go from memory straight into the operands of matrix or dot instructions, 16 bytes a lane. The waves of a
// block split k and the rows between them, and add their sums in LDS in a fixed order. x comes through the caches.
#include <al/matrix.h>

#include "block.h"

namespace skinny {
namespace {

constexpr Tile kTile{AL_TILE_FIELDS};
constexpr Case kCase = Case(AL_TILE_CASE);

using Words = al::Vec<u32, 4>;
using Octet = al::Pack<Half, 8>;

// An engine multiplies kRows rows by kColumns slots. It has the members of al::matrix.
struct MatrixEngine {
  static constexpr int kRows = al::matrix::kRows, kColumns = al::matrix::kColumns;
  static constexpr int kLaneRows = al::matrix::kLaneRows, kLaneSums = al::matrix::kLaneSums;
  static constexpr int kDepthLanes = al::matrix::kDepthLanes, kLanePacks = al::matrix::kLanePacks;
  static AL_DEVICE int row(int i) { return al::matrix::row(i); }
  static AL_DEVICE int column() { return al::matrix::column(0); }
  static AL_DEVICE int depth_lane() { return al::matrix::depth_lane(); }
  static AL_DEVICE int sum_column(int e) { return al::matrix::sum_column(e); }
  static AL_DEVICE void multiply(al::matrix::Sums& sums, const al::matrix::A<Half>& a, const al::matrix::B<Half>& b) {
    al::matrix::multiply(sums, a, b);
  }
  static AL_DEVICE void store(float* to, float sum) { *to = sum; }
};

// wvSplitK's way: the lanes of a wave split k.
struct DotEngine {
  static constexpr int kRows = 1, kColumns = 1, kLaneRows = 1, kLaneSums = 1;
  static constexpr int kDepthLanes = al::kWave, kLanePacks = kTile.chunk;
  using Operand = al::matrix::Operand<Half, 1, kLanePacks>;
  static AL_DEVICE int row(int) { return 0; }
  static AL_DEVICE int column() { return 0; }
  static AL_DEVICE int depth_lane() { return al::matrix::lane(); }
  static AL_DEVICE int sum_column(int) { return 0; }
  static AL_DEVICE void multiply(al::matrix::SumsOf<1, 1>& sums, const Operand& a, const Operand& b) {
    AL_UNROLL
    for (int i = 0; i < kLanePacks; ++i) {
      using Pack = al::Pick<kKind == kFloat32, al::Pack<float, 4>, Octet>;
      sums.at[0][0] = al::dot(sums.at[0][0], al::bit_cast<Pack>(a.at[0][i]), al::bit_cast<Pack>(b.at[0][i]));
    }
  }
  static AL_DEVICE void store(float* to, float sum) {
    sum = al::wave_reduce(al::Sum{}, sum, al::kWave);
    if (depth_lane() == 0) *to = sum;
  }
};

using E = al::Pick<kTile.matrix && kKind != kFloat32, MatrixEngine, DotEngine>;
using Sums = al::matrix::SumsOf<E::kLaneRows, E::kLaneSums>;
using A = al::matrix::Operand<Half, E::kLaneRows, E::kLanePacks>;
using B = al::matrix::Operand<Half, 1, E::kLanePacks>;

static_assert(kTile.rows % E::kRows == 0, "a matrix tile's rows must be a multiple of 16");
constexpr int kRowTiles = kTile.rows / E::kRows, kColumnTiles = al::ceil_div(kTile.tokens, E::kColumns);
constexpr int kLaneRows = kRowTiles * E::kLaneRows;
constexpr int kOctets =
    al::ceil_div(kVectorColumns, 8);  // in a vector, which is 16 bytes of weights; four of fp32 pass for one
constexpr int kStepVectors = E::kDepthLanes * E::kLanePacks, kPassVectors = kTile.unroll * kStepVectors;
constexpr int kScales = kCase == kSmallGroups && kKind == kInt4 ? kOctets : 1;  // of a row, for a lane's step

// A lane's weights for one step along k.
struct Step {
  Words weights[kLaneRows][E::kLanePacks];
  u32 scales[kLaneRows][kScales];
};

// Its x for that step. A load of fp8 holds two octets.
constexpr u32 kInputColumns = 16 / sizeof(InputElement);
constexpr int kInputLoads = kKind == kW8a8 ? 1 : kOctets;
constexpr bool kEarlyInputs =
    E::kLanePacks < 4;  // on gfx11 a lane holds whole rows, too many registers to fill at once
struct Inputs {
  Words at[kInputLoads][kColumnTiles][E::kLanePacks];
};

// Registers bound the loads in flight, so a lane finds its rows by 32-bit offsets from bases that the wave shares.
class Wave {
 public:
  AL_DEVICE Wave(const Params& p, const Block& block, int first_row, int choice)
      : p_(p),
        vectors_(kKind == kInt4 ? u32(p.k + kInt4Block - 1) / kInt4Block * 4 : u32(p.k) / kVectorColumns),
        weights_(reinterpret_cast<const Words*>(block.weights(0))),
        scales_(block.scales(0)) {
    AL_EACH (r, kLaneRows) {
      const int row = block.weight_row(first_row + r / E::kLaneRows * E::kRows + E::row(r % E::kLaneRows));
      weight_rows_[r] = row * i32(p.weight.row / i64(16 / sizeof(WeightElement)));
      scale_rows_[r] = i32(scale_offset(p, row));
    }
    AL_EACH (c, kColumnTiles) {
      const int row = block.input_row(al::min(c * E::kColumns + E::column(), kTile.tokens - 1));
      x_rows_[c] = (choice >= 0 ? row * p.choices.top_k + choice : row) * i32(p.x.row / i64(kInputColumns));
      AL_EACH (e, kKind == kW8a8 ? E::kLaneSums : 0) {
        x_scale_rows_[c][e] = block.input_row(c * E::kColumns + E::sum_column(e)) * i32(p.x.scale_row);
      }
    }
  }

  // Into L2. The lanes that share a row take 64 bytes each.
  AL_DEVICE void prefetch(u32 pass) const {
    AL_EACH (i, al::ceil_div(kPassVectors, 4 * E::kDepthLanes)) {
      const u32 offset = (i * E::kDepthLanes + E::depth_lane()) * 4, vector = pass * kPassVectors + offset;
      if (offset >= kPassVectors || vector >= vectors_) continue;
      AL_EACH (r, kLaneRows) {
        al::prefetch(weights_ + i32(weight_rows_[r] + vector));
        if (kScaled) al::prefetch(scale_at(r, vector * kVectorColumns));
      }
    }
  }

  // Passes go to the waves in turn, and then so do the steps of an unfinished one.
  AL_DEVICE void run(u32 turn, u32 turns) {
    const u32 whole = u32(p_.k) / (kPassVectors * kVectorColumns) * kPassVectors;
    u32 first = turn * kPassVectors;
    AL_NO_UNROLL
    for (; first < whole; first += turns * kPassVectors) take<kTile.unroll, false>(first);
    AL_NO_UNROLL
    for (first = whole + (first - whole) / kTile.unroll; first < vectors_; first += turns * kStepVectors) {
      take<1, true>(first);
    }
  }

  // To [tokens, rows].
  AL_DEVICE void store(float* to, float factor) const {
    AL_EACH (t, kRowTiles)
      AL_EACH (c, kColumnTiles)
        AL_EACH (i, E::kLaneRows)
          AL_EACH (e, E::kLaneSums) {
            const int slot = c * E::kColumns + E::sum_column(e);
            if (kTile.tokens % E::kColumns && slot >= kTile.tokens) continue;
            E::store(to + slot * kTile.rows + t * E::kRows + E::row(i), sums_[t][c].at[i][e] * factor);
          }
  }

 private:
  // A vector's octet starts at this column. In int4, a vector has an octet from each 32 columns of its block.
  static constexpr u32 column_of(u32 vector, int octet) {
    return kKind == kInt4 ? vector / 4 * kInt4Block + vector % 4 * 8 + octet * 32 : vector * kVectorColumns + octet * 8;
  }

  static AL_DEVICE u32 own() { return E::depth_lane() * E::kLanePacks; }  // this lane's first vector in a step

  template <bool Ragged>
  AL_DEVICE u32 clamped(u32 column) const {
    return Ragged ? al::min<u32>(column, p_.k - (kFp8Weight ? 16 : 8)) : column;
  }

  AL_DEVICE const u32* scale_at(int r, u32 column) const {
    const i32 stride = kKind == kInt4 ? kInt4ScaleRows : i32(p_.weight.scale_column);
    return scales_ + (scale_rows_[r] + i32(column >> p_.weight.column_shift) * stride);
  }

  // `Count` steps from the vector `first` on. Past the end of a ragged row, both operands are loaded from within it and
  // then cleared.
  template <int Count, bool Ragged>
  AL_DEVICE void take(u32 first) {
    const u32 column = first * kVectorColumns + column_of(own(), 0);
    Step steps[Count];
    AL_EACH (u, Count)
      AL_EACH (r, kLaneRows)
        AL_EACH (v, E::kLanePacks) {
          const u32 vector = first + own();
          if (Ragged) {
            const Words words = al::load_once(weights_ + i32(weight_rows_[r] + al::min(vector + v, vectors_ - 1)));
            steps[u].weights[r][v] = words & (vector + v < vectors_ ? ~0u : 0u);
          } else {
            steps[u].weights[r][v] = al::load_once(weights_ + i32(weight_rows_[r] + vector) + (u * kStepVectors + v));
          }
        }
    AL_EACH (u, Count)
      AL_EACH (r, !kScaled ? 0 : kLaneRows)
        AL_EACH (s, kScales) {
          steps[u].scales[r][s] = *scale_at(r, clamped<Ragged>(column + column_of(u * kStepVectors, s)));
        }
    if (!kEarlyInputs) al::issue_loads();
    Inputs inputs[Count];
    AL_EACH (u, Count)
      AL_EACH (o, kInputLoads)
        AL_EACH (c, kColumnTiles)
          AL_EACH (v, E::kLanePacks) {
            const Words* x = reinterpret_cast<const Words*>(p_.x.data);
            const u32 more = column_of(u * kStepVectors + v, o);
            if (Ragged) {
              const i32 at = x_rows_[c] + al::min<u32>(column + more, p_.k - kInputColumns) / kInputColumns;
              inputs[u].at[o][c][v] = input(x + at) & (column + more < u32(p_.k) ? ~0u : 0u);
            } else {
              inputs[u].at[o][c][v] = input(x + i32(x_rows_[c] + column / kInputColumns) + more / kInputColumns);
            }
          }
    if (kEarlyInputs) al::issue_loads();
    AL_EACH (u, Count) add(steps[u], inputs[u], clamped<Ragged>(column + column_of(u * kStepVectors, 0)));
  }

  AL_DEVICE Words input(const Words* from) const {
    if constexpr (kCase == kSilu) {
      const auto values = [](const Words* at) { return al::widen(al::load<8>(reinterpret_cast<const T*>(at))); };
      return al::bit_cast<Words>(silu_multiply(values(from), values(from + u32(p_.k) / 8)));
    }
    return al::arch::load<Words>(from);
  }

  static AL_DEVICE Octet fp8_octet(Words words, int octet, bool fnuz) {
    return al::unpack_fp8<Half>(native_codes(words[2 * octet], fnuz), native_codes(words[2 * octet + 1], fnuz));
  }

  AL_DEVICE Octet weight_octet(Words words, int octet) const {
    if constexpr (!kScaled) return al::bit_cast<Octet>(words);
    if constexpr (kKind == kInt4) return al::unpack_nibbles<Half>(words[octet]);
    return fp8_octet(words, octet, p_.weight.fnuz);
  }

  AL_DEVICE Octet input_octet(const Inputs& inputs, int c, int v, int octet) const {
    const Words words = inputs.at[octet % kInputLoads][c][v];
    return kKind == kW8a8 ? fp8_octet(words, octet, p_.x.fnuz) : al::bit_cast<Octet>(words);
  }

  // Scales apply to fp32 sums, so no weight is rounded. A nibble enters as 16 + code, and (16 + zero) * sum(x) is taken
  // off afterwards.
  AL_DEVICE void add(const Step& step, const Inputs& inputs, u32 column) {
    AL_EACH (s, kScales) {
      Sums parts[kRowTiles][kColumnTiles] = {}, x_sums[kColumnTiles] = {};
      AL_EACH (o, kOctets / kScales) {
        B b[kColumnTiles];
        AL_EACH (c, kColumnTiles) {
          AL_EACH (v, E::kLanePacks) b[c].at[0][v] = input_octet(inputs, c, v, s + o);
          if (kKind == kInt4) E::multiply(x_sums[c], ones(), b[c]);
        }
        AL_EACH (t, kRowTiles) {
          A a;
          AL_EACH (i, E::kLaneRows)
            AL_EACH (v, E::kLanePacks) {
              a.at[i][v] = weight_octet(step.weights[t * E::kLaneRows + i][v], s + o);
            }
          AL_EACH (c, kColumnTiles) E::multiply(!kScaled ? sums_[t][c] : parts[t][c], a, b[c]);
        }
      }
      AL_EACH (c, !kScaled ? 0 : kColumnTiles)
        AL_EACH (e, E::kLaneSums) {
          const float x_scale = kKind == kW8a8 ? input_scale(c, e, column) : 1.0f;
          AL_EACH (t, kRowTiles)
            AL_EACH (i, E::kLaneRows) {
              const u32 word = step.scales[t * E::kLaneRows + i][s];
              const float part = parts[t][c].at[i][e];
              sums_[t][c].at[i][e] += kKind == kInt4
                                          ? (part - int4_zero_plus_16(word) * x_sums[c].at[0][e]) * int4_scale(word)
                                          : part * x_scale * al::bit_cast<float>(word);
            }
        }
    }
  }

  AL_DEVICE float input_scale(int c, int e, u32 column) const {
    return static_cast<const float*>(
        p_.x.scale)[x_scale_rows_[c][e] + i32(column >> p_.x.column_shift) * i32(p_.x.scale_column)];
  }

  static AL_DEVICE A ones() {
    A a;
    AL_EACH (i, E::kLaneRows)
      AL_EACH (v, E::kLanePacks) {
        a.at[i][v] = al::bit_cast<Octet>(Words{} + (al::kSame<Half, al::f16> ? 0x3c003c00u : 0x3f803f80u));
      }
    return a;
  }

  const Params& p_;
  u32 vectors_;  // in a row
  const Words* weights_;
  const u32* scales_;
  i32 weight_rows_[kLaneRows], x_rows_[kColumnTiles];  // in vectors
  i32 scale_rows_[kLaneRows], x_scale_rows_[kColumnTiles][E::kLaneSums];
  Sums sums_[kRowTiles][kColumnTiles] = {};
};

AL_DEVICE void run(const Params& p) {
  constexpr int kWaveSums = kTile.tokens * kTile.rows;
  AL_SHARED float sums[kTile.most_waves() * kWaveSums];
  if (!p.routed_early) al::wait_for_inputs();
  constexpr bool adds = kCase == kChoices;
  const u32 number = al::thread_y(), turns = 1 << p.split_log2, own_turns = adds ? turns >> p.choices_log2 : turns;
  const u32 turn = number & (own_turns - 1);
  const int choice = adds ? al::u16((number & (turns - 1)) >> (p.split_log2 - p.choices_log2)) : -1;
  const Block block(p, choice);
  if (block.expert < 0 && !adds) return al::wait_for_inputs();

  Wave wave(p, block, (number >> p.split_log2) * kTile.rows, choice);
  AL_NO_UNROLL
  for (int i = 0; al::kPrefetches && (!adds || block.expert >= 0) && i < p.ahead; ++i)
    wave.prefetch(turn + i * own_turns);
  al::wait_for_inputs();
  if (!adds || block.expert >= 0) wave.run(turn, own_turns);
  wave.store(sums + number * kWaveSums, native_factor(p) * block.factor(choice));
  al::barrier();

  const auto sum = [&](int slot, u32 r) {
    const float* first = sums + (r / kTile.rows << p.split_log2) * kWaveSums + slot * kTile.rows + r % kTile.rows;
    float total = 0;
    AL_EACH (i, kTile.most_waves()) total += u32(i) < turns ? first[i * kWaveSums] : 0.0f;
    return total;
  };
  const int row_bits = 31 - al::arch::leading_zeros(p.block_rows) - p.gated;
  AL_NO_UNROLL
  for (int at = number * al::kWave + al::thread_x(); at < block.count << row_bits; at += al::threads_y() * al::kWave) {
    const int r = (at & ((1 << row_bits) - 1)) << p.gated;
    if (r < block.rows()) block.finish(at >> row_bits, r, sum);
  }
}

}  // namespace
}  // namespace skinny

#define AL_DEFINE_TILE(name)             \
  AL_DECLARE_TILE(name, AL_TILE_FIELDS); \
  AL_KERNEL(name, p) { skinny::run(p); }
AL_DEFINE_TILE(AL_TILE_NAME)
