/* lathe: runs large language models. This is the whole public API.
 *
 * - A call that can fail returns a status and, if `error` is not NULL, fills in one line that names
 *   the cause. The library never prints and never exits.
 * - Each object has one free function, which accepts NULL. Plain buffers go to lathe_free.
 * - A struct that the caller fills starts with its own size, so later releases can add fields.
 *   Zero asks for the default in every field, unless its comment says otherwise.
 * - Later releases may add statuses, event kinds, finish reasons and JSON members. Treat an unknown
 *   status as a failure, and skip an event of an unknown kind.
 * - A call copies what it keeps of its arguments, but for a request's `notify_context`.
 * - A model may be used from any number of threads. A stream belongs to one thread at a time.
 */
#ifndef LATHE_H
#define LATHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum lathe_status {
    LATHE_OK = 0,
    LATHE_ERROR_ARGUMENT,    /* the caller's input is wrong */
    LATHE_ERROR_NOT_FOUND,   /* no such file or model */
    LATHE_ERROR_IO,          /* the system or the network refused */
    LATHE_ERROR_FORMAT,      /* a file is damaged or contradicts itself */
    LATHE_ERROR_UNSUPPORTED, /* valid, but not something that lathe runs */
    LATHE_ERROR_MEMORY,
    LATHE_ERROR_CONTEXT, /* the prompt does not fit the context */
    LATHE_ERROR_DEVICE,
    LATHE_ERROR_BUSY, /* the queue is full: try again later */
    LATHE_ERROR_CANCELLED,
} lathe_status;

typedef struct lathe_error {
    lathe_status status;
    char message[512];
} lathe_error;

const char *lathe_version(void);
void lathe_free(void *buffer);

/* ---- A model's files ---- */

/* All that a model is made of. Each call that uses more than weights and vocabulary has a twin,
 * ending in _files, that takes this. A NULL part comes from the model's own file, if it has it. */
typedef struct lathe_model_files {
    size_t size;
    const char *path; /* a GGUF file (any part of a split one), an APR file or a folder */
    /* The parts of an Ollama Modelfile. The library obeys the first three... */
    const char *go_template; /* TEMPLATE, used wherever Ollama would prefer it to the file's own */
    const char *renderer;    /* RENDERER; it comes before any template */
    const char *parser;      /* PARSER; with one and no renderer, `go_template` is used */
    /* ...and these are for the caller to put into its requests. */
    const char *system;     /* the system prompt for a chat that brings none */
    const char *parameters; /* a JSON object: "temperature", "stop", "num_ctx"... */
    const char *messages;   /* a JSON list of {"role", "content"}, with which every chat opens */
    /* More paths, which never come from the model's own file. */
    const char *adapter; /* ADAPTER, a LoRA: PEFT's folder, or a GGUF file */
    const char *draft;   /* DRAFT, or an "mtp-" file: used unless the options name a draft */
} lathe_model_files;

/* A copy of `given`, with the parts that come from its file. It all goes to one lathe_free. */
lathe_status lathe_model_files_read(const lathe_model_files *given, lathe_model_files **files,
                                    lathe_error *error);

/* ---- Text ---- */

typedef int32_t lathe_token;
typedef struct lathe_tokenizer lathe_tokenizer;

enum {
    /* Spellings such as <|im_end|> become control tokens. Without this they are plain text. */
    LATHE_TOKENIZE_CONTROL = 1,
    /* Add the tokens that the model expects around a text (BOS, EOS), unless already there. */
    LATHE_TOKENIZE_FRAME = 2,
    /* Add only those before it (BOS): for a prompt, which an EOS would end. */
    LATHE_TOKENIZE_START = 4,
};

/* Reads only the tokenizer and chat template of a model file or folder. */
lathe_status lathe_tokenizer_open(const char *path, lathe_tokenizer **tokenizer,
                                  lathe_error *error);
lathe_status lathe_tokenizer_open_files(const lathe_model_files *files, lathe_tokenizer **tokenizer,
                                        lathe_error *error);
void lathe_tokenizer_free(lathe_tokenizer *tokenizer);

