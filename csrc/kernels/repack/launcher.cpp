// The C ABI.
#include <aiter_lite/repack.h>

#include "params.h"

namespace {

using namespace repack;

constexpr i64 kMostLength = 1 << 29;

bool read_packed(Packed& to, int32_t* codes, int32_t* groups, i64 rows, i64 k, int group_shift) {
  const int turns = al::kGpu ? al::min<i64>(al::ceil_div(k, kInt4Block), 1024) : 1;
  to = {reinterpret_cast<u32*>(codes), reinterpret_cast<u32*>(groups), int(rows), int(k), group_shift, turns};
  return (rows == 0 || (codes && groups)) && al::is_aligned(codes, al::kGpu ? 16 : 4) && rows >= 0 &&
         rows <= kMostLength && k > 0 && k <= kMostLength && group_shift >= 5 && group_shift <= 31;
}

al::Grid grid_of(const Packed& to) {
  al::Grid grid{al::ceil_div(to.rows, kBlockRows), kThreads, to.turns};
  grid.bytes = i64(to.rows) * to.k * 2;
  return grid;
}

Nibbles nibbles(const void* words, const i64* layout) {
  return {static_cast<const u32*>(words), layout[AL_NIBBLES_ROW_STRIDE], layout[AL_NIBBLES_COLUMN_STRIDE],
          bool(layout[AL_NIBBLES_DOWN]), bool(layout[AL_NIBBLES_INTERLEAVED])};
}

}  // namespace

al_status al_int4_repack(int32_t* codes, int32_t* groups, int64_t rows, int64_t k, int group_shift, const void* words,
                         const int64_t words_layout[4], const void* scales, const int64_t scales_steps[2],
                         const void* zeros, const int64_t zeros_layout[4], int zero_offset, const int32_t* order,
                         al_stream stream) {
  Packed to;
  if (!read_packed(to, codes, groups, rows, k, group_shift) || (rows && !(words && scales)) || zero_offset < 0 ||
      zero_offset > 16)
    return AL_INVALID_ARGUMENT;
  return al::launch(int4_repack, grid_of(to), stream,
                    {to,
                     nibbles(words, words_layout),
                     zeros ? nibbles(zeros, zeros_layout) : Nibbles{},
                     {static_cast<const T*>(scales), scales_steps[0], scales_steps[1]},
                     zero_offset,
                     order});
}

al_status al_int4_quantize(int32_t* codes, int32_t* groups, int group_shift, const void* weight,
                           const int64_t weight_shape[2], const int64_t weight_strides[2], int symmetric,
                           int32_t* fault, al_stream stream) {
  QuantizeParams p{{}, {static_cast<const T*>(weight), weight_strides[0], weight_strides[1]}, bool(symmetric), fault};
  if (!read_packed(p.to, codes, groups, weight_shape[0], weight_shape[1], group_shift) || !fault ||
      (p.to.rows && !weight))
    return AL_INVALID_ARGUMENT;
  const al_status status = al::launch(int4_find_scales, grid_of(p.to), stream, p);
  return status ? status : al::launch(int4_round, grid_of(p.to), stream, p);
}
