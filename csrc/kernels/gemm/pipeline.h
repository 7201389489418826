// The portable main loop: every AMD GPU's, and NVIDIA's where the TMA cannot be used. kSchedule drives it.
#pragma once

#include "staging.h"

namespace gemm {
namespace {

constexpr int kWeightBytes = E::stage_bytes(kTile.rows), kStageBytes = kWeightBytes + E::stage_bytes(kTile.tokens);
// Registers hold one stage on its way. Without them LDS must, and only Hopper lets a kernel declare more than 48 KiB.
constexpr int kBuffers =
    kDirect ? al::max(2, al::min(4, (al::kHopper ? 224 / kTile.resident : 48) * 1024 / kStageBytes)) : 2;
constexpr int kSumsPitch = kTile.rows + kSumsPadding;

// Tokens whose sums fit where the operands were.
constexpr int drained_tokens(int tokens) {
  return tokens * kSumsPitch * 4 <= kBuffers * kStageBytes ? tokens : drained_tokens(tokens / 2);
}
constexpr int kDrainedTokens = drained_tokens(kTile.tokens);

class Wave {
 public:
  AL_DEVICE Wave(const Params& p, const Piece& piece, u8* stages, float* scales)
      : p_(p),
        piece_(piece),
        stages_(stages),
        scales_(scales),
        weight_(p, p.weight, piece),
        x_(p, p.x, piece),
        scale_stream_(p, piece) {}

  AL_DEVICE void run() {
    stage_ = piece_.first_stage;
    AL_EACH (i, kBuffers - 1) {
      if (i) al::wait_for_copies<kBuffers>();
      load(stage_ + i);
    }
    if (!kDirect) refill(stage_);
    turn();
    walk<0, kSchedule.count, true>(-1);
    AL_NO_UNROLL
    for (; stage_ < piece_.end_stage; ++stage_) {
      AL_EACH (step, E::kSteps) {
        walk<0, kSchedule.count, false>(step);
        if constexpr (E::kLaneSums == 1) settle(kScaled ? parts_ : sums_);
        if constexpr (kScaled) {
          constexpr int kEach = E::kSteps / kSpans;
          if ((step + 1) % kEach == 0 && ends_group(step / kEach)) scale_parts(step / kEach);
        }
      }
    }
  }

  AL_DEVICE void write() const {
    float* sums = reinterpret_cast<float*>(stages_);
    if (kDirect) al::wait_for_copies<0>();
    AL_NO_UNROLL
    for (int first = 0; first < piece_.tokens; first += kDrainedTokens) {
      al::shared_barrier();
      AL_EACH (b, kTokenFragments)
        AL_EACH (e, E::kLaneSums) {
          const u32 t = token(b, e) - first;
          if (t >= kDrainedTokens) continue;
          AL_EACH (a, kRowFragments)
            AL_EACH (i, E::kLaneRows) al::arch::store(sums + t * kSumsPitch + row(a, i), sums_[a][b].at[i][e]);
        }
      al::shared_barrier();
      drain<kTile.rows, kThreads>(al::reread(p_), piece_, sums, first, kDrainedTokens, al::thread_x());
    }
    al::shared_barrier();
  }

 private:
  static AL_DEVICE u32 wave() { return u32(al::thread_x()) / al::kWave; }
  static AL_DEVICE int first_row() { return wave() % (kTile.rows / kTile.wave_rows) * kTile.wave_rows; }
  static AL_DEVICE int first_token() { return wave() / (kTile.rows / kTile.wave_rows) * kTile.wave_tokens; }
  static AL_DEVICE int row(int a, int i) { return first_row() + place_of(a, E::row(i), E::kRows); }
  static AL_DEVICE int token(int b, int e) { return first_token() + place_of(b, E::sum_column(e), E::kColumns); }

  AL_DEVICE u8* operands_of(u32 stage) const { return stages_ + stage % kBuffers * kStageBytes; }
  AL_DEVICE float* scales_of(u32 stage) const { return scales_ + stage % 4 * (kSpans * kSpanScales); }

  // The last stage stands in for those beyond it, so the loop has no branch.
  AL_DEVICE void load(int stage) {
    const int from = al::min(stage, piece_.end_stage - 1);
    if constexpr (kDirect) {
      weight_.copy(from, operands_of(stage)), x_.copy(from, operands_of(stage) + kWeightBytes);
    } else {
      weight_.load(from), x_.load(from), scale_stream_.load(from);
    }
  }

  AL_DEVICE void refill(int stage) {
    weight_.store(operands_of(stage)), x_.store(operands_of(stage) + kWeightBytes),
        scale_stream_.store(scales_of(stage));
    load(stage + 1);
  }

