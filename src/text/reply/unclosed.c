#include "text/reply/unclosed.h"

#include <string.h>

#include "base/common.h"

enum { MAX_KEY_BYTES = 256 };

/* Whether the text starts with the tags around another parameter's key. */
static match_kind match_key(const markup *m, const grammar_style *style, span text) {
    match before = markup_match(m, style->before_key, text);
    if (before.kind != MATCH_WHOLE) return before.kind;
    span key = span_from(text, before.end);
    key.length = (size_t)min64((int64_t)key.length, MAX_KEY_BYTES);
    match after = markup_find(m, style->after_key, key);
    if (memchr(key.data, '\n', after.start)) return MATCH_NONE;
    if (after.kind == MATCH_WHOLE) return MATCH_WHOLE;
    return key.length < MAX_KEY_BYTES ? MATCH_PARTIAL : MATCH_NONE;
}

static bool ends_with_tag(span text) {
    while (text.length > 0 && markup_is_space(text.data[text.length - 1])) text.length--;
    return text.length > 0 && text.data[text.length - 1] == '>';
}

static unclosed_value match_unclosed(const reply_rules *rules, const call_form *form, span text,
                                     size_t at) {
    const markup *m = &rules->language->markup;
    const call_format *format = rules->language->format.calls;
    match remains = markup_match(m, format->broken_close, span_from(text, at));
    unclosed_value found = {.kind = remains.kind, .end = at, .resume = at + remains.end};
    if (remains.kind != MATCH_WHOLE) return found;
    span rest = span_from(text, found.resume);
    found.kind = match_key(m, &format->arguments, rest);
    if (found.kind != MATCH_NONE) return found;
    /* `between` starts as the tail does. */
    found.kind = reply_rules_match_name(rules, form->between, rest).kind;
    found.may_stop = found.kind == MATCH_PARTIAL && ends_with_tag(rest);
    if (found.kind == MATCH_WHOLE)
        found.calls_end = found.resume + markup_match(m, form->tail, rest).end;
    return found;
}

static match find_close(const reply_rules *rules, span text) {
    const reply_language *language = rules->language;
    return markup_find(&language->markup, language->format.calls->arguments.after_value, text);
}

unclosed_value unclosed_find(const reply_rules *rules, const call_form *form, span text,
                             size_t from) {
    for (size_t at = from, end = find_close(rules, text).start; at < end; at++) {
        unclosed_value found = match_unclosed(rules, form, text, at);
        if (found.kind != MATCH_NONE) return found;
    }
    return (unclosed_value){.kind = MATCH_NONE};
}

bool unclosed_is_in(const reply_rules *rules, const call_form *form, span text, bool in_value) {
    const reply_language *language = rules->language;
    for (; text.length > 0; in_value = !in_value) {
        if (!in_value) {
            const char *after_key = language->format.calls->arguments.after_key;
            match key = markup_find(&language->markup, after_key, text);
            if (key.kind != MATCH_WHOLE) break;
            text = span_from(text, key.end);
            continue;
        }
        unclosed_value found = unclosed_find(rules, form, text, 0);
        if (found.kind == MATCH_WHOLE || found.may_stop) return true;
        match close = find_close(rules, text);
        if (close.kind != MATCH_WHOLE) break;
        text = span_from(text, close.end);
    }
    return false;
}
