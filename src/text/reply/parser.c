#include "text/reply/parser.h"

#include <string.h>

#include "base/common.h"
#include "text/reply/unclosed.h"

/* What a pass over the pending text has yet to use. Each step uses some, or changes the place, or
 * does neither because it needs more. */
typedef struct cursor {
    span text;
    bool is_end;     /* no more will come, so nothing is held back */
    bool is_stopped; /* a stop token follows the text */
} cursor;

static void use(cursor *c, size_t length) { c->text = span_from(c->text, length); }

void reply_output_clear(reply_output *output) {
    buffer_truncate(&output->reasoning, 0);
    buffer_truncate(&output->answer, 0);
    buffer_truncate(&output->call_pieces, 0);
    buffer_truncate(&output->call_text, 0);
}

void reply_parser_init(reply_parser *parser, const reply_rules *rules) {
    static const parser_place PLACES[] = {[OPENS_AT_START] = AT_START,
                                          [OPENS_IN_REASONING] = IN_REASONING,
                                          [OPENS_AFTER_REASONING] = AFTER_CLOSE,
                                          [OPENS_IN_ANSWER] = AT_START};
    bool may_not_open = rules->has_fixed_answer &&
                        (rules->opening == OPENS_AFTER_REASONING || rules->reasoning_budget == 0);
    *parser = (reply_parser){.rules = rules,
                             .markup = &rules->language->markup,
                             .place = PLACES[rules->opening],
                             .has_reasoned = !rules->reasoning || may_not_open,
                             .reasoning_has_text = rules->has_begun_reasoning,
                             .gap_left = rules->gap};
}

void reply_parser_free(reply_parser *parser) {
    buffer_free(&parser->pending);
    buffer_free(&parser->buried);
    buffer_free(&parser->calls_so_far);
    arguments_free(&parser->arguments);
    if (parser->call_matcher) grammar_matcher_free(parser->call_matcher);
    buffer_free(&parser->output.reasoning);
    buffer_free(&parser->output.answer);
    buffer_free(&parser->output.call_pieces);
    buffer_free(&parser->output.call_text);
}

/* ---- Finding where a call opens ---- */

typedef struct opening {
    match_kind kind;
    size_t start, end; /* of the opener */
    const call_form *form;
} opening;

enum {
    NEEDS_NAME = 1,   /* an opener alone is not enough */
    NEEDS_OPENER = 2, /* a head alone is not enough */
};

static opening match_opening(const reply_parser *p, span text, unsigned needs) {
    const call_format *format = p->rules->calls ? p->rules->language->format.calls : NULL;
    opening best = {.kind = MATCH_NONE};
    if (!format) return best;
    for (int i = 0; i < call_form_count(format); i++) {
        const call_form *form = &format->forms[i];
        if (!form->opener && (needs & NEEDS_OPENER)) continue;
        match opener = markup_match(p->markup, form->opener ? form->opener : "", text);
        if (opener.kind == MATCH_WHOLE && (!form->opener || (needs & NEEDS_NAME)))
            opener.kind =
                reply_rules_match_name(p->rules, form->head, span_from(text, opener.end)).kind;
        if (opener.kind > best.kind) best = (opening){opener.kind, 0, opener.end, form};
    }
    return best;
}

/* With none, `start` is the text's length. */
static opening find_opening(const reply_parser *p, const cursor *c, size_t from, unsigned needs) {
    for (size_t at = from; p->rules->calls && at < c->text.length; at++) {
        opening found = match_opening(p, span_from(c->text, at), needs | NEEDS_OPENER);
        if (found.kind == MATCH_WHOLE || (found.kind == MATCH_PARTIAL && !c->is_end))
            return (opening){found.kind, at, at + found.end, found.form};
    }
    return (opening){.kind = MATCH_NONE, .start = c->text.length};
}

