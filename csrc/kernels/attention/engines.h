// The two ways in which a wave multiplies a tile of 32 tokens. In both, a lane gets the scores of some rows for the
// same kLaneTokens tokens whose values it loads, so probabilities never leave their registers.
//
//   kLaneRows, row(i); token(n)           those rows and tokens; token(n) - token(0) is step(n) in every lane
//   kTileRows, kLaneTileRows              the rows of one instruction, and how many of them a lane has
//   kKeyLanes, key_lane()                 the lanes that share a key
//   kKeyTokens, first_key(), key_step(c)  the keys that this lane loads
//   kValueLanes, value_lane()             the lanes that share a value
//   kKeyWidth, kValueWidth                the channels in a lane's run of each
//   kParts, part()                        results that a wave keeps apart for each row
//   kSums, sum_lane(e)                    for each row and channel of a run, a lane has the sums of these value lanes
#pragma once

#include <al/matrix.h>

#include "runs.h"

namespace attention {

template <int Rows, int Channels, bool Aligned>
struct MatrixEngine {
  static constexpr int kTiles = Rows / al::matrix::kRows, kLaneTileRows = al::matrix::kLaneRows,
                       kLaneRows = kTiles * kLaneTileRows;
  static constexpr int kTileRows = al::matrix::kRows;
  static constexpr int kKeyLanes = al::matrix::kDepthLanes, kValueLanes = al::matrix::kColumns,
                       kSums = al::matrix::kLaneSums;
  static constexpr int kKeyTokens = kTileTokens / kValueLanes, kLaneTokens = kKeyTokens * kSums, kParts = 1;
  static constexpr int kKeyWidth = kRunWidth<kKeyLanes, Aligned>,
                       kValueWidth = al::min(kRunWidth<kValueLanes, Aligned>, Channels / kValueLanes);
  static constexpr int kStepPairs = 4 * al::matrix::kLanePacks;  // of a key, that one step takes from each lane

  static AL_DEVICE int row(int i) { return i / kLaneTileRows * al::matrix::kRows + al::matrix::row(i % kLaneTileRows); }
  static constexpr int step(int n) { return n / kSums * kValueLanes + n % kSums; }
  static constexpr int key_step(int c) { return c * kValueLanes; }
  static AL_DEVICE int token(int n) { return al::matrix::sum_column(0) + step(n); }
  static AL_DEVICE int first_key() { return al::matrix::column(0); }
  static AL_DEVICE int key_lane() { return al::matrix::depth_lane(); }
  static AL_DEVICE int value_lane() { return al::matrix::column(0); }
  static AL_DEVICE int sum_lane(int e) { return al::matrix::sum_column(e); }
  static AL_DEVICE int part() { return 0; }
  static AL_DEVICE bool leads() { return key_lane() == 0; }

  template <class Op>
  static AL_DEVICE float over_tokens(Op op, float value) {
    return al::matrix::row_reduce(op, value);
  }
  static AL_DEVICE float complete(float score) { return score; }

  // Adds each row's pairs times a column's.
  template <int Pairs>
  static AL_DEVICE void multiply(float (&sums)[kLaneRows][kSums], const u32 (&rows)[kLaneRows][Pairs],
                                 const u32 (&column)[Pairs]) {
    using Operands = al::Elements<al::matrix::A<Half>, kTiles>;
    const auto a = al::bit_cast<Operands>(rows);
    auto total = al::bit_cast<al::Elements<al::matrix::Sums, kTiles>>(sums);
    AL_EACH (t, kTiles) al::matrix::multiply(total.at[t], a.at[t], al::bit_cast<al::matrix::B<Half>>(column));
    AL_EACH (i, kLaneRows)
      AL_EACH (e, kSums) sums[i][e] = total.at[i / kLaneTileRows].at[i % kLaneTileRows][e];
  }
};

// Eight neighbouring lanes share a token.
template <int Rows>
struct DotEngine {
  static constexpr int kKeyWidth = kRunWidth<8, false>, kValueWidth = kKeyWidth;
  static constexpr int kLaneRows = Rows, kTileRows = 1, kLaneTileRows = 1, kKeyLanes = 8, kValueLanes = 8, kSums = 1,
                       kParts = al::kWave / 8;
  static constexpr int kLaneTokens = kTileTokens / kParts, kKeyTokens = kLaneTokens, kStepPairs = kKeyWidth / 2;

  static AL_DEVICE int row(int i) { return i; }
  static AL_DEVICE int part() { return al::matrix::lane() / 8; }
  static constexpr int step(int n) { return n * kParts; }
  static constexpr int key_step(int c) { return step(c); }
  static AL_DEVICE int token(int n) { return part() + step(n); }
  static AL_DEVICE int first_key() { return part(); }
  static AL_DEVICE int key_lane() { return al::matrix::lane() % 8; }
  static AL_DEVICE int value_lane() { return key_lane(); }
  static AL_DEVICE int sum_lane(int) { return key_lane(); }
  static AL_DEVICE bool leads() { return key_lane() == 0; }

  template <class Op>
  static AL_DEVICE float over_tokens(Op, float value) {
    return value;
  }
  static AL_DEVICE float complete(float score) { return al::wave_reduce(al::Sum{}, score, 8); }

  template <int Pairs>
  static AL_DEVICE void multiply(float (&sums)[Rows][1], const u32 (&rows)[Rows][Pairs], const u32 (&column)[Pairs]) {
    using Pair = al::Pack<Half, 2>;
    AL_EACH (pair, Pairs)
      AL_EACH (i, Rows)
        sums[i][0] = al::dot(sums[i][0], al::bit_cast<Pair>(rows[i][pair]), al::bit_cast<Pair>(column[pair]));
  }
};

}  // namespace attention
