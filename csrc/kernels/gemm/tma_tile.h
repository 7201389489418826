// The main loop on Hopper. One thread loads stages with the TMA, and warpgroups multiply them with wgmma, 64 rows each.
//
// The weight is wgmma's A, since only that may come from registers, where quantised values are widened.
#pragma once

#include "tma_stages.h"

namespace gemm {
namespace {

constexpr int kSums = kTokens / 2;
using Words = al::Vec<u32, 4>;

// What scales a stage's sums: the weight's rows alone; the tokens and one block of the weight; or tokens and rows.
enum Scaling { kByRows, kByBlocks, kByBoth };
constexpr bool kHasRoomForFactors = kTokens <= 128 && kGroups <= 2;

class Multiplier {
 public:
  AL_DEVICE Multiplier(const TileParams& p, Shared& shared, u32 wave) : p_(p), shared_(shared), wave_(wave) {}

  AL_DEVICE void run() {
    if (group() == 1) pass_turn();
    Piece piece;
    AL_NO_UNROLL
    for (Pieces pieces(p_); pieces.next(piece);) {
      const int stages = piece.end_stage - piece.first_stage;
      if constexpr (kKind == kW8a8) {
        if (!has_token_groups(p_)) {
          add_scaled<kByRows>(stages);
        } else if (kHasRoomForFactors && p_.weight.row_shift >= 4) {
          add_scaled<kByBlocks>(stages);
        } else {
          add_scaled<kByBoth>(stages);
        }
      } else if constexpr (kScaled) {
        add_scaled<kByRows>(stages);
      } else if (is_transposed(p_.weight.column)) {
        is_transposed(p_.x.column) ? add_dense<kMayTranspose, kMayTranspose>(stages)
                                   : add_dense<kMayTranspose, false>(stages);
      } else {
        add_dense<false, kMayTranspose>(stages);
      }
      if (piece.partial >= 0) {
        write_partial(piece);
      } else if (p_.has_out_map) {
        write_boxes(piece);
      } else {
        write_any(piece);
      }
    }
    if (group() == 0) take_turn();
    if (is_leader()) wait_for_stores<0>();
  }

 private:
  static AL_DEVICE u32 lane() { return u32(al::thread_x()) % al::kWave; }
  static AL_DEVICE bool is_leader() { return al::thread_x() % kGroup == 0; }
  AL_DEVICE u32 group() const { return wave_ / 4; }
  AL_DEVICE u32 row(int sum) const { return 16 * wave_ + lane() / 4 + sum / 2 % 2 * 8; }
  static AL_DEVICE u32 token(int sum) { return sum / 4 * 8 + lane() % 4 * 2 + sum % 2; }

  // wgmma's descriptors of a slot.
  struct Described {
    u32 weight, x;
  };

  AL_DEVICE Described describe(u32 slot) const {
    const u32 first = operand_at(al::shared_address(shared_.operands)) + uniform(slot) * (sizeof(Operands) / 16);
    return {first + group() * (64 * kWeightRowBytes / 16), first + u32(sizeof(Operands::weight) / 16)};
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
      const auto [a, b] = describe(turn_.slot);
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
  static constexpr bool kTakesTurns = kGroups == 2 && kScaled && kKind != kW8a8;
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
    const u32* scales = shared_.scales[turn_.slot].rows;
    const Landed landed{turn_.slot, {scales[row(0)], scales[row(2)]}};
    turn_.advance();
    return landed;
  }

  AL_DEVICE void start_multiplies(const Landed& stage, float (&parts)[kSums]) const {
    const Described at = describe(stage.slot);
    if constexpr (kKind == kW8a8) {
      begin_multiplies();
      AL_EACH (i, 4) Wide<kTokens>::multiply<u8>(parts, at.weight + 2 * i, at.x + 2 * i, i > 0);
    } else {
      Words a[8];
      AL_EACH (i, 8) a[i] = widened(shared_.operands[stage.slot].weight, i, stage.words);
      AL_EACH (i, 8) hold(a[i].at);
      take_turn();
      begin_multiplies();
      AL_EACH (i, 8) Wide<kTokens>::multiply<T>(parts, a[i], at.x + i / 4 * (kTokens * 8) + i % 4 * 2, i > 0);
    }
    end_multiplies();
    pass_turn();
  }

  AL_DEVICE float token_scale(u32 slot, int sum) const {
    return al::arch::load<al::Vec<float, 2>>(shared_.scales[slot].tokens + token(sum & ~1))[sum % 2];
  }

