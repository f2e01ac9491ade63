#include "models/experts.h"

#include <stdio.h>

#include "base/common.h"
#include "base/json.h"

expert_set experts_new(decoder *d, const char *chosen_key, int64_t ffn_width) {
    loader *l = d->loader;
    setting count = loader_setting(l, (names){"num_local_experts", NULL});
    if (!count.value) count = loader_setting(l, (names){"n_routed_experts", NULL});
    if (!count.value) count = loader_setting(l, (names){"num_experts", "expert_count"});
    setting chosen = loader_setting(l, (names){chosen_key, "expert_used_count"});
    expert_set set = {.ffn_width = ffn_width, .width = d->traits->width};
    set.count = loader_count(l, count, REQUIRED);
    set.chosen = loader_count(l, chosen, REQUIRED);
    notes_count(l, (names){"num_experts", "expert_count"}, set.count);
    notes_count(l, (names){"num_local_experts", NULL}, set.count);
    if (json_get(l->defaults, "n_routed_experts")) /* the family's own word */
        notes_count(l, (names){"n_routed_experts", NULL}, set.count);
    if (set.count > MAX_EXPERTS) loader_refuse(l, count, "more than 4096 experts");
    if (set.chosen > set.count) loader_reject(l, chosen, "no more than there are experts");
    if (set.chosen > MAX_CHOSEN_EXPERTS) loader_refuse(l, chosen, "over 32 experts for a token");
    if (l->builder.failed) return set;
    set.experts = plan_new_experts(&l->builder, set.count);
    for (int32_t e = 0; set.experts && e < set.count; e++)
        set.experts[e].activation = d->activation;
    return set;
}

/* ---- All of a layer's experts in two or three tensors ---- */

static weight stack(decoder *d, const expert_set *set, names part, const char *ending, int64_t rows,
                    int64_t columns) {
    weight w = loader_weight(d->loader, decoder_name(d, part, ending).text,
                             (tensor_shape){3, {set->count, rows, columns}});
    loader_refuse_column_order(d->loader, &w, "experts");
    return w;
}

/* As GGUF and MLX have them. */
static weight stack_apart(decoder *d, const expert_set *set, const char *module, const char *role,
                          int64_t rows, int64_t columns) {
    char hugging_face[64], gguf[64];
    snprintf(hugging_face, sizeof hugging_face, "%s.%s_proj", module, role);
    snprintf(gguf, sizeof gguf, "ffn_%s_exps", role);
    return stack(d, set, (names){hugging_face, gguf}, ".weight", rows, columns);
}

/* A fused tensor holds each expert's gate rows, then its up rows. */
static void read_stacked(decoder *d, const expert_set *set, const char *module, bool is_fused) {
    int64_t width = set->width, ffn_width = set->ffn_width;
    int64_t rows = is_fused ? 2 * ffn_width : ffn_width; /* of one expert in `gates` and `ups` */
    bool is_gguf = d->loader->is_gguf;
    weight gates = {0}, ups, downs;
    if (is_fused) {
        gates = ups = stack(d, set, (names){module, "ffn_gate_up_exps"},
                            is_gguf ? ".weight" : ".gate_up_proj", rows, width);
        downs = stack(d, set, (names){module, "ffn_down_exps"}, is_gguf ? ".weight" : ".down_proj",
                      width, ffn_width);
    } else {
        if (!set->is_ungated) gates = stack_apart(d, set, module, "gate", rows, width);
        ups = stack_apart(d, set, module, "up", rows, width);
        downs = stack_apart(d, set, module, "down", width, ffn_width);
    }
    if (d->loader->builder.failed) return;
    for (int32_t e = 0; e < set->count; e++) {
        if (!set->is_ungated)
            set->experts[e].gate = weight_pick_rows(gates, e * rows, ffn_width, 1);
        set->experts[e].up = weight_pick_rows(ups, (e + 1) * rows - ffn_width, ffn_width, 1);
        set->experts[e].down = weight_pick_rows(downs, e * width, width, 1);
    }
}

