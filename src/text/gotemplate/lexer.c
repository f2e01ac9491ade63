/* A Go template's source to tokens. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "text/gotemplate/syntax.h"

typedef struct lexer {
    context *c;
    text source; /* a zero byte follows it */
    size_t at;
    bool follows_space;
    go_token *tokens; /* [count] */
    size_t count;
} lexer;

static bool is_space(char byte) { return byte && strchr(" \t\r\n", byte); }
static bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }
static const char *here(const lexer *l) { return l->source.bytes + l->at; }

static bool looks_at(const lexer *l, const char *wanted) {
    return strncmp(here(l), wanted, strlen(wanted)) == 0;
}

static void move_to(lexer *l, size_t at) {
    for (; l->at < at; l->at++) l->c->line += *here(l) == '\n';
}

static size_t find(const lexer *l, const char *wanted, size_t from) {
    return jinja_find(l->c, l->source, text_of(wanted), from);
}

/* Takes the source up to `end`. */
static go_token *add(lexer *l, go_token_kind kind, size_t end) {
    l->tokens = jinja_grow(l->c, l->tokens, l->count, sizeof *l->tokens);
    go_token *added = &l->tokens[l->count++];
    *added = (go_token){.kind = kind,
                        .line = l->c->line,
                        .follows_space = l->follows_space,
                        .spelling = text_part(l->source, l->at, end)};
    l->follows_space = false;
    move_to(l, end);
    return added;
}

/* ---- Constants ---- */

static int32_t read_digits(lexer *l, size_t *at, int count, int base) {
    int64_t code = 0;
    for (int i = 0; i < count; i++) {
        char digit[2] = {l->source.bytes[*at]}, *end;
        code = code * base + strtol(digit, &end, base);
        if (end == digit || code > 0x10FFFF) jinja_fail(l->c, "a malformed escape in quotes");
        ++*at;
    }
    return (int32_t)code;
}

/* One character between quotes. `*is_byte` tells \x and octal escapes from the rest. */
static int32_t read_quoted_character(lexer *l, size_t *at, char quote, bool *is_byte) {
    static const char LETTERS[] = "abfnrtv\\", MEANINGS[] = "\a\b\f\n\r\t\v\\";
    *is_byte = false;
    if (*at >= l->source.length || l->source.bytes[*at] == '\n')
        jinja_fail(l->c, "a quote is not closed on its line");
    if (l->source.bytes[*at] != '\\') return go_next_character(l->source, at);
    char letter = l->source.bytes[++*at];
    *is_byte = letter == 'x' || is_digit(letter);
    if (is_digit(letter)) {
        int32_t code = read_digits(l, at, 3, 8);
        if (code > 0xFF) jinja_fail(l->c, "an octal escape is over 377");
        return code;
    }
    ++*at;
    if (letter == quote) return quote;
    if (letter && strchr(LETTERS, letter)) return MEANINGS[strchr(LETTERS, letter) - LETTERS];
    if (letter != 'x' && letter != 'u' && letter != 'U')
        jinja_fail(l->c, "an unknown escape in quotes");
    return read_digits(l, at, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, 16);
}

static void lex_string(lexer *l) {
    size_t at = l->at + 1, begin = jinja_begin(l->c);
    while (l->source.bytes[at] != '"') {
        bool is_byte;
        int32_t character = read_quoted_character(l, &at, '"', &is_byte);
        if (is_byte)
            jinja_write(l->c, (text){.bytes = &(char){(char)character}, .length = 1});
        else
            jinja_write_character(l->c, character, ORIGIN_TEMPLATE);
    }
    go_value constant = go_string(jinja_end(l->c, begin));
    add(l, GO_TOKEN_CONSTANT, at + 1)->constant = constant;
}

static void lex_raw_string(lexer *l) {
    size_t end = find(l, "`", l->at + 1);
    if (end == NOT_FOUND) jinja_fail(l->c, "a raw string is not closed");
    text inside = text_part(l->source, l->at + 1, end);
    go_value constant = go_string(jinja_replace(l->c, inside, text_of("\r"), text_of(""), -1));
    add(l, GO_TOKEN_CONSTANT, end + 1)->constant = constant;
}

static void lex_character(lexer *l) {
    size_t at = l->at + 1;
    bool is_byte, is_empty = l->source.bytes[at] == '\'';
    int32_t character = read_quoted_character(l, &at, '\'', &is_byte);
    if (is_empty || l->source.bytes[at] != '\'')
        jinja_fail(l->c, "single quotes must hold one character; a string takes double quotes");
    add(l, GO_TOKEN_CONSTANT, at + 1)->constant = go_int(character);
}

static size_t word_end(const lexer *l, size_t at) {
    for (size_t next = at; at < l->source.length; at = next) {
        int32_t character = go_next_character(l->source, &next);
        if (character != '_' && !jinja_is_alpha(character) && !jinja_is_decimal(character)) break;
    }
    return at;
}

