/* Finding how a folder's weights are quantised, and joining them by that method. */
#include "formats/safetensors/quantised.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"

typedef struct method {
    const char *name; /* as quant_method has it */
    join_function *join;
    void (*check)(joiner *j); /* or NULL */
} method;

static const method methods[] = {
    {"mlx", join_mlx, NULL},
    {"awq", join_awq, check_awq_settings},
    {"gptq", join_gptq, check_gptq_settings},
    {"compressed-tensors", join_scaled, check_compressed_tensors_settings},
    {"modelopt", join_scaled, check_modelopt_settings},
    {"fp8", join_scaled, NULL},
    {"fbgemm_fp8", join_scaled, NULL},
    {"mxfp4", join_mxfp4_blocks, NULL},
};

/* Settings that name no method are known by what they hold. */
static const char *method_name(const json_object *settings) {
    const char *name = json_get_string(settings, "quant_method", NULL);
    if (name) return name;
    if (json_get(settings, "quant_algo")) return "modelopt";
    if (json_get(settings, "load_in_4bit") || json_get(settings, "load_in_8bit"))
        return "bitsandbytes";
    if (json_get(settings, "desc_act") || json_get(settings, "sym")) return "gptq";
    if (json_get(settings, "w_bit")) return "awq";
    return json_get(settings, "group_size") ? "mlx" : "a tool that gives no quant_method";
}

/* The caller releases `*settings`, which is NULL for a model that states none. */
static lathe_status read_settings(const model_file *source, json_object **settings,
                                  lathe_error *error) {
    const json_object *text_config = json_get_object(source->config, "text_config");
    json_object *stated = json_get_object(source->config, "quantization");
    if (!stated) stated = json_get_object(source->config, "quantization_config");
    if (!stated) stated = json_get_object(text_config, "quantization_config");
    *settings = json_object_get(stated);
    /* ModelOpt's, AutoGPTQ's and AutoAWQ's, from before each wrote to config.json. */
    static const char *const files[] = {"hf_quant_config.json", "quantize_config.json",
                                        "quant_config.json"};
    for (size_t i = 0; i < COUNT_OF(files) && !*settings; i++) {
        json_object *file;
        TRY(model_file_read_json(source, files[i], &file, error));
        json_object *inner = json_get_object(file, "quantization");
        *settings = json_object_get(inner ? inner : file);
        json_object_put(file);
    }
    return LATHE_OK;
}

static const method *find_method(joiner *j) {
    /* gpt-oss's tensors say what they are, so its files need no settings. */
    const char *name = j->settings ? method_name(j->settings) : "mxfp4";
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcmp(name, methods[i].name) == 0) return &methods[i];
    joiner_refuse(j, "by %.80s", name);
    return NULL;
}

/* These prepare activations or a cache in fewer bits. lathe has its own ways with both. */
static bool is_about_activations(const tensor *t) {
    static const char *const endings[] = {".input_scale",      ".input_global_scale",
                                          ".input_zero_point", ".input_scale_ub",
                                          ".output_scale",     ".activation_scale",
                                          ".k_scale",          ".v_scale",
                                          ".kv_scale",         ".q_scale",
                                          ".prob_scale",       ".k_zero_point",
                                          ".v_zero_point"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (reader_ends_with(t->name, endings[i])) return true;
    return false;
}

static void join_all(joiner *j) {
    const method *chosen = find_method(j);
    if (chosen && chosen->check) chosen->check(j);
    joiner_read_groups(j);
    size_t count = model_file_tensor_count(j->source);
    for (size_t i = 0; chosen && i < count && j->status == LATHE_OK; i++) {
        j->codes = model_file_tensor_at(j->source, i);
        if (j->settings && is_about_activations(j->codes))
            j->is_taken[i] = true;
        else if (j->codes->unsupported_type)
            chosen->join(j);
    }
}

static lathe_status replace_parts(joiner *j) {
    model_file *source = j->source;
    for (size_t i = 0; i < model_file_tensor_count(source); i++)
        if (!j->is_taken[i])
            buffer_append(&j->joined, model_file_tensor_at(source, i), sizeof(tensor));
    if (j->joined.failed) return FAIL_MEMORY(j->error);
    buffer parts = source->tensors;
    source->tensors = j->joined;
    j->joined = parts;
    return reader_index_tensors(source, source->folder, j->error);
}

lathe_status quantised_join(model_file *source, lathe_error *error) {
    joiner j = {.source = source, .error = error};
    TRY(read_settings(source, &j.settings, error));
    j.is_taken = calloc(model_file_tensor_count(source) + 1, sizeof *j.is_taken);
    if (j.is_taken) {
        join_all(&j);
        if (j.status == LATHE_OK) j.status = replace_parts(&j);
    } else {
        j.status = FAIL_MEMORY(error);
    }
    free(j.is_taken);
    buffer_free(&j.joined);
    json_object_put(j.settings);
    return j.status;
}
