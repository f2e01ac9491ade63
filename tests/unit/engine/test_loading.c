/* Load options, the choice of device, lathe_inspect and lathe_verify. */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/json.h"
#include "engine_rig.h"
#include "plan/plan.h"

static char *folder;

static void keep_warning(void *warnings, bool is_warning, const char *line) {
    if (is_warning) buffer_printf(warnings, "%s\n", line);
}

static void expect_refusal(lathe_model_options options, lathe_status status, const char *words) {
    options.size = sizeof options;
    lathe_model *model = NULL;
    lathe_error error;
    assert_int_equal(lathe_model_load(folder, &options, &model, &error), status);
    assert_non_null(strstr(error.message, words));
}

static void a_bad_option_is_refused_by_name(void **state) {
    (void)state;
    const lathe_status wrong = LATHE_ERROR_ARGUMENT;
    expect_refusal((lathe_model_options){.device = "abacus"}, wrong, "device is \"abacus\"");
    expect_refusal((lathe_model_options){.kv_type = "q3"}, wrong, "kv_type is \"q3\"");
    expect_refusal((lathe_model_options){.threads = -1}, wrong, "threads");
    expect_refusal((lathe_model_options){.context = INT32_MAX}, wrong, "context");
    expect_refusal((lathe_model_options){.max_running = -1}, wrong, "max_running");
    expect_refusal((lathe_model_options){.context = 512, .kv_tokens = 256}, wrong, "kv_tokens");
}

static void the_context_is_the_models_own_as_far_as_the_cache_allows(void **state) {
    (void)state;
    lathe_model *model = rig_load((lathe_model_options){0}, NULL);
    assert_int_equal(lathe_model_describe(model)->context, BYTE_MODEL_CONTEXT);
    assert_int_equal(lathe_model_describe(model)->kv_tokens, 4 * BYTE_MODEL_CONTEXT);
    rig_free(model);
    model = rig_load((lathe_model_options){.kv_tokens = 256}, NULL);
    assert_int_equal(lathe_model_describe(model)->context, 256);
    rig_free(model);
}

static void expect_cpu(const char *warning) {
    buffer warnings = {0};
    lathe_model_options options = {
        .size = sizeof options, .threads = 1, .log = keep_warning, .log_context = &warnings};
    lathe_model *model = NULL;
    assert_int_equal(lathe_model_load(folder, &options, &model, NULL), LATHE_OK);
    assert_null(strstr(lathe_model_describe(model)->device, "cuda"));
    assert_true(warning ? warnings.data && strstr(warnings.data, warning) : !warnings.data);
    lathe_model_free(model);
    buffer_free(&warnings);
}

static void only_auto_falls_back_to_the_cpu(void **state) {
    (void)state;
    const lathe_model_options cuda = {.device = "cuda"};
    unsetenv("LATHE_CUDA_PLUGIN"); /* and there is none beside the tests */
    expect_cpu(NULL);
    expect_refusal(cuda, LATHE_ERROR_DEVICE, "liblathe-cuda.so");
    setenv("LATHE_CUDA_PLUGIN", "/no/such/plugin.so", 1);
    expect_cpu("/no/such/plugin.so");
    expect_refusal(cuda, LATHE_ERROR_DEVICE, "/no/such/plugin.so");
#ifdef __APPLE__
    setenv("LATHE_CUDA_PLUGIN", "/usr/lib/libSystem.B.dylib", 1);
#else
    setenv("LATHE_CUDA_PLUGIN", "libm.so.6", 1);
#endif
    expect_refusal(cuda, LATHE_ERROR_DEVICE, "not a plug-in");
    unsetenv("LATHE_CUDA_PLUGIN");
}

static json_object *parse_and_free(char *text) {
    json_object *json = NULL;
    assert_int_equal(json_parse_text(text, strlen(text), &json, NULL), LATHE_OK);
    lathe_free(text);
    return json;
}

static void inspect_describes_the_file_and_the_plan(void **state) {
    (void)state;
    char *text = NULL;
    assert_int_equal(lathe_inspect(folder, NULL, LATHE_INSPECT_PLAN, &text, NULL), LATHE_OK);
    json_object *report = parse_and_free(text);
    int64_t parameters = 288 * 64 + 64 + 2 * (2 * 64 + (64 + 32 + 32 + 64 + 3 * 96) * 64);
    int64_t per_token = 2 * 2 * 32 * 2; /* layers, key and value, their width, bytes */
    assert_string_equal(json_get_string(report, "family", ""), "llama");
    assert_string_equal(json_get_string(report, "quantization", ""), "F32");
    assert_int_equal(json_get_integer(report, "parameters", 0), parameters);
    assert_int_equal(json_get_integer(report, "feed_forward", 0), 96);
    assert_int_equal(json_get_integer(report, "kv_bytes_per_token", 0), per_token);
    assert_int_equal(json_get_integer(report, "memory_bytes", 0),
                     4 * parameters + BYTE_MODEL_CONTEXT * per_token);
    assert_true(json_get_number(json_get(report, "sampling"), "temperature", 0) == 0.6);
    assert_false(json_get_bool(report, "has_chat_template", true));
    assert_int_equal(json_get_integer(json_get(report, "metadata"), "hidden_size", 0), 64);
    assert_int_equal(json_length(json_get(report, "tensors")), 2 + 2 * 9);
    json_object *first = json_object_array_get_idx(json_get(report, "plan"), 0);
    assert_string_equal(json_get_string(first, "op", ""), op_kind_name(OP_EMBED));
    json_object_put(report);
}

static void the_cpu_passes_verify_with_either_cache(void **state) {
    (void)state;
    lathe_token tokens[97]; /* several windows and blocks */
    rig_fill(tokens, COUNT_OF(tokens), 0);
    for (int i = 0; i < 2; i++) {
        lathe_model_options options = {
            .size = sizeof options, .device = "cpu", .kv_type = i ? "q8" : "f16", .threads = 1};
        char *text = NULL;
        assert_int_equal(lathe_verify(folder, &options, tokens, COUNT_OF(tokens), &text, NULL), 0);
        json_object *report = parse_and_free(text);
        assert_true(json_get_bool(report, "agree", false));
        assert_int_equal(json_get_integer(report, "positions", 0), COUNT_OF(tokens));
        json_object_put(report);
    }
}

int main(void) {
    folder = byte_model_write("lasttoken");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_option_is_refused_by_name),
        cmocka_unit_test(the_context_is_the_models_own_as_far_as_the_cache_allows),
        cmocka_unit_test(only_auto_falls_back_to_the_cpu),
        cmocka_unit_test(inspect_describes_the_file_and_the_plan),
        cmocka_unit_test(the_cpu_passes_verify_with_either_cache),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    byte_model_remove(folder);
    return failures;
}
