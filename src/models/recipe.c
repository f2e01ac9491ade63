#include "models/recipe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/usage.h"

enum { GGUF_POOLING_RANK = 4, FIRST_GGUF_DENSE = 2, MAX_DENSE_LAYERS = 8 };

#define GENERAL_FILE "config_sentence_transformers.json"

/* ---- Settings ---- */

/* A member of one of the folder's files, or a GGUF key. */
static setting stated(const loader *l, const json_object *file, const char *key, const char *gguf) {
    return l->is_gguf ? loader_setting(l, (names){NULL, gguf}) : loader_member(file, key);
}

static bool read_flag(loader *l, const json_object *file, const char *key, const char *gguf,
                      bool usual) {
    bool value = loader_flag(l, stated(l, file, key, gguf), usual);
    if (value != usual) notes_flag(l, (names){NULL, gguf}, value);
    return value;
}

static const char *keep_text(loader *l, const char *text) {
    size_t bytes = strlen(text) + 1;
    char *kept =
        bytes < INT32_MAX
            ? (char *)plan_new_floats(&l->builder, divide_up((int64_t)bytes, sizeof(float)))
            : NULL;
    return kept ? memcpy(kept, text, bytes) : "";
}

bool recipe_names_class(const loader *l, const char *part) {
    json_object *classes = json_get_array(model_file_config(l->source), "architectures");
    const char *class =
        classes ? json_object_get_string(json_object_array_get_idx(classes, 0)) : NULL;
    return class && strstr(class, part);
}

static void read_prompt_list(loader *l, json_object *file, model_recipe *recipe) {
    setting names_list = stated(l, NULL, "", "recipe.prompt_names");
    setting texts = stated(l, file, "prompts", "recipe.prompts");
    size_t count = json_length(names_list.value);
    if (json_object_is_type(texts.value, json_type_object))
        count = (size_t)json_object_object_length(texts.value);
    struct lh_entry *entry =
        count && !names_list.value ? json_object_get_object(texts.value)->head : NULL;
    if (count > MAX_PROMPTS) loader_refuse(l, texts, "more than 64 prompts");
    for (int32_t i = 0; l->status == LATHE_OK && i < (int32_t)count; i++) {
        const char *name =
            entry ? lh_entry_k(entry) : loader_text(l, loader_for_layer(l, names_list, i), "");
        setting text = entry ? loader_member(texts.value, name) : loader_for_layer(l, texts, i);
        recipe->prompt_names[i] = keep_text(l, name);
        recipe->prompts[recipe->prompt_count++] = keep_text(l, loader_text(l, text, ""));
        notes_item(l, (names){NULL, "recipe.prompt_names"}, json_object_new_string(name));
        notes_item(l, (names){NULL, "recipe.prompts"}, json_object_new_string(recipe->prompts[i]));
        if (entry) entry = lh_entry_next(entry);
    }
}

void recipe_read_prompts(loader *l, model_recipe *recipe) {
    json_object *file = usage_read_json(l, GENERAL_FILE);
    read_prompt_list(l, file, recipe);
    static const char key[] = "recipe.default_prompt_name";
    const char *usual = loader_text(l, stated(l, file, "default_prompt_name", key), NULL);
    if (usual) recipe->default_prompt_name = keep_text(l, usual);
    if (usual) notes_text(l, (names){NULL, key}, usual);
    json_object_put(file);
}

/* A tokenizer with no limit states a huge one. */
static void read_input_rules(decoder *d) {
    static const char key[] = "recipe.longest_input";
    loader *l = d->loader;
    model_recipe *recipe = &d->traits->recipe;
    json_object *file = usage_read_json(l, "sentence_bert_config.json");
    json_object *tokenizer = usage_read_json(l, "tokenizer_config.json");
    json_object *limit = stated(l, file, "max_seq_length", key).value;
    double longest =
        json_object_get_double(limit ? limit : json_get(tokenizer, "model_max_length"));
    if (longest >= 1 && longest < d->traits->context) {
        recipe->longest_input = (int32_t)longest;
        notes_count(l, (names){NULL, key}, recipe->longest_input);
    }
    recipe->lowers_case = read_flag(l, file, "do_lower_case", "recipe.lowers_case", false);
    json_object_put(tokenizer);
    json_object_put(file);
    recipe_read_prompts(l, recipe);
    d->traits->lacks_head = true;
}

