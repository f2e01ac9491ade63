#include "models/lora.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/half.h"
#include "base/json.h"
#include "models/delta_rows.h"
#include "models/lora_settings.h"
#include "models/row_orders.h"

#define PEFT_PREFIX "base_model.model."

enum { NAME_BYTES = 256 };

typedef struct binding {
    const plan *plan;
    const model_file *base;
    /* The base model again, with both formats' names for its tensors. */
    plan *noted_plan;
    model_traits traits;
    model_notes notes;

    model_file *file;
    bool is_gguf;
    lora_settings settings;
    bool *used;     /* [the file's tensor count] */
    buffer sources; /* pair_source[] */
    adapter *out;
    lathe_error *error;
} binding;

/* Where one matrix of the plan finds its pair in the file. */
typedef struct pair_source {
    low_rank *pair;
    const weight *matrix;
    const tensor *a, *b;
    char module[NAME_BYTES]; /* the names of those two, without their prefix and endings */
    /* The base's tensor, or piece of one, that holds the matrix; NULL if their rows lie alike. */
    const noted_tensor *noted;
    int64_t rows_before, rows;    /* of B: before those of `noted`, and in all */
    const delta_rule_op *mingled; /* if B has its rows by this op's key heads */
} pair_source;

/* ---- Finding pairs ---- */

static const tensor *take_tensor(binding *b, const char *module, const char *ending) {
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s%s", b->is_gguf ? "" : PEFT_PREFIX, module, ending);
    const tensor *t = model_file_find_tensor(b->file, name);
    if (t) b->used[t - model_file_tensor_at(b->file, 0)] = true;
    return t;
}

/* `name` is a matrix's, as the adapter's format usually spells it. */
static bool find_pair(binding *b, const char *name, pair_source *s) {
    /* PEFT's depend on the class that the model was loaded as. */
    static const char *const prefixes[] = {"",          "model.",          "model.language_model.",
                                           "backbone.", "language_model.", "language_model.model."};
    if (!name) return false;
    if (strncmp(name, "model.", strlen("model.")) == 0) name += strlen("model.");
    int length = (int)strlen(name) - (int)strlen(".weight");
    for (size_t i = 0; length > 0 && i < COUNT_OF(prefixes); i++) {
        snprintf(s->module, sizeof s->module, "%s%.*s", prefixes[i], length, name);
        s->a = take_tensor(b, s->module, b->is_gguf ? ".weight.lora_a" : ".lora_A.weight");
        s->b = take_tensor(b, s->module, b->is_gguf ? ".weight.lora_b" : ".lora_B.weight");
        if (s->a || s->b) return true;
    }
    return false;
}

static const char *name_of(const binding *b, const noted_tensor *noted) {
    return b->is_gguf ? noted->name.gguf : noted->name.hugging_face;
}

static const noted_tensor *first_noted(const binding *b) {
    return (const noted_tensor *)b->notes.tensors.data;
}

static const noted_tensor *end_of_noted(const binding *b) {
    return first_noted(b) + b->notes.tensors.length / sizeof(noted_tensor);
}

static const noted_tensor *noted_holder(const binding *b, const weight *matrix) {
    for (const noted_tensor *noted = first_noted(b); noted < end_of_noted(b); noted++) {
        int64_t row = matrix->packing.first_row - noted->stored.packing.first_row;
        if (noted->stored.name == matrix->name && row >= 0 && row < noted->stored.rows)
            return noted;
    }
    return NULL;
}

/* Two of the base's matrices may be one in the adapter's format. */
static void place_among_namesakes(const binding *b, pair_source *s) {
    const noted_tensor *first = s->noted;
    const char *name = name_of(b, first);
    const noted_tensor *before = first > first_noted(b) ? first - 1 : NULL;
    const noted_tensor *after = first + 1 < end_of_noted(b) ? first + 1 : NULL;
    s->rows = first->stored.rows;
    if (before && name_of(b, before) && strcmp(name_of(b, before), name) == 0) {
        first = before;
        s->rows += s->rows_before = before->stored.rows;
    } else if (after && name_of(b, after) && strcmp(name_of(b, after), name) == 0) {
        s->rows += after->stored.rows;
    } else {
        return;
    }
    const op *o = layer_op(b->noted_plan, first->layer, OP_DELTA_RULE);
    if (o && noted_is_part(first, "attn_qkv")) s->mingled = &o->delta_rule;
}

