#include "text/reply/rules.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "text/chat/begun.h"
#include "text/chat/calls.h"
#include "text/reply/constraint.h"
#include "text/tokenizer/private.h"

enum { OPENING_MAX_TOKENS = 4096 };

/* For a template that has no notion of effort. Higher efforts have no limit. */
static const struct {
    const char *effort;
    int32_t tokens;
} EFFORT_BUDGETS[] = {{"minimal", 2048}, {"low", 2048}, {"medium", 8192}};

static lathe_status check_fields(const lathe_request *request, lathe_error *error) {
    const char *fault = NULL;
    if ((unsigned)request->tool_choice > LATHE_TOOLS_REQUIRED)
        fault = "tool_choice is not one of lathe_tool_choice's values";
    else if (request->tool_name && request->tool_choice != LATHE_TOOLS_REQUIRED)
        fault = "tool_name needs a tool_choice of LATHE_TOOLS_REQUIRED";
    else if (request->reasoning_budget < 0)
        fault = "reasoning_budget is negative: give a number of tokens, or 0 for no limit";
    else if (request->schema && request->regex)
        fault = "give a response schema or a regex, not both";
    else if (request->grammar && (request->schema || request->regex))
        fault = "give a grammar by itself, with no response schema or regex";
    else if (!request->chat &&
             (request->reasoning_budget || request->tool_choice == LATHE_TOOLS_REQUIRED))
        fault = "a reasoning budget or a required call needs the conversation, in `chat`";
    return fault ? FAIL(error, LATHE_ERROR_ARGUMENT, "%s", fault) : LATHE_OK;
}

/* ---- Where the prompt leaves off ---- */

/* Appends the prompt's end. True if that starts at a control token which is not the format's own:
 * then it is all the model's turn, with nothing that a user wrote. */
static bool read_last_turn(const reply_language *language, const lathe_request *request,
                           buffer *text) {
    size_t first = request->prompt_count;
    bool is_turn = false;
    while (first > 0 && !is_turn && request->prompt_count - first < OPENING_MAX_TOKENS) {
        lathe_token token = request->prompt[--first];
        is_turn = tokenizer_is_control(language->tokenizer, token) &&
                  !markup_byte_of(&language->markup, token);
    }
    text_decoder decoder = {.tokenizer = language->tokenizer};
    for (size_t i = first; i < request->prompt_count; i++)
        markup_decode(&language->markup, &decoder, request->prompt[i], text);
    return is_turn;
}

/* Just past the last `plain` in the text, or 0. */
static size_t find_last(const markup *m, const char *plain, span text) {
    size_t end = 0;
    for (match found; (found = markup_find(m, plain, span_from(text, end))).kind == MATCH_WHOLE;)
        end += found.end;
    return end;
}

static reply_opening opening_after(const reply_language *language, span text, bool is_turn) {
    const reasoning_format *format = language->format.reasoning;
    const markup *m = &language->markup;
    size_t open = find_last(m, format->open, text), close = find_last(m, format->close, text);
    bool ends_open = open + markup_space(span_from(text, open)) == text.length;
    if (open > close && (is_turn || ends_open)) return OPENS_IN_REASONING;
    if (format->next_message)
        return find_last(m, format->next_message, text) == text.length ? OPENS_AT_START
                                                                       : OPENS_IN_ANSWER;
    bool ends_closed = close + markup_space(span_from(text, close)) == text.length;
    return close > 0 && ends_closed ? OPENS_AFTER_REASONING : OPENS_AT_START;
}

static int32_t budget_for(const reply_language *language, const lathe_request *request,
                          json_object *variables) {
    const char *effort = json_get_string(variables, "reasoning_effort", "");
    const char *source = lathe_chat_template(language->tokenizer);
    if (!json_get_bool(variables, "enable_thinking", strcmp(effort, "none") != 0)) return 0;
    if (request->reasoning_budget) return request->reasoning_budget;
    for (size_t i = 0; i < COUNT_OF(EFFORT_BUDGETS); i++)
        if (strcmp(effort, EFFORT_BUDGETS[i].effort) == 0 &&
            !(source && (strstr(source, "reasoning_effort") ||
                         strstr(source, "reasoning_strength") || strstr(source, ".ThinkLevel"))))
            return EFFORT_BUDGETS[i].tokens;
    return REASONING_UNLIMITED;
}

static lathe_status read_reasoning(reply_rules *rules, const lathe_request *request,
                                   json_object *variables, lathe_error *error) {
    const reply_language *language = rules->language;
    rules->opening = OPENS_AT_START;
    if (!language->format.reasoning) return LATHE_OK;
    rules->has_begun_reasoning = chat_has_begun_reasoning(variables, language->format.reasoning);
    /* A mask that offered think tags could lead a model that does not reason into them. */
    bool is_asked =
        rules->has_begun_reasoning || json_get_bool(variables, "enable_thinking", false);
    if (language->reasoning_is_assumed && !is_asked &&
        (rules->has_fixed_answer || request->tool_choice == LATHE_TOOLS_REQUIRED))
        return LATHE_OK;
    buffer text = {0};
    bool is_turn = read_last_turn(language, request, &text) && !language->reasoning_is_assumed;
    rules->opening = rules->has_begun_reasoning ? OPENS_IN_REASONING
                                                : opening_after(language, span_of(&text), is_turn);
    bool failed = text.failed;
    buffer_free(&text);
    if (rules->opening != OPENS_IN_ANSWER) rules->reasoning = language->format.reasoning;
    rules->reasoning_budget = budget_for(language, request, variables);
    /* The prompt may hold the gap already, and a pattern is owed every byte. */
    if (!(rules->opening == OPENS_AFTER_REASONING && request_has_pattern(request)))
        rules->gap = language->format.reasoning->gap;
    return failed ? FAIL_MEMORY(error) : LATHE_OK;
}

