/* The C ABI of the exl3 module: layers and experts with trellis-coded weights. docs/exl3.md has the format.
 *
 * Arrays of int64_t are on the host; the `formats` of experts are on the device. K and N are k and the outputs, rounded
 * up to 128. A trellis is aligned to 16 bytes on a GPU, and so is the workspace everywhere. Scales and a layer's own
 * bias are fp16, contiguous, and padded to K or N; that bias may be null. No output may overlap an input, but that
 * `out` may be `bias`.
 *
 * al_exl3_decode is in the variant `decoded` alone, and the functions that multiply in `coded`. The other variant
 * returns AL_NO_KERNEL. */
#ifndef AITER_LITE_EXL3_H
#define AITER_LITE_EXL3_H

#include <aiter_lite/products.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The layout of a matrix of activations. Strides count elements, and may be zero or negative. */
enum { AL_EXL3_ROW_STRIDE, AL_EXL3_COLUMN_STRIDE, AL_EXL3_DTYPE, AL_EXL3_LAYOUT_FIELDS };
enum { AL_EXL3_FLOAT16, AL_EXL3_BFLOAT16, AL_EXL3_FLOAT32 };

/* The format of a layer. Both distances count elements of the trellis, and are multiples of 8. */
enum {
  AL_EXL3_OFFSET,    /* to its first tile */
  AL_EXL3_TILE_ROW,  /* from one row of tiles to the next */
  AL_EXL3_HALF_BITS, /* twice the bits of a weight */
  AL_EXL3_CODEBOOK,
  AL_EXL3_FORMAT_FIELDS
};
enum { AL_EXL3_3INST, AL_EXL3_MCG, AL_EXL3_MUL1 };

/* So many rows are worked on at once, and more in parts. A workspace for R of those and layers of `sides` projections
 * is R * sides * (2 * K + 4 * N + 16) + min(R, 32) * 512 * AL_EXL3_MOST_BLOCKS + 1024 bytes. */
enum { AL_EXL3_MOST_TOKENS = 2048, AL_EXL3_MOST_SLOTS = 16384, AL_EXL3_MOST_BLOCKS = 1024 };

/* 1 if a call with this `portable` multiplies on matrix instructions, and 0 if by dot products. */
int64_t al_exl3_uses_matrix(int portable);

/* out = (layer(x) + bias) * gate. `bias` and `gate` may be null; the gate has one column. With `silu`, a row of x is a
 * gate half and an up half, and stands for silu(gate) * up. */
al_status al_exl3_linear(int64_t tokens, int64_t outputs, int64_t k, void* out, const int64_t* out_layout,
                         const void* x, const int64_t* x_layout, const void* trellis, const int64_t* format,
                         const void* suh, const void* svh, const void* own_bias, const void* bias,
                         const int64_t* bias_layout, const void* gate, const int64_t* gate_layout, int silu,
                         int portable, void* workspace, int64_t workspace_bytes, al_stream stream);

/* The steps of al_exl3_linear around a product by any GEMM, which is faster for many tokens: sums = rotated *
 * transpose(decoded). `decoded` is fp16 [N, K], `rotated` fp16 [tokens, K] and `sums` fp32 [tokens, N]. `notes` has 16
 * bytes for each token. All four are contiguous and aligned to 16 bytes. The first two share an order of columns. */
al_status al_exl3_decode(int64_t outputs, int64_t k, void* decoded, const void* trellis, const int64_t* format,
                         al_stream stream);
al_status al_exl3_rotate(int64_t tokens, int64_t k, void* rotated, void* notes, const void* x, const int64_t* x_layout,
                         const void* suh, int silu, al_stream stream);
al_status al_exl3_finish(int64_t tokens, int64_t outputs, void* out, const int64_t* out_layout, const void* sums,
                         const void* notes, const void* svh, const void* own_bias, const void* bias,
                         const int64_t* bias_layout, const void* gate, const int64_t* gate_layout, al_stream stream);

/* As al_moe. The arrays of gate_up are [experts, 2, ...], and those of down [experts, 1, ...]. The workspace is that
 * of gate_up, and R * (4 * inner + 64) + 4 * experts + 1024 bytes more. */
al_status al_exl3_moe(int64_t tokens, int64_t hidden, int64_t inner, int64_t experts, int64_t top_k, void* out,
                      const int64_t* out_layout, const void* x, const int64_t* x_layout, const void* gate_up,
                      const void* gate_up_formats, const void* gate_up_suh, const void* gate_up_svh,
                      const void* gate_up_bias, const void* down, const void* down_formats, const void* down_suh,
                      const void* down_svh, const void* down_bias, const void* ids, const int64_t* ids_strides,
                      int ids_are_int64, const void* weights, const int64_t* weights_layout, int activation,
                      float limit, int portable, void* workspace, int64_t workspace_bytes, al_stream stream);

/* Half of that, for rows that are sorted already. Expert e has the sorted rows from bounds[e] up to bounds[e + 1], and
 * row r of `out` is the sorted row row_offset + r. One that no expert has gives zeros.
 *
 * sides       2 for gate, up and the activation; 1 for down
 * row_index   the row of x for each of `index_count` sorted rows. If it is null, x has the rows of `out`
 * workspace   that of the layers, and R * 64 + 4 * experts + 1024 bytes more */
al_status al_exl3_grouped(int64_t rows, int64_t outputs, int64_t k, int64_t experts, int sides, void* out,
                          const int64_t* out_layout, const void* x, const int64_t* x_layout, int64_t x_rows,
                          const void* trellis, const void* formats, const void* suh, const void* svh,
                          const void* own_bias, const int32_t* bounds, const int32_t* row_index, int64_t index_count,
                          int64_t row_offset, int activation, float limit, int portable, void* workspace,
                          int64_t workspace_bytes, al_stream stream);

#ifdef __cplusplus
}
#endif

#endif
