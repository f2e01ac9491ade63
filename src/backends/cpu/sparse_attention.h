/* Attention to the groups of positions that an indexer chooses. */
#pragma once

#include "backends/cpu/attention.h"

/* Of the result, only the element and the sizes that place it in a block mean anything. */
layer_cache sparse_attention_describe_cache(const attention_op *shape, kv_type type);

size_t sparse_attention_scratch_bytes(void);
size_t sparse_attention_shared_bytes(const attention_op *shape, int32_t context);

/* Caches k, v and the indexer's keys[tokens][head_size], then attends. Its queries are
 * [tokens][heads][head_size]. */
void sparse_attention_run(const workspace *w, const attention_call *call, const float *queries,
                          const float *keys);
