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
bool fake_runs_ahead;
int32_t fake_exact_tokens;

struct runner {
    runner_options options;
    const plan *plan;
    int64_t counts[CACHE_KIND_COUNT];
    uint64_t *caches[CACHE_KIND_COUNT]; /* [count][KV_BLOCK_TOKENS]; a state uses one entry */
    const step *submitted;
    uint64_t foreseen; /* the step_name of the next, if the last said that it goes on; or 0 */
};

static const runner *latest;

static bool is_draft(const runner *r) { return r != latest; }

double fake_seconds(void) { return 1e-6 * (double)fake.ticks; }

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
    if (!logits || !fake.script || (fake.slip_one_in && state % fake.slip_one_in == 0)) return;
    bool is_over = (size_t)position + 1 >= strlen(fake.script);
    logits[is_over ? BYTE_MODEL_STOP : (uint8_t)fake.script[position + 1]] = 100;
}

void fake_expect(const lathe_token *tokens, int32_t count, float *logits, float *hidden) {
    uint64_t state = 0;
    for (int32_t i = 0; i < count; i++) state = mix(state, mix(state + 1, (uint64_t)tokens[i]));
    fill_row(state, count - 1, logits, hidden);
}

static uint64_t *block_of(const runner *r, cache_kind kind, int32_t id) {
    assert(id >= 0 && id < r->counts[kind]);
    if (!is_draft(r) && id > fake.highest_ids[kind]) fake.highest_ids[kind] = id;
    return r->caches[kind] + (int64_t)id * KV_BLOCK_TOKENS;
}

static uint64_t *slot_of(const runner *r, cache_kind kind, const step_sequence *s,
                         int32_t position) {
    assert(position < r->options.context);
    const int32_t *table = kind == CACHE_WINDOW ? s->window_blocks : s->blocks;
    return block_of(r, kind, table[position / KV_BLOCK_TOKENS]) + position % KV_BLOCK_TOKENS;
}

/* The hash of all that precedes the sequence's new tokens, on which its caches must agree. */
static uint64_t recall(const runner *r, const step_sequence *s) {
    uint64_t state = 0;
    for (int32_t p = 0; p < s->position; p++) {
        uint64_t cached = *slot_of(r, CACHE_FULL, s, p);
        assert(p <= s->position - r->plan->window || *slot_of(r, CACHE_WINDOW, s, p) == cached);
        state = mix(state, cached);
    }
    assert(!r->plan->is_recurrent || s->position == 0 ||
           *block_of(r, CACHE_STATE, s->state_from) == state);
    return state;
}

static void answer(const runner *r, const step_output *output, uint64_t state, int32_t position,
                   step_result *result) {
    float logits[BYTE_MODEL_VOCABULARY];
    float scratch[2 * BYTE_MODEL_VOCABULARY];
    bool errs =
        is_draft(r) && fake.draft_error_one_in && (state >> 20) % fake.draft_error_one_in == 0;
    fill_row(state + errs, position, logits, output->hidden);
    if (r->submitted->tokens[output->row] == FAKE_NAN_TOKEN) logits[0] = NAN;
    sample_row(output, logits, BYTE_MODEL_VOCABULARY, scratch, result);
}

/* A hash of where the step's sequences would be, `later` tokens on. */
static uint64_t step_name(const runner *r, const step *s, int32_t later) {
    uint64_t name = (uint64_t)s->token_count;
    for (const step_sequence *each = s->sequences; each < s->sequences + s->sequence_count; each++)
        name = mix(mix(name, (uint64_t)each->position + later),
                   (uintptr_t)slot_of(r, CACHE_FULL, each, each->position + later));
    return name;
}

/* Writes where a step that ran ahead would, so that a block that is not the sequence's shows. */
static void go_on(runner *r, const step *s) {
    assert(s->token_count == s->sequence_count && s->output_count == s->sequence_count);
    for (int32_t i = 0; i < s->sequence_count; i++) {
        const step_sequence *each = &s->sequences[i];
        assert(s->outputs[i].sample && each->state_from == each->state_to);
        *slot_of(r, CACHE_FULL, each, each->position + 1) = 0;
        if (r->plan->window) *slot_of(r, CACHE_WINDOW, each, each->position + 1) = 0;
    }
    r->foreseen = step_name(r, s, 1);
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    assert(!r->submitted && s->token_count > 0 && s->token_count <= r->options.max_tokens);
    assert(s->sequence_count <= r->options.max_sequences);
    assert(s->output_count <= r->options.max_outputs);
    if (is_draft(r)) {
        if (fake.fail_draft) return FAIL(error, LATHE_ERROR_DEVICE, "the fake device failed");
        r->submitted = s;
        fake.draft_tokens += s->token_count;
        fake.ticks += fake.draft_step_ticks;
        return LATHE_OK;
    }
    wait_for_allowance();
    for (int32_t i = 0; i < s->token_count; i++)
        if (s->tokens[i] == FAKE_ERROR_TOKEN)
            return FAIL(error, LATHE_ERROR_DEVICE, "the fake device failed");
    r->submitted = s;
    fake.steps++;
    if (r->foreseen)
        ++*(r->foreseen == step_name(r, s, 0) ? &fake.steps_ahead : &fake.steps_dropped);
    r->foreseen = 0;
    fake.tokens += s->token_count;
    fake.ticks += fake.step_ticks + (long)fake.row_ticks * (s->token_count - 1);
    return LATHE_OK;
}

