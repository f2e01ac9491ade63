#include "models/loader.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "base/message.h"
#include "models/notes.h"

void loader_fail(loader *l, lathe_status status, const char *format, ...) {
    if (l->status != LATHE_OK) return;
    char message[sizeof l->error->message];
    va_list arguments;
    va_start(arguments, format);
    message_format(message, sizeof message, format, arguments);
    va_end(arguments);
    l->status = FAIL(l->error, status, "%s", message);
    l->builder.failed = true;
}

/* ---- Settings ---- */

const char *loader_settings_place(const loader *l) {
    return l->is_gguf ? "the GGUF metadata" : "config.json";
}

static const char *remedy(const loader *l) {
    return l->is_gguf ? "download or convert the model again"
                      : "correct config.json, or download the model again";
}

static const char *spell(json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? text : "?"; /* out of memory, while already failing */
}

void loader_set_defaults(loader *l, const char *json) {
    json_object_put(l->defaults);
    l->defaults = json_tokener_parse(json);
    if (!l->defaults) loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
}

setting loader_member(const json_object *object, const char *key) {
    setting s = {.value = json_get(object, key)};
    snprintf(s.key, sizeof s.key, "%s", key);
    return s;
}

setting loader_setting(const loader *l, names name) {
    setting s = {.name = name};
    if (!loader_name(l, name)) return s;
    if (l->is_gguf)
        snprintf(s.key, sizeof s.key, "%s.%s", l->architecture, name.gguf);
    else
        snprintf(s.key, sizeof s.key, "%s", name.hugging_face);
    if (!json_object_object_get_ex(l->settings, s.key, &s.value))
        s.value = json_get(l->defaults, loader_name(l, name));
    return s;
}

setting loader_for_layer(loader *l, setting s, int32_t layer) {
    if (!json_object_is_type(s.value, json_type_array)) return s;
    json_object *item = json_object_array_get_idx(s.value, (size_t)layer);
    if (!item) loader_reject(l, s, "a list with an item for each layer");
    s.value = item;
    return s;
}

void loader_reject(loader *l, setting s, const char *expected) {
    if (s.value)
        loader_fail(l, LATHE_ERROR_FORMAT, "%s has %s = %.80s, which should be %s; %s",
                    loader_settings_place(l), s.key, spell(s.value), expected, remedy(l));
    else
        loader_fail(l, LATHE_ERROR_FORMAT, "%s lacks %s; %s", loader_settings_place(l), s.key,
                    remedy(l));
}

static int32_t read_count(loader *l, setting s, int32_t otherwise) {
    if (!s.value && otherwise != REQUIRED) return otherwise;
    double value = json_is_number(s.value) ? json_object_get_double(s.value) : 0;
    if (value >= 1 && value <= INT32_MAX && value == floor(value)) return (int32_t)value;
    loader_reject(l, s, "a positive 32-bit integer");
    return 1;
}

static int32_t noted_count(loader *l, setting s, int32_t value) {
    if (l->notes) notes_setting(l, s, json_object_new_int(value));
    return value;
}

int32_t loader_count(loader *l, setting s, int32_t otherwise) {
    return noted_count(l, s, read_count(l, s, otherwise));
}

int32_t loader_count_or_zero(loader *l, setting s) {
    bool is_zero = json_is_number(s.value) && json_object_get_double(s.value) == 0;
    return noted_count(l, s, is_zero ? 0 : read_count(l, s, 0));
}

static double read_positive(loader *l, setting s, double otherwise) {
    if (!s.value && otherwise != REQUIRED) return otherwise;
    double value = json_is_number(s.value) ? json_object_get_double(s.value) : 0;
    if (value > 1e-30 && value < 1e30) return value;
    loader_reject(l, s, "a positive number");
    return 1;
}

double loader_positive(loader *l, setting s, double otherwise) {
    double value = read_positive(l, s, otherwise);
    if (l->notes) notes_setting(l, s, json_object_new_double(value));
    return value;
}

bool loader_flag(loader *l, setting s, bool otherwise) {
    bool is_flag = json_object_is_type(s.value, json_type_boolean);
    if (s.value && !is_flag) loader_reject(l, s, "true or false");
    bool value = is_flag ? json_object_get_boolean(s.value) : otherwise;
    if (l->notes) notes_setting(l, s, json_object_new_boolean(value));
    return value;
}

const char *loader_text(loader *l, setting s, const char *otherwise) {
    if (json_object_is_type(s.value, json_type_string)) return json_object_get_string(s.value);
    if (s.value) loader_reject(l, s, "a string");
    return otherwise;
}

