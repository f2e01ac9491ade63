/* Splits a template into tokens, with trim_blocks and lstrip_blocks on. */
#include "text/jinja/syntax.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

typedef struct lexer {
    context *c;
    text source; /* a zero byte follows it */
    size_t at;
    token *tokens; /* [count] */
    size_t count;
} lexer;

static const char *here(const lexer *l) { return l->source.bytes + l->at; }
static bool starts_with(const char *at, const char *prefix) {
    return strncmp(at, prefix, strlen(prefix)) == 0;
}

static void advance_to(lexer *l, size_t end) {
    for (; l->at < end; l->at++) l->c->line += *here(l) == '\n';
}

static size_t after_space(const lexer *l, size_t at) {
    text rest = text_part(l->source, at, l->source.length);
    return l->source.length - jinja_strip(l->c, rest, NULL, SIDE_LEFT).length;
}

/* Adds the token that runs from here to `end`. */
static token *emit(lexer *l, token_kind kind, size_t end) {
    l->tokens = jinja_grow(l->c, l->tokens, l->count, sizeof *l->tokens);
    token *added = &l->tokens[l->count++];
    *added =
        (token){.kind = kind, .line = l->c->line, .spelling = text_part(l->source, l->at, end)};
    advance_to(l, end);
    return added;
}

/* ---- Literals ---- */

/* Trimmed and zero-ended, without the underscores that may stand between digits. */
static text bare_digits(context *c, text t) {
    t = jinja_strip(c, t, NULL, SIDE_BOTH);
    size_t begin = jinja_begin(c);
    for (size_t i = 0; i < t.length; i++) {
        bool separates = t.bytes[i] == '_' && i > 0 && i + 1 < t.length &&
                         isalnum((uint8_t)t.bytes[i - 1]) && isxdigit((uint8_t)t.bytes[i + 1]);
        if (!separates) jinja_write(c, text_part(t, i, i + 1));
    }
    return jinja_end(c, begin);
}

bool jinja_parse_integer(context *c, text t, int base, int64_t *result) {
    t = bare_digits(c, t);
    const char *digits = t.bytes + (*t.bytes == '-' || *t.bytes == '+');
    int letter = *digits == '0' ? tolower((uint8_t)digits[1]) : 0;
    int prefix_base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 0;
    if (prefix_base && (base == 0 || base == prefix_base)) {
        base = prefix_base;
        digits += 2;
    }
    if (!isalnum((uint8_t)*digits)) return false;
    char *end;
    errno = 0;
    *result = strtoll(digits, &end, base ? base : 10);
    if (end != t.bytes + t.length) return false;
    if (errno == ERANGE) jinja_fail(c, "an integer does not fit in 64 bits");
    if (*t.bytes == '-') *result = -*result;
    return true;
}

bool jinja_parse_float(context *c, text t, double *result) {
    t = bare_digits(c, t);
    char *end;
    *result = strtod(t.bytes, &end);
    return t.length > 0 && end == t.bytes + t.length && !strpbrk(t.bytes, "xX(");
}

static const char *after_digits(const char *at) { return at + strspn(at, "0123456789_"); }

static void lex_number(lexer *l) {
    const char *start = here(l), *whole_end = after_digits(start), *end = whole_end;
    if (start[0] == '0' && start[1] && strchr("xXoObB", start[1])) {
        end = whole_end = start + 2 + strspn(start + 2, "0123456789abcdefABCDEF_");
    } else if (start[-1] != '.') { /* `rows.0.1` is two indexes */
        if (end[0] == '.' && isdigit((uint8_t)end[1])) end = after_digits(end + 1);
        if (*end == 'e' || *end == 'E') {
            const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
            if (isdigit((uint8_t)*exponent)) end = after_digits(exponent);
        }
    }
    token *t = emit(l, TOKEN_LITERAL, l->at + (size_t)(end - start));
    t->literal.kind = end == whole_end ? VALUE_INTEGER : VALUE_FLOAT;
    if (end == whole_end ? !jinja_parse_integer(l->c, t->spelling, 0, &t->literal.integer)
                         : !jinja_parse_float(l->c, t->spelling, &t->literal.real))
        jinja_fail(l->c, "'%.*s' is not a number", TEXT_ARGUMENTS(t->spelling));
}

