/* A tokenizer's regular expressions, which are written for Oniguruma, run by PCRE2. */
#pragma once

#include "lathe.h"

typedef struct pattern pattern;

lathe_status pattern_compile(const char *source, bool is_literal, pattern **out,
                             lathe_error *error);
void pattern_free(pattern *compiled);
const char *pattern_source(const pattern *compiled); /* as it was given */

/* Working memory for any number of searches on one thread. NULL if there is no memory. */
typedef struct pattern_scratch pattern_scratch;
pattern_scratch *pattern_scratch_new(void);
void pattern_scratch_free(pattern_scratch *scratch);

/* Set the first four fields and zero the rest, then call pattern_next until `found` is false. */
typedef struct pattern_search {
    const pattern *compiled;
    pattern_scratch *scratch;
    const char *text; /* valid UTF-8 */
    size_t length;
    bool found;
    size_t start, end; /* of the match; both are `length` when none is left */
} pattern_search;

lathe_status pattern_next(pattern_search *search, lathe_error *error);
