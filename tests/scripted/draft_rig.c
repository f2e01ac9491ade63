/* Runs a few requests without a draft head and then with one, 70% of whose tokens are made right,
 * and prints what happened as lines of JSON, for test_draft_heads.py.
 *
 *     draft_rig MODEL HEAD DEVICE CPU_LAYERS
 *
 * HEAD is "-" for the model's own. DEVICE is "cpu", "reference" or the path of a plug-in. */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/cpu.h"
#include "plan/reference.h"
#include "scripted_drafts.h"

enum { FIRST_PROMPT = 45, REPLY = 30, BRANCH = 37 };

static int32_t vocabulary;
static bool has_head;

static void print_draft(int32_t depth, int32_t position, lathe_token token, const float *logits) {
    printf("{\"depth\": %d, \"position\": %d, \"token\": %d, \"logits\": [", depth, position,
           token);
    for (int32_t i = 0; i < vocabulary; i++)
        printf("%s%.7g", i ? ", " : "", fmaxf(logits[i], -1e30F));
    puts("]}");
}

static void print_list(const char *name, const lathe_token *tokens, int32_t count) {
    printf("\"%s\": [", name);
    for (int32_t i = 0; i < count; i++) printf("%s%d", i ? ", " : "", tokens[i]);
    printf("], ");
}

/* Leaves the first choice's tokens after the prompt's. */
static void converse(lathe_model *model, lathe_token *tokens, int32_t count, int32_t choices) {
    static scripted_reply reply;
    lathe_request request;
    lathe_request_init(model, &request, sizeof request);
    request.prompt = tokens;
    request.prompt_count = (size_t)count;
    request.max_tokens = REPLY;
    request.choices = choices;
    request.temperature = 1;
    request.seed = (uint64_t)count;
    request.logprobs = true;
    draft_script.watch = choices == 1 ? print_draft : NULL;
    int64_t rows_before = draft_script.model_rows;
    draft_script_run(model, request, &reply);
    memcpy(tokens + count, reply.tokens[0], REPLY * sizeof *tokens);

    printf("{\"has_head\": %d, ", has_head);
    print_list("tokens", tokens, count + REPLY);
    printf("\"replies\": [");
    for (int32_t i = 0; i < choices * REPLY; i++)
        printf("%s[%d, %.9g]", i ? ", " : "", reply.tokens[i / REPLY][i % REPLY],
               reply.logprobs[i / REPLY][i % REPLY]);
    printf("], \"rows\": %lld, \"cached\": %lld, \"drafted\": %lld, \"accepted\": %lld, "
           "\"weight_bytes\": %llu}\n",
           (long long)(draft_script.model_rows - rows_before), (long long)reply.end.cached_tokens,
           (long long)reply.end.drafted_tokens, (long long)reply.end.accepted_tokens,
           (unsigned long long)lathe_model_describe(model)->weight_bytes);
}

/* A chat's two turns, and then several replies at once to a prompt that branches off it. */
static void run_all(const char *path, lathe_model_options options) {
    lathe_model *model = draft_script_load(path, options);
    vocabulary = lathe_model_describe(model)->vocabulary;
    lathe_token tokens[SCRIPT_TOKENS];
    for (int32_t i = 0; i < SCRIPT_TOKENS; i++) tokens[i] = 3 + i * 37 % 251;
    converse(model, tokens, FIRST_PROMPT, 1);
    converse(model, tokens, FIRST_PROMPT + REPLY + 5, 1);
    tokens[BRANCH]++;
    converse(model, tokens, BRANCH + 4, SCRIPT_CHOICES);
    lathe_model_free(model);
}

static const backend *find_backend(const char *name) {
    if (strcmp(name, "cpu") == 0) return &cpu_backend;
    if (strcmp(name, "reference") == 0) return &reference_backend;
    void *plugin = dlopen(name, RTLD_NOW);
    const backend *(*entry)(int) = NULL;
    if (plugin) *(void **)&entry = dlsym(plugin, "lathe_backend");
    return entry ? entry(BACKEND_VERSION) : NULL;
}

int main(int argc, char **argv) {
    draft_script.real = argc == 5 ? find_backend(argv[3]) : NULL;
    if (!draft_script.real) return 2;
    draft_script.acceptance = 0.7;
    draft_script.has_fake_clock = true;
    lathe_model_options options = {.threads = 1,
                                   .context = 256,
                                   .max_running = SCRIPT_CHOICES,
                                   .cpu_layers = (int32_t)strtol(argv[4], NULL, 10),
                                   .no_draft_head = true};
    run_all(argv[1], options);
    has_head = true;
    options.no_draft_head = false;
    options.draft = strcmp(argv[2], "-") == 0 ? NULL : argv[2];
    run_all(argv[1], options);
    return 0;
}
