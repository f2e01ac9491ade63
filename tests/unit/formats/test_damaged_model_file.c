/* Every truncation, and damage to every header byte, of a whole small model in each format.
 * Whatever still loads is run, so that the sanitizers see any size that was wrongly trusted. */
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/buffer.h"
#include "base/common.h"
#include "models/family.h"
#include "plan/reference.h"

enum { WIDTH = 8 }; /* of every dimension */

static const struct {
    const char *safetensors, *gguf;
    int rank;
} tensors[] = {
    {"embed_tokens", "token_embd", 2},
    {"norm", "output_norm", 1},
    {"layers.0.input_layernorm", "blk.0.attn_norm", 1},
    {"layers.0.post_attention_layernorm", "blk.0.ffn_norm", 1},
    {"layers.0.self_attn.q_proj", "blk.0.attn_q", 2},
    {"layers.0.self_attn.k_proj", "blk.0.attn_k", 2},
    {"layers.0.self_attn.v_proj", "blk.0.attn_v", 2},
    {"layers.0.self_attn.o_proj", "blk.0.attn_output", 2},
    {"layers.0.mlp.gate_proj", "blk.0.ffn_gate", 2},
    {"layers.0.mlp.up_proj", "blk.0.ffn_up", 2},
    {"layers.0.mlp.down_proj", "blk.0.ffn_down", 2},
};

static size_t tensor_bytes(size_t i) {
    return sizeof(float) * WIDTH * (tensors[i].rank == 2 ? WIDTH : 1);
}

static void put_number(buffer *b, uint64_t value, size_t bytes) { buffer_append(b, &value, bytes); }

static void put_string(buffer *b, const char *start, const char *end) {
    put_number(b, strlen(start) + strlen(end), 8);
    buffer_printf(b, "%s%s", start, end);
}

static void put_setting(buffer *b, const char *key, uint32_t type, uint32_t bits) {
    put_string(b, key, "");
    put_number(b, type, 4);
    put_number(b, bits, 4);
}

static void put_gguf_header(buffer *b) {
    enum { U32 = 4, F32 = 6, STRING = 8, ARRAY = 9 };
    buffer_append(b, "GGUF\3\0\0", 8);
    put_number(b, COUNT_OF(tensors), 8);
    put_number(b, 10, 8);
    put_string(b, "general.architecture", "");
    put_number(b, STRING, 4);
    put_string(b, "llama", "");
    put_setting(b, "general.alignment", U32, 32);
    put_setting(b, "llama.embedding_length", U32, WIDTH);
    put_setting(b, "llama.feed_forward_length", U32, WIDTH);
    put_setting(b, "llama.block_count", U32, 1);
    put_setting(b, "llama.context_length", U32, 64);
    put_setting(b, "llama.attention.head_count", U32, 2);
    put_setting(b, "llama.attention.layer_norm_rms_epsilon", F32, 0x3a000000);
    for (int i = 0; i < 2; i++) {
        put_setting(b, i ? "general.tags" : "tokenizer.ggml.tokens", ARRAY, STRING);
        put_number(b, 1, 8);
        put_string(b, "word", "");
    }
    for (size_t i = 0, offset = 0; i < COUNT_OF(tensors); offset += tensor_bytes(i++)) {
        put_string(b, tensors[i].gguf, ".weight");
        put_number(b, tensors[i].rank, 4);
        for (int d = 0; d < tensors[i].rank; d++) put_number(b, WIDTH, 8);
        put_number(b, 0, 4);
        put_number(b, offset, 8);
    }
    put_number(b, 0, b->length % 8 ? 8 - b->length % 8 : 0);
    while (b->length % 32 && !b->failed) put_number(b, 0, 8);
}

static void put_safetensors_header(buffer *b) {
    put_number(b, 0, 8);
    for (size_t i = 0, offset = 0; i < COUNT_OF(tensors); offset += tensor_bytes(i++))
        buffer_printf(b,
                      "%c\"%s.weight\":{\"dtype\":\"F32\",\"shape\":%s,\"data_offsets\":[%zu,%zu]}",
                      i ? ',' : '{', tensors[i].safetensors, tensors[i].rank == 2 ? "[8,8]" : "[8]",
                      offset, offset + tensor_bytes(i));
    buffer_append_string(b, "}");
    uint64_t length = b->length - 8;
    memcpy(b->data, &length, sizeof length);
}

static void run_one_token(const plan *p, const model_traits *traits) {
    runner_options options = {1, KV_F16, 1, 1, 1, .context = 1, .blocks = 1};
    runner *r;
    runner_info info;
    assert_int_equal(reference_backend.prepare(p, &options, &r, &info, NULL), LATHE_OK);
    step_sequence sequence = {.token_count = 1, .blocks = (int32_t[]){0}};
    step s = {(lathe_token[]){traits->vocabulary - 1},
              1,
              &sequence,
              1,
              &(step_output){0},
              .output_count = 1};
    assert_int_equal(reference_backend.submit(r, &s, NULL), LATHE_OK);
    reference_backend.free(r);
}

static bool loads(const char *path) {
    model_file *source;
    plan *p = NULL;
    model_traits traits;
    lathe_error error = {0};
    lathe_status status = model_file_open(path, &source, &error);
    if (status == LATHE_OK) status = family_build_plan(source, 0, &p, &traits, &error);
    if (status == LATHE_OK) run_one_token(p, &traits);
    assert_int_equal(error.status, status);
    assert_int_not_equal(status, LATHE_ERROR_MEMORY);
    plan_free(p);
    model_file_free(source);
    return status == LATHE_OK;
}

static int create(const char *path, const char *bytes, size_t length) {
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    assert_int_equal(write(file, bytes, length), length);
    return file;
}

static void damage(const char *path, void (*put_header)(buffer *)) {
    buffer b = {0};
    put_header(&b);
    size_t header_bytes = b.length;
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        for (size_t done = 0; done < tensor_bytes(i); done += 4) put_number(&b, 0x3e000000, 4);
    int file = create(path, b.data, b.length);
    assert_true(loads(path));
    for (size_t at = 0; at < header_bytes; at++) {
        const uint8_t values[] = {0, '9', 0x80, 0xff, (uint8_t)(b.data[at] + 1)};
        for (size_t i = 0; i < COUNT_OF(values); i++) {
            assert_int_equal(pwrite(file, &values[i], 1, (off_t)at), 1);
            loads(path);
        }
        assert_int_equal(pwrite(file, b.data + at, 1, (off_t)at), 1);
    }
    for (size_t length = b.length; length-- > 0;) {
        assert_int_equal(ftruncate(file, (off_t)length), 0);
        assert_false(loads(path));
    }
    close(file);
    unlink(path);
    buffer_free(&b);
}

static void test_gguf(void **state) {
    (void)state;
    damage("model.gguf", put_gguf_header);
}

static void test_safetensors(void **state) {
    (void)state;
    static const char config[] =
        "{\"model_type\":\"llama\",\"vocab_size\":8,\"hidden_size\":8,\"intermediate_size\":8,"
        "\"num_hidden_layers\":1,\"num_attention_heads\":2,\"max_position_embeddings\":64}";
    close(create("config.json", config, strlen(config)));
    damage("model.safetensors", put_safetensors_header);
    unlink("config.json");
}

int main(void) {
    char folder[] = "/tmp/lathe-damaged-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0) return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_gguf),
        cmocka_unit_test(test_safetensors),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    rmdir(folder);
    return failures;
}
