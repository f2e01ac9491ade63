/* The CUDA back end's entry points. */
#include <stdlib.h>

#include "backends/cuda/adapters.h"
#include "backends/cuda/arguments.h"
#include "backends/cuda/cache_memory.h"
#include "backends/cuda/check/self_check.h"
#include "backends/cuda/forward.h"
#include "backends/cuda/run_ahead.h"
#include "base/common.h"
#include "base/error.h"

enum {
    /* Summed over the graphs that a runner keeps. A layer's kernels take about 100 KB of GPU memory
     * in each, so this is half of the reserve. The least recently used make room for new ones. */
    MOST_RECORDED_LAYERS = 1280,
    DRAFT_SHAPES = CUDA_FEW_ROWS - 1, /* one sequence's token with 1, 2... draft tokens after it */
    /* Shapes are those; the same, keeping every state; a head's, by rows; then decoding, by rows.
     */
    KEEPING_SHAPE = DRAFT_SHAPES,
    HEAD_SHAPE = 2 * DRAFT_SHAPES,
    DECODING_SHAPE = HEAD_SHAPE + CUDA_FEW_ROWS,
    SELF_CHECK_BYTES = 256 << 20,
};

/* The graphs of steps of one shape. They are recorded when the shape comes up a second time, by
 * when the driver has loaded its kernels. */
typedef struct recording {
    bool seen, recorded;
    /* One could not be made. A run that is queued directly needs those before it to have been too,
     * as they tell it of its operands. */
    bool lacks_graph;
    int64_t last_used; /* counted in steps */
} recording;

struct runner {
    resident_plan resident;
    recording *shapes; /* [shape_count] */
    int32_t shape_count, most_recorded;
    int64_t steps;
    /* [shape_count][task_count], at the first task of each run on the GPU. One that could not be
     * made stays NULL. */
    cuda_graph **graphs;
    cuda_result *results; /* pinned, [max_outputs] */
    lathe_token *tokens;  /* [max_tokens], as the host needs them */
    const step *running;
    run_ahead ahead;
};

static void free_runner(runner *r) {
    if (!r) return;
    if (r->resident.device.stream) cuda_wait(&r->resident.device, NULL);
    for (int32_t i = 0; i < r->shape_count * r->resident.usual.fused.task_count; i++)
        cuda_graph_free(r->graphs[i]);
    cuda_release_pinned(r->results);
    run_ahead_free(&r->ahead);
    resident_free(&r->resident);
    free(r->shapes);
    free((void *)r->graphs);
    free(r->tokens);
    free(r);
}

static int32_t count_shapes(const runner_options *options) {
    if (options->no_graphs || cuda_is_switched_off("LATHE_CUDA_GRAPHS")) return 0;
    return DECODING_SHAPE + options->max_sequences;
}

static int32_t count_kept_shapes(const plan *p) {
    int64_t layers = 1;
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) layers = max64(layers, o->layer + 1);
    return (int32_t)max64(MOST_RECORDED_LAYERS / layers, 1);
}

static lathe_status load(runner *r, const plan *p, const runner_options *options, runner_info *info,
                         lathe_error *error) {
    TRY(resident_load(&r->resident, p, options, info, error));
    if (options->only_counts) return LATHE_OK;
    size_t shapes = (size_t)count_shapes(options);
    r->shapes = calloc(shapes + 1, sizeof *r->shapes);
    r->graphs = (cuda_graph **)calloc(shapes * r->resident.usual.fused.task_count + 1,
                                      sizeof(cuda_graph *));
    r->tokens = calloc((size_t)options->max_tokens, sizeof *r->tokens);
    if (!r->shapes || !r->graphs || !r->tokens) return FAIL_MEMORY(error);
    r->shape_count = (int32_t)shapes;
    r->most_recorded = cuda_tuned(&r->resident.device, "graphs_kept", count_kept_shapes(p));
    r->results =
        cuda_allocate_pinned(&r->resident.device, (options->max_outputs + 1) * sizeof *r->results);
    /* The host's part of a step could not be taken back. */
    int32_t most_ahead = info->state_bytes ? r->resident.spare_states : options->max_sequences;
    if (r->resident.host_runner || cuda_is_switched_off("LATHE_CUDA_RUN_AHEAD")) most_ahead = 0;
    info->runs_ahead = most_ahead > 0;
    return run_ahead_open(&r->ahead, &r->resident.packet, most_ahead, options->states, error);
}

