/* A grammar's tree to rules.
 *
 * Masks are quick where most tokens lie inside one run of an automaton, and slow where the chart
 * has to follow each character. So the largest parts that are regular become automata. */
#include "base/common.h"
#include "text/grammar/gbnf/gbnf.h"
#include "text/grammar/gbnf/syntax.h"
#include "text/utf8.h"

/* Sizes count the nodes of a tree, with calls and counts written out. One count, as in
 * char{0,2000}, may be larger than a run of parts, since it cannot be divided. */
enum { MAX_RUN_SIZE = 2000, MAX_COUNTED_SIZE = 60000, TOO_LARGE = 1 << 20, IRREGULAR = 1 << 30 };

typedef __typeof__((regex){0}.children) node_list;

typedef struct translator {
    compiler *c;
    LIST(symbol *) owed; /* those whose rules have been promised */
    key_table divided;   /* choices by address, each with a symbol for its nested branches */
    uint32_t search, continuations;
    int32_t steps_left; /* of the search under way */
} translator;

static regex *only_child(const regex *node) { return node->children.items[0]; }

/* Half of the work is kept for the plain translation, which needs no search and no large automaton.
 */
static bool has_spare_work(const translator *t) {
    return t->c->w->work_limit - t->c->w->work > WORK_FOR_GRAMMAR / 2;
}

/* ---- Which parts are regular ---- */

static int64_t measure(translator *t, regex *node, uint32_t continuation);

/* A rule may call itself only as its last step: the same `continuation` then follows both. */
static int64_t measure_call(translator *t, symbol *called, uint32_t continuation) {
    if (called->is_irregular) return IRREGULAR;
    if (called->search == t->search && called->continuation == continuation) return 1;
    if (called->is_entered) return IRREGULAR;
    called->search = t->search;
    called->continuation = continuation;
    called->is_entered = true;
    int64_t size = measure(t, only_child(&called->call), continuation);
    called->is_entered = false;
    called->is_irregular = size == IRREGULAR;
    return size;
}

static int64_t measure(translator *t, regex *node, uint32_t continuation) {
    workspace_spend(t->c->w, 1);
    if (--t->steps_left < 0) return TOO_LARGE;
    if (node->kind == REGEX_CALL) return measure_call(t, (symbol *)node, continuation);
    int64_t size = 1;
    for (uint32_t i = 0; i < node->children.count; i++) {
        bool is_last = node->kind == REGEX_REPEAT
                           ? node->max == 1
                           : node->kind == REGEX_CHOICE || i + 1 == node->children.count;
        int64_t part =
            measure(t, node->children.items[i], is_last ? continuation : ++t->continuations);
        if (part >= TOO_LARGE) return part;
        size += node->kind == REGEX_REPEAT ? part * max64(1, max64(node->min, node->max)) : part;
    }
    return min64(size, TOO_LARGE);
}

static int64_t size_of(translator *t, regex *node) {
    if (!has_spare_work(t)) return TOO_LARGE;
    t->search++;
    t->steps_left = MAX_RUN_SIZE;
    return measure(t, node, 0);
}

/* ---- Which rules match the empty text ---- */

static bool may_be_empty(workspace *w, const regex *node) {
    workspace_spend(w, 1);
    if (node->kind == REGEX_CALL) return ((const symbol *)node)->may_be_empty;
    if (node->kind == REGEX_SET) return false;
    if (node->kind == REGEX_REPEAT && node->min == 0) return true;
    bool is_choice = node->kind == REGEX_CHOICE;
    for (uint32_t i = 0; i < node->children.count; i++)
        if (may_be_empty(w, node->children.items[i]) == is_choice) return is_choice;
    return !is_choice;
}

/* From the last, since a rule is usually named before those that it calls. */
static void find_empty_rules(workspace *w, gbnf_syntax syntax) {
    for (bool has_changed = true; has_changed;) {
        has_changed = false;
        for (uint32_t i = syntax.symbols.count; i-- > 0;) {
            symbol *each = syntax.symbols.items[i];
            workspace_spend(w, 1);
            if (!each->may_be_empty && may_be_empty(w, only_child(&each->call)))
                each->may_be_empty = has_changed = true;
        }
    }
}

/* ---- Literals and automata ---- */

static bool is_character(const regex *node) {
    return node->kind == REGEX_SET && node->set.count == 1 &&
           node->set.items[0].first == node->set.items[0].last &&
           utf8proc_codepoint_valid(node->set.items[0].first);
}

