// The routing of a few slots. One kernel unit of a module includes this.
#pragma once

#include "routing.h"

// One block. Groups are in the order of their expert's first slot, and then of their own. Each slot counts its way to
// its place, with no atomics, so the groups are the same in every run.
AL_KERNEL(experts_route, p) {
  using namespace experts;
  constexpr u32 kMember = 1 << 30;  // marks a key that does not lead a group
  AL_SHARED i32 chosen[kMostSlots];
  AL_SHARED u32 keys[kMostSlots], left[kMostSlots];
  al::wait_for_inputs();
  for (int s = al::thread_x(); s < p.slots; s += kThreads) chosen[s] = expert_of(p.choices, s);
  for (int g = al::thread_x(); g < p.group_count; g += kThreads) p.groups[g].expert = -1;
  al::barrier();
  for (int s = al::thread_x(); s < p.slots; s += kThreads) {
    const int expert = chosen[s];
    int first = s, rank = 0, total = 0;
    for (int other = 0; other < p.slots; ++other) {
      const bool same = chosen[other] == expert;
      first = al::min(first, same ? other : s), rank += same & (other < s), total += same;
    }
    keys[s] = (first * kMostSlots + rank) | (expert < 0 || rank % p.group_slots ? kMember : 0);
    left[s] = total - rank;
  }
  al::barrier();
  for (int s = al::thread_x(); s < p.slots; s += kThreads) {
    if (chosen[s] < 0) continue;
    const u32 place = keys[s] % kMostSlots % p.group_slots, leader = keys[s] % kMember - place;
    int number = 0;
    for (int other = 0; other < p.slots; ++other) number += keys[other] < leader;
    Group& group = p.groups[number];
    group.slots[place] = s;
    if (left[s] > 1 && int(place) + 1 < p.group_slots) continue;
    group.expert = chosen[s], group.count = place + 1;
    for (int i = place + 1; i < kGroupSlots; ++i) group.slots[i] = s;
  }
}