static lathe_status prepare_unchecked(const plan *p, const runner_options *options, runner **out,
                                      runner_info *info, lathe_error *error) {
    /* The host would be handed most ops of every layer. */
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->kind == OP_SPAN_ATTENTION)
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "it has no kernel for an encoder's span_attention; use auto or cpu");
    *out = NULL;
    runner *r = calloc(1, sizeof *r);
    if (!r) return FAIL_MEMORY(error);
    lathe_status status = load(r, p, options, info, error);
    if (status == LATHE_OK)
        *out = r;
    else
        free_runner(r);
    return status;
}

/* ---- Steps ---- */

/* Steps of one shape have the same counts, and so the same launches. -1 for one without graphs. */
static int32_t shape_of(const runner *r, const step *s) {
    if (s->trace || s->output_count != s->token_count || step_has_adapters(s)) return -1;
    int32_t shape = -1, drafts = s->token_count - 1, kept = s->sequences->kept_count;
    bool is_decoding = s->sequence_count == s->token_count;
    if (s->pass == PASS_DRAFT) {
        if (is_decoding && s->token_count <= CUDA_FEW_ROWS) shape = HEAD_SHAPE + s->token_count - 1;
    } else if (is_decoding) {
        shape = DECODING_SHAPE + s->token_count - 1;
    } else if (s->sequence_count == 1 && drafts <= DRAFT_SHAPES && (kept == 0 || kept == drafts)) {
        shape = (kept ? KEEPING_SHAPE : 0) + drafts - 1;
    }
    return shape < r->shape_count ? shape : -1;
}

/* Before another shape is recorded. A graph that is still running is freed once it ends. */
static void make_room_for_graphs(runner *r) {
    recording *oldest = NULL;
    int32_t recorded = 0, tasks = r->resident.usual.fused.task_count;
    for (recording *each = r->shapes; each < r->shapes + r->shape_count; each++) {
        recorded += each->recorded;
        if (each->recorded && (!oldest || each->last_used < oldest->last_used)) oldest = each;
    }
    if (!oldest || recorded < r->most_recorded) return;
    cuda_graph **graphs = &r->graphs[(oldest - r->shapes) * tasks];
    for (int32_t i = 0; i < tasks; i++) {
        cuda_graph_free(graphs[i]);
        graphs[i] = NULL;
    }
    *oldest = (recording){0};
}

static lathe_status run_on_gpu(runner *r, const step *s, int32_t first, int32_t end,
                               lathe_error *error) {
    resident_plan *resident = &r->resident;
    int32_t shape = shape_of(r, s);
    if (shape < 0 || !r->shapes[shape].seen || r->shapes[shape].lacks_graph)
        return forward_queue(resident, s, first, end, error);
    cuda_graph **graph = &r->graphs[shape * resident->usual.fused.task_count + first];
    if (!r->shapes[shape].recorded) {
        cuda_record_begin(&resident->device);
        forward_queue(resident, s, first, end, NULL);
        *graph = cuda_record_end(&resident->device);
    }
    r->shapes[shape].lacks_graph = !*graph;
    if (!*graph) return forward_queue(resident, s, first, end, error);
    cuda_replay(&resident->device, *graph);
    return LATHE_OK;
}

/* The host's runner has not seen what the last step sampled. */
static step with_known_tokens(runner *r, step s) {
    for (int32_t i = 0; i < s.token_count; i++) {
        lathe_token token = s.tokens[i];
        r->tokens[i] = token >= 0 ? token : r->results[token_from_last_step(token)].token;
    }
    s.tokens = r->tokens;
    return s;
}

/* Steps that only decode, with draft tokens or without, are never worth the wait for weights. */
static bool is_conveyed(const resident_plan *resident, const step *s) {
    if (s->pass != PASS_MODEL) return false;
    if (!resident->conveys_from || s->token_count < resident->conveys_from) return false;
    for (int32_t i = 0; i < s->sequence_count; i++)
        if (s->sequences[i].token_count > CUDA_FEW_ROWS) return true;
    return false;
}

/* A head that is asked for nothing is done once it has filled its cache. */
static task_range tasks_for(const fused_plan *fused, const step *s) {
    task_range range = fusion_tasks_of(fused, s->pass);
    if (s->pass == PASS_MODEL || s->output_count > 0 || s->trace) return range;
    value_id last = fused->plan->draft.select;
    while (!op_reads_sequence(&fused->plan->ops[last])) last--;
    range.end = fused->values[last].task + 1;
    return range;
}

