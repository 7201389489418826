// The main loop on Hopper. One thread loads stages with the TMA, and warpgroups multiply them with wgmma, 64 rows each.
//
// The weight is wgmma's A, since only that may come from registers, where quantised values are widened.
#pragma once

#include "tma_stages.h"

namespace gemm {
namespace {

constexpr int kSums = kTokens / 2;
using Words = al::Vec<u32, 4>;

class Multiplier {
 public:
  AL_DEVICE Multiplier(const TileParams& p, Shared& shared, u32 wave) : p_(p), shared_(shared), wave_(wave) {}

  AL_DEVICE void run() {
    if (group() == 1) pass_turn();
    Piece piece;
    AL_NO_UNROLL
    for (Pieces pieces(p_); pieces.next(piece);) {
      const int stages = piece.end_stage - piece.first_stage;
      if constexpr (kMaySwap) {
        if (swaps(p_)) {
          add_swapped(piece);
          piece.partial >= 0 ? write_swapped_partial(piece)
          : p_.has_out_map   ? write_swapped_boxes(piece)
                             : write_any<true>(piece);
          continue;
        }
      }
      if constexpr (kRowScales > 1) {
        add_small_groups(stages);
      } else if constexpr (kScaled) {
        add_scaled(stages);
        if constexpr (!kStagesScales) scale_sums(piece);
      } else if (is_transposed(p_.weight.column)) {
        is_transposed(p_.x.column) ? add_dense<kMayTranspose, kMayTranspose>(stages)
                                   : add_dense<kMayTranspose, false>(stages);
      } else {
        add_dense<false, kMayTranspose>(stages);
      }
      if (piece.partial >= 0) {
        write_floats(piece.partial_sums(p_), kRows, piece.tokens);
      } else if (p_.out.wide && p_.out.column == 1 && !p_.bias.data && !p_.gate.data &&
                 piece.first_row + kRows <= p_.outputs) {
        write_floats(static_cast<float*>(p_.out.data) + piece.first_token * p_.out.row + piece.first_row, p_.out.row,
                     piece.tokens);
      } else if (p_.has_out_map) {
        write_boxes(piece);
      } else {
        write_any<false>(piece);
      }
    }
    if (group() == 0) take_turn();
    if (is_leader()) wait_for_stores<0>();
  }

 private:
  static AL_DEVICE u32 lane() { return al::lane(); }
  static AL_DEVICE bool is_leader() { return al::thread_x() % kGroup == 0; }
  AL_DEVICE u32 group() const { return wave_ / 4; }
  AL_DEVICE u32 row(int sum) const { return 16 * wave_ + lane() / 4 + sum / 2 % 2 * 8; }
  static AL_DEVICE u32 token(int sum) { return sum / 4 * 8 + lane() % 4 * 2 + sum % 2; }

  // wgmma's descriptors of a slot.
  struct Described {
    u32 a, b;
  };

  template <bool Swapped>
  AL_DEVICE Described describe(u32 slot) const {
    const u32 weight = operand_at(al::shared_address(shared_.operands)) + uniform(slot) * (sizeof(Operands) / 16);
    const u32 x = weight + sizeof(Operands::weight) / 16, own = group() * (64 * kWeightRowBytes / 16);
    return Swapped ? Described{x + own, weight} : Described{weight + own, x};
  }

  // Both blocks of a pair write to a slot, so each must hear that it is free.
  AL_DEVICE void release(u32 slot) const { shared_.empty[slot].arrive_in_block(lane(), lane() <= u32(p_.paired())); }

  // A stage's multiplies are queued while those of the one before still run.
  template <bool TransposedWeight, bool TransposedX>
  AL_DEVICE void add_dense(int stages) {
    u32 before = 0;
    AL_NO_UNROLL
    for (int stage = 0; stage < stages; ++stage, turn_.advance()) {
      shared_.full[turn_.slot].wait(turn_.parity);
      const auto [a, b] = describe<false>(turn_.slot);
      begin_multiplies();
      AL_EACH (i, 4) {
        Wide<kTokens>::multiply<T, TransposedWeight, TransposedX>(sums_, a + i * (TransposedWeight ? 128 : 2),
                                                                  b + i * (TransposedX ? 128 : 2), stage > 0 || i > 0);
      }
      end_multiplies();
      wait_for_multiplies<1>();
      if (stage > 0) release(before);
      before = turn_.slot;
    }
    wait_for_multiplies<0>();
    hold(sums_);
    release(before);
  }

