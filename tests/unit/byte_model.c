#include "byte_model.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/common.h"

enum { WIDTH = BYTE_MODEL_WIDTH, KV_WIDTH = 32, FEED_FORWARD = 96 };

/* Writes the buffer to a file, and frees it. */
static void save(const char *folder, const char *name, buffer *contents) {
    buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, name);
    FILE *file = path.failed || contents->failed ? NULL : fopen(path.data, "wb");
    if (!file || fwrite(contents->data, contents->length, 1, file) != 1 || fclose(file)) abort();
    buffer_free(&path);
    buffer_free(contents);
}

static void write_settings(const char *folder, const char *pooling) {
    buffer text = {0};
    buffer_printf(&text,
                  "{\"model_type\": \"llama\", \"architectures\": [\"LlamaForCausalLM\"],"
                  "\"hidden_size\": %d, \"intermediate_size\": %d, \"num_hidden_layers\": %d,"
                  "\"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"vocab_size\": %d,"
                  "\"max_position_embeddings\": %d, \"rms_norm_eps\": 1e-5, \"rope_theta\": 10000,"
                  "\"tie_word_embeddings\": true, \"eos_token_id\": %d}",
                  WIDTH, FEED_FORWARD, BYTE_MODEL_LAYERS, BYTE_MODEL_VOCABULARY, BYTE_MODEL_CONTEXT,
                  BYTE_MODEL_STOP);
    save(folder, "config.json", &text);
    buffer_append_string(&text, "{\"temperature\": 0.6, \"top_k\": 0, \"top_p\": 1}");
    save(folder, "generation_config.json", &text);

    buffer_printf(&text, "%s/1_Pooling", folder);
    if (text.failed || mkdir(text.data, 0700) != 0) abort();
    buffer_truncate(&text, 0);
    buffer_printf(&text, "{\"pooling_mode\": \"%s\"}", pooling);
    save(folder, "1_Pooling/config.json", &text);
}

static void write_tokenizer(const char *folder) {
    buffer text = {0};
    buffer_append_string(&text, "{\"decoder\": {\"type\": \"ByteFallback\"}, \"model\": {\"type\": "
                                "\"BPE\", \"byte_fallback\": true, \"merges\": [], \"vocab\": {");
    for (int byte = 0; byte < 256; byte++) buffer_printf(&text, "\"<0x%02X>\": %d,", byte, byte);
    buffer_printf(&text,
                  "\"</s>\": %d}}, \"added_tokens\": [{\"id\": %d, \"content\": \"</s>\", "
                  "\"special\": true}]}",
                  BYTE_MODEL_STOP, BYTE_MODEL_STOP);
    save(folder, "tokenizer.json", &text);
}

typedef struct weights {
    buffer header, data;
    uint64_t seed;
} weights;

/* With no rows, a vector of gains near 1. */
static void add_tensor(weights *w, const char *prefix, const char *name, int rows, int columns) {
    size_t start = w->data.length;
    for (int i = 0; i < (rows ? rows : 1) * columns; i++) {
        float value = (float)random_below(&w->seed, 2001) / 4000 - 0.25F + (rows ? 0.0F : 1.0F);
        buffer_append(&w->data, &value, sizeof value);
    }
    buffer_printf(&w->header, "%s\"model.%s%s.weight\": {\"dtype\": \"F32\", \"shape\": [",
                  start ? "," : "{", prefix, name);
    if (rows) buffer_printf(&w->header, "%d, ", rows);
    buffer_printf(&w->header, "%d], \"data_offsets\": [%zu, %zu]}", columns, start, w->data.length);
}

static void write_weights(const char *folder) {
    weights w = {0};
    add_tensor(&w, "", "embed_tokens", BYTE_MODEL_VOCABULARY, WIDTH);
    add_tensor(&w, "", "norm", 0, WIDTH);
    for (int layer = 0; layer < BYTE_MODEL_LAYERS; layer++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "layers.%d.", layer);
        add_tensor(&w, prefix, "input_layernorm", 0, WIDTH);
        add_tensor(&w, prefix, "self_attn.q_proj", WIDTH, WIDTH);
        add_tensor(&w, prefix, "self_attn.k_proj", KV_WIDTH, WIDTH);
        add_tensor(&w, prefix, "self_attn.v_proj", KV_WIDTH, WIDTH);
        add_tensor(&w, prefix, "self_attn.o_proj", WIDTH, WIDTH);
        add_tensor(&w, prefix, "post_attention_layernorm", 0, WIDTH);
        add_tensor(&w, prefix, "mlp.gate_proj", FEED_FORWARD, WIDTH);
        add_tensor(&w, prefix, "mlp.up_proj", FEED_FORWARD, WIDTH);
        add_tensor(&w, prefix, "mlp.down_proj", WIDTH, FEED_FORWARD);
    }
    uint64_t header_bytes = (uint64_t)round_up((int64_t)w.header.length + 1, 8);
    buffer_printf(&w.header, "%-*s", (int)(header_bytes - w.header.length), "}");
    buffer file = {0};
    buffer_append(&file, &header_bytes, sizeof header_bytes);
    buffer_append(&file, w.header.data, w.header.length);
    buffer_append(&file, w.data.data, w.data.length);
    save(folder, "model.safetensors", &file);
    buffer_free(&w.header);
    buffer_free(&w.data);
}

char *byte_model_write(const char *pooling) {
    char *folder = strdup("/tmp/lathe-byte-model-XXXXXX");
    if (!folder || !mkdtemp(folder)) abort();
    write_settings(folder, pooling);
    write_tokenizer(folder);
    write_weights(folder);
    return folder;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void byte_model_remove(char *folder) {
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(folder);
}
