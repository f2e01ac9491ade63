/* lathe verify: a device against the plain CPU path. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "cli/cli.h"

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
    printf("%s %s the plain CPU path over %" PRId64 " positions\n",
           json_get_string(report, "device", ""), agree ? "agrees with" : "differs from",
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

static lathe_status judge(const char *text, bool json, lathe_error *error) {
    json_object *report;
    TRY(json_parse_text(text, strlen(text), &report, error));
    bool agree = json_get_bool(report, "agree", false);
    if (json)
        puts(text);
    else
        print_verdict(report, agree);
    json_object_put(report);
    if (agree) return LATHE_OK;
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

int command_verify(int argc, char **argv) {
    cli_model_flags flags = {0};
    const char *prompt = NULL;
    bool json = false;
    const cli_option options[] = {
        {"prompt", "TEXT", "the text to run (default: a built-in one)", .text = &prompt},
        {"json", NULL, "print a JSON object", .flag = &json},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "MODEL",
        .summary = "Runs --device and the plain CPU path side by side, position by position, and\n"
                   "names the first position, layer and op that differ. Fails if one does.",
        .fewest_operands = 1,
        .most_operands = 1,
        .options = options,
        .model_flags = &flags,
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    lathe_error error;
    cli_model model = {0};
    lathe_token *tokens = NULL;
    size_t count = 0;
    char *report = NULL;
    lathe_status status = cli_model_find(&model, arguments.operands[0], false, &flags, &error);
    if (status == LATHE_OK && prompt)
        status = tokenize_prompt(model.stored.path, prompt, &tokens, &count, &error);
    if (status == LATHE_OK)
        status = lathe_verify(model.stored.path, &model.options, tokens, count, &report, &error);
    if (status == LATHE_OK) status = judge(report, json, &error);
    lathe_free(report);
    lathe_free(tokens);
    cli_model_free(&model);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}
