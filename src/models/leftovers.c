#include "models/leftovers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"

/* AutoGPTQ gave every matrix a bias, whether or not the model has one. */
static bool is_bias_of_zeros(const tensor *t) {
    const char *ending = strrchr(t->name, '.');
    if (!ending || strcmp(ending, ".bias") != 0 || t->unsupported_type) return false;
    for (size_t i = 0; i < t->bytes; i++)
        if (t->data[i] != 0) return false;
    return true;
}

/* Old model files saved rotary tables, and Transformer Engine saves its own state. */
static bool says_nothing(const tensor *t) {
    return strstr(t->name, ".rotary_emb.") || strstr(t->name, "._extra_state") ||
           is_bias_of_zeros(t);
}

/* Such as a bias or a scale, of a matrix that the plan multiplies by. */
static bool is_beside_a_used_weight(const loader *l, const char *name) {
    const char *ending = strrchr(name, '.');
    if (!ending) return false;
    char sibling[256];
    snprintf(sibling, sizeof sibling, "%.*s.weight", (int)(ending - name), name);
    const tensor *t = model_file_find_tensor(l->source, sibling);
    return t && l->used[t - model_file_tensor_at(l->source, 0)];
}

/* Of the decoder; or -1. */
static long layer_of(const char *name) {
    const char *word = strstr(name, "backbone.") ? "backbone.layers." : "model.layers.";
    const char *found = strstr(name, word);
    return found ? strtol(found + strlen(word), NULL, 10) : -1;
}

/* transformers passes over whatever its class has no place for: a value head, a draft's heads, an
 * optimiser's state. That is safe unless the tensor suggests that the class is the wrong one. */
static bool is_trainers(const loader *l, const model_traits *traits, const char *name) {
    json_object *config = model_file_config(l->source);
    json_object *classes = json_get_array(config, "architectures");
    const char *class =
        classes ? json_object_get_string(json_object_array_get_idx(classes, 0)) : "";
    if (l->is_gguf || (class && strstr(class, "Classification"))) return false;
    long layer = layer_of(name);
    if (layer >= traits->layers)
        return layer - traits->layers <
               json_get_integer(l->settings, "num_nextn_predict_layers", 0);
    bool has_own_code = json_get(config, "auto_map");
    return !(layer >= 0 && has_own_code) && !is_beside_a_used_weight(l, name);
}

void leftovers_check(loader *l, model_traits *traits) {
    for (size_t i = 0; i < model_file_tensor_count(l->source); i++) {
        const tensor *t = model_file_tensor_at(l->source, i);
        if (l->used[i] || says_nothing(t)) continue;
        if (!is_trainers(l, traits, t->name)) {
            loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                        "tensor %s has no place in the %s model that %s describes; check that the "
                        "files belong together, or choose another model",
                        t->name, l->architecture, loader_settings_place(l));
            return;
        }
        if (traits->leftover_count++ == 0) traits->first_leftover = t->name;
    }
}
