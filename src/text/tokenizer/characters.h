/* What BERT's normaliser and pre-tokenizer know of a character. `tokenizers` takes its categories,
 * its decompositions and its cases from three releases of Unicode, so no library agrees with it. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum {
    CHARACTER_SPACE = 1,
    CHARACTER_PUNCTUATION = 2,
    CHARACTER_UNCLEAN = 4, /* a control, or the like */
    CHARACTER_CHINESE = 8,
    CHARACTER_ACCENT = 16,
    CHARACTER_IN_NFD = 32, /* NFD decomposes it, or sorts it among other marks */
};

unsigned character_traits(int32_t character);
void character_append(buffer *text, int32_t character, bool as_lowercase);

/* Every `stride`th character from `first` to `last` has its lower case at this offset. */
typedef struct case_run {
    int32_t first, last, stride, offset;
} case_run;

extern const uint32_t TRAIT_RUNS[]; /* each run's first character << 8 | its traits */
extern const case_run CASE_RUNS[];
extern const size_t TRAIT_RUN_COUNT, CASE_RUN_COUNT;