void loader_refuse(loader *l, setting s, const char *feature) {
    loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                "the model has %s = %.80s, and lathe does not implement %s; choose another model",
                s.key, spell(s.value), feature);
}

/* ---- Tensors ---- */

const tensor *loader_find(const loader *l, const char *name) {
    const tensor *t = model_file_find_tensor(l->source, name);
    for (const tensor_alias *alias = l->aliases; !t && alias && alias->usual; alias++) {
        const char *ending = strstr(name, alias->usual);
        if (!ending) continue;
        char other[128];
        snprintf(other, sizeof other, "%.*s%s", (int)(ending - name), name, alias->other);
        t = model_file_find_tensor(l->source, other);
    }
    return t;
}

bool loader_has(const loader *l, const char *name) { return loader_find(l, name) != NULL; }

/* Files disagree about sizes of 1, as in a convolution's filters or a matrix of one row. */
static bool has_shape(const tensor *t, tensor_shape shape) {
    bool needs_its_rows = block_info_of(t->type)->code_bits;
    return shapes_agree(t->shape, t->rank, shape.sizes, shape.rank) &&
           (!needs_its_rows || tensor_matrix(t).columns == shape.sizes[shape.rank - 1]);
}

static const tensor *take_tensor(loader *l, const char *name, tensor_shape shape) {
    const tensor *t = loader_find(l, name);
    if (!t)
        loader_fail(l, LATHE_ERROR_FORMAT, "tensor %s is missing; %s", name, remedy(l));
    else if (t->unsupported_type)
        loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                    "tensor %s has type %s, which lathe does not read; use a copy of the model in "
                    "Q4_K_M, Q5_K_M, Q6_K, Q8_0 or 16-bit floats",
                    name, t->unsupported_type);
    else if (!has_shape(t, shape))
        loader_fail(l, LATHE_ERROR_FORMAT, "tensor %s has shape [%s], but %s implies [%s]; %s",
                    name, shape_spell(t->shape, t->rank).text, loader_settings_place(l),
                    shape_spell(shape.sizes, shape.rank).text, remedy(l));
    if (!t || l->status != LATHE_OK) return NULL;
    l->used[t - model_file_tensor_at(l->source, 0)] = true;
    return t;
}

weight loader_weight(loader *l, const char *name, tensor_shape shape) {
    weight w = {.rows = 1, .columns = shape.sizes[shape.rank - 1]};
    for (int i = 0; i < shape.rank - 1; i++) w.rows *= shape.sizes[i];
    const tensor *t = take_tensor(l, name, shape);
    if (!t) return w;
    w.name = t->name;
    w.type = t->type;
    w.data = t->data;
    w.packing = t->packing;
    notes_tensor(l, name, shape, w);
    return w;
}

weight loader_matrix(loader *l, const char *name, int64_t rows, int64_t columns) {
    return loader_weight(l, name, (tensor_shape){2, {rows, columns}});
}

float *loader_floats(loader *l, const char *name, tensor_shape shape) {
    weight w = loader_weight(l, name, shape);
    if (!w.data) return NULL;
    int64_t count = w.rows * w.columns;
    loader_refuse_column_order(l, &w, "vectors");
    if (count > INT32_MAX)
        loader_fail(l, LATHE_ERROR_FORMAT, "tensor %s is impossibly large; %s", name, remedy(l));
    float *values = l->status == LATHE_OK ? plan_new_floats(&l->builder, count) : NULL;
    if (!values) return NULL;
    noted_tensor *noted = notes_last_tensor(l);
    if (noted) noted->floats = values;
    uint8_t *scratch = malloc(weight_row_bytes(&w));
    if (!scratch) loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
    for (int64_t row = 0; scratch && row < w.rows; row++)
        block_decode(w.type, weight_row(&w, row, scratch), values + row * w.columns, w.columns);
    free(scratch);
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            loader_fail(l, LATHE_ERROR_FORMAT,
                        "tensor %s holds NaN or infinity; download the model again", name);
    return values;
}

float *loader_vector(loader *l, const char *name, int64_t length) {
    return loader_floats(l, name, (tensor_shape){1, {length}});
}

void loader_skip(loader *l, const char *prefix) {
    for (size_t i = 0; i < model_file_tensor_count(l->source); i++)
        if (strncmp(model_file_tensor_at(l->source, i)->name, prefix, strlen(prefix)) == 0)
            l->used[i] = true;
}

void loader_refuse_column_order(loader *l, const weight *w, const char *role) {
    if (!w->packing.column_order) return;
    loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                "tensor %s is quantised in act-order (g_idx), which lathe does not implement for "
                "%s; use a copy of the model with desc_act false, or an AWQ or GGUF copy",
                w->name, role);
}