  // Each stage is summed apart, and then scaled. What need not wait for its sums is done while they are made.
  template <Scaling How>
  AL_DEVICE void add_scaled(int stages) {
    AL_EACH (i, kSums) sums_[i] = 0;
    constexpr bool kAhead = kTile.resident < 3;  // else registers are short
    Landed next = await_stage();
    AL_NO_UNROLL
    for (int left = stages - 1; left >= 0; --left) {
      const Landed stage = next;
      float parts[kSums], factors[kSums / 2];
      start_multiplies(stage, parts);
      if constexpr (How == kByBlocks) {
        al::issue_loads();  // or these would delay the last multiply
        AL_EACH (i, kSums / 2) factors[i] = token_scale(stage.slot, i / 2 * 4 + i % 2) * stage.scale(0);
        hold(factors);
      }
      if (kAhead && left > 0) next = await_stage();
      wait_for_multiplies<0>();
      hold(parts);
      if (How == kByBlocks || (How == kByRows && (left > 0 || kKind != kW8a8))) release(stage.slot);
      AL_EACH (i, kSums) {
        sums_[i] += How == kByBlocks ? parts[i] * factors[i / 4 * 2 + i % 2]
                    : How == kByRows ? parts[i] * stage.scale(i)
                                     : parts[i] * token_scale(stage.slot, i) * stage.scale(i);
      }
      if (How == kByBoth) release_scales(stage.slot);
      if (!kAhead && left > 0) next = await_stage();
    }
    if constexpr (How == kByRows && kKind == kW8a8) {
      AL_EACH (i, kSums) sums_[i] *= token_scale(next.slot, i);
      release_scales(next.slot);
    }
  }

  AL_DEVICE void release_scales(u32 slot) const {
    al::issue_loads();  // every lane has read them
    release(slot);
  }

  AL_DEVICE void write_partial(const Piece& piece) const {
    float* to = piece.partial_sums(p_) + token(0) * kRows + row(0);
    AL_EACH (i, kSums) to[(i / 4 * 8 + i % 2) * kRows + i / 2 % 2 * 8] = sums_[i];
  }

  // The usual result: 16-bit, with at most a bias for each output. The TMA writes it while the next tile is multiplied.
  AL_DEVICE void write_boxes(const Piece& piece) {
    if (p_.bias.data) {
      const float bias[] = {experts::read<T>(p_.bias, 0, piece.row(p_, row(0))),
                            experts::read<T>(p_.bias, 0, piece.row(p_, row(2)))};
      AL_EACH (i, kSums) sums_[i] += bias[i / 2 % 2];
    }
    const u32 place = (lane() / 16 * 8 + lane() % 8) * 128 + ((wave_ % 4 * 2 + lane() / 8 % 2) ^ lane() % 8) * 16;
    AL_EACH (box, al::ceil_div(kTokens, kTmaOutTokens)) {
      u8* buffer = shared_.results.boxes[group()][buffer_ ^= 1];
      AL_EACH (part, al::min(kTmaOutTokens, kTokens - box * kTmaOutTokens) / 16) {
        al::Vec<float, 8> values;
        AL_EACH (i, 8) values[i] = sums_[box * kTmaOutTokens / 2 + 8 * part + i];
        store_transposed(buffer + part * 16 * 128 + place, al::narrow<T>(values).image);
      }
      publish_stores();
      if (is_leader()) wait_for_stores<0>();  // which frees the other buffer for the next box
      meet<kGroup>(1 + group());
      if (is_leader()) {
        store_box(p_.out_map, {2 * (piece.first_row + 64 * int(group())), piece.first_token + box * kTmaOutTokens, 0},
                  buffer);
      }
    }
  }

  AL_DEVICE void write_any(const Piece& piece) {
    constexpr int kPitch = kRows + kSumsPadding, kCount = kDrainedTokens / 2;
    AL_NO_UNROLL
    for (int first = 0; first < piece.tokens; first += kDrainedTokens) {
      float* buffer = shared_.results.sums[buffer_ ^= 1];
      AL_EACH (part, kSums / kCount) {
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
    shared.full[slot].start(1 + kScaled * al::kWave);
    shared.empty[slot].start(kMultiplyingWaves << p.paired());
    publish_barriers();
  } else if (wave == kMultiplyingWaves && elected()) {
    prefetch_map(p.x_boxes.map_from(0));
    if (p.has_out_map) prefetch_map(p.out_map);
    prefetch_map(p.weight_boxes.whole);
  }
  p.paired() ? al::cluster_barrier() : al::barrier();
  if (p.sorted.batches || wave < kMultiplyingWaves) al::wait_for_inputs();

  if (wave >= kMultiplyingWaves) {
    if constexpr (kTile.hands_registers()) shrink_registers<kGroups == 2 ? 40 : 32>();
    if (wave == kMultiplyingWaves && elected())
      p.pairs ? load_operands<true>(p, shared) : load_operands<false>(p, shared);
    if (kScaled && wave == kMultiplyingWaves + 1) load_scales(p, shared);
  } else {
    if constexpr (kTile.hands_registers()) grow_registers<kGroups == 2 ? 232 : 160>();
    Multiplier(p, shared, wave).run();
  }
}

}  // namespace
}  // namespace gemm