static bool find_source(binding *b, bool is_head, pair_source *s) {
    s->rows = s->matrix->rows;
    if (is_head) {
        if (!find_pair(b, b->is_gguf ? "output.weight" : "lm_head.weight", s)) return false;
        take_tensor(b, s->module, ".base_layer.weight"); /* PEFT saves the frozen head too */
        return true;
    }
    s->noted = noted_holder(b, s->matrix);
    if (s->noted && find_pair(b, name_of(b, s->noted), s)) {
        place_among_namesakes(b, s);
        return true;
    }
    /* An adapter that was made for this very file has its fused tensors too. */
    s->noted = NULL;
    const tensor *whole = model_file_find_tensor(b->base, s->matrix->name);
    if (!whole || b->is_gguf != b->notes.is_gguf) return false;
    s->rows = tensor_row_count(whole);
    return find_pair(b, whole->name, s);
}

static lathe_status check_pair(const binding *b, const pair_source *s) {
    if (!s->a || !s->b)
        return FAIL(b->error, LATHE_ERROR_FORMAT, "it has only one of the two matrices for %s",
                    s->module);
    const char *type = s->a->unsupported_type ? s->a->unsupported_type : s->b->unsupported_type;
    if (type)
        return FAIL(b->error, LATHE_ERROR_UNSUPPORTED,
                    "its matrices for %s have type %s, which lathe does not read", s->module, type);
    int64_t rank = s->a->shape[0];
    if (s->a->rank != 2 || s->b->rank != 2 || rank < 1 || s->b->shape[1] != rank ||
        s->a->shape[1] != s->matrix->columns || s->b->shape[0] != s->rows)
        return FAIL(b->error, LATHE_ERROR_FORMAT,
                    "for %s it has B [%s] and A [%s], but the model's matrix is [%lld, %lld]; "
                    "use the model that it was trained on",
                    s->module, shape_spell(s->b->shape, s->b->rank).text,
                    shape_spell(s->a->shape, s->a->rank).text, (long long)s->rows,
                    (long long)s->matrix->columns);
    if (rank <= MAX_ADAPTER_RANK) return LATHE_OK;
    return FAIL(b->error, LATHE_ERROR_UNSUPPORTED, "its rank for %s is %lld, and the limit is %d",
                s->module, (long long)rank, MAX_ADAPTER_RANK);
}

/* Gives the pair its place, after those before it. */
static lathe_status add_source(binding *b, const pair_source *s) {
    TRY(check_pair(b, s));
    low_rank *l = s->pair;
    *l = (low_rank){.rank = (int32_t)round_up(s->a->shape[0], LOW_RANK_STEP),
                    .rows = (int32_t)s->matrix->rows,
                    .columns = (int32_t)s->matrix->columns,
                    .a = (int64_t)(b->out->bytes / sizeof(uint16_t))};
    l->b = low_rank_a_at(l, l->rank, 0);
    b->out->bytes = low_rank_b_at(l, round_up(l->rows, LOW_RANK_TILE), 0) * sizeof(uint16_t);
    buffer_append(&b->sources, s, sizeof *s);
    return b->sources.failed ? FAIL_MEMORY(b->error) : LATHE_OK;
}

static lathe_status find_sources(binding *b) {
    const op *ops = b->plan->ops;
    value_id head = b->plan->logits;
    while (ops[head].kind != OP_LINEAR) head--;
    for (value_id value = 0; value <= head; value++) {
        if (ops[value].kind != OP_LINEAR && ops[value].kind != OP_GATED_FFN) continue;
        op_weights weights = op_weights_of(&ops[value], 0);
        for (int32_t i = 0; i < weights.matrix_count; i++) {
            pair_source s = {&b->out->pairs[value][i], .matrix = weights.matrices[i]};
            if (find_source(b, value == head, &s)) TRY(add_source(b, &s));
        }
    }
    return LATHE_OK;
}

