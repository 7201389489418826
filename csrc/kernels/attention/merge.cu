// Joins the splits of each row, in a fixed order. block_x() is the row.
#include "work.h"

AL_KERNEL(attention_merge, p) {
  using namespace attention;
  constexpr int N = al::kGpu ? 4 : al::kSimdFloats, kLanes = D / N, kParts = al::kGpu ? kMergeThreads / kLanes : 1;
  alignas(16) AL_SHARED float parts[kParts][kPartial];
  const float* row = p.partials + i64(al::block_x()) * p.splits * kPartial;
  const u32 heads = p.cache.heads * p.group, part = u32(al::thread_x()) / kLanes,
            first = u32(al::thread_x()) % kLanes * N;
  const int step = al::kGpu ? D : N;
  al::wait_for_inputs();
  for (int channel = first; part < kParts && channel < D; channel += step) {
    auto total = Partial<N>::none();
    for (u32 split = part; split < p.splits; split += kParts)
      total.add(Partial<N>::load(row + split * kPartial, channel));
    total.store(parts[part], channel);
  }
  al::barrier();
  for (int channel = first; part == 0 && channel < D; channel += step) {
    auto total = Partial<N>::none();
    AL_EACH (i, kParts) total.add(Partial<N>::load(parts[i], channel));
    write_result(p, al::block_x() / heads, al::block_x() % heads, channel, total);
  }
}
