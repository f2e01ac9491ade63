#include "text/grammar/compiler.h"

#include <string.h>

#include "base/common.h"
#include "text/grammar/automata/regex.h"
#include "text/utf8.h"

span span_join(workspace *w, span a, span b) {
    char *bytes = workspace_allocate(w, a.length + b.length + 1, 1);
    memcpy(bytes, a.bytes, a.length);
    memcpy(bytes + a.length, b.bytes, b.length);
    return (span){bytes, a.length + b.length};
}

span compiler_text(compiler *c, const char *text) {
    span bytes = span_of(text);
    if (utf8_valid_length(bytes.bytes, bytes.length) != bytes.length)
        workspace_fail(c->w, "a name or a marker is not valid UTF-8");
    return bytes;
}

span compiler_markup(compiler *c, const char *markup) {
    span left = compiler_text(c, markup);
    char *bytes = workspace_allocate(c->w, left.length, SPECIAL_BYTES), room[SPECIAL_BYTES];
    size_t length = 0;
    while (left.length > 0) {
        span piece = token_index_read_markup(c->tokens, &left, room);
        memcpy(bytes + length, piece.bytes, piece.length);
        length += piece.length;
    }
    return (span){bytes, length};
}

/* ---- Automata ---- */

typedef struct automaton_task {
    workspace *w;
    const void *(*make)(workspace *, const void *);
    const void *argument;
    const void *made;
} automaton_task;

static void make_automaton(void *argument) {
    automaton_task *task = argument;
    task->made = task->make(task->w, task->argument);
}

typedef struct outcome {
    const void *made;
    const char *failure;
} outcome;

const void *compiler_try_once(compiler *c, const char *kind, span key,
                              const void *(*make)(workspace *, const void *),
                              const void *argument) {
    workspace *w = c->w;
    key = span_join(w, (span){kind, strlen(kind) + 1}, key);
    uint32_t id = key_table_add(w, &c->automata, key.bytes, key.length);
    const outcome *known = c->automata.entries.items[id].value;
    if (known) {
        if (known->failure)
            strcpy(w->failure.message, known->failure); // NOLINT: it came from there
        return known->made;
    }
    outcome *result = workspace_allocate(w, 1, sizeof *result);
    automaton_task task = {w, make, argument, NULL};
    bool has_full_allowance = w->work_limit - w->work >= WORK_FOR_AUTOMATON;
    if (workspace_try(w, WORK_FOR_AUTOMATON, make_automaton, &task))
        result->made = task.made;
    else
        result->failure = workspace_print(w, "%s", w->failure.message);
    if (result->made || has_full_allowance) c->automata.entries.items[id].value = result;
    return result->made;
}

typedef struct regex_request {
    span pattern;
    bool anywhere;
} regex_request;

static const void *make_regex(workspace *w, const void *argument) {
    const regex_request *request = argument;
    return regex_compile(w, regex_parse(w, request->pattern), request->anywhere);
}

static const void *make_counted_regex(workspace *w, const void *argument) {
    const regex_request *request = argument;
    regex *tree = regex_parse(w, request->pattern);
    counted_text *made = workspace_allocate(w, 1, sizeof *made);
    made->length = regex_take_length(tree, request->anywhere);
    /* What was counted is anchored, and a search for it would only add a state. */
    made->language = regex_compile(w, tree, request->anywhere && made->length.max == UNLIMITED);
    return made;
}

static const void *make_text_before(workspace *w, const void *marker) {
    return automaton_before(w, span_of(marker));
}

const automaton *compiler_try_regex(compiler *c, span pattern, bool anywhere) {
    return compiler_try_once(c, anywhere ? "search" : "match", pattern, make_regex,
                             &(regex_request){pattern, anywhere});
}

const counted_text *compiler_try_counted_regex(compiler *c, span pattern, bool anywhere) {
    return compiler_try_once(c, anywhere ? "counted search" : "counted match", pattern,
                             make_counted_regex, &(regex_request){pattern, anywhere});
}

static const automaton *or_fail(compiler *c, const automaton *made) {
    if (!made) workspace_fail_again(c->w);
    return made;
}

const automaton *compiler_regex(compiler *c, const char *pattern) {
    return or_fail(c, compiler_try_regex(c, span_of(pattern), false));
}

const automaton *compiler_text_before(compiler *c, const char *markup) {
    span bytes = compiler_markup(c, markup);
    if (memchr(bytes.bytes, SPECIAL_MARK, bytes.length)) return c->any_text;
    return or_fail(c, compiler_try_once(c, "before", bytes, make_text_before, markup));
}