  // This lane's part of 16 columns of the weight, from column 16 * step on.
  AL_DEVICE Words widened(const u8* rows, int step, const u32 (&scales)[2]) const {
    const u32 q = lane() % 4;
    Words words;
    AL_EACH (i, 4) {
      const u8* from = rows + row(2 * (i % 2)) * kWeightRowBytes;
      if constexpr (kKind == kInt4) {
        const u32 word = al::arch::load<Words>(from + (step % 2 * 2 + i / 2) * 16)[step / 2];
        const u32 pair = al::placed_nibbles<T>(rotate_left(word, al::kNibblePlace<T> - 4 * q));
        words[i] = al::subtract_pairs<T>(pair, int4_zero_pair(scales[i % 2]));
      } else {
        words[i] = al::fp8_pair<T, false>(al::arch::load<al::u16>(from + (step ^ lane() / 4) * 16 + i / 2 * 8 + 2 * q));
      }
    }
    return words;
  }

  // Left alone, two warpgroups would widen their weights at the same time, and leave the matrix units idle.
  static constexpr bool kTakesTurns = kGroups == 2 && kScaled && kKind != kW8a8 && kRowScales == 1;
  AL_DEVICE void take_turn() const {
    if (kTakesTurns) meet<2 * kGroup>(4 + group());
  }
  AL_DEVICE void pass_turn() const {
    if (kTakesTurns) pass<2 * kGroup>(5 - group());
  }

  // A stage that has landed.
  struct Landed {
    u32 slot;
    u32 words[2];  // the scales of this lane's rows

    AL_DEVICE float scale(int sum) const {
      return kKind == kInt4 ? int4_scale(words[sum / 2 % 2]) : al::bit_cast<float>(words[sum / 2 % 2]);
    }
  };

  AL_DEVICE Landed await_stage() {
    shared_.full[turn_.slot].wait(turn_.parity);
    const Scales& scales = shared_.scales[turn_.slot];
    Landed landed{turn_.slot, {}};
    AL_EACH (i, kStagesScales ? 2 : 0) landed.words[i] = scales.rows[row(2 * i)];
    turn_.advance();
    return landed;
  }

  template <bool Swapped>
  AL_DEVICE void start_multiplies(const Landed& stage, float (&parts)[kSums]) const {
    const Described at = describe<Swapped>(stage.slot);
    if constexpr (kKind == kW8a8) {
      begin_multiplies();
      AL_EACH (i, 4) Wide<kTokens>::multiply<u8>(parts, at.a + 2 * i, at.b + 2 * i, i > 0);
    } else {
      Words a[8];
      AL_EACH (i, 8) a[i] = widened(shared_.operands[stage.slot].weight, i, stage.words);
      AL_EACH (i, 8) hold(a[i].at);
      take_turn();
      begin_multiplies();
      AL_EACH (i, 8) Wide<kTokens>::multiply<T>(parts, a[i], at.b + i / 4 * (kTokens * 8) + i % 4 * 2, i > 0);
    }
    end_multiplies();
    pass_turn();
  }

  // Each stage is summed apart, and then scaled. That also bounds the error of fp8's instruction, which keeps few bits.
  AL_DEVICE void add_scaled(int stages) {
    constexpr bool kAhead = kTile.resident < 3;  // else registers are short
    AL_EACH (i, kSums) sums_[i] = 0;
    Landed next = await_stage();
    AL_NO_UNROLL
    for (int left = stages - 1; left >= 0; --left) {
      const Landed stage = next;
      float parts[kSums];
      start_multiplies<false>(stage, parts);
      if (kAhead && left > 0) next = await_stage();
      wait_for_multiplies<0>();
      hold(parts);
      if constexpr (kTokenScales) {
        const float* scales = shared_.scales[stage.slot].tokens;
        AL_EACH (i, kSums)
          sums_[i] += parts[i] * al::arch::load<al::Vec<float, 2>>(scales + token(i & ~1))[i % 2] * stage.scale(i);
        al::issue_loads();  // every lane has read them
        release(stage.slot);
      } else {
        release(stage.slot);
        AL_EACH (i, kSums) sums_[i] += kStagesScales ? parts[i] * stage.scale(i) : parts[i];
      }
      if (!kAhead && left > 0) next = await_stage();
    }
  }

