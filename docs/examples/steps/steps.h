/* The steps of a language model before and after its layers. */
#pragma once

#include <aiter_lite/abi.h>

/* out[i] = table[tokens[i]]. A token outside the table leaves its row as it is. */
al_status embed(void* out, const int64_t out_shape[2], const void* table, const int64_t table_shape[2],
                const int64_t* tokens, al_size tokens_size, al_stream stream);

/* The column of each row's largest logit; the first, if several are. */
al_status pick(int64_t* tokens, al_size tokens_size, const float* logits, const int64_t logits_shape[2],
               al_stream stream);