/* ---- The modules of sentence-transformers ---- */

static bool is_module(const json_object *module, const char *class) {
    const char *type = json_get_string(module, "type", ""), *dot = strrchr(type, '.');
    return dot && strcmp(dot + 1, class) == 0;
}

/* A module's file. Its folder must lie directly in the model's. */
static tensor_name module_file(loader *l, const json_object *module, const char *name) {
    const char *folder = json_get_string(module, "path", "");
    if (!*folder || *folder == '.' || strchr(folder, '/') || strlen(folder) > 64)
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "modules.json has the path \"%.80s\", which should name a folder beside it; "
                    "download the model again",
                    folder);
    tensor_name path;
    snprintf(path.text, sizeof path.text, "%.64s/%s", folder, name);
    return path;
}

static json_object *module_settings(loader *l, const json_object *module) {
    tensor_name path = module_file(l, module, "config.json");
    json_object *file = usage_read_json(l, path.text);
    if (!json_object_is_type(file, json_type_object))
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "modules.json needs %s, which is missing or damaged; download the model again",
                    path.text);
    return file;
}

/* ---- Embeddings ---- */

value_id recipe_pool(decoder *d, value_id x) {
    plan_builder *builder = &d->loader->builder;
    if (d->traits->pooling != POOL_LAST)
        x = plan_pool(builder, x, (pool_op){d->traits->pooling == POOL_FIRST});
    builder->rounds_matrices = false;
    return plan_select(builder, x);
}

/* Takes d->hidden through `name`.weight, which has as many columns as that, and any bias. `from`
 * reads the file that holds them. They are copied, so it need not stay open. */
static void add_dense(decoder *d, loader *from, const char *name, int32_t index, bool has_tanh) {
    loader *l = d->loader;
    char read_as[2][48], kept_as[3][48];
    static const char *const endings[] = {".weight", ".bias", "_has_tanh"};
    for (int i = 0; i < 3; i++) {
        if (i < 2) snprintf(read_as[i], sizeof read_as[i], "%s%s", name, endings[i]);
        snprintf(kept_as[i], sizeof kept_as[i], "dense_%d%s", FIRST_GGUF_DENSE + index, endings[i]);
    }
    const tensor *t = loader_find(from, read_as[0]);
    int64_t rows = t ? max64(tensor_row_count(t), 1) : 1, columns = d->traits->output_width;
    tensor_shape shapes[] = {{2, {rows, columns}}, {1, {rows}}};
    const float *values[2] = {NULL, NULL};
    for (int i = 0; i < 1 + loader_has(from, read_as[1]); i++) {
        values[i] = loader_floats(from, read_as[i], shapes[i]);
        noted_tensor *noted = notes_last_tensor(from);
        if (noted) noted->name.gguf = keep_text(from, kept_as[i]);
        if (noted && from != l)
            noted->stored = (weight){"", TYPE_F32, i ? 1 : rows, i ? rows : columns,
                                     .data = (const uint8_t *)values[i]};
    }
    weight matrix = {"dense", TYPE_F32, rows, columns, .data = (const uint8_t *)values[0]};
    d->hidden = plan_linear(&from->builder, d->hidden, (linear_op){matrix, values[1]});
    if (has_tanh) d->hidden = plan_scale(&from->builder, d->hidden, (scale_op){1, 1});
    if (has_tanh) notes_flag(from, (names){NULL, kept_as[2]}, true);
    d->traits->output_width = (int32_t)rows;
}

