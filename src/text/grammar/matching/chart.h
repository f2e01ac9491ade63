/* Following a grammar through bytes, in every way at once: Earley's method.
 *
 * A thread is a rule that is reading bytes. A call is one use of a rule from one position in the
 * text; the rules that want it there all wait on the same call, so a recursive union costs no more
 * as it nests. Everything is appended, and going back is cutting the arrays short. */
#pragma once

#include "base/buffer.h"
#include "text/grammar/rules.h"
#include "text/grammar/workspace.h"

/* A rule under way. It has no unset bytes, so it may be compared as bytes. */
typedef struct item {
    rule_id rule;
    uint32_t call;
    union {
        struct {
            uint32_t position, count;
            uint64_t seen;
        } parent;
        struct {
            uint32_t first, end, depth; /* the words that go on from the `depth` bytes read */
        } words;
        text_cursor text;
    };
} item;

/* Where a text has led. */
typedef struct thread_set {
    uint32_t first, count;
    bool may_end;
} thread_set;

typedef struct chart {
    const rule_set *grammar;
    workspace_gate *gate; /* which counts the bytes of all a model's charts */
    size_t counted_bytes;
    buffer threads, calls, waiters, seen_links;
    buffer seen_bits; /* scratch, for one rule of members at a time */
    buffer sequels;   /* scratch, for chart_take_bytes */
    /* For lists of distinct items: the bytes read, where each item lies in them, and the items
     * under way that so far follow an earlier one. */
    buffer text, item_links, watches;
    bool checks_repeats;       /* without it, those three stand still and items may repeat */
    int depth;                 /* of calls that are being opened */
    struct rule_visit *visits; /* [rules]: the latest call of each */
    uint64_t step;             /* counts every set ever made */
    int64_t work_left;         /* the user of the chart tops it up */
    bool has_ended;            /* in the step under way */
    bool is_overwhelmed;       /* out of work or room, so sets may lack threads */
} chart;

typedef struct chart_mark {
    size_t threads, calls, waiters, seen_links, text, item_links, watches;
} chart_mark;

typedef struct byte_set {
    uint64_t bits[4];
} byte_set;

static inline bool byte_set_has(const byte_set *set, uint8_t byte) {
    return set->bits[byte / 64] >> byte % 64 & 1;
}

static inline void byte_set_add(byte_set *set, uint8_t byte) {
    set->bits[byte / 64] |= 1ULL << byte % 64;
}

static inline int byte_set_count(const byte_set *set) {
    int count = 0;
    for (int i = 0; i < 4; i++)
        for (uint64_t bits = set->bits[i]; bits; bits &= bits - 1) count++;
    return count;
}

/* The first that is `from` or more, or else 256. */
static inline int byte_set_next(const byte_set *set, int from) {
    for (; from < 256; from = (from | 63) + 1) {
        uint64_t bits = set->bits[from / 64] >> from % 64;
        if (bits) return from + __builtin_ctzll(bits);
    }
    return 256;
}

/* False if out of memory; free the chart either way. */
bool chart_start(chart *c, const rule_set *grammar, workspace_gate *gate, int64_t work,
                 thread_set *first);
void chart_free(chart *c);

static inline bool chart_is_out_of_memory(const chart *c) {
    return c->threads.failed || c->calls.failed || c->waiters.failed || c->seen_links.failed ||
           c->seen_bits.failed || c->text.failed || c->item_links.failed || c->watches.failed ||
           c->sequels.failed;
}

static inline void chart_spend(chart *c, int64_t work) {
    c->work_left -= work;
    if (c->work_left < 0) c->is_overwhelmed = true;
}

static inline item *chart_threads(const chart *c, thread_set set) {
    return (item *)c->threads.data + set.first;
}

static inline bool thread_set_is_live(thread_set set) { return set.count > 0 || set.may_end; }

/* With `checks_repeats`, `set` must be the latest: go back to it first. */
thread_set chart_take_byte(chart *c, thread_set set, uint8_t byte);
/* The same for each byte in turn, at about the cost that a mask has for them. */
thread_set chart_take_bytes(chart *c, thread_set set, span bytes);
/* What comes after a thread of this call, once it is complete. */
thread_set chart_after_call(chart *c, uint32_t call);
/* The threads of `set` that read words. */
thread_set chart_word_threads(chart *c, thread_set set);
byte_set chart_next_bytes(const chart *c, thread_set set);

/* Whether, after the latest byte, an item of a distinct list is the start of an earlier one. */
bool chart_may_repeat(const chart *c);
/* Whether such an item has no bytes yet. */
bool chart_is_before_item(const chart *c);
/* The bytes after which that would still be so. `is_whole` if it is all of an earlier one. */
byte_set chart_repeating_bytes(chart *c, bool *is_whole);

/* Of the bytes that may come next, those that the grammar spells out. */
typedef struct literal_bytes {
    byte_set bytes;
    bool is_open; /* others may come too */
} literal_bytes;

literal_bytes chart_literal_bytes(const chart *c, thread_set set);

static inline chart_mark chart_here(const chart *c) {
    return (chart_mark){c->threads.length,    c->calls.length, c->waiters.length,
                        c->seen_links.length, c->text.length,  c->item_links.length,
                        c->watches.length};
}

static inline void chart_go_back(chart *c, chart_mark mark) {
    c->threads.length = mark.threads;
    c->calls.length = mark.calls;
    c->waiters.length = mark.waiters;
    c->seen_links.length = mark.seen_links;
    c->text.length = mark.text;
    c->item_links.length = mark.item_links;
    c->watches.length = mark.watches;
}
