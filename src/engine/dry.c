#include "engine/dry.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "engine/request.h"

/* A longer run counts as this long, which bounds the search for a breaker. */
enum { LONGEST_RUN = 1024 };
/* Finite, so that a token is still drawn if a mask leaves no other. */
static const double LARGEST_PENALTY = 1e30;

struct dry_penalty {
    const lathe_tokenizer *tokenizer;
    float multiplier, base;
    int32_t allowed_length, window;
    size_t breaker_count;
    char breakers[REQUEST_MAX_BREAKERS][REQUEST_MAX_BREAKER_BYTES + 1];
    /* [window]: runs[k] is how many tokens end both the sequence, and it without its last k. */
    int32_t runs[];
};

dry_penalty *dry_create(const lathe_request *request, const lathe_tokenizer *tokenizer,
                        int32_t token_limit) {
    static const char *const USUAL_BREAKERS[] = {"\n", ":", "\"", "*"};
    int32_t window =
        request->dry_window < 0 ? token_limit : min64(request->dry_window, token_limit);
    dry_penalty *d = calloc(1, sizeof *d + (size_t)window * sizeof *d->runs);
    if (!d) return NULL;
    d->tokenizer = tokenizer;
    d->multiplier = request->dry_multiplier;
    d->base = request->dry_base;
    d->allowed_length = request->dry_allowed_length;
    d->window = window;
    const char *const *breakers = request->dry_breakers ? request->dry_breakers : USUAL_BREAKERS;
    d->breaker_count =
        request->dry_breakers ? request->dry_breaker_count : COUNT_OF(USUAL_BREAKERS);
    for (size_t i = 0; i < d->breaker_count; i++)
        memcpy(d->breakers[i], breakers[i], strlen(breakers[i]));
    return d;
}

/* The Z algorithm, read backwards from `last`. Returns the longest run. */
static int32_t measure_runs(dry_penalty *d, const lathe_token *last, int32_t count) {
    int32_t longest = 0;
    for (int32_t k = 1, start = 0, end = 0; k < count; k++) {
        int32_t run = k < end ? min64(d->runs[k - start], end - k) : 0;
        while (k + run < count && last[-run] == last[-k - run]) run++;
        if (k + run > end) start = k, end = k + run;
        d->runs[k] = run;
        longest = max64(longest, run);
    }
    return longest;
}

static const char *bytes_of(const dry_penalty *d, lathe_token token, size_t *length) {
    const char *bytes = lathe_token_bytes(d->tokenizer, token, length);
    if (!bytes) *length = 0;
    return bytes;
}

/* Whether the text from `first` up to byte `end` of the token at `at` ends with `breaker`. */
static bool ends_with(const dry_penalty *d, const lathe_token *first, const lathe_token *at,
                      size_t end, const char *breaker) {
    size_t length;
    const char *bytes = bytes_of(d, *at, &length);
    for (size_t left = strlen(breaker); left > 0;) {
        if (end == 0 && at == first) return false;
        if (end == 0)
            bytes = bytes_of(d, *--at, &end);
        else if (bytes[--end] != breaker[--left])
            return false;
    }
    return true;
}

/* Whether a breaker ends within the token at `at`, having begun no sooner than `first`. */
static bool ends_breaker(const dry_penalty *d, const lathe_token *first, const lathe_token *at) {
    size_t length;
    bytes_of(d, *at, &length);
    for (size_t end = 1; end <= length; end++)
        for (size_t i = 0; i < d->breaker_count; i++)
            if (ends_with(d, first, at, end, d->breakers[i])) return true;
    return false;
}

static float penalty_for(const dry_penalty *d, lathe_token token, int32_t run) {
    if (ends_breaker(d, &token, &token)) return 0;
    return (float)fmin(d->multiplier * pow(d->base, run - d->allowed_length), LARGEST_PENALTY);
}

int32_t dry_collect(dry_penalty *d, const lathe_token *tokens, int32_t token_count, int32_t *slots,
                    logit_adjustment *adjustments, int32_t count) {
    int32_t window = min64(d->window, token_count);
    if (window <= d->allowed_length) return count;
    const lathe_token *last = tokens + token_count - 1, *first = tokens + token_count - window;
    int32_t longest = min64(measure_runs(d, last, window), LONGEST_RUN), unbroken = 0;
    while (unbroken < longest && !ends_breaker(d, first, last - unbroken)) unbroken++;
    if (unbroken < d->allowed_length) return count;

    /* A token's slot holds 1 + the longest run that it would go on with. */
    for (int32_t k = 1; k < window; k++) {
        int32_t run = min64(d->runs[k], unbroken);
        if (run >= d->allowed_length) slots[last[1 - k]] = max64(slots[last[1 - k]], run + 1);
    }
    for (logit_adjustment *each = adjustments; each < adjustments + count; each++) {
        if (slots[each->token]) each->bias -= penalty_for(d, each->token, slots[each->token] - 1);
        slots[each->token] = 0;
    }
    for (const lathe_token *token = first; token <= last; token++) {
        if (!slots[*token]) continue;
        adjustments[count++] =
            (logit_adjustment){*token, 1, -penalty_for(d, *token, slots[*token] - 1)};
        slots[*token] = 0;
    }
    return count;
}
