#include "text/grammar/matching/chart.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { ROOT_CALL = 0, NO_WAITER = INT32_MAX, NO_CALL = INT32_MAX, MAX_ARRAY_BYTES = 128 << 20 };
/* Of rules that each begin with the next, which take the thread's stack. */
enum { MAX_CALL_DEPTH = 2000 };
/* A chart may always grow to this, so that ordinary replies outlast those that use up the room. */
enum { SMALL_CHART_BYTES = 4 << 20 };

typedef struct call {
    uint64_t completed_in; /* the latest step in which it was */
    uint32_t first_waiter; /* the list is whole once the step that made the call is over */
    uint32_t next_completed;
} call;

typedef struct waiter {
    item resumed; /* the caller, as it will be after the call */
    uint32_t next;
} waiter;

typedef struct rule_visit {
    uint64_t step;
    uint32_t call;
} rule_visit;

static call *call_at(const chart *c, uint32_t index) { return (call *)c->calls.data + index; }
static waiter *waiter_at(const chart *c, uint32_t index) {
    return (waiter *)c->waiters.data + index;
}
static const rule *rule_at(const chart *c, rule_id id) { return &c->grammar->rules[id]; }

static void *grow(chart *c, buffer *array, size_t size) {
    size_t before = array->capacity;
    array->failed |= c->counted_bytes >= SMALL_CHART_BYTES &&
                     c->gate->held_bytes + before > c->gate->max_held_bytes;
    void *added = buffer_extend(array, size);
    c->counted_bytes += array->capacity - before;
    c->gate->held_bytes += array->capacity - before;
    return added;
}

/* Inline, for the usual case that there is room. */
static inline void *append(chart *c, buffer *array, size_t size) {
    if (--c->work_left < 0 || array->length > MAX_ARRAY_BYTES) {
        c->is_overwhelmed = true;
        return NULL;
    }
    if (array->length + size >= array->capacity) return grow(c, array, size);
    array->length += size;
    return array->data + array->length - size;
}

static void add_thread(chart *c, item thread) {
    item *added = append(c, &c->threads, sizeof *added);
    if (added) *added = thread;
}

static bool advance(chart *c, item at);

/* Whether the rule is now called from here. */
static bool open_call(chart *c, rule_id id) {
    if (c->visits[id].step == c->step) return true;
    const rule *r = rule_at(c, id);
    call *made = r->is_possible ? append(c, &c->calls, sizeof *made) : NULL;
    if (!made) return false;
    *made = (call){.first_waiter = NO_WAITER};
    item start = {.rule = id, .call = (uint32_t)(made - call_at(c, 0))};
    c->visits[id] = (rule_visit){c->step, start.call};
    if (r->kind == RULE_WORDS) start.words.end = r->count;
    if (r->kind == RULE_TEXT) start.text = TEXT_START;
    if (r->kind == RULE_WORDS || r->kind == RULE_TEXT) {
        add_thread(c, start);
    } else {
        c->is_overwhelmed |= ++c->depth > MAX_CALL_DEPTH;
        advance(c, start);
        c->depth--;
    }
    return true;
}

/* `resumed` goes on when the rule has read something. The caller sees to the empty match. */
static void call_rule(chart *c, rule_id id, item resumed) {
    if (c->is_overwhelmed || !open_call(c, id)) return;
    call *called = call_at(c, c->visits[id].call);
    for (uint32_t i = called->first_waiter; i != NO_WAITER; i = waiter_at(c, i)->next) {
        chart_spend(c, 1);
        if (memcmp(&waiter_at(c, i)->resumed, &resumed, sizeof resumed) == 0) return; // NOLINT
    }
    waiter *added = append(c, &c->waiters, sizeof *added);
    if (!added) return;
    *added = (waiter){resumed, called->first_waiter};
    called->first_waiter = (uint32_t)(added - waiter_at(c, 0));
}

