/* Following one reply, token by token. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "text/grammar/matching/distinct.h"
#include "text/grammar/matching/fragments.h"
#include "text/grammar/matching/mask.h"

/* In the chart's units, of some ten nanoseconds. An ordinary mask takes a few hundred. */
enum { WORK_FOR_TOKEN = 8 << 20, WORK_FOR_FRAGMENTS = 1 << 18, SLOW_WORK = 1 << 18 };
/* With more threads than these, a mask may be slow. Each of text may walk the whole vocabulary. */
enum { QUICK_THREADS = 512, QUICK_TEXT_THREADS = 8 };

/* Where some tokens have led. */
typedef struct position {
    thread_set set;
    chart_mark mark;
    bool drops_space;
    bool is_lost; /* the step to it was overwhelmed, so every mask is an error */
} position;

/* A mask that was made before it was asked for. */
typedef struct prepared_mask {
    bool is_ready;
    size_t history_length;
    lathe_status status;
    lathe_error error;
    buffer words;
} prepared_mask;

struct grammar_matcher {
    grammar *compiled;
    chart chart;
    position now;
    buffer history;      /* position: the one before each accepted token */
    int64_t recent_work; /* of its costliest mask, fading with each later one */
    prepared_mask prepared;
    buffer literals, trial_mask, suspects; /* scratch */
};

grammar_matcher *grammar_matcher_create(grammar *compiled, bool drop_leading_space) {
    grammar_matcher *matcher = calloc(1, sizeof *matcher);
    if (!matcher) return NULL;
    stored_retain(&compiled->shared);
    matcher->compiled = compiled;
    if (!chart_start(&matcher->chart, &compiled->rules, compiled->gate, WORK_FOR_TOKEN,
                     &matcher->now.set)) {
        grammar_matcher_free(matcher);
        return NULL;
    }
    matcher->now.mark = chart_here(&matcher->chart);
    matcher->now.drops_space = drop_leading_space;
    matcher->now.is_lost = matcher->chart.is_overwhelmed;
    return matcher;
}

void grammar_matcher_free(grammar_matcher *matcher) {
    if (!matcher) return;
    chart_free(&matcher->chart);
    buffer_free(&matcher->history);
    buffer_free(&matcher->prepared.words);
    buffer_free(&matcher->literals);
    buffer_free(&matcher->trial_mask);
    buffer_free(&matcher->suspects);
    grammar_release(matcher->compiled);
    free(matcher);
}

/* ---- Tokens ---- */

static void allow_work(grammar_matcher *matcher) {
    matcher->chart.work_left = WORK_FOR_TOKEN;
    matcher->chart.is_overwhelmed = matcher->now.is_lost;
}

static thread_set take_bytes(chart *c, thread_set set, span bytes) {
    set = chart_take_bytes(c, set, bytes);
    return !c->checks_repeats || distinct_can_go_on(c, set) ? set : (thread_set){0};
}

/* Its set is not live if the token is refused. The caller sees to the chart's mark. */
static position after_token(grammar_matcher *matcher, lathe_token token) {
    const token_index *tokens = matcher->compiled->tokens;
    position next = matcher->now;
    char room[SPECIAL_BYTES];
    span bytes = token_index_bytes(tokens, token, room);
    if (bytes.length == 0) return (position){0};
    if (next.drops_space && bytes.bytes[0] == ' ')
        bytes = (span){bytes.bytes + 1, bytes.length - 1};
    next.drops_space &= bytes.bytes == room; /* a control token gives no text */
    next.set = take_bytes(&matcher->chart, next.set, bytes);
    if (!mask_has(tokens->stops, token)) return next;
    return (position){.set.may_end = matcher->now.set.may_end || thread_set_is_live(next.set)};
}

static bool move_to(grammar_matcher *matcher, position next) {
    chart *c = &matcher->chart;
    bool is_good = (next.is_lost || (thread_set_is_live(next.set) && !c->is_overwhelmed)) &&
                   !chart_is_out_of_memory(c);
    if (is_good) buffer_append(&matcher->history, &matcher->now, sizeof matcher->now);
    if (!is_good || matcher->history.failed) {
        chart_go_back(c, matcher->now.mark);
        return false;
    }
    next.mark = chart_here(c);
    matcher->now = next;
    return true;
}

