// The routing of slots, and of rows that the caller has sorted.
#include "../experts/sorting_kernels.h"
#include "params.h"

// block_x() is the expert. Wrong bounds may give too many batches, or ones that overlap, but no row outside the call's.
AL_KERNEL(exl3_cut, p) {
  using namespace experts;
  AL_SHARED al::ReduceScratch scratch;
  al::wait_for_inputs();
  const auto first_of = [&](int expert) {
    return int(al::min<i64>(al::max<i64>(i64(p.bounds[expert]) - p.first, 0), p.rows));
  };
  const auto count_of = [&](int expert) { return al::max(first_of(expert + 1) - first_of(expert), 0); };
  const int expert = al::block_x();
  int first_batch = 0;
  for (int other = al::thread_x(); other < expert; other += kThreads)
    first_batch = al::min<int>(first_batch + u32(count_of(other) + p.batch_rows - 1) / p.batch_rows, p.most_batches);
  first_batch = al::min(block_sum(first_batch, scratch), p.most_batches);
  const int count = al::min(count_of(expert), (p.most_batches - first_batch) * p.batch_rows);
  const int end = cut_batches(p.sorted, first_batch, expert, first_of(expert), count, p.batch_rows);
  if (expert + 1 == p.experts && al::thread_x() == 0) *p.sorted.batch_count = end;
}