lathe_status lathe_tokenize(const lathe_tokenizer *tokenizer, const char *text, size_t length,
                            unsigned flags, lathe_token **tokens, size_t *count,
                            lathe_error *error);
/* The text is valid UTF-8 and ends with a zero byte. Control tokens are spelled out. */
lathe_status lathe_detokenize(const lathe_tokenizer *tokenizer, const lathe_token *tokens,
                              size_t count, char **text, size_t *length, lathe_error *error);
/* One token's bytes, which may be part of a character. NULL if there is no such token. */
const char *lathe_token_bytes(const lathe_tokenizer *tokenizer, lathe_token token, size_t *length);
/* The source of the chat template in use, Jinja or Go, or NULL if the model has none. */
const char *lathe_chat_template(const lathe_tokenizer *tokenizer);

/* `variables` is a JSON object: "messages", and optionally "tools", "add_generation_prompt" and
 * whatever else the template reads. `source` is Jinja or Go, or NULL for the tokenizer's own.
 * The tokenizer supplies bos_token and its kin; it may be NULL when `source` is given. */
lathe_status lathe_template_render(const lathe_tokenizer *tokenizer, const char *source,
                                   const char *variables, char **text, size_t *length,
                                   lathe_error *error);
/* The prompt for a conversation, from the same `variables`; "add_generation_prompt" defaults to
 * true. Only the template's own markup becomes control tokens, so a message cannot forge a turn.
 * These members are put into the form that the template wants, or refused if it has none:
 *
 *   "tools": [{"type": "function", "function": {"name", "description", "parameters", "strict"}}]
 *   "messages": [{"role": "assistant", "content", "reasoning_content",
 *                 "tool_calls": [{"id", "function": {"name", "arguments": object or JSON text}}]},
 *                {"role": "tool", "content", "tool_call_id" or "name"}, ...]
 *   "enable_thinking": true or false; "reasoning_effort": "minimal", "low", "medium", "high",
 *       "xhigh" or "max", which becomes the nearest that the template takes
 *   "response_schema": the JSON Schema of the answer, which is shown to the model
 *   "continue_final_message": true, if the last message is the start of the assistant's answer */
lathe_status lathe_chat_prompt(const lathe_tokenizer *tokenizer, const char *variables,
                               lathe_token **tokens, size_t *count, lathe_error *error);
/* The text that lathe_chat_prompt would tokenize. It costs far less than the tokens do. */
lathe_status lathe_chat_text(const lathe_tokenizer *tokenizer, const char *variables, char **text,
                             size_t *length, lathe_error *error);
enum { LATHE_CHAT_CALLS = 1, LATHE_CHAT_REASONS = 2 };
/* Which of those the chat template provides for. */
unsigned lathe_chat_abilities(const lathe_tokenizer *tokenizer);
/* The prompt that asks for the text between `prefix` and `suffix`, on models trained for it. */
lathe_status lathe_infill_prompt(const lathe_tokenizer *tokenizer, const char *prefix,
                                 const char *suffix, lathe_token **tokens, size_t *count,
                                 lathe_error *error);

/* ---- Models ---- */

typedef struct lathe_model lathe_model;

typedef struct lathe_model_options {
    size_t size;
    const char *device;        /* "auto", "cpu", "cuda", "mlx", or "reference": plain floats */
    const char *kv_type;       /* "f16" or "q8" */
    const char *chat_template; /* Jinja or Go source that replaces the model's own */
    int32_t threads;
    int32_t context;     /* most tokens in one sequence; the model's own, as memory allows */
    int64_t kv_tokens;   /* size of the cache that all sequences share */
    int32_t max_running; /* most sequences in one step */
    int32_t max_waiting; /* most requests in the queue; more get LATHE_ERROR_BUSY */
    /* Told of load phases and of choices made for the caller, one line at a time. It is called
     * only during the call that was given these options. */
    void (*log)(void *log_context, bool is_warning, const char *line);
    void *log_context;
    const char *reply_format; /* the markup of calls, such as "qwen"; NULL: as the template shows */
    /* Memory for resuming a prefix on a model with sliding or recurrent layers. Negative: none. */
    int64_t checkpoint_bytes;
    /* Speculative decoding drafts tokens, and checks several in one step. It changes no reply. */
    const char *draft; /* path of a draft head, or of a smaller model with the same vocabulary */
    bool no_lookup;    /* do not draft by copying from the prompt and the reply so far */
    /* With a GPU: of the first layers, how many run their experts on the CPU, and how many run
     * there whole. If both are 0, as few as its memory allows. Negative: none. */
    int32_t cpu_expert_layers, cpu_layers;
    /* With a GPU: if not 0, launch each kernel directly, which is slower. It is this wide so as to
     * lie past the padding of older programs' structs, which may hold anything. */
    int64_t no_graphs;
    int64_t no_draft_head; /* if not 0, leave out the head that comes with the model */
    /* A folder in which to keep prefixes for later loads, of this or any process. It holds what
     * was prompted and replied, so is off if NULL. It is made if need be. */
    const char *cache_dir;
    int64_t cache_dir_bytes; /* the most that all models together keep there; 0 for 10 GB */
} lathe_model_options;

