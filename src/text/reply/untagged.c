#include "text/reply/untagged.h"

#include <string.h>

#include "base/common.h"
#include "base/json.h"

#define NAME_KEY "{~\"name\"~:~\""

/* Patterns of what comes before the first name, and after the last call. */
static const char *const WRAPPERS[][2] = {
    {"~([~)" NAME_KEY, ""},
    {"~```(json)~([~)" NAME_KEY, "```"},
    {"~<tools>~([~)" NAME_KEY, "</tools>"},
    {"~<function_call>~([~)" NAME_KEY, "</function_call>"},
};

static match_kind find_first_call(untagged_scan *scan, const reply_rules *rules, span text) {
    match_kind best = MATCH_NONE;
    for (size_t i = 0; i < COUNT_OF(WRAPPERS) && best != MATCH_WHOLE; i++) {
        match_kind kind = reply_rules_match_name(rules, WRAPPERS[i][0], text).kind;
        if (kind > best) best = kind;
        if (kind != MATCH_WHOLE) continue;
        scan->closing = WRAPPERS[i][1];
        scan->first = scan->at =
            (size_t)((const char *)memchr(text.data, '{', text.length) - text.data);
    }
    return best;
}

/* Reads to the end of the object that is open or starts here. False if the text ends first. */
static bool pass_object(untagged_scan *scan, span text) {
    while (scan->at < text.length) {
        char byte = text.data[scan->at++];
        if (scan->is_escaped)
            scan->is_escaped = false;
        else if (scan->in_string && byte == '\\')
            scan->is_escaped = true;
        else if (byte == '"')
            scan->in_string = !scan->in_string;
        else if (!scan->in_string && (byte == '{' || byte == '}'))
            scan->depth += byte == '{' ? 1 : -1;
        if (scan->depth == 0) return true;
    }
    return false;
}

/* Passes over what may part two calls. True if an object is open, or starts there. */
static bool find_object(untagged_scan *scan, span text) {
    if (scan->depth > 0) return true;
    for (; scan->at < text.length; scan->at++) {
        char byte = text.data[scan->at];
        if (!markup_is_space(byte) && byte != ',' && byte != ']') return byte == '{';
    }
    return false;
}

static match_kind match_closing(const untagged_scan *scan, const reply_rules *rules, span text) {
    span rest = span_from(text, scan->at);
    match found = markup_match(&rules->language->markup, scan->closing, rest);
    if (found.kind != MATCH_WHOLE) return found.kind;
    rest = span_from(rest, found.end);
    return markup_space(rest) == rest.length ? MATCH_WHOLE : MATCH_NONE;
}

bool untagged_may_be(untagged_scan *scan, const reply_rules *rules, span text) {
    /* A reply that has a grammar from its first token can only call in the format's own way. */
    if (!rules->calls || rules->whole) return false;
    if (!scan->closing) {
        match_kind kind = find_first_call(scan, rules, text);
        if (kind != MATCH_WHOLE) return kind == MATCH_PARTIAL;
    }
    while (find_object(scan, text))
        if (!pass_object(scan, text)) return true;
    return match_closing(scan, rules, text) != MATCH_NONE;
}

/* ---- Once the answer is whole ---- */

static json_object *parse(const char *text, size_t length, bool *failed) {
    json_object *value = NULL;
    *failed |= json_parse_text(text, length, &value, NULL) == LATHE_ERROR_MEMORY;
    return value;
}

static bool fits(const reply_rules *rules, const char *name, const char *arguments, bool *failed) {
    grammar_matcher *matcher = grammar_matcher_create(rules->calls_as_json, false);
    bool is_taken = matcher && grammar_matcher_accept_markup(matcher, name, strlen(name)) &&
                    grammar_matcher_accept_markup(matcher, arguments, strlen(arguments)) &&
                    grammar_matcher_may_end(matcher);
    *failed |= !matcher || grammar_matcher_is_out_of_memory(matcher);
    grammar_matcher_free(matcher);
    return is_taken;
}

/* Appends the call's name and arguments, each with a zero byte. False if it is no call. */
static bool read_call(const reply_rules *rules, span object, buffer *calls) {
    json_object *call = parse(object.data, object.length, &calls->failed);
    json_object *given = json_get(call, json_get(call, "arguments") ? "arguments" : "parameters");
    json_object *arguments = json_object_is_type(given, json_type_string)
                                 ? parse(json_object_get_string(given),
                                         (size_t)json_object_get_string_len(given), &calls->failed)
                                 : json_object_get(given);
    const char *name = json_get_string(call, "name", ""), *text = NULL;
    if (json_object_is_type(arguments, json_type_object) && json_object_object_length(call) == 2) {
        text = json_object_to_json_string_ext(arguments, JSON_C_TO_STRING_NOSLASHESCAPE);
        calls->failed |= !text;
    }
    bool is_call = text && fits(rules, name, text, &calls->failed);
    if (is_call) buffer_printf(calls, "%s%c%s%c", name, 0, text, 0);
    json_object_put(arguments);
    json_object_put(call);
    return is_call;
}

static bool read_calls(const reply_rules *rules, span text, buffer *calls) {
    untagged_scan scan = {0};
    if (!untagged_may_be(&scan, rules, text) || !scan.closing || scan.depth > 0 ||
        match_closing(&scan, rules, text) != MATCH_WHOLE)
        return false;
    for (scan.at = scan.first; find_object(&scan, text);) {
        size_t start = scan.at;
        pass_object(&scan, text);
        if (!read_call(rules, (span){text.data + start, scan.at - start}, calls)) return false;
    }
    return !calls->failed;
}

bool untagged_read(const reply_rules *rules, span text, untagged_visitor *visit, void *context,
                   bool *failed) {
    buffer calls = {0};
    bool is_calls = read_calls(rules, text, &calls);
    for (size_t at = 0; is_calls && at < calls.length;) {
        const char *name = calls.data + at, *arguments = name + strlen(name) + 1;
        visit(context, name, arguments);
        at = rules->only_one_call ? calls.length : at + strlen(name) + strlen(arguments) + 2;
    }
    *failed |= calls.failed;
    buffer_free(&calls);
    return is_calls;
}
