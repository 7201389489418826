// Joins the splits of each row, in a fixed order. Each thread_y() has a row.
#define AL_RESIDENT_BLOCKS 2
#include "results.h"

AL_KERNEL(attention_merge, p) {
  using namespace attention;
  constexpr int N = al::kGpu ? 4 : al::kSimdFloats, kStep = kMergeLanes * N;
  alignas(16) AL_SHARED float all_totals[kMergeThreads / kMergeLanes][kPartial];
  const u32 heads = p.cache.heads * p.group, own = al::block_x() * al::threads_y() + al::thread_y();
  const u32 row = al::min(own, p.owners * heads - 1), owner = row / heads, head = row % heads;
  const u32 parts = u32(al::threads_x()) / kMergeLanes, part = u32(al::thread_x()) / kMergeLanes,
            first = u32(al::thread_x()) % kMergeLanes * N;
  al::wait_for_inputs();
  // No block has written the share of a sequence with no query.
  Share share = p.spares ? share_at(p, owner, head) : Share{};
  share.first = al::min(share.first, p.spares), share.count = al::min(share.count, p.spares - share.first);
  const u32 splits = p.splits + share.count;
  const int sequence = owner - 1, token = p.splits > 1 ? owner : first_token_of(p, sequence);
  const bool merges =
      splits > 1 && own == row && (p.splits > 1 || (is_sequence(p, sequence) && queries_of(p, sequence) == 1));
  float (*totals)[kPartial] = all_totals + al::thread_y() * parts;
  for (int channel = first; merges && part < parts && channel < D; channel += kStep) {
    auto total = Partial<N>::none();
    for (u32 split = part; split < splits; split += kMergeLoads * parts) {
      Partial<N> loaded[kMergeLoads];
      AL_EACH (i, kMergeLoads)
        loaded[i] =
            Partial<N>::load(partial_at(p, owner, head, al::min(split + i * parts, splits - 1), share), channel);
      AL_EACH (i, kMergeLoads) {
        loaded[i].exponent += split + i * parts < splits ? 0 : kMasked;  // with a branch, the loads would not overlap
        total.add(loaded[i]);
      }
    }
    total.store(totals[part], channel);
  }
  al::barrier();
  for (int channel = first; merges && part == 0 && channel < D; channel += kStep) {
    auto total = Partial<N>::none();
    for (u32 i = 0; i < parts; ++i) total.add(Partial<N>::load(totals[i], channel));
    write_result(p, token, head, channel == 0, total.exponent, total.divisor, total.at(channel));
  }
}
