/* A grammar's text to its tree. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/common.h"
#include "text/grammar/gbnf/syntax.h"
#include "text/tokenizer/private.h"
#include "text/utf8.h"

enum { MAX_NESTING = 256, MAX_COUNT = 1 << 30, MAX_QUOTED_BYTES = 60 };

typedef struct parser {
    compiler *c;
    workspace *w;
    const char *source, *at;
    int depth; /* of groups, inside which a rule may go on over lines */
    key_table names;
    gbnf_syntax syntax;
    regex *ascii[128]; /* each character's leaf is made once */
} parser;

__attribute__((format(printf, 2, 3))) static _Noreturn void fail(const parser *p,
                                                                 const char *format, ...) {
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    int line = 1, column = 1;
    for (const char *at = p->source; at < p->at; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + !utf8_is_continuation(*at);
    }
    workspace_fail(p->w, "line %d, column %d: %s", line, column, reason);
}

/* For "%.*s": the start of a text, in whole characters. */
static int quoted_length(span text) {
    return (int)utf8_valid_length(text.bytes, min64(text.length, MAX_QUOTED_BYTES));
}

static bool take(parser *p, char byte) { return *p->at == byte && p->at++; }

static void expect(parser *p, char byte) {
    if (!take(p, byte)) fail(p, "expected %c", byte);
}

static void skip_space(parser *p, bool crosses_lines) {
    do p->at += strspn(p->at, crosses_lines ? " \t\r\n" : " \t");
    while (*p->at == '#' && (p->at += strcspn(p->at, "\r\n")));
}

static int32_t take_number(parser *p) {
    if (!isdigit((uint8_t)*p->at)) fail(p, "expected a number");
    int64_t number = 0;
    for (; isdigit((uint8_t)*p->at); p->at++) number = min64(number * 10 + *p->at - '0', MAX_COUNT);
    return (int32_t)number;
}

/* ---- Characters ---- */

/* A code beyond Unicode, as in [\x00-\UFFFFFFFF], becomes the first such. */
static int32_t take_hex(parser *p, int digits) {
    int64_t value = 0;
    for (int i = 0; i < digits; i++, p->at++) {
        if (!isxdigit((uint8_t)*p->at)) fail(p, "this escape needs %d hexadecimal digits", digits);
        value = value * 16 + (*p->at <= '9' ? *p->at - '0' : (*p->at | 32) - 'a' + 10);
    }
    return (int32_t)min64(value, LAST_CHARACTER + 1);
}

static int32_t take_character(parser *p, char closer) {
    if (!*p->at) fail(p, "expected %c", closer);
    if (!take(p, '\\')) {
        int32_t character = utf8_character(p->at);
        p->at += utf8_length(*p->at);
        return character;
    }
    if (take(p, 'x')) return take_hex(p, 2);
    if (take(p, 'u')) return take_hex(p, 4);
    if (take(p, 'U')) return take_hex(p, 8);
    if (take(p, 't')) return '\t';
    if (take(p, 'r')) return '\r';
    if (take(p, 'n')) return '\n';
    if (!*p->at || !strchr("\\\"[]-", *p->at))
        fail(p, "the escapes are \\n, \\r, \\t, \\x, \\u, \\U, \\\\, \\\", \\[, \\] and \\-");
    return *p->at++;
}

static void add_range(parser *p, character_set *set, int32_t first, int32_t last) {
    last = (int32_t)min64(last, LAST_CHARACTER);
    if (first <= last) LIST_ADD(p->w, *set, {first, last});
}

/* As in llama.cpp, NUL is not among all other characters. */
static regex *all_but(parser *p, character_set set) {
    add_range(p, &set, 0, 0);
    return regex_of_set(p->w, set, true);
}

static regex *parse_literal(parser *p) {
    regex *sequence = regex_new(p->w, REGEX_SEQUENCE);
    while (!take(p, '"')) {
        int32_t character = take_character(p, '"');
        regex *unshared = NULL, **leaf = character < 128 ? &p->ascii[character] : &unshared;
        if (!*leaf) {
            character_set set = {0};
            add_range(p, &set, character, character);
            *leaf = regex_of_set(p->w, set, false);
        }
        LIST_ADD(p->w, sequence->children, *leaf);
    }
    return sequence;
}