/* ---- Members ----
 *
 * `position` is 1 while a separator is owed. `seen` has a bit for each member written or, where
 * there are too many for that, is the head of a list of them. In a fixed order, it counts the
 * members that are written or passed over. */

enum { MEMBERS_IN_BITS = 64 };

typedef struct seen_link {
    uint32_t member, earlier; /* a link's index plus one, or 0 */
} seen_link;

static uint64_t seen_with(chart *c, const rule *r, uint64_t seen, uint32_t member) {
    if (r->members.order == ORDER_FIXED) return member + 1;
    if (r->count <= MEMBERS_IN_BITS) return seen | 1ULL << member;
    seen_link *added = append(c, &c->seen_links, sizeof *added);
    if (added) *added = (seen_link){member, (uint32_t)seen};
    return c->seen_links.length / sizeof *added;
}

/* A bit for each member written, or NULL if out of memory. It outlasts the calls to the members,
 * since each reads a byte before it has members of its own. */
static const uint64_t *seen_as_bits(chart *c, const rule *r, const uint64_t *seen) {
    if (r->count <= MEMBERS_IN_BITS || r->members.order == ORDER_FIXED) return seen;
    size_t bytes = (r->count / 64 + 1) * sizeof(uint64_t);
    buffer_truncate(&c->seen_bits, 0);
    uint64_t *bits = (uint64_t *)buffer_extend(&c->seen_bits, bytes);
    if (!bits) return NULL;
    memset(bits, 0, bytes);
    const seen_link *links = (const seen_link *)c->seen_links.data;
    for (uint64_t at = *seen; at > 0; at = links[at - 1].earlier)
        bits[links[at - 1].member / 64] |= 1ULL << links[at - 1].member % 64;
    return bits;
}

/* What an object has yet to write. */
typedef struct members_left {
    const uint64_t *seen;
    int64_t open, required;
} members_left;

static bool is_open(const chart *c, const rule *r, const uint64_t *seen, uint32_t member) {
    bool is_past =
        r->members.order == ORDER_FIXED ? member < *seen : seen[member / 64] >> member % 64 & 1;
    return !is_past && rule_at(c, r->children[member])->is_possible;
}

/* Whether the count can end within bounds, after one more member that leaves so many. */
static bool count_can_fit(const chart *c, const rule *r, item at, int64_t required, int64_t open) {
    int64_t count = (int64_t)at.parent.count + 1;
    return count + required <= r->times.max &&
           (count + open >= r->times.min || rule_at(c, r->members.extra)->is_possible);
}

static uint32_t one_more(const rule *r, uint32_t count) {
    return count + (r->times.max != UNLIMITED || count < (uint32_t)r->times.min);
}

/* Calls each member that may come next or, with `only_ask`, says whether there is one. */
static bool call_members(chart *c, const rule *r, item at, members_left left, bool only_ask) {
    bool in_order = r->members.order != ORDER_ANY;
    item after = at;
    after.parent.position = 1;
    after.parent.count = one_more(r, at.parent.count);
    if (rule_at(c, r->members.extra)->is_possible && (left.required == 0 || !in_order) &&
        count_can_fit(c, r, at, left.required, left.open)) {
        if (only_ask) return true;
        call_rule(c, r->members.extra, after);
    }
    for (uint32_t i = 0; i < r->count; i++) {
        if (!is_open(c, r, left.seen, i)) continue;
        bool is_required = r->members.is_required[i];
        if (count_can_fit(c, r, at, left.required - is_required, left.open - 1)) {
            if (only_ask) return true;
            after.parent.seen = seen_with(c, r, at.parent.seen, i);
            call_rule(c, r->children[i], after);
        }
        if (in_order && is_required) break;
        left.open -= r->members.order == ORDER_FIXED;
    }
    return false;
}

