/* The ways of splitting text that GGUF knows by name, in tokenizer.ggml.pre. */
#pragma once

#include <stddef.h>

enum { MAX_PATTERNS = 5 };
enum { USES_NFC = 1, IGNORES_MERGES = 2, ADDS_BOS = 4 };

typedef struct split_scheme {
    const char *names; /* each between spaces; the first is the one to write */
    unsigned traits;
    const char *patterns[MAX_PATTERNS]; /* each splits the pieces that the last one left */
} split_scheme;

extern const split_scheme SPLIT_SCHEMES[];
extern const size_t SPLIT_SCHEME_COUNT;

/* The values of tokenizer.ggml.token_type. */
enum { GGUF_NORMAL = 1, GGUF_UNKNOWN, GGUF_CONTROL, GGUF_USER_DEFINED, GGUF_UNUSED, GGUF_BYTE };
