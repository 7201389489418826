// The CPU's kernel. A vector holds sums of neighbouring tokens, so x is staged transposed, and weights are broadcast.
//
// Both are staged as 32-bit words: fp32, or pairs of bf16 where the CPU has an instruction that multiplies those.
#include <al/dot.h>

#include "../products/int4_vectors.h"
#include "pieces.h"

namespace gemm {
namespace {

constexpr int N = al::kSimdFloats;
using Floats = al::Vec<float, N>;

constexpr int kRows = 6, kVectors = N == 16 ? 4 : 2;  // sums in registers
constexpr int kPanel = kVectors * N;                  // tokens
constexpr int kWords = 512, kStagedRows = 48;
constexpr int kWeightPitch = kWords + 16, kSumsPitch = kCpuTokens + 16;  // so that rows fall in different cache sets

struct alignas(64) Buffers {
  float x[kCpuTokens / kPanel][kWords][kPanel];
  float weights[kStagedRows][kWeightPitch];
  float sums[kCpuRows][kSumsPitch];
};

AL_DEVICE Floats load(const float* from) { return al::widen(al::load<N>(from)); }
AL_DEVICE void store(float* to, Floats values) { al::store(to, al::narrow<float>(values)); }

// Vector i of N comes from source(i), and vector i of their transpose goes to sink(i, vector).
template <class Source, class Sink>
AL_DEVICE void transposing(Source source, Sink sink) {
  Floats vectors[N];
  AL_EACH (i, N) vectors[i] = source(i);
  al::transpose(vectors);
  AL_EACH (i, N) sink(i, vectors[i]);
}

// The words of kRows rows.
struct Rows {
  const u8* first;
  i64 stride;
};

template <bool Pairs>
class Block {
  static constexpr int kPerWord = Pairs ? 2 : 1;

 public:
  AL_DEVICE Block(const Params& p, const Piece& piece, Buffers& buffers) : p_(p), piece_(piece), b_(buffers) {}

  AL_DEVICE void run() {
    const int rows = p_.gated ? p_.tile_rows : al::min(p_.tile_rows, p_.outputs - piece_.first_row);
    for (first_ = 0; first_ < p_.k || first_ == 0; first_ += kWords * kPerWord) {
      words_ = al::min<int>(kWords, kKind == kInt4 ? (p_.k - first_ + kInt4Block - 1) & -kInt4Block
                                                   : al::ceil_div(p_.k - first_, kPerWord));
      stage_x();
      for (int r = 0; r < rows; r += kRows) {
        const bool last = r + kRows >= rows;
        const Rows weights = prepare_weights(r);
        const void* next = weights_at(piece_.row(p_, last ? 0 : r + kRows), first_ + last * kWords * kPerWord);
        for (int t = 0; t < piece_.tokens; t += kPanel) {
          multiply<kVectors>(al::ceil_div(piece_.tokens - t, N), weights, b_.x[t / kPanel][0], &b_.sums[r][t],
                             static_cast<const u8*>(next));
        }
      }
    }
    write(rows >> p_.gated);
  }

 private:
  AL_DEVICE const WeightElement* weights_at(int row, int column) const {
    return weight_row(p_, piece_.expert, row) + (kKind == kInt4 ? column / 8 : column * p_.weight.column);
  }

  template <class Element>
  static AL_DEVICE Floats whole_words(const Element* from) {
    if constexpr (Pairs) {
      return al::arch::load<Floats>(from);
    } else {
      return al::widen(al::load<N>(from));
    }
  }

  // N words of a row, `step` apart. Beyond `count` elements they are zero.
  template <class Element>
  static AL_DEVICE Floats words_of(const Element* from, i64 step, int count) {
    if constexpr (Pairs) {
      return al::bit_cast<Floats>(al::load_any<2 * N>(from, step, count));
    } else {
      return al::widen(al::load_any<N>(from, step, count));
    }
  }

