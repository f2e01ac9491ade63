#include "text/reply/markup.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

enum { ID_LENGTH = 9, MAX_PATTERN_PARTS = 32, MAX_RUN_BYTES = 64 };

size_t markup_space(span text) {
    size_t length = 0;
    while (length < text.length && length < MARKUP_MAX_SPACE && markup_is_space(text.data[length]))
        length++;
    return length;
}

/* ---- Control tokens ---- */

char markup_byte_of(const markup *m, lathe_token token) {
    for (int i = 0; i < m->count; i++)
        if (m->tokens[i] == token) return (char)(MARKUP_FIRST_CONTROL + i);
    return 0;
}

void markup_learn(markup *m, const vocabulary *words, const char *pattern) {
    for (const char *at = pattern; at && (at = strpbrk(at, "<[")); at++) {
        const char *last = strchr(at, *at == '<' ? '>' : ']');
        lathe_token token = last ? vocabulary_find(words, at, (size_t)(last + 1 - at)) : NO_TOKEN;
        if (token == NO_TOKEN || words->entries[token].kind != TOKEN_CONTROL ||
            markup_byte_of(m, token))
            continue;
        assert(m->count < MARKUP_MAX_CONTROLS);
        m->tokens[m->count] = token;
        m->spellings[m->count++] = vocabulary_spelling(words, token);
    }
}

void markup_decode(const markup *m, text_decoder *decoder, lathe_token token, buffer *text) {
    char byte = markup_byte_of(m, token);
    if (!byte) {
        text_decoder_push(decoder, token, text);
        return;
    }
    text_decoder_flush(decoder, text);
    buffer_append(text, &byte, 1);
}

static void append_with(const markup *spellings, buffer *out, span text) {
    size_t start = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (!markup_is_control(text.data[i])) continue;
        buffer_append(out, text.data + start, i - start);
        if (spellings)
            buffer_append_string(
                out, spellings->spellings[(uint8_t)text.data[i] - MARKUP_FIRST_CONTROL]);
        start = i + 1;
    }
    buffer_append(out, text.data + start, text.length - start);
}

void markup_append_spelled(const markup *m, buffer *out, span text) { append_with(m, out, text); }
void markup_append_text(buffer *out, span text) { append_with(NULL, out, text); }

/* ---- Matching ---- */

/* The byte of a reply that the pattern's next character, or control token, stands for. */
static char take_byte(const markup *m, const char **pattern) {
    for (int i = 0; i < m->count; i++) {
        const char *spelling = m->spellings[i];
        if (*spelling != **pattern || strncmp(*pattern, spelling, strlen(spelling)) != 0) continue;
        *pattern += strlen(spelling);
        return (char)(MARKUP_FIRST_CONTROL + i);
    }
    return *(*pattern)++;
}

/* `pattern` is just past a "("; the result is just past its ")". */
static const char *skip_group(const char *pattern) {
    for (int depth = 1; depth > 0; pattern++) depth += (*pattern == '(') - (*pattern == ')');
    return pattern;
}

/* An optional group is taken wherever it fits. */
static match match_from(const markup *m, const char *pattern, span text, size_t at) {
    while (*pattern) {
        if (*pattern == ')') {
            pattern++;
        } else if (at >= text.length) {
            return (match){.kind = MATCH_PARTIAL};
        } else if (*pattern == '(') {
            match with = match_from(m, ++pattern, text, at);
            if (with.kind != MATCH_NONE) return with;
            pattern = skip_group(pattern);
        } else if (*pattern == '~' || *pattern == '#') {
            at += *pattern++ == '#' ? ID_LENGTH : markup_space(span_from(text, at));
            if (at >= text.length) return (match){.kind = MATCH_PARTIAL};
        } else if (*pattern == '%') {
            while (at < text.length && text.data[at] >= '0' && text.data[at] <= '9') at++;
            pattern++;
        } else if (take_byte(m, &pattern) != text.data[at++]) {
            return (match){.kind = MATCH_NONE};
        }
    }
    return (match){.kind = MATCH_WHOLE, .end = at};
}

match markup_match(const markup *m, const char *pattern, span text) {
    return match_from(m, pattern, text, 0);
}

match markup_find(const markup *m, const char *plain, span text) {
    const char *rest = plain;
    char first = take_byte(m, &rest);
    for (size_t at = 0; at < text.length; at++) {
        if (text.data[at] != first) continue;
        match found = match_from(m, rest, text, at + 1);
        found.start = at;
        if (found.kind != MATCH_NONE) return found;
    }
    return (match){MATCH_NONE, text.length, text.length};
}

/* ---- As a grammar ---- */

/* Reads up to the end of the pattern, or past the ")" that ends this group. */
static grammar_part describe_group(grammar_builder *builder, const char **pattern) {
    grammar_part parts[MAX_PATTERN_PARTS];
    size_t count = 0;
    while (**pattern && **pattern != ')') {
        size_t run = strcspn(*pattern, "~()#%");
        char text[MAX_RUN_BYTES];
        assert(count < MAX_PATTERN_PARTS && run < sizeof text);
        snprintf(text, sizeof text, "%.*s", (int)run, *pattern);
        char sign = **pattern;
        *pattern += run ? run : 1;
        parts[count++] = run           ? grammar_markup(builder, text)
                         : sign == '~' ? grammar_space(builder)
                         : sign == '%' ? grammar_regex(builder, "[0-9]{1,6}")
                         : sign == '#'
                             ? grammar_regex(builder, "[A-Za-z0-9]{9}")
                             : grammar_repeat(builder, describe_group(builder, pattern), 0, 1);
    }
    if (**pattern) ++*pattern;
    return count ? grammar_sequence(builder, parts, count) : grammar_text(builder, "");
}

grammar_part markup_grammar(grammar_builder *builder, const char *pattern) {
    return describe_group(builder, &pattern);
}
