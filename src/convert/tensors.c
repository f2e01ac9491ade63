/* Each tensor's name in the output, and how its rows and values change on the way there. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "convert/conversion.h"
#include "models/delta_rows.h"
#include "models/row_orders.h"

static void *allocate(conversion *c, int64_t count, size_t item_bytes) {
    void *items = output_model_allocate(&c->model, (size_t)count * item_bytes);
    if (!items) c->failed = true;
    return items;
}

static const char *target_name(const conversion *c, names name) {
    return c->target->has_gguf_names ? name.gguf : name.hugging_face;
}

output_tensor *conversion_add_tensor(conversion *c, const char *name, tensor_shape shape,
                                     const weight *parts, int32_t part_count) {
    output_tensor *t = parts ? buffer_extend(&c->model.tensors, sizeof *t) : NULL;
    if (!t) {
        c->failed = true;
        return NULL;
    }
    *t = (output_tensor){
        .rank = shape.rank, .type = parts->type, .parts = parts, .part_count = part_count};
    snprintf(t->name, sizeof t->name, "%s", name);
    memcpy(t->shape, shape.sizes, sizeof t->shape);
    return t;
}

static output_tensor *add_matrix(conversion *c, const char *name, const weight *w) {
    return conversion_add_tensor(c, name, (tensor_shape){2, {w->rows, w->columns}}, w, 1);
}

static weight weight_of_shape(tensor_shape shape) {
    weight w = {.rows = 1, .columns = shape.rank ? shape.sizes[shape.rank - 1] : 1};
    for (int i = 0; i < shape.rank - 1; i++) w.rows *= shape.sizes[i];
    return w;
}

float *conversion_add_floats(conversion *c, const char *name, tensor_shape shape) {
    weight *w = allocate(c, 1, sizeof *w);
    if (!w) return NULL;
    *w = weight_of_shape(shape);
    float *values = allocate(c, w->rows * w->columns, sizeof *values);
    w->type = TYPE_F32;
    w->data = (const uint8_t *)values;
    output_tensor *t = values ? conversion_add_tensor(c, name, shape, w, 1) : NULL;
    if (!t) return NULL;
    t->is_vector = true;
    return values;
}

/* NULL if nothing moves. */
static const int32_t *new_order(conversion *c, const noted_tensor *noted, int64_t count) {
    respelling to = {c->plan, &c->traits, &c->notes, c->target->has_gguf_names};
    int32_t *order = allocate(c, count, sizeof *order);
    return order && row_order_fill(&to, noted, count, order) ? order : NULL;
}

/* ---- Tensors that both formats have ---- */

static void add_noted_matrix(conversion *c, const noted_tensor *noted) {
    const weight *w = &noted->stored;
    output_tensor *t = add_matrix(c, target_name(c, noted->name), w);
    if (t && row_order_is_of_columns(noted))
        t->column_order = new_order(c, noted, w->columns);
    else if (t)
        t->row_order = new_order(c, noted, w->rows);
}

/* Two matrices that the target keeps in one tensor: one below the other, or mingled by key head in
 * a recurrent layer. A tensor's parts are alike in shape, so both are cut into equal runs. */
static void add_joined_matrices(conversion *c, const noted_tensor pair[2]) {
    const weight *first = &pair[0].stored, *second = &pair[1].stored;
    const op *o =
        noted_is_part(pair, "attn_qkv") ? layer_op(c->plan, pair->layer, OP_DELTA_RULE) : NULL;
    int64_t rows = first->rows + second->rows, run = o ? o->delta_rule.key_size : first->rows;
    while (!o && (first->rows % run || second->rows % run)) run--;
    while (o && (o->delta_rule.key_size % run || o->delta_rule.value_size % run)) run--;
    weight *parts = allocate(c, rows / run, sizeof *parts);
    for (int64_t row = 0; parts && row < rows; row += run) {
        int64_t place = o ? delta_rule_row_by_key_head(&o->delta_rule, (int32_t)row) : row;
        parts[place / run] = row < first->rows
                                 ? weight_pick_rows(*first, row, run, 1)
                                 : weight_pick_rows(*second, row - first->rows, run, 1);
    }
    conversion_add_tensor(c, target_name(c, pair->name), (tensor_shape){2, {rows, first->columns}},
                          parts, (int32_t)(rows / run));
}