  // N rows' words at one depth, for an operand whose rows are neighbours in memory.
  template <class Element>
  AL_DEVICE Floats across_rows(const Element* row, i64 step, int word, int rows) const {
    using Bits = al::Vec<u32, N>;
    const auto at = [&](int column) {
      return column < p_.k ? al::widen(al::load_any<N>(row + column * step, 1, rows)) : Floats{};
    };
    const int column = first_ + word * kPerWord;
    return Pairs ? al::bit_cast<Floats>(al::bit_cast<Bits>(at(column)) >> 16 | al::bit_cast<Bits>(at(column + 1)))
                 : at(column);
  }

  [[gnu::noinline]] Floats x_words(int token, int column) const {
    if (column >= p_.k) return Floats{};
    if constexpr (kKind == kW8a8) {
      return read_input<N>(p_, p_.x, token, column);
    } else {
      return words_of(p_.x.data + token * p_.x.row + column * p_.x.column, p_.x.column, p_.k - column);
    }
  }

  AL_DEVICE void stage_x() {
    for (int t = 0; t < piece_.tokens; t += N) {
      float* to = b_.x[t / kPanel][0] + t % kPanel;
      if constexpr (kKind != kW8a8) {
        if (p_.x.row == 1) {
          for (int word = 0; word < words_; ++word) {
            store(to + staged_place(word) * kPanel,
                  across_rows(p_.x.data + piece_.token(t), p_.x.column, word, piece_.tokens - t));
          }
          continue;
        }
      }
      for (int word = 0; word < words_; word += N) {
        const int column = first_ + word * kPerWord;
        const auto sink = [&](int i, Floats values) {
          store(to + (staged_place(word) + staged_place(i)) * kPanel, values);
        };
        if constexpr (kKind != kW8a8) {
          if (p_.x.column == 1 && column + N * kPerWord <= p_.k && t + N <= piece_.tokens) {
            const InputElement* from = p_.x.data + piece_.token(t) * p_.x.row + column;
            transposing(
                [&](int i) {
                  al::prefetch(from + (i + N) * p_.x.row);
                  return whole_words(from + i * p_.x.row);
                },
                sink);
            continue;
          }
        }
        transposing([&](int i) { return x_words(piece_.token(t + i), column); }, sink);
      }
    }
  }

  AL_DEVICE void stage_row(int row, float* to) const {
    const auto& w = p_.weight;
    for (int word = 0; word < words_ / (kKind == kInt4 ? 8 : 1); word += N) {
      [[maybe_unused]] const int column = first_ + word * kPerWord;
#if AL_WEIGHT == 3
      const auto words = al::load<N>(weights_at(row, first_) + word * w.column).image;
      const Int4Groups<N> groups(p_, weight_scales(p_, piece_.expert, row), first_, word);
      AL_EACH (i, 8) store(to + nibble_place(word, i), nibble_values(words, i) * groups.scale + groups.offset);
#elif AL_WEIGHT == 1 || AL_WEIGHT == 2
      const float scale = al::bit_cast<float>(*weight_scales(p_, piece_.expert, row, column));
      store(to + word,
            al::decode_e4m3(al::load_any<N>(weights_at(row, column), w.column, p_.k - column), w.fnuz) * scale);
#else
      store(to + word, words_of(weights_at(row, column), w.column, p_.k - column));
#endif
    }
  }

  // Weights that are words already are used where they lie.
  AL_DEVICE Rows prepare_weights(int first_row) {
    const auto& w = p_.weight;
    const int row = piece_.unclamped_row(p_, first_row);
    if ((Pairs || kKind == kFloat32) && w.column == 1 && p_.k % kPerWord == 0 && row + kRows <= p_.outputs) {
      return {reinterpret_cast<const u8*>(weights_at(row, first_)), w.row * i64(sizeof(WeightElement))};
    }
    const bool transposed = !kScaled && w.row == 1;
    if (transposed && first_row % kStagedRows == 0) stage_transposed_weights(first_row);
    for (int r = 0; !transposed && r < kRows; ++r) stage_row(piece_.row(p_, first_row + r), b_.weights[r]);
    return {reinterpret_cast<const u8*>(b_.weights[transposed ? first_row % kStagedRows : 0]), sizeof b_.weights[0]};
  }

