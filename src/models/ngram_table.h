/* The table of a hashed n-gram embedding, and the constants that lead to its rows. */
#pragma once

#include "models/decoder.h"

/* Under a layer's name in Hugging Face's files. */
#define NGRAM_MODULE "ple.ple_embedding"
#define NGRAM_GGUF_TABLE "per_layer_token_embd.weight"
#define NGRAM_MULTIPLIER_NAMES ((names){"layer_multipliers", "ple.layer_multipliers"})
#define NGRAM_OFFSET_NAMES ((names){"ngram_heads_offsets", "ple.head_offsets"})
#define NGRAM_SIZE_NAMES ((names){"ngram_heads_vocab_sizes", "ple.head_vocab_sizes"})

/* Of the current layer. Unless the loader has failed, every head's rows lie within the table. */
ngram_op ngram_table_read(decoder *d);
