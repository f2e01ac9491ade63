#include "models/notes.h"

#include <string.h>

#include "base/json.h"
#include "base/json_build.h"
#include "base/json_edit.h"

static bool is_noting(const loader *l) { return l->notes && l->status == LATHE_OK; }

static void check(loader *l, bool is_allocated) {
    if (!is_allocated) loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
}

void notes_start(loader *l) {
    model_notes *notes = l->notes;
    if (!is_noting(l)) return;
    notes->is_gguf = l->is_gguf;
    notes->expert_module = "mlp.experts";
    check(l, (notes->hugging_face = json_object_new_object()) &&
                 (notes->gguf = json_object_new_object()) &&
                 (notes->hugging_face_sampling = json_object_new_object()) &&
                 (notes->gguf_sampling = json_object_new_object()) &&
                 (notes->spellings = json_object_new_object()));
}

void notes_free(model_notes *notes) {
    json_object_put(notes->stated);
    json_object_put(notes->defaults);
    json_object_put(notes->hugging_face);
    json_object_put(notes->gguf);
    json_object_put(notes->hugging_face_sampling);
    json_object_put(notes->gguf_sampling);
    json_object_put(notes->spellings);
    buffer_free(&notes->tensors);
}

/* ---- Settings ---- */

static void put(loader *l, json_object *settings, const char *key, json_object *value) {
    if (key) check(l, json_edit_set(settings, key, json_object_get(value), NULL) == LATHE_OK);
}

/* Takes over `value`. */
static void put_both(loader *l, names name, json_object *value) {
    put(l, l->notes->hugging_face, name.hugging_face, value);
    put(l, l->notes->gguf, name.gguf, value);
    json_object_put(value);
}

void notes_count(loader *l, names name, int64_t value) {
    if (is_noting(l)) put_both(l, name, json_object_new_int64(value));
}

void notes_flag(loader *l, names name, bool value) {
    if (is_noting(l)) put_both(l, name, json_object_new_boolean(value));
}

void notes_text(loader *l, names name, const char *value) {
    if (is_noting(l)) put_both(l, name, json_object_new_string(value));
}

void notes_json(loader *l, names name, json_object *value) {
    if (is_noting(l))
        put_both(l, name, value);
    else
        json_object_put(value);
}

static void push(loader *l, json_object *settings, const char *key, json_object *value) {
    if (!key) return;
    bool failed = false;
    json_object *list = json_get(settings, key);
    if (!list) list = json_put(&failed, settings, key, json_object_new_array());
    json_push(&failed, list, json_object_get(value));
    check(l, !failed);
}

void notes_item(loader *l, names name, json_object *value) {
    if (is_noting(l)) {
        push(l, l->notes->hugging_face, name.hugging_face, value);
        push(l, l->notes->gguf, name.gguf, value);
    }
    json_object_put(value);
}

void notes_experts(loader *l, expert_layout layout) {
    if (!l->notes) return;
    l->notes->expert_layout = layout;
    if (layout == EXPERTS_AS_LINEARS) l->notes->expert_module = "block_sparse_moe";
}

void notes_class(loader *l, const char *name) {
    if (l->notes) l->notes->model_class = name;
}

void notes_setting(loader *l, setting s, json_object *value) {
    names name = s.name;
    if (is_noting(l) && name.hugging_face && name.gguf &&
        strncmp(name.gguf, "rope.", strlen("rope.")) != 0) {
        if (json_get(l->notes->hugging_face, name.hugging_face)) name.hugging_face = NULL;
        if (json_get(l->notes->gguf, name.gguf)) name.gguf = NULL;
        put_both(l, name, json_object_get(value));
    }
    json_object_put(value);
}

void notes_sampling(loader *l, names name, double value) {
    if (!is_noting(l)) return;
    json_object *number = json_object_new_double(value);
    put(l, l->notes->hugging_face_sampling, name.hugging_face, number);
    put(l, l->notes->gguf_sampling, name.gguf, number);
    json_object_put(number);
}

/* ---- Tensors ---- */

void notes_spelling(loader *l, const char *read_as, names name) {
    if (!is_noting(l) || json_get(l->notes->spellings, read_as)) return;
    json_object *both = json_object_new_object();
    check(l, json_edit_set(l->notes->spellings, read_as, both, NULL) == LATHE_OK &&
                 !json_edit_set(both, "hugging_face", json_object_new_string(name.hugging_face),
                                NULL) &&
                 !json_edit_set(both, "gguf", json_object_new_string(name.gguf), NULL));
}

static names spellings_of(const loader *l, const char *read_as) {
    const json_object *both = json_get(l->notes->spellings, read_as);
    return (names){json_get_string(both, "hugging_face", NULL),
                   json_get_string(both, "gguf", NULL)};
}

void notes_piece(loader *l, names name, tensor_shape shape, weight piece) {
    notes_spelling(l, name.gguf, name);
    noted_tensor *noted = notes_last_tensor(l);
    if (!noted) return;
    piece.name = noted->stored.name;
    noted->name = spellings_of(l, name.gguf);
    noted->shape = shape;
    noted->stored = piece;
}

void notes_tensor(loader *l, const char *read_as, tensor_shape shape, weight stored) {
    if (!is_noting(l)) return;
    noted_tensor noted = {.name = spellings_of(l, read_as),
                          .layer = l->builder.layer,
                          .shape = shape,
                          .stored = stored};
    buffer_append(&l->notes->tensors, &noted, sizeof noted);
    check(l, !l->notes->tensors.failed);
}

void notes_implied_vector(loader *l, const char *gguf, const float *values, int64_t length) {
    if (!values) return;
    weight w = {"", TYPE_F32, 1, length, .data = (const uint8_t *)values};
    notes_spelling(l, gguf, (names){"", gguf});
    notes_tensor(l, gguf, (tensor_shape){1, {length}}, w);
    noted_tensor *noted = notes_last_tensor(l);
    if (!noted) return;
    noted->name.hugging_face = NULL;
    noted->floats = values;
}

noted_tensor *notes_last_tensor(const loader *l) {
    if (!is_noting(l) || !l->notes->tensors.length) return NULL;
    return (noted_tensor *)(l->notes->tensors.data + l->notes->tensors.length) - 1;
}
