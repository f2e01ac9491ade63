#include "backends/cuda/adapters.h"

#include <assert.h>

#include "backends/cuda/low_rank.h"
#include "base/error.h"

static_assert((int)CUDA_MAX_RANK == MAX_ADAPTER_RANK &&
                  (int)CUDA_LOW_RANK_COLUMNS == LOW_RANK_COLUMNS &&
                  (int)CUDA_LOW_RANK_TILE == LOW_RANK_TILE,
              "the kernels read an adapter as it lies");

/* ---- Memory ---- */

static int64_t most_rows(const resident_plan *r) {
    return max64(r->work.max_tokens, r->work.max_outputs);
}

/* For each row: A x, and a feed-forward's gates, ups and activations. */
static size_t scratch_bytes(const resident_plan *r) {
    int64_t inner = 0;
    for (const op *o = r->plan->ops; o <= r->plan->ops + r->plan->logits; o++)
        if (o->kind == OP_GATED_FFN) inner = max64(inner, o->gated_ffn.up.rows);
    return sizeof(float) * most_rows(r) * (CUDA_MAX_RANK + 3 * round_up(inner, CUDA_STRIP));
}

static void *allocate(cuda_device *device, memory_source *memory, size_t bytes) {
    if (!memory_take(memory, (int64_t)bytes)) return NULL;
    void *allocated = cuda_allocate(device, bytes);
    if (!allocated) memory_take(memory, -(int64_t)bytes);
    return allocated;
}

static lathe_status upload_on(cuda_device *device, resident_plan *r, adapter *a,
                              memory_source *memory, lathe_error *error) {
    TRY(cuda_open(device, error));
    size_t scratch = r->adapter_scratch ? 0 : scratch_bytes(r);
    if (scratch) r->adapter_scratch = allocate(device, r->gpu_memory, scratch);
    if (r->adapter_scratch) a->device_halves = allocate(device, memory, a->bytes);
    if (!a->device_halves)
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "%s has no room for the adapter's %.0f MB: use a shorter --context",
                    device->name, (double)(scratch + a->bytes) / 1e6);
    cuda_upload(device, a->device_halves, a->halves, a->bytes);
    return cuda_wait(device, error);
}

/* On a stream of its own, as the runner's may be at work. */
lathe_status adapters_upload(resident_plan *r, adapter *a, memory_source *memory,
                             lathe_error *error) {
    cuda_device device = {0};
    lathe_status status = upload_on(&device, r, a, memory, error);
    cuda_close(&device);
    return status;
}

void adapters_release(adapter *a) { cuda_release(a->device_halves); }

/* ---- Steps ---- */

/* A task's last value may be the sum that has absorbed its product. */
static value_id product_at(const resident_plan *r, const task *t, value_id value) {
    return value == t->last ? (value_id)(t->core - r->plan->ops) : value;
}

bool adapters_touch(const resident_plan *r, const step *s, const task *t) {
    for (int32_t i = 0; i < s->sequence_count; i++)
        for (value_id value = t->first; s->sequences[i].adapter && value <= t->last; value++)
            for (int32_t matrix = 0; matrix < OP_MAX_MATRICES; matrix++)
                if (adapter_pair(s->sequences[i].adapter, product_at(r, t, value), matrix))
                    return true;
    return false;
}

static void launch_runs(resident_plan *r, cuda_low_rank *job) {
    if (job->run_count) cuda_add_low_rank(&r->device, job);
    job->run_count = job->tokens = job->most_rank = 0;
}

/* `job` has its input and its output. */
static void add_pairs(resident_plan *r, const step *s, value_id value, int32_t matrix,
                      cuda_low_rank job) {
    bool is_selected = plan_is_selected(r->plan, value);
    int32_t count = is_selected ? s->output_count : s->token_count;
    job.shrunk = r->adapter_scratch;
    for (int32_t first = 0, end = 0; first < count; first = end) {
        const adapter *a = step_adapter_at(s, is_selected, first);
        while (end < count && step_adapter_at(s, is_selected, end) == a) end++;
        const low_rank *l = adapter_pair(a, value, matrix);
        if (!l) continue;
        job.runs[job.run_count++] = (cuda_adapted_run){a->device_halves + l->a,
                                                       a->device_halves + l->b,
                                                       first,
                                                       end - first,
                                                       l->rank,
                                                       l->scale};
        job.tokens += end - first;
        job.most_rank = (int32_t)max64(job.most_rank, l->rank);
        if (job.run_count == CUDA_MAX_ADAPTED_RUNS) launch_runs(r, &job);
    }
    launch_runs(r, &job);
}