/* `path` is a GGUF file (any part of a split one), an APR file or a Hugging Face folder. */
lathe_status lathe_model_load(const char *path, const lathe_model_options *options,
                              lathe_model **model, lathe_error *error);
lathe_status lathe_model_load_files(const lathe_model_files *files,
                                    const lathe_model_options *options, lathe_model **model,
                                    lathe_error *error);
/* `base` with the LoRA at `adapter`, in place of any of its own. The two share their weights, cache
 * and batches, and `base` may be at work meanwhile. Free the result before `base`. */
lathe_status lathe_model_adapt(lathe_model *base, const char *adapter, lathe_model **model,
                               lathe_error *error);
/* Free the model's streams first. */
void lathe_model_free(lathe_model *model);
const lathe_tokenizer *lathe_model_tokenizer(const lathe_model *model);
/* Whether a file that the model still reads has been overwritten in place. Its requests then fail:
 * free it, and load it again. A file that was renamed over, or deleted, does no harm. */
bool lathe_model_is_stale(const lathe_model *model);

/* All the models of a process share one budget of memory on each device, for their weights, caches
 * and scratch. It is what the device has free, within the container's limit; this sets it instead.
 * 0 restores the default. Call it before loading. */
void lathe_memory_limit(uint64_t host_bytes, uint64_t gpu_bytes);
/* Plans a load without reading the weights, and fails as the load would if no other model were
 * loaded. `*has_room` is false if the loaded models would keep it out, push more of its weights to
 * the CPU or the disk, or shorten its context to under 32,768 tokens. */
lathe_status lathe_model_fits(const lathe_model_files *files, const lathe_model_options *options,
                              bool *has_room, lathe_error *error);

typedef struct lathe_model_info {
    const char *family;
    const char *device;
    int32_t vocabulary; /* logits in a row */
    int32_t width;      /* floats in an embedding */
    int32_t context;
    int32_t threads;
    int32_t block_tokens; /* the cache is shared in blocks of this many tokens */
    int64_t kv_tokens;
    uint64_t kv_bytes_per_token;
    uint64_t weight_bytes;          /* held on the device */
    uint64_t weight_bytes_per_step; /* read by one decoding step */
} lathe_model_info;
const lathe_model_info *lathe_model_describe(const lathe_model *model);

/* What a model is doing at this moment. Set `size`, and the call fills in the rest. */
typedef struct lathe_activity {
    size_t size;
    int64_t running, waiting; /* sequences */
    int64_t blocks_in_use;    /* held by sequences; not those kept only for prefix reuse */
    int64_t blocks;
    int64_t preemptions;
    int64_t window_blocks_in_use;            /* the same for sliding layers */
    int64_t checkpoint_bytes;                /* kept at this moment */
    int64_t drafted_tokens, accepted_tokens; /* since the load */
    /* With a cache_dir, since the load. Errors are entries found damaged, and failed writes. */
    int64_t disk_read_bytes, disk_written_bytes, disk_errors;
} lathe_activity;
void lathe_model_activity(const lathe_model *model, lathe_activity *activity);

