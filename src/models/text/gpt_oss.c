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

/* ---- Experts as transformers and Ollama's first files have them, with gate and up rows
 * alternating ---- */

/* Each format's names stand alone, as a converted model has its gates and ups apart. */
static names own_name(const decoder *d, const char *hugging_face, const char *gguf) {
    return d->loader->is_gguf ? (names){NULL, gguf} : (names){hugging_face, NULL};
}

static names alternating_biases(const decoder *d) {
    return own_name(d, "mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias");
}

/* The first expert's matrix. MXFP4 and GGUF come by rows, and other floats by columns. */
static weight read_stack(decoder *d, names part, int32_t count, int64_t rows, int64_t columns) {
    loader *l = d->loader;
    tensor_name name = decoder_name(d, part, "");
    const tensor *stored = loader_find(l, name.text);
    if (l->is_gguf || (stored && stored->type == TYPE_MXFP4)) {
        weight all = loader_weight(l, name.text, (tensor_shape){3, {count, rows, columns}});
        return weight_pick_rows(all, 0, rows, 1);
    }
    if (stored && block_info_of(stored->type)->code_bits)
        loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                    "tensor %s has type %s, and lathe reads this family's experts in MXFP4 or "
                    "floats; use the original model, or a GGUF or MLX copy",
                    name.text, block_info_of(stored->type)->name);
    weight w = loader_weight(l, name.text, (tensor_shape){3, {count, columns, rows}});
    w.rows = rows;
    w.columns = columns;
    w.packing = (matrix_packing){PACKING_TRANSPOSED, .file_rows = rows};
    return w;
}

/* Every `step`th row of an expert's matrix, from `first` on. */
static weight pick_rows(weight w, int32_t expert, int first, int step) {
    if (w.packing.kind != PACKING_TRANSPOSED)
        return weight_pick_rows(w, expert * w.rows + first, w.rows / step, step);
    w.data += expert * weight_bytes(&w);
    return weight_pick_rows(w, first, w.rows / step, step);
}

static void read_alternating_matrices(decoder *d, const expert_set *set) {
    int64_t width = d->traits->width, ffn_width = set->ffn_width;
    weight both = read_stack(d, own_name(d, "mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
                             set->count, 2 * ffn_width, width);
    weight down = read_stack(d, own_name(d, "mlp.experts.down_proj", "ffn_down_exps.weight"),
                             set->count, width, ffn_width);
    if (d->loader->builder.failed) return;
    for (int32_t e = 0; e < set->count; e++) {
        set->experts[e].gate = pick_rows(both, e, 0, 2);
        set->experts[e].up = pick_rows(both, e, 1, 2);
        set->experts[e].down = pick_rows(down, e, 0, 1);
    }
}

/* ---- Experts in any format ---- */

/* [count][length] */
static const float *bias_table(decoder *d, names part, int32_t count, int64_t length) {
    return loader_floats(d->loader, decoder_name(d, part, "").text,
                         (tensor_shape){2, {count, length}});
}

static void read_biases(decoder *d, const expert_set *set, bool is_alternating) {
    int64_t width = d->traits->width, ffn_width = set->ffn_width, total = set->count * ffn_width;
    const float *gates, *ups;
    if (!is_alternating) {
        gates = bias_table(d, (names){"mlp.experts.gate_proj.bias", "ffn_gate_exps.bias"},
                           set->count, ffn_width);
        ups = bias_table(d, (names){"mlp.experts.up_proj.bias", "ffn_up_exps.bias"}, set->count,
                         ffn_width);
    } else {
        const float *both = bias_table(d, alternating_biases(d), set->count, 2 * ffn_width);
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
    bool is_alternating = decoder_has(d, alternating_biases(d), "");
    if (is_alternating)
        read_alternating_matrices(d, &set);
    else
        experts_read(d, &set, "mlp.experts");
    read_biases(d, &set, is_alternating);
    value_id logits = experts_route(d, x, &set, "mlp.router", BIAS_REQUIRED);
    return plan_experts(&d->loader->builder, x, logits, experts_op_of(&set));
}

void gpt_oss_build(decoder *d) {
    loader *l = d->loader;
    d->ffn_norm.gguf = "post_attention_norm";
    d->rotary_defaults.has_unrounded_range = true;
    notes_experts(l, EXPERTS_ALTERNATING);
    decoder_read_settings(d, defaults);
    decoder_read_alternating_windows(d, 2);
    double limit = loader_positive(l, loader_setting(l, (names){"swiglu_limit", NULL}), 7);
    double slope = loader_positive(l, loader_setting(l, (names){"swiglu_alpha", NULL}), 1.702);
    d->activation = (activation){ACTIVATION_CLAMPED, (float)limit, (float)slope};
    decoder_build(d, attention, mixture);
}
