/* gpt-oss: attention with sinks, every other layer within a window, and routed experts with biases
 * and a clamped activation. */
#include "models/experts.h"

static const char defaults[] =
    "{'head_dim': 64, 'rms_norm_eps': 1e-5, 'attention_bias': true, 'sliding_window': 128,"
    " 'num_experts_per_tok': 4, 'rope_theta': 150000, 'rope_parameters': {'rope_type': 'yarn',"
    " 'factor': 32, 'truncate': false, 'original_max_position_embeddings': 4096}}";

static value_id attention(decoder *d, value_id x) {
    d->attention.sinks =
        decoder_vector(d, (names){"self_attn.sinks", "attn_sinks.weight"}, "", d->attention.heads);
    x = decoder_attend(d, decoder_project(d, x, BIAS_OPTIONAL));
    return decoder_from_heads(d, x, BIAS_OPTIONAL);
}

/* ---- Experts as safetensors has them, with gate and up rows alternating ---- */

enum { MXFP4_VALUES = 32, MXFP4_CODE_BYTES = 16 };

/* MXFP4 comes as codes and exponents, by rows. Floats come by columns. */
static weight read_stack(decoder *d, const char *part, int32_t count, int64_t rows,
                         int64_t columns) {
    loader *l = d->loader;
    names name = {part, NULL};
    if (!decoder_has(d, name, "_blocks")) {
        weight w = loader_weight(l, decoder_name(d, name, "").text,
                                 (tensor_shape){3, {count, columns, rows}});
        w.rows = rows;
        w.columns = columns;
        w.spelling = (matrix_spelling){SPELLED_TRANSPOSED, .file_rows = rows};
        return w;
    }
    /* Rounded up, so that a width of broken blocks is not taken for the one below it. */
    int64_t blocks = (columns + MXFP4_VALUES - 1) / MXFP4_VALUES;
    const tensor *codes = loader_bytes(l, decoder_name(d, name, "_blocks").text,
                                       (tensor_shape){4, {count, rows, blocks, MXFP4_CODE_BYTES}});
    const tensor *exponents = loader_bytes(l, decoder_name(d, name, "_scales").text,
                                           (tensor_shape){3, {count, rows, blocks}});
    if (!codes || !exponents) return (weight){0};
    if (columns % MXFP4_VALUES != 0)
        loader_fail(l, LATHE_ERROR_FORMAT,
                    "tensor %s has blocks of 32 columns, which the widths in config.json do not "
                    "fill; correct them, or download the model again",
                    codes->name);
    return (weight){codes->name,
                    TYPE_MXFP4,
                    rows,
                    columns,
                    codes->data,
                    {SPELLED_STREAMS, .group_rows = 1, .group_columns = MXFP4_VALUES,
                     .scales = {exponents->data, (size_t)blocks, 1}}};
}

/* Every `step`th row of an expert's matrix, from `first` on. */
static weight pick_rows(weight w, int32_t expert, int first, int step) {
    if (w.spelling.kind != SPELLED_TRANSPOSED)
        return weight_pick_rows(w, expert * w.rows + first, w.rows / step, step);
    w.data += expert * weight_bytes(&w);
    return weight_pick_rows(w, first, w.rows / step, step);
}

static void read_alternating_matrices(decoder *d, const expert_set *set) {
    int64_t width = d->traits->width, ffn_width = set->ffn_width;
    weight both = read_stack(d, "mlp.experts.gate_up_proj", set->count, 2 * ffn_width, width);
    weight down = read_stack(d, "mlp.experts.down_proj", set->count, width, ffn_width);
    if (d->loader->builder.failed) return;
    for (int32_t e = 0; e < set->count; e++) {
        set->experts[e].gate = pick_rows(both, e, 0, 2);
        set->experts[e].up = pick_rows(both, e, 1, 2);
        set->experts[e].down = pick_rows(down, e, 0, 1);
    }
}

/* ---- Experts in either format ---- */

/* [count][length] */
static const float *bias_table(decoder *d, names part, int32_t count, int64_t length) {
    return loader_floats(d->loader, decoder_name(d, part, "").text,
                         (tensor_shape){2, {count, length}});
}

static void read_biases(decoder *d, const expert_set *set) {
    int64_t width = d->traits->width, ffn_width = set->ffn_width, total = set->count * ffn_width;
    const float *gates, *ups;
    if (d->loader->is_gguf) {
        gates = bias_table(d, (names){NULL, "ffn_gate_exps.bias"}, set->count, ffn_width);
        ups = bias_table(d, (names){NULL, "ffn_up_exps.bias"}, set->count, ffn_width);
    } else {
        names part = {"mlp.experts.gate_up_proj_bias", NULL};
        const float *both = bias_table(d, part, set->count, 2 * ffn_width);
        float *apart = both ? plan_new_floats(&d->loader->builder, 2 * total) : NULL;
        if (!apart) return;
        for (int64_t i = 0; i < 2 * total; i++) apart[i % 2 * total + i / 2] = both[i];
        gates = apart;
        ups = apart + total;
    }
    const float *downs = bias_table(d, (names){"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
                                    set->count, width);
    if (d->loader->builder.failed) return;
    for (int32_t e = 0; e < set->count; e++) {
        set->experts[e].gate_bias = gates + e * ffn_width;
        set->experts[e].up_bias = ups + e * ffn_width;
        set->experts[e].down_bias = downs + e * width;
    }
}

static value_id mixture(decoder *d, value_id x) {
    int32_t ffn_width = decoder_count(d, "intermediate_size", "expert_feed_forward_length");
    expert_set set = experts_new(d, "num_experts_per_tok", ffn_width);
    if (!set.experts) return x;
    if (d->loader->is_gguf)
        experts_read(d, &set, "mlp.experts");
    else
        read_alternating_matrices(d, &set);
    read_biases(d, &set);
    value_id logits = experts_route(d, x, &set, "mlp.router", BIAS_REQUIRED);
    return plan_experts(&d->loader->builder, x, logits, experts_op_of(&set));
}

void gpt_oss_build(decoder *d) {
    loader *l = d->loader;
    d->ffn_norm.gguf = "post_attention_norm";
    d->rotary_habits.has_unrounded_range = true;
    notes_experts(l, EXPERTS_ALTERNATING);
    decoder_read_settings(d, defaults);
    decoder_read_alternating_windows(d, 2);
    double limit = loader_positive(l, loader_setting(l, (names){"swiglu_limit", NULL}), 7);
    double slope = loader_positive(l, loader_setting(l, (names){"swiglu_alpha", NULL}), 1.702);
    d->activation = (activation){ACTIVATION_CLAMPED, (float)limit, (float)slope};
    decoder_build(d, attention, mixture);
}