static bool advance_members(chart *c, const rule *r, item at) {
    members_left left = {.seen = seen_as_bits(c, r, &at.parent.seen)};
    if (!left.seen) return false;
    for (uint32_t i = 0; i < r->count; i++) {
        if (!is_open(c, r, left.seen, i)) continue;
        left.open++;
        left.required += r->members.is_required[i];
    }
    chart_spend(c, r->count / 4);
    bool owes_separator = at.parent.position;
    at.parent.position = 0;
    if (!owes_separator || rule_at(c, r->members.separator)->may_be_empty)
        call_members(c, r, at, left, false);
    if (owes_separator && call_members(c, r, at, left, true))
        call_rule(c, r->members.separator, at);
    return owes_separator && left.required == 0 && at.parent.count >= (uint32_t)r->times.min;
}

/* ---- Distinct items ----
 *
 * `seen` is the head of a list of the items written. While one is under way, `position` is
 * IN_ITEM plus its offset in the text. */

enum { BEFORE_ITEM, AFTER_COMMA, IN_ITEM };

typedef struct item_link {
    uint32_t start, length, earlier; /* a link's index plus one, or 0 */
} item_link;

/* An item under way. It is noted afresh for each byte, so the latest come last. */
typedef struct watch {
    uint32_t start, end, earlier;
} watch;

static bool is_space(uint8_t byte) { return byte <= ' '; }

/* Whether the watched text begins an earlier item. Adds the bytes that follow it in those items. */
static bool match_earlier(chart *c, watch w, byte_set *next, bool *is_whole) {
    const item_link *links = (const item_link *)c->item_links.data;
    uint32_t length = w.end - w.start;
    bool is_found = false;
    for (uint32_t at = w.earlier; at > 0; at = links[at - 1].earlier) {
        const item_link *link = &links[at - 1];
        chart_spend(c, 1 + length / 64);
        if (link->length < length ||
            memcmp(c->text.data + link->start, c->text.data + w.start, length) != 0)
            continue;
        if (!next) return true;
        is_found = true;
        if (link->length == length)
            *is_whole = true;
        else
            byte_set_add(next, (uint8_t)c->text.data[link->start + length]);
    }
    return is_found;
}

static size_t watch_count(const chart *c) { return c->watches.length / sizeof(watch); }
static watch watch_at(const chart *c, size_t i) { return ((const watch *)c->watches.data)[i]; }

static size_t first_live_watch(const chart *c) {
    size_t first = watch_count(c);
    while (first > 0 && watch_at(c, first - 1).end == c->text.length) first--;
    return first;
}

static void add_watch(chart *c, watch w) {
    watch *added = append(c, &c->watches, sizeof *added);
    if (added) *added = w;
}

static void note_byte(chart *c, uint8_t byte) {
    size_t first = first_live_watch(c), end = watch_count(c);
    uint8_t *added = append(c, &c->text, 1);
    if (!added) return;
    *added = byte;
    for (size_t i = first; i < end; i++) {
        watch w = watch_at(c, i);
        w.start += w.start == w.end && is_space(byte);
        w.end++;
        if (match_earlier(c, w, NULL, NULL)) add_watch(c, w);
    }
}

bool chart_may_repeat(const chart *c) { return first_live_watch(c) < watch_count(c); }

bool chart_is_before_item(const chart *c) {
    for (size_t i = first_live_watch(c); i < watch_count(c); i++)
        if (watch_at(c, i).start == c->text.length) return true;
    return false;
}

byte_set chart_repeating_bytes(chart *c, bool *is_whole) {
    byte_set bytes = {0};
    *is_whole = false;
    for (size_t i = first_live_watch(c); i < watch_count(c); i++)
        match_earlier(c, watch_at(c, i), &bytes, is_whole);
    for (int byte = 0; is_space((uint8_t)byte) && chart_is_before_item(c); byte++)
        byte_set_add(&bytes, (uint8_t)byte);
    return bytes;
}

