/* The ops on several residual streams, and the n-gram embedding that feeds them. */
#include <math.h>
#include <string.h>

#include "plan/ngrams.h"
#include "plan/reference/runner.h"

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* One stream of one row. `in` has the row of each input. */
static void work_on_stream(const streams_op *streams, const float *const *in, int32_t stream,
                           float *out) {
    int64_t size = streams->size, at = stream * size;
    const float *x = in[0] + at;
    switch (streams->work) {
    case STREAMS_NORM: {
        float factor = 1 / sqrtf(reference_dot(x, x, size) / (float)size + streams->epsilon);
        for (int64_t i = 0; i < size; i++) out[at + i] = x[i] * factor * streams->gains[at + i];
        break;
    }
    case STREAMS_MIX:
        for (int64_t i = 0; i < size; i++)
            out[i] = (stream ? out[i] : 0) + sigmoid(in[1][at + i]) * x[i] / (float)streams->count;
        break;
    case STREAMS_ADD: {
        float share = streams_added_share(streams, in[2][stream]);
        for (int64_t i = 0; i < size; i++) out[at + i] = x[i] + share * in[1][i];
        break;
    }
    case STREAMS_MATCH: {
        float share = streams_matched_share(streams, reference_dot(x, in[1] + at, size));
        for (int64_t i = 0; i < size; i++) out[at + i] = share * in[2][i];
        break;
    }
    }
}

void reference_work_on_streams(const runner *r, value_id value, int64_t count) {
    const op *o = &r->plan->ops[value];
    for (int64_t row = 0; row < count; row++) {
        const float *in[OP_MAX_INPUTS];
        for (int32_t i = 0; i < OP_MAX_INPUTS; i++)
            in[i] = rows_of(r, o->inputs[i]) +
                    (i < o->input_count ? row * r->plan->ops[o->inputs[i]].width : 0);
        for (int32_t stream = 0; stream < o->streams.count; stream++)
            work_on_stream(&o->streams, in, stream, rows_of(r, value) + row * o->width);
    }
}

void reference_embed_ngrams(const runner *r, const step *s, const op *o, int64_t row, float *state,
                            bool is_first, float *out) {
    const ngram_op *ngrams = &o->ngrams;
    lathe_token token = s->tokens[row] < 0 ? r->results[-1 - s->tokens[row]].token : s->tokens[row];
    ngram_history history = ngram_history_load(ngrams, is_first ? NULL : state);
    int64_t rows[MAX_NGRAM_HEADS];
    ngram_advance(ngrams, &history, token, rows);
    ngram_history_store(ngrams, &history, state);
    for (int32_t head = 0; head < ngram_heads(ngrams); head++) {
        weight w = ngram_row(ngrams, rows[head]);
        block_decode(w.type, weight_row(&w, 0, r->gathered), out + head * w.columns, w.columns);
    }
}
