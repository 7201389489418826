// The CPU's kernel. A vector holds sums of neighbouring tokens, so x is staged transposed, and weights are broadcast.
//
// Both are staged as 32-bit words: fp32, or pairs of bf16 where the CPU has an instruction that multiplies those. Pairs
// hold a quantised operand's codes, which is exact, and its scales apply to the sums.
#include <al/dot.h>

#include "../products/int4_vectors.h"
#include "cpu_transposed.h"
#include "pieces.h"

namespace gemm {
namespace {

constexpr int N = al::kSimdFloats;
using Floats = al::Vec<float, N>;
using Bits = al::Vec<u32, N>;

constexpr int kRows = 6, kVectors = N == 16 ? 4 : 2;  // sums in registers
constexpr int kPanel = kVectors * N;                  // tokens
constexpr int kWords = 512, kStagedRows = 48;
constexpr int kWeightPitch = kWords + 16, kSumsPitch = kCpuTokens + 16;  // so that rows fall in different cache sets

struct alignas(64) Buffers {
  float x[kCpuTokens / kPanel][kWords][kPanel];
  float weights[kStagedRows][kWeightPitch];
  float sums[kCpuRows][kSumsPitch];
  float weight_scales[kRows][kWords / 16], x_scales[kWords / 16][kCpuTokens];  // of each run of pairs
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

// Of values that bf16 holds.
AL_DEVICE Floats paired(Floats even, Floats odd) {
  return al::bit_cast<Floats>(al::bit_cast<Bits>(even) >> 16 | al::bit_cast<Bits>(odd));
}

// 2N codes, or `count` and then zeros.
AL_DEVICE Floats fp8_pairs(const u8* from, i64 step, int count, bool fnuz) {
  const Floats low = al::decode_e4m3(al::load_any<N>(from, step, count), fnuz);
  const Floats high = count > N ? al::decode_e4m3(al::load_any<N>(from + N * step, step, count - N), fnuz) : Floats{};
  return paired(al::arch::alternate<0>(low, high),
                al::bit_cast<Floats>(al::bit_cast<Bits>(al::arch::alternate<1>(low, high)) & 0xffff0000));
}

// The words of kRows rows.
struct Rows {
  const u8* first;
  i64 stride;
};

template <bool Pairs>
class Block {
  static constexpr int kPerWord = Pairs ? 2 : 1;
  static constexpr bool kScalesSums = Pairs && kScaled, kByNibbles = kKind == kInt4 && !Pairs;

 public:
  AL_DEVICE Block(const Params& p, const Piece& piece, Buffers& buffers) : p_(p), piece_(piece), b_(buffers) {}

