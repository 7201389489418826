/* What the C ABIs of skinny_gemm and gemm share. T is the variant's dtype, and its `weight` axis gives the operands:
 *
 *   dense     weights of T, and x of T
 *   fp8       fp8 weights with scales, and x of T
 *   w8a8      fp8 weights and fp8 x, both with scales
 *   int4      packed 4-bit weights (docs/linear.md has the layout), and x of T
 *   float32   weights and x of fp32
 *
 * Arrays of int64_t are on the host. Strides count elements, and may be zero or negative. No output may overlap an
 * input, but that `out` may be `bias`. */
#ifndef AITER_LITE_PRODUCTS_H
#define AITER_LITE_PRODUCTS_H

#include <aiter_lite/abi.h>

/* A layout describes a matrix, or one for each expert, and its scales. Element [r, c] has the scale
 * [r >> row shift, c >> column shift]. A scale is fp32, but for AL_LAYOUT_E8M0. */
enum {
  AL_LAYOUT_EXPERT_STRIDE,
  AL_LAYOUT_ROW_STRIDE,
  AL_LAYOUT_COLUMN_STRIDE,
  AL_LAYOUT_SCALE_EXPERT_STRIDE,
  AL_LAYOUT_SCALE_ROW_STRIDE,
  AL_LAYOUT_SCALE_COLUMN_STRIDE,
  AL_LAYOUT_SCALE_ROW_SHIFT,    /* 0 to 31 */
  AL_LAYOUT_SCALE_COLUMN_SHIFT, /* 5 to 31; from 7 for fp8 weights */
  AL_LAYOUT_FNUZ,               /* fp8 codes are e4m3fnuz rather than e4m3fn */
  AL_LAYOUT_E8M0,               /* for x only: its scales are powers of two in one byte */
  AL_LAYOUT_FIELDS
};

/* Between an expert's gate g and up u and its down. With L the limit, u is first clamped to within L. */
enum {
  AL_ACTIVATION_CLAMP_THEN_SILU, /* silu(min(g, L)) * u */
  AL_ACTIVATION_SILU_THEN_CLAMP, /* min(silu(g), L) * u */
  AL_ACTIVATION_GPT_OSS          /* c * sigmoid(1.702 * c) * (u + 1), where c = min(g, L) */
};

#endif