/* ---- Functions ---- */

const reply_function *reply_rules_find(const reply_rules *rules, span name) {
    for (size_t i = 0; i < rules->function_count; i++) {
        const reply_function *each = &rules->functions[i];
        if (strlen(each->name) == name.length && memcmp(each->name, name.data, name.length) == 0)
            return each;
    }
    return NULL;
}

match reply_rules_match_name(const reply_rules *rules, const char *lead, span text) {
    match before = markup_match(&rules->language->markup, lead, text);
    if (before.kind != MATCH_WHOLE) return before;
    size_t end = before.end;
    bool is_python = rules->language->format.calls->arguments.is_python;
    while (end < text.length && chat_is_name_byte(text.data[end]) &&
           !markup_is_control(text.data[end]) && !(is_python && text.data[end] == '('))
        end++;
    span name = {text.data + before.end, end - before.end};
    /* Kimi numbers each call, after a colon. */
    bool is_numbered = *rules->language->format.calls->forms->middle == ':';
    if (is_numbered && end < text.length) {
        while (name.length > 0 && name.data[--name.length] != ':') continue;
        end = before.end + name.length;
    }
    match_kind kind = name.length > CHAT_MAX_NAME_BYTES + (is_numbered ? sizeof ":999999" : 0)
                          ? MATCH_NONE
                      : end == text.length            ? MATCH_PARTIAL
                      : reply_rules_find(rules, name) ? MATCH_WHOLE
                                                      : MATCH_NONE;
    return (match){kind, before.end, end};
}

static void ban_openers(reply_rules *rules, const call_format *format) {
    const reply_language *language = rules->language;
    for (int i = 0; i < call_form_count(format); i++) {
        const char *opener = format->forms[i].opener;
        lathe_token token =
            opener ? vocabulary_find_string(&language->tokenizer->words, opener) : NO_TOKEN;
        if (token != NO_TOKEN && token < language->token_count)
            rules->banned[rules->banned_count++] = token;
    }
}

static lathe_status read_functions(reply_rules *rules, const lathe_request *request,
                                   json_object *tools, lathe_error *error) {
    const call_format *format = rules->language->format.calls;
    size_t count = json_length(tools);
    TRY(chat_check_tools(tools, error));
    if (count == 0 && request->tool_choice == LATHE_TOOLS_REQUIRED)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "tool_choice: a call is required, but no tools are declared");
    if (count > 0 && request->tool_choice == LATHE_TOOLS_NONE) ban_openers(rules, format);
    if (count == 0 || request->tool_choice == LATHE_TOOLS_NONE) return LATHE_OK;
    bool is_known = true;
    if (rules->language->calls_are_assumed)
        TRY(chat_templates_drop_tools(&rules->language->tokenizer->chat, &is_known, error));
    if (!format || !is_known)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "tools: lathe cannot tell from the chat template how this "
                    "model writes a call; name the markup with --reply-format");

    rules->tools = json_object_get(tools);
    rules->only_one_call = request->no_parallel_calls || request->tool_name;
    rules->functions = calloc(count, sizeof *rules->functions);
    if (!rules->functions) return FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        json_object *declared = json_get(json_object_array_get_idx(tools, i), "function");
        reply_function function = {json_get_string(declared, "name", ""),
                                   json_get(declared, "parameters"),
                                   json_get_bool(declared, "strict", false)};
        if (format->arguments.is_python && strchr(function.name, '('))
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "tools: this model writes its calls in Python, so the name \"%.100s\" may "
                        "not hold a \"(\"",
                        function.name);
        if (!request->tool_name || strcmp(request->tool_name, function.name) == 0)
            rules->functions[rules->function_count++] = function;
    }
    if (rules->function_count > 0) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "tool_choice: \"%.100s\" is not among the declared tools", request->tool_name);
}

static lathe_status read_chat(reply_rules *rules, const lathe_request *request,
                              lathe_error *error) {
    json_object *variables = NULL;
    lathe_status status = chat_parse_variables(request->chat, &variables, error);
    if (status == LATHE_OK) status = read_reasoning(rules, request, variables, error);
    if (status == LATHE_OK)
        status = read_functions(rules, request, json_get(variables, "tools"), error);
    json_object_put(variables);
    return status;
}

lathe_status reply_rules_create(const reply_language *language, const lathe_request *request,
                                reply_rules **out, lathe_error *error) {
    *out = NULL;
    TRY(check_fields(request, error));
    reply_rules *rules = malloc(sizeof *rules);
    if (!rules) return FAIL_MEMORY(error);
    *rules = (reply_rules){.language = language,
                           .opening = OPENS_IN_ANSWER,
                           .has_fixed_answer = request->schema || request_has_pattern(request)};
    lathe_status status = request->chat ? read_chat(rules, request, error) : LATHE_OK;
    if (status == LATHE_OK) status = constraint_compile(rules, request, error);
    bool is_plain = !rules->reasoning && !rules->whole && !rules->calls && !rules->banned_count;
    if (status == LATHE_OK && !is_plain)
        *out = rules;
    else
        reply_rules_free(rules);
    return status;
}

void reply_rules_free(reply_rules *rules) {
    if (!rules) return;
    if (rules->whole) grammar_release(rules->whole);
    if (rules->answer) grammar_release(rules->answer);
    if (rules->calls) grammar_release(rules->calls);
    if (rules->calls_as_json) grammar_release(rules->calls_as_json);
    free(rules->functions);
    json_object_put(rules->tools);
    free(rules);
}
