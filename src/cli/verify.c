/* lathe verify: a device against the plain CPU path. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "cli/cli.h"

enum { EXIT_INCONCLUSIVE = 3 };

static bool is_inconclusive(const json_object *report) {
    return strcmp(json_get_string(report, "verdict", ""), "inconclusive") == 0;
}

static void print_design(const json_object *report) {
    int64_t routes = json_get_integer(report, "routes", 0);
    int64_t window = json_get_integer(report, "window", 0);
    if (routes)
        printf("same experts in %" PRId64 " of %" PRId64
               " choices (elsewhere the plain path took the device's)\n",
               json_get_integer(report, "same_routes", 0), routes);
    if (window >= json_get_integer(report, "positions", 0))
        printf("the sliding window of %" PRId64
               " was not passed: give a longer --prompt, or none\n",
               window);
}

static void print_verdict(const json_object *report, bool agree) {
    const char *relation = agree ? "agrees with" : "differs from";
    if (is_inconclusive(report)) relation = "is inconclusive against";
    printf("%s %s the plain CPU path over %" PRId64 " positions\n",
           json_get_string(report, "device", ""), relation,
           json_get_integer(report, "positions", 0));
    const json_object *difference = json_get_object(report, "first_difference");
    if (difference)
        printf("first difference: position %" PRId64 " (%s), layer %" PRId64
               ", op %s; error %.3g, tolerance %.3g\n",
               json_get_integer(difference, "position", 0),
               json_get_string(difference, "phase", ""), json_get_integer(difference, "layer", 0),
               json_get_string(difference, "op", ""), json_get_number(difference, "error", 0),
               json_get_number(difference, "tolerance", 0));
    printf("largest error in an op: %.3g (tolerance %.3g)\n",
           json_get_number(report, "largest_error", 0), json_get_number(report, "tolerance", 0));
    printf("largest error in the logits: %.3g (tolerance %.3g)\n",
           json_get_number(report, "largest_logit_error", 0),
           json_get_number(report, "logit_tolerance", 0));
    printf("same top token at %" PRId64 " positions\n",
           json_get_integer(report, "same_top_token", 0));
    print_design(report);
}

typedef struct verify_settings {
    const char *prompt;
    bool json;
    bool *is_inconclusive; /* a result: why the command failed */
} verify_settings;

static lathe_status judge(const char *text, const verify_settings *settings, lathe_error *error) {
    json_object *report;
    TRY(json_parse_text(text, strlen(text), &report, error));
    bool agree = json_get_bool(report, "agree", false);
    *settings->is_inconclusive = is_inconclusive(report);
    if (settings->json)
        puts(text);
    else
        print_verdict(report, agree);
    json_object_put(report);
    if (agree) return LATHE_OK;
    if (*settings->is_inconclusive)
        return FAIL(error, LATHE_ERROR_DEVICE,
                    "inconclusive: every op is within its bound, but this model magnifies rounding "
                    "too much to judge the logits; verify another model, or this one with float "
                    "weights and --kv-type f16");
    return FAIL(error, LATHE_ERROR_DEVICE, "the results differ; do not rely on this device");
}

static lathe_status tokenize_prompt(const char *path, const char *prompt, lathe_token **tokens,
                                    size_t *count, lathe_error *error) {
    lathe_tokenizer *tokenizer;
    TRY(lathe_tokenizer_open(path, &tokenizer, error));
    lathe_status status =
        lathe_tokenize(tokenizer, prompt, strlen(prompt),
                       LATHE_TOKENIZE_CONTROL | LATHE_TOKENIZE_FRAME, tokens, count, error);
    lathe_tokenizer_free(tokenizer);
    return status;
}

static lathe_status verify(cli_model *model, char **operands, const void *context,
                           lathe_error *error) {
    (void)operands;
    const verify_settings *settings = context;
    const char *path = model->stored.files->path;
    if (model->stored.files->adapter)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s has a LoRA adapter, which verify does not check; give its base model",
                    model->stored.name);
    lathe_token *tokens = NULL;
    size_t count = 0;
    if (settings->prompt) TRY(tokenize_prompt(path, settings->prompt, &tokens, &count, error));
    char *report = NULL;
    lathe_status status = lathe_verify(path, &model->options, tokens, count, &report, error);
    if (status == LATHE_OK) status = judge(report, settings, error);
    lathe_free(report);
    lathe_free(tokens);
    return status;
}

int command_verify(int argc, char **argv) {
    bool was_inconclusive = false;
    verify_settings settings = {.is_inconclusive = &was_inconclusive};
    const cli_option options[] = {
        {"prompt", "TEXT", "the text to run (default: a built-in one)", .text = &settings.prompt},
        {"json", NULL, "print a JSON object", .flag = &settings.json},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "MODEL",
        .summary = "Runs --device and the plain CPU path side by side, position by position, and\n"
                   "names the first position, layer and op that differ. Exits with 1 if one does,\n"
                   "and with 3 if the model magnifies rounding too much to tell.",
        .options = options,
    };
    int exit_status = cli_model_command(syntax, argc, argv, verify, &settings);
    return was_inconclusive ? EXIT_INCONCLUSIVE : exit_status;
}