typedef struct automaton_pair {
    const automaton *a, *b;
} automaton_pair;

static const void *make_intersection(workspace *w, const void *argument) {
    const automaton_pair *pair = argument;
    return automaton_intersect(w, pair->a, pair->b);
}

static const void *make_difference(workspace *w, const void *argument) {
    const automaton_pair *pair = argument;
    return automaton_subtract(w, pair->a, pair->b);
}

const automaton *compiler_try_intersect(compiler *c, const automaton *a, const automaton *b) {
    if (a == c->any_text) return b;
    if (b == c->any_text || a == b) return a;
    automaton_pair pair = {a, b};
    return compiler_try_once(c, "both", (span){(const char *)&pair, sizeof pair}, make_intersection,
                             &pair);
}

const automaton *compiler_intersect(compiler *c, const automaton *a, const automaton *b) {
    return or_fail(c, compiler_try_intersect(c, a, b));
}

const automaton *compiler_subtract(compiler *c, const automaton *a, const automaton *b) {
    automaton_pair pair = {a, b};
    return or_fail(c, compiler_try_once(c, "without", (span){(const char *)&pair, sizeof pair},
                                        make_difference, &pair));
}

/* ---- Rules ---- */

static rule_id add_rule(compiler *c, rule added) {
    LIST_ADD(c->w, c->rules, added);
    return c->rules.count - 1;
}

/* Where the rule with this key is noted: RULE_NOTHING until it has been made. */
static rule_id *find_rule(compiler *c, rule_kind kind, span key) {
    key = span_join(c->w, (span){(const char *)&kind, sizeof kind}, key);
    uint32_t id = key_table_add(c->w, &c->rule_keys, key.bytes, key.length);
    while (c->keyed_rules.count <= id) LIST_ADD(c->w, c->keyed_rules, RULE_NOTHING);
    return &c->keyed_rules.items[id];
}

void compiler_start(compiler *c) {
    add_rule(c, (rule){.kind = RULE_CHOICE});
    add_rule(c, (rule){.kind = RULE_SEQUENCE, .may_be_empty = true});
    c->any_text = compiler_regex(c, "[^]*");
}

rule_id rule_words(compiler *c, span_list words) {
    span_list_sort(c->w, &words);
    bool has_empty = words.count > 0 && words.items[0].length == 0;
    uint32_t count = words.count - has_empty;
    if (count == 0) return has_empty ? RULE_EMPTY : RULE_NOTHING;
    rule_id unshared = RULE_NOTHING;
    rule_id *id = words.count == 1 ? find_rule(c, RULE_WORDS, words.items[0]) : &unshared;
    if (*id != RULE_NOTHING) return *id;
    span *kept = workspace_keep(c->w, words.items + has_empty, count, sizeof *kept);
    for (uint32_t i = 0; i < count; i++)
        kept[i].bytes = workspace_keep(c->w, kept[i].bytes, kept[i].length, 1);
    *id = add_rule(c, (rule){RULE_WORDS, .may_be_empty = has_empty, .count = count, .words = kept});
    return *id;
}

rule_id rule_word(compiler *c, span word) { return rule_words(c, (span_list){&word, 1, 1}); }

rule_id rule_text(compiler *c, const automaton *language, count_range length, escaping how) {
    if (length.min > length.max) return RULE_NOTHING;
    uint64_t key[] = {language->digest[0], language->digest[1], (uint64_t)length.min,
                      (uint64_t)length.max, how};
    rule_id *id = find_rule(c, RULE_TEXT, (span){(const char *)key, sizeof key});
    if (*id != RULE_NOTHING) return *id;
    text_rule text = text_rule_make(c->w, language, length, how);
    if (!text_can_finish(&text, STATE_START, 0)) return RULE_NOTHING;
    *id = add_rule(
        c, (rule){RULE_TEXT, .may_be_empty = text_is_complete(&text, TEXT_START), .text = text});
    return *id;
}

/* Enough for any usual layout, and too little for a model to get lost in. */
rule_id rule_space(compiler *c) {
    return rule_text(c, compiler_regex(c, "( |\r?\n[ \t]{0,64})?"), ANY_COUNT, UNESCAPED);
}

static rule_id add_parent(compiler *c, rule parent) {
    span key = {(const char *)parent.children, parent.count * sizeof(rule_id)};
    key = span_join(c->w, (span){(const char *)&parent.times, sizeof parent.times}, key);
    rule_id *id = find_rule(c, parent.kind, key);
    if (*id != RULE_NOTHING) return *id;
    parent.children = workspace_keep(c->w, parent.children, parent.count, sizeof(rule_id));
    *id = add_rule(c, parent);
    return *id;
}

