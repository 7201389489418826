/* The C ABI of the repack module: it makes the packed form of 4-bit weights, which docs/linear.md describes.
 *
 * `codes` and `groups` are contiguous, and on a GPU `codes` is aligned to 16 bytes. A group has 1 << group_shift
 * columns, from 5 to 31. Strides count elements. Floats have the variant's dtype. */
#ifndef AITER_LITE_REPACK_H
#define AITER_LITE_REPACK_H

#include <aiter_lite/abi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The layout of a matrix of nibbles, 8 to a 32-bit word. */
enum {
  AL_NIBBLES_ROW_STRIDE,
  AL_NIBBLES_COLUMN_STRIDE,
  AL_NIBBLES_DOWN,        /* whether a word holds 8 rows, rather than 8 columns */
  AL_NIBBLES_INTERLEAVED, /* whether its nibbles are those 0, 2, 4, 6, 1, 3, 5, 7 */
  AL_NIBBLES_FIELDS
};

/* From a checkpoint's codes [rows, k], and its scales and zero points [rows, groups].
 *
 * zeros    may be null. `zero_offset` is added to each
 * order    null, or the checkpoint's column for each of ours */
al_status al_int4_repack(int32_t* codes, int32_t* groups, int64_t rows, int64_t k, int group_shift, const void* words,
                         const int64_t words_layout[4], const void* scales, const int64_t scales_steps[2],
                         const void* zeros, const int64_t zeros_layout[4], int zero_offset, const int32_t* order,
                         al_stream stream);

/* Rounds to nearest. A group's range always includes zero. If a value is not finite, `*fault` is set to 1. */
al_status al_int4_quantize(int32_t* codes, int32_t* groups, int group_shift, const void* weight,
                           const int64_t weight_shape[2], const int64_t weight_strides[2], int symmetric,
                           int32_t* fault, al_stream stream);

#ifdef __cplusplus
}
#endif

#endif