enum { LATHE_INSPECT_PLAN = 1 }; /* also prepare the model, and list its ops as they were fused */
/* Describes a model as a JSON object, without reading its weights:
 *
 *   {"format": "gguf", "safetensors" or "apr", "family": "qwen2",
 *    "layers", "width", "heads", "kv_heads", "head_size", "feed_forward", "vocabulary",
 *    "context",                  the model's own
 *    "design": [{"op", "layers", ...}],      one for each set of layers in which that op is alike:
 *        "attention" has "heads", "kv_heads", "head_size", "window" (or 0) and "borrows_cache",
 *        "delta_rule" has "heads", "key_size" and "value_size",
 *        "experts" has "experts", "chosen" and "feed_forward"
 *    "parameters", "weight_bytes",
 *    "idle_parameters",          in the experts that one token does not use
 *    "bytes_per_token",          of the matrices that one token is multiplied by
 *    "quantization": "Q4_K_M",   what the file calls its mix, or else its largest type
 *    "types": [{"type", "tensors", "parameters", "bytes"}],        most bytes first
 *    "kv_bytes_per_token",       in layers that see the whole context
 *    "sequence_bytes",           of one sequence's sliding windows and recurrent states
 *    "memory_bytes",             the weights and the cache of one full context
 *    "sampling": {"temperature", "top_k", "top_p", "min_p", "repeat_penalty"},
 *    "pooling": "last", "mean" or "first",
 *    "purpose": "completion", "embedding" or "rerank",
 *    "has_chat_template": true,
 *    "metadata": {...},          config.json, or the GGUF keys but for the tokenizer's arrays
 *    "tensors": [{"name", "type", "shape": [outermost first]}]}
 *
 * LATHE_INSPECT_PLAN adds "device" and "plan": [{"op": "linear", "layer" (-1 outside the layers),
 * "width", "inputs": [op indexes], "weights": [{"name", "type", "shape"}], "kernel"}]. "kernel" is
 * the index of the first op of the kernel that computes this one: equal entries were fused. */
lathe_status lathe_inspect(const char *path, const lathe_model_options *options, unsigned flags,
                           char **json, lathe_error *error);
lathe_status lathe_inspect_files(const lathe_model_files *files, const lathe_model_options *options,
                                 unsigned flags, char **json, lathe_error *error);
/* Runs `tokens` (a built-in text if `count` is 0) on options->device and on the reference path,
 * position by position. A disagreement is not an error; the JSON report gives the verdict:
 *
 *   {"agree": true, "device": "cpu (avx2)", "positions", "values_compared",
 *    "verdict",                  "agree", "differ", or "inconclusive" if rounding hides too much
 *    "same_top_token",           positions at which both rank the same token first
 *    "routes", "same_routes",    choices of experts, and those that both would make unguided
 *    "window",                   of sliding layers as they were run, or 0
 *    "largest_error", "tolerance",                   relative, in one op's output at one position
 *    "largest_logit_error", "logit_tolerance",       the same for the whole pass
 *    "first_difference": null or {"position", "layer", "op": "rotary", "op_index", "error",
 *                                 "tolerance", "phase": "prompt" or "decode"}} */
lathe_status lathe_verify(const char *path, const lathe_model_options *options,
                          const lathe_token *tokens, size_t count, char **json, lathe_error *error);

/* ---- Conversion ---- */

typedef struct lathe_convert_options {
    size_t size;
    /* "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m" or "q4_0". NULL keeps each tensor's
     * type, wherever the output can hold it. */
    const char *type;
    bool portable; /* keep an APR file to the types that the format's other readers take */
    bool replace;  /* an existing output; never the input, or a folder that holds other things */
    int32_t threads;
    /* Both are called on the caller's thread. `progress` counts bytes of weights, and cancels the
     * conversion by returning false. `log` says what was left out, or stored in another type. */
    bool (*progress)(void *context, uint64_t done, uint64_t total);
    void (*log)(void *context, bool is_warning, const char *line);
    void *context;
} lathe_convert_options;

/* Writes the model at `input_path` as GGUF or APR if `output_path` ends with .gguf or .apr, and
 * otherwise as a Hugging Face folder. The output appears whole, or not at all. */
lathe_status lathe_convert(const char *input_path, const char *output_path,
                           const lathe_convert_options *options, lathe_error *error);