static lathe_status run_forward(runner *r, const step *s, lathe_error *error) {
    resident_plan *resident = &r->resident;
    forward_bring_rows(resident, s,
                       is_conveyed(resident, s) ? &resident->conveyed : &resident->usual);
    if (resident->cut == &resident->conveyed) conveyor_begin_step(&resident->conveyor);
    const task *tasks = resident->cut->fused.tasks;
    step for_host = resident->host_runner ? with_known_tokens(r, *s) : *s;
    int32_t shape = shape_of(r, s);
    if (shape >= 0 && r->shapes[shape].seen && !r->shapes[shape].recorded) make_room_for_graphs(r);
    task_range range = tasks_for(&resident->cut->fused, s);
    for (int32_t first = range.first, end = first; first < range.end; first = ++end) {
        while (end < range.end && tasks[end].core) end++;
        if (end > first) TRY(run_on_gpu(r, s, first, end, error));
        if (end < range.end) TRY(forward_run_on_host(resident, &for_host, &tasks[end], error));
    }
    if (shape >= 0)
        r->shapes[shape] =
            (recording){true, r->shapes[shape].seen, r->shapes[shape].lacks_graph, ++r->steps};
    return cuda_status(&resident->device, error);
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    step_packet *packet = &r->resident.packet;
    r->running = s;
    if (run_ahead_claim(&r->ahead, packet, s, r->results)) return LATHE_OK;
    packet_write_rows(packet, s);
    cuda_upload(&r->resident.device, packet->device, packet->host, packet->length);
    return run_forward(r, s, error);
}

/* Sampling is queued only now, behind the forward pass, as masks may be written until now. If the
 * step goes on, the GPU is left at work on the next. */
static lathe_status sample_and_wait(runner *r, const step *s, lathe_error *error) {
    cuda_device *device = &r->resident.device;
    bool goes_on = s->goes_on && s->sequence_count <= r->ahead.max_sequences && !s->trace &&
                   !step_has_adapters(s);
    if (s->output_count == 0) return cuda_wait(device, error);
    if (goes_on) run_ahead_foresee(&r->ahead, &r->resident.packet, s);
    lathe_status queued =
        packet_send_requests(&r->resident.packet, device, s, r->ahead.rows, r->ahead.length, error);
    if (queued == LATHE_OK) forward_queue_outputs(&r->resident, s, r->results);
    if (!goes_on || queued != LATHE_OK) {
        r->ahead.length = 0;
        TRY(cuda_wait(device, error));
        return queued;
    }
    cuda_mark(device);
    run_forward(r, &r->ahead.step, NULL); /* a failure sticks */
    return cuda_wait_for_mark(device, error);
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    const step *s = r->running;
    TRY(sample_and_wait(r, s, error));
    for (int32_t i = 0; i < s->output_count; i++) {
        const cuda_result *from = &r->results[i];
        results[i] = (step_result){from->not_finite, from->token, .logprob = from->logprob};
        for (int32_t n = 0; !from->not_finite && n < s->outputs[i].top_count; n++)
            results[i].top[n] = (lathe_logprob){from->top_tokens[n], from->top_logprobs[n]};
    }
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    resident_plan *resident = &r->resident;
    if (from == to) return LATHE_OK;
    r->ahead.length = 0; /* it may have read what this replaces */
    const step_packet *packet = &resident->packet;
    int32_t source = kind == CACHE_STATE ? packet_slot_of(packet, from) : from;
    int32_t target = kind == CACHE_STATE ? packet_slot_of(packet, to) : to;
    for (value_id value = 0; value < resident->plan->op_count; value++) {
        const cache_part *part = &resident->caches[value];
        if (part->kind == kind && part->bytes)
            cuda_copy(&resident->device, part->memory + target * part->bytes,
                      part->memory + source * part->bytes, part->bytes);
    }
    if (resident->host_runner)
        TRY(resident->host->copy_block(resident->host_runner, kind, from, to, error));
    return cuda_status(&resident->device, error);
}

static uint8_t *part_of_block(const resident_plan *resident, const cache_part *part, int32_t id) {
    int32_t slot = part->kind == CACHE_STATE ? packet_slot_of(&resident->packet, id) : id;
    return part->memory + slot * part->bytes;
}

/* The bytes are each op's part in turn, and then those of the ops on the CPU. */
static lathe_status export_block(runner *r, cache_kind kind, int32_t id, void *bytes,
                                 lathe_error *error) {
    resident_plan *resident = &r->resident;
    uint8_t *next = bytes;
    for (value_id value = 0; value < resident->plan->op_count; value++) {
        const cache_part *part = &resident->caches[value];
        if (part->kind != kind || !part->bytes) continue;
        cuda_download(&resident->device, next, part_of_block(resident, part, id), part->bytes);
        next += part->bytes;
    }
    TRY(cuda_wait(&resident->device, error));
    if (!resident->host_runner) return LATHE_OK;
    return resident->host->export_block(resident->host_runner, kind, id, next, error);
}

