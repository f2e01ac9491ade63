/* The CUDA back end's entry points. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cuda/forward.h"
#include "backends/cuda/self_check.h"
#include "base/common.h"
#include "base/error.h"

/* Summed over a runner's graphs. A layer's kernels take about 100 KB of GPU memory in each, so this
 * is half of the reserve. Larger batches go without: their kernels outlast their launches. */
enum { MOST_RECORDED_LAYERS = 1280 };

/* The graph of a decoding step of one batch size. It is recorded when the size comes up a second
 * time, by when the driver has loaded its kernels. */
typedef struct decode_graph {
    bool seen, recorded;
    cuda_graph *graph; /* stays NULL if it did not fit in memory */
} decode_graph;

struct runner {
    resident_plan resident;
    decode_graph *graphs; /* [graph_count], by batch size */
    int32_t graph_count;
    cuda_result *results; /* pinned, [max_outputs] */
    const step *running;
};

static void free_runner(runner *r) {
    if (!r) return;
    if (r->resident.device.stream) cuda_wait(&r->resident.device, NULL);
    for (int32_t i = 0; i < r->graph_count; i++) cuda_graph_free(r->graphs[i].graph);
    cuda_release_pinned(r->results);
    resident_free(&r->resident);
    free(r->graphs);
    free(r);
}

static lathe_status load(runner *r, const plan *p, const runner_options *options, runner_info *info,
                         lathe_error *error) {
    TRY(resident_load(&r->resident, p, options, info, error));
    int32_t largest_batch = (int32_t)min64(
        options->max_sequences, MOST_RECORDED_LAYERS / max64(r->resident.fused.layer_count, 1));
    r->graphs = calloc((size_t)largest_batch + 1, sizeof *r->graphs);
    if (!r->graphs) return FAIL_MEMORY(error);
    const char *graphs = getenv("LATHE_CUDA_GRAPHS");
    r->graph_count = graphs && strcmp(graphs, "0") == 0 ? 0 : largest_batch + 1;
    r->results =
        cuda_allocate_pinned(&r->resident.device, (options->max_outputs + 1) * sizeof *r->results);
    return cuda_status(&r->resident.device, error);
}

static lathe_status prepare_unchecked(const plan *p, const runner_options *options, runner **out,
                                      runner_info *info, lathe_error *error) {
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

/* NULL unless the step is one sampled token for each sequence, and such a step has run before. */
static decode_graph *graph_for(runner *r, const step *s) {
    int32_t batch = s->token_count;
    if (s->trace || batch >= r->graph_count || s->output_count != batch ||
        r->resident.packet.tile_count != batch)
        return NULL;
    if (r->graphs[batch].seen) return &r->graphs[batch];
    r->graphs[batch].seen = true;
    return NULL;
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    cuda_device *device = &r->resident.device;
    step_packet *packet = &r->resident.packet;
    TRY(packet_write(packet, s, error));
    cuda_upload(device, packet->device, packet->host, packet->length);
    decode_graph *decode = graph_for(r, s);
    if (decode && !decode->recorded) {
        cuda_record_begin(device);
        forward_queue(&r->resident, NULL, NULL);
        decode->graph = cuda_record_end(device);
        decode->recorded = true;
    }
    if (decode && decode->graph)
        cuda_replay(device, decode->graph);
    else
        TRY(forward_queue(&r->resident, s->trace ? s : NULL, error));
    if (s->output_count > 0)
        cuda_download(device, r->results, r->resident.work.results,
                      s->output_count * sizeof *r->results);
    r->running = s;
    return cuda_status(device, error);
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    const step *s = r->running;
    /* Not in submit: a copy to the caller's ordinary memory blocks until the step is done. */
    forward_fetch_rows(&r->resident, s);
    TRY(cuda_wait(&r->resident.device, error));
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
    (void)kind;
    resident_plan *resident = &r->resident;
    for (int32_t i = 0; from != to && i < resident->fused.layer_count; i++) {
        uint8_t *slabs = resident->layers[i].attention.cache.slabs;
        size_t bytes = resident_block_bytes(&resident->layers[i]);
        cuda_copy(&resident->device, slabs + to * bytes, slabs + from * bytes, bytes);
    }
    return cuda_status(&resident->device, error);
}

static void describe_fusion(const runner *r, value_id *kernel_of) {
    fusion_describe(&r->resident.fused, kernel_of);
}

static const backend cuda_backend;

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    static atomic_bool checked[KV_Q8 + 1];
    *out = NULL;
    /* First, so that a machine without a GPU pays for nothing else. */
    TRY(cuda_find_gpu(error));
    backend unchecked = cuda_backend;
    unchecked.prepare = prepare_unchecked;
    if (!checked[options->kv_type]) TRY(self_check_run(&unchecked, options->kv_type, error));
    checked[options->kv_type] = true;
    return prepare_unchecked(p, options, out, info, error);
}

static const backend cuda_backend = {
    .name = "cuda",
    .prepare = prepare,
    .free = free_runner,
    .submit = submit,
    .wait = wait_for_step,
    .copy_block = copy_block,
    .describe_fusion = describe_fusion,
};

const backend *lathe_backend(int version);
const backend *lathe_backend(int version) {
    return version == BACKEND_VERSION ? &cuda_backend : NULL;
}
