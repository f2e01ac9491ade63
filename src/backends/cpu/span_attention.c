/* A task is one head of a stretch of one sequence's queries. It lays out the keys and values that
 * they see in its own scratch, as a cache's blocks would hold them, and uses span.h's products.
 * Nothing in a task depends on the other sequences. */
#include "backends/cpu/span_attention.h"

#include <math.h>
#include <string.h>

#include "backends/cpu/span.h"
#include "plan/encoder_ops.h"

enum { STRETCH_QUERIES = 16 * TILE_QUERIES };

typedef struct task_scratch {
    span_scratch span;
    /* [query][value_columns]: over the spans so far, and over the one in hand. */
    _Alignas(64) float sums[2][TILE_QUERIES * MAX_HEAD_SIZE];
    float peaks[TILE_QUERIES], totals[TILE_QUERIES];
    _Alignas(64) uint8_t blocks[];
} task_scratch;

typedef struct job {
    const workspace *workspace;
    span_attention_call call; /* a task's copy points at its own sequence and head */
    layer_cache layout;
    task_scratch *scratch;
    int head, length;
} job;

size_t span_attention_scratch_bytes(const span_attention_op *shape, const cpu_kernels *kernels,
                                    int max_tokens) {
    return sizeof(task_scratch) + cache_describe(shape->head_size, KV_F16, kernels).head_bytes *
                                      divide_up(max_tokens, KV_BLOCK_TOKENS);
}

static uint8_t *block_of(const job *j, int position) {
    return j->scratch->blocks + position / KV_BLOCK_TOKENS * j->layout.head_bytes;
}

static int block_start(int position) { return position - position % KV_BLOCK_TOKENS; }

/* Leaves each query's shares in the scratch, and what must multiply its old and its new sums. */
static void share_out(const job *j, const span_view *view, int first_query, float factors[][2]) {
    const span_attention_op *shape = j->call.shape;
    task_scratch *s = j->scratch;
    int padded = view->blocks * KV_BLOCK_TOKENS;
    for (int i = 0; i < view->queries; i++) {
        float *scores = s->span.scores[i].values, peak;
        int from = span_first_seen(shape, first_query + i) - view->start;
        int end =
            (int)min64(span_end_seen(shape, first_query + i, j->length) - view->start, padded);
        if (end <= 0 || from >= view->positions) {
            memset(scores, 0, padded * sizeof *scores);
            factors[i][0] = 1, factors[i][1] = 0;
            continue;
        }
        if (shape->biases)
            view->kernels->blend(
                scores, 1, span_biases(shape, j->head, first_query + i) + view->start, 1, end);
        for (int hidden = 0; hidden < from; hidden++) scores[hidden] = -INFINITY;
        for (int hidden = end; hidden < padded; hidden++) scores[hidden] = -INFINITY;
        float total = view->kernels->exponentiate(scores, padded, &peak);
        float shrink = s->totals[i] == 0 ? 0 : expf(-fabsf(peak - s->peaks[i]));
        bool rises = s->totals[i] == 0 || peak > s->peaks[i];
        factors[i][0] = rises ? shrink : 1, factors[i][1] = rises ? 1 : shrink;
        if (rises) s->peaks[i] = peak;
        s->totals[i] = s->totals[i] * factors[i][0] + total * factors[i][1];
    }
}

static void attend_tile(const job *j, int first_query, int queries) {
    const span_attention_op *shape = j->call.shape;
    const cpu_kernels *kernels = j->workspace->kernels;
    task_scratch *s = j->scratch;
    int64_t stride = (int64_t)shape->heads * shape->head_size;
    int columns = j->layout.value_columns;
    for (int i = 0; i < queries; i++) {
        span_load_query(&j->layout, kernels, j->call.q + (first_query + i) * stride, shape->scale,
                        i, &s->span);
        s->totals[i] = 0;
    }
    int first = block_start(span_first_seen(shape, first_query));
    int end = span_end_seen(shape, first_query + queries - 1, j->length);
    for (int start = first; start < end; start += SPAN) {
        span_view view = {&j->layout, kernels, queries, .start = start,
                          .positions = (int)min64(SPAN, end - start)};
        view.blocks = (int)divide_up(view.positions, KV_BLOCK_TOKENS);
        for (int b = 0; b < view.blocks; b++)
            view.heads[b] = view.later_heads[b] = block_of(j, start + b * KV_BLOCK_TOKENS);
        float factors[TILE_QUERIES][2];
        span_score(&view, &s->span);
        share_out(j, &view, first_query, factors);
        span_weigh(&view, &s->span, s->sums[start > first]);
        for (int i = 0; start > first && i < queries; i++)
            kernels->blend(s->sums[0] + i * columns, factors[i][0], s->sums[1] + i * columns,
                           factors[i][1], shape->head_size);
    }
    for (int i = 0; i < queries; i++)
        kernels->scale((scale_op){.factor = 1 / s->totals[i]}, s->sums[0] + i * columns,
                       shape->head_size, j->call.out + (first_query + i) * stride);
}

static int64_t stretch_count(const step_sequence *sequence) {
    return divide_up(sequence->token_count, STRETCH_QUERIES);
}

static void run_task(void *context, int64_t task, int thread) {
    job j = *(const job *)context;
    const span_attention_op *shape = j.call.shape;
    const step_sequence *sequence = j.call.step->sequences;
    int64_t stretch = task / shape->heads, row = 0, size = shape->head_size;
    for (; stretch >= stretch_count(sequence); row += sequence++->token_count)
        stretch -= stretch_count(sequence);
    j.scratch = workspace_scratch(j.workspace, thread);
    j.head = (int)(task % shape->heads);
    j.length = sequence->token_count;
    j.call.q += (row * shape->heads + j.head) * size;
    j.call.out += (row * shape->heads + j.head) * size;

    int first = (int)stretch * STRETCH_QUERIES, end = (int)min64(first + STRETCH_QUERIES, j.length);
    int kv_head = j.head / (shape->heads / shape->kv_heads);
    for (int p = block_start(span_first_seen(shape, first));
         p < span_end_seen(shape, end - 1, j.length); p++) {
        int64_t at = ((row + p) * shape->kv_heads + kv_head) * size;
        cache_write(&j.layout, j.workspace->kernels, block_of(&j, p), p % KV_BLOCK_TOKENS,
                    j.call.k + at, j.call.v + at);
    }
    for (int query = first; query < end; query += TILE_QUERIES)
        attend_tile(&j, query, (int)min64(TILE_QUERIES, end - query));
}

void span_attention_run(const workspace *w, const span_attention_call *call) {
    job j = {w, *call, .layout = cache_describe(call->shape->head_size, KV_F16, w->kernels)};
    int64_t stretches = 0;
    for (int32_t i = 0; i < call->step->sequence_count; i++)
        stretches += stretch_count(&call->step->sequences[i]);
    thread_pool_run(w->pool, stretches * call->shape->heads, run_task, &j);
}