static float respell_value(const conversion *c, const noted_tensor *noted, float value) {
    bool to_gguf = c->target->has_gguf_names;
    if (noted->is_gain) return value + (noted->added - (to_gguf ? 0 : c->notes.gain_offset));
    if (to_gguf == c->notes.is_gguf || !noted_is_part(noted, "ssm_a")) return value;
    return to_gguf ? -expf(value) : logf(-value);
}

static void add_noted_floats(conversion *c, const noted_tensor *noted) {
    const weight *w = &noted->stored;
    tensor_shape shape = noted->shape;
    int64_t count = w->rows * w->columns, rows = shape.sizes[0], columns = count / rows;
    if (noted->other_shape.rank && c->target->has_gguf_names != c->notes.is_gguf)
        shape = noted->other_shape;
    const int32_t *order = new_order(c, noted, rows);
    float *stored = allocate(c, count, sizeof *stored);
    uint8_t *scratch = allocate(c, 1, weight_row_bytes(w));
    float *values = conversion_add_floats(c, target_name(c, noted->name), shape);
    if (!stored || !scratch || !values) return;
    for (int64_t row = 0; row < w->rows; row++)
        block_decode(w->type, weight_row(w, row, scratch), stored + row * w->columns, w->columns);
    for (int64_t i = 0; i < count; i++) {
        int64_t row = order ? order[i / columns] : i / columns;
        values[i] = respell_value(c, noted, stored[row * columns + i % columns]);
    }
}

/* ---- Experts, which are taken from the plan ---- */

typedef enum expert_role { ROLE_GATE, ROLE_UP, ROLE_DOWN, ROLE_COUNT } expert_role;

static const weight *matrix_in_role(const gated_ffn_op *expert, expert_role role) {
    return role == ROLE_GATE ? &expert->gate : role == ROLE_UP ? &expert->up : &expert->down;
}

static const float *bias_in_role(const gated_ffn_op *expert, expert_role role) {
    return role == ROLE_GATE ? expert->gate_bias
           : role == ROLE_UP ? expert->up_bias
                             : expert->down_bias;
}

typedef struct tensor_label {
    char text[sizeof((output_tensor *)NULL)->name];
} tensor_label;

static tensor_label expert_name(const conversion *c, const op *o, const char *part,
                                const char *ending) {
    tensor_label name;
    if (c->target->has_gguf_names)
        snprintf(name.text, sizeof name.text, "blk.%d.%s%s", o->layer, part, ending);
    else
        snprintf(name.text, sizeof name.text, "model.layers.%d.%s.%s%s", o->layer,
                 c->notes.expert_module, part, ending);
    return name;
}

/* One role of every expert, or two roles. */
typedef struct expert_stack {
    const char *part;
    expert_role first;
    int roles;
} expert_stack;

static const expert_stack GGUF_STACKS[] = {
    {"ffn_gate_exps", ROLE_GATE, 1}, {"ffn_up_exps", ROLE_UP, 1}, {"ffn_down_exps", ROLE_DOWN, 1}};
static const expert_stack FUSED_STACKS[] = {{"gate_up_proj", ROLE_GATE, 2},
                                            {"down_proj", ROLE_DOWN, 1}};
static const expert_stack LINEAR_STACKS[] = {{"input_linear", ROLE_GATE, 2},
                                             {"output_linear", ROLE_DOWN, 1}};

static expert_role first_role(const op *o) {
    return ffn_has_gate(o->experts.experts) ? ROLE_GATE : ROLE_UP;
}

static output_tensor *add_stack(conversion *c, const op *o, expert_stack stack,
                                const char *ending) {
    int32_t count = o->experts.count * stack.roles;
    weight *parts = allocate(c, count, sizeof *parts);
    if (!parts) return NULL;
    for (int32_t i = 0; i < count; i++)
        parts[i] =
            *matrix_in_role(&o->experts.experts[i / stack.roles], stack.first + i % stack.roles);
    tensor_shape shape = {3, {o->experts.count, stack.roles * parts->rows, parts->columns}};
    return conversion_add_tensor(c, expert_name(c, o, stack.part, ending).text, shape, parts,
                                 count);
}