  AL_DEVICE void run() {
    const int rows = p_.gated ? p_.tile_rows : al::min(p_.tile_rows, p_.outputs - piece_.first_row);
    for (first_ = 0; first_ < p_.k || first_ == 0; first_ += kWords * kPerWord) {
      words_ = al::min<int>(
          kWords, kByNibbles ? (p_.k - first_ + kInt4Block - 1) & -kInt4Block : al::ceil_div(p_.k - first_, kPerWord));
      stage_x();
      for (int r = 0; r < rows; r += kRows) {
        const bool last = r + kRows >= rows;
        const Rows weights = prepare_weights(r);
        const void* next = weights_at(piece_.row(p_, last ? 0 : r + kRows), first_ + last * kWords * kPerWord);
        for (int t = 0; t < piece_.tokens; t += kPanel) {
          multiply<kVectors>(al::ceil_div(piece_.tokens - t, N), weights, b_.x[t / kPanel][0], &b_.sums[r][t],
                             static_cast<const u8*>(next), t);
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
    const auto at = [&](int column) {
      return column < p_.k ? al::widen(al::load_any<N>(row + column * step, 1, rows)) : Floats{};
    };
    const int column = first_ + word * kPerWord;
    return Pairs ? paired(at(column), at(column + 1)) : at(column);
  }

  [[gnu::noinline]] Floats x_words(int token, int column) const {
    if (column >= p_.k) return Floats{};
    if constexpr (kKind == kW8a8 && Pairs) {
      return fp8_pairs(reinterpret_cast<const u8*>(p_.x.data) + token * p_.x.row + column * p_.x.column, p_.x.column,
                       p_.k - column, p_.x.fnuz);
    } else if constexpr (kKind == kW8a8) {
      return read_input<N>(p_, p_.x, token, column);
    } else {
      return words_of(p_.x.data + token * p_.x.row + column * p_.x.column, p_.x.column, p_.k - column);
    }
  }

  static AL_DEVICE int place(int word) { return kByNibbles ? staged_place(word) : word; }

  // The logarithm of the words in a run, whose columns share their scales.
  AL_DEVICE int run_shift() const {
    constexpr int kWhole = __builtin_ctz(kWords);
    return kScalesSums ? al::min(al::min(p_.weight.column_shift, kKind == kW8a8 ? p_.x.column_shift : 31) - 1, kWhole)
                       : kWhole;
  }

  AL_DEVICE void stage_x() {
    for (int word = 0; Pairs && kKind == kW8a8 && word < words_; word += 1 << run_shift()) {
      for (int t = 0; t < al::ceil_div(piece_.tokens, N) * N; ++t)
        b_.x_scales[word >> run_shift()][t] = input_scale(p_.x, piece_.token(t), first_ + 2 * word);
    }
    for (int t = 0; t < piece_.tokens; t += N) {
      float* to = b_.x[t / kPanel][0] + t % kPanel;
      if constexpr (kKind != kW8a8) {
        if (p_.x.row == 1) {
          for (int word = 0; word < words_; ++word) {
            store(to + place(word) * kPanel,
                  across_rows(p_.x.data + piece_.token(t), p_.x.column, word, piece_.tokens - t));
          }
          continue;
        }
      }
      for (int word = 0; word < words_; word += N) {
        const int column = first_ + word * kPerWord;
        const auto sink = [&](int i, Floats values) { store(to + (place(word) + place(i)) * kPanel, values); };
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

  AL_DEVICE void stage_codes(int row, float* to, float* scales) const {
    [[maybe_unused]] const auto& w = p_.weight;
    const u32* own = weight_scales(p_, piece_.expert, row);
    const auto scale_at = [&](int word) { return own[((first_ + 2 * word) >> w.column_shift) * w.scale_column]; };
    for (int word = 0; word < words_; word += 1 << run_shift())
      scales[word >> run_shift()] = kKind == kInt4 ? int4_scale(scale_at(word)) : al::bit_cast<float>(scale_at(word));
#if AL_WEIGHT == 3 && defined(AL_DOT_PAIRS)
    Bits shifts;
    AL_EACH (i, N) shifts[i] = i % 4 * 4;
    for (int begun = 0; begun < words_; begun += 4 * N) {
      const Bits block = al::load<N>(weights_at(row, first_ + 2 * begun)).image;
      AL_EACH (j, 4) {
        if (begun + j * N >= words_) break;
        Bits words;
        AL_EACH (i, N) words[i] = block[i / 4 * 4 + j];
        words >>= shifts;
        const u32 shift = (32 - (scale_at(begun + j * N) & 31)) * 0x10001;
        store(to + begun + j * N, al::bit_cast<Floats>(al::pairs_less_32((words & 0xf000f) + shift)));
      }
    }
#elif AL_WEIGHT == 1 || AL_WEIGHT == 2
    for (int word = 0, column = first_; word < words_; word += N, column += 2 * N)
      store(to + word, fp8_pairs(weights_at(row, column), w.column, p_.k - column, w.fnuz));
#else
    static_cast<void>(to);
#endif
  }

  AL_DEVICE void stage_row(int row, float* to) const {
    const auto& w = p_.weight;
    for (int word = 0; word < words_ / (kKind == kInt4 ? 8 : 1); word += N) {
      [[maybe_unused]] const int column = first_ + word * kPerWord;
#if AL_WEIGHT == 3
      const auto words = al::load<N>(weights_at(row, first_) + word * w.column).image;
      const Int4Groups<N> groups(weight_scales(p_, piece_.expert, row), {p_, first_, u32(word)});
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
    if ((Pairs || kKind == kFloat32) && !kScaled && w.column == 1 && p_.k % kPerWord == 0 &&
        row + kRows <= p_.outputs) {
      return {reinterpret_cast<const u8*>(weights_at(row, first_)), w.row * i64(sizeof(WeightElement))};
    }
    const bool transposed = !kScaled && w.row == 1 && w.column != 1;
    if (transposed && first_row % kStagedRows == 0) stage_transposed_weights(first_row);
    for (int r = 0; !transposed && r < kRows; ++r) {
      const int own = piece_.row(p_, first_row + r);
      kScalesSums ? stage_codes(own, b_.weights[r], b_.weight_scales[r]) : stage_row(own, b_.weights[r]);
    }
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
  [[gnu::noinline]] void multiply(int wanted, Rows weights, const float* x, float* totals, const u8* next,
                                  int token) const {
    if constexpr (Vectors > 1) {
      if (wanted < Vectors) return multiply<Vectors - 1>(wanted, weights, x, totals, next, token);
    }
    const i64 stride = p_.weight.row * i64(sizeof(WeightElement));
    constexpr int kLineWords = (kKind == kInt4 ? 128 : 64 / sizeof(WeightElement)) / kPerWord;
    const int words = words_, shift = run_shift();
    int word = 0;
    do {
      Floats sums[kRows][Vectors] = {};
      const int run = word >> shift, run_end = al::min((run + 1) << shift, words);
      while (word < run_end) {
        if (word % kLineWords == 0) {
          AL_EACH (r, kRows) al::prefetch(next + r * stride);
          next += 64;
        }
        for (const int end = al::min(word + kLineWords, run_end); word < end; ++word) {
          Floats inputs[Vectors];
          AL_EACH (v, Vectors) inputs[v] = load(x + word * kPanel + v * N);
          AL_EACH (r, kRows) {
            const Floats weight = al::arch::load<float>(weights.first + r * weights.stride + 4 * word) - Floats{};
            AL_EACH (v, Vectors) sums[r][v] = multiply_add(sums[r][v], weight, inputs[v]);
          }
        }
      }
      const bool adds = first_ || run;
      AL_EACH (r, kRows)
        AL_EACH (v, Vectors) {
          float* total = totals + r * kSumsPitch + v * N;
          if (kScalesSums && kKind == kW8a8) sums[r][v] *= load(&b_.x_scales[run][token + v * N]);
          const float scale = kScalesSums ? b_.weight_scales[r][run] : 1;
          store(total, adds ? load(total) + sums[r][v] * scale : sums[r][v] * scale);
        }
    } while (word < words);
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
#if AL_WEIGHT == 0 || AL_WEIGHT == 4
    if (p.weight.row == 1 && piece.tokens <= kFewTokens && !p.gated) {
      across_outputs(p, piece);
      continue;
    }
#endif
#if defined(AL_DOT_PAIRS) && AL_WEIGHT != 4
    if constexpr (al::kSame<T, al::bf16> || kKind == kW8a8) {
      if (al::has_dot_pairs() && p.k) {
        Block<true>(p, piece, buffers).run();
        continue;
      }
    }
#endif
    Block<false>(p, piece, buffers).run();
  }
}
