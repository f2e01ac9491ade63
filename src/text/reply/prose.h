/* Follows an answer's Markdown just far enough to tell a quoted marker from one that opens a call.
 */
#pragma once

#include "text/reply/markup.h"

/* Starts as {0}. */
typedef struct prose {
    size_t run, code; /* lengths: of the run of marks being read; of the one that opened the code */
    char run_mark, code_mark; /* a backtick or a tilde */
    bool run_starts_line, in_block;
    bool line_has_text;
    uint32_t last_bytes; /* the latest is lowest */
} prose;

typedef enum prose_place {
    BETWEEN_SENTENCES, /* at the start of a line, or hard against a sentence's end */
    IN_SENTENCE,
    IN_CODE, /* a span or a block */
} prose_place;

void prose_follow(prose *p, span text);
/* Follows text in code, and returns its length up to the end of the closing marks, or all of it. */
size_t prose_follow_code(prose *p, span text);
/* Of a marker that came next. */
prose_place prose_place_of(prose p);
