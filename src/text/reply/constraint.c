#include "text/reply/constraint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"

static grammar_part optional(grammar_builder *b, grammar_part part) {
    return grammar_repeat(b, part, 0, 1);
}

static grammar_part describe_arguments(grammar_builder *b, const reply_function *function,
                                       grammar_style style) {
    char name[128];
    snprintf(name, sizeof name, "the parameters of %.100s", function->name);
    style.name = name;
    style.is_strict = function->is_strict;
    return grammar_value(b, function->parameters, &style);
}

/* `scratch` holds two parts for each function. */
static grammar_part describe_calls(grammar_builder *b, const reply_rules *rules,
                                   grammar_part *scratch) {
    const call_format *format = rules->language->format.calls;
    size_t count = rules->function_count;
    grammar_part *arguments = scratch, *named = scratch + count, forms[FORMAT_MAX_FORMS];
    grammar_style style = format->arguments;
    style.is_arguments = true;
    for (size_t i = 0; i < count; i++)
        arguments[i] = describe_arguments(b, &rules->functions[i], style);

    for (int f = 0; f < call_form_count(format); f++) {
        const call_form *form = &format->forms[f];
        grammar_part middle = markup_grammar(b, form->middle);
        for (size_t i = 0; i < count; i++) {
            grammar_part name = grammar_text(b, rules->functions[i].name);
            named[i] = form->echo ? GRAMMAR_SEQUENCE(b, name, middle, name,
                                                     markup_grammar(b, form->echo), arguments[i])
                                  : GRAMMAR_SEQUENCE(b, name, middle, arguments[i]);
        }
        grammar_part call = grammar_choice(b, named, count), calls = call;
        if (form->between && !rules->only_one_call) {
            grammar_part next = GRAMMAR_SEQUENCE(b, markup_grammar(b, form->between), call);
            calls = GRAMMAR_SEQUENCE(b, call, grammar_repeat(b, next, 0, GRAMMAR_UNBOUNDED));
        }
        forms[f] = GRAMMAR_SEQUENCE(b, markup_grammar(b, form->opener ? form->opener : ""),
                                    markup_grammar(b, form->head), calls,
                                    markup_grammar(b, form->tail), grammar_space(b));
    }
    return grammar_choice(b, forms, (size_t)call_form_count(format));
}

static lathe_status compile_calls_as_json(reply_rules *rules, grammar_part *scratch,
                                          lathe_error *error) {
    grammar_builder b = {0};
    for (size_t i = 0; i < rules->function_count; i++) {
        const reply_function *function = &rules->functions[i];
        grammar_part name = grammar_text(&b, function->name);
        scratch[i] = GRAMMAR_SEQUENCE(
            &b, name, describe_arguments(&b, function, (grammar_style){.is_arguments = true}));
    }
    grammar_part any = grammar_choice(&b, scratch, rules->function_count);
    lathe_status status =
        grammar_compile(rules->language->grammars, &b, any, &rules->calls_as_json, error);
    grammar_builder_free(&b);
    return status;
}

/* A function marked "strict" is refused unless all of its schema can be enforced. */
static lathe_status check_strict_functions(const reply_rules *rules, grammar_part *scratch,
                                           lathe_error *error) {
    grammar_builder builder = {0};
    size_t count = 0;
    for (size_t i = 0; i < rules->function_count; i++)
        if (rules->functions[i].is_strict)
            scratch[count++] =
                describe_arguments(&builder, &rules->functions[i], (grammar_style){0});
    grammar *compiled = NULL;
    lathe_status status = LATHE_OK;
    if (count > 0)
        status = grammar_compile(rules->language->grammars, &builder,
                                 grammar_choice(&builder, scratch, count), &compiled, error);
    if (compiled) grammar_release(compiled);
    grammar_builder_free(&builder);
    return status;
}

/* By the standard, "properties" with no "type" lets any string or number pass. Nobody means that
 * of a whole reply. */
static bool means_object(json_object *schema) {
    static const char *const TYPING[] = {"type",  "enum",  "const", "$ref", "anyOf",
                                         "oneOf", "allOf", "not",   "if"};
    bool is_meant = json_get_object(schema, "properties");
    for (size_t i = 0; i < COUNT_OF(TYPING); i++) is_meant &= !json_get(schema, TYPING[i]);
    return is_meant;
}

static lathe_status describe_text(grammar_builder *b, const lathe_request *request,
                                  grammar_part *text, lathe_error *error) {
    if (!request->schema) {
        *text = request->regex     ? grammar_regex(b, request->regex)
                : request->grammar ? grammar_gbnf(b, request->grammar)
                                   : grammar_until(b, NULL);
        return LATHE_OK;
    }
    json_object *schema;
    lathe_error reason;
    lathe_status status =
        json_parse_text(request->schema, strlen(request->schema), &schema, &reason);
    if (status == LATHE_ERROR_MEMORY) return FAIL_MEMORY(error);
    if (status != LATHE_OK)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "is not JSON: %.400s", reason.message);
    if (!schema) return FAIL(error, LATHE_ERROR_ARGUMENT, "is null");
    grammar_style style = {.name = "schema", .prefers_object = means_object(schema)};
    *text = grammar_value(b, schema, &style);
    json_object_put(schema);
    return LATHE_OK;
}