bool grammar_matcher_accept(grammar_matcher *matcher, lathe_token token) {
    if (matcher->now.is_lost) return false;
    allow_work(matcher);
    position next = after_token(matcher, token);
    if (matcher->chart
            .is_overwhelmed) { /* yet a mask, which takes short cuts, may have allowed it */
        chart_go_back(&matcher->chart, matcher->now.mark);
        next = (position){.is_lost = true};
    }
    return move_to(matcher, next);
}

bool grammar_matcher_accept_markup(grammar_matcher *matcher, const char *markup, size_t length) {
    if (matcher->now.is_lost || (length > 0 && memchr(markup, SPECIAL_MARK, length))) return false;
    allow_work(matcher);
    position next = matcher->now;
    char room[SPECIAL_BYTES];
    for (span left = {markup, length}; left.length > 0 && thread_set_is_live(next.set);) {
        matcher->chart.work_left = WORK_FOR_TOKEN;
        span bytes = token_index_read_markup(matcher->compiled->tokens, &left, room);
        next.drops_space &= bytes.bytes == room;
        next.set = take_bytes(&matcher->chart, next.set, bytes);
    }
    return move_to(matcher, next);
}

bool grammar_matcher_is_out_of_memory(const grammar_matcher *matcher) {
    return chart_is_out_of_memory(&matcher->chart) || matcher->history.failed;
}

void grammar_matcher_roll_back(grammar_matcher *matcher, size_t count) {
    if (count == 0) return;
    assert(count <= matcher->history.length / sizeof(position));
    size_t kept = matcher->history.length / sizeof(position) - count;
    matcher->now = ((const position *)matcher->history.data)[kept];
    buffer_truncate(&matcher->history, kept * sizeof(position));
    matcher->prepared.is_ready &= matcher->prepared.history_length <= matcher->history.length;
    chart_go_back(&matcher->chart, matcher->now.mark);
}

bool grammar_matcher_may_end(const grammar_matcher *matcher) { return matcher->now.set.may_end; }

/* ---- Masks ---- */

static lathe_status check_mask(const grammar_matcher *matcher, const uint32_t *allowed,
                               lathe_error *error) {
    if (chart_is_out_of_memory(&matcher->chart)) return FAIL_MEMORY(error);
    if (matcher->chart.is_overwhelmed)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the schema or grammar is too ambiguous to follow: too many of its branches "
                    "fit the same text");
    if (matcher->now.set.may_end) return LATHE_OK;
    for (size_t i = 0; i < matcher->compiled->tokens->mask_words; i++)
        if (allowed[i]) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "the model has no token for the character that the constraint needs next");
}

static size_t mask_bytes(const grammar_matcher *matcher) {
    return matcher->compiled->tokens->mask_words * sizeof(uint32_t);
}

/* NULL if out of memory. */
static uint32_t *room_for_mask(const grammar_matcher *matcher, buffer *room) {
    buffer_truncate(room, 0);
    return (uint32_t *)buffer_extend(room, mask_bytes(matcher));
}

static bool is_prepared(const grammar_matcher *matcher) {
    const prepared_mask *prepared = &matcher->prepared;
    return prepared->is_ready && prepared->history_length == matcher->history.length;
}

/* Clears the tokens that lead only to an item that its list has already. False if out of memory. */
static bool forbid_repeats(grammar_matcher *matcher, uint32_t *allowed) {
    const token_index *tokens = matcher->compiled->tokens;
    uint32_t *suspects = room_for_mask(matcher, &matcher->suspects);
    if (!suspects) return false;
    distinct_find_suspects(tokens, &matcher->chart, matcher->now.set, suspects);
    for (size_t i = 0; i < tokens->mask_words && !matcher->chart.is_overwhelmed; i++)
        for (uint32_t bits = suspects[i] & allowed[i]; bits; bits &= bits - 1) {
            lathe_token token = (lathe_token)(32 * i) + __builtin_ctz(bits);
            if (!thread_set_is_live(after_token(matcher, token).set)) mask_forbid(allowed, token);
            chart_go_back(&matcher->chart, matcher->now.mark);
        }
    return true;
}