static const char *reason_for(const char *name) {
    if (strstr(name, "embed") || strstr(name, "_embd")) return "lathe does not adapt embeddings";
    if (strstr(name, ".experts.") || strstr(name, "_exps"))
        return "lathe does not adapt routed experts";
    if (strstr(name, "kv_b") || strstr(name, "attn_k_b") || strstr(name, "attn_v_b"))
        return "lathe does not adapt the latents' matrix";
    if (!strstr(name, ".lora_")) return "lathe applies only low-rank pairs";
    return "this model has no such matrix; use the model that it was trained on";
}

static lathe_status refuse_unused(const binding *b) {
    for (size_t i = 0; i < model_file_tensor_count(b->file); i++) {
        const char *name = model_file_tensor_at(b->file, i)->name;
        if (strncmp(name, PEFT_PREFIX, strlen(PEFT_PREFIX)) == 0) name += strlen(PEFT_PREFIX);
        if (!b->used[i] && !family_is_other_part(name))
            return FAIL(b->error, LATHE_ERROR_UNSUPPORTED, "it has the tensor %.160s, and %s", name,
                        reason_for(name));
    }
    if (b->sources.length) return LATHE_OK;
    return FAIL(b->error, LATHE_ERROR_FORMAT, "it adapts none of the model's text layers");
}

/* ---- Their numbers ---- */

/* Decodes a matrix, and divides it by a power of two that leaves its largest value near 1, where
 * f16 keeps the most of the small ones. `*scale` is multiplied by as much. */
static lathe_status decode(const binding *b, const tensor *t, float *values, double *scale) {
    int64_t columns = t->shape[1], count = t->shape[0] * columns;
    for (int64_t row = 0; row < t->shape[0]; row++) {
        /* No type is wider than floats, so rows can be gathered in the room of one more. */
        row_run run = packing_rows(tensor_matrix(t), row, 1, (uint8_t *)(values + count));
        block_decode(t->type, run.data, values + row * columns, columns);
    }
    float largest = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return FAIL(b->error, LATHE_ERROR_FORMAT, "its tensor %s holds NaN or infinity",
                        t->name);
        if (fabsf(values[i]) > largest) largest = fabsf(values[i]);
    }
    int exponent;
    frexpf(largest, &exponent);
    double factor = ldexp(1, -exponent);
    for (int64_t i = 0; i < count; i++) values[i] = (float)(values[i] * factor);
    *scale /= factor;
    return LATHE_OK;
}

/* Sets, for each of the base's `count` rows or columns, its place in the adapter's format.
 * `places` has room for twice as many. */
static void find_places(const binding *b, const noted_tensor *noted, bool of_columns, int64_t count,
                        int32_t *places) {
    respelling to = {b->noted_plan, &b->traits, &b->notes, b->is_gguf};
    int32_t *order = places + count;
    bool moves = noted && noted->name.gguf && row_order_is_of_columns(noted) == of_columns &&
                 row_order_fill(&to, noted, count, order);
    for (int32_t place = 0; place < count; place++) places[moves ? order[place] : place] = place;
}

static void pack_a(const binding *b, const pair_source *s, const float *values, int32_t *places) {
    const low_rank *l = s->pair;
    const int32_t *gathered = s->matrix->packing.column_order;
    find_places(b, s->noted, true, l->columns, places);
    for (int32_t k = 0; k < s->a->shape[0]; k++, values += l->columns)
        for (int32_t column = 0; column < l->columns; column++)
            b->out->halves[low_rank_a_at(l, k, column)] =
                f16_from_float(values[places[gathered ? gathered[column] : column]]);
}

static void pack_b(const binding *b, const pair_source *s, const float *values, int32_t *places) {
    const matrix_packing *picked = &s->matrix->packing;
    int64_t first = picked->first_row - (s->noted ? s->noted->stored.packing.first_row : 0);
    int64_t rank = s->b->shape[1];
    find_places(b, s->noted, false, s->noted ? s->noted->stored.rows : s->rows, places);
    for (int64_t row = 0; row < s->pair->rows; row++) {
        int64_t from = s->rows_before + places[first + row * (1 + picked->skipped_rows)];
        if (s->mingled) from = delta_rule_row_by_key_head(s->mingled, (int32_t)from);
        for (int32_t k = 0; k < rank; k++)
            b->out->halves[low_rank_b_at(s->pair, row, k)] =
                f16_from_float(values[from * rank + k]);
    }
}