/* Adds the item that has just ended to the list, unless it is there. */
static bool note_item(chart *c, item *at) {
    watch w = {at->parent.position - IN_ITEM, (uint32_t)c->text.length, (uint32_t)at->parent.seen};
    bool is_repeated = false;
    match_earlier(c, w, &(byte_set){0}, &is_repeated);
    item_link *added = is_repeated ? NULL : append(c, &c->item_links, sizeof *added);
    if (added) *added = (item_link){w.start, w.end - w.start, w.earlier};
    at->parent.seen = c->item_links.length / sizeof *added;
    return added != NULL;
}

static bool advance_distinct(chart *c, const rule *r, item at) {
    uint32_t here = (uint32_t)c->text.length;
    if (at.parent.position >= IN_ITEM) {
        if (c->checks_repeats && !note_item(c, &at)) return false;
        at.parent.count = one_more(r, at.parent.count);
        at.parent.position = AFTER_COMMA;
        if (at.parent.count < (uint32_t)r->times.max) call_rule(c, r->children[DISTINCT_COMMA], at);
        return at.parent.count >= (uint32_t)r->times.min;
    }
    if (at.parent.position == AFTER_COMMA) {
        if (c->checks_repeats) add_watch(c, (watch){here, here, (uint32_t)at.parent.seen});
        at.parent.position = BEFORE_ITEM;
        call_rule(c, r->children[DISTINCT_SPACE], at);
        if (!rule_at(c, r->children[DISTINCT_SPACE])->may_be_empty) return false;
    }
    at.parent.position = IN_ITEM + here;
    call_rule(c, r->children[DISTINCT_ITEM], at);
    return false;
}

/* ---- Stepping ---- */

/* Calls whatever may come next in a parent rule. Says whether it may also end here. */
static bool advance(chart *c, item at) {
    const rule *r = rule_at(c, at.rule);
    switch (r->kind) {
    case RULE_SEQUENCE:
        while (at.parent.position < r->count) {
            rule_id child = r->children[at.parent.position++];
            call_rule(c, child, at);
            if (!rule_at(c, child)->may_be_empty) return false;
        }
        return true;
    case RULE_CHOICE:
        if (at.parent.position++ > 0) return true;
        for (uint32_t i = 0; i < r->count; i++) call_rule(c, r->children[i], at);
        return false;
    case RULE_REPEAT: {
        uint32_t count = at.parent.count;
        at.parent.count = one_more(r, count);
        if (count < (uint32_t)r->times.max) call_rule(c, r->children[0], at);
        return count >= (uint32_t)r->times.min;
    }
    case RULE_DISTINCT: return advance_distinct(c, r, at);
    default: return advance_members(c, r, at);
    }
}

/* Puts the call at the head of `list`, unless it has been complete in this step already. */
static void list_completed(chart *c, uint32_t index, uint32_t *list) {
    call *done = call_at(c, index);
    if (done->completed_in == c->step) return;
    done->completed_in = c->step;
    done->next_completed = *list;
    *list = index;
    c->has_ended |= index == ROOT_CALL;
}

/* By a list, since a rule that ends with itself makes a chain of calls as long as the text. */
static void complete(chart *c, uint32_t index) {
    uint32_t list = NO_CALL;
    list_completed(c, index, &list);
    while (list != NO_CALL) {
        call done = *call_at(c, list);
        list = done.next_completed;
        for (uint32_t i = done.first_waiter; i != NO_WAITER; i = waiter_at(c, i)->next) {
            chart_spend(c, 1);
            if (c->is_overwhelmed) return;
            item resumed = waiter_at(c, i)->resumed;
            if (advance(c, resumed)) list_completed(c, resumed.call, &list);
        }
    }
}

static uint32_t thread_count(const chart *c) {
    return (uint32_t)(c->threads.length / sizeof(item));
}

static uint32_t begin_step(chart *c) {
    c->step++;
    c->has_ended = false;
    return thread_count(c);
}

static thread_set end_step(const chart *c, uint32_t first) {
    return (thread_set){first, thread_count(c) - first, c->has_ended};
}

