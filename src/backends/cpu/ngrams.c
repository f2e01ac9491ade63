#include "backends/cpu/ngrams.h"

#include "base/memory.h"
#include "plan/ngrams.h"

typedef struct ngram_job {
    const workspace *workspace;
    const ngram_op *ngrams;
    const int64_t *rows; /* [token][head] of the table */
    float *out;
} ngram_job;

size_t ngrams_shared_bytes(const ngram_op *ngrams, int tokens) {
    return sizeof(int64_t) * ngram_heads(ngrams) * tokens;
}

static void find_rows(const recurrent_call *call, const lathe_token *tokens, int64_t *rows) {
    const ngram_op *ngrams = &call->op->ngrams;
    const step *s = call->step;
    for (const step_sequence *q = s->sequences; q < s->sequences + s->sequence_count; q++) {
        const uint8_t *from =
            q->position ? call->states + q->state_from * call->state_stride : NULL;
        ngram_history history = ngram_history_load(ngrams, from);
        for (int32_t i = 0; i < q->token_count; i++, rows += ngram_heads(ngrams))
            ngram_advance(ngrams, &history, *tokens++, rows);
        ngram_history_store(ngrams, &history, call->states + q->state_to * call->state_stride);
    }
}

static void ask_for_row(void *context, int64_t index, int thread) {
    (void)thread;
    const ngram_job *job = context;
    weight row = ngram_row(job->ngrams, job->rows[index]);
    if (row.packing.kind != PACKING_BLOCKS) return;
    region_request_file_pages(weight_row(&row, 0, NULL), weight_row_bytes(&row));
}

static void decode_row(void *context, int64_t index, int thread) {
    const ngram_job *job = context;
    weight row = ngram_row(job->ngrams, job->rows[index]);
    block_decode(row.type, weight_row(&row, 0, workspace_scratch(job->workspace, thread)),
                 job->out + index * row.columns, row.columns);
}

/* Rows that are still on the disk are all asked for before the first is waited for. */
void ngrams_run(const workspace *w, const recurrent_call *call, const lathe_token *tokens) {
    const ngram_op *ngrams = &call->op->ngrams;
    ngram_job job = {w, ngrams, (int64_t *)w->shared, call->out};
    find_rows(call, tokens, (int64_t *)w->shared);
    int count = call->step->token_count * ngram_heads(ngrams);
    workspace_for_rows(w, count, ngrams->shards->columns, ask_for_row, &job);
    workspace_for_rows(w, count, ngrams->shards->columns, decode_row, &job);
}
