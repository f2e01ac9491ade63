/* Runs a task, and turns the engine's events into the one stream that every dialect reads. */
#pragma once

#include "server/http/exchange.h"
#include "server/models/catalog.h"
#include "server/parts.h"
#include "server/prompt.h"
#include "server/scores.h"

/* One choice for one prompt. A dialect writes what it has not yet been shown of it: the news in a
 * stream, or else everything. */
typedef struct reply {
    int index; /* the prompt's index times the task's choices, plus the choice */
    part_list parts;
    score_list scores;  /* not yet shown, if the task asks for them */
    buffer embedding;   /* float[] */
    float score, logit; /* of a document */

    buffer tokens; /* lathe_token[]: all that were generated */
    size_t shown_token_bytes;
    usage usage; /* of its prompt, with all that prompt's choices */
    bool shown;  /* a stream's writer has had this reply before */
    bool ended;
    bool is_heartbeat; /* it is no reply, and holds nothing: see generation_stream */
    lathe_finish finish;
    const char *stop_string; /* that ended it, or NULL */

    int64_t characters, echoed_characters;
    double last_token_time;
    line_state line;
} reply;

/* A large batch enters the engine this many replies at a time, or else one prompt at a time, so
 * that it does not fill the queue. An encoder's inputs soon leave it, and a step packs many. */
enum { GENERATION_WINDOW = 32, ENCODER_WINDOW = 128 };

typedef struct running_prompt {
    lathe_stream *stream; /* NULL in a free slot */
    bool lacks_room;      /* its stream failed for want of memory, before it began */
    size_t index;
    double submitted_at;
    usage counted; /* its share of the generation's usage so far */
} running_prompt;

typedef struct generation generation;

/* Writes the reply's news to the exchange's output. It may be called as an exchange_relay is. */
typedef void generation_writer(const generation *g, const reply *r, void *context);

struct generation {
    exchange *x;
    const task *task;
    char id[RANDOM_ID_SIZE];
    long long created; /* seconds since 1970 */
    catalog_model named;
    lathe_model *model;
    const lathe_tokenizer *tokenizer;
    prompt *prompts; /* [prompt_count] */
    size_t prompt_count;
    score_list *prompt_scores; /* [prompt_count], empty unless the task has prompt_logprobs */
    reply *replies;            /* [reply_count] */
    size_t reply_count;
    usage usage;

    /* Private. */
    int64_t cache_owner;
    running_prompt running[ENCODER_WINDOW];
    int window; /* of those, the slots in use */
    size_t submitted, completed, next_slot;
    generation_writer *writer; /* NULL unless it streams */
    void *writer_context;
    lathe_error shortage; /* of a prompt that lacks room; else its status is LATHE_OK */
};

/* Unless the exchange has a problem: gets the model, builds the prompts and calls `respond`.
 * Frees the task either way. The engine gets no work until `respond` asks for output. */
void generation_run(exchange *x, task *t, void (*respond)(generation *g));

/* Streams each reply that has news through `writer`, until the end or a problem. Clients give up on
 * a stream that is quiet during a long prefill, so after a while the writer is given a
 * heartbeat, for which it must write something. */
void generation_stream(generation *g, generation_writer *writer, void *context);
/* A request with the task's sampling settings and limit on tokens, as they apply to this model. */
lathe_request generation_settings(const generation *g);
/* Waits for every reply to end. */
bool generation_finish(generation *g);

static inline bool reply_was_cut(const reply *r) {
    return r->finish == LATHE_FINISH_LENGTH || r->finish == LATHE_FINISH_CONTEXT;
}