/* Whether the node is a fixed text, and which. */
static bool spell(workspace *w, regex *node, span *word) {
    node_list characters = node->kind == REGEX_SEQUENCE ? node->children : (node_list){&node, 1, 1};
    for (uint32_t i = 0; i < characters.count; i++)
        if (!is_character(characters.items[i])) return false;
    uint8_t *bytes = workspace_allocate(w, characters.count + 1, 4);
    *word = (span){(const char *)bytes, 0};
    for (uint32_t i = 0; i < characters.count; i++)
        word->length += (size_t)utf8proc_encode_char(characters.items[i]->set.items[0].first,
                                                     bytes + word->length);
    return true;
}

static const void *make_automaton(workspace *w, const void *tree) {
    return regex_compile(w, tree, false);
}

/* NULL if it is too large. Equal nodes over the same children share one. */
static const automaton *try_automaton(translator *t, const regex *node) {
    int32_t head[] = {node->kind, node->min, node->max};
    span parts =
        node->kind == REGEX_SET
            ? (span){(const char *)node->set.items, node->set.count * sizeof *node->set.items}
            : (span){(const char *)node->children.items, node->children.count * sizeof(regex *)};
    span key = {(const char *)head, sizeof head};
    if (parts.length > 0) key = span_join(t->c->w, key, parts);
    return compiler_try_once(t->c, "grammar", key, make_automaton, node);
}

/* What a name stands for, through a few that only name another. */
static regex *resolve(regex *node) {
    enum { MAX_LINKS = 8 };
    for (int i = 0; i < MAX_LINKS && node->kind == REGEX_CALL && node->children.count > 0; i++)
        node = only_child(node);
    return node;
}

static rule_id run_of_set(translator *t, regex *set, count_range length) {
    regex run = {REGEX_REPEAT, .children = {&set, 1, 1}, .max = REGEX_UNBOUNDED};
    const automaton *language = try_automaton(t, &run);
    if (!language) workspace_fail_again(t->c->w);
    return rule_text(t->c, language, length, UNESCAPED);
}

static bool try_text(translator *t, regex *node, rule_id *made) {
    int64_t limit = node->kind == REGEX_REPEAT ? MAX_COUNTED_SIZE : MAX_RUN_SIZE;
    const automaton *language = size_of(t, node) <= limit ? try_automaton(t, node) : NULL;
    if (language) *made = rule_text(t->c, language, ANY_COUNT, UNESCAPED);
    return language != NULL;
}

/* ---- Rules ---- */

static rule_id translate(translator *t, regex *node);

static rule_id translate_call(translator *t, symbol *called) {
    if (!called->is_made) {
        called->made = rule_promise(t->c, called->may_be_empty);
        called->is_made = true;
        LIST_ADD(t->c->w, t->owed, called);
    }
    return called->made;
}

/* A rule for some of a choice's branches, made once for that choice. */
static rule_id translate_later(translator *t, const regex *choice, regex *branches) {
    workspace *w = t->c->w;
    uintptr_t address = (uintptr_t)choice;
    uint32_t id = key_table_add(w, &t->divided, &address, sizeof address);
    if (!t->divided.entries.items[id].value) {
        symbol *unnamed = workspace_allocate(w, 1, sizeof *unnamed);
        LIST_ADD(w, unnamed->call.children, branches);
        unnamed->may_be_empty = may_be_empty(w, branches);
        t->divided.entries.items[id].value = unnamed;
    }
    return translate_call(t, (symbol *)t->divided.entries.items[id].value);
}

/* Adds the rules for a list's children, with each run of regular ones as one rule. */
static void translate_runs(translator *t, const regex *list, id_list *rules) {
    regex **children = list->children.items;
    for (uint32_t first = 0, end; first < list->children.count; first = end) {
        int64_t size = 1 + size_of(t, children[first]);
        for (end = first + 1; end < list->children.count && size <= MAX_RUN_SIZE; end++)
            if ((size += size_of(t, children[end])) > MAX_RUN_SIZE) break;
        regex run = {list->kind, .children = {children + first, end - first, end - first}};
        rule_id made;
        if (end - first > 1 && try_text(t, &run, &made))
            LIST_ADD(t->c->w, *rules, made);
        else
            for (uint32_t i = first; i < end; i++)
                LIST_ADD(t->c->w, *rules, translate(t, children[i]));
    }
}

