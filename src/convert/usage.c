/* What goes with a model: its tokenizer, chat template, stop ids, sampling defaults and pooling,
 * and the parts of its Modelfile. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/model_files.h"
#include "convert/conversion.h"
#include "text/tokenizer/writers.h"

static const char *const COMPANION_FILES[] = {
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "modules.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
};

static const struct {
    int gguf_number;
    const char *flag; /* of sentence-transformers */
} POOLINGS[] = {[POOL_LAST] = {3, "pooling_mode_lasttoken"},
                [POOL_MEAN] = {1, "pooling_mode_mean_tokens"},
                [POOL_FIRST] = {2, "pooling_mode_cls_token"}};

bool conversion_is_model_file(const char *name) {
    for (size_t i = 0; i < COUNT_OF(COMPANION_FILES); i++)
        if (strcmp(name, COMPANION_FILES[i]) == 0) return true;
    return strcmp(name, "config.json") == 0 || strcmp(name, "model.safetensors.index.json") == 0;
}

static void put_sampling(conversion *c, json_object *settings, const json_object *noted,
                         const char *suppressed_key) {
    json_object_iter member;
    json_object_object_foreachC(noted, member) {
        json_put(&c->failed, settings, member.key,
                 strstr(member.key, "top_k") ? json_object_new_int(json_object_get_int(member.val))
                                             : conversion_real(json_object_get_double(member.val)));
    }
    if (!c->traits.suppressed_count) return;
    json_object *list = json_put(&c->failed, settings, suppressed_key, json_object_new_array());
    for (int32_t i = 0; i < c->traits.suppressed_count; i++)
        json_push(&c->failed, list, json_object_new_int(c->traits.suppressed[i]));
}

/* ---- GGUF ---- */

static void copy_array(conversion *c, const char *key) {
    const metadata_array *array = model_file_array(c->source, key);
    if (!array) return;
    json_object *list = json_put(&c->failed, c->model.settings, key, json_object_new_array());
    for (size_t i = 0; i < array->count; i++)
        json_push(&c->failed, list,
                  array->strings  ? json_object_new_string_len(array->strings[i].data,
                                                               (int)array->strings[i].length)
                  : array->floats ? json_object_new_double(array->floats[i])
                                  : json_object_new_int(array->integers[i]));
}

static void copy_gguf_arrays(conversion *c) {
    static const char *const keys[] = {"tokenizer.ggml.tokens",
                                       "tokenizer.ggml.token_type",
                                       "tokenizer.ggml.scores",
                                       "tokenizer.ggml.merges",
                                       "tokenizer.ggml.eos_token_ids",
                                       "tokenizer.ggml.suppress_tokens",
                                       "tokenizer.ggml.precompiled_charsmap"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) copy_array(c, keys[i]);
}

static lathe_status respell_for_gguf(conversion *c, lathe_error *error) {
    json_object *settings = c->model.settings;
    put_sampling(c, settings, c->notes.gguf_sampling, "tokenizer.ggml.suppress_tokens");
    if (c->notes.states_pooling)
        conversion_set(c, "pooling_type",
                       json_object_new_int(POOLINGS[c->traits.pooling].gguf_number));
    if (c->tokenizer)
        return tokenizer_write_gguf(c->tokenizer, c->traits.vocabulary, settings, error);
    json_put(&c->failed, settings, "tokenizer.ggml.model", json_object_new_string("none"));
    return LATHE_OK;
}

/* ---- A folder ---- */

static lathe_status copy_files(conversion *c, lathe_error *error) {
    for (size_t i = 0; i < COUNT_OF(COMPANION_FILES); i++) {
        char *text;
        size_t length;
        TRY(model_file_read_text(c->source, COMPANION_FILES[i], &text, &length, error));
        if (text)
            json_put(&c->failed, c->model.files, COMPANION_FILES[i],
                     length < INT32_MAX ? json_object_new_string_len(text, (int)length) : NULL);
        free(text);
    }
    /* A model with towers may name its stop ids beside its text settings. */
    json_object *stops = json_get(model_file_config(c->source), "eos_token_id");
    if (stops) conversion_set(c, "eos_token_id", json_object_get(stops));
    return LATHE_OK;
}

static void add_pooling_files(conversion *c) {
    json_put(&c->failed, c->model.files, "modules.json",
             json_tokener_parse("[{'idx': 0, 'name': '0', 'path': '',"
                                "  'type': 'sentence_transformers.models.Transformer'},"
                                " {'idx': 1, 'name': '1', 'path': '1_Pooling',"
                                "  'type': 'sentence_transformers.models.Pooling'}]"));
    json_object *file =
        json_put(&c->failed, c->model.files, "1_Pooling/config.json", json_object_new_object());
    json_put(&c->failed, file, "word_embedding_dimension", json_object_new_int(c->traits.width));
    for (size_t i = 0; i < COUNT_OF(POOLINGS); i++)
        json_put(&c->failed, file, POOLINGS[i].flag,
                 json_object_new_boolean(i == c->traits.pooling));
}

static lathe_status respell_for_folder(conversion *c, lathe_error *error) {
    json_object *generation =
        json_put(&c->failed, c->model.files, "generation_config.json", json_object_new_object());
    if (!generation) return LATHE_OK;
    /* transformers calls a temperature of 0 an error, and sampling settings beside it too. */
    const sampling_layer *stated = &c->traits.sampling;
    bool is_greedy =
        stated->states[SAMPLING_TEMPERATURE] && stated->values[SAMPLING_TEMPERATURE] == 0;
    put_sampling(c, generation, c->notes.hugging_face_sampling, "suppress_tokens");
    if (json_object_object_length(c->notes.hugging_face_sampling))
        json_put(&c->failed, generation, "do_sample", json_object_new_boolean(!is_greedy));
    if (is_greedy) json_object_object_del(generation, "temperature");
    if (c->notes.states_pooling) add_pooling_files(c);
    if (!c->tokenizer) return LATHE_OK;
    TRY(tokenizer_write_ids(c->tokenizer, generation, error));
    TRY(tokenizer_write_ids(c->tokenizer, c->model.settings, error));
    return tokenizer_write_folder(c->tokenizer, c->model.files, error);
}

/* No format has keys of its own for these, so all get the same ones. */
static void put_modelfile(conversion *c) {
    bool has_any = false;
    for (model_part part = 0; part < MODEL_PART_COUNT; part++) {
        const char *text = model_files_get(model_file_parts(c->source), part);
        if (!text) continue;
        json_put(&c->failed, c->model.settings, MODEL_PARTS[part].key,
                 json_object_new_string(text));
        has_any = true;
    }
    if (has_any)
        conversion_log(c, false, "kept the Modelfile's parts, which other programs will not read");
}

lathe_status conversion_build_usage(conversion *c, lathe_error *error) {
    put_modelfile(c);
    bool has_files = !model_file_has_gguf_tokenizer(c->source);
    if (c->target->has_gguf_names && c->notes.is_gguf && !has_files) {
        copy_gguf_arrays(c);
        return LATHE_OK;
    }
    if (c->target->has_gguf_names) return respell_for_gguf(c, error);
    c->model.files = json_object_new_object();
    if (!c->model.files) return FAIL_MEMORY(error);
    if (has_files) return copy_files(c, error);
    return respell_for_folder(c, error);
}
