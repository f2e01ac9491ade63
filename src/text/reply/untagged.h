/* Calls without their format's markup, as Qwen2.5-Coder writes them: an answer that is nothing but
 * {"name": ..., "arguments": {...}}, once or more, bare or in a code block, a list or other tags.
 * No mask leads the model on, since such text may be an answer after all. It waits until that is
 * known. */
#pragma once

#include "text/reply/rules.h"

/* How far the answer has been followed. Starts as {0}. */
typedef struct untagged_scan {
    const char *closing; /* the pattern that must follow the calls; NULL until the first opens */
    size_t first, at;    /* where the first call starts, and the next byte to read */
    int64_t depth;
    bool in_string, is_escaped;
} untagged_scan;

/* Whether the answer so far could still be such calls. Each `text` goes on from the last. */
bool untagged_may_be(untagged_scan *scan, const reply_rules *rules, span text);

typedef void untagged_visitor(void *context, const char *name, const char *arguments);
/* If the whole answer is calls to declared functions, with arguments that fit, visits each and
 * returns true. Sets `failed` if memory ran out. */
bool untagged_read(const reply_rules *rules, span text, untagged_visitor *visit, void *context,
                   bool *failed);
