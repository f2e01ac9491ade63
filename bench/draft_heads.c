/* Times generation on the CPU with a draft head and without, with the head's acceptance scripted.
 * Every step is really run, and the engine chooses how many tokens to draft.
 *
 *     draft_heads MODEL [HEAD [TEXT [ACCEPTANCE [TOKENS [ROUNDS]]]]]
 *
 * HEAD is "-" for the one in the model's file. TEXT is a file of token ids, which the prompts and
 * replies then follow; with "-", random weights give tokens from all over the vocabulary. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/cpu.h"
#include "base/common.h"
#include "scripted_drafts.h"

enum { PROMPT_TOKENS = 64, WARM_UP_TOKENS = 24 };

static const char *path_at(int argc, char **argv, int index) {
    return index < argc && strcmp(argv[index], "-") != 0 ? argv[index] : NULL;
}

/* The file's next `count` ids, whatever lies between them. */
static bool read_text(FILE *file, lathe_token *text, int32_t count, int32_t vocabulary) {
    for (int32_t i = 0; i < count; i++) {
        int byte = 0;
        while (byte != EOF && !isdigit(byte)) byte = getc(file);
        if (byte == EOF) return false;
        for (text[i] = 0; isdigit(byte); byte = getc(file))
            text[i] = (text[i] * 10 + byte - '0') % vocabulary;
    }
    return true;
}

static double argument(int argc, char **argv, int index, double otherwise) {
    return index < argc ? strtod(argv[index], NULL) : otherwise;
}

static double rate_of(const scripted_reply *reply) {
    return (double)(reply->end.generated_tokens - 1) / reply->end.generation_seconds;
}

static void print_steps(void) {
    double one = draft_script.seconds[1] / (double)draft_script.timed_steps[1];
    for (size_t rows = 0; rows < COUNT_OF(draft_script.seconds); rows++) {
        if (!draft_script.timed_steps[rows]) continue;
        double seconds = draft_script.seconds[rows] / (double)draft_script.timed_steps[rows];
        if (rows)
            printf("a step of %2zu rows:", rows);
        else
            printf("a step of the head:");
        printf(" %6.2f ms, %.2fx one row (%lld steps)\n", seconds * 1e3, seconds / one,
               (long long)draft_script.timed_steps[rows]);
    }
}

int main(int argc, char **argv) {
    int32_t tokens = (int32_t)argument(argc, argv, 5, 256);
    if (argc < 2 || tokens < 2 || tokens > SCRIPT_TOKENS) {
        fprintf(stderr, "usage: draft_heads MODEL [HEAD [TEXT [ACCEPTANCE [TOKENS [ROUNDS]]]]]\n");
        return 2;
    }
    draft_script.real = &cpu_backend;
    draft_script.misses_off_shortlist = true;
    draft_script.acceptance = argument(argc, argv, 4, 0.7);
    lathe_model_options options = {
        .context = 1024, .max_running = 1, .checkpoint_bytes = -1, .no_draft_head = true};
    lathe_model *plain = draft_script_load(argv[1], options);
    options.no_draft_head = false;
    options.draft = path_at(argc, argv, 2);
    lathe_model *headed = draft_script_load(argv[1], options);

    static scripted_reply without, with;
    static lathe_token text[PROMPT_TOKENS + SCRIPT_TOKENS];
    const char *text_path = path_at(argc, argv, 3);
    FILE *file = text_path ? fopen(text_path, "r") : NULL;
    if (text_path) draft_script.text = text;
    bool is_same = true;
    /* Round 0 is short and not counted: it touches the memory of the caches and states. */
    for (int round = 0; round <= (int)argument(argc, argv, 6, 3); round++) {
        for (int i = 0; i < PROMPT_TOKENS; i++) text[i] = (round + 7 * i) % 90;
        int32_t vocabulary = lathe_model_describe(plain)->vocabulary;
        if (text_path && !(file && read_text(file, text, PROMPT_TOKENS + tokens, vocabulary))) {
            fprintf(stderr, "cannot read enough token ids from %s\n", text_path);
            exit(1);
        }
        lathe_request request;
        lathe_request_init(plain, &request, sizeof request);
        request.prompt = text;
        request.prompt_count = PROMPT_TOKENS;
        request.max_tokens = round ? tokens : min64(tokens, WARM_UP_TOKENS);
        request.temperature = 0;
        request.seed = 1 + (uint64_t)round;
        draft_script_run(plain, request, &without);
        draft_script_run(headed, request, &with);
        is_same &= memcmp(with.tokens, without.tokens, sizeof with.tokens) == 0;
        if (round == 0) {
            memset(draft_script.seconds, 0, sizeof draft_script.seconds);
            memset(draft_script.timed_steps, 0, sizeof draft_script.timed_steps);
            continue;
        }
        printf("%.1f tokens/s without, %.1f with: %.2fx; %lld of %lld draft tokens accepted\n",
               rate_of(&without), rate_of(&with), rate_of(&with) / rate_of(&without),
               (long long)with.end.accepted_tokens, (long long)with.end.drafted_tokens);
    }
    if (file) fclose(file);
    print_steps();
    if (!is_same) fprintf(stderr, "the head changed a reply\n");
    lathe_model_free(headed);
    lathe_model_free(plain);
    return !is_same;
}
