#include "models/usage.h"

#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/recipe.h"

json_object *usage_read_json(loader *l, const char *name) {
    json_object *json = NULL;
    if (l->status == LATHE_OK) l->status = model_file_read_json(l->source, name, &json, l->error);
    return json;
}

/* ---- Sampling ---- */

static names names_of(sampling_key key) {
    return (names){SAMPLING_SETTINGS[key].hugging_face, SAMPLING_SETTINGS[key].gguf};
}

static void recommend(loader *l, model_traits *traits, sampling_key key, double value) {
    sampling_layer_set(&traits->sampling, key, value);
    notes_sampling(l, names_of(key), traits->sampling.values[key]);
}

static void read_recommended(loader *l, const json_object *settings, sampling_key key,
                             model_traits *traits) {
    setting s = loader_member(settings, loader_name(l, names_of(key)));
    if (!s.value) return;
    if (json_is_number(s.value) && sampling_accepts(key, json_object_get_double(s.value)))
        recommend(l, traits, key, json_object_get_double(s.value));
    else
        loader_fail(l, LATHE_ERROR_FORMAT, "%s in %s should be a number from %g to %g; correct it",
                    s.key, l->is_gguf ? "the GGUF metadata" : "generation_config.json",
                    SAMPLING_SETTINGS[key].minimum, SAMPLING_SETTINGS[key].maximum);
}

static void read_suppressed_tokens(loader *l, const json_object *settings, model_traits *traits) {
    const metadata_array *array = model_file_array(l->source, "tokenizer.ggml.suppress_tokens");
    const json_object *list = json_get(settings, "suppress_tokens");
    bool is_array = array && array->integers;
    size_t count = is_array ? array->count : json_length(list);
    if (count > MAX_SUPPRESSED_TOKENS) {
        loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                    "suppress_tokens lists %zu tokens, and the limit is %d; shorten the list",
                    count, MAX_SUPPRESSED_TOKENS);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        const json_object *item = is_array ? NULL : json_object_array_get_idx(list, i);
        if (!is_array && !json_is_number(item))
            loader_fail(l, LATHE_ERROR_FORMAT,
                        "suppress_tokens should list token ids; correct generation_config.json");
        int64_t token = is_array ? array->integers[i] : json_object_get_int64(item);
        if (token >= 0 && token < traits->vocabulary)
            traits->suppressed[traits->suppressed_count++] = (lathe_token)token;
    }
}

void usage_read_sampling(loader *l, model_traits *traits) {
    json_object *file = usage_read_json(l, "generation_config.json");
    const json_object *settings = file ? file : model_file_config(l->source);
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++)
        if (SAMPLING_SETTINGS[key].hugging_face) read_recommended(l, settings, key, traits);
    if (!json_get_bool(file, "do_sample", true)) recommend(l, traits, SAMPLING_TEMPERATURE, 0);
    read_suppressed_tokens(l, settings, traits);
    json_object_put(file);
}

/* ---- Pooling ---- */

static const struct {
    pooling kind;
    int64_t gguf_number;
    const char *mode, *flag; /* the two spellings of sentence-transformers */
} poolings[] = {
    {POOL_LAST, 0, "lasttoken", "pooling_mode_lasttoken"}, /* GGUF's "none" */
    {POOL_MEAN, 1, "mean", "pooling_mode_mean_tokens"},
    {POOL_FIRST, 2, "cls", "pooling_mode_cls_token"},
    {POOL_LAST, 3, "lasttoken", "pooling_mode_lasttoken"},
};

/* One setting that turns a pooling on. */
static void choose_pooling(loader *l, setting s, model_traits *traits) {
    bool is_number = json_object_is_type(s.value, json_type_int);
    for (size_t i = 0; i < COUNT_OF(poolings); i++) {
        if ((is_number && json_object_get_int64(s.value) == poolings[i].gguf_number) ||
            strcmp(s.key, poolings[i].flag) == 0 ||
            strcmp(json_object_get_string(s.value), poolings[i].mode) == 0) {
            traits->pooling = poolings[i].kind;
            if (l->notes) l->notes->states_pooling = !is_number || poolings[i].gguf_number != 0;
            return;
        }
    }
    loader_refuse(l, s, "that pooling");
}

static void read_pooling_file(loader *l, json_object *file, model_traits *traits) {
    static const char prefix[] = "pooling_mode";
    int chosen = 0;
    json_object_object_foreach(file, key, value) {
        if (strncmp(key, prefix, strlen(prefix)) != 0 || !json_object_get_boolean(value)) continue;
        choose_pooling(l, loader_member(file, key), traits);
        if (chosen++) loader_refuse(l, loader_member(file, key), "several poolings at once");
    }
}

/* sentence-transformers can put further layers after the pooling. */
static void refuse_dense_modules(loader *l) {
    json_object *modules = usage_read_json(l, "modules.json");
    for (size_t i = 0; i < json_length(modules); i++) {
        json_object *module = json_object_array_get_idx(modules, i);
        if (strstr(json_get_string(module, "type", ""), ".Dense"))
            loader_refuse(l, loader_member(module, "type"), "layers after the pooling");
    }
    json_object_put(modules);
}

void usage_choose_pooling(loader *l, json_object *file, model_traits *traits) {
    setting type = loader_setting(l, (names){NULL, "pooling_type"});
    bool is_unstated = traits->is_encoder && json_object_get_int(type.value) == 0;
    if (type.value && !is_unstated) choose_pooling(l, type, traits);
    if (json_object_is_type(file, json_type_object)) read_pooling_file(l, file, traits);
}

void usage_read_pooling(loader *l, model_traits *traits) {
    traits->pooling = POOL_LAST;
    traits->output_width = traits->width;
    json_object *file = usage_read_json(l, "1_Pooling/config.json");
    usage_choose_pooling(l, file, traits);
    recipe_read_prompts(l, &traits->recipe);
    json_object_put(file);
    refuse_dense_modules(l);
}