lathe_status lathe_convert_files(const lathe_model_files *input, const char *output_path,
                                 const lathe_convert_options *options, lathe_error *error);

/* ---- Generation ---- */

typedef struct lathe_logit_bias {
    lathe_token token;
    float bias;
} lathe_logit_bias;

typedef enum lathe_tool_choice {
    LATHE_TOOLS_AUTO,
    LATHE_TOOLS_NONE,
    LATHE_TOOLS_REQUIRED,
} lathe_tool_choice;

/* Which control tokens are spelled out in the text of a reply. */
typedef enum lathe_control_text {
    LATHE_CONTROL_TEXT_MARKERS, /* without `chat`, those that part reasoning from the answer */
    LATHE_CONTROL_TEXT_NONE,
    LATHE_CONTROL_TEXT_ALL, /* but for the markup of reasoning and calls that have their events */
} lathe_control_text;

/* Start from lathe_request_init, which fills in the model's own sampling settings. */
typedef struct lathe_request {
    size_t size;
    const lathe_token *prompt;
    size_t prompt_count;
    int32_t max_tokens; /* 0 is prefill only; negative: until a stop or a full context */
    int32_t choices;    /* independent replies that share the prompt */

    float temperature;     /* 0 is greedy */
    int32_t top_k;         /* 0 is off */
    float top_p;           /* 1 is off; 0 is greedy */
    float min_p;           /* 0 is off */
    float repeat_penalty;  /* 1 is off */
    int32_t repeat_window; /* latest tokens that it covers, prompt included: 0 none, -1 all */
    float presence_penalty, frequency_penalty; /* over the reply so far */
    uint64_t seed;                             /* random after lathe_request_init */
    const lathe_logit_bias *biases;
    size_t bias_count;

    /* The reply ends just before any of these, or at a control token that one of them spells. */
    const char *const *stops;
    size_t stop_count;
    bool ignore_stop_tokens;
    bool no_prefix_reuse;

    bool logprobs;        /* of each generated token, before temperature, penalties and bias */
    bool prompt_logprobs; /* of each prompt token after the first */
    int32_t top_logprobs; /* likeliest tokens to list at each position, up to 20 */

    /* Called on the engine's thread when an event becomes ready. It must not block or call lathe.
     * It is never called after lathe_stream_free returns. */
    void (*notify)(void *notify_context);
    void *notify_context;

    /* The conversation, as lathe_chat_prompt's `variables`; `prompt` may then be left NULL. With
     * it, reasoning and calls to its "tools" have events of their own. Without, all is text. */
    const char *chat;
    lathe_tool_choice tool_choice;
    const char *tool_name;    /* with LATHE_TOOLS_REQUIRED: one call, to this function */
    bool no_parallel_calls;   /* at most one call */
    int32_t reasoning_budget; /* tokens, after which the model is made to answer; 0 is no limit */

    /* At most one of these, which the answer must then match. Reasoning and calls need not. */
    const char *schema; /* a JSON Schema; "{}" is any JSON value */
    const char *regex;

    /* Prefixes are reused only among requests with the same number here, which is not negative.
     * Give each user their own, or `cached_tokens` and timing tell one of another's prompts. */
    int64_t cache_owner;
    /* Requests with the same number here, unless it is 0, get the share of the model that one
     * request's choices would. So a long list of prompts does not hold up other callers. */
    int64_t batch;

    const lathe_token *stop_tokens; /* end a reply too, whatever `ignore_stop_tokens` says */
    size_t stop_token_count;
    const lathe_token *allowed_tokens; /* if there are any, only these are generated */
    size_t allowed_token_count;
    /* The reply never holds the tokens of one of these, with or without a space in front. */
    const char *const *bad_words;
    size_t bad_word_count;
    int32_t min_tokens; /* generated before a stop token or a stop string can end the reply */
    lathe_control_text control_text;
    bool include_stop; /* the text keeps the stop string or stop token that ends it */
    /* The presence and frequency penalties cover `repeat_window`, as in Ollama and llama.cpp. */
    bool windowed_penalties;
    /* `top_p` and `min_p` see the probabilities before temperature, as in Ollama and llama.cpp. */
    bool temperature_last;
    char reserved[5]; /* zero; as padding it could hold anything, and no later field could use it */

    /* Rarer samplers, as llama.cpp defines them. At a temperature of 0 only DRY has an effect. */
    float typical_p;                         /* 0 and 1 are off */
    float xtc_probability, xtc_threshold;    /* a probability of 0 is off */
    float top_n_sigma;                       /* 0 or less is off */
    float dynatemp_range, dynatemp_exponent; /* a range of 0 or less is off */
    int32_t min_keep; /* the fewest tokens that typical_p, top_p, min_p and XTC leave */
    int32_t mirostat; /* 1 or 2, in place of top_k, top_p, min_p and those above; 0 is off */
    float mirostat_tau, mirostat_eta;
    float dry_multiplier, dry_base; /* a multiplier of 0 is off; a base under 1 is the default */
    int32_t dry_allowed_length;
    int32_t dry_window; /* as `repeat_window` */
    /* DRY counts no repetition across one of these. NULL: a newline, colon, quote or asterisk. */
    const char *const *dry_breakers;
    size_t dry_breaker_count;

    /* For lathe_embed and lathe_rerank. The first two are as in lathe_input. */
    size_t second_start, unpooled_count;
    int64_t unit_length; /* if not 0, the embedding has it even if the model's recipe does not */

    const char *grammar; /* GBNF, with a rule named "root", in place of `schema` or `regex` */
} lathe_request;

