// The shared memory of a Hopper tile, and the waves that fill it.
#pragma once

#include <al/arch/hopper.h>

#include "pieces.h"

namespace gemm {
namespace {

using namespace al::hopper;

constexpr Tile kTile{AL_TILE_CASE, AL_TILE_FIELDS};
constexpr int kRows = kTile.rows, kTokens = kTile.tokens, kDepth = kKind == kDense ? 64 : 128;
constexpr int kGroups = kRows / 64, kMultiplyingWaves = 4 * kGroups;
constexpr bool kStagesScales = kKind == kW8a8 ? kTile.for_case == kTmaGroups : kScaled;
constexpr bool kTokenScales = kTile.for_case == kTmaGroups && kKind == kW8a8;
constexpr int kRowScales = kTile.for_case == kTmaGroups && kKind == kInt4 ? 4 : 1;  // in a stage
constexpr bool kMayTranspose = kTile.for_case == kTmaTransposed;
static_assert(kKind != kFloat32 && kRows <= 192 && kTile.wave_rows == 16 && kTile.wave_tokens == kTokens &&
                  kTile.depth() == kDepth,
              "a TMA tile has up to 192 rows, 16 for each wave, and 128 bytes; or 256 if only the weight is quantised");
static_assert(kTile.for_case != kTmaGroups || kKind == kW8a8 || kKind == kInt4,
              "tma_groups is for fp8 on both sides, and for int4");
static_assert(!kMayTranspose || (kKind == kDense && kRows == 128 && kTokens % 64 == 0),
              "only 16-bit boxes of 64 x 64 can be transposed");

constexpr int kWeightRowBytes = kKind == kInt4 ? 64 : 128, kHalf = kRows / 2;

struct Operands {
  u8 weight[kRows * kWeightRowBytes];
  u8 x[kTile.bytes / 128][kTokens * 128];
};

struct Scales {
  u32 rows[kStagesScales ? kRowScales * kRows : 2];
  float tokens[kTokenScales ? kTokens : 2];
};

// The results leave through a few buffers in turn: as boxes of 16-bit values for each warpgroup, or as sums to drain.
constexpr int kDrainedTokens = kTokens > 64 ? 32 : 16, kOutBoxes = kTokens > 64 ? 4 : 2;
union Results {
  u8 boxes[kGroups][kOutBoxes][kTmaOutTokens * 128];
  float sums[2][kDrainedTokens * (kRows + kSumsPadding)];
};

// A multiprocessor has 228 KiB, and the system takes 1 KiB of each block's share.
constexpr int kStages = al::min<int>(16, ((228 / kTile.resident - 1) * 1024 - sizeof(Results)) /
                                             (sizeof(Operands) + sizeof(Scales) + 2 * sizeof(Barrier)));

static_assert(kStages >= 2, "a stage is released only once the next has arrived: lower tile.resident");

struct alignas(1024) Shared {
  Operands operands[kStages];
  Results results;
  Scales scales[kStages];
  Barrier full[kStages], empty[kStages];
};

using Turn = al::hopper::Turn<kStages>;

// Shared memory has little time for loads beside wgmma's, and a lane would need the scale of every fourth token. So
// where the weight's rows share theirs, a square tile swaps the operands: x is A, and a lane reads its two tokens'
// scales itself.
constexpr bool kMaySwap = kTokenScales && kRows == 128 && kTokens == 128;
AL_DEVICE bool swaps(const Params& p) { return kMaySwap && (p.weight.row_shift >= 7 || p.weight.scale_row == 0); }

AL_DEVICE bool is_transposed(i64 column_stride) { return kMayTranspose && column_stride != 1; }

AL_DEVICE Corner weight_corner(const Params& p, const Piece& piece, int stage, int row) {
  if (is_transposed(p.weight.column)) return {2 * row, stage * kDepth, piece.expert};
  return {stage * kWeightRowBytes, row, piece.expert};
}

// Calls fill(stage, slot) for each stage of a piece, once that slot is free.
template <class Fill>
AL_DEVICE void each_free_slot(const Piece& piece, Shared& shared, Turn& turn, Fill fill) {
  al::wait_for_inputs();  // as late as can be
  AL_NO_UNROLL
  for (int stage = piece.first_stage; stage < piece.end_stage; ++stage, turn.advance()) {
    shared.empty[turn.slot].wait(turn.parity ^ 1);
    fill(stage, turn.slot);
  }
}

// By one thread. Rows past the end of an operand stay as they were: only results that are not kept depend on them.
template <bool Pairs, bool Once>
AL_DEVICE void load_operands(const TileParams& p, Shared& shared) {
  const int own = Pairs ? al::block_x() % 2 * kHalf : 0;
  const Boxes &weight = p.weight_boxes, &x = p.x_boxes;
  Turn turn;
  Piece piece;
  for (Pieces pieces(p); pieces.next(piece);) {
    const int rows[] = {piece.unclamped_row(p, own), piece.unclamped_row(p, kHalf - own)}, token = piece.first_token;
    const int counts[] = {weight.rows_from(rows[0]), p.halves_weight() * weight.rows_from(rows[1]), x.rows_from(token)};
    const u32 bytes = (counts[0] + counts[1]) * kWeightRowBytes + counts[2] * kTile.bytes;
    const al::TensorMap* maps[] = {&weight.map_from(rows[0]), &weight.map_from(rows[1]), &x.map_from(token)};
    each_free_slot(piece, shared, turn, [&](int stage, u32 slot) {
      Operands& to = shared.operands[slot];
      Barrier& full = shared.full[slot];
      full.arrive_expecting(bytes);
      AL_EACH (i, 2 - Pairs) {
        u8* place = to.weight + (i ? kHalf : own) * kWeightRowBytes;
        if (counts[i]) load_box<Pairs, Once>(place, *maps[i], weight_corner(p, piece, stage, rows[i]), full);
      }
      if (is_transposed(p.x.column)) {
        AL_EACH (box, kTokens / 64)
          load_box<false>(to.x[0] + box * 8192, x.whole, {2 * (token + 64 * box), stage * kDepth, 0}, full);
      } else if (counts[2]) {
        AL_EACH (part, kTile.bytes / 128)
          load_box<false>(to.x[part], *maps[2], {stage * kTile.bytes + part * 128, token, 0}, full);
      }
    });
  }
  // A block must not end while the other may yet arrive at its barriers.
  for (int i = 0; Pairs && i < kStages; ++i, turn.advance()) shared.empty[turn.slot].wait(turn.parity ^ 1);
}

// Weights that one round of blocks reads, and no later one, must not push x out of L2.
template <bool Pairs>
AL_DEVICE void load_operands(const TileParams& p, Shared& shared) {
  const bool once = p.band <= 4 && (p.sorted.batches || p.band == p.token_tiles);
  once ? load_operands<Pairs, true>(p, shared) : load_operands<Pairs, false>(p, shared);
}

// By one wave.
AL_DEVICE void load_scales(const Params& p, Shared& shared) {
  constexpr int kRowPasses = kRows / al::kWave, kTokenPasses = kKind == kW8a8 ? al::ceil_div(kTokens, al::kWave) : 0;
  const int lane = al::thread_x() % al::kWave;
  Turn turn;
  Piece piece;
  for (Pieces pieces(p); pieces.next(piece);) {
    const u32* first = weight_scales(p, piece.expert, 0);
    i32 rows[kRowPasses];
    AL_EACH (i, kRowPasses) rows[i] = scale_offset(p, piece.row(p, i * al::kWave + lane));
    each_free_slot(piece, shared, turn, [&](int stage, u32 slot) {
      Scales& to = shared.scales[slot];
      AL_EACH (part, kRowScales) {
        const int column = part ? al::min(stage * kDepth + 32 * part, p.k - 1) : stage * kDepth;
        const i32 group = (column >> p.weight.column_shift) * i32(p.weight.scale_column);
        AL_EACH (i, kRowPasses) copy_word(to.rows + part * kRows + i * al::kWave + lane, first + (rows[i] + group));
      }
      if (kKind == kW8a8) {
        const float* from =
            static_cast<const float*>(p.x.scale) + (stage * kDepth >> p.x.column_shift) * p.x.scale_column;
        AL_EACH (i, kTokenPasses) {
          const int t = i * al::kWave + lane;
          if (t < kTokens) copy_word(to.tokens + t, from + piece.token(t) * i32(p.x.scale_row));
        }
      }
      shared.full[slot].arrive_after_copies();
    });
  }
  al::wait_for_copies<0>();
}

}  // namespace
}  // namespace gemm