static void add_dense_module(decoder *d, const json_object *module, int32_t index) {
    loader *l = d->loader;
    json_object *file = module_settings(l, module);
    setting function = loader_member(file, "activation_function");
    const char *class = loader_text(l, function, ".Tanh");
    bool has_tanh = strstr(class, ".Tanh") && !strstr(class, "shrink");
    if (!has_tanh && !strstr(class, ".Identity")) loader_refuse(l, function, "that activation");
    setting output = loader_member(file, "module_output_name");
    if (strcmp(loader_text(l, output, "sentence_embedding"), "sentence_embedding") != 0)
        loader_refuse(l, output, "a dense layer with that output");
    if (json_get_bool(file, "use_residual", false))
        loader_refuse(l, loader_member(file, "use_residual"), "such a dense layer");
    json_object_put(file);

    model_file *weights = NULL;
    tensor_name path = module_file(l, module, "model.safetensors");
    lathe_error cause;
    if (l->status == LATHE_OK && model_file_open_beside(l->source, path.text, &weights, &cause))
        loader_fail(l, LATHE_ERROR_FORMAT, "cannot read the dense layer %s: %s", path.text,
                    cause.message);
    bool *used = weights ? calloc(model_file_tensor_count(weights) + 1, sizeof *used) : NULL;
    if (!used) loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
    if (used && l->status == LATHE_OK) {
        loader own = *l;
        own.source = weights, own.used = used;
        add_dense(d, &own, "linear", index, has_tanh);
        l->builder = own.builder, l->status = own.status;
    }
    free(used);
    model_file_free(weights);
}

/* Ollama numbers them from 0. */
static void add_gguf_dense_layers(decoder *d) {
    loader *l = d->loader;
    bool is_ollamas = loader_has(l, "dense.0.weight");
    for (int32_t i = 0; i < MAX_DENSE_LAYERS; i++) {
        char name[24], key[40];
        snprintf(name, sizeof name, "dense%c%d", is_ollamas ? '.' : '_',
                 is_ollamas ? i : FIRST_GGUF_DENSE + i);
        snprintf(key, sizeof key, "%s.weight", name);
        if (!loader_has(l, key)) return;
        snprintf(key, sizeof key, "%s_has_tanh", name);
        add_dense(d, l, name, i, loader_flag(l, loader_setting(l, (names){NULL, key}), false));
    }
}

/* They must come as a transformer, a pooling, any dense layers, and perhaps a normalisation. */
static void add_modules(decoder *d, value_id x, const json_object *modules) {
    loader *l = d->loader;
    model_recipe *recipe = &d->traits->recipe;
    size_t count = json_length(modules), next = 2;
    bool has_pooling = count > 1 && is_module(json_object_array_get_idx(modules, 1), "Pooling");
    json_object *file =
        has_pooling ? module_settings(l, json_object_array_get_idx(modules, 1)) : NULL;
    usage_choose_pooling(l, file, d->traits);
    recipe->skips_prompt = !read_flag(l, file, "include_prompt", "recipe.pools_prompt", true);
    json_object_put(file);
    d->hidden = recipe_pool(d, x);
    if (!has_pooling) next = 1;
    for (; next < count && next < 2 + MAX_DENSE_LAYERS && has_pooling &&
           is_module(json_object_array_get_idx(modules, next), "Dense");
         next++)
        add_dense_module(d, json_object_array_get_idx(modules, next), (int32_t)next - 2);
    bool normalises =
        next < count && is_module(json_object_array_get_idx(modules, next), "Normalize");
    if (next + normalises < count)
        loader_refuse(l,
                      loader_member(json_object_array_get_idx(modules, next + normalises), "type"),
                      "that module in that place");
    recipe->keeps_length = !normalises;
}

void recipe_finish_embedding(decoder *d, value_id x) {
    loader *l = d->loader;
    model_traits *traits = d->traits;
    traits->pooling = POOL_MEAN;
    traits->output_width = traits->width;
    json_object *modules = usage_read_json(l, "modules.json");
    add_modules(d, x, modules);
    json_object_put(modules);
    setting normalises = loader_setting(l, (names){NULL, "normalize_embeddings"});
    if (l->is_gguf) traits->recipe.keeps_length = !loader_flag(l, normalises, true);
    if (l->is_gguf) add_gguf_dense_layers(d);
    notes_flag(l, normalises.name, !traits->recipe.keeps_length);
    if (l->notes) l->notes->states_pooling = true;
    read_input_rules(d);
}