/* A matcher that has accepted `text` as the start of the calls, or NULL. */
static grammar_matcher *match_calls(reply_parser *p, span text) {
    buffer spelled = {0};
    markup_append_spelled(p->markup, &spelled, text);
    grammar_matcher *matcher =
        spelled.failed ? NULL : grammar_matcher_create(p->rules->calls, false);
    p->failed |= !matcher;
    if (matcher && !grammar_matcher_accept_markup(matcher, spelled.data, spelled.length)) {
        p->failed |= grammar_matcher_is_out_of_memory(matcher);
        grammar_matcher_free(matcher);
        matcher = NULL;
    }
    buffer_free(&spelled);
    return matcher;
}

static void begin_calls(reply_parser *p, const call_form *form) {
    p->form = form;
    p->place = BEFORE_NAME;
    if (form->opener) buffer_append_string(&p->calls_so_far, form->opener);
}

/* The token that completes an opener may bring more, which no call starts with. Then it is text. */
static bool open_calls(reply_parser *p, span text, opening found) {
    grammar_matcher *matcher = match_calls(p, span_from(text, found.start));
    if (!matcher) return false;
    if (p->unfinished.length &&
        !grammar_matcher_accept_markup(matcher, p->unfinished.data, p->unfinished.length)) {
        p->failed |= grammar_matcher_is_out_of_memory(matcher);
        grammar_matcher_free(matcher);
        return false;
    }
    p->call_matcher = matcher;
    begin_calls(p, found.form);
    return true;
}

/* ---- Reasoning and the answer ---- */

/* The text's length without the white space, or only the newlines, at its end. */
static size_t trimmed(span text, bool only_newlines) {
    size_t end = text.length;
    while (end > 0 && text.length - end < MARKUP_MAX_SPACE &&
           (only_newlines ? text.data[end - 1] == '\n' : markup_is_space(text.data[end - 1])))
        end--;
    return end;
}

static buffer *part_that_buries(reply_parser *p) {
    return p->place == IN_ANSWER ? &p->output.answer : &p->output.reasoning;
}

static void release_buried(reply_parser *p) {
    markup_append_spelled(p->markup, part_that_buries(p), span_of(&p->buried));
    buffer_truncate(&p->buried, 0);
}

/* Whether `pattern` follows `skipped` bytes; if so, all are used. Sets `may_yet` if it is too soon.
 */
static bool take(reply_parser *p, cursor *c, size_t skipped, const char *pattern, bool *may_yet) {
    if (!pattern) return false;
    match found = markup_match(p->markup, pattern, span_from(c->text, skipped));
    if (found.kind == MATCH_WHOLE) use(c, skipped + found.end);
    *may_yet |= found.kind == MATCH_PARTIAL;
    return found.kind == MATCH_WHOLE;
}

static void read_start(reply_parser *p, cursor *c) {
    const reasoning_format *format = p->rules->reasoning;
    size_t space = markup_space(c->text);
    if (p->buried.length > 0 && space == c->text.length) return;
    release_buried(p);

    opening call = match_opening(p, span_from(c->text, space), 0);
    call.start = space;
    bool may_yet = call.kind == MATCH_PARTIAL;
    if (call.kind == MATCH_WHOLE && open_calls(p, c->text, call))
        use(c, space + call.end);
    else if (!p->has_reasoned &&
             take(p, c, *format->open == ' ' ? 0 : space, format->open, &may_yet))
        p->place = IN_REASONING;
    else if (format && take(p, c, 0, format->aside_header, &may_yet))
        p->place = IN_ASIDE;
    else if (format && format->answer_header) /* half a header is not an answer */
        p->place = take(p, c, 0, format->answer_header, &may_yet) ? IN_ANSWER : AT_START;
    else if (c->is_end || !(may_yet || untagged_may_be(&p->untagged, p->rules, c->text)))
        p->place = IN_ANSWER;
}