/* Two roles alternate. */
static void add_biases(conversion *c, const op *o, expert_stack stack, const char *ending) {
    const gated_ffn_op *experts = o->experts.experts;
    if (!bias_in_role(experts, stack.first)) return;
    int64_t length = stack.roles * matrix_in_role(experts, stack.first)->rows;
    float *values = conversion_add_floats(c, expert_name(c, o, stack.part, ending).text,
                                          (tensor_shape){2, {o->experts.count, length}});
    for (int32_t e = 0; values && e < o->experts.count; e++)
        for (int64_t i = 0; i < length; i++)
            *values++ = bias_in_role(&experts[e], stack.first + i % stack.roles)[i / stack.roles];
}

static void add_alternating_stack(conversion *c, const op *o, expert_stack stack,
                                  const char *ending, arrangement way) {
    output_tensor *t = add_stack(c, o, stack, ending);
    if (!t) return;
    int64_t rows = t->shape[1], columns = t->shape[2];
    t->arrangement = way;
    t->pairs_alternate = stack.roles == 2;
    t->shape[1] = way == ARRANGE_COLUMNS ? columns : rows;
    t->shape[2] = way == ARRANGE_COLUMNS ? rows : columns / MXFP4_BLOCK_VALUES;
    if (way == ARRANGE_MXFP4_CODES) t->shape[t->rank++] = MXFP4_BLOCK_VALUES / 2;
}

/* A folder says of all its experts at once that they are MXFP4. */
static bool keeps_mxfp4(const conversion *c) {
    for (const op *o = c->plan->ops; o < c->plan->ops + c->plan->op_count; o++)
        for (expert_role role = 0; o->kind == OP_EXPERTS && role < ROLE_COUNT; role++)
            if (matrix_in_role(o->experts.experts, role)->type != TYPE_MXFP4) return false;
    return !c->mix;
}

static void add_alternating_experts(conversion *c, const op *o) {
    for (size_t i = 0; i < COUNT_OF(FUSED_STACKS); i++) {
        if (keeps_mxfp4(c)) {
            add_alternating_stack(c, o, FUSED_STACKS[i], "_blocks", ARRANGE_MXFP4_CODES);
            add_alternating_stack(c, o, FUSED_STACKS[i], "_scales", ARRANGE_MXFP4_EXPONENTS);
        } else {
            add_alternating_stack(c, o, FUSED_STACKS[i], "", ARRANGE_COLUMNS);
        }
        add_biases(c, o, FUSED_STACKS[i], "_bias");
    }
}

static void add_experts_apart(conversion *c, const op *o, bool is_numbered) {
    static const char *const roles[2][ROLE_COUNT] = {{"gate_proj", "up_proj", "down_proj"},
                                                     {"w1", "w3", "w2"}};
    for (int32_t e = 0; e < o->experts.count; e++) {
        for (expert_role role = first_role(o); role < ROLE_COUNT; role++) {
            char part[32];
            snprintf(part, sizeof part, "%d.%s", e, roles[is_numbered][role]);
            add_matrix(c, expert_name(c, o, part, ".weight").text,
                       matrix_in_role(&o->experts.experts[e], role));
        }
    }
}

static void add_experts(conversion *c, const op *o) {
    expert_layout layout = c->notes.expert_layout;
    if (c->target->has_gguf_names) {
        for (size_t i = first_role(o); i < COUNT_OF(GGUF_STACKS); i++) {
            add_stack(c, o, GGUF_STACKS[i], ".weight");
            add_biases(c, o, GGUF_STACKS[i], ".bias");
        }
    } else if (layout == EXPERTS_ALTERNATING) {
        add_alternating_experts(c, o);
    } else if (layout == EXPERTS_FUSED) {
        for (size_t i = 0; i < COUNT_OF(FUSED_STACKS); i++) add_stack(c, o, FUSED_STACKS[i], "");
    } else if (layout == EXPERTS_AS_LINEARS) {
        for (size_t i = 0; i < COUNT_OF(LINEAR_STACKS); i++)
            add_stack(c, o, LINEAR_STACKS[i], ".weight");
    } else {
        add_experts_apart(c, o, layout == EXPERTS_NUMBERED);
    }
}

