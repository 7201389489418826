/* The C ABI of the gemm module: the products of skinny_gemm.h, for many tokens. products.h describes the operands. */
#ifndef AITER_LITE_GEMM_H
#define AITER_LITE_GEMM_H

#include <aiter_lite/products.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An override of the cost model, for benchmarks and tests. A field of -1 is left to the model. */
enum {
  AL_GEMM_CASE,  /* the index of a case of the launch rows */
  AL_GEMM_TILE,  /* of a built tile, in the order of the rows. Their limits are then ignored */
  AL_GEMM_PAIRS, /* 1 if two blocks share their loads of the weight, which only TMA tiles can; else 0 */
  AL_GEMM_SPLIT, /* an unfinished last round. 0: Stream-K. 1: whole tiles. 2, 3, 4, 5, 6, 8, 10, 13: split-K */
  AL_GEMM_FIELDS
};

/* The arguments are those of al_linear, but:
 *
 * workspace   null, or 16-byte aligned memory. A GPU uses up to 256 KiB for each compute unit to split K. `order` and
 *             `silu` need 2 * tokens * (k rounded up to 8) bytes before those
 * choice      null, or AL_GEMM_FIELDS integers. One that the operands rule out is an invalid argument */
al_status al_gemm(int64_t tokens, int64_t outputs, int64_t k, void* out, const int64_t* out_strides, int out_is_float32,
                  const void* x, const void* x_scale, const int64_t* x_layout, const void* weight,
                  const void* weight_scale, const int64_t* weight_layout, const int32_t* order, const void* bias,
                  const int64_t* bias_strides, int bias_is_float32, const void* gate, int64_t gate_stride,
                  int gate_is_float32, int silu, void* workspace, int64_t workspace_bytes, const int64_t* choice,
                  al_stream stream);

enum { AL_GEMM_MOE_MOST_SLOTS = 32768 };

/* As al_moe, with this limit in the size of the workspace. */
al_status al_gemm_moe(int64_t tokens, int64_t hidden, int64_t inner, int64_t experts, int64_t top_k, void* out,
                      const int64_t* out_strides, const void* x, const int64_t* x_layout, const void* gate_up,
                      const void* gate_up_scale, const int64_t* gate_up_layout, const int32_t* gate_up_order,
                      const void* down, const void* down_scale, const int64_t* down_layout, const int32_t* down_order,
                      const void* ids, const int64_t* ids_strides, int ids_are_int64, const void* weights,
                      const int64_t* weights_strides, int weights_are_float32, int activation, float limit,
                      void* workspace, int64_t workspace_bytes, al_stream stream);

#ifdef __cplusplus
}
#endif

#endif
