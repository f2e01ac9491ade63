/* What the subcommands share: options, messages, and finding and loading a model. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "hub/hub.h"
#include "lathe.h"

enum { EXIT_USAGE = 2 }; /* beside EXIT_SUCCESS and EXIT_FAILURE */

/* argv[0] is the subcommand's name. Each returns the exit status. */
int command_bench(int argc, char **argv);
int command_convert(int argc, char **argv);
int command_cp(int argc, char **argv);
int command_create(int argc, char **argv);
int command_embed(int argc, char **argv);
int command_inspect(int argc, char **argv);
int command_list(int argc, char **argv);
int command_perplexity(int argc, char **argv);
int command_ps(int argc, char **argv);
int command_pull(int argc, char **argv);
int command_rerank(int argc, char **argv);
int command_rm(int argc, char **argv);
int command_run(int argc, char **argv);
int command_serve(int argc, char **argv);
int command_show(int argc, char **argv);
int command_stop(int argc, char **argv);
int command_template(int argc, char **argv);
int command_tokenize(int argc, char **argv);
int command_verify(int argc, char **argv);

/* ---- Options ---- */

enum { CLI_LIST_LIMIT = 256, CLI_INTEGERS_LIMIT = 32 };

/* The values of an option that may be repeated. They point into argv. */
typedef struct cli_list {
    const char *items[CLI_LIST_LIMIT];
    size_t count;
} cli_list;

/* A value such as 1,8. */
typedef struct cli_integers {
    int64_t items[CLI_INTEGERS_LIMIT];
    int count;
} cli_integers;

/* Set exactly one of the six targets. A target keeps its value when the option is absent. */
typedef struct cli_option {
    const char *name;       /* without the dashes; NULL ends a table */
    const char *value_name; /* for the help; NULL for a flag */
    const char *help;
    char letter; /* the short form, if any */
    bool *flag;
    const char **text;
    cli_list *list;
    int64_t *integer;
    cli_integers *integers;
    double *number;
    double minimum, maximum;     /* of an integer or a number, inclusive */
    const char *const *choices;  /* all that a text may be, in any case, then NULL; or NULL */
    const char *unlisted_choice; /* one more, which is never offered */
} cli_option;

/* The options of every command that loads a model. Starts as {0}. */
typedef struct cli_model_flags {
    const char *device, *kv_type, *chat_template_path;
    int64_t threads, context;
    int64_t memory_mb, gpu_memory_mb;
    int64_t cpu_experts, cpu_layers; /* -1 if not given */
    cli_list loras;                  /* only for a command that `generates` or `adapts` */
    /* Only for a command that `generates`. */
    const char *draft, *reply_format;
    bool no_lookup, no_draft_head;
    int64_t checkpoint_mb; /* -1 if not given */
    const char *cache_dir;
    int64_t cache_dir_mb;
} cli_model_flags;

typedef struct cli_syntax {
    const char *operands; /* such as "MODEL [PROMPT]" or "NAME...", which says how many to take */
    const char *summary;
    const cli_option *options;    /* may be NULL */
    cli_model_flags *model_flags; /* NULL for a command that loads no model */
    bool generates;               /* it also takes --draft and its kin */
    bool adapts;                  /* it takes --lora, as one that generates does */
    bool previews; /* a name that is not stored is read from its hub, without its weights */
    bool pulls;    /* or is downloaded */
} cli_syntax;

typedef struct cli_arguments {
    char **operands; /* [count], then NULL */
    int count;
    int exit_status; /* when cli_parse returns false */
} cli_arguments;

/* False when the command should end at once: it printed the help, or what is wrong. */
bool cli_parse(const cli_syntax *syntax, int argc, char **argv, cli_arguments *arguments);

/* ---- Messages, on standard error ---- */

void cli_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* A log for the library, which prints every line. */
void cli_log(void *context, bool is_warning, const char *line);
/* Prints the error's line and returns EXIT_FAILURE. */
int cli_fail(const lathe_error *error);
/* Prints the line, points to `lathe COMMAND --help`, and returns EXIT_USAGE. */
int cli_usage_error(const char *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* ---- Output ---- */

/* Writes UTF-8 that a model or its file chose. A terminal is shown control characters as text, such
 * as ^[, but for newlines and tabs. A pipe or a file gets the exact bytes. */
void cli_write_text(FILE *stream, const char *text, size_t length);
void cli_write_string(FILE *stream, const char *text);

/* ---- Input ---- */

/* Reads a UTF-8 file, or standard input for NULL, without its byte order mark. On success
 * text->data is not NULL. The caller frees `text` either way. */
lathe_status cli_read_text(const char *path, buffer *text, lathe_error *error);
/* The same, byte for byte. */
lathe_status cli_read_bytes(const char *path, buffer *bytes, lathe_error *error);
/* Past any byte order mark, which "$(cat FILE)" brings into an argument. NULL stays NULL. */
const char *cli_skip_mark(const char *text);
/* Fails, naming `name`, unless the text is UTF-8 with no zero byte. */
lathe_status cli_check_text(const char *name, const char *text, size_t length, lathe_error *error);
/* The same, for a part of a file that starts on this line. */
lathe_status cli_check_text_from(const char *name, size_t line, const char *text, size_t length,
                                 lathe_error *error);

/* ---- Models ---- */

/* Fills `options` from the flags, with a log that goes to standard error. options->chat_template
 * points into `chat_template`, which the caller frees either way. */
lathe_status cli_model_options(const cli_model_flags *flags, lathe_model_options *options,
                               buffer *chat_template, lathe_error *error);

/* Finds MODEL as the user typed it: a file, a folder or a stored name. With `pull`, a name that is
 * not stored is downloaded first, with a progress bar. */
lathe_status cli_find_model(const char *argument, bool pull, hub_model *model, lathe_error *error);

/* Gives the model the adapter of a --lora. */
lathe_status cli_add_adapter(hub_model *model, const char *path, lathe_error *error);

/* Finds or pulls --draft, if given, and points options->draft into `draft`, which starts as {0}. */
lathe_status cli_find_draft(const cli_model_flags *flags, lathe_model_options *options,
                            hub_model *draft, lathe_error *error);

/* The one model of a command. Starts as {0}, and is freed whether or not a step failed. */
typedef struct cli_model {
    cli_model_flags flags;
    hub_model stored, draft;
    hub_preview preview;         /* takes the place of `stored`, for a command that `previews` */
    lathe_model_options options; /* logs only warnings; may be adjusted before loading */
    buffer chat_template;
    lathe_model *loaded;
} cli_model;

lathe_status cli_model_find(cli_model *model, const char *argument, bool pull, lathe_error *error);
lathe_status cli_model_load(cli_model *model, lathe_error *error);
void cli_model_free(cli_model *model);

/* `model` is found, but not loaded. `operands` are those after MODEL. */
typedef lathe_status cli_model_job(cli_model *model, char **operands, const void *settings,
                                   lathe_error *error);
/* All of a command whose first operand is a stored MODEL, and whose own options fill `settings`.
 * Returns the exit status. */
int cli_model_command(cli_syntax syntax, int argc, char **argv, cli_model_job *job,
                      const void *settings);

/* For the commands that need no weights. */
lathe_status cli_open_tokenizer(const char *argument, lathe_tokenizer **tokenizer,
                                lathe_error *error);

/* How a request ended, from its END event. */
lathe_status cli_end_status(const lathe_event *end, lathe_error *error);
