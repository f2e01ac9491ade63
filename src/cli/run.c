/* lathe run: one answer, or a chat. */
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/sampling_settings.h"
#include "cli/cli.h"
#include "cli/terminal_chat.h"

#define UNSET INT64_MIN

/* A number left as NAN, or an integer left as UNSET, keeps the model's own setting. */
typedef struct run_settings {
    cli_model_flags model;
    const char *system, *effort, *schema, *regex, *grammar;
    bool raw, think, no_think, verbose;
    int64_t max_tokens, seed, reasoning_budget;
    struct {
        int64_t integer;
        double number;
    } sampling[SAMPLING_KEYS];
    cli_list stops;
} run_settings;

static void apply_settings(const run_settings *settings, lathe_request *request) {
    if (settings->max_tokens != UNSET) request->max_tokens = (int32_t)settings->max_tokens;
    if (settings->seed != UNSET) request->seed = (uint64_t)settings->seed;
    sampling_layer layer = {0};
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        int64_t integer = settings->sampling[key].integer;
        sampling_layer_set(&layer, key,
                           integer == UNSET ? settings->sampling[key].number : (double)integer);
    }
    sampling_layer_apply(&layer, request);
    request->reasoning_budget = (int32_t)settings->reasoning_budget;
    request->schema = settings->schema;
    request->regex = settings->regex;
    request->grammar = settings->grammar;
    if (settings->stops.count) {
        request->stops = settings->stops.items;
        request->stop_count = settings->stops.count;
    }
}

/* nohup leaves standard input open for writing only, and a service may have it closed. */
static bool has_piped_input(void) {
    int flags = fcntl(STDIN_FILENO, F_GETFL);
    return flags >= 0 && (flags & O_ACCMODE) != O_WRONLY && !isatty(STDIN_FILENO);
}

/* Piped input, then a blank line, then PROMPT. Either may be missing. */
static lathe_status gather_prompt(const char *argument, buffer *prompt, lathe_error *error) {
    if (has_piped_input()) {
        /* A script may hand on a pipe that nobody writes to: say why nothing is happening. */
        if (argument && poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 3000) == 0)
            cli_note("waiting for standard input to end; add </dev/null if there is none");
        TRY(cli_read_text(NULL, prompt, error));
    }
    if (!argument || !*argument) return LATHE_OK;
    TRY(cli_check_text("PROMPT", argument, strlen(argument), error));
    if (prompt->length)
        buffer_append_string(prompt, prompt->data[prompt->length - 1] == '\n' ? "\n" : "\n\n");
    buffer_append_string(prompt, argument);
    return prompt->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

/* The first option given that asks for reasoning, or NULL. */
static const char *reasoning_option(const run_settings *settings) {
    if (settings->think) return "--think";
    if (settings->effort) return "--reasoning-effort";
    return settings->reasoning_budget ? "--reasoning-budget" : NULL;
}

static lathe_status start_request(const chat_session *session, lathe_error *error) {
    lathe_request *request = &session->chat->request;
    lathe_request_init(session->chat->model, request, sizeof *request);
    TRY(hub_apply_parameters(&session->model->stored, request, error));
    apply_settings(session->flags, request);
    return LATHE_OK;
}

/* A NULL `prompt` starts a chat. */
static lathe_status talk(cli_model *model, const run_settings *settings, const char *prompt,
                         lathe_error *error) {
    if (!settings->raw && !lathe_chat_template(lathe_model_tokenizer(model->loaded)))
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s has no chat template; continue a text with --raw, or give "
                    "--chat-template FILE",
                    model->stored.name);
    if (reasoning_option(settings) &&
        !(lathe_chat_abilities(lathe_model_tokenizer(model->loaded)) & LATHE_CHAT_REASONS))
        cli_note("warning: the chat template shows no reasoning, so %s may do nothing",
                 reasoning_option(settings));
    conversation chat = {
        .model = model->loaded,
        .system = settings->system ? settings->system : model->stored.files->system,
        .examples = model->stored.files->messages,
        .think = reasoning_option(settings) != NULL,
        .no_think = settings->no_think,
        .effort = settings->effort,
        .show_timings = prompt || settings->verbose,
    };
    chat_session session = {model, &chat, start_request, .flags = settings};
    TRY(start_request(&session, error));
    lathe_status status = !prompt         ? terminal_chat(&session, error)
                          : settings->raw ? conversation_continue(&chat, prompt, error)
                                          : conversation_answer(&chat, prompt, error);
    conversation_clear(&chat);
    chat_session_free(&session);
    return status;
}