static weight transposed_matrix(weight all, int32_t expert, int64_t rows, int64_t columns) {
    all.rows = rows;
    all.columns = columns;
    all.packing = (matrix_packing){PACKING_TRANSPOSED, .file_rows = rows};
    all.data += expert * weight_bytes(&all);
    return all;
}

/* Qwen3-VL is published with a column for each output. Where both readings fit, transformers takes
 * rows. */
static bool is_transposed(const decoder *d, const expert_set *set, const char *module) {
    if (d->loader->is_gguf) return false;
    const tensor *t =
        loader_find(d->loader, decoder_name(d, (names){module, NULL}, ".gate_up_proj").text);
    return t && t->rank == 3 && t->shape[1] != 2 * set->ffn_width && t->shape[1] == set->width &&
           !block_info_of(t->type)->code_bits;
}

static void read_transposed(decoder *d, const expert_set *set, const char *module) {
    int64_t width = set->width, ffn_width = set->ffn_width;
    weight both = stack(d, set, (names){module, NULL}, ".gate_up_proj", width, 2 * ffn_width);
    weight downs = stack(d, set, (names){module, NULL}, ".down_proj", ffn_width, width);
    if (downs.data && block_info_of(downs.type)->code_bits)
        loader_fail(d->loader, LATHE_ERROR_UNSUPPORTED,
                    "tensor %s is both quantised and transposed; use the original model, or a GGUF "
                    "or MLX copy",
                    downs.name);
    if (d->loader->builder.failed) return;
    for (int32_t e = 0; e < set->count; e++) {
        weight gate_and_up = transposed_matrix(both, e, 2 * ffn_width, width);
        set->experts[e].gate = weight_pick_rows(gate_and_up, 0, ffn_width, 1);
        set->experts[e].up = weight_pick_rows(gate_and_up, ffn_width, ffn_width, 1);
        set->experts[e].down = transposed_matrix(downs, e, width, ffn_width);
    }
}

/* ---- Three tensors for each expert ---- */

/* `usual` is the first expert's matrix in this role. Back ends need the others of its type. */
static weight one_matrix(decoder *d, const char *module, int32_t expert, names role, weight usual) {
    char hugging_face[64], gguf[64];
    snprintf(hugging_face, sizeof hugging_face, "%s.%d.%s", module, expert, role.hugging_face);
    snprintf(gguf, sizeof gguf, "%s.%d", role.gguf, expert);
    weight w = decoder_matrix(d, (names){hugging_face, gguf}, usual.rows, usual.columns);
    loader_refuse_column_order(d->loader, &w, "experts");
    if (w.data && expert > 0 && w.type != usual.type)
        loader_fail(d->loader, LATHE_ERROR_UNSUPPORTED,
                    "tensors %s and %s differ in type, and lathe needs a layer's experts alike; "
                    "use another copy of the model",
                    usual.name, w.name);
    return w;
}

static void read_one_by_one(decoder *d, const expert_set *set, const char *module) {
    bool is_numbered = decoder_has(d, (names){module, NULL}, ".0.w1.weight"); /* Mixtral's names */
    names gate = {is_numbered ? "w1" : "gate_proj", "ffn_gate"};
    names up = {is_numbered ? "w3" : "up_proj", "ffn_up"};
    names down = {is_numbered ? "w2" : "down_proj", "ffn_down"};
    gated_ffn_op *first = set->experts;
    first->up = (weight){.rows = set->ffn_width, .columns = set->width};
    if (!set->is_ungated) first->gate = first->up;
    first->down = (weight){.rows = set->width, .columns = set->ffn_width};
    for (int32_t e = 0; e < set->count; e++) {
        if (!set->is_ungated) set->experts[e].gate = one_matrix(d, module, e, gate, first->gate);
        set->experts[e].up = one_matrix(d, module, e, up, first->up);
        set->experts[e].down = one_matrix(d, module, e, down, first->down);
    }
}