typedef struct reply_parts {
    grammar_part text, calls;
    bool may_answer, may_call;
    bool gap_is_exact; /* a pattern may itself start with a newline */
} reply_parts;

/* An answer or calls, after a gap of `newlines`. */
static grammar_part describe_outcome(grammar_builder *b, const reply_rules *rules,
                                     const reply_parts *parts, int newlines) {
    const reasoning_format *format = rules->reasoning;
    grammar_part newline = grammar_text(b, "\n");
    grammar_part gap = grammar_repeat(b, newline, parts->gap_is_exact ? newlines : 0, newlines);
    grammar_part header =
        format && format->answer_header ? markup_grammar(b, format->answer_header) : gap;
    grammar_part answer = GRAMMAR_SEQUENCE(b, header, parts->text);
    if (!parts->may_call) return answer;
    grammar_part calls = GRAMMAR_SEQUENCE(b, grammar_repeat(b, newline, 0, newlines),
                                          grammar_space(b), parts->calls);
    if (!parts->may_answer) return calls;
    grammar_part either = GRAMMAR_CHOICE(b, answer, calls);
    if (!format || !format->aside_header || rules->has_fixed_answer) return either;
    grammar_part aside =
        GRAMMAR_SEQUENCE(b, markup_grammar(b, format->aside_header),
                         grammar_until(b, format->close), markup_grammar(b, format->next_message));
    return GRAMMAR_SEQUENCE(b, optional(b, aside), either);
}

static grammar_part describe_reply(grammar_builder *b, const reply_rules *rules,
                                   const reply_parts *parts) {
    const reasoning_format *format = rules->reasoning;
    bool may_reason = rules->opening == OPENS_AT_START && rules->reasoning_budget > 0;
    if (!format || (!may_reason && rules->opening != OPENS_IN_REASONING))
        return describe_outcome(b, rules, parts,
                                rules->opening == OPENS_AFTER_REASONING ? rules->gap : 0);
    grammar_part in_reasoning =
        GRAMMAR_SEQUENCE(b, grammar_until(b, format->close),
                         markup_grammar(b, format->next_message ? format->next_message : ""),
                         describe_outcome(b, rules, parts, rules->gap));
    if (!may_reason) return in_reasoning;
    return GRAMMAR_CHOICE(b, GRAMMAR_SEQUENCE(b, grammar_markup(b, format->open), in_reasoning),
                          describe_outcome(b, rules, parts, 0));
}

/* Puts the request's field at fault before the message, unless it is there. */
static lathe_status blame(const char *field, lathe_status status, lathe_error *error) {
    if (status == LATHE_ERROR_ARGUMENT && error &&
        strncmp(error->message, field, strlen(field)) != 0)
        error_prefix(error, "%s", field);
    return status;
}

static lathe_status compile_both(reply_rules *rules, const lathe_request *request,
                                 grammar_builder *b, grammar_part *scratch, lathe_error *error) {
    grammar_cache *cache = rules->language->grammars;
    reply_parts parts = {.may_answer = request->tool_choice != LATHE_TOOLS_REQUIRED,
                         .may_call = rules->function_count > 0,
                         .gap_is_exact = request_has_pattern(request)};
    if (parts.may_call) {
        TRY(blame("tools", check_strict_functions(rules, scratch, error), error));
        TRY(blame("tools", compile_calls_as_json(rules, scratch, error), error));
        parts.calls = describe_calls(b, rules, scratch);
        TRY(blame("tools", grammar_compile(cache, b, parts.calls, &rules->calls, error), error));
    }
    /* Headers are always constrained, so that no message goes to a recipient that nobody is. */
    bool has_headers = rules->reasoning && rules->reasoning->answer_header;
    if (parts.may_answer && !rules->has_fixed_answer && !has_headers) return LATHE_OK;
    const char *field = request->schema    ? "schema"
                        : request->regex   ? "regex"
                        : request->grammar ? "grammar"
                                           : "tools";
    TRY(blame(field, describe_text(b, request, &parts.text, error), error));
    if (request_has_pattern(request) && request->stop_count > 0)
        TRY(blame(field, grammar_compile(cache, b, parts.text, &rules->answer, error), error));
    grammar_part whole = describe_reply(b, rules, &parts);
    return blame(field, grammar_compile(cache, b, whole, &rules->whole, error), error);
}

lathe_status constraint_compile(reply_rules *rules, const lathe_request *request,
                                lathe_error *error) {
    grammar_part *scratch = calloc(2 * rules->function_count + 1, sizeof *scratch);
    if (!scratch) return FAIL_MEMORY(error);
    grammar_builder builder = {0};
    lathe_status status = compile_both(rules, request, &builder, scratch, error);
    grammar_builder_free(&builder);
    free(scratch);
    return status;
}