static regex *parse_class(parser *p) {
    bool is_negated = take(p, '^');
    if (take(p, ']')) return regex_new(p->w, REGEX_SEQUENCE); /* llama.cpp reads it as "" */
    character_set set = {0};
    while (!take(p, ']')) {
        int32_t first = take_character(p, ']');
        bool is_range = p->at[0] == '-' && p->at[1] != ']' && take(p, '-');
        add_range(p, &set, first, is_range ? take_character(p, ']') : first);
    }
    return is_negated ? all_but(p, set) : regex_of_set(p->w, set, false);
}

/* ---- Tokens. The matcher reads text, so any token but a control token stands for its text ---- */

static const vocabulary *words_of(const parser *p) { return &p->c->tokens->tokenizer->words; }

static void take_token_ids(parser *p, id_list *tokens) {
    do {
        int32_t first = take_number(p), last = take(p, '-') ? take_number(p) : first;
        if (last < first) fail(p, "a range of tokens runs backwards");
        if (!vocabulary_has(words_of(p), last)) fail(p, "the model has no token %d", last);
        for (int32_t token = first; token <= last; token++) LIST_ADD(p->w, *tokens, token);
    } while (take(p, ','));
    expect(p, ']');
    expect(p, '>');
}

static void take_token_spelling(parser *p, id_list *tokens) {
    const char *end = strchr(p->at, '>');
    if (!end) fail(p, "a < is not closed");
    span spelling = {p->at - 1, (size_t)(end + 2 - p->at)};
    lathe_token token = token_index_find(p->c->tokens, spelling);
    if (token < 0)
        fail(p, "the model has no token %.*s; put text in quotes", quoted_length(spelling),
             spelling.bytes);
    LIST_ADD(p->w, *tokens, token);
    p->at = end + 1;
}

static span token_word(parser *p, lathe_token token) {
    span word = token_index_bytes(p->c->tokens, token, workspace_allocate(p->w, SPECIAL_BYTES, 1));
    bool is_control = word.length > 0 && (uint8_t)word.bytes[0] == SPECIAL_MARK;
    if (!is_control && utf8_valid_length(word.bytes, word.length) != word.length)
        fail(p, "token %d is a part of a character, which is not supported", token);
    return word;
}

static rule_id one_of_tokens(parser *p, id_list tokens) {
    span_list words = {0};
    for (uint32_t i = 0; i < tokens.count; i++) {
        span word = token_word(p, (lathe_token)tokens.items[i]);
        if (word.length > 0) LIST_ADD(p->w, words, word);
    }
    return rule_words(p->c, words);
}

/* Any text has no control token. An added token is kept out by keeping out its spelling. */
static rule_id text_without_tokens(parser *p, id_list tokens) {
    skip_space(p, p->depth > 0);
    bool may_be_empty = take(p, '*');
    if (!may_be_empty && !take(p, '+')) fail(p, "a negated token is supported only before * or +");
    const automaton *language = compiler_any_text(p->c);
    for (uint32_t i = 0; i < tokens.count; i++) {
        lathe_token token = (lathe_token)tokens.items[i];
        span word = token_word(p, token);
        if (word.length == 0 || (uint8_t)word.bytes[0] == SPECIAL_MARK) continue;
        if (words_of(p)->entries[token].kind != TOKEN_ADDED)
            fail(p, "token %d is ordinary text, and negating one is not supported", token);
        const char *spelling = span_join(p->w, word, span_of("")).bytes;
        language = compiler_intersect(p->c, language, compiler_text_before(p->c, spelling));
    }
    return rule_text(p->c, language, (count_range){!may_be_empty, UNLIMITED}, UNESCAPED);
}

static regex *parse_tokens(parser *p) {
    bool is_negated = take(p, '!');
    expect(p, '<');
    id_list tokens = {0};
    (take(p, '[') ? take_token_ids : take_token_spelling)(p, &tokens);
    rule_id made = is_negated ? text_without_tokens(p, tokens) : one_of_tokens(p, tokens);
    symbol *leaf = workspace_allocate(p->w, 1, sizeof *leaf);
    *leaf = (symbol){.call.kind = REGEX_CALL,
                     .made = made,
                     .is_made = true,
                     .may_be_empty = p->c->rules.items[made].may_be_empty,
                     .is_irregular = true};
    return &leaf->call;
}

/* ---- Rules ---- */

/* llama.cpp has no underscore in names, but the grammars written for vLLM do. */
static bool is_in_name(char byte) {
    return (uint8_t)byte < 128 && (isalnum((uint8_t)byte) || byte == '-' || byte == '_');
}

