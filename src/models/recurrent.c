#include "models/recurrent.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"

static const names KV_HEADS = {NULL, "attention.head_count_kv"};

bool recurrent_gguf_layer_attends(decoder *d) {
    loader *l = d->loader;
    setting heads = loader_for_layer(l, loader_setting(l, KV_HEADS), l->builder.layer);
    return !heads.value || loader_count_or_zero(l, heads) > 0;
}

void recurrent_note_layer(decoder *d, bool attends) {
    loader *l = d->loader;
    if (!l->notes) return;
    l->notes->lists_own_layers = true;
    if (l->builder.layer == 0) notes_json(l, KV_HEADS, json_object_new_array());
    notes_item(l, KV_HEADS, json_object_new_int(attends ? d->attention.kv_heads : 0));
}

bool recurrent_has_bias(decoder *d, const char *setting_key, names part, bool otherwise) {
    loader *l = d->loader;
    names name = {setting_key, NULL};
    bool has_bias = l->is_gguf ? decoder_has(d, part, ".bias")
                               : loader_flag(l, loader_setting(l, name), otherwise);
    notes_flag(l, name, has_bias);
    return has_bias;
}

/* Of a tensor whose shape differs by format. */
static float *read_floats(decoder *d, names part, const char *ending, tensor_shape hugging_face,
                          tensor_shape gguf) {
    loader *l = d->loader;
    float *values =
        loader_floats(l, decoder_name(d, part, ending).text, l->is_gguf ? gguf : hugging_face);
    noted_tensor *noted = notes_last_tensor(l);
    if (noted) noted->other_shape = l->is_gguf ? hugging_face : gguf;
    return values;
}

value_id recurrent_convolve(decoder *d, value_id x, int64_t width, names part, setting taps,
                            bool has_bias, convolution_op shape) {
    loader *l = d->loader;
    int32_t count = shape.taps = loader_count(l, taps, REQUIRED);
    if (count < 2 || count > MAX_CONVOLUTION_TAPS)
        loader_refuse(l, taps, "convolutions of fewer than 2 or more than 8 taps");
    const float *by_column = read_floats(d, part, ".weight", (tensor_shape){3, {width, 1, count}},
                                         (tensor_shape){2, {width, count}});
    if (has_bias) shape.bias = decoder_vector(d, part, ".bias", width);
    float *by_tap = by_column ? plan_new_floats(&l->builder, width * count) : NULL;
    if (!by_tap) return x;
    for (int64_t i = 0; i < width * count; i++)
        by_tap[i % count * width + i / count] = by_column[i];
    shape.filters = by_tap;
    return plan_convolution(&l->builder, x, shape);
}

void recurrent_project(decoder *d, value_id x, names part, bool has_bias,
                       const int32_t widths[PROJECTION_PIECES], value_id out[PROJECTION_PIECES]) {
    int64_t rows = 0;
    for (int i = 0; i < PROJECTION_PIECES; i++) rows += widths[i];
    weight all = decoder_matrix(d, part, rows, d->traits->width);
    const float *bias = has_bias ? decoder_vector(d, part, ".bias", rows) : NULL;
    for (int64_t i = 0, first = 0; i < PROJECTION_PIECES; first += widths[i++]) {
        linear_op piece = {weight_pick_rows(all, first, widths[i], 1), bias ? bias + first : NULL};
        out[i] = plan_linear(&d->loader->builder, x, piece);
    }
}

/* ---- Mamba-2 ---- */

typedef struct part_name {
    char text[32];
} part_name;

static part_name within(const char *module, const char *part) {
    part_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", module, part);
    return name;
}

/* transformers writes infinity as an object. */
static void refuse_limited_steps(loader *l, const char *key) {
    setting limits = loader_setting(l, (names){key, NULL});
    if (!limits.value) return;
    if (json_length(limits.value) == 2) {
        json_object *high = json_object_array_get_idx(limits.value, 1);
        if (json_object_get_double(json_object_array_get_idx(limits.value, 0)) <= 0 &&
            (json_object_get_double(high) >= 1e30 ||
             strcmp(json_get_string(high, "__float__", ""), "Infinity") == 0))
            return;
    }
    loader_refuse(l, limits, "limits on Mamba's time step");
}

