/* A back end that computes nothing and says what a script tells it to, loaded as the CUDA plug-in
 * is. All that lies between a step's logits and a client is then the real thing.
 *
 * The file that SCRIPT_FILE names is read at every step. It holds 32-bit integers: pairs of a cue
 * and a reply, each a count and then that many tokens. The first pair whose cue occurs in the
 * sequence applies, and the likeliest token is the one that carries its reply on. A negative one
 * fails the step. While the file SCRIPT_PAUSE exists, no step ends that starts at or beyond
 * the position given by that file's length. A sequence that reaches the end
 * of its reply is saved to SCRIPT_TRANSCRIPT. SCRIPT_ROOM, if set, is the number of models that the
 * device has memory for. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "plan/backend.h"
#include "plan/sampling.h"

enum { SCRIPT_WORDS = 1 << 16 };

struct runner {
    int32_t vocabulary;
    lathe_token *cache;    /* [blocks][KV_BLOCK_TOKENS]: each position's token */
    lathe_token *sequence; /* [context] */
    lathe_token *sampled;  /* [max_outputs], by the last step */
    float *logits;         /* [3][vocabulary], with the sampler's scratch */
    const step *submitted;
    int32_t script[SCRIPT_WORDS];
    size_t script_words;
};

static atomic_int loaded;

static void read_script(runner *r) {
    const char *path = getenv("SCRIPT_FILE");
    FILE *file = path ? fopen(path, "rb") : NULL;
    r->script_words = file ? fread(r->script, sizeof *r->script, SCRIPT_WORDS, file) : 0;
    if (file) fclose(file);
}

static void save_transcript(const runner *r, int32_t length) {
    const char *path = getenv("SCRIPT_TRANSCRIPT");
    FILE *file = path ? fopen(path, "wb") : NULL;
    if (!file) return;
    fwrite(r->sequence, sizeof *r->sequence, (size_t)length, file);
    fclose(file);
}

static bool occurs(const lathe_token *cue, int32_t count, const lathe_token *in, int32_t length) {
    for (int32_t at = 0; at + count <= length; at++)
        if (!count || (in[at] == *cue && !memcmp(in + at, cue, (size_t)count * sizeof *cue)))
            return true;
    return false;
}

/* What follows the first `length` tokens of r->sequence. */
static lathe_token next_token(const runner *r, int32_t length) {
    for (const int32_t *cue = r->script; cue < r->script + r->script_words;) {
        const int32_t *reply = cue + 1 + *cue;
        if (occurs(cue + 1, *cue, r->sequence, length)) {
            int32_t said = *reply - 1 < length ? *reply - 1 : length;
            while (memcmp(r->sequence + length - said, reply + 1, (size_t)said * sizeof *reply) !=
                   0)
                said--;
            if (said == *reply - 1) save_transcript(r, length);
            return reply[1 + said];
        }
        cue = reply + 1 + *reply;
    }
    return '?';
}

static lathe_token *slot_of(const runner *r, const step_sequence *s, int32_t position) {
    return &r->cache[(size_t)s->blocks[position / KV_BLOCK_TOKENS] * KV_BLOCK_TOKENS +
                     (size_t)(position % KV_BLOCK_TOKENS)];
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    (void)error;
    r->submitted = s;
    return LATHE_OK;
}

static bool is_paused(const step *s) {
    const char *path = getenv("SCRIPT_PAUSE");
    struct stat file;
    return path && !stat(path, &file) && s->sequences->position >= file.st_size;
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    const step *s = r->submitted;
    while (is_paused(s)) usleep(10000);
    read_script(r);
    int32_t row = 0, output = 0;
    for (const step_sequence *each = s->sequences; each < s->sequences + s->sequence_count;
         each++) {
        for (int32_t p = 0; p < each->position; p++) r->sequence[p] = *slot_of(r, each, p);
        for (int32_t p = each->position; p < each->position + each->token_count; p++, row++) {
            lathe_token token = s->tokens[row];
            r->sequence[p] = *slot_of(r, each, p) = token < 0 ? r->sampled[-1 - token] : token;
            for (; output < s->output_count && s->outputs[output].row == row; output++) {
                lathe_token next = next_token(r, p + 1);
                if (next < 0) return FAIL(error, LATHE_ERROR_DEVICE, "the script says to fail");
                memset(r->logits, 0, (size_t)r->vocabulary * sizeof *r->logits);
                r->logits[next] = 100;
                sample_row(&s->outputs[output], r->logits, r->vocabulary, r->logits + r->vocabulary,
                           &results[output]);
            }
        }
    }
    for (int32_t i = 0; i < s->output_count; i++) r->sampled[i] = results[i].token;
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    (void)kind, (void)error;
    memcpy(r->cache + (size_t)to * KV_BLOCK_TOKENS, r->cache + (size_t)from * KV_BLOCK_TOKENS,
           KV_BLOCK_TOKENS * sizeof *r->cache);
    return LATHE_OK;
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    const char *held = getenv("SCRIPT_HOLD_LOAD"); /* for as long as that file exists */
    while (held && !stat(held, &(struct stat){0}))
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    const char *room = getenv("SCRIPT_ROOM");
    if (room && loaded >= strtol(room, NULL, 10))
        return FAIL(error, LATHE_ERROR_MEMORY, "the scripted device is full");
    runner *r = calloc(1, sizeof *r);
    if (!r) abort();
    r->vocabulary = p->ops[p->logits].width;
    r->cache = calloc((size_t)options->blocks * KV_BLOCK_TOKENS, sizeof *r->cache);
    r->sequence = calloc((size_t)options->context, sizeof *r->sequence);
    r->sampled = calloc((size_t)options->max_outputs, sizeof *r->sampled);
    r->logits = calloc(3 * (size_t)r->vocabulary, sizeof *r->logits);
    if (!r->cache || !r->sequence || !r->sampled || !r->logits) abort();
    *info = (runner_info){.device = "scripted",
                          .threads = 1,
                          .blocks = options->blocks,
                          .block_bytes = KV_BLOCK_TOKENS * sizeof *r->cache};
    *out = r;
    loaded++;
    return LATHE_OK;
}

static void free_runner(runner *r) {
    loaded--;
    free(r->cache);
    free(r->sequence);
    free(r->sampled);
    free(r->logits);
    free(r);
}

const backend *lathe_backend(int version);
const backend *lathe_backend(int version) {
    static const backend SCRIPTED = {.name = "scripted",
                                     .prepare = prepare,
                                     .free = free_runner,
                                     .submit = submit,
                                     .wait = wait_for_step,
                                     .copy_block = copy_block};
    return version == BACKEND_VERSION ? &SCRIPTED : NULL;
}
