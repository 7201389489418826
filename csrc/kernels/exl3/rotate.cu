// The step before a product. block_x() counts rows and their parts, and block_y() the sides, unless a block takes all.
// Each part reads the whole row, and its own waves transform their spans.
#define AL_RESIDENT_BLOCKS 1
#include "schedule.h"
#include "spans.h"

namespace exl3 {
namespace {

using Own = Span<kRotateLanes, 8>;

// What `batch_of` holds for a row in no batch is left over from anything.
AL_DEVICE Note note_of(const Product& p, u32 row) {
  if (!p.batches) return {i32(row >> p.batch_log2), 0, i32(row % p.batch_rows()), 0};
  const u32 number = p.batch_of[row];
  if (number >= u32(*p.batch_count)) return {-1, 0, 0, 0};
  const experts::Batch& batch = p.batches[number];
  return {row - batch.first < u32(batch.count) ? i32(number) : -1, batch.expert, i32(row - batch.first), 0};
}

// Rotates one side's row, whose `k` inputs are followed by zeros.
AL_DEVICE void rotate(const RotateParams& p, const Row& x, int k, Note note, u32 row, u32 part, u32 side,
                      al::ReduceScratch& scratch) {
  const Product& product = p.product;
  const u32 padded = product.layers.k_spans() * kSpan, at_once = u32(al::threads_x()) / kRotateLanes * kSpan;
  const u32 own_span = u32(al::thread_x()) / kRotateLanes * kSpan;
  const f16* suh = product.layers.suh + (i64(note.expert) * product.layers.sides + side) * padded;
  Own own;
  const auto take = [&](u32 begun) AL_INLINE {
    Own::each([&](int v) AL_INLINE {
      const u32 column = begun + own_span + Own::column(v);
      const auto scales = al::load<Own::N>(suh + al::min(column, padded - Own::N));
      own.at[v] = x.read<Own::N>(column, k - column);
      if (p.silu) own.at[v] = al::silu(own.at[v]) * x.read<Own::N>(k + column, k - column);
      own.at[v] *= al::widen(scales);
    });
  };

  // A power of two brings the row's peak near 2^7. So its transform fits fp16, whatever the dtype of x. The last spans
  // that are read for that are the first to be transformed.
  Own::Floats peaks = {};
  int begun = -at_once;
  AL_NO_UNROLL
  do {
    take(begun += at_once);
    Own::each([&](int v) AL_INLINE { peaks = al::Peak{}(peaks, own.at[v]); });
  } while (begun + at_once < padded);
  const float peak = al::row_reduce(al::Peak{}, al::vector_reduce(al::Peak{}, peaks), al::threads_x(), scratch);
  const u32 exponent = al::max(al::bit_cast<u32>(peak) >> 23 & 255, 15u) - 7;
  note.factor = al::bit_cast<float>(exponent << 23) * (1.0f / kSpan);
  if (part == 0 && al::thread_x() == 0) product.notes[side * product.rows + row] = note;
  if (note.batch < 0 || (u32(al::thread_x()) / (4 * al::kWave) & ((1 << p.parts_log2) - 1)) != part) return;

  f16* to = product.rotated + al::u64(side * product.rows + row) * padded + own_span;
  AL_NO_UNROLL
  while (true) {
    Own::each([&](int v) AL_INLINE { own.at[v] *= al::bit_cast<float>((254 - exponent) << 23); });
    own.transform();
    Own::each([&](int v) AL_INLINE {
      const auto pairs = al::bit_cast<al::Elements<al::Pack<f16, 2>, Own::N / 2>>(al::narrow<f16>(own.at[v]));
      AL_EACH (i, Own::N / 2) {
        if (begun + own_span < padded)
          al::store(to + begun + operand_place(Own::column(v)) + operand_place(2 * i), pairs.at[i]);
      }
    });
    if ((begun -= at_once) < 0) return;
    take(begun);
  }
}

AL_DEVICE void run(const RotateParams& p) {
  AL_SHARED al::ReduceScratch scratch[2];
  const Layers& layers = p.product.layers;
  const u32 row = u32(al::block_x()) >> p.parts_log2, part = al::block_x() - (row << p.parts_log2);
  for (int column = al::thread_x() * 64; al::kPrefetches && !layers.formats && column < layers.k;
       column += al::threads_x() * 64)
    al::prefetch(layers.suh + column);
  al::wait_for_inputs();
  const int given = p.sources ? p.sources[row] : row, source = given < 0 ? p.x_rows : p.by_source.divide(given);
  const Note note = note_of(p.product, row);
  AL_NO_UNROLL
  for (int side = al::block_y(); side < al::block_y() + p.block_sides; ++side)
    rotate(al::reread(p), Row(p.x, source), source < p.x_rows ? layers.k : 0, note, row, part, side, scratch[side]);
}

}  // namespace
}  // namespace exl3

AL_KERNEL(exl3_rotate, p) { exl3::run(p); }