static void read_reasoning(reply_parser *p, cursor *c) {
    p->has_reasoned = true;
    while (!p->reasoning_has_text && c->text.length > 0 && c->text.data[0] == '\n') use(c, 1);
    match close = markup_find(p->markup, p->rules->reasoning->close, c->text);
    bool is_closed = close.kind == MATCH_WHOLE;
    cursor body = {.text = {c->text.data, is_closed || !c->is_end ? close.start : c->text.length},
                   .is_end = is_closed || c->is_end};
    opening call = {.kind = MATCH_WHOLE};
    if (p->buried.length == 0) call = find_opening(p, &body, 0, NEEDS_NAME);

    /* Newlines before a marker are framing, so those at the end wait to see what follows. */
    size_t used = trimmed((span){c->text.data, call.start}, true);
    markup_append_text(&p->output.reasoning, (span){c->text.data, used});
    if (call.kind == MATCH_WHOLE) {
        size_t end = trimmed(body.text, true);
        buffer_append(&p->buried, c->text.data + used, end - used);
        used = end;
    }
    p->reasoning_has_text |= used > 0;
    use(c, is_closed ? close.end : used);
    if (is_closed) p->place = AFTER_CLOSE;
}

static void read_after_close(reply_parser *p, cursor *c) {
    const char *next_message = p->rules->reasoning->next_message;
    bool may_yet = false;
    if (next_message && !take(p, c, 0, next_message, &may_yet)) return;
    for (; p->gap_left > 0 && c->text.length > 0 && c->text.data[0] == '\n'; p->gap_left--)
        use(c, 1);
    if (p->gap_left == 0 || c->text.length > 0) p->place = AT_START;
}

static void read_aside(reply_parser *p, cursor *c) {
    match close = markup_find(p->markup, p->rules->reasoning->close, c->text);
    markup_append_text(&p->output.answer, (span){c->text.data, close.start});
    use(c, close.kind == MATCH_WHOLE ? close.end : close.start);
    if (close.kind == MATCH_WHOLE) p->place = AFTER_CLOSE;
}

static bool may_call_in_answer(const reply_parser *p) {
    return p->rules->calls && !p->rules->has_fixed_answer;
}

/* A control token shows only where it is quoted. */
static void say(reply_parser *p, cursor *c, size_t length) {
    for (size_t i = 0; i < length; i++) {
        span byte = {c->text.data + i, 1};
        if (!markup_is_control(*byte.data) || prose_place_of(p->prose) == IN_CODE)
            markup_append_spelled(p->markup, &p->output.answer, byte);
        prose_follow(&p->prose, byte);
    }
    use(c, length);
}

/* Buries text up to the end of the code. True if that came, so that the call was only shown. */
static bool read_call_in_code(reply_parser *p, cursor *c) {
    size_t length = prose_follow_code(&p->prose, c->text);
    buffer_append(&p->buried, c->text.data, length);
    use(c, length);
    if (c->text.length > 0) release_buried(p);
    return c->text.length > 0;
}

/* Whether the model means to call, once the text has reached an opener. Until then no mask leads it
 * on, as the marker may be quoted. */
static match_kind confirm_opening(const reply_parser *p, span text, opening call,
                                  prose_place place) {
    if (place != BETWEEN_SENTENCES)
        return match_opening(p, span_from(text, call.start), NEEDS_NAME | NEEDS_OPENER).kind;
    /* Here any start of a call will do, which open_calls checks. */
    bool goes_on = call.end + markup_space(span_from(text, call.end)) < text.length;
    return goes_on || markup_is_control(text.data[call.start]) ? MATCH_WHOLE : MATCH_PARTIAL;
}

