// What expert kernels share: the routing of slots to experts, and the weighted sum.
//
// A slot is one of a token's top_k choices: slot s belongs to token s / top_k.
#pragma once

#include "../products/table.h"

namespace experts {

using al::i32;
using al::i64;
using al::u32;
using products::Table;

constexpr int kMostSlots = 512, kGroupSlots = 16, kThreads = al::block_size(256);

struct Choices {
  Table ids;  // int32 or int64
  int experts, top_k;
};

// Slots that chose one expert. Entries past `count` repeat the last.
struct Group {
  i32 expert;  // -1 if the group is not needed
  i32 count;
  i32 slots[kGroupSlots];
};

struct RouteParams {
  Choices choices;
  Group* groups;
  int slots, group_slots, group_count;
};

struct CombineParams {
  Choices choices;
  Table weights, out;     // T or fp32
  const float* partials;  // [slots, partial_pitch(hidden)]
  int hidden;
  const i32* places = nullptr;  // the row of each slot that names an expert; if null, its own number
};

constexpr int kCombineColumns = 512, kCombineThreads = al::block_size(128);  // of a block

constexpr int partial_pitch(int hidden) { return (hidden + 15) / 16 * 16; }

// Each expert's last group may be short.
constexpr int most_groups(int slots, int experts, int group_slots) {
  return al::min(slots, al::min(slots, experts) + slots / group_slots);
}

#ifdef AL_KERNEL_PASS

// -1 for an id that names no expert.
AL_DEVICE int expert_of(const Choices& choices, int token, int choice) {
  const Table& ids = choices.ids;
  const i64 at = token * ids.row + choice * ids.column;
  const i64 id = ids.wide ? static_cast<const i64*>(ids.data)[at] : static_cast<const i32*>(ids.data)[at];
  return id >= 0 && id < choices.experts ? int(id) : -1;
}

AL_DEVICE int expert_of(const Choices& choices, u32 slot) {
  return expert_of(choices, slot / choices.top_k, slot % choices.top_k);
}

#endif

}  // namespace experts

AL_DECLARE_KERNEL(experts_route, experts::RouteParams, experts::kThreads);
AL_DECLARE_KERNEL(experts_combine, experts::CombineParams, experts::kCombineThreads);

#ifndef AL_KERNEL_PASS

namespace experts {

inline al_status combine(const CombineParams& p, int tokens, al_stream stream) {
  al::Grid grid{al::ceil_div(p.hidden, kCombineColumns), kCombineThreads, tokens};
  grid.early_start = true, grid.bytes = i64(tokens) * p.choices.top_k * p.hidden * 4;
  return al::launch(experts_combine, grid, stream, p);
}

}  // namespace experts

#endif
