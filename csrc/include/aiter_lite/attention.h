/* The C ABI of the attention module. T is the variant's dtype, D its head size, and its `format` axis gives the codes:
 *
 *   dense              T
 *   e4m3fn, e4m3fnuz   fp8, with an fp32 scale for each head
 *   int8               with an fp32 scale for each slot and head
 *   int8_groups        with an fp16 scale for each group of channels
 *   int4               with a 16-bit word for each 32 channels; docs/attention.md has the details
 *
 * Arrays of int64_t are on the host. Strides count elements, but those of a cache's layout count bytes. */
#ifndef AITER_LITE_ATTENTION_H
#define AITER_LITE_ATTENTION_H

#include <aiter_lite/abi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The strides of each of a cache's four arrays are by block, slot, head, and code or scale. */
enum {
  AL_CACHE_BLOCKS,
  AL_CACHE_BLOCK_SIZE, /* on a GPU, fast only if a multiple of 16 */
  AL_CACHE_HEADS,
  AL_CACHE_GROUP_SHIFT, /* from a channel to its scale: 5 to 8 */
  AL_CACHE_KEY_STRIDES,
  AL_CACHE_VALUE_STRIDES = AL_CACHE_KEY_STRIDES + 4,
  AL_CACHE_KEY_SCALE_STRIDES = AL_CACHE_VALUE_STRIDES + 4,
  AL_CACHE_VALUE_SCALE_STRIDES = AL_CACHE_KEY_SCALE_STRIDES + 4,
  AL_CACHE_FIELDS = AL_CACHE_VALUE_SCALE_STRIDES + 4
};

/* Quantises key and value, [tokens, heads, D] of T, into their slots. A slot outside the cache is skipped. */
al_status al_cache_write(void* keys, void* values, void* key_scales, void* value_scales, const int64_t* layout,
                         int64_t tokens, const void* key, const int64_t* key_strides, const void* value,
                         const int64_t* value_strides, const void* slots, int64_t slots_stride, int slots_are_int64,
                         al_stream stream);

/* The reverse, into fp32. A slot outside the cache gives zeros. */
al_status al_cache_read(const void* keys, const void* values, const void* key_scales, const void* value_scales,
                        const int64_t* layout, int64_t tokens, float* read_key, const int64_t* key_strides,
                        float* read_value, const int64_t* value_strides, const void* slots, int64_t slots_stride,
                        int slots_are_int64, al_stream stream);

/* Causal attention of query, [tokens, heads, D] of T, over each sequence's part of the cache.
 *
 * lse           null, or contiguous [tokens, heads]
 * table         [batch, table_width]
 * query_start   batch + 1 entries, or null for one token in each sequence. Tokens outside them give zeros
 * integers      for each of table, lengths and query_start: its two strides, and whether it is int64 rather than int32
 * window        the most tokens that a query sees, itself included; 0 for all
 * softcap       0 for none
 * workspace     null, or 16-byte aligned. Each 4 * tokens * heads * (D + 4) bytes let a sequence be split once more */
al_status al_paged_attention(const void* keys, const void* values, const void* key_scales, const void* value_scales,
                             const int64_t* layout, int64_t tokens, int64_t heads, void* out,
                             const int64_t* out_strides, float* lse, const void* query, const int64_t* query_strides,
                             int64_t batch, int64_t table_width, const void* table, const void* lengths,
                             const void* query_start, const int64_t* integers, float scale, int64_t window,
                             float softcap, void* workspace, int64_t workspace_bytes, al_stream stream);

#ifdef __cplusplus
}
#endif

#endif