/* Reads past the next opener. True if that was only mentioned, so that the answer goes on. */
static bool read_to_opener(reply_parser *p, cursor *c) {
    opening call = find_opening(p, c, 0, 0);
    /* White space before a call is framing too. */
    bool holds_space = !c->is_end || call.kind == MATCH_WHOLE;
    size_t length = holds_space ? trimmed((span){c->text.data, call.start}, false) : call.start;
    say(p, c, length);
    if (call.kind != MATCH_WHOLE) return false;
    call.start -= length;
    call.end -= length;

    prose before = p->prose;
    prose_follow(&before, (span){c->text.data, call.start});
    prose_place place = prose_place_of(before);
    match_kind kind = confirm_opening(p, c->text, call, place);
    if (kind == MATCH_PARTIAL && !c->is_end) return false;
    if (kind == MATCH_WHOLE && place != IN_CODE && open_calls(p, c->text, call)) {
        use(c, call.end);
        return false;
    }
    span marker = {c->text.data, call.end};
    if (kind == MATCH_WHOLE && place == IN_CODE)
        buffer_append(&p->buried, marker.data, marker.length);
    else
        markup_append_spelled(p->markup, &p->output.answer, marker);
    prose_follow(&p->prose, marker);
    use(c, marker.length);
    return true;
}

static void read_answer(reply_parser *p, cursor *c) {
    if (may_call_in_answer(p)) {
        while (p->buried.length > 0 ? read_call_in_code(p, c) : read_to_opener(p, c)) continue;
        return;
    }
    markup_append_text(&p->output.answer, c->text);
    use(c, c->text.length);
}

/* ---- Calls ---- */

static bool has_tagged_arguments(const reply_parser *p) {
    return p->rules->language->format.calls->arguments.before_key;
}

static void use_in_call(reply_parser *p, cursor *c, size_t length) {
    if (has_tagged_arguments(p)) buffer_append(&p->calls_so_far, c->text.data, length);
    use(c, length);
}

/* Its text is what `call_text` has gained since `start`. */
static void add_piece(reply_parser *p, lathe_event_kind kind, size_t start) {
    call_piece piece = {kind, p->call_count - 1, start, p->output.call_text.length - start};
    buffer_append(&p->output.call_pieces, &piece, sizeof piece);
}

static void read_name(reply_parser *p, cursor *c) {
    const char *before = p->call_count == 0 ? p->form->head : p->form->between;
    match found =
        before ? reply_rules_match_name(p->rules, before, c->text) : (match){.kind = MATCH_NONE};
    if (found.kind == MATCH_NONE) p->place = AFTER_CALLS;
    if (found.kind != MATCH_WHOLE) return;
    span name = {c->text.data + found.start, found.end - found.start};
    size_t start = p->output.call_text.length;
    buffer_append(&p->output.call_text, name.data, name.length);
    p->call_count++;
    add_piece(p, LATHE_EVENT_CALL_START, start);
    arguments_start(&p->arguments, p->rules, reply_rules_find(p->rules, name));
    use_in_call(p, c, found.end);
    p->place = BEFORE_ARGUMENTS;
}

static void read_middle(reply_parser *p, cursor *c) {
    const call_form *form = p->form;
    match middle = form->echo ? reply_rules_match_name(p->rules, form->middle, c->text)
                              : markup_match(p->markup, form->middle, c->text);
    if (middle.kind != MATCH_WHOLE) return;
    match echo =
        markup_match(p->markup, form->echo ? form->echo : "", span_from(c->text, middle.end));
    if (echo.kind != MATCH_WHOLE) return;
    use_in_call(p, c, middle.end + echo.end);
    p->place = IN_ARGUMENTS;
}

/* A matcher that has accepted the calls with a closing tag at that place, or NULL. */
static grammar_matcher *match_mended(reply_parser *p, span text, unclosed_value at) {
    buffer *calls = &p->calls_so_far;
    size_t length = calls->length;
    buffer_append(calls, text.data, at.end);
    buffer_append_string(calls, p->arguments.style->after_value);
    buffer_append(calls, text.data + at.resume, text.length - at.resume);
    grammar_matcher *matcher = match_calls(p, span_of(calls));
    buffer_truncate(calls, length);
    return matcher;
}