/* Before a download or a load is spent on them. */
static lathe_status check_texts(const run_settings *settings, lathe_error *error) {
    const char *system = settings->system;
    if (system) TRY(cli_check_text("--system", system, strlen(system), error));
    const char *regex = settings->regex;
    if (regex) TRY(cli_check_text("--regex", regex, strlen(regex), error));
    for (size_t i = 0; i < settings->stops.count; i++) {
        const char *stop = settings->stops.items[i];
        if (!*stop) return FAIL(error, LATHE_ERROR_ARGUMENT, "--stop is empty; give it some text");
        TRY(cli_check_text("--stop", stop, strlen(stop), error));
    }
    return LATHE_OK;
}

/* --schema holds a schema, or names a file that does. */
static lathe_status read_schema(run_settings *settings, buffer *file, lathe_error *error) {
    const char *given = settings->schema;
    if (!given) return LATHE_OK;
    lathe_status status = LATHE_OK;
    if (given[strspn(given, " \t\r\n")] != '{') {
        status = cli_read_text(given, file, error);
        settings->schema = file->data;
    }
    json_object *parsed = NULL;
    if (status == LATHE_OK)
        status = json_parse_text(settings->schema, strlen(settings->schema), &parsed, error);
    json_object_put(parsed);
    if (status != LATHE_OK) error_prefix(error, "--schema");
    return status;
}

/* Puts the file's text in place of its name. */
static lathe_status read_grammar(run_settings *settings, buffer *file, lathe_error *error) {
    if (!settings->grammar) return LATHE_OK;
    lathe_status status = cli_read_text(settings->grammar, file, error);
    if (status != LATHE_OK) error_prefix(error, "--grammar");
    settings->grammar = file->data ? file->data : "";
    return status;
}

static lathe_status require_generator(const lathe_model *model, const char *name,
                                      lathe_error *error) {
    lathe_recipe recipe = {.size = sizeof recipe};
    lathe_model_recipe(model, &recipe);
    if (recipe.can_generate) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED, "%.200s is %s, and writes no text; use `lathe %s`",
                name, recipe.can_rerank ? "a reranker" : "an embedding model",
                recipe.can_rerank ? "rerank" : "embed");
}

static int run(run_settings *settings, const char *name, const char *argument) {
    bool is_chat = !argument && !settings->raw && isatty(STDIN_FILENO);
    lathe_error error;
    cli_model model = {.flags = settings->model};
    buffer prompt = {0}, format_file = {0};
    lathe_status status = check_texts(settings, &error);
    if (status == LATHE_OK) status = read_schema(settings, &format_file, &error);
    if (status == LATHE_OK) status = read_grammar(settings, &format_file, &error);
    if (status == LATHE_OK) status = cli_model_find(&model, name, true, &error);
    if (status == LATHE_OK) status = gather_prompt(argument, &prompt, &error);
    int exit_status = EXIT_SUCCESS;
    if (status == LATHE_OK && !is_chat && !prompt.length) {
        exit_status = cli_usage_error("run", "the prompt is empty: give PROMPT, or pipe text in");
    } else if (status == LATHE_OK) {
        if (settings->verbose) model.options.log = cli_log;
        model.options.max_running = 1;
        status = cli_model_load(&model, &error);
        if (status == LATHE_OK) status = require_generator(model.loaded, name, &error);
        if (status == LATHE_OK) status = talk(&model, settings, prompt.data, &error);
    }
    buffer_free(&prompt);
    buffer_free(&format_file);
    cli_model_free(&model);
    return status == LATHE_OK ? exit_status : cli_fail(&error);
}

