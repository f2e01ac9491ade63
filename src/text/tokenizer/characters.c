#include "text/tokenizer/characters.h"

#include <stdlib.h>
#include <utf8proc.h>

unsigned character_traits(int32_t character) {
    if (character >= 'a' && character <= 'z') return 0;
    size_t low = 0, high = TRAIT_RUN_COUNT;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if ((int32_t)(TRAIT_RUNS[middle] >> 8) <= character)
            low = middle;
        else
            high = middle;
    }
    return TRAIT_RUNS[low] & 0xFF;
}

static int compare_with_run(const void *key, const void *entry) {
    int32_t character = *(const int32_t *)key;
    const case_run *run = entry;
    return (character > run->last) - (character < run->first);
}

static int32_t lowercase(int32_t character) {
    if (character < 0x80 && (character < 'A' || character > 'Z')) return character;
    const case_run *run =
        bsearch(&character, CASE_RUNS, CASE_RUN_COUNT, sizeof *run, compare_with_run);
    return character + (run && (character - run->first) % run->stride == 0 ? run->offset : 0);
}

void character_append(buffer *text, int32_t character, bool as_lowercase) {
    enum { DOTTED_I = 0x130, DOT_ABOVE = 0x307 }; /* the only one that becomes two */
    uint8_t bytes[4];
    int32_t written = as_lowercase ? lowercase(character) : character;
    buffer_append(text, bytes, (size_t)utf8proc_encode_char(written, bytes));
    if (as_lowercase && character == DOTTED_I) character_append(text, DOT_ABOVE, false);
}
