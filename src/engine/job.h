/* A job: one request inside the engine. It says what it wants from each row of a step, and turns
 * the results into events. After it is queued, only the engine's thread touches it. */
#pragma once

#include "engine/cache/score_cache.h"
#include "engine/speculation/lookup.h"
#include "engine/stop_strings.h"
#include "models/family.h"
#include "text/tokenizer/tokenizer.h"

/* What jobs need to know of their model. */
typedef struct job_model {
    const lathe_tokenizer *tokenizer;
    int32_t vocabulary, width, context;
    const model_traits *traits;
} job_model;

typedef enum job_kind { JOB_GENERATE, JOB_EMBED, JOB_LOGITS } job_kind;

typedef struct job_order {
    job_kind kind;
    lathe_request request;     /* already checked */
    struct reply_rules *rules; /* JOB_GENERATE: NULL for plain text. job_create takes them over */
    float *logits;             /* JOB_LOGITS: [prompt_count - first_logits][vocabulary] */
    int32_t first_logits;
    struct loaded_adapter *adapter; /* or NULL; the job becomes a holder */
} job_order;

/* What speculation remembers of a reply. */
typedef struct drafting {
    lookup lookup;
    acceptance draft_outcomes;
    int32_t drafted_at, draft_pause; /* tokens */
    int32_t drafted, accepted;       /* in the step in hand: by the draft model; of any source */
    bool is_forced;  /* those draft tokens are all that the constraint allows, so are not counted */
    float *features; /* for a draft head: the model's, at the position before `features_end` */
    int32_t features_end;
} drafting;

typedef struct choice {
    sequence sequence; /* first, so that the scheduler's pointer is also the choice's */
    struct job *job;
    int32_t index;
    bool finished;
    logit_adjustment *adjustments;
    struct host_sampler *sampler; /* if the device cannot draw its tokens */
    drafting drafting;
    struct reply *reply;  /* if the job has rules */
    text_decoder decoder; /* if not */
    buffer unsent;        /* text that may yet turn out to be a stop string */
    stop_search search;
} choice;

typedef struct job {
    struct job *next; /* in the engine's lists */
    const job_model *model;
    job_kind kind;
    lathe_request *request;
    struct reply_rules *rules;      /* or NULL */
    struct token_filter *filter;    /* or NULL */
    struct dry_penalty *dry;        /* or NULL */
    struct loaded_adapter *adapter; /* or NULL */
    stop_set stops;
    lathe_stream *stream;
    sequence_group group;
    choice *choices; /* [request->choices] */
    int32_t unfinished;
    choice *slow_choice;       /* the latest one sent to the mask worker, or NULL */
    struct job *next_for_mask; /* in that worker's queue */
    int32_t length_limit;      /* of a sequence, prompt included */

    float *logits;
    int32_t first_logits;
    float *embedding; /* [width]: the sum of the hidden states pooled so far */

    score_cache *scores; /* if it scores its prompt, and may share the scores */
    score_cursor scored;

    lathe_error error;
    int32_t cached_tokens;
    bool has_cached_count;
    int64_t generated_tokens, reasoning_tokens, drafted_tokens, accepted_tokens;
    double queued_at, started_at, prompt_done_at; /* 0 until then */
} job;

static inline choice *choice_of(sequence *s) { return (choice *)s; }
static inline bool job_is_over(const job *j) { return j->unfinished == 0 || j->error.status; }

/* The job has no stream yet. NULL if memory ran out. */
job *job_create(const job_model *model, const job_order *order);
void job_free(job *j);
/* Whether the token ends a reply. */
bool job_stops_at(const job *j, lathe_token token);

/* Has a job that scores its prompt use the cache, and add to it. Before it is scheduled. */
void job_share_scores(job *j, score_cache *scores, int32_t original_context);
/* While it waits: sends the scores that are known, so that their rows need not be run. False if
 * there may be more once its stream has been read. */
bool job_recall_scores(job *j);

/* Scratch that all the rows of a step share. */
typedef struct row_scratch {
    int32_t *token_slots;          /* [vocabulary] zeros */
    float *hidden;                 /* [width], this row's own */
    logit_adjustment *adjustments; /* [vocabulary], this row's own; NULL for the choice's */
} row_scratch;

/* How the token after `position` is drawn, but for a mask. Positions may run on into draft tokens.
 */
sampling choice_sampling(const choice *c, int32_t position, int32_t *token_slots,
                         logit_adjustment *adjustments);

/* What the choice wants from the row at `position`. The caller sets `row`. */
step_output choice_ask(choice *c, int32_t position, const row_scratch *scratch);
/* Takes that row's result. May add a token, finish the choice or fail the job. */
void choice_receive(choice *c, int32_t position, const step_output *output,
                    const step_result *result);

/* Whether its next row, or one after draft tokens that fit, may need a mask. */
bool choice_is_masked(const choice *c);
/* How many of these draft tokens its constraints allow. */
int32_t choice_fit_drafts(choice *c, const lathe_token *drafts, int32_t count);
/* Writes up to `limit` tokens that its constraints leave no choice about. Returns how many. */
int32_t choice_forced_tokens(choice *c, lathe_token *tokens, int32_t limit);
/* Writes the mask of the row that follows `count` draft tokens. False if that failed the job. */
bool choice_mask(choice *c, const lathe_token *drafts, int32_t count, uint32_t *mask);

/* Sends the END event, and lets go of the stream. */
void job_end(job *j);