static cli_option sampling_option(run_settings *settings, sampling_key key) {
    const sampling_setting *each = &SAMPLING_SETTINGS[key];
    settings->sampling[key].integer = UNSET;
    settings->sampling[key].number = NAN;
    return (cli_option){each->option,
                        each->operand,
                        each->help,
                        .integer = each->is_integer ? &settings->sampling[key].integer : NULL,
                        .number = each->is_integer ? NULL : &settings->sampling[key].number,
                        .minimum = each->minimum,
                        .maximum = each->maximum};
}

static bool parse_settings(int argc, char **argv, run_settings *settings,
                           cli_arguments *arguments) {
    const cli_option own[] = {
        {"system", "TEXT", "the system prompt", .text = &settings->system},
        {"raw", NULL, "skip the chat template; print only the continuation",
         .flag = &settings->raw},
        {"schema", "SCHEMA", "make the answer match this JSON Schema, or the one in this file",
         .text = &settings->schema},
        {"regex", "PATTERN", "make the whole answer match this regular expression",
         .text = &settings->regex},
        {"grammar", "FILE", "make the whole answer match the GBNF grammar in this file",
         .text = &settings->grammar},
        {"think", NULL, "ask a reasoning model to reason first", .flag = &settings->think},
        {"reasoning-effort", "LEVEL", "minimal, low, medium, high, xhigh or max",
         .text = &settings->effort, .choices = (const char *[]){"low", "medium", "high", NULL}},
        {"reasoning-budget", "N", "make the model answer after N tokens of reasoning",
         .integer = &settings->reasoning_budget, .minimum = 1, .maximum = INT32_MAX},
        {"no-think", NULL, "ask a reasoning model to answer at once", .flag = &settings->no_think},
        {"max-tokens", "N", "most tokens in a reply; -1 for no limit", 'n',
         .integer = &settings->max_tokens, .minimum = -1, .maximum = INT32_MAX},
        {"stop", "TEXT", "end the reply just before TEXT; may be repeated",
         .list = &settings->stops},
        {"seed", "S", "makes the reply repeatable", .integer = &settings->seed, .maximum = 0x1p63},
        {"verbose", NULL, "show the load's phases, and timings in a chat", 'v',
         .flag = &settings->verbose},
    };
    cli_option options[COUNT_OF(own) + SAMPLING_KEYS + 1] = {0};
    memcpy(options, own, sizeof own);
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++)
        options[COUNT_OF(own) + key] = sampling_option(settings, key);
    const cli_syntax syntax = {
        .operands = "MODEL [PROMPT]",
        .summary =
            "Answers PROMPT, piped input, or both together. With neither, starts a chat.\n"
            "MODEL is a GGUF or APR file, a Hugging Face folder, or a name, pulled if it is\n"
            "not yet stored. Sampling defaults come from the model.",
        .options = options,
        .model_flags = &settings->model,
        .generates = true,
    };
    return cli_parse(&syntax, argc, argv, arguments);
}

/* EXIT_SUCCESS, unless some options cannot go together. */
static int check_usage(const run_settings *settings) {
    const char *reasoning = reasoning_option(settings);
    const char *needs_template = settings->system     ? "--system"
                                 : settings->no_think ? "--no-think"
                                                      : reasoning;
    if (settings->raw && needs_template)
        return cli_usage_error("run", "--raw skips the template, which %s needs", needs_template);
    if (settings->no_think && reasoning)
        return cli_usage_error("run", "give --no-think or %s, not both", reasoning);
    if (settings->schema && settings->regex)
        return cli_usage_error("run", "give --schema or --regex, not both");
    if (settings->grammar && (settings->schema || settings->regex))
        return cli_usage_error("run", "give --grammar or %s, not both",
                               settings->schema ? "--schema" : "--regex");
    return EXIT_SUCCESS;
}

int command_run(int argc, char **argv) {
    run_settings settings = {.max_tokens = UNSET, .seed = UNSET};
    cli_arguments arguments;
    if (!parse_settings(argc, argv, &settings, &arguments)) return arguments.exit_status;
    if (check_usage(&settings) != EXIT_SUCCESS) return EXIT_USAGE;
    settings.system = cli_skip_mark(settings.system);
    settings.schema = cli_skip_mark(settings.schema);
    settings.regex = cli_skip_mark(settings.regex);
    return run(&settings, arguments.operands[0], cli_skip_mark(arguments.operands[1]));
}
