// The routing of many slots: they are sorted by expert, and cut into batches that each have one.
#pragma once

#include "routing.h"

namespace experts {

constexpr int kBand = 8;

struct Batch {
  i32 expert, first, count;  // `first` is a place in the sorted slots
  i32 band_first, band;      // the run of up to kBand batches of its expert that it is in
};

struct Sorted {
  i32* slots;   // those that name no expert are left out, and -1 fills the end
  i32* places;  // of each slot among those, if it has one
  Batch* batches;
  i32* batch_count;
  i32* batch_of = nullptr;  // each sorted slot, if wanted
};

struct SortParams {
  Choices choices;
  int slots, batch_slots;
  i32* counts;  // of each expert
  Sorted sorted;
};

}  // namespace experts

AL_DECLARE_KERNEL(experts_count, experts::SortParams, experts::kThreads);
AL_DECLARE_KERNEL(experts_sort, experts::SortParams, experts::kThreads);

#ifndef AL_KERNEL_PASS

namespace experts {

inline al_status sort(const SortParams& p, al_stream stream) {
  al::Grid grid{al::max(p.choices.experts, 1), kThreads};
  grid.early_start = true, grid.bytes = grid.blocks_x * p.slots * 4;
  const al_status status = al::launch(experts_count, grid, stream, p);
  return status ? status : al::launch(experts_sort, grid, stream, p);
}

}  // namespace experts

#endif