/* ---- Scores ---- */

void recipe_read_scoring(decoder *d, pair_form form) {
    static const char key[] = "recipe.score_activation";
    loader *l = d->loader;
    const json_object *config = model_file_config(l->source);
    json_object *file = usage_read_json(l, GENERAL_FILE);
    setting function = stated(l, file, "activation_fn", key);
    if (!function.value)
        function = loader_member(json_get(config, "sentence_transformers"), "activation_fn");
    if (!function.value) function = loader_member(config, "sbert_ce_default_activation_function");
    const char *class = loader_text(l, function, ".Sigmoid");
    d->traits->recipe.scores_by_logit = strstr(class, ".Identity");
    if (!d->traits->recipe.scores_by_logit && !strstr(class, ".Sigmoid"))
        loader_refuse(l, function, "that activation of a score");
    if (function.value) notes_text(l, (names){NULL, key}, class);
    json_object_put(file);
    notes_count(l, (names){NULL, "pooling_type"}, GGUF_POOLING_RANK);
    d->traits->recipe.pair = form;
    d->traits->output_width = 1;
    read_input_rules(d);
}

/* The rows of `head` for "yes" and for "no", which may be -1. */
typedef struct answer_rows {
    weight head;
    int64_t yes, no;
} answer_rows;

static bool find_answer_rows(decoder *d, answer_rows *out) {
    loader *l = d->loader;
    const char *name = loader_name(l, (names){"score.weight", "cls.output.weight"});
    const tensor *t = loader_find(l, name);
    if (t && (l->is_gguf || recipe_names_class(l, "SequenceClassification"))) {
        int64_t rows = l->is_gguf && tensor_row_count(t) == 2 ? 2 : 1;
        *out = (answer_rows){loader_matrix(l, name, rows, d->traits->width), 0, rows == 2 ? 1 : -1};
        return true;
    }
    json_object *modules = usage_read_json(l, "modules.json");
    const json_object *last =
        json_length(modules) == 2 ? json_object_array_get_idx(modules, 1) : NULL;
    json_object *file = is_module(last, "LogitScore") ? module_settings(l, last) : NULL;
    bool is_found = file != NULL;
    if (is_found)
        *out = (answer_rows){decoder_output_head(d), json_get_integer(file, "true_token_id", -1),
                             json_get_integer(file, "false_token_id", -1)};
    json_object_put(file);
    json_object_put(modules);
    return is_found;
}

/* The softmax over "yes" and "no" is the sigmoid of their difference, which one row gives. */
bool recipe_finish_causal_score(decoder *d) {
    loader *l = d->loader;
    answer_rows rows;
    if (strcmp(d->traits->family, "qwen3") != 0 || !find_answer_rows(d, &rows)) return false;
    if (rows.yes < 0 || max64(rows.yes, rows.no) >= rows.head.rows)
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "its LogitScore module names tokens that the model lacks; download it again");
    loader_refuse_column_order(l, &rows.head, "a reranker's head");
    int64_t width = d->traits->width;
    /* The difference, a decoded row, and room to gather that. */
    float *values = l->builder.failed ? NULL : plan_new_floats(&l->builder, 3 * width);
    for (int i = 0; values && i < 1 + (rows.no >= 0); i++) {
        uint8_t *scratch = (uint8_t *)(values + 2 * width);
        block_decode(rows.head.type, weight_row(&rows.head, i ? rows.no : rows.yes, scratch),
                     values + i * width, width);
    }
    for (int64_t i = 0; values && i < width; i++) values[i] -= values[width + i];
    weight difference = {"score", TYPE_F32, 1, width, .data = (const uint8_t *)values};
    d->hidden = plan_linear(&l->builder, d->hidden, (linear_op){.matrix = difference});
    recipe_read_scoring(d, PAIR_QUESTION);
    return true;
}