  AL_DEVICE void turn() {
    if (kDirect) al::wait_for_copies<kBuffers - 2>();
    al::shared_barrier();
  }

  // `step` may be the first of the next stage.
  template <int Operand, int First>
  AL_DEVICE void read(int step) {
    const u8* stage = operands_of(stage_ + step / E::kSteps);
    if constexpr (Operand == 0) {
      E::template read<kTile.rows, true>(a_ + First, stage, first_row() + First * E::kRows, step % E::kSteps);
    } else {
      E::template read<kTile.tokens, false>(b_ + First, stage + kWeightBytes, first_token() + First * E::kColumns,
                                            step % E::kSteps);
    }
  }

  // Performs a range of the schedule. `Priming` keeps only the reads that the first step expects to be done.
  template <int First, int Count, bool Priming>
  AL_DEVICE void walk(int step) {
    constexpr Op op = kSchedule.ops[First];
    if constexpr (Count > 1) {
      walk<First, Count / 2, Priming>(step);
      walk<First + Count / 2, Count - Count / 2, Priming>(step);
    } else if constexpr (Priming) {
      if constexpr (op.kind == Op::kReadNext) read<op.operand, op.first>(0);
    } else if constexpr (op.kind == Op::kMultiply) {
      E::multiply((kScaled ? parts_ : sums_)[op.a][op.b], a_[op.a], b_[op.b]);
    } else if constexpr (op.kind == Op::kRead || op.kind == Op::kReadNext) {
      al::matrix::keep_order();
      read<op.operand, op.first>(step + (op.kind == Op::kReadNext));
      al::matrix::keep_order();
    } else if constexpr (kDirect && op.kind == Op::kRefill) {
      if (step == 0) load(stage_ + kBuffers - 1);
    } else if (step == E::kSteps - 1) {
      al::matrix::keep_order();
      op.kind == Op::kRefill ? refill(stage_ + 1) : turn();
      al::matrix::keep_order();
    }
  }

  static AL_DEVICE void settle(Sums (&sums)[kRowFragments][kTokenFragments]) {
    AL_EACH (a, kRowFragments / 2)
      AL_EACH (b, kTokenFragments / 2) {
        const auto at = [&](int i) -> float& { return sums[2 * a + i / 2][2 * b + i % 2].at[0][0]; };
        al::matrix::keep_order(at(0), at(1), at(2), at(3));
      }
  }

  AL_DEVICE bool ends_group(int span) const {
    const int shift = kKind == kW8a8 ? al::min(p_.weight.column_shift, p_.x.column_shift) : p_.weight.column_shift;
    const u32 end = stage_ * kDepth + (span + 1) * (kDepth / kSpans);
    return (end & ((1u << shift) - 1)) == 0 || (span == kSpans - 1 && stage_ == piece_.end_stage - 1);
  }

  AL_DEVICE void scale_parts(int span) {
    const float* scales = scales_of(stage_) + span * kSpanScales;
    AL_EACH (b, kTokenFragments)
      AL_EACH (e, E::kLaneSums) {
        const float x_scale = kKind == kW8a8 ? scales[kTile.rows + token(b, e)] : 1.0f;
        AL_EACH (a, kRowFragments)
          AL_EACH (i, E::kLaneRows) {
            sums_[a][b].at[i][e] += parts_[a][b].at[i][e] * x_scale * scales[row(a, i)];
            parts_[a][b].at[i][e] = 0;
          }
      }
  }

  const Params& p_;
  const Piece& piece_;
  u8* stages_;
  float* scales_;
  Stream<true> weight_;
  Stream<false> x_;
  ScaleStream scale_stream_;
  int stage_ = 0;
  E::A a_[kRowFragments];
  E::B b_[kTokenFragments];
  Sums sums_[kRowFragments][kTokenFragments] = {};
  Sums parts_[kRowFragments][kTokenFragments] = {};  // of the current group of scales
};

AL_DEVICE void run(const TileParams& p) {
  alignas(16) AL_SHARED u8 stages[kBuffers * kStageBytes];
  // A stage's last scales are read after its turn, when other waves may already write those of the stage after next.
  AL_SHARED float scales[al::max(4 * kSpans * kSpanScales, 1)];
  al::wait_for_inputs();
  Piece piece;
  AL_NO_UNROLL
  for (Pieces pieces(p); pieces.next(piece);) {
    Wave wave(al::reread(p), piece, stages, scales);
    if (!kAnyLayout || p.k > 0) wave.run();
    wave.write();
  }
}

}  // namespace
}  // namespace gemm
