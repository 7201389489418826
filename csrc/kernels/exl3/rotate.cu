// The step before a product. block_x() counts rows and their parts, and block_y() is the side.
#define AL_RESIDENT_BLOCKS 1
#include "schedule.h"
#include "spans.h"

namespace exl3 {
namespace {

using Own = Span<kRotateLanes>;

AL_DEVICE Note note_of(const Product& p, int row, al::ReduceScratch& scratch) {
  if (!p.batches) return {row / p.batch_rows, 0, row % p.batch_rows, 0};
  const int count = *p.batch_count;
  int number = -1;
  if constexpr (al::kGpu) {  // in one round of loads
    float before = 0;
    for (int i = al::thread_x(); i < count; i += al::threads_x()) before += p.batches[i].first <= row;
    number += al::wave_wide(al::row_reduce(al::Sum{}, before, al::threads_x(), scratch));
  } else {
    for (int step = 1 << 14; step; step /= 2) number += number + step < count && p.batches[number + step].first <= row ? step : 0;
  }
  if (number < 0) return {-1, 0, 0, 0};
  const experts::Batch& batch = p.batches[number];
  return {u32(row - batch.first) < u32(batch.count) ? number : -1, batch.expert, row - batch.first, 0};
}

// -1 if the row has none.
AL_DEVICE int source_of(const RotateParams& p, int row) {
  const int source = p.sources ? p.sources[row] : row;
  return source >= 0 && source / p.per_source < p.x_rows ? source / p.per_source : -1;
}

AL_DEVICE void rotate(const RotateParams& p) {
  AL_SHARED al::ReduceScratch scratch[2];
  const Product& product = p.product;
  const int row = u32(al::block_x()) / p.parts, part = al::block_x() - row * p.parts, side = al::block_y();
  const int k = product.layers.k, padded = product.layers.k_spans() * kSpan, source = source_of(p, row);
  Note note = note_of(product, row, scratch[0]);
  const f16* suh = product.layers.suh + (i64(note.expert) * product.layers.sides + side) * padded;
  const auto scaled = [&](int column) AL_INLINE {
    const int count = source < 0 ? 0 : k - column;
    const auto scales = al::load<Own::N>(suh + column);
    auto values = read<Own::N>(p.x, source, column, count);
    if (p.silu) values = al::silu(values) * read<Own::N>(p.x, source, k + column, count);
    return values * al::widen(scales);
  };

  // A power of two brings the row's peak to 2^10 or a little more. So its transform fits fp16, whatever the dtype of x.
  Own::Floats peaks = {};
  AL_NO_UNROLL
  for (int column = al::thread_x() * Own::N; note.batch >= 0 && column < k; column += al::threads_x() * Own::N)
    peaks = al::Peak{}(peaks, scaled(column));
  const float peak = al::row_reduce(al::Peak{}, al::vector_reduce(al::Peak{}, peaks), al::threads_x(), scratch[1]);
  const u32 exponent = al::max(al::bit_cast<u32>(peak) >> 23 & 255, 11u) - 10;
  note.factor = al::bit_cast<float>(exponent << 23);
  if (part == 0 && al::thread_x() == 0) product.notes[side * product.rows + row] = note;
  if (note.batch < 0) return;

  f16* to = product.rotated + i64(side * product.rows + row) * padded;
  const int at_once = al::threads_x() / kRotateLanes * kSpan;
  AL_NO_UNROLL
  for (int begun = part * at_once; begun < padded; begun += p.parts * at_once) {
    const int wanted = begun + u32(al::thread_x()) / kRotateLanes * kSpan, first = al::min(wanted, padded - kSpan);
    Own own;
    AL_NO_UNROLL
    for (int v = 0; v < Own::kVectors; ++v) own.at[v] = scaled(first + Own::column(v)) * al::bit_cast<float>((254 - exponent) << 23);
    own.transform();
    for (int v = 0; wanted == first && v < Own::kVectors; ++v) {
      const auto pairs = al::bit_cast<al::Elements<al::Pack<f16, 2>, Own::N / 2>>(al::narrow<f16>(own.at[v]));
      AL_EACH (i, Own::N / 2) al::store(to + first + operand_place(Own::column(v) + 2 * i), pairs.at[i]);
    }
  }
}

}  // namespace
}  // namespace exl3

AL_KERNEL(exl3_rotate, p) {
  al::wait_for_inputs();
  exl3::rotate(p);
}