static lathe_status pack_with(const binding *b, const pair_source *s, float *values,
                              int32_t *places) {
    double scale;
    TRY(lora_settings_scale(&b->settings, s->module, s->a->shape[0], &scale, b->error));
    TRY(decode(b, s->a, values, &scale));
    pack_a(b, s, values, places);
    TRY(decode(b, s->b, values, &scale));
    pack_b(b, s, values, places);
    if (fabs(scale) > 1e30)
        return FAIL(b->error, LATHE_ERROR_FORMAT, "its numbers for %s are impossibly large",
                    s->module);
    s->pair->scale = (float)scale;
    return LATHE_OK;
}

static lathe_status pack(const binding *b, const pair_source *s) {
    size_t longest = (size_t)max64(s->rows, s->matrix->columns);
    float *values = calloc((longest + 1) * (s->a->shape[0] + 1), sizeof *values);
    int32_t *places = calloc(2 * longest, sizeof *places);
    lathe_status status =
        values && places ? pack_with(b, s, values, places) : FAIL_MEMORY(b->error);
    free(values);
    free(places);
    return status;
}

/* ---- The whole adapter ---- */

static lathe_status check_architecture(const binding *b) {
    static const char key[] = "general.architecture";
    const char *usual = b->notes.architecture.gguf;
    const char *own = json_get_string(model_file_config(b->base), key, usual);
    const char *stated = json_get_string(model_file_config(b->file), key, "");
    if (!b->is_gguf || strcmp(stated, usual) == 0 || strcmp(stated, own) == 0) return LATHE_OK;
    return FAIL(b->error, LATHE_ERROR_FORMAT,
                "it is for the architecture \"%.80s\", and the model's is %s", stated, own);
}

static lathe_status bind(binding *b, const char *path, memory_source *memory) {
    adapter *out = b->out;
    lathe_error *error = b->error;
    TRY(model_file_open_adapter(path, &b->file, error));
    b->is_gguf = model_file_format_of(b->file) == FORMAT_GGUF;
    TRY(lora_settings_read(b->file, &b->settings, error));
    TRY(family_build_noted_plan(b->base, &b->noted_plan, &b->traits, &b->notes, error));
    TRY(check_architecture(b));
    out->op_count = b->plan->logits + 1;
    out->pairs = calloc((size_t)out->op_count, sizeof *out->pairs);
    b->used = calloc(model_file_tensor_count(b->file) + 1, sizeof *b->used);
    if (!out->pairs || !b->used) return FAIL_MEMORY(error);
    TRY(find_sources(b));
    TRY(refuse_unused(b));

    if (memory_take(memory, (int64_t)out->bytes)) out->halves = region_reserve(out->bytes, true);
    if (!out->halves)
        return FAIL(error, LATHE_ERROR_MEMORY, "out of memory: it needs %.1f MB",
                    (double)out->bytes / 1e6);
    for (size_t at = 0; at < b->sources.length; at += sizeof(pair_source))
        TRY(pack(b, (const pair_source *)(b->sources.data + at)));
    return model_file_require_unchanged(b->file, error);
}

lathe_status lora_read(const char *path, const model_file *base, const plan *p,
                       memory_source *memory, adapter *out, lathe_error *error) {
    *out = (adapter){0};
    binding b = {.plan = p, .base = base, .out = out, .error = error};
    lathe_status status = bind(&b, path, memory);
    if (status != LATHE_OK) error_prefix(error, "cannot use the adapter %s", path);
    buffer_free(&b.sources);
    free(b.used);
    lora_settings_free(&b.settings);
    model_file_free(b.file);
    notes_free(&b.notes);
    plan_free(b.noted_plan);
    return status;
}

void lora_free(adapter *a) {
    free(a->pairs);
    region_free(a->halves, a->bytes);
}
