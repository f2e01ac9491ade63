/* Fails each allocation in turn, in loading models and in answering requests.
 *
 *     fail_allocations RANKS REQUESTS MODEL...
 *
 * Of the allocations that one call stack makes, the first RANKS are failed. Each run must say that
 * memory ran out, or else give what it gives unharmed. The sanitizer finds what leaks. */
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <string.h>

#include "base/error.h"
#include "server/problem.h"
#include "support/failures.h"
#include "support/fuzz.h"
#include "support/in_process.h"
#include "text/reply/reply.h"

/* What a run came to, as text that can be compared. */
typedef struct outcome {
    bool is_out_of_memory;
    char text[1 << 15];
} outcome;

typedef void task(const char *argument, outcome *result);

static int failed_count, wrong_count;

/* Where the system refuses a mapping or a thread, the message quotes it. */
static bool tells_of_memory(const outcome *result) {
    return result->is_out_of_memory || strstr(result->text, strerror(ENOMEM)) ||
           strstr(result->text, strerror(EAGAIN));
}

static void fail_in_turn(task *run, const char *argument, const outcome *expected) {
    static outcome result;
    for (;;) {
        failures_arm();
        run(argument, &result);
        bool has_failed = failures_disarm();
        if (!(has_failed && tells_of_memory(&result)) && strcmp(result.text, expected->text) != 0) {
            fprintf(stderr, "%.80s gave\n%.600s\nwhen this failed:\n", argument, result.text);
            failures_print_last();
            wrong_count++;
        }
        if (!has_failed) return;
        failed_count++;
    }
}

/* ---- The library ---- */

static void report(lathe_status status, const lathe_error *error, outcome *result) {
    result->is_out_of_memory = status == LATHE_ERROR_MEMORY;
    if (!fuzz_succeeded(status, error))
        snprintf(result->text, sizeof result->text, "status %d: %s", status, error->message);
}

static lathe_status describe_use(lathe_model *model, outcome *result, lathe_error *error) {
    const char *chat = "{\"messages\": [{\"role\": \"user\", \"content\": \"ab b <think>\"}]}";
    lathe_token *tokens;
    size_t count;
    static float logits[1024];
    REQUIRE(lathe_model_describe(model)->vocabulary <= 1024);
    lathe_status status =
        lathe_chat_prompt(lathe_model_tokenizer(model), chat, &tokens, &count, error);
    if (status != LATHE_OK) return status;
    status = lathe_logits(model, tokens, count, count - 1, logits, error);
    snprintf(result->text, sizeof result->text, "%zu tokens, then %a", count, logits[1]);
    lathe_free(tokens);
    return status;
}

static const lathe_model_options OPTIONS = {.size = sizeof OPTIONS,
                                            .device = "cpu",
                                            .threads = 2,
                                            .context = 64,
                                            .kv_tokens = 128,
                                            .max_running = 2};

static void load(const char *path, outcome *result) {
    lathe_error error;
    lathe_model *model;
    lathe_status status = lathe_model_load(path, &OPTIONS, &model, &error);
    if (status == LATHE_OK) status = describe_use(model, result, &error);
    report(status, &error, result);
    lathe_model_free(model);
}

static void inspect(const char *path, outcome *result) {
    lathe_error error;
    char *json = NULL;
    lathe_status status = lathe_inspect(path, &OPTIONS, 0, &json, &error);
    snprintf(result->text, sizeof result->text, "%s", json ? json : "");
    report(status, &error, result);
    lathe_free(json);
}

static void try_task(const char *argument, task *run) {
    static outcome expected;
    run(argument, &expected);
    if (strncmp(expected.text, "status", 6) == 0) fprintf(stderr, "%s\n", expected.text);
    REQUIRE(strncmp(expected.text, "status", 6) != 0);
    fail_in_turn(run, argument, &expected);
}

/* ---- Calls that a model makes unasked, which random weights never do ---- */

static lathe_status follow(reply *r, const char *text, outcome *result, lathe_error *error) {
    for (const char *at = text; *at; at++) TRY(reply_push(r, *at, error));
    TRY(reply_finish(r, true, error));
    const reply_output *said = &r->parser.output;
    snprintf(result->text, sizeof result->text, "%s|%s|%s", said->reasoning.data,
             said->answer.data ? said->answer.data : "",
             said->call_text.data ? said->call_text.data : "");
    return LATHE_OK;
}

static lathe_tokenizer *tokenizer;

static void parse_reply(const char *text, outcome *result) {
    lathe_request asked = {.chat =
                               "{\"tools\": [{\"function\": {\"name\": \"f\", \"parameters\": "
                               "{\"properties\": {\"n\": {}, \"s\": {\"type\": \"string\"}}}}}]}"};
    lathe_error error;
    reply_language *language;
    reply_rules *rules = NULL;
    lathe_status status =
        reply_language_create(tokenizer, FUZZ_MASK_WORDS * 32, "qwen-xml", &language, &error);
    if (status == LATHE_OK) status = reply_rules_create(language, &asked, &rules, &error);
    reply *r = rules ? reply_create(rules, &(text_decoder){.tokenizer = tokenizer}) : NULL;
    if (rules) status = r ? follow(r, text, result, &error) : FAIL_MEMORY(&error);
    report(status, &error, result);
    reply_free(r);
    reply_rules_free(rules);
    reply_language_free(language);
}

static void try_replies(void) {
    REQUIRE(lathe_tokenizer_open(fuzz_chat_model(), &tokenizer, NULL) == LATHE_OK);
    try_task("<think>r</think>\n\nA\n<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n"
             "<parameter=n>\n[12]\n</parameter>\n</function>\n</tool_call>",
             parse_reply);
    try_task("<think>r<tool_call>\n<function=f>\n</function>\n</tool_call>", parse_reply);
    lathe_tokenizer_free(tokenizer);
}

/* ---- The server ---- */

/* Without what differs from run to run: ids, times and counts of cached tokens. */
static void copy_steady_text(const char *body, outcome *result) {
    size_t length = 0;
    for (const char *at = body; *at && length + 1 < sizeof result->text; at++) {
        if (strncmp(at, "id\":\"", 5) == 0) at = strchr(at + 5, '"');
        if (!isdigit((uint8_t)*at)) result->text[length++] = *at;
    }
    result->text[length] = '\0';
}

/* The model is loaded afresh for each run, so that no cache hides an allocation. */
static void request(const char *line, outcome *result) {
    answer got = in_process_call(line, strlen(line), INT_MAX);
    REQUIRE(in_process_is_idle());
    /* With no memory for its reply, the server closes the connection. */
    result->is_out_of_memory = got.body.failed || got.status == STATUS_UNAVAILABLE;
    copy_steady_text(got.body.data ? got.body.data : "", result);
    if (got.status != STATUS_OK)
        snprintf(result->text, 800, "status %d: %s", got.status, got.problem);
    buffer_free(&got.body);
    in_process_unload();
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 3);
    setenv("LATHE_CPU", "plain", 0);
    failures_reset((int)strtol(argv[1], NULL, 10));
    for (int i = 3; i < argc; i++) {
        try_task(argv[i], load);
        try_task(argv[i], inspect);
    }
    try_replies();
    in_process_start(fuzz_chat_model());
    FILE *requests = fopen(argv[2], "r");
    REQUIRE(requests);
    for (char line[4096]; fgets(line, sizeof line, requests);) try_task(line, request);
    fclose(requests);
    in_process_stop();
    printf("%d allocations failed, %d mishandled\n", failed_count, wrong_count);
    return wrong_count > 0;
}