/* The first of a thread's words whose next byte is `byte` or more. */
static uint32_t first_word_from(const span *words, item thread, int byte) {
    uint32_t low = thread.words.first, high = thread.words.end;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if ((uint8_t)words[middle].bytes[thread.words.depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void take_word_byte(chart *c, const span *words, item thread, uint8_t byte) {
    thread.words.first = first_word_from(words, thread, byte);
    thread.words.end = first_word_from(words, thread, byte + 1);
    if (thread.words.first == thread.words.end) return;
    bool is_whole = words[thread.words.first].length == ++thread.words.depth;
    thread.words.first += is_whole;
    if (thread.words.first < thread.words.end) add_thread(c, thread);
    if (is_whole) complete(c, thread.call);
}

thread_set chart_take_byte(chart *c, thread_set set, uint8_t byte) {
    uint32_t first = begin_step(c);
    chart_spend(c, set.count);
    if (c->checks_repeats) note_byte(c, byte);
    for (uint32_t i = 0; i < set.count; i++) {
        item thread = chart_threads(c, set)[i];
        const rule *r = rule_at(c, thread.rule);
        if (r->kind == RULE_WORDS) {
            take_word_byte(c, r->words, thread, byte);
        } else if (text_take_byte(&r->text, &thread.text, byte)) {
            add_thread(c, thread);
            if (text_is_complete(&r->text, thread.text)) complete(c, thread.call);
        }
    }
    return end_step(c, first);
}

thread_set chart_after_call(chart *c, uint32_t index) {
    uint32_t first = begin_step(c);
    complete(c, index);
    return end_step(c, first);
}

thread_set chart_word_threads(chart *c, thread_set set) {
    uint32_t first = begin_step(c);
    for (uint32_t i = 0; i < set.count; i++) {
        item thread = chart_threads(c, set)[i];
        if (rule_at(c, thread.rule)->kind == RULE_WORDS) add_thread(c, thread);
    }
    return end_step(c, first);
}

/* ---- Several bytes ----
 *
 * A text such as white space may end after each byte, and each end opens all that can follow it. A
 * mask does that once. So where it proves costly, ends that the next byte rules out are skipped. */

enum { WORK_WORTH_SEQUELS = 1 << 16 };

/* The bytes that may come after a call of text. */
typedef struct sequel {
    uint32_t call;
    byte_set bytes;
} sequel;

static void find_sequels(chart *c, thread_set set) {
    chart_mark mark = chart_here(c);
    bool checks_repeats = c->checks_repeats;
    c->checks_repeats = false; /* where the text will end is not known */
    for (uint32_t i = 0; i < set.count && !c->is_overwhelmed; i++) {
        item thread = chart_threads(c, set)[i];
        if (rule_at(c, thread.rule)->kind != RULE_TEXT) continue;
        sequel found = {thread.call, chart_next_bytes(c, chart_after_call(c, thread.call))};
        buffer_append(&c->sequels, &found, sizeof found);
        chart_go_back(c, mark);
    }
    c->checks_repeats = checks_repeats;
}

/* For the coming step, which `later` will follow. */
static void skip_useless_ends(chart *c, uint8_t later) {
    const sequel *sequels = (const sequel *)c->sequels.data;
    for (size_t i = 0; i < c->sequels.length / sizeof *sequels; i++)
        if (!byte_set_has(&sequels[i].bytes, later))
            call_at(c, sequels[i].call)->completed_in = c->step + 1;
}

thread_set chart_take_bytes(chart *c, thread_set set, span bytes) {
    thread_set first = set;
    int64_t costly_below = c->work_left - WORK_WORTH_SEQUELS;
    bool has_sequels = false;
    for (size_t i = 0; i < bytes.length && thread_set_is_live(set); i++) {
        bool is_last = i + 1 == bytes.length;
        if (!is_last && !has_sequels && c->work_left < costly_below) {
            buffer_truncate(&c->sequels, 0);
            find_sequels(c, first);
            has_sequels = true;
        }
        if (!is_last && has_sequels) skip_useless_ends(c, (uint8_t)bytes.bytes[i + 1]);
        set = chart_take_byte(c, set, (uint8_t)bytes.bytes[i]);
    }
    return set;
}

/* ---- What may come next ---- */

static void add_word_bytes(const span *words, item thread, byte_set *bytes) {
    while (thread.words.first < thread.words.end) {
        uint8_t byte = (uint8_t)words[thread.words.first].bytes[thread.words.depth];
        byte_set_add(bytes, byte);
        thread.words.first = first_word_from(words, thread, byte + 1);
    }
}

static void add_text_bytes(const text_rule *text, text_cursor at, byte_set *bytes) {
    for (int byte = 0, end = text_may_leave_ascii(text, at) ? 256 : 128; byte < end; byte++) {
        text_cursor cursor = at;
        if (text_take_byte(text, &cursor, (uint8_t)byte)) byte_set_add(bytes, (uint8_t)byte);
    }
}

byte_set chart_next_bytes(const chart *c, thread_set set) {
    byte_set bytes = {0};
    for (uint32_t i = 0; i < set.count; i++) {
        item thread = chart_threads(c, set)[i];
        const rule *r = rule_at(c, thread.rule);
        if (r->kind == RULE_TEXT)
            add_text_bytes(&r->text, thread.text, &bytes);
        else
            add_word_bytes(r->words, thread, &bytes);
    }
    return bytes;
}

static void add_text_literals(const text_rule *text, text_cursor at, literal_bytes *next) {
    const automaton *a = text->language;
    bool is_literal = a->breadths[at.state] == BREADTH_LITERAL;
    next->is_open |= !is_literal;
    if (at.phase != 0) {
        if (is_literal) add_text_bytes(text, at, &next->bytes);
        return;
    }
    for (uint32_t i = a->first_literal[at.state]; i < a->first_literal[at.state + 1]; i++) {
        uint8_t bytes[4];
        utf8proc_encode_char(a->literals[i], bytes);
        bool is_quote = text->escaping && bytes[0] == escaping_quote(text->escaping);
        byte_set_add(&next->bytes, is_quote ? '\\' : bytes[0]);
    }
}

literal_bytes chart_literal_bytes(const chart *c, thread_set set) {
    literal_bytes next = {0};
    for (uint32_t i = 0; i < set.count; i++) {
        item thread = chart_threads(c, set)[i];
        const rule *r = rule_at(c, thread.rule);
        if (r->kind == RULE_TEXT)
            add_text_literals(&r->text, thread.text, &next);
        else
            add_word_bytes(r->words, thread, &next.bytes);
    }
    /* The first byte is NUL and the last marks a control token, and neither is text to split. */
    next.is_open |= byte_set_has(&next.bytes, 0) || byte_set_has(&next.bytes, UINT8_MAX);
    next.bytes.bits[0] &= ~1ULL;
    next.bytes.bits[3] &= UINT64_MAX >> 1;
    return next;
}

bool chart_start(chart *c, const rule_set *grammar, workspace_gate *gate, int64_t work,
                 thread_set *first) {
    *c = (chart){.grammar = grammar,
                 .gate = gate,
                 .visits = calloc(grammar->count, sizeof *c->visits),
                 .checks_repeats = grammar->has_distinct_lists,
                 .work_left = work};
    if (!c->visits || !buffer_extend(&c->threads, 0)) return false;
    begin_step(c);
    open_call(c, grammar->root);
    c->has_ended = rule_at(c, grammar->root)->may_be_empty;
    *first = end_step(c, 0);
    return !chart_is_out_of_memory(c);
}

void chart_free(chart *c) {
    c->gate->held_bytes -= c->counted_bytes;
    buffer_free(&c->threads);
    buffer_free(&c->calls);
    buffer_free(&c->waiters);
    buffer_free(&c->seen_links);
    buffer_free(&c->seen_bits);
    buffer_free(&c->sequels);
    buffer_free(&c->text);
    buffer_free(&c->item_links);
    buffer_free(&c->watches);
    free(c->visits);
}
