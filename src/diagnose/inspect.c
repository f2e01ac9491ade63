/* lathe_inspect. */
#include <stdlib.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "diagnose/report.h"
#include "engine/load/device.h"
#include "engine/request.h"
#include "plan/totals.h"
#include "text/tokenizer/tokenizer.h"

typedef struct type_total {
    const char *name;
    int64_t tensors, parameters, bytes;
} type_total;

static int most_bytes_first(const void *a, const void *b) {
    int64_t difference = ((const type_total *)b)->bytes - ((const type_total *)a)->bytes;
    return (difference > 0) - (difference < 0);
}

/* As the file's own tools call it. */
static const char *stored_type_name(const model_file *source, block_type type) {
    bool is_gguf = model_file_format_of(source) == FORMAT_GGUF;
    return is_gguf && type == TYPE_FP8 ? "F8_E4M3" : block_info_of(type)->name;
}

static void count_types(const model_spec *spec, type_total totals[TYPE_COUNT]) {
    const model_file *source = spec->source;
    for (int type = 0; type < TYPE_COUNT; type++)
        totals[type] = (type_total){.name = stored_type_name(source, type)};
    for (size_t i = 0; i < model_file_tensor_count(source); i++) {
        const tensor *t = model_file_tensor_at(source, i);
        if (t->unsupported_type) continue;
        int64_t rows = tensor_row_count(t), columns = tensor_matrix(t).columns;
        totals[t->type].tensors++;
        totals[t->type].parameters += rows * columns;
        totals[t->type].bytes += rows * (int64_t)block_row_bytes(t->type, columns);
    }
    qsort(totals, TYPE_COUNT, sizeof *totals, most_bytes_first);
}

/* The values of GGUF's "general.file_type" that stand for a mix of types. */
static const char *mix_name(const model_file *source, const char *otherwise) {
    static const char *const NAMES[] = {
        [2] = "Q4_0",     [3] = "Q4_1",    [7] = "Q8_0",    [8] = "Q5_0",    [9] = "Q5_1",
        [14] = "Q4_K_S",  [15] = "Q4_K_M", [16] = "Q5_K_S", [17] = "Q5_K_M", [18] = "Q6_K",
        [38] = "MXFP4",   [10] = "Q2_K",   [11] = "Q3_K_S", [12] = "Q3_K_M", [13] = "Q3_K_L",
        [19] = "IQ2_XXS", [20] = "IQ2_XS", [21] = "Q2_K_S", [22] = "IQ3_XS", [23] = "IQ3_XXS",
        [24] = "IQ1_S",   [25] = "IQ4_NL", [26] = "IQ3_S",  [27] = "IQ3_M",  [28] = "IQ2_S",
        [29] = "IQ2_M",   [30] = "IQ4_XS", [31] = "IQ1_M",  [36] = "TQ1_0",  [37] = "TQ2_0",
        [39] = "NVFP4",   [40] = "Q1_0",   [41] = "Q2_0",   [42] = "F8_E4M3"};
    uint64_t code = (uint64_t)json_get_integer(model_file_config(source), "general.file_type", -1);
    return code < COUNT_OF(NAMES) && NAMES[code] ? NAMES[code] : otherwise;
}

static void add_types(report *r, json_object *root, const model_spec *spec) {
    type_total totals[TYPE_COUNT];
    count_types(spec, totals);
    int64_t parameters = 0;
    const type_total *commonest = totals; /* 16-bit embeddings may outweigh it in bytes */
    for (int i = 0; i < TYPE_COUNT; i++) {
        parameters += totals[i].parameters;
        if (totals[i].parameters > commonest->parameters) commonest = &totals[i];
    }
    report_integer(r, root, "parameters", parameters);
    plan_totals matrices = plan_totals_of(spec->plan);
    report_integer(r, root, "idle_parameters", (int64_t)matrices.idle.values);
    report_integer(r, root, "bytes_per_token", (int64_t)matrices.multiplied.bytes);
    report_integer(r, root, "weight_bytes", (int64_t)model_spec_weight_bytes(spec));
    report_string(r, root, "quantization", mix_name(spec->source, commonest->name));
    json_object *types = report_add(r, root, "types", json_object_new_array());
    for (const type_total *total = totals; total < totals + TYPE_COUNT; total++) {
        if (total->tensors == 0) continue;
        json_object *entry = report_add(r, types, NULL, json_object_new_object());
        report_string(r, entry, "type", total->name);
        report_integer(r, entry, "tensors", total->tensors);
        report_integer(r, entry, "parameters", total->parameters);
        report_integer(r, entry, "bytes", total->bytes);
    }
}

