#include "text/reply/learned_format.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "text/gotemplate/go_template.h"
#include "text/reply/markup.h"

#define PATTERN_SIGNS "~()#"
#define NAME CHAT_MARKER "1"
#define ARGUMENTS "{\"x\":\"" CHAT_MARKER "2\"}"
#define CALL "{\"function\": {\"name\": \"" NAME "\", \"arguments\": " ARGUMENTS "}}"
#define CHAT_WITH(reply)                                                                      \
    "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\"}}], \"messages\": " \
    "[{\"role\": \"user\", \"content\": \"q\"}, {\"role\": \"assistant\", " reply "}, "       \
    "{\"role\": \"user\", \"content\": \"q\"}]}"

/* ---- What the template writes around two calls ---- */

/* before NAME middle ARGUMENTS between NAME middle ARGUMENTS after */
typedef struct sample {
    span before, middle, between, after;
} sample;

static span span_between(const char *start, const char *end) {
    return (span){start, (size_t)(end - start)};
}

static span trim(span text, const char *leading) {
    while (text.length && (markup_is_space(*text.data) || strchr(leading, *text.data)))
        text = span_from(text, 1);
    while (text.length && markup_is_space(text.data[text.length - 1])) text.length--;
    return text;
}

/* Takes `*rest` past `marker`, and gives what came before that. */
static bool take_until(const char **rest, const char *marker, span *passed) {
    const char *found = strstr(*rest, marker);
    if (!found) return false;
    *passed = span_between(*rest, found);
    *rest = found + strlen(marker);
    return true;
}

/* `calls` without the start that it shares with `prompt`, which never ends inside a tag. */
static const char *skip_shared_start(const char *calls, span prompt) {
    size_t shared = 0, whole = 0;
    for (bool in_tag = false; shared < prompt.length && calls[shared] == prompt.data[shared];) {
        in_tag = calls[shared] == '<' || (in_tag && calls[shared] != '>');
        shared++;
        if (!in_tag) whole = shared;
    }
    return calls + (shared == prompt.length ? shared : whole);
}

/* The same for the end that it shares with `rest`. */
static span drop_shared_end(span calls, span rest) {
    size_t shared = 0, whole = 0;
    for (bool in_tag = false; shared < calls.length && shared < rest.length;) {
        char byte = calls.data[calls.length - 1 - shared];
        if (byte != rest.data[rest.length - 1 - shared]) break;
        in_tag = byte == '>' || (in_tag && byte != '<');
        shared++;
        if (!in_tag) whole = shared;
    }
    return (span){calls.data, calls.length - (shared == rest.length ? shared : whole)};
}

/* `answer` is the same chat with a plain reply, so what the two share is not part of the calls. */
static bool take_sample(const char *answer, const char *calls, sample *s) {
    span prompt, again;
    if (!take_until(&answer, CHAT_MARKER, &prompt)) return false;
    calls = skip_shared_start(calls, prompt);
    if (!take_until(&calls, NAME, &s->before) || !take_until(&calls, ARGUMENTS, &s->middle) ||
        !take_until(&calls, NAME, &s->between) || !take_until(&calls, ARGUMENTS, &again))
        return false;
    s->before = trim(s->before, "");
    s->after = drop_shared_end((span){calls, strlen(calls)}, (span){answer, strlen(answer)});
    return true;
}

/* ---- From that to patterns ---- */

/* False once a pattern is too long, or would need a sign as plain text. */
typedef struct pattern_writer {
    bool is_sound;
} pattern_writer;

static void put(pattern_writer *w, char *pattern, span text) {
    size_t length = strlen(pattern);
    if (length && pattern[length - 1] == '~' && text.length && *text.data == '~')
        text = span_from(text, 1);
    w->is_sound &= length + text.length < LEARNED_PATTERN_BYTES;
    if (w->is_sound) memcpy(pattern + length, text.data, text.length);
}

static void put_signs(pattern_writer *w, char *pattern, const char *signs) {
    put(w, pattern, (span){signs, strlen(signs)});
}

static void put_plain(pattern_writer *w, char *pattern, span text) {
    for (size_t i = 0; i < text.length; i++) w->is_sound &= !strchr(PATTERN_SIGNS, text.data[i]);
    put(w, pattern, text);
}

/* Models do not keep to a template's white space. */
static void put_loose(pattern_writer *w, char *pattern, span text, bool is_json) {
    for (size_t i = 0; i < text.length; i++) {
        bool is_spaced = markup_is_space(text.data[i]) || (is_json && strchr("{:,", text.data[i]));
        if (is_spaced && text.data[i] != '{') put_signs(w, pattern, "~");
        if (!markup_is_space(text.data[i])) put_plain(w, pattern, (span){text.data + i, 1});
        if (is_spaced) put_signs(w, pattern, "~");
    }
}