/* `at` is just after a backslash. Returns the end of the escape. */
static const char *write_escaped(context *c, const char *at) {
    static const char LETTERS[] = "abfnrtv\\'\"", MEANINGS[] = "\a\b\f\n\r\t\v\\'\"";
    if (*at == '\n') return at + 1;
    const char *letter = *at ? strchr(LETTERS, *at) : NULL;
    if (letter) {
        jinja_write_character(c, MEANINGS[letter - LETTERS], ORIGIN_TEMPLATE);
        return at + 1;
    }
    size_t hex_count = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0, count = 0;
    char digits[9] = {0};
    at += hex_count > 0;
    for (; hex_count ? count < hex_count && isxdigit((uint8_t)*at)
                     : count < 3 && *at >= '0' && *at <= '7';
         count++)
        digits[count] = *at++;
    if (count < hex_count) jinja_fail(c, "an escape in a string lacks digits");
    int32_t character = count ? (int32_t)strtoul(digits, NULL, hex_count ? 16 : 8) : '\\';
    jinja_write_character(c, character, ORIGIN_TEMPLATE);
    return at;
}

static void lex_string(lexer *l) {
    const char *at = here(l), *end = l->source.bytes + l->source.length;
    char quote = *at++;
    size_t begin = jinja_begin(l->c);
    while (at < end && *at != quote) {
        if (*at == '\\')
            at = write_escaped(l->c, at + 1);
        else
            jinja_write(l->c, (text){.bytes = at++, .length = 1});
    }
    if (at == end) jinja_fail(l->c, "a string is never closed");
    value literal = value_string(jinja_end(l->c, begin));
    emit(l, TOKEN_LITERAL, (size_t)(at + 1 - l->source.bytes))->literal = literal;
}

/* ---- Tags ---- */

static size_t after_name(const lexer *l) {
    size_t end = l->at;
    for (size_t at = end; at < l->source.length; end = at) {
        int32_t character = jinja_next_character(l->source, &at);
        if (character != '_' && !jinja_is_alphanumeric(character)) break;
    }
    return end;
}

/* Returns 1 for an opening bracket, -1 for a closing one, and 0 otherwise. */
static int lex_symbol(lexer *l) {
    const char *at = here(l);
    if (!*at || !strchr("+-*/%~[](){}=!<>.:|,", *at))
        jinja_fail(l->c, "unexpected character '%.*s'",
                   (int)jinja_character_offset(l->c, text_of(at), 1), at);
    bool is_pair = (strchr("=!<>", *at) && at[1] == '=') || (strchr("*/", *at) && at[1] == *at);
    emit(l, TOKEN_SYMBOL, l->at + 1 + is_pair);
    return strchr("([{", *at) ? 1 : strchr(")]}", *at) ? -1 : 0;
}

/* If the tag's closer is at `at`, the end of it and of the white space that it removes; or 0. */
static size_t after_closer(const lexer *l, size_t at, const char *closer) {
    const char *bytes = l->source.bytes + at;
    bool is_output = *closer == '}';
    if (*bytes == '-' && starts_with(bytes + 1, closer)) return after_space(l, at + 3);
    if (*bytes == '+' && starts_with(bytes + 1, closer) && !is_output) return at + 3;
    if (!starts_with(bytes, closer)) return 0;
    return at + 2 + (bytes[2] == '\n' && !is_output);
}

static void lex_tag(lexer *l, const char *closer) {
    int first_line = l->c->line;
    for (int brackets = 0;;) {
        advance_to(l, after_space(l, l->at));
        if (l->at == l->source.length) {
            l->c->line = first_line;
            jinja_fail(l->c, "a tag lacks its '%s' or a closing bracket", closer);
        }
        size_t end = brackets > 0 ? 0 : after_closer(l, l->at, closer);
        if (end) {
            emit(l, TOKEN_TAG_END, end)->spelling = text_of(closer);
            return;
        }
        if (isdigit((uint8_t)*here(l)))
            lex_number(l);
        else if (*here(l) == '"' || *here(l) == '\'')
            lex_string(l);
        else if (after_name(l) > l->at)
            emit(l, TOKEN_NAME, after_name(l));
        else
            brackets += lex_symbol(l);
    }
}

static size_t after_opener(const lexer *l, size_t tag) {
    char sign = l->source.bytes[tag + 2];
    return tag + 2 + (sign == '-' || sign == '+');
}