/* Ends the value in hand at that place, if the grammar then takes what follows. */
static bool supply_closing_tag(reply_parser *p, cursor *c, unclosed_value at) {
    grammar_matcher *matcher = match_mended(p, c->text, at);
    /* No further call may be allowed, or this one may lack an argument, which masks will ask for.
     */
    const size_t cuts[] = {at.calls_end, at.resume};
    for (size_t i = 0; i < COUNT_OF(cuts) && !matcher && at.calls_end; i++) {
        matcher = match_mended(p, (span){c->text.data, cuts[i]}, at);
        if (matcher) c->text.length = cuts[i];
    }
    if (!matcher) return false;
    grammar_matcher_free(p->call_matcher);
    p->call_matcher = matcher;
    size_t start = p->calls_so_far.length;
    buffer_append(&p->calls_so_far, c->text.data, at.end);
    buffer_append_string(&p->calls_so_far, p->arguments.style->after_value);
    arguments_read(&p->arguments, span_from(span_of(&p->calls_so_far), start),
                   &p->output.call_text);
    use(c, at.resume);
    return true;
}

static stop_effect effect_of_stop(reply_parser *p, span text, unclosed_value at) {
    grammar_matcher *matcher = match_mended(p, text, at);
    bool ends_calls = matcher && grammar_matcher_may_end(matcher);
    if (!matcher) matcher = match_mended(p, (span){text.data, at.resume}, at);
    bool ends_value = matcher != NULL;
    grammar_matcher_free(matcher);
    return ends_calls ? STOP_ENDS_CALLS : ends_value ? STOP_ENDS_VALUE : STOP_IS_THE_MATCHERS;
}

/* True if it mended the value in hand. If not, `certain` is how much of the text may be read. */
static bool mend_value(reply_parser *p, cursor *c, size_t *certain) {
    for (size_t used = p->calls_so_far.length;;) {
        size_t from = p->tried_until > used ? p->tried_until - used : 0;
        unclosed_value at = unclosed_find(p->rules, p->form, c->text, from);
        if (at.kind == MATCH_NONE) return false;
        bool is_stopped = c->is_stopped && at.may_stop;
        if (at.kind == MATCH_PARTIAL && !c->is_end && !is_stopped) {
            p->stop = at.may_stop ? effect_of_stop(p, c->text, at) : STOP_IS_THE_MATCHERS;
            *certain = at.end;
            return false;
        }
        if (is_stopped && !c->is_end) c->text.length = at.resume;
        if ((at.kind == MATCH_WHOLE || is_stopped) && supply_closing_tag(p, c, at)) return true;
        p->tried_until = used + at.resume + 1;
    }
}

/* False once it needs more text, or the arguments are done. */
static bool read_some_arguments(reply_parser *p, cursor *c) {
    span text = c->text;
    if (arguments_may_be_in_tagged_string(&p->arguments) && mend_value(p, c, &text.length))
        return true;
    size_t used = arguments_read(&p->arguments, text, &p->output.call_text);
    use_in_call(p, c, used);
    return used > 0 && p->arguments.place == IN_VALUE;
}

static void read_arguments(reply_parser *p, cursor *c) {
    buffer *json = &p->output.call_text;
    size_t start = json->length;
    while (read_some_arguments(p, c)) continue;
    if (json->length > start) add_piece(p, LATHE_EVENT_ARGUMENTS, start);
    if (p->arguments.place != ARGUMENTS_DONE) return;
    add_piece(p, LATHE_EVENT_CALL_END, json->length);
    p->place = BEFORE_NAME;
}

/* ---- Running ---- */

static void read_all(reply_parser *p, cursor *c) {
    parser_place before;
    do {
        before = p->place;
        switch (p->place) {
        case AT_START: read_start(p, c); break;
        case IN_REASONING: read_reasoning(p, c); break;
        case AFTER_CLOSE: read_after_close(p, c); break;
        case IN_ASIDE: read_aside(p, c); break;
        case IN_ANSWER: read_answer(p, c); break;
        case BEFORE_NAME: read_name(p, c); break;
        case BEFORE_ARGUMENTS: read_middle(p, c); break;
        case IN_ARGUMENTS: read_arguments(p, c); break;
        case AFTER_CALLS: use(c, c->text.length); break;
        }
    } while (p->place != before);
    const reply_output *out = &p->output;
    p->failed |= p->pending.failed || p->buried.failed || p->calls_so_far.failed ||
                 out->reasoning.failed || out->answer.failed || out->call_pieces.failed ||
                 out->call_text.failed;
}