  // Likewise each 32 columns. The next are widened while those are multiplied.
  AL_DEVICE void add_small_groups(int stages) {
    struct Group {
      Landed stage;
      Words a[2];
    };
    const auto group_of = [&](u32 slot, int part) AL_INLINE {
      Group own{{slot, {}}, {}};
      AL_EACH (i, 2) own.stage.words[i] = shared_.scales[slot].rows[part * kRows + row(2 * i)];
      AL_EACH (i, 2) own.a[i] = widened(shared_.operands[slot].weight, 2 * part + i, own.stage.words);
      return own;
    };
    AL_EACH (i, kSums) sums_[i] = 0;
    AL_NO_UNROLL
    for (int left = stages; left > 0; --left, turn_.advance()) {
      shared_.full[turn_.slot].wait(turn_.parity);
      const u32 b = describe<false>(turn_.slot).b;
      Group next = group_of(turn_.slot, 0);
      AL_EACH (part, kRowScales) {
        Group own = next;
        float parts[kSums];
        hold(own.a[0].at), hold(own.a[1].at);
        begin_multiplies();
        AL_EACH (i, 2)
          Wide<kTokens>::multiply<T>(parts, own.a[i], b + part / 2 * (kTokens * 8) + (part % 2 * 2 + i) * 2, i);
        end_multiplies();
        if (part + 1 < kRowScales) next = group_of(turn_.slot, part + 1);
        wait_for_multiplies<0>();
        hold(parts), hold(own.a[0].at), hold(own.a[1].at);
        if (part + 1 == kRowScales) release(turn_.slot);
        AL_EACH (i, kSums) sums_[i] += parts[i] * own.stage.scale(i);
      }
    }
  }

  AL_DEVICE void add_swapped(const Piece& piece) {
    const float* tokens[2];
    AL_EACH (i, 2) tokens[i] = static_cast<const float*>(p_.x.scale) + piece.token(row(2 * i)) * p_.x.scale_row;
    const auto* rows = reinterpret_cast<const float*>(weight_scales(p_, 0, piece.first_row));
    const auto scales_of = [&](int stage) {
      const u32 column = al::min(stage, piece.end_stage - 1) * kDepth;
      const i64 at = (column >> p_.x.column_shift) * p_.x.scale_column;
      return al::Vec<float, 4>{tokens[0][at], tokens[1][at],
                               rows[(column >> p_.weight.column_shift) * p_.weight.scale_column]};
    };
    AL_EACH (i, kSums) sums_[i] = 0;
    auto next = scales_of(piece.first_stage);
    AL_NO_UNROLL
    for (int stage = piece.first_stage; stage < piece.end_stage; ++stage, turn_.advance()) {
      float parts[kSums];
      shared_.full[turn_.slot].wait(turn_.parity);
      start_multiplies<true>({turn_.slot, {}}, parts);
      const float scales[] = {next[0] * next[2], next[1] * next[2]};
      next = scales_of(stage + 1);
      wait_for_multiplies<0>();
      hold(parts);
      release(turn_.slot);
      AL_EACH (i, kSums) sums_[i] += parts[i] * scales[i / 2 % 2];
    }
  }

  // By scales that do not change along K.
  AL_DEVICE void scale_sums(const Piece& piece) {
    const auto of_row = [&](int sum) { return al::bit_cast<float>(*weight_scales(p_, 0, piece.row(p_, row(sum)))); };
    const float* tokens = static_cast<const float*>(p_.x.scale);
    const float rows[] = {of_row(0), of_row(2)};
    if (p_.x.scale_row == 0) {
      const float both[] = {rows[0] * *tokens, rows[1] * *tokens};
      AL_EACH (i, kSums) sums_[i] *= both[i / 2 % 2];
    } else {
      AL_EACH (i, kSums) sums_[i] *= rows[i / 2 % 2] * tokens[piece.token(token(i)) * i32(p_.x.scale_row)];
    }
  }

  AL_DEVICE void write_swapped_partial(const Piece& piece) const {
    float* to = piece.partial_sums(p_) + row(0) * kRows + token(0);
    AL_EACH (i, kSums / 2)
      al::arch::store(to + i % 2 * 8 * kRows + i / 2 * 8, al::Vec<float, 2>{sums_[2 * i], sums_[2 * i + 1]});
  }

  // Straight from the registers. Eight lanes fill 32 bytes.
  AL_DEVICE void write_floats(float* to, i64 pitch, int tokens) const {
    to += token(0) * pitch + row(0), tokens -= token(0);
    AL_EACH (j, kTokens / 8) {
      AL_EACH (i, 4) {
        if (8 * j + i % 2 < tokens) to[i % 2 * pitch + i / 2 * 8] = sums_[4 * j + i];
      }
      to += 8 * pitch;
    }
  }

  AL_DEVICE Words narrowed(int first) const {
    al::Vec<float, 8> values;
    AL_EACH (i, 8) values[i] = sums_[first + i];
    return al::narrow<T>(values).image;
  }