  void stage_transposed_weights(int first_row) {
    for (int word = 0; word < words_; word += N) {
      for (int r = 0; r < kStagedRows; r += N) {
        const int row = piece_.row(p_, first_row + r);
        Floats vectors[N];
        for (int i = 0; i < N; ++i) {
          if constexpr (!kScaled)
            vectors[i] = across_rows(weights_at(row, 0), p_.weight.column, word + i, p_.outputs - row);
          al::prefetch(weights_at(row + kStagedRows, first_ + (word + i) * kPerWord));
        }
        transposing([&](int i) { return vectors[i]; },
                    [&](int i, Floats values) { store(b_.weights[r + i] + word, values); });
      }
    }
  }

  // Meanwhile it prefetches the rows from `next` on, which come next.
  template <int Vectors>
  [[gnu::noinline]] void multiply(int wanted, Rows weights, const float* x, float* totals, const u8* next) const {
    if constexpr (Vectors > 1) {
      if (wanted < Vectors) return multiply<Vectors - 1>(wanted, weights, x, totals, next);
    }
    Floats sums[kRows][Vectors] = {};
    const i64 stride = p_.weight.row * i64(sizeof(WeightElement));
    constexpr int kLineWords = kKind == kInt4 ? 128 : 64 / sizeof(WeightElement) / kPerWord;
    for (int word = 0; word < words_;) {
      AL_EACH (r, kRows) al::prefetch(next + r * stride);
      next += 64;
      for (const int end = al::min(word + kLineWords, words_); word < end; ++word) {
        Floats inputs[Vectors];
        AL_EACH (v, Vectors) inputs[v] = load(x + word * kPanel + v * N);
        AL_EACH (r, kRows) {
          const Floats weight = al::arch::load<float>(weights.first + r * weights.stride + 4 * word) - Floats{};
          AL_EACH (v, Vectors) sums[r][v] = multiply_add(sums[r][v], weight, inputs[v]);
        }
      }
    }
    AL_EACH (r, kRows)
      AL_EACH (v, Vectors) {
        float* total = totals + r * kSumsPitch + v * N;
        store(total, first_ ? load(total) + sums[r][v] : sums[r][v]);
      }
  }

  static AL_DEVICE Floats multiply_add(Floats sums, Floats a, Floats b) {
#ifdef AL_DOT_PAIRS
    if constexpr (Pairs)
      return al::dot_pairs(sums, al::bit_cast<al::Pack<al::bf16, 32>>(a), al::bit_cast<al::Pack<al::bf16, 32>>(b));
#endif
    return sums + a * b;
  }

  AL_DEVICE void write(int columns) const {
    for (int t = 0; t < piece_.tokens; t += N) {
      for (int r = 0; r < columns; r += N) {
        Floats halves[2][N];
        for (int half = 0; half <= p_.gated; ++half) {
          transposing([&](int i) { return load(&b_.sums[r + half * columns + i][t]); },
                      [&](int i, Floats values) { halves[half][i] = values; });
        }
        for (int i = 0; i < al::min(N, piece_.tokens - t); ++i) {
          finish(p_, piece_, t + i, r, [&](int row) { return halves[row != r][i]; });
        }
      }
    }
  }

  const Params& p_;
  const Piece& piece_;
  Buffers& b_;
  int first_ = 0, words_ = 0;  // of the columns that are staged
};

}  // namespace
}  // namespace gemm

AL_KERNEL(gemm_cpu, p) {
  using namespace gemm;
  Buffers buffers;
  Piece piece;
  for (Pieces pieces(p); pieces.next(piece);) {
#if defined(AL_DOT_PAIRS) && AL_WEIGHT == 0
    if constexpr (al::kSame<T, al::bf16>) {
      if (al::has_dot_pairs()) {
        Block<true>(p, piece, buffers).run();
        continue;
      }
    }
#endif
    Block<false>(p, piece, buffers).run();
  }
}
