/* The one request type. Each dialect fills it in from its own JSON, with the readers here for the
 * fields that dialects spell alike. It borrows from the request's body. */
#pragma once

#include "base/sampling_settings.h"
#include "server/chat_input.h"
#include "server/line_limits.h"
#include "server/request_limits.h"

/* For each token of a text. */
typedef struct text_bias {
    const char *text;
    float bias;
} text_bias;

typedef struct task {
    const char *model;         /* NULL for the only one */
    double keep_alive_seconds; /* as for model_pool_release */

    /* The input: a conversation, or prompts, or nothing at all to load the model. */
    const char *input_field; /* its name in the dialect, for problems */
    chat_input chat;
    json_object *history;      /* token ids that come before the conversation */
    buffer prompts;            /* json_object *[]: each a string or an array of token ids */
    const char *suffix;        /* the text after the reply, for fill-in-the-middle */
    json_object *infill_files; /* [{"filename", "text"}], or NULL */
    json_object *bare_prompt;  /* takes the conversation's place, if the model has no template */
    bool names_files;          /* the prompt starts with a project's name, and those files */
    bool mixes_tokens;         /* a prompt's array may hold texts between its token ids */
    bool controls_are_text;    /* the spelling of a control token in a prompt */
    bool unframed;             /* add no BOS or EOS to a prompt */
    bool only_tokenizes;       /* the model will not run, so the input may have any length */
    bool only_renders;         /* nor is its chat tokenized */
    bool truncate; /* cut an input, or drop a conversation's old turns, instead of failing */
    int most_prompt_tokens; /* to drop turns for, if less than the context allows; or 0 */
    /* The client wants a prompt of more tokens than this shortened, so one is refused. */
    int shortens_above;
    char shortening_field[FIELD_NAME_SIZE]; /* "" if it does not */

    /* What the answer must match: at most one of the two, given in `format_field`. */
    const char *schema;
    buffer regex;
    const char *grammar;
    char format_field[FIELD_NAME_SIZE];

    const char *prompt_name, *instruction; /* the model's prompt to use, or one of the client's */
    json_object *query;                    /* a string, which each prompt is to answer */
    int most_input_tokens;                 /* 0 for the model's own limit */
    int dimensions;                        /* of an embedding; 0 for all */
    int top_n;                             /* 0 for all */
    bool embed;                            /* or, with a query, score */
    bool keeps_length; /* an embedding has unit length only if the model's recipe gives it that */
    bool returns_documents, raw_scores;

    double max_tokens; /* negative for no limit; NAN for the model's own */
    int choices;
    sampling_defaults api;
    sampling_layer defaults, sampling; /* under the model's own settings, and over them */
    uint64_t seed;
    buffer biases;      /* lathe_logit_bias[] */
    buffer text_biases; /* text_bias[], until there is a tokenizer */
    const char *stops[LIMIT_STOPS];
    size_t stop_count;
    buffer stop_tokens, allowed_tokens; /* lathe_token[] */
    buffer bad_words, dry_breakers;     /* const char *[] */
    int min_tokens;
    bool temperature_last, has_seed;
    line_limits lines;
    bool ignore_stop_tokens, include_stop, no_prefix_reuse;
    lathe_control_text control_text;

    bool stream;
    bool stream_usage;                    /* end the stream with the token counts */
    bool echo;                            /* each reply starts with its prompt */
    bool repeats_prompts, returns_tokens; /* beside each reply */
    bool logprobs;
    bool prompt_logprobs; /* in a list of their own, as vLLM gives them */
    int top_logprobs, top_prompt_logprobs;
} task;

/* The defaults, and the body's "model". */
task task_begin(fields *body, const char *input_field);
void task_free(task *t);
/* Sets the problem from the library's error, under the dialect's own name for the field that the
 * error starts with, or else under `field`. Returns false. */
bool task_fail(const task *t, const char *field, const lathe_error *error, problem *p);

static inline bool task_is_chat(const task *t) { return chat_input_count(&t->chat) > 0; }
static inline size_t task_prompt_count(const task *t) {
    return t->prompts.length / sizeof(json_object *);
}
static inline json_object **task_prompts(const task *t) { return (json_object **)t->prompts.data; }

/* Reads t->input_field: a string, an array of token ids, or an array of either. */
void task_read_prompts(task *t, fields *body);

/* The field at `key` asks that a prompt of more than `tokens` be shortened. */
void task_note_shortening(task *t, fields *f, const char *key, int tokens);

/* The sampling settings and the seed. */
void task_read_sampling(task *t, fields *f, sampling_defaults defaults);
/* A string or an array of them. */
void task_read_stops(task *t, fields *f, const char *key);
/* A chat's "logprobs" and "top_logprobs". */
void task_read_logprobs(task *t, fields *f);

/* JSON mode: the schema of any object. */
#define ANY_OBJECT_SCHEMA "{\"type\":\"object\"}"
/* `schema` is JSON text, which the field at `key` asks for. */
void task_set_schema(task *t, fields *f, const char *key, const char *schema);
/* The JSON Schema at `key`, if there is one. */
void task_read_schema(task *t, fields *f, const char *key);
/* The regular expression at `key`, if there is one. */
void task_read_regex(task *t, fields *f, const char *key);
void task_read_grammar(task *t, fields *f, const char *key);
/* An array of strings, of which the answer must be one. */
void task_read_alternatives(task *t, fields *f, const char *key);
