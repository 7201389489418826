// The CPU's product, and its decoding of a whole layer. A vector's lanes are consecutive runs of a tile, and each of a
// run's four steps gives one vector of weights. Those of a stage's column of tiles are decoded once, and serve all rows
// of the batch.
#include "codebooks.h"
#include "schedule.h"

namespace exl3 {
namespace {

constexpr int N = al::max(al::kSimdFloats, 8), kVectors = 64 / N, kRows = batch_rows(kPortable);
constexpr int kStageDepth = 64, kTileRows = kStageDepth / 16, kTileColumns = kSpan / 16, kSteps = 4 * kTileRows;
using Floats = al::Vec<float, N>;
using Words = al::Vec<u32, N>;

// To the 11 bits of fp16, ties to even, for values that are normal there. Both products are exact.
AL_DEVICE Floats rounded(Floats values) { return (values * 8192.0f + values) - values * 8192.0f; }

template <bool Mul1>
AL_DEVICE Floats weights_of(Words states, Hash hash) {
  using Signed = al::Vec<i32, N>;
  const Words hashed = states * hash.multiplier + hash.addend;
  if constexpr (Mul1) {
    const float slope = al::to_float(f16{kSlopeBits}), intercept = al::to_float(f16{kInterceptBits});
    return rounded(__builtin_convertvector(Signed(al::arch::byte_sums(hashed)), Floats) * slope +
                   (1024 * slope + intercept));
  } else {
    const auto high_half = [](Words bits) {
      constexpr u32 kFloatKept = 1u << 31 | (kKept & 0x7fff) << 13,
                    kFloatFlipped = ((kFlipped & 0xffff) << 13) + (112 << 23);
      return al::bit_cast<Floats>((Words(Signed(bits) >> 3) & kFloatKept) ^ kFloatFlipped);
    };
    return rounded(high_half(hashed) + high_half(hashed << 16));
  }
}

// Each tile of a stage, with the end of its ring in front, and room for a vector's load behind.
struct Rings {
  u32 at[kTileColumns][kTileRows][16 + 64 + N];
};

class Decoder {
 public:
  explicit Decoder(const Format& format) : half_bits_(format.half_bits), hash_(Hash::of(format.codebook)) {
    for (int v = 0; v < kVectors; ++v) {
      firsts_[v] = RunEnd::of(v * N, half_bits_).word;
      for (int i = 0; i < N; ++i) {
        const RunEnd end = RunEnd::of(v * N + i, half_bits_);
        places_[v][i] = end.word - firsts_[v], shifts_[v][i] = end.shift;
      }
    }
  }

  AL_DEVICE void unroll(const u16* trellis, i64 tile_row, Rings& rings) const {
    for (int r = 0; r < kTileRows; ++r) {
      for (int c = 0; c < kTileColumns; ++c) {
        const u16* tile = trellis + r * tile_row + c * 8 * half_bits_;
        u32* ring = rings.at[c][r] + 16;
        for (u32 i = 0; i < half_bits_; ++i)
          al::store(ring + 4 * i, al::load<4>(reinterpret_cast<const u32*>(tile) + 4 * i));
        al::store(ring - 2, al::load<2>(reinterpret_cast<const u32*>(tile) + 4 * half_bits_ - 2));
      }
    }
  }

  template <bool Mul1>
  AL_DEVICE void decode(const Rings& rings, int column, Floats (&weights)[kSteps][kVectors]) const {
    for (int v = 0; v < kVectors; ++v) {
      const Words places = places_[v], right = shifts_[v], left = 31 - right;
      for (int r = 0; r < kTileRows; ++r) {
        const auto word = [&](int back) {
          return al::arch::permuted(al::arch::load<Words>(rings.at[column][r] + 16 + firsts_[v] - back), places);
        };
        const auto joined = [&](Words high, Words low) { return (high + high) << left | low >> right; };
        const Words middle = word(1), last = joined(middle, word(0));
        const u32 most = bits_after(0, half_bits_);
        const Words first = most <= 16 ? last >> most : joined(word(2), middle) << (32 - most) | last >> most;
        AL_EACH (j, 4)
          weights[4 * r + j][v] = weights_of<Mul1>((j ? last >> bits_after(j, half_bits_) : first) & 0xffff, hash_);
      }
    }
  }