static go_value parse_number(lexer *l, text spelling) {
    size_t begin = jinja_begin(l->c);
    jinja_write(l->c, jinja_replace(l->c, spelling, text_of("_"), text_of(""), -1));
    const char *plain = jinja_end(l->c, begin).bytes;
    const char *digits = plain + (*plain == '+' || *plain == '-');
    const char *prefix = digits[0] == '0' && digits[1] ? strchr("bBoOxX", digits[1]) : NULL;
    int base = !prefix ? 0 : strchr("bB", *prefix) ? 2 : strchr("oO", *prefix) ? 8 : 16;
    if (prefix) digits += 2;
    char *end;
    errno = 0;
    go_value number;
    if (strpbrk(digits, prefix ? ".pP" : ".eE")) {
        number = (go_value){.kind = GO_FLOAT, .real = strtod(plain, &end)};
        errno = !isfinite(number.real);
    } else {
        uint64_t magnitude = strtoull(digits, &end, base);
        errno |= magnitude > (uint64_t)INT64_MAX + (*plain == '-');
        number = go_int((int64_t)(*plain == '-' ? -magnitude : magnitude));
    }
    if (errno || *end || end <= digits)
        jinja_fail(l->c, "%.*s is not a number that fits", TEXT_ARGUMENTS(spelling));
    return number;
}

static void lex_number(lexer *l) {
    const char *bytes = l->source.bytes;
    size_t end = word_end(l, l->at + 1);
    if (bytes[end] == '.') end = word_end(l, end + 1);
    if ((bytes[end] == '+' || bytes[end] == '-') && strchr("eEpP", bytes[end - 1]))
        end = word_end(l, end + 1);
    go_value constant = parse_number(l, text_part(l->source, l->at, end));
    add(l, GO_TOKEN_CONSTANT, end)->constant = constant;
}

/* ---- Actions ---- */

static void lex_word(lexer *l) {
    go_token *word = add(l, GO_TOKEN_WORD, word_end(l, l->at));
    bool is_true = text_is(word->spelling, "true"), is_nil = text_is(word->spelling, "nil");
    if (!is_true && !is_nil && !text_is(word->spelling, "false")) return;
    word->kind = GO_TOKEN_CONSTANT;
    word->constant = is_nil ? (go_value){.kind = GO_NIL} : go_bool(is_true);
}

static void lex_token(lexer *l) {
    char first = *here(l);
    if (first == '"') {
        lex_string(l);
    } else if (first == '`') {
        lex_raw_string(l);
    } else if (first == '\'') {
        lex_character(l);
    } else if (is_digit(first) || first == '+' || first == '-' ||
               (first == '.' && is_digit(here(l)[1]))) {
        lex_number(l);
    } else if (first == '$') {
        add(l, GO_TOKEN_VARIABLE, word_end(l, l->at + 1));
    } else if (first == '.' && word_end(l, l->at + 1) > l->at + 1) {
        l->at++;
        add(l, GO_TOKEN_FIELD, word_end(l, l->at));
    } else if (looks_at(l, ":=") || (first && strchr(".|(),=", first))) {
        add(l, GO_TOKEN_SIGN, l->at + 1 + (first == ':'));
    } else if (word_end(l, l->at) > l->at) {
        lex_word(l);
    } else {
        size_t end = l->at;
        go_next_character(l->source, &end);
        jinja_fail(l->c, "unexpected \"%.*s\" in an action", (int)(end - l->at), here(l));
    }
}

/* The length of the closing mark that is here, with any white space that it trims; or 0. */
static size_t closer_length(const lexer *l) {
    if (looks_at(l, "}}")) return 2;
    if (!is_space(*here(l)) || strncmp(here(l) + 1, "-}}", 3) != 0) return 0;
    return 4 + strspn(here(l) + 4, " \t\r\n");
}

static void skip_comment(lexer *l) {
    size_t end = find(l, "*/", l->at + 2);
    if (end == NOT_FOUND) jinja_fail(l->c, "a comment is not closed");
    move_to(l, end + 2);
    if (!closer_length(l)) jinja_fail(l->c, "a comment must end right at its }}");
    move_to(l, l->at + closer_length(l));
}

static void lex_action(lexer *l) {
    int line = add(l, GO_TOKEN_OPEN, l->at)->line;
    while (!closer_length(l)) {
        if (l->at == l->source.length) {
            l->c->line = line;
            jinja_fail(l->c, "this {{ is not closed");
        }
        if (is_space(*here(l))) {
            l->follows_space = true;
            move_to(l, l->at + 1);
        } else {
            lex_token(l);
        }
    }
    add(l, GO_TOKEN_CLOSE, l->at + closer_length(l))->spelling = text_of("}}");
}

const go_token *go_tokenize(context *c, text source) {
    size_t begin = jinja_begin(c);
    jinja_write(c, source);
    lexer l = {.c = c, .source = jinja_end(c, begin)};
    l.source.origins = NULL;
    const char *bytes = l.source.bytes;
    for (;;) {
        size_t open = find(&l, "{{", l.at), end = open == NOT_FOUND ? source.length : open;
        bool trims = open != NOT_FOUND && bytes[open + 2] == '-' && is_space(bytes[open + 3]);
        while (trims && end > l.at && is_space(bytes[end - 1])) end--;
        if (end > l.at) add(&l, GO_TOKEN_TEXT, end);
        if (open == NOT_FOUND) break;
        move_to(&l, open + (trims ? 4 : 2));
        if (looks_at(&l, "/*"))
            skip_comment(&l);
        else
            lex_action(&l);
    }
    add(&l, GO_TOKEN_END, l.at);
    return l.tokens;
}