/* 0 for other ops. One whose matrices are in act-order is planned as products around a gate. */
static int64_t feed_forward_width(const plan *p, const op *o) {
    if (o->kind == OP_GATED_FFN) return o->gated_ffn.up.rows;
    if (o->kind != OP_GATE) return 0;
    const op *gate = &p->ops[o->inputs[0]], *up = &p->ops[o->inputs[1]];
    return gate->kind == OP_LINEAR && up->kind == OP_LINEAR && gate->width == up->width ? o->width
                                                                                        : 0;
}

static void add_shapes(report *r, json_object *root, const model_spec *spec) {
    const model_traits *traits = &spec->traits;
    int64_t feed_forward = 0;
    for (const op *o = spec->plan->ops; o < spec->plan->ops + spec->plan->op_count; o++)
        feed_forward = max64(feed_forward, feed_forward_width(spec->plan, o));
    report_string(r, root, "format", model_file_format_name(spec->source));
    report_string(r, root, "family", traits->family);
    report_integer(r, root, "layers", traits->layers);
    report_integer(r, root, "width", traits->width);
    report_integer(r, root, "heads", traits->heads);
    report_integer(r, root, "kv_heads", traits->kv_heads);
    report_integer(r, root, "head_size", traits->head_size);
    report_integer(r, root, "feed_forward", feed_forward);
    report_integer(r, root, "vocabulary", traits->vocabulary);
    report_integer(r, root, "context", traits->context);
}

/* Adds `entry` to the list as one layer, or counts one more layer in an entry that is like it. */
static void tally_layer(report *r, json_object *list, json_object *entry) {
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *known = json_object_array_get_idx(list, i);
        json_object *layers = json_get(known, "layers");
        json_object_set_int64(json_get(entry, "layers"), json_object_get_int64(layers));
        if (!json_object_equal(known, entry)) continue;
        json_object_int_inc(layers, 1);
        json_object_put(entry);
        return;
    }
    json_object_set_int64(json_get(entry, "layers"), 1);
    report_add(r, list, NULL, entry);
}

static json_object *describe_part(report *r, const op *o) {
    json_object *entry = json_object_new_object();
    report_string(r, entry, "op", op_kind_name(o->kind));
    report_integer(r, entry, "layers", 1);
    if (o->kind == OP_ATTENTION) {
        report_integer(r, entry, "heads", o->attention.heads);
        report_integer(r, entry, "kv_heads", o->attention.kv_heads);
        report_integer(r, entry, "head_size", o->attention.head_size);
        report_integer(r, entry, "window", o->attention.window);
        report_add(r, entry, "borrows_cache", json_object_new_boolean(o->attention.borrows_cache));
    } else if (o->kind == OP_SPAN_ATTENTION) {
        report_integer(r, entry, "heads", o->span_attention.heads);
        report_integer(r, entry, "kv_heads", o->span_attention.kv_heads);
        report_integer(r, entry, "head_size", o->span_attention.head_size);
        report_integer(r, entry, "reach", o->span_attention.reach);
    } else if (o->kind == OP_LATENT_ATTENTION) {
        report_integer(r, entry, "heads", o->latent.heads);
        report_integer(r, entry, "latent_size", o->latent.latent_size);
        report_integer(r, entry, "rotary_size", o->latent.rotary_size);
    } else if (o->kind == OP_DELTA_RULE) {
        report_integer(r, entry, "heads", o->delta_rule.value_heads);
        report_integer(r, entry, "key_size", o->delta_rule.key_size);
        report_integer(r, entry, "value_size", o->delta_rule.value_size);
    } else if (o->kind == OP_SCAN) {
        report_integer(r, entry, "heads", o->scan.heads);
        report_integer(r, entry, "key_size", o->scan.state_size);
        report_integer(r, entry, "value_size", o->scan.head_size);
    } else {
        report_integer(r, entry, "experts", o->experts.count);
        report_integer(r, entry, "chosen", o->experts.chosen);
        report_integer(r, entry, "feed_forward", o->experts.experts->up.rows);
    }
    return entry;
}

