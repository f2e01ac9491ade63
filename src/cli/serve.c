/* lathe serve: the HTTP server. */
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "cli/cli.h"
#include "server/log.h"
#include "server/models/model_pool.h"
#include "server/server.h"

typedef struct serve_flags {
    const char *host;
    int64_t port, kv_tokens, max_running, max_waiting, max_loaded;
    double keep_alive;
    bool share_prefixes;
    const char *log_format;
    log_options log;
    cli_list api_keys, aliases, allowed_hosts, allowed_origins;
    cli_model_flags model;
} serve_flags;

static const char *const LOG_FORMATS[] = {"text", "json", NULL};

static bool parse(int argc, char **argv, serve_flags *flags, cli_arguments *arguments) {
    const cli_option options[] = {
        {"host", "H", "address to listen on (default: 127.0.0.1)", .text = &flags->host},
        {"port", "P", "port to listen on (default: 8080; 0 takes a free one)",
         .integer = &flags->port, .maximum = 65535},
        {"api-key", "K", "key to let requests in; may be repeated (default: $LATHE_API_KEY)",
         .list = &flags->api_keys},
        {"share-prefixes", NULL, "reuse cached prompts across keys, addresses and users",
         .flag = &flags->share_prefixes},
        {"alias", "NAME", "name to serve a MODEL by; repeat it for each, in order",
         .list = &flags->aliases},
        {"allow-host", "H", "also answer to this Host name; may be repeated",
         .list = &flags->allowed_hosts},
        {"allow-origin", "O", "let web pages from this origin in; may be repeated",
         .list = &flags->allowed_origins},
        {"kv-tokens", "N", "size of the cache that a model's requests share",
         .integer = &flags->kv_tokens, .minimum = 1, .maximum = 1e12},
        {"max-running", "N", "most sequences in one step", .integer = &flags->max_running,
         .minimum = 1, .maximum = 1024},
        {"max-waiting", "N", "most requests in a model's queue; more get a 429 (default: 512)",
         .integer = &flags->max_waiting, .minimum = 1, .maximum = 1e6},
        {"max-loaded", "N", "most models in memory at once (default: 4)",
         .integer = &flags->max_loaded, .minimum = 1, .maximum = MODEL_POOL_LIMIT},
        {"keep-alive", "SECONDS", "unload a stored model idle this long (default: 300; -1 never)",
         .number = &flags->keep_alive, .minimum = -1, .maximum = 1e9},
        {"log-format", "F", "text, or json for JSON lines", .text = &flags->log_format,
         .choices = LOG_FORMATS},
        {"log-errors-only", NULL, "leave requests that succeed out of the log",
         .flag = &flags->log.only_errors},
        {"log-prompts", NULL, "put each request's body in the log",
         .flag = &flags->log.shows_prompts},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "[MODEL...]",
        .summary =
            "Serves each MODEL, and every stored one, to OpenAI, Ollama and Anthropic clients.\n"
            "Each --lora [NAME=]PATH serves the one MODEL with that adapter too, under its own "
            "name.\n"
            "In a browser, the server's address is a chat page.",
        .options = options,
        .model_flags = &flags->model,
        .generates = true,
    };
    return cli_parse(&syntax, argc, argv, arguments);
}

/* From NAME=PATH, or from a path, whose last part is then the name. */
static lathe_status add_named_adapter(const char *lora, hub_model *model, lathe_error *error) {
    size_t start = 0, end = strcspn(lora, "=");
    const char *path = lora + end + 1;
    if (!lora[end] || access(lora, F_OK) == 0) {
        path = lora;
        for (end = strlen(lora); end > 0 && lora[end - 1] == '/';) end--;
        for (start = end; start > 0 && lora[start - 1] != '/';) start--;
    }
    if (end == start || end - start >= HUB_NAME_SIZE)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "--lora takes a name of 1 to %d bytes",
                    HUB_NAME_SIZE - 1);
    TRY(cli_add_adapter(model, path, error));
    snprintf(model->name, HUB_NAME_SIZE, "%.*s", (int)(end - start), lora + start);
    return LATHE_OK;
}