void lathe_request_init(const lathe_model *model, lathe_request *request, size_t size);
/* Sets only the sampling settings that the model's files state, over defaults of your own. */
void lathe_request_recommend(const lathe_model *model, lathe_request *request);

typedef enum lathe_event_kind {
    LATHE_EVENT_PROMPT_TOKEN, /* only with prompt_logprobs */
    LATHE_EVENT_TOKEN,
    LATHE_EVENT_CHOICE_END,
    LATHE_EVENT_EMBEDDING,
    LATHE_EVENT_END, /* the last event; `error` says whether the request failed */
    /* Only with `chat`. A call is one CALL_START, its ARGUMENTS, and CALL_END unless cut short. */
    LATHE_EVENT_REASONING,  /* `text` is more of the reasoning */
    LATHE_EVENT_CALL_START, /* `text` is the function's name */
    LATHE_EVENT_ARGUMENTS,  /* `text` is more of one JSON object */
    LATHE_EVENT_CALL_END,
    LATHE_EVENT_SCORE, /* only from lathe_rerank */
} lathe_event_kind;

typedef enum lathe_finish {
    LATHE_FINISH_STOP_TOKEN,
    LATHE_FINISH_STOP_STRING,
    LATHE_FINISH_LENGTH,  /* max_tokens */
    LATHE_FINISH_CONTEXT, /* the context is full */
    LATHE_FINISH_CALLS,   /* the model stopped to have its calls answered */
} lathe_finish;

typedef struct lathe_logprob {
    lathe_token token;
    float logprob;
} lathe_logprob;

typedef struct lathe_event {
    lathe_event_kind kind;
    int32_t choice;
    /* TOKEN and CHOICE_END: new text of the answer. Whole UTF-8, zero-ended, often empty. */
    const char *text;
    size_t text_length;
    lathe_token token; /* a stop token has its TOKEN event too */
    float logprob;
    const lathe_logprob *top; /* [top_count], likeliest first */
    int32_t top_count;
    lathe_finish finish;      /* CHOICE_END */
    const char *stop_string;  /* CHOICE_END, when one matched */
    const float *embedding;   /* EMBEDDING: [width], of unit length if the recipe says so */
    const lathe_error *error; /* END: NULL on success */
    /* The request so far. */
    int64_t prompt_tokens, cached_tokens, generated_tokens;
    double queue_seconds, prompt_seconds, generation_seconds;
    int64_t reasoning_tokens; /* of generated_tokens */
    int32_t call;             /* CALL_START, ARGUMENTS and CALL_END: from 0, within the choice */
    int64_t drafted_tokens, accepted_tokens; /* so far, in speculative decoding */
    /* SCORE: the relevance as the model's makers report it, and the same before any sigmoid. */
    float score, logit;
} lathe_event;

