/* The C ABI of the skinny_gemm module. products.h describes the operands. */
#ifndef AITER_LITE_SKINNY_GEMM_H
#define AITER_LITE_SKINNY_GEMM_H

#include <aiter_lite/products.h>

#ifdef __cplusplus
extern "C" {
#endif

/* out[tokens, outputs] = x[tokens, k] . weight[outputs, k]^T + bias, summed in fp32 and rounded once.
 *
 * order       null, or for int4 the column of x that each column of the weight meets
 * bias        null, or [tokens, outputs]
 * gate        null, or a factor for each token, which multiplies the rounded result
 * silu        a row of x has 2k values, and stands for silu(first half) * second half
 * workspace   null, or 16-byte aligned memory. With 2 * tokens * k bytes, a GPU is faster for `order` and `silu`
 * choice      null to follow the launch rows; else the case, tile and launch fields of one, whose tile must be built */
al_status al_linear(int64_t tokens, int64_t outputs, int64_t k, void* out, const int64_t* out_strides,
                    int out_is_float32, const void* x, const void* x_scale, const int64_t* x_layout, const void* weight,
                    const void* weight_scale, const int64_t* weight_layout, const int32_t* order, const void* bias,
                    const int64_t* bias_strides, int bias_is_float32, const void* gate, int64_t gate_stride,
                    int gate_is_float32, int silu, void* workspace, int64_t workspace_bytes, const int64_t* choice,
                    al_stream stream);

enum { AL_MOE_MOST_SLOTS = 512 };

/* out[t] = the sum over j of weights[t, j] * down[e] . activation(gate[e] . x[t], up[e] . x[t])
 * where e = ids[t, j]. An id that names no expert adds nothing. Only for an x of T.
 *
 * gate_up     [experts, 2 * inner, hidden], the gate's rows first
 * down        [experts, hidden, inner]
 * *_order     null, or contiguous, with a row for each expert
 * top_k       at most AL_MOE_MOST_SLOTS
 * workspace   16-byte aligned, of min(tokens * top_k, AL_MOE_MOST_SLOTS) * (256 + 6 * hidden + 4 * inner) bytes,
 *             and 16 * experts + 2048 more */
al_status al_moe(int64_t tokens, int64_t hidden, int64_t inner, int64_t experts, int64_t top_k, void* out,
                 const int64_t* out_strides, const void* x, const int64_t* x_layout, const void* gate_up,
                 const void* gate_up_scale, const int64_t* gate_up_layout, const int32_t* gate_up_order,
                 const void* down, const void* down_scale, const int64_t* down_layout, const int32_t* down_order,
                 const void* ids, const int64_t* ids_strides, int ids_are_int64, const void* weights,
                 const int64_t* weights_strides, int weights_are_float32, int activation, float limit, void* workspace,
                 int64_t workspace_bytes, al_stream stream);

#ifdef __cplusplus
}
#endif

#endif