static void add_design(report *r, json_object *root, const plan *p) {
    json_object *parts = report_add(r, root, "design", json_object_new_array());
    static const op_kind KINDS[] = {OP_ATTENTION,  OP_SPAN_ATTENTION, OP_LATENT_ATTENTION,
                                    OP_DELTA_RULE, OP_SCAN,           OP_EXPERTS};
    for (size_t i = 0; i < COUNT_OF(KINDS); i++)
        for (const op *o = p->ops; o < p->ops + p->op_count; o++)
            if (o->kind == KINDS[i]) tally_layer(r, parts, describe_part(r, o));
}

static uint64_t bytes_left_in_file(const plan *p) {
    uint64_t bytes = 0;
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        for (int32_t i = 0; o->kind == OP_NGRAMS && i < o->ngrams.shard_count; i++)
            bytes += weight_bytes(&o->ngrams.shards[i]);
    return bytes;
}

static void add_memory(report *r, json_object *root, const model_spec *spec) {
    int64_t per_token = (int64_t)model_spec_kv_bytes_per_token(spec);
    report_integer(r, root, "kv_bytes_per_token", per_token);
    int64_t whole = (int64_t)model_spec_sequence_bytes(spec, model_spec_context(spec));
    report_integer(r, root, "sequence_bytes", whole - per_token * model_spec_context(spec));
    report_integer(r, root, "memory_bytes",
                   (int64_t)(model_spec_weight_bytes(spec) - bytes_left_in_file(spec->plan)) +
                       whole);
}

static void add_usage(report *r, json_object *root, const model_traits *traits) {
    static const char *const POOLING_NAMES[] = {
        [POOL_LAST] = "last", [POOL_MEAN] = "mean", [POOL_FIRST] = "first"};
    json_object *settings = report_add(r, root, "sampling", json_object_new_object());
    lathe_request defaults = request_defaults(traits);
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        const sampling_setting *each = &SAMPLING_SETTINGS[key];
        double value = sampling_value(&defaults, key);
        if (!each->hugging_face) continue;
        if (each->is_integer)
            report_integer(r, settings, each->name, (int64_t)value);
        else
            report_number(r, settings, each->name, value);
    }
    report_string(r, root, "pooling", POOLING_NAMES[traits->pooling]);
    bool only_embeds = traits->is_encoder || traits->lacks_head;
    report_string(r, root, "purpose",
                  traits->recipe.pair != PAIR_NONE ? "rerank"
                  : only_embeds                    ? "embedding"
                                                   : "completion");
}

/* A model whose tokenizer cannot be read is still worth describing. */
static void add_template(report *r, json_object *root, const model_spec *spec) {
    lathe_error error;
    bool has_template;
    bool loaded =
        !tokenizer_survey(spec->source, spec->options.chat_template, &has_template, &error);
    r->failed |= !loaded && error.status == LATHE_ERROR_MEMORY;
    if (!loaded) model_spec_log(spec, true, "the model cannot run: %s", error.message);
    report_add(r, root, "has_chat_template", json_object_new_boolean(has_template));
}

static void add_tensor(report *r, json_object *list, const char *name, const char *type,
                       const int64_t *shape, int rank) {
    json_object *entry = report_add(r, list, NULL, json_object_new_object());
    report_string(r, entry, "name", name);
    report_string(r, entry, "type", type);
    json_object *sizes = report_add(r, entry, "shape", json_object_new_array());
    for (int i = 0; i < rank; i++) report_integer(r, sizes, NULL, shape[i]);
}

