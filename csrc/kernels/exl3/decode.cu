// A GPU's way to a layer's whole matrix. A block takes a span of inputs of a span of outputs, and four lanes a column.
#include "decoder.h"

namespace exl3 {
namespace {

AL_DEVICE void run(const DecodeParams& p) {
  const u32 span = u32(al::block_x()) / p.k_spans, depth = al::block_x() - span * p.k_spans;
  const u32 column = span * kSpan + u32(al::thread_x()) / 4, pack = u32(al::thread_x()) % 4;
  const u16* tiles =
      p.trellis + p.format.offset + depth * (kSpan / 16) * p.format.tile_row + column / 16 * 8 * p.format.half_bits;
  f16* to = p.decoded + (i64(column) * p.k_spans + depth) * kSpan + 8 * pack;
  with_decoder<false>(p.format, [&](auto decoder) AL_INLINE {
    const auto own = decoder.run(column % 16, pack);
    al::Elements<al::Vec<u32, 2>, 2> halves[kSpan / 32];
    AL_EACH (row, kSpan / 16)
      halves[row / 2].at[row % 2] = decoder.decode(reinterpret_cast<const u8*>(tiles + row * p.format.tile_row), own);
    AL_EACH (step, kSpan / 32) al::store(to + 32 * step, al::bit_cast<al::Pack<f16, 8>>(halves[step]));
  });
}

}  // namespace
}  // namespace exl3

AL_KERNEL(exl3_decode, p) { exl3::run(p); }