static bool belongs_to_experts(const noted_tensor *noted, const op *o) {
    for (int32_t e = 0; o && e < o->experts.count; e++) {
        for (expert_role role = 0; role < ROLE_COUNT; role++) {
            const gated_ffn_op *expert = &o->experts.experts[e];
            if (noted->floats ? noted->floats == bias_in_role(expert, role)
                              : noted->stored.name == matrix_in_role(expert, role)->name)
                return true;
        }
    }
    return false;
}

/* ---- The heads' matrices in latent attention, which are also taken from the plan ---- */

static void add_head_stack(conversion *c, const op *o, const char *part) {
    const head_linear_op *linear = &o->head_linear;
    tensor_shape shape = {3, {linear->heads, linear->matrices->rows, linear->matrices->columns}};
    conversion_add_tensor(c, expert_name(c, o, part, ".weight").text, shape, linear->matrices,
                          linear->heads);
}

/* For each head, the rows that make its key and then those of its value, cut into equal runs. */
static void add_keys_and_values(conversion *c, const op *keys, const op *values) {
    int64_t key_rows = keys->head_linear.matrices->columns, run = key_rows;
    int64_t each = key_rows + values->head_linear.matrices->rows;
    int64_t rows = keys->head_linear.heads * each;
    while (key_rows % run || each % run) run--;
    weight *parts = allocate(c, rows / run, sizeof *parts);
    if (!parts) return;
    for (int64_t row = 0; row < rows; row += run) {
        int64_t head = row / each, at = row % each;
        weight key = weight_transpose(&keys->head_linear.matrices[head]);
        if (key.transposes) key.type = TYPE_F32; /* or it would be rounded twice */
        parts[row / run] = at < key_rows ? weight_pick_rows(key, at, run, 1)
                                         : weight_pick_rows(values->head_linear.matrices[head],
                                                            at - key_rows, run, 1);
    }
    tensor_label name;
    snprintf(name.text, sizeof name.text, "model.layers.%d.self_attn.kv_b_proj.weight",
             keys->layer);
    output_tensor *t = conversion_add_tensor(
        c, name.text, (tensor_shape){2, {rows, parts->columns}}, parts, (int32_t)(rows / run));
    if (t) t->type = values->head_linear.matrices->type;
}

static void add_head_matrices(conversion *c, int32_t layer) {
    const op *attention = layer_op(c->plan, layer, OP_LATENT_ATTENTION);
    if (!attention) return;
    const op *keys = &c->plan->ops[attention->inputs[0]], *values = attention + 1;
    if (!c->target->has_gguf_names) {
        add_keys_and_values(c, keys, values);
        return;
    }
    add_head_stack(c, keys, "attn_k_b");
    add_head_stack(c, values, "attn_v_b");
}

static bool is_head_matrix(const noted_tensor *noted) {
    return noted_is_part(noted, "attn_k_b") || noted_is_part(noted, "attn_v_b") ||
           noted_is_part(noted, "attn_kv_b");
}

/* ---- The whole model ---- */

static const noted_tensor *noted_end(const conversion *c) {
    return (const noted_tensor *)(c->notes.tensors.data + c->notes.tensors.length);
}

static bool is_joined_to_next(const conversion *c, const noted_tensor *noted) {
    return noted + 1 < noted_end(c) && target_name(c, noted[1].name) &&
           strcmp(target_name(c, noted[0].name), target_name(c, noted[1].name)) == 0;
}

/* The table and the head are found in the plan, since either may be saved under the other's name.
 */
