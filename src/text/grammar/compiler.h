/* Making rules. Equal ones are made once, so that a matcher follows them once. */
#pragma once

#include "text/grammar/grammar.h"
#include "text/grammar/rules.h"
#include "text/grammar/token_index.h"

/* Limits on work, in the workspace's units. */
enum {
    WORK_FOR_GRAMMAR = 64 << 20,
    WORK_FOR_SCHEMA = 24 << 20,
    WORK_FOR_AUTOMATON = 8 << 20,
};

enum { RULE_NOTHING, RULE_EMPTY }; /* the first two: no text at all, and the empty text */

typedef struct compiler {
    workspace *w;
    const token_index *tokens;
    LIST(rule) rules;
    key_table rule_keys;
    id_list keyed_rules; /* [rule_keys] */
    key_table automata;
    const automaton *any_text;
    key_table styles;
    id_list any_arguments; /* [styles] */
    json_object *schema;   /* the latest one parsed, held here so that a failure cannot leak it */
    uint32_t settled;      /* rules below this know whether they are possible */
    bool has_distinct_lists;
} compiler;

void compiler_start(compiler *c);
/* Works out which of the rules made since the last call are possible. */
void compiler_settle(compiler *c);

/* What is remembered under `key`, which `make` is asked for the first time. NULL, with the
 * workspace's failure set, if that fails; and so for each function with "try" in its name. */
const void *compiler_try_once(compiler *c, const char *kind, span key,
                              const void *(*make)(workspace *, const void *), const void *argument);

typedef struct counted_text {
    const automaton *language;
    count_range length;
} counted_text;

const counted_text *compiler_try_counted_regex(compiler *c, span pattern, bool anywhere);
const automaton *compiler_try_regex(compiler *c, span pattern, bool anywhere);
/* For our own patterns, which match as a whole. */
const automaton *compiler_regex(compiler *c, const char *pattern);
static inline const automaton *compiler_any_text(const compiler *c) { return c->any_text; }
/* Text that does not have `markup` in it, or run into it early. */
const automaton *compiler_text_before(compiler *c, const char *markup);
const automaton *compiler_try_intersect(compiler *c, const automaton *a, const automaton *b);
const automaton *compiler_intersect(compiler *c, const automaton *a, const automaton *b);
const automaton *compiler_subtract(compiler *c, const automaton *a, const automaton *b);

/* The bytes that a grammar reads for a text, or for markup. */
span compiler_text(compiler *c, const char *text);
span compiler_markup(compiler *c, const char *markup);

span span_join(workspace *w, span a, span b);

rule_id rule_words(compiler *c, span_list words);
rule_id rule_word(compiler *c, span word);
rule_id rule_text(compiler *c, const automaton *language, count_range length, escaping how);
rule_id rule_space(compiler *c);
rule_id rule_sequence(compiler *c, const rule_id *children, size_t count);
rule_id rule_choice(compiler *c, const rule_id *children, size_t count);
rule_id rule_repeat(compiler *c, rule_id child, count_range times);
rule_id rule_members(compiler *c, id_list children, members_rule members, count_range times);
rule_id rule_distinct(compiler *c, rule_id space, rule_id item, count_range times);

/* For recursion: a choice whose children come later. */
rule_id rule_promise(compiler *c, bool may_be_empty);
void rule_fulfil(compiler *c, rule_id promise, id_list children);

#define RULE_LIST(...) \
    (const rule_id[]){__VA_ARGS__}, sizeof((rule_id[]){__VA_ARGS__}) / sizeof(rule_id)
#define SEQUENCE(c, ...) rule_sequence((c), RULE_LIST(__VA_ARGS__))
#define CHOICE(c, ...) rule_choice((c), RULE_LIST(__VA_ARGS__))
#define ANY_COUNT ((count_range){0, UNLIMITED})