void experts_read(decoder *d, const expert_set *set, const char *module) {
    if (!set->experts) return;
    if (d->loader->notes) d->loader->notes->expert_module = module;
    bool is_gguf = d->loader->is_gguf;
    if (!set->is_ungated && is_transposed(d, set, module))
        read_transposed(d, set, module);
    else if (!set->is_ungated && decoder_has(d, (names){module, "ffn_gate_up_exps"},
                                             is_gguf ? ".weight" : ".gate_up_proj"))
        read_stacked(d, set, module, true);
    else if (is_gguf ? !decoder_has(d, (names){NULL, "ffn_gate.0"}, ".weight")
                     : decoder_has(d, (names){module, NULL}, ".up_proj.weight"))
        read_stacked(d, set, module, false);
    else
        read_one_by_one(d, set, module);
}

/* ---- Ops ---- */

value_id experts_route(decoder *d, value_id x, const expert_set *set, const char *module,
                       bias_rule bias) {
    return decoder_linear(d, x, (names){module, "ffn_gate_inp"}, set->count, d->traits->width,
                          bias);
}

experts_op experts_op_of(const expert_set *set) {
    return (experts_op){
        .experts = set->experts, .count = set->count, .chosen = set->chosen, .renormalise = true};
}

static void read_groups(loader *l, experts_op *experts) {
    setting groups = loader_setting(l, (names){"n_group", "expert_group_count"});
    setting best = loader_setting(l, (names){"topk_group", "expert_group_used_count"});
    int32_t count = (int32_t)max64(loader_count_or_zero(l, groups), 1);
    int32_t chosen = loader_count_or_zero(l, best), size = experts->count / count;
    if (!chosen || chosen >= count) {
        /* To transformers, 0 groups chosen would mean none. */
        notes_count(l, (names){"n_group", NULL}, 1);
        notes_count(l, (names){"topk_group", NULL}, 1);
        return;
    }
    if (count > MAX_EXPERT_GROUPS) loader_refuse(l, groups, "more than 32 groups of experts");
    if (experts->count % count != 0 || size < 2)
        loader_reject(l, groups, "a number of equal groups, of two experts or more");
    if (chosen * size < experts->chosen)
        loader_reject(l, best, "enough groups to hold a token's experts");
    experts->groups = count;
    experts->groups_chosen = chosen;
}

experts_op experts_read_router(decoder *d, const expert_set *set, router_rules rules) {
    loader *l = d->loader;
    experts_op experts = experts_op_of(set);
    experts.sigmoid_scores = rules.sigmoid_scores;
    notes_count(l, (names){NULL, "expert_gating_func"},
                rules.sigmoid_scores ? GATING_SIGMOID : GATING_SOFTMAX);
    setting renormalise = loader_setting(l, (names){"norm_topk_prob", "expert_weights_norm"});
    experts.renormalise = loader_flag(l, renormalise, rules.renormalises);
    if (l->builder.failed) return experts;
    if (rules.has_groups) read_groups(l, &experts);
    if (rules.choice_biases) {
        names part = {rules.choice_biases, "exp_probs_b.bias"};
        if (!l->is_gguf || decoder_has(d, part, ""))
            experts.choice_biases = decoder_vector(d, part, "", set->count);
    }
    setting scale = loader_setting(l, (names){"routed_scaling_factor", "expert_weights_scale"});
    if (l->is_gguf && json_object_get_double(scale.value) == 0) scale.value = NULL;
    float factor = (float)loader_positive(l, scale, 1);
    float *factors = factor == 1 ? NULL : plan_new_floats(&l->builder, set->count);
    for (int32_t e = 0; factors && e < set->count; e++) factors[e] = factor;
    experts.factors = factors;
    return experts;
}
