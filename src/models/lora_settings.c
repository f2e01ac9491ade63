#include "models/lora_settings.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"

enum { MAX_ALPHA_PATTERNS = 4096, PEFT_DEFAULT_ALPHA = 8 };

typedef struct exception {
    pattern *modules;
    double alpha;
} exception;

/* Those that are read below; those that the tensors' names and shapes repeat; and those of
 * training alone. */
static const char *const PEFT_KEYS[] = {"peft_type",
                                        "lora_alpha",
                                        "alpha_pattern",
                                        "use_rslora",
                                        "init_lora_weights",
                                        "r",
                                        "rank_pattern",
                                        "target_modules",
                                        "exclude_modules",
                                        "layers_to_transform",
                                        "layers_pattern",
                                        "bias",
                                        "fan_in_fan_out",
                                        "task_type",
                                        "auto_mapping",
                                        "peft_version",
                                        "base_model_name_or_path",
                                        "revision",
                                        "inference_mode",
                                        "lora_dropout",
                                        "runtime_config",
                                        "megatron_core",
                                        "qalora_group_size",
                                        "eva_config",
                                        "corda_config",
                                        "loftq_config",
                                        "unsloth_fixed",
                                        NULL};
static const char *const GGUF_KEYS[] = {"adapter.type", "adapter.lora.alpha",
                                        "adapter.lora.task_name", NULL};
/* The others, such as PiSSA, change the base model's weights as well. */
static const char *const PLAIN_STARTS[] = {"true", "false", "gaussian", "eva", "orthogonal", NULL};

static bool is_among(const char *text, const char *const *list) {
    while (text && *list && strcmp(*list, text) != 0) list++;
    return text && *list;
}

static bool is_on(json_object *value) {
    if (json_object_is_type(value, json_type_object)) return json_object_object_length(value) > 0;
    return json_length(value) > 0 || json_object_get_boolean(value);
}

static lathe_status refuse(const char *key, json_object *value, lathe_error *error) {
    const char *text = json_object_to_json_string(value);
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "it has %.80s = %.80s, which lathe does not implement; merge it into its base "
                "model with PEFT's merge_and_unload",
                key, text ? text : "?");
}

static lathe_status refuse_others(json_object *config, const char *prefix, const char *const *known,
                                  lathe_error *error) {
    json_object_iter member;
    json_object_object_foreachC(config, member) {
        if (strncmp(member.key, prefix, strlen(prefix)) == 0 && is_on(member.val) &&
            !is_among(member.key, known))
            return refuse(member.key, member.val, error);
    }
    return LATHE_OK;
}

/* Leaves `*alpha` as it is if `value` is NULL. */
static lathe_status read_alpha(const char *key, json_object *value, double *alpha,
                               lathe_error *error) {
    if (!value) return LATHE_OK;
    *alpha = json_object_get_double(value);
    if (json_is_number(value) && isfinite(*alpha)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT, "its %s is not a finite number", key);
}

/* A key is a regular expression for the end of a module's name, from a dot on. */
static lathe_status add_exception(lora_settings *s, const char *key, json_object *value,
                                  lathe_error *error) {
    exception *added = buffer_extend(&s->exceptions, sizeof *added);
    if (!added) return FAIL_MEMORY(error);
    *added = (exception){.alpha = s->alpha};
    TRY(read_alpha("alpha_pattern", value, &added->alpha, error));
    buffer source = {0};
    buffer_printf(&source, "^(.*\\.)?(%s)$", key);
    lathe_status status = source.failed
                              ? FAIL_MEMORY(error)
                              : pattern_compile(source.data, false, &added->modules, error);
    buffer_free(&source);
    if (status == LATHE_OK || status == LATHE_ERROR_MEMORY) return status;
    return FAIL(error, status, "its alpha_pattern has \"%.80s\", which is no regular expression",
                key);
}

static lathe_status read_exceptions(json_object *patterns, lora_settings *s, lathe_error *error) {
    if (!is_on(patterns)) return LATHE_OK;
    if (!json_object_is_type(patterns, json_type_object) ||
        json_object_object_length(patterns) > MAX_ALPHA_PATTERNS)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "its alpha_pattern must be an object of up to %d members", MAX_ALPHA_PATTERNS);
    json_object_iter member;
    json_object_object_foreachC(patterns, member) {
        TRY(add_exception(s, member.key, member.val, error));
    }
    s->scratch = pattern_scratch_new();
    return s->scratch ? LATHE_OK : FAIL_MEMORY(error);
}

static lathe_status read_peft(json_object *config, lora_settings *s, lathe_error *error) {
    json_object *kind = json_get(config, "peft_type");
    if (!kind)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "its adapter_config.json lacks peft_type; lathe reads PEFT's adapters, and "
                    "GGUF ones");
    if (strcmp(json_get_string(config, "peft_type", ""), "LORA") != 0)
        return refuse("peft_type", kind, error);
    json_object *start = json_get(config, "init_lora_weights");
    if (start && !is_among(json_object_get_string(start), PLAIN_STARTS))
        return refuse("init_lora_weights", start, error);
    TRY(refuse_others(config, "", PEFT_KEYS, error));
    s->alpha = PEFT_DEFAULT_ALPHA;
    s->is_stabilised = is_on(json_get(config, "use_rslora"));
    TRY(read_alpha("lora_alpha", json_get(config, "lora_alpha"), &s->alpha, error));
    return read_exceptions(json_get(config, "alpha_pattern"), s, error);
}

static lathe_status read_gguf(json_object *config, lora_settings *s, lathe_error *error) {
    if (strcmp(json_get_string(config, "general.type", ""), "adapter") != 0)
        return FAIL(error, LATHE_ERROR_FORMAT, "its general.type does not say that it is one");
    if (strcmp(json_get_string(config, "adapter.type", ""), "lora") != 0)
        return refuse("adapter.type", json_get(config, "adapter.type"), error);
    TRY(refuse_others(config, "adapter.", GGUF_KEYS, error));
    TRY(read_alpha("adapter.lora.alpha", json_get(config, "adapter.lora.alpha"), &s->alpha, error));
    s->is_unscaled = s->alpha == 0;
    return LATHE_OK;
}

lathe_status lora_settings_read(const model_file *file, lora_settings *s, lathe_error *error) {
    bool is_gguf = model_file_format_of(file) == FORMAT_GGUF;
    return (is_gguf ? read_gguf : read_peft)(model_file_config(file), s, error);
}

static size_t exception_count(const lora_settings *s) {
    return s->exceptions.length / sizeof(exception);
}

void lora_settings_free(lora_settings *s) {
    for (size_t i = 0; i < exception_count(s); i++)
        pattern_free(((exception *)s->exceptions.data)[i].modules);
    buffer_free(&s->exceptions);
    pattern_scratch_free(s->scratch);
}

lathe_status lora_settings_scale(const lora_settings *s, const char *module, int64_t rank,
                                 double *scale, lathe_error *error) {
    double alpha = s->alpha;
    for (size_t i = 0; i < exception_count(s); i++) {
        const exception *each = (const exception *)s->exceptions.data + i;
        pattern_search search = {each->modules, s->scratch, module, .length = strlen(module)};
        TRY(pattern_next(&search, error));
        if (!search.found) continue;
        alpha = each->alpha;
        break;
    }
    *scale = s->is_unscaled ? 1 : alpha / (s->is_stabilised ? sqrt((double)rank) : (double)rank);
    return LATHE_OK;
}