/* Each call is a JSON object. Templates are careless of the brackets and commas of their list. */
static void write_json_form(pattern_writer *w, learned_format *f, const sample *s,
                            const char *brace) {
    span opener = trim(span_between(s->before.data, brace), "");
    span head = span_between(brace, s->before.data + s->before.length);
    bool opens_list = opener.length && opener.data[opener.length - 1] == '[';
    put_plain(w, f->opener.text, opener);
    if (opener.length) put_signs(w, f->head.text, opens_list ? "~" : "~([~)");
    put_loose(w, f->head.text, head, true);
    put_loose(w, f->middle.text, s->middle, true);

    w->is_sound &= s->between.length >= head.length;
    if (!w->is_sound) return;
    put_signs(w, f->between.text, "~}~(,~)");
    put_loose(w, f->between.text,
              trim((span){s->between.data, s->between.length - head.length}, "},"), false);
    put_signs(w, f->between.text, "~");
    put_loose(w, f->between.text, span_from(s->between, s->between.length - head.length), true);

    span closer = trim(s->after, "}]");
    put_signs(w, f->tail.text, opens_list ? "~}~]" : "~}(~])");
    if (closer.length) put_signs(w, f->tail.text, "~");
    put_loose(w, f->tail.text, closer, false);
}

/* Tags set a name and its arguments apart, and the first of them opens the calls. */
static void write_tagged_form(pattern_writer *w, learned_format *f, const sample *s) {
    size_t length = strcspn(s->before.data, ">]");
    length = length < s->before.length ? length + 1 : s->before.length;
    w->is_sound &= length > 0 && s->middle.length > 0;
    put_plain(w, f->opener.text, (span){s->before.data, length});
    put_signs(w, f->head.text, "~");
    put_loose(w, f->head.text, span_from(s->before, length), false);
    put_loose(w, f->middle.text, s->middle, false);
    put_loose(w, f->between.text, s->between, false);
    put_loose(w, f->tail.text, trim(s->after, ""), false);
}

static void learn_calls(learned_format *f, const char *answer, const char *calls) {
    sample s;
    if (!take_sample(answer, calls, &s)) return;
    pattern_writer w = {true};
    const char *brace = memchr(s.before.data, '{', s.before.length);
    if (brace)
        write_json_form(&w, f, &s, brace);
    else
        write_tagged_form(&w, f, &s);
    if (!w.is_sound) return;
    f->calls = (call_format){.name = "template",
                             .forms = {{*f->opener.text ? f->opener.text : NULL, f->head.text,
                                        f->middle.text, f->between.text, f->tail.text, NULL}}};
    f->format.calls = &f->calls;
}

static void learn_reasoning(learned_format *f, const go_template_traits *traits) {
    const char *open = traits->thinking_open, *close = traits->thinking_close;
    if (!open || strpbrk(open, PATTERN_SIGNS) || strpbrk(close, PATTERN_SIGNS) ||
        strlen(open) + strlen(close) >= LEARNED_PATTERN_BYTES)
        return;
    f->reasoning = (reasoning_format){.open = open, .close = close, .forced_close = close};
    f->format.reasoning = &f->reasoning;
}

static lathe_status render(const jinja_template *compiled, const char *text, jinja_budget *budget,
                           jinja_output *output) {
    json_object *variables;
    TRY(json_parse_text(text, strlen(text), &variables, NULL));
    lathe_status status = jinja_render(compiled, variables, NULL, budget, output, NULL);
    json_object_put(variables);
    return status;
}

lathe_status learned_format_create(const jinja_template *compiled, learned_format **out,
                                   lathe_error *error) {
    learned_format *f = *out = calloc(1, sizeof *f);
    if (!f) return FAIL_MEMORY(error);
    const go_template_traits *traits = go_template_describe(compiled);
    learn_reasoning(f, traits);
    if (!traits->names_calls) return LATHE_OK;
    jinja_output answer = {0}, calls = {0};
    jinja_budget budget = {0};
    lathe_status status =
        render(compiled, CHAT_WITH("\"content\": \"" CHAT_MARKER "\""), &budget, &answer);
    if (status == LATHE_OK)
        status =
            render(compiled, CHAT_WITH("\"tool_calls\": [" CALL "," CALL "]"), &budget, &calls);
    if (status == LATHE_OK) learn_calls(f, answer.text, calls.text);
    jinja_output_free(&answer);
    jinja_output_free(&calls);
    return status == LATHE_ERROR_MEMORY ? FAIL_MEMORY(error) : LATHE_OK;
}