rule_id rule_sequence(compiler *c, const rule_id *children, size_t count) {
    id_list kept = {0};
    bool may_be_empty = true;
    for (size_t i = 0; i < count; i++) {
        if (children[i] == RULE_NOTHING) return RULE_NOTHING;
        if (children[i] != RULE_EMPTY) LIST_ADD(c->w, kept, children[i]);
        may_be_empty &= c->rules.items[children[i]].may_be_empty;
    }
    if (kept.count < 2) return kept.count ? kept.items[0] : RULE_EMPTY;
    return add_parent(c, (rule){RULE_SEQUENCE, .may_be_empty = may_be_empty, .count = kept.count,
                                .children = kept.items});
}

rule_id rule_choice(compiler *c, const rule_id *children, size_t count) {
    id_list kept = {0};
    bool may_be_empty = false;
    for (size_t i = 0; i < count; i++) {
        if (children[i] != RULE_NOTHING) LIST_ADD(c->w, kept, children[i]);
        may_be_empty |= c->rules.items[children[i]].may_be_empty;
    }
    id_list_sort(&kept);
    if (kept.count < 2) return kept.count ? kept.items[0] : RULE_NOTHING;
    return add_parent(c, (rule){RULE_CHOICE, .may_be_empty = may_be_empty, .count = kept.count,
                                .children = kept.items});
}

rule_id rule_repeat(compiler *c, rule_id child, count_range times) {
    if (times.min > times.max) return RULE_NOTHING;
    if (times.max == 0) return RULE_EMPTY;
    if (c->rules.items[child].may_be_empty) times.min = 0;
    return add_parent(c, (rule){RULE_REPEAT, .may_be_empty = times.min == 0, .count = 1,
                                .children = &child, .times = times});
}

rule_id rule_members(compiler *c, id_list children, members_rule members, count_range times) {
    members.is_required = workspace_keep(c->w, members.is_required, children.count, sizeof(bool));
    times.min = (int32_t)max64(times.min, 1);
    const rule_id *kept = workspace_keep(c->w, children.items, children.count, sizeof *kept);
    return add_rule(c, (rule){RULE_MEMBERS, .count = children.count, .children = kept,
                              .times = times, .members = members});
}

rule_id rule_distinct(compiler *c, rule_id space, rule_id item, count_range times) {
    const rule_id children[] = {rule_word(c, span_of(",")), space, item};
    times.min = (int32_t)max64(times.min, 1);
    c->has_distinct_lists = true;
    return add_parent(c, (rule){RULE_DISTINCT, .count = COUNT_OF(children), .children = children,
                                .times = times});
}

rule_id rule_promise(compiler *c, bool may_be_empty) {
    return add_rule(c, (rule){RULE_CHOICE, .may_be_empty = may_be_empty});
}

void rule_fulfil(compiler *c, rule_id promise, id_list children) {
    id_list_sort(&children);
    const rule_id *kept = workspace_keep(c->w, children.items, children.count, sizeof *kept);
    c->rules.items[promise].children = kept;
    c->rules.items[promise].count = children.count;
}

/* ---- Which rules match anything ---- */

static bool is_possible(const rule *rules, const rule *r) {
    if (r->kind == RULE_WORDS || r->kind == RULE_TEXT || r->may_be_empty) return true;
    if (r->kind == RULE_DISTINCT) return rules[r->children[DISTINCT_ITEM]].is_possible;
    int64_t possible = 0, required = 0;
    for (uint32_t i = 0; i < r->count; i++) {
        bool is_required =
            r->kind == RULE_SEQUENCE || (r->kind == RULE_MEMBERS && r->members.is_required[i]);
        if (is_required && !rules[r->children[i]].is_possible) return false;
        possible += rules[r->children[i]].is_possible;
        required += is_required;
    }
    if (r->kind != RULE_MEMBERS) return possible > 0;
    return max64(required, r->times.min) <= r->times.max &&
           (possible >= r->times.min || rules[r->members.extra].is_possible);
}

void compiler_settle(compiler *c) {
    /* If this runs out of work, the rules that it has not reached are settled by the next call. */
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (uint32_t i = c->settled; i < c->rules.count; i++) {
            rule *r = &c->rules.items[i];
            workspace_spend(c->w, r->is_possible ? 1 : 1 + r->count);
            if (r->is_possible || !is_possible(c->rules.items, r)) continue;
            r->is_possible = has_changed = true;
        }
    }
    c->settled = c->rules.count;
}