static lathe_status import_block(runner *r, cache_kind kind, int32_t id, const void *bytes,
                                 lathe_error *error) {
    resident_plan *resident = &r->resident;
    r->ahead.length = 0; /* it may have read what this replaces */
    const uint8_t *next = bytes;
    for (value_id value = 0; value < resident->plan->op_count; value++) {
        const cache_part *part = &resident->caches[value];
        if (part->kind != kind || !part->bytes) continue;
        cuda_upload(&resident->device, part_of_block(resident, part, id), next, part->bytes);
        next += part->bytes;
    }
    TRY(cuda_wait(&resident->device, error));
    if (!resident->host_runner) return LATHE_OK;
    return resident->host->import_block(resident->host_runner, kind, id, next, error);
}

static int64_t resize_cache(runner *r, int64_t blocks) {
    const cache_growth *growth = &r->resident.growth;
    if (divide_up(blocks, growth->step) < growth->steps) {
        r->ahead.length = 0;
        cuda_wait(&r->resident.device, NULL); /* a failure sticks */
    }
    return cache_memory_resize(&r->resident, blocks);
}

/* ---- The back end ---- */

static void describe_fusion(const runner *r, value_id *kernel_of) {
    const resident_plan *resident = &r->resident;
    if (resident->host_runner) resident->host->describe_fusion(resident->host_runner, kernel_of);
    fusion_describe(&resident->usual.fused, kernel_of);
}

static lathe_status upload_adapter(runner *r, adapter *a, memory_source *memory,
                                   lathe_error *error) {
    return adapters_upload(&r->resident, a, memory, error);
}

static const backend cuda_backend;

/* Ops that the GPU lacks go to the host, unless the caller wants nothing there. The warning names
 * the first. */
static lathe_status check_ops(const plan *p, const runner_options *options, lathe_error *warning,
                              lathe_error *error) {
    if (backend_check_ops(&cuda_backend, p, NULL, warning) == LATHE_OK) return LATHE_OK;
    placement asked = options->placement;
    bool wants_none = options->is_placed && !asked.tables && !asked.expert_layers && !asked.layers;
    if (!options->host || wants_none)
        return FAIL(error, warning->status, "%s: use --device cpu", warning->message);
    int32_t lacked = 0;
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) lacked += !arguments_support(o, NULL);
    error_prefix(warning, "the CPU takes %d of the model's %d ops, which is slower", lacked,
                 p->op_count);
    return LATHE_OK;
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    *out = NULL;
    /* First, so that a machine without a GPU pays for nothing else. */
    TRY(cuda_find_gpu(error));
    lathe_error lack = {0};
    TRY(check_ops(p, options, &lack, error));
    if (options->only_counts) return prepare_unchecked(p, options, out, info, error);
    backend unchecked = cuda_backend;
    unchecked.prepare = prepare_unchecked;
    lathe_error warning = {0};
    /* Other models' caches may have filled the GPU. */
    memory_source *budget = options->gpu_memory;
    int64_t lent = budget ? min64((int64_t)memory_room(budget, MEMORY_FIXED), SELF_CHECK_BYTES) : 0;
    if (!memory_take(budget, lent)) lent = 0;
    lathe_status status = self_check_run(&unchecked, p, options->kv_type, &warning, error);
    memory_take(budget, -lent);
    TRY(status);
    TRY(prepare_unchecked(p, options, out, info, error));
    info->warning = lack.status == LATHE_OK ? warning : lack;
    if (lack.status != LATHE_OK && warning.status != LATHE_OK)
        error_set(&info->warning, lack.status, "%s; %s", lack.message, warning.message);
    return LATHE_OK;
}

static const backend cuda_backend = {
    .name = "cuda",
    .supports = arguments_support,
    .prepare = prepare,
    .free = free_runner,
    .submit = submit,
    .wait = wait_for_step,
    .copy_block = copy_block,
    .export_block = export_block,
    .import_block = import_block,
    .resize_cache = resize_cache,
    .describe_fusion = describe_fusion,
    .spare_memory = cuda_spare_memory,
    .runs_adapters = true,
    .upload_adapter = upload_adapter,
    .release_adapter = adapters_release,
};

const backend *lathe_backend(int version);
const backend *lathe_backend(int version) {
    return version == BACKEND_VERSION ? &cuda_backend : NULL;
}