static void respell_tensors(conversion *c) {
    const weight *table = NULL, *head = NULL;
    for (const op *o = c->plan->ops; o < c->plan->ops + c->plan->op_count; o++) {
        if (o->kind == OP_EMBED && !table) table = &o->embed.table;
        if (o->kind == OP_LINEAR) head = &o->linear.matrix;
    }
    if (!table || !head) return;
    tensor_label table_name;
    snprintf(table_name.text, sizeof table_name.text, "model.%s.weight", c->notes.table_name);
    add_matrix(c, target_name(c, (names){table_name.text, "token_embd.weight"}), table);
    int32_t layer = -1;
    const op *experts = NULL;
    for (const noted_tensor *noted = (const noted_tensor *)c->notes.tensors.data;
         noted < noted_end(c); noted++) {
        if (noted->layer != layer) {
            layer = noted->layer;
            experts = layer_op(c->plan, layer, OP_EXPERTS);
            if (experts) add_experts(c, experts);
            const op *ngrams = layer_op(c->plan, layer, OP_NGRAMS);
            if (ngrams) conversion_add_ngram_tensors(c, ngrams);
            add_head_matrices(c, layer);
        }
        if (!target_name(c, noted->name) || noted->stored.name == table->name ||
            belongs_to_experts(noted, experts) || is_head_matrix(noted))
            continue;
        if (noted->floats)
            add_noted_floats(c, noted);
        else if (is_joined_to_next(c, noted))
            add_joined_matrices(c, noted++);
        else
            add_noted_matrix(c, noted);
    }
    if (head->name != table->name)
        add_matrix(c, target_name(c, (names){"lm_head.weight", "output.weight"}), head);
}

/* The family has noted every tensor under GGUF's name, but for a decoder's row that scores. GGUF
 * has a row for "yes" and one for "no", and only their difference counts. */
static void respell_retrieval_tensors(conversion *c) {
    for (const noted_tensor *noted = (const noted_tensor *)c->notes.tensors.data;
         noted < noted_end(c); noted++)
        if (noted->name.gguf) (noted->floats ? add_noted_floats : add_noted_matrix)(c, noted);
    if (c->traits.is_encoder) return;
    const weight *score = &c->plan->ops[c->plan->hidden].linear.matrix;
    float *rows =
        conversion_add_floats(c, "cls.output.weight", (tensor_shape){2, {2, score->columns}});
    if (!rows) return;
    memcpy(rows, score->data, weight_bytes(score));
    memset(rows + score->columns, 0, weight_bytes(score));
}

static void copy_tensor(conversion *c, const tensor *stored, bool is_vector) {
    tensor_shape shape = {stored->rank, {0}};
    memcpy(shape.sizes, stored->shape, sizeof shape.sizes);
    weight *w = allocate(c, 1, sizeof *w);
    if (!w) return;
    *w = weight_of_shape(shape);
    w->name = stored->name;
    w->type = stored->type;
    w->data = stored->data;
    w->packing = stored->packing;
    output_tensor *t = conversion_add_tensor(c, stored->name, shape, w, 1);
    if (t) t->is_vector = is_vector;
}

/* Returns how many were left out. Those that the family reads come first, in its order. */
static size_t copy_tensors(conversion *c, bool keeps_unread) {
    size_t count = model_file_tensor_count(c->source), left_out = 0;
    bool *is_read = allocate(c, (int64_t)count, sizeof *is_read);
    if (!is_read) return 0;
    for (const noted_tensor *noted = (const noted_tensor *)c->notes.tensors.data;
         noted < noted_end(c); noted++) {
        const tensor *stored = model_file_find_tensor(c->source, noted->stored.name);
        if (!stored || is_read[stored - model_file_tensor_at(c->source, 0)]) continue;
        is_read[stored - model_file_tensor_at(c->source, 0)] = true;
        if (keeps_unread) copy_tensor(c, stored, noted->floats);
    }
    for (size_t i = 0; i < count; i++) {
        const tensor *stored = model_file_tensor_at(c->source, i);
        if (is_read[i]) continue;
        if (keeps_unread && !stored->unsupported_type && stored->bytes &&
            strlen(stored->name) < sizeof(tensor_label))
            copy_tensor(c, stored, false);
        else
            left_out += !stored->unsupported_type || c->notes.is_gguf;
    }
    return left_out;
}

void conversion_build_tensors(conversion *c) {
    bool keeps_names = c->notes.is_gguf && c->target->has_gguf_names;
    size_t left_out = copy_tensors(c, keeps_names);
    if (!keeps_names)
        (conversion_is_for_retrieval(c) ? respell_retrieval_tensors : respell_tensors)(c);
    /* An encoder leaves out only its heads for pretraining. */
    if (left_out && !c->traits.is_encoder)
        conversion_log(c, true,
                       "left out %zu tensor%s that lathe does not use for text, such as those for "
                       "images or sound",
                       left_out, left_out == 1 ? "" : "s");
}