static symbol *take_symbol(parser *p) {
    span name = {p->at, 0};
    while (is_in_name(name.bytes[name.length])) name.length++;
    if (name.length == 0) fail(p, "expected the name of a rule");
    uint32_t id = key_table_add(p->w, &p->names, name.bytes, name.length);
    if (id == p->syntax.symbols.count) {
        symbol *made = workspace_allocate(p->w, 1, sizeof *made);
        *made = (symbol){.call.kind = REGEX_CALL, .name = name, .first_use = p->at};
        LIST_ADD(p->w, p->syntax.symbols, made);
        if (span_equals(name, span_of("root"))) p->syntax.root = made;
    }
    p->at += name.length;
    return p->syntax.symbols.items[id];
}

static regex *parse_choice(parser *p);

static regex *parse_group(parser *p) {
    if (++p->depth > MAX_NESTING) fail(p, "groups nest more than %d deep", MAX_NESTING);
    regex *inner = parse_choice(p);
    expect(p, ')');
    p->depth--;
    return inner;
}

/* NULL if none is next. */
static regex *parse_atom(parser *p) {
    if (take(p, '"')) return parse_literal(p);
    if (take(p, '[')) return parse_class(p);
    if (take(p, '(')) return parse_group(p);
    if (take(p, '.')) return all_but(p, (character_set){0});
    if (*p->at == '<' || *p->at == '!') return parse_tokens(p);
    return is_in_name(*p->at) ? &take_symbol(p)->call : NULL;
}

static void parse_count(parser *p, regex *repeat) {
    if (!take(p, '{')) {
        repeat->min = *p->at == '+';
        repeat->max = *p->at++ == '?' ? 1 : REGEX_UNBOUNDED;
        return;
    }
    skip_space(p, p->depth > 0);
    repeat->min = repeat->max = take_number(p);
    skip_space(p, p->depth > 0);
    if (take(p, ',')) {
        skip_space(p, p->depth > 0);
        repeat->max = *p->at == '}' ? REGEX_UNBOUNDED : take_number(p);
        skip_space(p, p->depth > 0);
    }
    if (repeat->max != REGEX_UNBOUNDED && repeat->max < repeat->min)
        fail(p, "a count runs backwards");
    expect(p, '}');
}

static regex *parse_repeats(parser *p, regex *atom) {
    enum { MAX_COUNTS_IN_A_ROW = 8 };
    for (int counts = 0;; counts++) {
        skip_space(p, p->depth > 0);
        if (!*p->at || !strchr("*+?{", *p->at)) return atom;
        if (counts == MAX_COUNTS_IN_A_ROW) fail(p, "more than %d counts come in a row", counts);
        regex *repeat = regex_new(p->w, REGEX_REPEAT);
        LIST_ADD(p->w, repeat->children, atom);
        parse_count(p, repeat);
        atom = repeat;
    }
}

/* A list of one is that one. */
static regex *simplest(regex *list) {
    return list->children.count == 1 ? list->children.items[0] : list;
}

static regex *parse_choice(parser *p) {
    regex *choice = regex_new(p->w, REGEX_CHOICE);
    do {
        skip_space(p, true);
        regex *sequence = regex_new(p->w, REGEX_SEQUENCE);
        for (regex *atom; (atom = parse_atom(p));)
            LIST_ADD(p->w, sequence->children, parse_repeats(p, atom));
        LIST_ADD(p->w, choice->children, simplest(sequence));
    } while (take(p, '|'));
    return simplest(choice);
}

/* A later definition takes the place of an earlier one. */
static void parse_rule(parser *p) {
    symbol *defined = take_symbol(p);
    skip_space(p, false);
    if (strncmp(p->at, "::=", 3) != 0) fail(p, "expected ::=, as in GBNF's root ::= \"yes\"");
    p->at += 3;
    regex *definition = parse_choice(p);
    if (*p->at && !strchr("\r\n", *p->at)) fail(p, "expected the end of the rule");
    defined->call.children.count = 0;
    LIST_ADD(p->w, defined->call.children, definition);
}

gbnf_syntax gbnf_parse(compiler *c, const char *source) {
    parser p = {.c = c, .w = c->w, .source = source, .at = source};
    for (skip_space(&p, true); *p.at; skip_space(&p, true)) parse_rule(&p);
    for (uint32_t i = 0; i < p.syntax.symbols.count; i++) {
        const symbol *each = p.syntax.symbols.items[i];
        p.at = each->first_use;
        if (each->call.children.count == 0)
            fail(&p, "the rule \"%.*s\" is not defined", quoted_length(each->name),
                 each->name.bytes);
    }
    if (!p.syntax.root) workspace_fail(c->w, "it has no rule named \"root\"");
    return p.syntax;
}
