/* The one request type. Each dialect fills it in from its own JSON, with the readers here for the
 * fields that dialects spell alike. It borrows from the request's body. */
#pragma once

#include "server/fields.h"
#include "server/request_limits.h"

typedef enum task_thinking { THINKING_DEFAULT, THINKING_ON, THINKING_OFF } task_thinking;

typedef struct task_message {
    const char *role;
    json_object *content; /* a string, an array of text parts, or NULL */
} task_message;

/* NAN leaves the model's own setting. */
typedef struct task_sampling {
    double temperature, top_k, top_p, min_p;
    double repeat_penalty, repeat_window, presence_penalty, frequency_penalty;
} task_sampling;

typedef struct task {
    const char *model;         /* NULL for the only one */
    double keep_alive_seconds; /* as for model_pool_release */

    /* The input: a conversation, or prompts, or nothing at all to load the model. */
    const char *input_field; /* its name in the dialect, for problems */
    buffer messages;         /* task_message[] */
    bool continues_last;     /* the last message is the start of the reply */
    bool opens_no_reply;     /* the template adds no generation prompt */
    json_object *template_variables;
    task_thinking thinking;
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
    task_sampling sampling;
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
} task;

/* The defaults, and the body's "model". */
task task_begin(fields *body, const char *input_field);
void task_free(task *t);

static inline size_t task_message_count(const task *t) {
    return t->messages.length / sizeof(task_message);
}
static inline task_message *task_messages(const task *t) {
    return (task_message *)t->messages.data;
}
static inline size_t task_prompt_count(const task *t) {
    return t->prompts.length / sizeof(json_object *);
}
static inline json_object **task_prompts(const task *t) { return (json_object **)t->prompts.data; }

/* Adds a message whose content, at `key`, is a string or an array of text parts. */
void task_read_message(task *t, const char *role, fields *f, const char *key);
/* Reads "messages": each has a role and content. */
void task_read_messages(task *t, fields *body);
/* Continues the last message, if it is the assistant's. */
void task_continue_assistant(task *t);
/* After the messages: the fields by which vLLM's clients steer the chat template. */
void task_read_template_settings(task *t, fields *body);
/* Reads t->input_field: a string, an array of token ids, or an array of either. */
void task_read_prompts(task *t, fields *body);

/* Temperature, top_k, top_p, min_p, the penalties and the seed. */
void task_read_sampling(task *t, fields *f);
/* A string or an array of them. */
void task_read_stops(task *t, fields *f, const char *key);