 private:
  u32 half_bits_, firsts_[kVectors];
  Hash hash_;
  Words places_[kVectors], shifts_[kVectors];
};

using Inputs = Floats[kSteps];
using Sums = Floats[kVectors];

// For each step, the input that each lane's run has there.
AL_DEVICE void spread(const f16* x, Inputs& inputs) {
  Words places;
  AL_EACH (i, N) places[i] = i / 2 % 4 * 8;
  AL_EACH (part, kStageDepth / 32) {
    Words values[32 / N];
    AL_EACH (v, 32 / N) values[v] = al::bit_cast<Words>(al::widen(al::load<N>(x + 32 * part + N * v)));
    AL_EACH (step, 8) {
      Words own = {};
      AL_EACH (v, 32 / N) own = places / N == v ? al::arch::permuted(values[v], places % N + step) : own;
      inputs[8 * part + step] = al::bit_cast<Floats>(own);
    }
  }
}

// Inlined, it would lose registers to the decoder's constants.
template <int Rows>
[[gnu::noinline]] void multiply(const Floats (&weights)[kSteps][kVectors], const Inputs* inputs, Sums* sums) {
  for (int first = 0; first < kVectors; first += 4) {
    Floats own[Rows][4];
    AL_EACH (r, Rows)
      AL_EACH (v, 4) own[r][v] = sums[r][first + v];
    for (int step = 0; step < kSteps; ++step) {
      Floats x[Rows];
      AL_EACH (r, Rows) al::arch::pin(x[r] = inputs[r][step]);
      AL_EACH (v, 4) {
        Floats weight = weights[step][first + v];
        al::arch::pin(weight);
        AL_EACH (r, Rows) own[r][v] += weight * x[r];
      }
    }
    AL_EACH (r, Rows)
      AL_EACH (v, 4) sums[r][first + v] = own[r][v];
  }
}

[[gnu::noinline]] void take(const Segment& segment) {
  constexpr int kAtOnce = N == 16 ? 4 : 2;
  const Format& format = segment.format;
  const Decoder decoder(format);
  Sums sums[kTileColumns][kRows];
  for (auto& column : sums) __builtin_memset(column, 0, segment.rows * sizeof(Sums));
  Rings rings = {};
  for (int stage = 0; stage < segment.spans * (kSpan / kStageDepth); ++stage) {
    const u16* trellis = segment.trellis + stage * kTileRows * format.tile_row;
    decoder.unroll(trellis, format.tile_row, rings);
    Inputs inputs[kRows];
    for (int r = 0; r < segment.rows; ++r)
      spread(segment.x + i64(r) * segment.x_pitch + stage * kStageDepth, inputs[r]);
    for (int column = 0; column < kTileColumns; ++column) {
      AL_EACH (r, kTileRows) {
        const u16* ahead = trellis + (2 * kTileRows + r) * format.tile_row + column * 8 * format.half_bits;
        for (int line = 0; line < format.half_bits; line += 4) al::prefetch(ahead + 8 * line);
      }
      Floats weights[kSteps][kVectors];
      format.codebook == kMul1 ? decoder.decode<true>(rings, column, weights)
                               : decoder.decode<false>(rings, column, weights);
      int r = 0;
      for (; r + kAtOnce <= segment.rows; r += kAtOnce) multiply<kAtOnce>(weights, inputs + r, sums[column] + r);
      for (; r < segment.rows; ++r) multiply<1>(weights, inputs + r, sums[column] + r);
    }
  }
  for (int r = 0; r < segment.rows; ++r) {
    for (u32 column = 0; column < kSpan; ++column) {
      float sum = 0;
      AL_EACH (p, 4) sum += sums[column / 16][r][run_of(column % 16, p) / N][run_of(column % 16, p) % N];
      segment.sums[r * segment.sums_pitch + column] = sum;
    }
  }
}

// A span of inputs of a span of outputs. Transposed, N steps of a run are packs of its column.
AL_DEVICE void decode_block(const DecodeParams& p) {
  const u32 span = al::block_x() / p.k_spans, depth = al::block_x() % p.k_spans;
  const Decoder decoder(p.format);
  Rings rings = {};
  for (u32 first = depth * kSpan; first < (depth + 1) * kSpan; first += kStageDepth) {
    decoder.unroll(p.trellis + p.format.offset + first / 16 * p.format.tile_row + span * 64 * p.format.half_bits,
                   p.format.tile_row, rings);
    for (int tile = 0; tile < kTileColumns; ++tile) {
      Floats weights[kSteps][kVectors];
      p.format.codebook == kMul1 ? decoder.decode<true>(rings, tile, weights)
                                 : decoder.decode<false>(rings, tile, weights);
      for (int part = 0; part < kVectors * kSteps / N; ++part) {
        const int v = part / (kSteps / N), step = part % (kSteps / N) * N;
        Floats runs[N];
        AL_EACH (i, N) runs[i] = weights[step + i][v];
        al::transpose(runs);
        AL_EACH (i, N) {
          const u32 run = v * N + i, column = span * kSpan + tile * 16 + run / 8 + run % 2 * 8;
          f16* to = p.decoded + i64(column) * p.k_spans * kSpan + first + 4 * step + run / 2 % 4 * 8;
          const auto packs = al::bit_cast<al::Elements<al::Pack<f16, 8>, N / 8>>(al::narrow<f16>(runs[i]));
          AL_EACH (half, N / 8) al::store(to + 32 * half, packs.at[half]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace exl3

AL_KERNEL(exl3_portable, p) { exl3::Schedule(p).each_segment(p, exl3::take); }
AL_KERNEL(exl3_decode, p) { exl3::decode_block(p); }
