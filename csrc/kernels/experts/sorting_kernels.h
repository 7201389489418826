// The kernels that sorting.h declares. One kernel unit of a module includes this.
//
// A block looks at every slot for one expert. There are no atomics, so each run gives the same order.
#pragma once

#include "sorting.h"

namespace experts {

// Calls visit(slot) for this thread's slots that chose this block's expert.
template <class Visit>
AL_DEVICE void each_own_slot(const SortParams& p, Visit visit) {
  constexpr int kAtOnce = al::kGpu ? 8 : 1;
  AL_NO_UNROLL
  for (int first = al::thread_x(); first < p.slots; first += kAtOnce * kThreads) {
    int chosen[kAtOnce];
    AL_EACH (i, kAtOnce) chosen[i] = expert_of(p.choices, al::min(first + i * kThreads, p.slots - 1));
    AL_EACH (i, kAtOnce) {
      if (chosen[i] == al::block_x() && first + i * kThreads < p.slots) visit(first + i * kThreads);
    }
  }
}

// Counts stay below 2^24, so fp32 holds them.
AL_DEVICE int block_sum(int count, al::ReduceScratch& scratch) {
  return int(al::row_reduce(al::Sum{}, float(count), kThreads, scratch));
}

// Writes the batches of an expert's `count` slots from `first` on, and returns the number after the last.
AL_DEVICE int cut_batches(const Sorted& to, int first_batch, int expert, int first, int count, int batch_slots) {
  const int batches = u32(count + batch_slots - 1) / batch_slots;
  for (int i = al::thread_x(); i < batches; i += kThreads) {
    const int before = i * batch_slots, band = i / kBand * kBand;
    to.batches[first_batch + i] = {expert, first + before, al::min(count - before, batch_slots), first_batch + band,
                                   al::min(batches - band, kBand)};
  }
  for (int i = al::thread_x(); to.batch_of && i < count; i += kThreads)
    to.batch_of[first + i] = first_batch + i / batch_slots;
  return first_batch + batches;
}

}  // namespace experts

AL_KERNEL(experts_count, p) {
  using namespace experts;
  AL_SHARED al::ReduceScratch scratch;
  al::wait_for_inputs();
  int count = 0;
  each_own_slot(p, [&](int) { ++count; });
  count = block_sum(count, scratch);
  if (al::thread_x() == 0) p.counts[al::block_x()] = count;
}

AL_KERNEL(experts_sort, p) {
  using namespace experts;
  AL_SHARED al::ReduceScratch scratch[2];
  AL_SHARED i32 found[kThreads];
  const int expert = al::block_x(), thread = al::thread_x();
  al::wait_for_inputs();
  int own = 0, first = 0, first_batch = 0;
  each_own_slot(p, [&](int) { ++own; });
  found[thread] = own;
  for (int other = thread; other < expert; other += kThreads) {
    first += p.counts[other], first_batch += u32(p.counts[other] + p.batch_slots - 1) / p.batch_slots;
  }
  first = block_sum(first, scratch[0]), first_batch = block_sum(first_batch, scratch[1]);

  int place = first;
  for (int other = 0; other < thread; ++other) place += found[other];
  each_own_slot(p, [&](int slot) { p.sorted.places[slot] = place, p.sorted.slots[place++] = slot; });
  const int count = p.counts[expert], end = cut_batches(p.sorted, first_batch, expert, first, count, p.batch_slots);
  if (expert + 1 < p.choices.experts) return;
  for (int i = first + count + thread; i < p.slots; i += kThreads) p.sorted.slots[i] = -1;
  if (thread == 0) *p.sorted.batch_count = end;
}
