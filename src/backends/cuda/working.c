#include "backends/cuda/working.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"

enum { ALIGNMENT = 256 }; /* of an allocation */

/* Points the operand into `memory`, if there is any yet, and returns its bytes. */
static size_t lay_out_operand(const working_memory *work, int64_t rows, uint8_t *memory,
                              cuda_operand *operand) {
    rows = round_up(rows, rows > CUDA_FEW_ROWS ? CUDA_LARGEST_TILE : CUDA_FEW_ROWS);
    /* A part is of a block that had a side of a strip or more, or of a wave that had none. */
    int64_t parts = work->multiprocessors + operand->width / CUDA_SIDE + CUDA_MAX_PARTS;
    int64_t halves = rows * round_up(operand->width, CUDA_SLICE) * (int64_t)sizeof(uint16_t);
    int64_t squares = max64(rows, CUDA_FEW_ROWS * parts) * 2 * (int64_t)sizeof(float);
    if (memory) {
        operand->halves = (uint16_t *)memory;
        operand->squares = (float *)(memory + halves);
        operand->factors = (float *)(memory + halves + squares);
        operand->lengths = operand->factors + rows;
    }
    return round_up(halves + squares + 2 * rows * (int64_t)sizeof(float), ALIGNMENT);
}

static int32_t rows_of(const working_memory *work, const fused_plan *fused, value_id value) {
    return working_rows(work, &fused->tasks[fused->values[value].task]);
}

/* Of a value and that many of its operands. */
static size_t bytes_with(const working_memory *work, const fused_plan *fused, value_id value,
                         int32_t operands) {
    int64_t rows = rows_of(work, fused, value);
    cuda_operand operand = {.width = fused->plan->ops[value].width};
    return round_up(rows * operand.width * (int64_t)sizeof(float), ALIGNMENT) +
           operands * lay_out_operand(work, rows, NULL, &operand);
}

cuda_operand working_operand(const working_memory *work, const fused_plan *fused, value_id value,
                             int32_t place) {
    cuda_operand operand = {.width = fused->plan->ops[value].width};
    uint8_t *start = (uint8_t *)working_value(work, fused, value);
    lay_out_operand(work, rows_of(work, fused, value),
                    start ? start + bytes_with(work, fused, value, place) : NULL, &operand);
    return operand;
}

/* The smallest that holds `bytes` or, if none does, the largest, which will grow. */
static bool suits_better(const working_buffer *candidate, const working_buffer *best,
                         size_t bytes) {
    if (best->bytes < bytes) return candidate->bytes > best->bytes;
    return candidate->bytes >= bytes && candidate->bytes < best->bytes;
}

static int32_t idle_buffer(working_memory *work, int32_t task_index, size_t bytes) {
    int32_t best = -1;
    for (int32_t i = SCRATCH_KINDS; i < work->buffer_count; i++)
        if (work->buffers[i].busy_until < task_index &&
            (best < 0 || suits_better(&work->buffers[i], &work->buffers[best], bytes)))
            best = i;
    return best < 0 ? work->buffer_count++ : best;
}

/* Which spares a soft cap a second copy of the logits, the largest value of all. */
static bool scales_in_place(const fused_plan *fused, int32_t task_index) {
    const task *t = &fused->tasks[task_index];
    return t->core && t->core->kind == OP_SCALE && fused->values[t->last].first_operand < 0 &&
           fused->last_tasks[t->core->inputs[0]] == task_index;
}

/* The last task that may use the scratch which shares the logits' memory. */
static int32_t last_layer_task(const fused_plan *fused, pass_kind pass) {
    const task *t = &fused->tasks[fusion_tasks_of(fused, pass).end - 1];
    while (t->is_selected &&
           (!t->core || (t->core->kind != OP_GATED_FFN && t->core->kind != OP_EXPERTS)))
        t--;
    return (int32_t)(t - fused->tasks);
}

static int32_t buffer_for(working_memory *work, const fused_plan *fused, value_id value,
                          size_t bytes) {
    const plan *p = fused->plan;
    int32_t task_index = fused->values[value].task;
    if (scales_in_place(fused, task_index)) return fused->values[p->ops[value].inputs[0]].buffer;
    if (p->ops[value].width == p->ops[p->logits].width &&
        work->buffers[SCRATCH_LOGITS].busy_until < task_index)
        return SCRATCH_LOGITS;
    return idle_buffer(work, task_index, bytes);
}

