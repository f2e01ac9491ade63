#include "fake_backend.h"

#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "byte_model.h"
#include "plan/sampling.h"

struct fake_controls fake;

struct runner {
    runner_options options;
    uint64_t *cache; /* [blocks][KV_BLOCK_TOKENS] */
    const step *submitted;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int steps_allowed = -1;
static bool is_held;

static void set_allowance(int count, bool wait) {
    pthread_mutex_lock(&lock);
    steps_allowed = count;
    pthread_cond_broadcast(&changed);
    while (wait && !(is_held && steps_allowed == 0)) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

void fake_allow_steps(int count) { set_allowance(count, count >= 0); }
void fake_hold(void) { set_allowance(0, false); }

static void wait_for_allowance(void) {
    pthread_mutex_lock(&lock);
    is_held = true;
    pthread_cond_broadcast(&changed);
    while (steps_allowed == 0) pthread_cond_wait(&changed, &lock);
    is_held = false;
    if (steps_allowed > 0) steps_allowed--;
    pthread_mutex_unlock(&lock);
}

static uint64_t mix(uint64_t state, uint64_t value) {
    state = (state ^ value) * 0x9e3779b97f4a7c15U + 1;
    return state ^ state >> 29;
}

/* Only ASCII is likely, so that replies are text, and run to their full length. */
static void fill_row(uint64_t state, int32_t position, float *logits, float *hidden) {
    for (int32_t i = 0; logits && i < BYTE_MODEL_VOCABULARY; i++)
        logits[i] = i > ' ' && i <= '~' ? 8 * sampling_uniform(state, i) - 4 : -40;
    for (int32_t i = 0; hidden && i < BYTE_MODEL_WIDTH; i++) hidden[i] = sampling_uniform(state, i);
    if (!logits || !fake.script) return;
    bool is_over = (size_t)position + 1 >= strlen(fake.script);
    logits[is_over ? BYTE_MODEL_STOP : (uint8_t)fake.script[position + 1]] = 100;
}

void fake_expect(const lathe_token *tokens, int32_t count, float *logits, float *hidden) {
    uint64_t state = 0;
    for (int32_t i = 0; i < count; i++) state = mix(state, mix(state + 1, (uint64_t)tokens[i]));
    fill_row(state, count - 1, logits, hidden);
}

static uint64_t *slot_of(const runner *r, const step_sequence *s, int32_t position) {
    int32_t block = s->blocks[position / KV_BLOCK_TOKENS];
    assert(block >= 0 && block < r->options.blocks && position < r->options.context);
    return &r->cache[block * KV_BLOCK_TOKENS + position % KV_BLOCK_TOKENS];
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    assert(!r->submitted && s->token_count > 0 && s->token_count <= r->options.max_tokens);
    assert(s->sequence_count <= r->options.max_sequences);
    assert(s->output_count <= r->options.max_outputs);
    wait_for_allowance();
    for (int32_t i = 0; i < s->token_count; i++)
        if (s->tokens[i] == FAKE_ERROR_TOKEN)
            return FAIL(error, LATHE_ERROR_DEVICE, "the fake device failed");
    r->submitted = s;
    fake.steps++;
    fake.tokens += s->token_count;
    return LATHE_OK;
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    const step *s = r->submitted;
    float logits[BYTE_MODEL_VOCABULARY];
    float scratch[2 * BYTE_MODEL_VOCABULARY];
    int32_t row = 0;
    int32_t output = 0;
    for (const step_sequence *each = s->sequences; each < s->sequences + s->sequence_count;
         each++) {
        uint64_t state = 0;
        for (int32_t p = 0; p < each->position; p++) state = mix(state, *slot_of(r, each, p));
        for (int32_t p = each->position; p < each->position + each->token_count; p++, row++) {
            *slot_of(r, each, p) = mix(state + 1, (uint64_t)s->tokens[row]);
            state = mix(state, *slot_of(r, each, p));
            for (; output < s->output_count && s->outputs[output].row == row; output++) {
                fill_row(state, p, logits, s->outputs[output].hidden);
                if (s->tokens[row] == FAKE_NAN_TOKEN) logits[0] = NAN;
                sample_row(&s->outputs[output], logits, BYTE_MODEL_VOCABULARY, scratch,
                           &results[output]);
            }
        }
    }
    assert(row == s->token_count && output == s->output_count);
    r->submitted = NULL;
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    (void)kind;
    assert(from != to && !r->submitted);
    if (fake.fail_copies) return FAIL(error, LATHE_ERROR_DEVICE, "the fake copy failed");
    memcpy(r->cache + to * KV_BLOCK_TOKENS, r->cache + from * KV_BLOCK_TOKENS,
           KV_BLOCK_TOKENS * sizeof *r->cache);
    fake.copies++;
    return LATHE_OK;
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    (void)p, (void)error;
    fake = (struct fake_controls){0};
    fake_allow_steps(-1);
    runner *r = malloc(sizeof *r);
    uint64_t *cache = calloc((size_t)options->blocks * KV_BLOCK_TOKENS, sizeof *cache);
    if (!r || !cache) abort();
    *r = (runner){*options, cache, NULL};
    *info = (runner_info){.device = "fake",
                          .threads = 1,
                          .blocks = options->blocks,
                          .block_bytes = KV_BLOCK_TOKENS * sizeof *cache};
    *out = r;
    return LATHE_OK;
}

static void free_runner(runner *r) {
    free(r->cache);
    free(r);
}

const backend fake_backend = {.name = "fake",
                              .prepare = prepare,
                              .free = free_runner,
                              .submit = submit,
                              .wait = wait_for_step,
                              .copy_block = copy_block};
