/* The one request type. Each dialect fills it in from its own JSON, with the readers here for the
 * fields that dialects spell alike. It borrows from the request's body. */
#pragma once

#include "server/fields.h"
#include "server/request_limits.h"

typedef enum job_thinking { THINKING_DEFAULT, THINKING_ON, THINKING_OFF } job_thinking;

typedef struct job_message {
    const char *role; /* "system", "user", "assistant" or "tool" */
    buffer text;
} job_message;

/* NAN leaves the model's own setting. */
typedef struct job_sampling {
    double temperature, top_k, top_p, min_p;
    double repeat_penalty, repeat_window, presence_penalty, frequency_penalty;
} job_sampling;

typedef struct job {
    const char *model;         /* NULL for the only one */
    double keep_alive_seconds; /* as for model_pool_release */

    /* The input: a conversation, or prompts, or nothing at all to load the model. */
    const char *input_field; /* its name in the dialect, for problems */
    buffer messages;         /* job_message[] */
    bool continues_last;     /* the last message is the start of the reply */
    json_object *template_variables;
    job_thinking thinking;
    const char *reasoning_effort; /* or NULL */
    json_object *history;         /* token ids that come before the conversation */
    buffer prompts;               /* json_object *[]: each a string or an array of token ids */
    const char *suffix;           /* the text after the reply, for fill-in-the-middle */
    bool unframed;                /* add no BOS or EOS to a prompt */
    bool truncate;                /* cut an input to the context, instead of failing */

    bool embed;
    int dimensions; /* of an embedding; 0 for all */

    double max_tokens; /* negative for no limit; NAN for the model's own */
    int choices;
    job_sampling sampling;
    bool has_seed;
    uint64_t seed;
    buffer biases; /* lathe_logit_bias[] */
    const char *stops[LIMIT_STOPS];
    size_t stop_count;
    bool ignore_stop_tokens;

    bool stream;
    bool stream_usage; /* end the stream with the token counts */
    bool echo;         /* each reply starts with its prompt */
    bool logprobs;
    int top_logprobs;
} job;

/* The defaults, and the body's "model". */
job job_begin(fields *body, const char *input_field);
void job_free(job *j);

static inline size_t job_message_count(const job *j) {
    return j->messages.length / sizeof(job_message);
}
static inline job_message *job_messages(const job *j) { return (job_message *)j->messages.data; }
static inline size_t job_prompt_count(const job *j) {
    return j->prompts.length / sizeof(json_object *);
}
static inline json_object **job_prompts(const job *j) { return (json_object **)j->prompts.data; }

/* Adds a message whose content, at `key`, is a string or an array of text parts. */
void job_read_message(job *j, const char *role, fields *f, const char *key);
/* Reads "messages": each has a role and content. */
void job_read_messages(job *j, fields *body);
/* Continues the last message, if it is the assistant's. */
void job_continue_assistant(job *j);
/* Reads j->input_field: a string, an array of token ids, or an array of either. */
void job_read_prompts(job *j, fields *body);

/* Temperature, top_k, top_p, min_p, the penalties and the seed. */
void job_read_sampling(job *j, fields *f);
/* A string or an array of them. */
void job_read_stops(job *j, fields *f, const char *key);