static lathe_status wait_for_step(runner *r, step_result *results, lathe_error *error) {
    (void)error;
    const step *s = r->submitted;
    int32_t row = 0;
    int32_t output = 0;
    for (const step_sequence *each = s->sequences; each < s->sequences + s->sequence_count;
         each++) {
        uint64_t state = recall(r, each);
        for (int32_t p = each->position; p < each->position + each->token_count; p++, row++) {
            uint64_t cached = mix(state + 1, (uint64_t)s->tokens[row]);
            *slot_of(r, CACHE_FULL, each, p) = cached;
            if (r->plan->window) *slot_of(r, CACHE_WINDOW, each, p) = cached;
            state = mix(state, cached);
            for (; output < s->output_count && s->outputs[output].row == row; output++)
                answer(r, &s->outputs[output], state, p, &results[output]);
        }
        if (r->plan->is_recurrent) *block_of(r, CACHE_STATE, each->state_to) = state;
    }
    assert(row == s->token_count && output == s->output_count);
    if (s->output_count > fake.most_outputs) fake.most_outputs = s->output_count;
    if (s->goes_on) go_on(r, s);
    r->submitted = NULL;
    return LATHE_OK;
}

static lathe_status copy_block(runner *r, cache_kind kind, int32_t from, int32_t to,
                               lathe_error *error) {
    assert(from != to && !r->submitted);
    if (fake.fail_copies) return FAIL(error, LATHE_ERROR_DEVICE, "the fake copy failed");
    memcpy(block_of(r, kind, to), block_of(r, kind, from), KV_BLOCK_TOKENS * sizeof(uint64_t));
    fake.copies += !is_draft(r);
    return LATHE_OK;
}

static size_t piece_bytes(cache_kind kind) {
    const size_t sizes[] = {KV_BLOCK_TOKENS * sizeof(uint64_t), FAKE_WINDOW_BLOCK_BYTES,
                            FAKE_STATE_BYTES};
    return sizes[kind];
}

static lathe_status export_block(runner *r, cache_kind kind, int32_t id, void *bytes,
                                 lathe_error *error) {
    (void)error;
    assert(!r->submitted);
    memset(bytes, 0, piece_bytes(kind));
    memcpy(bytes, block_of(r, kind, id), piece_bytes(CACHE_FULL));
    return LATHE_OK;
}

static lathe_status import_block(runner *r, cache_kind kind, int32_t id, const void *bytes,
                                 lathe_error *error) {
    assert(!r->submitted);
    memset(block_of(r, kind, id), 0, piece_bytes(CACHE_FULL));
    if (fake.fail_imports) return FAIL(error, LATHE_ERROR_DEVICE, "the fake copy failed");
    memcpy(block_of(r, kind, id), bytes, piece_bytes(CACHE_FULL));
    return LATHE_OK;
}

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    (void)error;
    fake = (struct fake_controls){.step_ticks = 1000, .row_ticks = 50, .draft_step_ticks = 100};
    fake_allow_steps(-1);
    runner *r = malloc(sizeof *r);
    if (!r) abort();
    *r = (runner){.options = *options,
                  .plan = p,
                  .counts = {options->blocks, options->window_blocks, options->states}};
    for (int kind = 0; kind < CACHE_KIND_COUNT; kind++) {
        r->caches[kind] = calloc((size_t)r->counts[kind] * KV_BLOCK_TOKENS + 1, sizeof(uint64_t));
        if (!r->caches[kind]) abort();
    }
    *info = (runner_info){.device = "fake",
                          .threads = 1,
                          .blocks = options->blocks,
                          .block_bytes = KV_BLOCK_TOKENS * sizeof(uint64_t),
                          .window_block_bytes = p->window ? FAKE_WINDOW_BLOCK_BYTES : 0,
                          .state_bytes = p->is_recurrent ? FAKE_STATE_BYTES : 0,
                          .exact_tokens = fake_exact_tokens,
                          .runs_ahead = fake_runs_ahead};
    latest = *out = r;
    return LATHE_OK;
}

static void free_runner(runner *r) {
    for (int kind = 0; kind < CACHE_KIND_COUNT; kind++) free(r->caches[kind]);
    free(r);
}

const backend fake_backend = {.name = "fake",
                              .prepare = prepare,
                              .free = free_runner,
                              .submit = submit,
                              .wait = wait_for_step,
                              .copy_block = copy_block,
                              .export_block = export_block,
                              .import_block = import_block};