typedef struct lathe_stream lathe_stream;

/* Copies the request and queues it. The model's own thread batches it with all the others.
 * Schemas are compiled first, on the calling thread; one that cannot be enforced is refused.
 * A stream that is not read pauses after a bounded number of events. */
lathe_status lathe_generate(lathe_model *model, const lathe_request *request, lathe_stream **stream,
                            lathe_error *error);
/* Queues the request's prompt for one EMBEDDING event: the final hidden states, pooled as the
 * model's recipe asks. The sampling fields are not used. */
lathe_status lathe_embed(lathe_model *model, const lathe_request *request, lathe_stream **stream,
                         lathe_error *error);
/* The next event, valid until the next call; NULL if none came within the time (negative: wait for
 * ever) or END was already returned. */
const lathe_event *lathe_stream_next(lathe_stream *stream, int timeout_ms);
/* Also cancels the request, if it is still running. */
void lathe_stream_free(lathe_stream *stream);

/* The lower call: runs `tokens` and writes the logits at positions first..count-1 to
 * logits[count - first][vocabulary]. Earlier positions come from the prefix cache if they can. */
lathe_status lathe_logits(lathe_model *model, const lathe_token *tokens, size_t count, size_t first,
                          float *logits, lathe_error *error);

/* ---- Embedding and reranking ---- */

/* What a model is for, and how its makers meant it to be used. Set `size`, and the call fills in
 * the rest. What it points to lasts as long as the model. */
typedef struct lathe_recipe {
    size_t size;
    bool can_generate, can_embed, can_rerank; /* the calls of those names refuse otherwise */
    bool is_encoder;                          /* it attends both ways, and keeps no cache */
    bool normalises;                          /* its embeddings are of unit length */
    const char *pooling;                      /* "last", "mean" or "first" */
    int32_t longest_input;                    /* in tokens, with its prompt and frame */
    /* Texts that go before an input, such as "query: " under the name "query". */
    const char *const *prompt_names, *const *prompts;
    size_t prompt_count;
    const char *default_prompt_name; /* or NULL */
} lathe_recipe;
void lathe_model_recipe(const lathe_model *model, lathe_recipe *recipe);

/* Tokens for lathe_embed or lathe_rerank. It all goes to one lathe_free. */
typedef struct lathe_input {
    const lathe_token *tokens;
    size_t count;
    size_t second_start;   /* of a pair: tokens from here on have type 1. 0 for a single text */
    size_t unpooled_count; /* leading tokens that the pooling leaves out */
    size_t cut_count;      /* tokens that were dropped to fit */
} lathe_input;

typedef struct lathe_input_options {
    size_t size;
    /* One of the recipe's. NULL for its default, if it has one; "" for no prompt. */
    const char *prompt_name;
    const char *prompt; /* a text of your own instead; for Qwen3-Reranker, the instruction */
    int32_t max_tokens; /* 0 for the recipe's longest input; never more than the context */
    bool truncate;      /* drop the end of a longer text. Otherwise: LATHE_ERROR_CONTEXT */
    bool control;       /* as LATHE_TOKENIZE_CONTROL */
} lathe_input_options;

/* A text with its prompt and frame. `options` may be NULL. */
lathe_status lathe_embed_input(const lathe_model *model, const char *text, size_t length,
                               const lathe_input_options *options, lathe_input **input,
                               lathe_error *error);
/* A query and a document, as the reranker takes them. The longer one is cut first. */
lathe_status lathe_rerank_input(const lathe_model *model, const char *query, size_t query_length,
                                const char *document, size_t document_length,
                                const lathe_input_options *options, lathe_input **input,
                                lathe_error *error);
/* Points the request's prompt at the input, and sets what goes with that. */
void lathe_request_set_input(lathe_request *request, const lathe_input *input);
/* Queues a pair for one SCORE event. As with lathe_embed, requests that wait together are packed
 * into one step, so queue many before reading any. */
lathe_status lathe_rerank(lathe_model *model, const lathe_request *request, lathe_stream **stream,
                          lathe_error *error);

#ifdef __cplusplus
}
#endif
#endif