static void read_pending(reply_parser *parser, bool is_stopped) {
    cursor c = {.text = span_of(&parser->pending), .is_stopped = is_stopped};
    parser->stop = STOP_IS_THE_MATCHERS;
    read_all(parser, &c);
    if (c.text.length == parser->pending.length) return;
    memmove(parser->pending.data, c.text.data, c.text.length);
    buffer_truncate(&parser->pending, c.text.length);
}

void reply_parser_advance(reply_parser *parser) { read_pending(parser, false); }

void reply_parser_end_value(reply_parser *parser) { read_pending(parser, true); }

/* If the buried text ends with whole calls, they are the reply's. */
static void dig_up_calls(reply_parser *p) {
    cursor c = {.text = span_of(&p->buried), .is_end = true};
    c.text.length = trimmed(c.text, false);
    for (opening call = find_opening(p, &c, 0, NEEDS_NAME); call.kind == MATCH_WHOLE;
         call = find_opening(p, &c, call.start + 1, NEEDS_NAME)) {
        grammar_matcher *matcher = match_calls(p, span_from(c.text, call.start));
        if (!matcher) continue;
        bool is_whole = grammar_matcher_may_end(matcher);
        grammar_matcher_free(matcher);
        if (!is_whole) continue;
        span before = {c.text.data, trimmed((span){c.text.data, call.start}, true)};
        markup_append_spelled(p->markup, part_that_buries(p), before);
        begin_calls(p, call.form);
        use(&c, call.end);
        read_all(p, &c);
        buffer_truncate(&p->buried, 0);
        return;
    }
}

static void add_whole_call(void *context, const char *name, const char *arguments) {
    reply_parser *p = context;
    const char *const texts[] = {name, arguments, ""};
    const lathe_event_kind kinds[] = {LATHE_EVENT_CALL_START, LATHE_EVENT_ARGUMENTS,
                                      LATHE_EVENT_CALL_END};
    p->call_count++;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        size_t start = p->output.call_text.length;
        buffer_append_string(&p->output.call_text, texts[i]);
        add_piece(p, kinds[i], start);
    }
    p->arguments.place = ARGUMENTS_DONE;
}

void reply_parser_finish(reply_parser *parser, bool is_complete) {
    if (is_complete && parser->place == AT_START &&
        untagged_read(parser->rules, span_of(&parser->pending), add_whole_call, parser,
                      &parser->failed))
        parser->place = AFTER_CALLS;
    bool ends_calls = is_complete && parser->stop == STOP_ENDS_CALLS;
    read_all(parser,
             &(cursor){span_of(&parser->pending), .is_end = true, .is_stopped = ends_calls});
    buffer_truncate(&parser->pending, 0);
    if (is_complete) dig_up_calls(parser);
    release_buried(parser);
    parser->failed |= parser->output.reasoning.failed || parser->output.answer.failed;
}

bool reply_parser_would_stay(const reply_parser *parser, span text) {
    switch (parser->place) {
    case AT_START:
    case AFTER_CLOSE: return false;
    case IN_REASONING:
    case IN_ASIDE:
        return markup_find(parser->markup, parser->rules->reasoning->close, text).kind !=
               MATCH_WHOLE;
    case IN_ANSWER:
        return !may_call_in_answer(parser) ||
               find_opening(parser, &(cursor){.text = text}, 0, 0).kind != MATCH_WHOLE;
    default:
        return !has_tagged_arguments(parser) ||
               !unclosed_is_in(parser->rules, parser->form, text,
                               parser->place == IN_ARGUMENTS &&
                                   (parser->arguments.place == IN_VALUE ||
                                    parser->arguments.place == IN_STRING));
    }
}