static void add_file(report *r, json_object *root, const model_file *source) {
    report_add(r, root, "metadata", json_object_get(model_file_config(source)));
    json_object *tensors = report_add(r, root, "tensors", json_object_new_array());
    for (size_t i = 0; i < model_file_tensor_count(source); i++) {
        const tensor *t = model_file_tensor_at(source, i);
        const char *type =
            t->unsupported_type ? t->unsupported_type : stored_type_name(source, t->type);
        add_tensor(r, tensors, t->name, type, t->shape, t->rank);
    }
}

/* `count` is 0 but for a matrix that each expert or head has. */
static void add_weight(report *r, json_object *list, const weight *w, int32_t count) {
    const int64_t shape[] = {count, w->rows, w->columns};
    add_tensor(r, list, w->name, block_info_of(w->type)->name, count ? shape : shape + 1,
               count ? 3 : 2);
}

static void add_op(report *r, json_object *list, const op *o, value_id kernel) {
    json_object *entry = report_add(r, list, NULL, json_object_new_object());
    report_string(r, entry, "op", op_kind_name(o->kind));
    report_integer(r, entry, "layer", o->layer);
    report_integer(r, entry, "width", o->width);
    json_object *inputs = report_add(r, entry, "inputs", json_object_new_array());
    for (int32_t i = 0; i < o->input_count; i++) report_integer(r, inputs, NULL, o->inputs[i]);
    json_object *weights = report_add(r, entry, "weights", json_object_new_array());
    op_weights own = op_weights_of(o, 0);
    if (own.table) add_weight(r, weights, own.table, 0);
    for (int32_t i = 0; i < own.matrix_count; i++)
        add_weight(r, weights, own.matrices[i],
                   o->kind == OP_EXPERTS || own.sets > 1 ? own.sets : 0);
    report_integer(r, entry, "kernel", kernel);
}

static void add_plan(report *r, json_object *root, const plan *p, const device *d) {
    value_id *kernel_of = calloc((size_t)p->op_count, sizeof *kernel_of);
    if (!kernel_of) {
        r->failed = true;
        return;
    }
    d->backend->describe_fusion(d->runner, kernel_of);
    report_string(r, root, "device", d->info.device);
    json_object *ops = report_add(r, root, "plan", json_object_new_array());
    for (value_id i = 0; i < p->op_count; i++) add_op(r, ops, &p->ops[i], kernel_of[i]);
    free(kernel_of);
}

static lathe_status inspect(const model_spec *spec, unsigned flags, char **json,
                            lathe_error *error) {
    device d = {0};
    if (flags & LATHE_INSPECT_PLAN) TRY(device_open(&d, spec, NULL, error));
    report r = {0};
    json_object *root = json_object_new_object();
    add_shapes(&r, root, spec);
    add_design(&r, root, spec->plan);
    add_types(&r, root, spec);
    add_memory(&r, root, spec);
    add_usage(&r, root, &spec->traits);
    add_template(&r, root, spec);
    add_file(&r, root, spec->source);
    if (d.runner) add_plan(&r, root, spec->plan, &d);
    device_close(&d);
    return report_finish(&r, root, json, error);
}

lathe_status lathe_inspect(const char *path, const lathe_model_options *options, unsigned flags,
                           char **json, lathe_error *error) {
    return lathe_inspect_files(MODEL_FILES_AT(path), options, flags, json, error);
}

lathe_status lathe_inspect_files(const lathe_model_files *files, const lathe_model_options *options,
                                 unsigned flags, char **json, lathe_error *error) {
    if (!json) return FAIL(error, LATHE_ERROR_ARGUMENT, "json is NULL: pass its address");
    *json = NULL;
    if (flags & ~(unsigned)LATHE_INSPECT_PLAN)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "flags is %#x, which sets an unknown bit", flags);
    model_spec spec;
    lathe_status status = model_spec_open(&spec, files, options, error);
    if (status == LATHE_OK) status = inspect(&spec, flags, json, error);
    model_spec_close(&spec);
    return status;
}