/* Adds the text from here to the tag at `tag`, less the white space that the tag removes. */
static void lex_text_before(lexer *l, size_t tag) {
    const char *bytes = l->source.bytes;
    size_t end = tag;
    if (bytes[tag + 2] == '-') {
        end = l->at + jinja_strip(l->c, text_part(l->source, l->at, tag), NULL, SIDE_RIGHT).length;
    } else if (bytes[tag + 2] != '+' && bytes[tag + 1] != '{') {
        size_t line_start = tag;
        while (line_start > l->at && bytes[line_start - 1] != '\n') line_start--;
        if ((line_start == 0 || bytes[line_start - 1] == '\n') && after_space(l, line_start) == tag)
            end = line_start;
    }
    if (end > l->at) emit(l, TOKEN_TEXT, end);
    advance_to(l, tag);
}

/* If the tag at `tag` holds only `word`, where its closer starts; or 0. */
static size_t closer_after_word(const lexer *l, size_t tag, const char *word) {
    size_t at = after_space(l, after_opener(l, tag));
    if (!starts_with(l->source.bytes + at, word)) return 0;
    at = after_space(l, at + strlen(word));
    return after_closer(l, at, "%}") ? at : 0;
}

static void lex_raw(lexer *l, size_t closer) {
    /* trim_blocks does not apply to this one tag. */
    advance_to(l, l->source.bytes[closer] == '%' ? closer + 2 : after_closer(l, closer, "%}"));
    for (size_t tag = l->at;; tag += 2) {
        tag = jinja_find(l->c, l->source, text_of("{%"), tag);
        if (tag == NOT_FOUND) jinja_fail(l->c, "'raw' lacks its 'endraw'");
        closer = closer_after_word(l, tag, "endraw");
        if (!closer) continue;
        lex_text_before(l, tag);
        advance_to(l, after_closer(l, closer, "%}"));
        return;
    }
}

static void skip_comment(lexer *l) {
    size_t start = after_opener(l, l->at);
    size_t closer = jinja_find(l->c, l->source, text_of("#}"), start);
    if (closer == NOT_FOUND) jinja_fail(l->c, "a comment is never closed");
    size_t signed_end = closer > start ? after_closer(l, closer - 1, "#}") : 0;
    advance_to(l, signed_end ? signed_end : after_closer(l, closer, "#}"));
}

static size_t next_tag(const lexer *l) {
    const char *bytes = l->source.bytes;
    for (size_t at = l->at; at + 1 < l->source.length; at++)
        if (bytes[at] == '{' && bytes[at + 1] && strchr("{%#", bytes[at + 1])) return at;
    return NOT_FOUND;
}

/* As Jinja does, makes every line end with \n and drops the last one's. Also drops a BOM. */
static text normalized(context *c, text source) {
    if (source.length >= 3 && memcmp(source.bytes, "\xEF\xBB\xBF", 3) == 0)
        source = text_part(source, 3, source.length);
    char *bytes = jinja_allocate(c, source.length + 1, 1);
    size_t length = 0;
    for (size_t i = 0; i < source.length; i++) {
        if (source.bytes[i] == '\n' && i > 0 && source.bytes[i - 1] == '\r') continue;
        bytes[length++] = source.bytes[i] == '\r' ? '\n' : source.bytes[i];
    }
    if (length > 0 && bytes[length - 1] == '\n') bytes[--length] = '\0';
    return (text){.bytes = bytes, .length = length};
}

const token *jinja_tokenize(context *c, text source) {
    lexer l = {.c = c, .source = normalized(c, source)};
    for (size_t tag; (tag = next_tag(&l)) != NOT_FOUND;) {
        lex_text_before(&l, tag);
        char kind = l.source.bytes[tag + 1];
        size_t raw_closer = kind == '%' ? closer_after_word(&l, tag, "raw") : 0;
        if (raw_closer) {
            lex_raw(&l, raw_closer);
        } else if (kind == '#') {
            skip_comment(&l);
        } else {
            emit(&l, kind == '{' ? TOKEN_OUTPUT_BEGIN : TOKEN_BLOCK_BEGIN, after_opener(&l, tag));
            lex_tag(&l, kind == '{' ? "}}" : "%}");
        }
    }
    if (l.at < l.source.length) emit(&l, TOKEN_TEXT, l.source.length);
    emit(&l, TOKEN_END, l.at);
    return l.tokens;
}