void working_forget(working_memory *work) {
    memset(work->buffers, 0, work->buffer_count * sizeof *work->buffers);
    work->buffer_count = SCRATCH_KINDS;
}

void working_place_values(working_memory *work, fused_plan *fused) {
    for (int32_t i = 0; i < work->buffer_count; i++) work->buffers[i].busy_until = -1;
    work->buffers[SCRATCH_LOGITS].busy_until = last_layer_task(fused, PASS_MODEL);
    for (value_id value = 0; value < fused->plan->op_count; value++) {
        if (value == fused->plan->logits + 1)
            work->buffers[SCRATCH_LOGITS].busy_until = last_layer_task(fused, PASS_DRAFT);
        value_facts *facts = &fused->values[value];
        if (facts->is_absorbed || (facts->on_host && fused->last_tasks[value] < 0)) continue;
        int32_t operands = 0;
        for (value_id each = facts->first_operand; each >= 0;
             each = fused->values[each].next_operand)
            operands++;
        size_t bytes = bytes_with(work, fused, value, operands);
        facts->buffer = buffer_for(work, fused, value, bytes);
        working_buffer *buffer = &work->buffers[facts->buffer];
        if (bytes > buffer->bytes) buffer->bytes = bytes;
        buffer->busy_until = (int32_t)max64(facts->task, fused->last_tasks[value]);
    }
}

void *working_scratch(working_memory *work, scratch_kind kind, int64_t count, size_t size) {
    working_buffer *buffer = &work->buffers[kind];
    if (count * size > buffer->bytes) buffer->bytes = count * size;
    return buffer->memory;
}

cuda_operand working_scratch_operand(working_memory *work, scratch_kind kind, int64_t rows,
                                     int32_t width) {
    cuda_operand operand = {.width = width};
    working_scratch(work, kind, 1,
                    lay_out_operand(work, rows, work->buffers[kind].memory, &operand));
    return operand;
}

/* Where a kind of scratch starts in the logits' memory. Each is aligned as an allocation is. */
static int64_t place_in_logits(const working_memory *work, scratch_kind kind) {
    int64_t start = 0;
    for (scratch_kind i = 0; i < kind; i++)
        start += round_up((int64_t)work->buffers[i].bytes, ALIGNMENT);
    return start;
}

/* Of a buffer from SCRATCH_LOGITS on. */
static size_t allocated_bytes(const working_memory *work, int32_t index) {
    int64_t least = index == SCRATCH_LOGITS ? place_in_logits(work, SCRATCH_LOGITS) : 0;
    return max64((int64_t)work->buffers[index].bytes, least);
}

uint64_t working_bytes(const working_memory *work) {
    uint64_t bytes = 0;
    for (int32_t i = SCRATCH_LOGITS; i < work->buffer_count; i++) bytes += allocated_bytes(work, i);
    return bytes;
}

void working_allocate(working_memory *work, cuda_device *device) {
    for (int32_t i = SCRATCH_LOGITS; i < work->buffer_count; i++) {
        size_t bytes = allocated_bytes(work, i);
        if (bytes) work->buffers[i].memory = cuda_allocate(device, bytes);
    }
    uint8_t *logits = work->buffers[SCRATCH_LOGITS].memory;
    for (scratch_kind kind = 0; logits && kind < SCRATCH_LOGITS; kind++)
        if (work->buffers[kind].bytes)
            work->buffers[kind].memory = logits + place_in_logits(work, kind);
    static const scratch_kind start_at_zero[] = {SCRATCH_ARRIVALS, SCRATCH_SAMPLES};
    for (size_t i = 0; i < COUNT_OF(start_at_zero); i++) {
        const working_buffer *b = &work->buffers[start_at_zero[i]];
        cuda_clear(device, b->memory, b->bytes);
    }
}

lathe_status working_open(working_memory *work, const plan *p, const runner_options *options,
                          const cuda_device *device, lathe_error *error) {
    *work = (working_memory){
        .buffers = calloc(SCRATCH_KINDS + (size_t)p->op_count, sizeof *work->buffers),
        .max_tokens = options->max_tokens,
        .max_outputs = (int32_t)max64(options->max_outputs, 1),
        .multiprocessors = device->multiprocessors,
    };
    return work->buffers ? LATHE_OK : FAIL_MEMORY(error);
}

void working_free(working_memory *work) {
    for (int32_t i = SCRATCH_LOGITS; i < work->buffer_count; i++)
        cuda_release(work->buffers[i].memory);
    free(work->buffers);
}