/* Each MODEL, and then the first with each adapter. */
static lathe_status find_served(const cli_arguments *arguments, const serve_flags *flags,
                                hub_model *served, lathe_error *error) {
    const cli_list *aliases = &flags->aliases, *loras = &flags->model.loras;
    size_t models = (size_t)arguments->count;
    for (size_t i = 0; i < models + loras->count; i++) {
        TRY(cli_find_model(arguments->operands[i < models ? i : 0], true, &served[i], error));
        if (i < aliases->count) snprintf(served[i].name, HUB_NAME_SIZE, "%s", aliases->items[i]);
        if (i >= models) TRY(add_named_adapter(loras->items[i - models], &served[i], error));
        for (size_t earlier = 0; earlier < i; earlier++)
            if (!strcasecmp(served[earlier].name, served[i].name))
                return FAIL(error, LATHE_ERROR_ARGUMENT, "two models are called %s; %s",
                            served[i].name,
                            i < models ? "give each its own --alias" : "use --lora NAME=PATH");
    }
    return LATHE_OK;
}

static lathe_status serve(const serve_flags *flags, const hub_model *served, size_t served_count,
                          lathe_error *error) {
    server_options options = {
        .host = flags->host,
        .port = (int)flags->port,
        .api_keys = {flags->api_keys.items, flags->api_keys.count},
        .share_prefixes = flags->share_prefixes,
        .allowed_hosts = {flags->allowed_hosts.items, flags->allowed_hosts.count},
        .allowed_origins = {flags->allowed_origins.items, flags->allowed_origins.count},
        .served = served,
        .served_count = served_count,
        .max_loaded = (int)flags->max_loaded,
        .keep_alive_seconds = flags->keep_alive,
        .log = flags->log,
    };
    options.log.is_json = flags->log_format && !strcasecmp(flags->log_format, "json");
    buffer chat_template = {0};
    hub_model draft = {0};
    lathe_status status = cli_model_options(&flags->model, &options.model, &chat_template, error);
    options.model.log = log_message;
    options.model.log_context = &options.log;
    options.model.kv_tokens = flags->kv_tokens;
    options.model.max_running = (int32_t)flags->max_running;
    options.model.max_waiting = (int32_t)flags->max_waiting;
    if (status == LATHE_OK) status = cli_find_draft(&flags->model, &options.model, &draft, error);
    if (status == LATHE_OK) status = server_run(&options, error);
    hub_model_free(&draft);
    buffer_free(&chat_template);
    return status;
}

int command_serve(int argc, char **argv) {
    serve_flags flags = {
        .host = "127.0.0.1", .port = 8080, .max_waiting = 512, .max_loaded = 4, .keep_alive = 300};
    cli_arguments arguments;
    if (!parse(argc, argv, &flags, &arguments)) return arguments.exit_status;
    if (arguments.count > MODEL_POOL_LIMIT)
        return cli_usage_error("serve", "give at most %d models", MODEL_POOL_LIMIT);
    cli_list *keys = &flags.api_keys;
    const char *inherited = getenv("LATHE_API_KEY");
    if (!keys->count && inherited && *inherited) keys->items[keys->count++] = inherited;
    for (size_t i = 0; i < keys->count; i++) {
        /* An unset shell variable must not leave the server open. */
        if (!*keys->items[i]) return cli_usage_error("serve", "--api-key is empty");
        if (strpbrk(keys->items[i], "\r\n"))
            return cli_usage_error("serve",
                                   "the API key holds a line ending, which no client can send; "
                                   "was its file saved with CRLF?");
    }
    if (flags.model.draft && arguments.count == 0)
        return cli_usage_error("serve", "--draft needs a MODEL to guess for");
    if (flags.model.loras.count && arguments.count != 1)
        return cli_usage_error("serve", "--lora needs exactly one MODEL to adapt");
    if (flags.aliases.count > (size_t)arguments.count)
        return cli_usage_error("serve", "each --alias needs a MODEL to name");
    for (size_t i = 0; i < flags.aliases.count; i++)
        if (!*flags.aliases.items[i] || strlen(flags.aliases.items[i]) >= HUB_NAME_SIZE)
            return cli_usage_error("serve", "--alias takes 1 to %d bytes", HUB_NAME_SIZE - 1);

    hub_model served[MODEL_POOL_LIMIT + CLI_LIST_LIMIT] = {0};
    size_t count = (size_t)arguments.count + flags.model.loras.count;
    lathe_error error;
    lathe_status status = find_served(&arguments, &flags, served, &error);
    if (status == LATHE_OK) status = serve(&flags, served, count, &error);
    for (size_t i = 0; i < count; i++) hub_model_free(&served[i]);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}
