// The description of an array that Hopper's copy engine, the TMA, takes. Its instructions are in arch/hopper.h.
#pragma once

#include <al/kernel.h>

namespace al {

// CUtensorMap. It must be part of a kernel's parameters.
struct alignas(kHopper ? 128 : 8) TensorMap {
  u64 opaque[kHopper ? 16 : 1];
};

// A stack of matrices of bytes. A copy moves a box of one matrix; what lies outside it reads as zero, and is not
// written.
struct Boxed {
  const void* data;
  i64 row_bytes, rows, matrices;
  i64 row_stride, matrix_stride;  // in bytes
  int box_bytes, box_rows;  // in shared memory, rows of 128 bytes are swizzled: 16-byte pack c lies at c ^ row % 8

  bool is_mappable() const {
    const auto suits = [](i64 count, i64 stride, i64 least) {
      return count == 1 || (stride >= least && stride % 16 == 0 && stride < i64(1) << 40);
    };
    return reinterpret_cast<u64>(data) % 16 == 0 && row_bytes > 0 && row_bytes < i64(1) << 31 && rows > 0 &&
           matrices > 0 && suits(rows, row_stride, row_bytes) && suits(matrices, matrix_stride, 16);
  }
};

#ifndef AL_KERNEL_PASS

inline al_status encode([[maybe_unused]] TensorMap& map, [[maybe_unused]] const Boxed& array) {
#if AL_SM == 90
  using Encode = int(TensorMap*, int type, u32 rank, const void*, const i64* lengths, const i64* strides,
                     const int* box, const int* steps, int interleave, int swizzle, int l2_promotion, int fill);
  static Encode* const function = reinterpret_cast<Encode*>(runtime_function("cuTensorMapEncodeTiled"));
  if (!function) return AL_NO_RUNTIME;
  const i64 lengths[] = {array.row_bytes, array.rows, array.matrices}, unused = ceil_div(array.row_bytes, 16) * 16;
  const i64 strides[] = {array.rows > 1 ? array.row_stride : unused, array.matrices > 1 ? array.matrix_stride : unused};
  const int box[] = {array.box_bytes, array.box_rows, 1}, steps[] = {1, 1, 1};
  constexpr int kBytes = 0, kSwizzle128 = 3, kFetch256 = 3;
  return function(&map, kBytes, 3, array.data, lengths, strides, box, steps, 0,
                  array.box_bytes == 128 ? kSwizzle128 : 0, kFetch256, 0);
#else
  return AL_INVALID_LAUNCH;
#endif
}

#endif

}  // namespace al