  // The usual result: 16-bit, with at most a bias for each output. The TMA writes it while the next tile is multiplied.
  AL_DEVICE void write_boxes(const Piece& piece) {
    if (p_.bias.data) {
      const float bias[] = {products::read<T>(p_.bias, 0, piece.row(p_, row(0))),
                            products::read<T>(p_.bias, 0, piece.row(p_, row(2)))};
      AL_EACH (i, kSums) sums_[i] += bias[i / 2 % 2];
    }
    const u32 place = (lane() / 16 * 8 + lane() % 8) * 128 + ((wave_ % 4 * 2 + lane() / 8 % 2) ^ lane() % 8) * 16;
    AL_EACH (box, al::ceil_div(kTokens, kTmaOutTokens)) {
      u8* buffer = shared_.results.boxes[group()][buffer_++ % kOutBoxes];
      AL_EACH (part, al::min(kTmaOutTokens, kTokens - box * kTmaOutTokens) / 16) {
        store_matrices<true>(buffer + part * 16 * 128 + place, narrowed(box * kTmaOutTokens / 2 + 8 * part));
      }
      publish_stores();
      if (is_leader()) wait_for_stores<kOutBoxes - 2>();  // which frees the next buffer
      meet<kGroup>(1 + group());
      if (is_leader()) {
        store_box(p_.out_map, {2 * (piece.first_row + 64 * int(group())), piece.first_token + box * kTmaOutTokens, 0},
                  buffer);
      }
    }
  }

  // A warpgroup has four boxes: two along the rows, for each pair of its waves.
  AL_DEVICE void write_swapped_boxes(const Piece& piece) {
    if (p_.bias.data) {
      AL_EACH (i, kSums) sums_[i] += products::read<T>(p_.bias, 0, piece.row(p_, token(i)));
    }
    u8* boxes = shared_.results.boxes[group()][0];
    constexpr int kBoxBytes = kTmaOutTokens * 128;
    if (is_leader()) wait_for_stores<0>();
    meet<kGroup>(1 + group());
    AL_EACH (part, kSums / 8) {
      u8* row = boxes + part / 4 * (2 * kBoxBytes) + (wave_ % 4 * 16 + lane() % 16) * 128;
      store_matrices<false>(row + ((part % 4 * 2 + lane() / 16) ^ lane() % 8) * 16, narrowed(8 * part));
    }
    publish_stores();
    meet<kGroup>(1 + group());
    AL_EACH (box, 4) {
      const Corner at{2 * (piece.first_row + box / 2 * 64),
                      piece.first_token + 64 * int(group()) + box % 2 * kTmaOutTokens, 0};
      if (is_leader()) store_box(p_.out_map, at, boxes + box * kBoxBytes);
    }
  }

  template <bool Swapped>
  AL_DEVICE void write_any(const Piece& piece) {
    constexpr int kPitch = kRows + kSumsPadding, kCount = kDrainedTokens / 2;
    AL_NO_UNROLL
    for (int first = 0; first < piece.tokens; first += kDrainedTokens) {
      float* buffer = shared_.results.sums[buffer_++ % 2];
      if (Swapped && row(0) - first < kDrainedTokens) {
        AL_EACH (i, kSums) buffer[(row(i) - first) * kPitch + token(i)] = sums_[i];
      }
      AL_EACH (part, Swapped ? 0 : kSums / kCount) {
        if (first != part * kDrainedTokens) continue;
        AL_EACH (i, kCount) buffer[token(i) * kPitch + row(i)] = sums_[part * kCount + i];
      }
      meet<kGroups * kGroup>(6);
      drain<kRows, kGroups * kGroup>(p_, piece, buffer, first, kDrainedTokens, al::thread_x());
    }
  }

  const TileParams& p_;
  Shared& shared_;
  u32 wave_, buffer_ = 0;
  Turn turn_;
  float sums_[kSums];
};

AL_DEVICE void run(const TileParams& p) {
  static_assert(kTokens == 16 || kTokens % 32 == 0);
  AL_SHARED Shared memory;
  Shared& shared = pinned(memory);
  const u32 wave = uniform(al::thread_x() / al::kWave);
  if (const int slot = al::thread_x(); slot < kStages) {
    shared.full[slot].start(1 + (kStagesScales && !swaps(p)) * al::kWave);
    shared.empty[slot].start(kMultiplyingWaves << p.paired());
    publish_barriers();
  } else if (wave == kMultiplyingWaves && elected()) {
    prefetch_map(p.x_boxes.map_from(0));
    if (p.has_out_map) prefetch_map(p.out_map);
    prefetch_map(p.weight_boxes.whole);
  }
  al::barrier();
  if (p.paired()) al::cluster_meet();
  if (p.sorted.batches || wave < kMultiplyingWaves) al::wait_for_inputs();

  if (wave >= kMultiplyingWaves) {
    if constexpr (kTile.hands_registers()) shrink_registers<kGroups == 2 ? 40 : 32>();
    if (wave == kMultiplyingWaves && elected())
      p.pairs ? load_operands<true>(p, shared) : load_operands<false>(p, shared);
    if (kStagesScales && !swaps(p) && wave == kMultiplyingWaves + 1) load_scales(p, shared);
  } else {
    if constexpr (kTile.hands_registers()) grow_registers<kGroups == 2 ? 232 : 160>();
    Multiplier(p, shared, wave).run();
  }
}

}  // namespace
}  // namespace gemm