lathe_status grammar_matcher_mask(grammar_matcher *matcher, uint32_t *allowed, lathe_error *error) {
    if (is_prepared(matcher)) {
        const prepared_mask *prepared = &matcher->prepared;
        if (prepared->status) return FAIL(error, prepared->status, "%s", prepared->error.message);
        memcpy(allowed, prepared->words.data, mask_bytes(matcher));
        return LATHE_OK;
    }
    allow_work(matcher);
    if (!mask_fill(matcher->compiled, &matcher->chart, matcher->now.set, matcher->now.drops_space,
                   allowed) ||
        (matcher->chart.checks_repeats && !forbid_repeats(matcher, allowed)))
        return FAIL_MEMORY(error);
    matcher->recent_work =
        max64(WORK_FOR_TOKEN - matcher->chart.work_left, matcher->recent_work * 3 / 4);
    return check_mask(matcher, allowed, error);
}

lathe_status grammar_matcher_mask_plain(grammar_matcher *matcher, uint32_t *allowed,
                                        lathe_error *error) {
    const token_index *tokens = matcher->compiled->tokens;
    memset(allowed, 0, tokens->mask_words * sizeof *allowed);
    for (lathe_token token = 0; token < tokens->token_count; token++) {
        allow_work(matcher);
        if (thread_set_is_live(after_token(matcher, token).set)) mask_allow(allowed, token);
        chart_go_back(&matcher->chart, matcher->now.mark);
        if (matcher->chart.is_overwhelmed) break;
    }
    return check_mask(matcher, allowed, error);
}

/* ---- Literal text ---- */

lathe_status grammar_matcher_drop_fragments(grammar_matcher *matcher, uint32_t *allowed,
                                            lathe_error *error) {
    allow_work(matcher);
    matcher->chart.work_left = WORK_FOR_FRAGMENTS;
    return fragments_drop(matcher->compiled, &matcher->chart, matcher->now.set,
                          matcher->now.drops_space, &matcher->literals, allowed)
               ? LATHE_OK
               : FAIL_MEMORY(error);
}

static lathe_token only_token(const uint32_t *allowed, size_t words) {
    lathe_token found = -1;
    for (size_t i = 0; i < words; i++) {
        if (!allowed[i]) continue;
        if (found >= 0 || allowed[i] & (allowed[i] - 1)) return -1;
        found = (lathe_token)(32 * i) + __builtin_ctz(allowed[i]);
    }
    return found;
}

lathe_token grammar_matcher_forced_token(grammar_matcher *matcher) {
    if (matcher->now.set.may_end || grammar_matcher_is_slow(matcher)) return -1;
    literal_bytes next = chart_literal_bytes(&matcher->chart, matcher->now.set);
    if (next.is_open || byte_set_count(&next.bytes) != 1) return -1;
    uint32_t *allowed = room_for_mask(matcher, &matcher->trial_mask);
    if (!allowed || grammar_matcher_mask(matcher, allowed, NULL) ||
        grammar_matcher_drop_fragments(matcher, allowed, NULL))
        return -1;
    return only_token(allowed, matcher->compiled->tokens->mask_words);
}

/* ---- Slow masks ---- */

bool grammar_matcher_is_slow(const grammar_matcher *matcher) {
    thread_set set = matcher->now.set;
    if (is_prepared(matcher)) return false;
    if (matcher->now.is_lost || matcher->recent_work > SLOW_WORK || set.count > QUICK_THREADS)
        return true;
    const item *threads = chart_threads(&matcher->chart, set);
    int texts = 0;
    for (uint32_t i = 0; i < set.count; i++)
        texts += matcher->compiled->rules.rules[threads[i].rule].kind == RULE_TEXT;
    return texts > QUICK_TEXT_THREADS;
}

void grammar_matcher_prepare(grammar_matcher *matcher) {
    prepared_mask *prepared = &matcher->prepared;
    prepared->is_ready = false;
    uint32_t *allowed = room_for_mask(matcher, &prepared->words);
    prepared->status = allowed ? grammar_matcher_mask(matcher, allowed, &prepared->error)
                               : FAIL_MEMORY(&prepared->error);
    prepared->history_length = matcher->history.length;
    prepared->is_ready = true;
}
