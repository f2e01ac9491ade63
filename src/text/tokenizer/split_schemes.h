/* The ways of splitting text that GGUF knows by name, in tokenizer.ggml.pre. */
#pragma once

#include "text/tokenizer/text_steps.h"

enum { MAX_PATTERNS = 6 };
enum { USES_NFC = 1, IGNORES_MERGES = 2, ADDS_BOS = 4 };

typedef struct split_scheme {
    const char *names; /* each between spaces; the first is the one to write */
    unsigned traits;
    const char *patterns[MAX_PATTERNS]; /* each splits the pieces that the last one left */
} split_scheme;

extern const split_scheme SPLIT_SCHEMES[];
extern const size_t SPLIT_SCHEME_COUNT;

/* NULL if there is none of that name. */
const split_scheme *split_scheme_find(const char *name);
lathe_status split_scheme_add_steps(const split_scheme *scheme, text_steps *steps,
                                    lathe_error *error);