static scan_op read_scan_sizes(decoder *d, const mamba_names *keys, int64_t inner) {
    loader *l = d->loader;
    refuse_limited_steps(l, "time_step_limit");
    refuse_limited_steps(l, "mamba_dt_limit");
    scan_op scan = {.epsilon = d->epsilon};
    scan.heads = decoder_count(d, keys->heads, "ssm.time_step_rank");
    scan.groups = decoder_count(d, keys->groups, "ssm.group_count");
    scan.state_size = decoder_count(d, keys->state_size, "ssm.state_size");
    notes_count(l, (names){NULL, "ssm.inner_size"}, inner);
    if (scan.heads > MAX_HEADS || scan.heads % scan.groups != 0 || inner % scan.heads != 0 ||
        inner / scan.heads > MAX_HEAD_SIZE || scan.state_size > MAX_HEAD_SIZE)
        loader_fail(
            l, LATHE_ERROR_FORMAT,
            "%s has %d Mamba heads in %d groups, over %lld columns and with states of size "
            "%d, which do not form a valid layer; correct them, or download the model again",
            loader_settings_place(l), scan.heads, scan.groups, (long long)inner, scan.state_size);
    scan.head_size = (int32_t)(inner / scan.heads);
    scan.norm_group = (int32_t)(inner / scan.groups);
    return scan;
}

static void read_scan_vectors(decoder *d, const char *module, scan_op *scan) {
    tensor_shape row = {1, {scan->heads}}, column = {2, {scan->heads, 1}};
    float *rates = read_floats(d, (names){within(module, "A_log").text, "ssm_a"}, "", row, column);
    for (int32_t h = 0; rates && !d->loader->is_gguf && h < scan->heads; h++)
        rates[h] = -expf(rates[h]);
    scan->decay_rates = rates;
    scan->skips = read_floats(d, (names){within(module, "D").text, "ssm_d"}, "", row, column);
    scan->step_biases =
        decoder_vector(d, (names){within(module, "dt_bias").text, "ssm_dt.bias"}, "", scan->heads);
    scan->gains = read_floats(d, (names){within(module, "norm").text, "ssm_norm"}, ".weight",
                              (tensor_shape){1, {(int64_t)scan->groups * scan->norm_group}},
                              (tensor_shape){2, {scan->groups, scan->norm_group}});
}

value_id recurrent_mamba(decoder *d, value_id x, const mamba_names *keys, int64_t inner) {
    loader *l = d->loader;
    scan_op scan = read_scan_sizes(d, keys, inner);
    if (l->builder.failed) return x;
    part_name in_name = within(keys->module, "in_proj"),
              out_name = within(keys->module, "out_proj");
    part_name filters_name = within(keys->module, "conv1d");
    names in = {in_name.text, "ssm_in"}, filters = {filters_name.text, "ssm_conv1d"};

    enum { Z, XBC, DT };
    const int32_t widths[] = {(int32_t)inner, scan_input_width(&scan), scan.heads};
    value_id pieces[PROJECTION_PIECES];
    bool has_biases = recurrent_has_bias(d, keys->projection_bias, in, false);
    recurrent_project(d, x, in, has_biases, widths, pieces);
    x = recurrent_convolve(d, pieces[XBC], widths[XBC], filters,
                           loader_setting(l, (names){keys->taps, "ssm.conv_kernel"}),
                           recurrent_has_bias(d, keys->convolution_bias, filters, true),
                           (convolution_op){0});
    read_scan_vectors(d, keys->module, &scan);
    x = plan_scan(&l->builder, x, pieces[DT], pieces[Z], scan);
    return decoder_linear(d, x, (names){out_name.text, "ssm_out"}, d->traits->width, inner,
                          has_biases ? BIAS_REQUIRED : BIAS_NONE);
}