static cuda_outputs plain_outputs(float *values, int32_t count) {
    return (cuda_outputs){.values = values, .stride = count, .count = count};
}

/* A norm that only products read is never formed, so the kernel does it again. */
static cuda_low_rank from_input(const resident_plan *r, const task *t, cuda_outputs out) {
    value_id x = t->core->inputs[0];
    const cuda_operand *operand = &r->cut->operands[x];
    if (r->cut->fused.values[x].is_absorbed) x = r->plan->ops[x].inputs[0];
    return (cuda_low_rank){.x = resident_rows(r, x),
                           .columns = operand->width,
                           .gains = operand->gains,
                           .epsilon = operand->epsilon,
                           .out = out};
}

void adapters_add_to_linears(resident_plan *r, const step *s, const task *t) {
    for (value_id value = t->first; value <= t->last; value++) {
        cuda_outputs out = plain_outputs(resident_rows(r, value), r->plan->ops[value].width);
        add_pairs(r, s, product_at(r, t, value), 0, from_input(r, t, out));
    }
}

/* Queues the product of the ups, which may hold the gates too, so that it leaves them in `wide`. */
static void widen_to_floats(resident_plan *r, cuda_product widen, float *wide,
                            cuda_gating *gating) {
    cuda_part *part = widen.parts;
    gating->activation = widen.activation;
    gating->ups = plain_outputs(wide, part->matrix.rows);
    if (part->matrix.is_gated) {
        int32_t count = part->matrix.rows, stride = part->matrix.strip_count * CUDA_STRIP;
        gating->gates = (cuda_outputs){wide, stride, count, true, part->biases[0]};
        gating->ups = (cuda_outputs){wide + CUDA_SIDE, stride, count, true, part->biases[1]};
        part->biases[0] = part->biases[1] = NULL;
        part->matrix.is_gated = false;
        part->matrix.rows = stride;
    }
    part->out = wide;
    widen.gates = NULL;
    widen.output = (cuda_operand){0};
    conveyor_multiply(&r->conveyor, &widen, &r->split);
}

void adapters_feed_forward(resident_plan *r, const step *s, const task *t, feed_forward *f,
                           cuda_operand input) {
    value_id value = product_at(r, t, t->last);
    int32_t inner = f->widen.output.width, matrix = 0;
    float *activated = r->adapter_scratch + most_rows(r) * CUDA_MAX_RANK;
    cuda_gating gating = {.gates = plain_outputs(f->gate.parts[0].out, inner),
                          .activation = f->inner.activation,
                          .is_relu_squared = f->inner.is_relu_squared,
                          .out = activated,
                          .tokens = input.rows};
    f->gate.tokens = f->widen.tokens = f->narrow.tokens = input.rows;
    f->gate.input = f->widen.input = input;
    if (f->gate.part_count) conveyor_multiply(&r->conveyor, &f->gate, &r->split);
    if (f->widen.part_count)
        widen_to_floats(r, f->widen, activated + most_rows(r) * round_up(inner, CUDA_STRIP),
                        &gating);
    add_pairs(r, s, value, matrix++, from_input(r, t, gating.gates));
    if (gating.ups.values) add_pairs(r, s, value, matrix++, from_input(r, t, gating.ups));
    cuda_gate(&r->device, &gating);

    cuda_operand *staged = &f->narrow.input;
    *staged = f->widen.output;
    staged->rows = input.rows;
    staged->tile = input.tile;
    staged->parts = 1;
    staged->largest_gain = 1;
    staged->is_gated = false;
    cuda_stage(&r->device, activated, staged);
    conveyor_multiply(&r->conveyor, &f->narrow, &r->split);
    cuda_outputs out = plain_outputs(f->narrow.parts[0].out, t->core->width);
    add_pairs(r, s, value, matrix, (cuda_low_rank){.x = activated, .columns = inner, .out = out});
}