static rule_id translate_sequence(translator *t, const regex *sequence) {
    id_list parts = {0};
    translate_runs(t, sequence, &parts);
    return rule_sequence(t->c, parts.items, parts.count);
}

static rule_id translate_choice(translator *t, const regex *choice) {
    workspace *w = t->c->w;
    span_list words = {0};
    regex others = {.kind = REGEX_CHOICE};
    for (uint32_t i = 0; i < choice->children.count; i++) {
        span word;
        if (spell(w, resolve(choice->children.items[i]), &word))
            LIST_ADD(w, words, word);
        else
            LIST_ADD(w, others.children, choice->children.items[i]);
    }
    id_list ways = {0};
    LIST_ADD(w, ways, rule_words(t->c, words));
    translate_runs(t, &others, &ways);
    return rule_choice(t->c, ways.items, ways.count);
}

/* (text | nested)* is text* (nested text*)*, in which the text is one run and has one parse.
 * The nested branches are put off, as a named rule's are, since they may lead back here. */
static bool try_mixed_loop(translator *t, const regex *choice, bool needs_one, rule_id *made) {
    compiler *c = t->c;
    regex *regular = regex_new(c->w, REGEX_CHOICE), *others = regex_new(c->w, REGEX_CHOICE);
    for (uint32_t i = 0; i < choice->children.count; i++) {
        regex *child = choice->children.items[i];
        regex *list = size_of(t, child) <= MAX_RUN_SIZE ? regular : others;
        LIST_ADD(c->w, list->children, child);
    }
    regex loop = {REGEX_REPEAT, .children = {&regular, 1, 1}, .min = 1, .max = REGEX_UNBOUNDED};
    rule_id text;
    if (regular->children.count == 0 || others->children.count == 0 || !try_text(t, &loop, &text))
        return false;
    rule_id any_text = CHOICE(c, text, RULE_EMPTY);
    rule_id turn = SEQUENCE(c, translate_later(t, choice, others), any_text);
    *made = CHOICE(c, SEQUENCE(c, text, rule_repeat(c, turn, ANY_COUNT)),
                   rule_repeat(c, turn, (count_range){needs_one, UNLIMITED}));
    return true;
}

static rule_id translate_repeat(translator *t, regex *repeat) {
    compiler *c = t->c;
    count_range times = {repeat->min, repeat->max == REGEX_UNBOUNDED ? UNLIMITED : repeat->max};
    regex *child = resolve(only_child(repeat));
    if (child->kind == REGEX_SET && times.min <= MAX_COUNTED_SIZE)
        return run_of_set(t, child, times);
    rule_id made;
    if (try_text(t, repeat, &made)) return made;
    bool is_loop = times.max == UNLIMITED && times.min <= 1;
    if (is_loop && child->kind == REGEX_CHOICE && try_mixed_loop(t, child, times.min, &made))
        return made;
    return rule_repeat(c, translate(t, only_child(repeat)), times);
}

static rule_id translate(translator *t, regex *node) {
    if (node->kind == REGEX_CALL) return translate_call(t, (symbol *)node);
    if (node->kind == REGEX_REPEAT) return translate_repeat(t, node);
    span word;
    if (spell(t->c->w, node, &word)) return rule_word(t->c, word);
    if (node->kind == REGEX_SET) return run_of_set(t, node, (count_range){1, 1});
    rule_id made;
    if (try_text(t, node, &made)) return made;
    return node->kind == REGEX_CHOICE ? translate_choice(t, node) : translate_sequence(t, node);
}

rule_id gbnf_compile(compiler *c, const char *source) {
    size_t length = strlen(source);
    if (length > GBNF_MAX_BYTES)
        workspace_fail(c->w, "it has %zu bytes, and the limit is %d", length, GBNF_MAX_BYTES);
    if (utf8_valid_length(source, length) != length) workspace_fail(c->w, "it is not valid UTF-8");
    gbnf_syntax syntax = gbnf_parse(c, source);
    find_empty_rules(c->w, syntax);
    translator t = {.c = c};
    rule_id root = translate_call(&t, syntax.root);
    for (uint32_t i = 0; i < t.owed.count; i++) {
        const symbol *owed = t.owed.items[i];
        rule_id made = translate(&t, only_child(&owed->call));
        rule_fulfil(c, owed->made, (id_list){&made, 1, 1});
    }
    compiler_settle(c);
    if (!c->rules.items[root].is_possible) workspace_fail(c->w, "it matches no text");
    return root;
}
