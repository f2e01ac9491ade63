#include "text/chat/calls.h"

#include <stdio.h>
#include <xxhash.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "text/chat/schemas.h"
#include "text/chat/written_tools.h"
#include "text/reply/formats.h"

enum { SHORT_ID_LENGTH = 9 };

static json_object *item_at(json_object *array, size_t index) {
    return json_object_array_get_idx(array, index);
}

static bool is_result(json_object *message) {
    return strcmp(json_get_string(message, "role", ""), "tool") == 0;
}

static lathe_status set_text(json_object *object, const char *key, const char *text,
                             lathe_error *error) {
    return json_edit_set(object, key, json_object_new_string(text), error);
}

/* ---- Declared functions ---- */

static const char *name_of(json_object *tool_or_call) {
    return json_get_string(json_get(tool_or_call, "function"), "name", "");
}

static bool is_name(const char *name) {
    size_t length = 0;
    while (chat_is_name_byte(name[length])) length++;
    return length > 0 && length <= CHAT_MAX_NAME_BYTES && !name[length];
}

lathe_status chat_check_tools(json_object *tools, lathe_error *error) {
    if (tools && !json_object_is_type(tools, json_type_array))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "tools: must be a list");
    if (json_length(tools) > CHAT_MAX_TOOLS)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "tools: %zu are declared, but the most is %d",
                    json_length(tools), CHAT_MAX_TOOLS);
    const char *names[CHAT_MAX_TOOLS];
    for (size_t i = 0, count = json_length(tools); i < count; i++) {
        const char *name = names[i] = name_of(item_at(tools, i));
        json_object *parameters = json_get(json_get(item_at(tools, i), "function"), "parameters");
        if (!is_name(name))
            return FAIL(
                error, LATHE_ERROR_ARGUMENT,
                "tools: the name of function %zu must be 1 to %d bytes, with no spaces, quotes, "
                "backslashes or any of <>[]{}",
                i, CHAT_MAX_NAME_BYTES);
        if (parameters && !json_object_is_type(parameters, json_type_object))
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "tools: the parameters of function %zu must be a JSON Schema object", i);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcmp(name, names[earlier]) == 0)
                return FAIL(error, LATHE_ERROR_ARGUMENT,
                            "tools: functions %zu and %zu are both \"%s\"", earlier, i, name);
    }
    return LATHE_OK;
}

static lathe_status fit_tools(chat_rendering *rendering, const template_capabilities *capabilities,
                              lathe_error *error) {
    json_object *tools = json_get(rendering->variables, "tools");
    TRY(chat_check_tools(tools, error));
    if (json_length(tools) == 0) /* Llama 3 would announce the functions of an empty list */
        return json_object_object_add(rendering->variables, "tools", NULL) ? FAIL_MEMORY(error)
                                                                           : LATHE_OK;
    if (capabilities->drops_tools)
        return FAIL(
            error, LATHE_ERROR_UNSUPPORTED,
            "tools: this model's chat template has no place for tools; use a model that calls "
            "functions, or give another template with --chat-template FILE");
    for (size_t i = 0; i < json_length(tools); i++)
        TRY(chat_show_definitions(json_get(item_at(tools, i), "function"), capabilities, error));
    return LATHE_OK;
}

/* Takes over `value`. */
static lathe_status supply(json_object *object, const char *key, json_object *value, bool *changed,
                           lathe_error *error) {
    if (json_get(object, key)) {
        json_object_put(value);
        return LATHE_OK;
    }
    *changed = true;
    return json_edit_set(object, key, value, error);
}

/* gpt-oss joins the default of a choice to a string. */
static lathe_status spell_default(json_object *property, bool *changed, lathe_error *error) {
    json_object *value;
    if (!(json_get(property, "enum") || json_get(property, "oneOf")) ||
        !json_object_object_get_ex(property, "default", &value) ||
        json_object_is_type(value, json_type_string))
        return LATHE_OK;
    const char *text = json_object_to_json_string(value);
    *changed = true;
    return text ? set_text(property, "default", text, error) : FAIL_MEMORY(error);
}

/* Draft 3's "required": true, which tools still write, is no list for a template to search. */
static void drop_required_flags(json_object *schema, bool *changed) {
    if (!json_object_is_type(schema, json_type_object)) return;
    if (json_object_is_type(json_get(schema, "required"), json_type_boolean)) {
        json_object_object_del(schema, "required");
        *changed = true;
    }
    drop_required_flags(json_get(schema, "items"), changed);
    json_object *properties = json_get_object(schema, "properties");
    if (!properties) return;
    json_object_object_foreach(properties, key, property) {
        (void)key;
        drop_required_flags(property, changed);
    }
}

lathe_status chat_complete_tools(chat_rendering *rendering, bool *changed, lathe_error *error) {
    json_object *tools = json_get(rendering->variables, "tools");
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *function = json_get(item_at(tools, i), "function");
        TRY(supply(function, "description", json_object_new_string(""), changed, error));
        TRY(supply(function, "parameters", json_object_new_object(), changed, error));
        json_object *parameters = json_get(function, "parameters");
        drop_required_flags(parameters, changed);
        TRY(supply(parameters, "properties", json_object_new_object(), changed, error));
        json_object *properties = json_get_object(parameters, "properties");
        if (!properties) continue;
        json_object_object_foreach(properties, key, property) {
            (void)key;
            TRY(spell_default(property, changed, error));
        }
    }
    return LATHE_OK;
}

/* ---- Earlier calls ---- */

static lathe_status fit_arguments(json_object *function, const template_capabilities *capabilities,
                                  lathe_error *error) {
    json_object *given = json_get(function, "arguments"), *arguments = NULL;
    const char *text = given ? json_get_string(function, "arguments", NULL) : "";
    if (!text)
        arguments = json_object_get(given);
    else if (json_parse_text(*text ? text : "{}", *text ? strlen(text) : 2, &arguments, NULL) ==
             LATHE_ERROR_MEMORY)
        return FAIL_MEMORY(error);
    if (!json_object_is_type(arguments, json_type_object)) {
        json_object_put(arguments);
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "function.arguments must be a JSON object, or the text of one");
    }
    if (!capabilities->needs_text_arguments) {
        json_object_object_del(function, "arguments"); /* to put it after the name, as models do */
        return json_edit_set(function, "arguments", arguments, error);
    }
    if (!text || !*text)
        text = json_object_to_json_string_ext(arguments, JSON_C_TO_STRING_NOSLASHESCAPE);
    lathe_status status = text ? set_text(function, "arguments", text, error) : FAIL_MEMORY(error);
    json_object_put(arguments);
    return status;
}

/* The same id always gives the same short one, so the prompt's start stays in the cache. */
static lathe_status shorten_id(json_object *object, const char *key, lathe_error *error) {
    static const char DIGITS[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const char *id = json_get_string(object, key, "");
    if (strlen(id) == SHORT_ID_LENGTH && strspn(id, DIGITS) == SHORT_ID_LENGTH) return LATHE_OK;
    uint64_t hash = XXH3_64bits(id, strlen(id));
    char short_id[SHORT_ID_LENGTH + 1] = {0};
    for (int i = 0; i < SHORT_ID_LENGTH; i++, hash /= sizeof DIGITS - 1)
        short_id[i] = DIGITS[hash % (sizeof DIGITS - 1)];
    return set_text(object, key, short_id, error);
}

static lathe_status fit_call(json_object *call, size_t message_index, size_t index,
                             const template_capabilities *capabilities, lathe_error *error) {
    if (!*name_of(call)) return FAIL(error, LATHE_ERROR_ARGUMENT, "function.name must be given");
    TRY(fit_arguments(json_get(call, "function"), capabilities, error));
    if (!json_get(call, "type")) TRY(set_text(call, "type", "function", error));
    char id[64];
    snprintf(id, sizeof id, "call_%zu_%zu", message_index, index);
    if (!*json_get_string(call, "id", "")) TRY(set_text(call, "id", id, error));
    return capabilities->needs_short_ids ? shorten_id(call, "id", error) : LATHE_OK;
}

/* ---- Reasoning ---- */

static lathe_status add_part(json_object *parts, const char *type, json_object *text,
                             lathe_error *error) {
    if (json_object_get_string_len(text) == 0) return LATHE_OK;
    json_object *part = json_object_new_object();
    TRY(json_edit_append(parts, part, error));
    TRY(set_text(part, "type", type, error));
    return json_edit_set(part, type, json_object_get(text), error);
}

static lathe_status move_content_to_reasoning(json_object *message, lathe_error *error) {
    const char *reasoning = json_get_string(message, "reasoning_content", "");
    buffer text = {0};
    buffer_printf(&text, "%s%s%s", reasoning, *reasoning ? "\n\n" : "",
                  json_get_string(message, "content", ""));
    lathe_status status =
        text.failed ? FAIL_MEMORY(error) : set_text(message, "reasoning_content", text.data, error);
    buffer_free(&text);
    TRY(status);
    return set_text(message, "content", "", error);
}

static lathe_status fit_reasoning(json_object *message, const template_capabilities *capabilities,
                                  lathe_error *error) {
    if (capabilities->content_is_reasoning && json_get(message, "tool_calls") &&
        *json_get_string(message, "content", ""))
        TRY(move_content_to_reasoning(message, error));
    /* A result with no call before it would teach the model that it need not call. */
    if (capabilities->content_hides_calls && json_get(message, "tool_calls"))
        TRY(set_text(message, "content", "", error));
    if (!*json_get_string(message, "reasoning_content", "")) return LATHE_OK;
    json_object *reasoning = json_get(message, "reasoning_content");
    if (capabilities->reasoning == REASONING_IN_THINKING)
        return json_edit_set(message, "thinking", json_object_get(reasoning), error);
    if (capabilities->reasoning != REASONING_IN_CONTENT) return LATHE_OK;
    json_object *parts = json_object_new_array();
    lathe_status status =
        parts ? add_part(parts, "thinking", reasoning, error) : FAIL_MEMORY(error);
    if (status == LATHE_OK) status = add_part(parts, "text", json_get(message, "content"), error);
    if (status == LATHE_OK) return json_edit_set(message, "content", parts, error);
    json_object_put(parts);
    return status;
}

static lathe_status fit_message(json_object *message, size_t index,
                                const template_capabilities *capabilities, lathe_error *error) {
    json_object *calls = json_get(message, "tool_calls");
    if (calls && !json_object_is_type(calls, json_type_array))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "messages[%zu].tool_calls must be a list", index);
    size_t count = json_length(calls);
    if ((count > 0 && capabilities->drops_calls) ||
        (is_result(message) && capabilities->drops_results))
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "messages[%zu] is a function's %s, for which this model's chat template has no "
                    "place; give another template with --chat-template FILE",
                    index, count > 0 ? "call" : "result");
    for (size_t i = 0; i < count; i++) {
        lathe_status status = fit_call(item_at(calls, i), index, i, capabilities, error);
        if (status != LATHE_OK) error_prefix(error, "messages[%zu].tool_calls[%zu]", index, i);
        TRY(status);
    }
    if (capabilities->needs_content && !json_get(message, "content"))
        TRY(set_text(message, "content", "", error));
    if (capabilities->needs_short_ids && is_result(message) && json_get(message, "tool_call_id"))
        TRY(shorten_id(message, "tool_call_id", error));
    return fit_reasoning(message, capabilities, error);
}

/* ---- Results ---- */

typedef struct result {
    json_object *message; /* the conversation holds it */
    const char *id, *name;
} result;

/* Those of one turn that have yet to find their calls. */
typedef struct result_list {
    size_t count;
    result items[CHAT_MAX_TOOLS];
} result_list;

/* Removes from `results` the one that answers `call`, and links the two. It has the call's id; or
 * none, and the function's name; or neither, and comes first. Only an id will do for a call that
 * other messages have followed. `*found` may be left NULL. */
static lathe_status take_result(result_list *results, json_object *call, bool is_latest,
                                json_object **found, lathe_error *error) {
    const char *id = json_get_string(call, "id", ""), *name = name_of(call);
    size_t best = 0;
    int best_rank = 0;
    for (size_t i = 0; i < results->count && best_rank < 3; i++) {
        const char *its_id = results->items[i].id, *its_name = results->items[i].name;
        int rank = *its_id ? 3 * !strcmp(its_id, id) : *its_name ? 2 * !strcmp(its_name, name) : 1;
        if (rank > best_rank) best = i, best_rank = rank;
    }
    if (best_rank < (is_latest ? 1 : 3)) return LATHE_OK;
    *found = results->items[best].message;
    results->count--;
    memmove(&results->items[best], &results->items[best + 1],
            (results->count - best) * sizeof(result));
    TRY(set_text(*found, "tool_call_id", id, error));
    return set_text(*found, "name", name, error);
}

/* The first call stays in `message`, with what else that holds. */
static lathe_status append_single_call(json_object *out, json_object *message, json_object *call,
                                       bool is_first, lathe_error *error) {
    json_object *single = is_first ? json_object_get(message) : json_object_new_object();
    TRY(json_edit_append(out, single, error));
    if (!is_first) TRY(set_text(single, "role", "assistant", error));
    if (!is_first) TRY(set_text(single, "content", "", error));
    json_object *calls = json_object_new_array();
    TRY(json_edit_set(single, "tool_calls", calls, error));
    return json_edit_append(calls, json_object_get(call), error);
}

/* For a result that the template has no place for. Its id still tells of its origin. */
static lathe_status give_to_user(json_object *message, lathe_error *error) {
    if (!json_get(message, "tool_call_id")) TRY(set_text(message, "tool_call_id", "", error));
    return set_text(message, "role", "user", error);
}

static lathe_status check_turn_size(size_t count, lathe_error *error) {
    if (count <= CHAT_MAX_TOOLS) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "one turn may have at most %d calls or results",
                CHAT_MAX_TOOLS);
}

/* Many templates show no ids, so results are put in the order of their calls. */
static lathe_status append_exchange(json_object *out, json_object *message, json_object *calls,
                                    bool is_latest, result_list *results,
                                    const template_capabilities *capabilities, lathe_error *error) {
    TRY(check_turn_size(json_length(calls), error));
    if (!capabilities->needs_single_calls || !calls)
        TRY(json_edit_append(out, json_object_get(message), error));
    for (size_t i = 0; i < json_length(calls); i++) {
        json_object *call = item_at(calls, i), *answer = NULL;
        if (capabilities->needs_single_calls)
            TRY(append_single_call(out, message, call, i == 0, error));
        TRY(take_result(results, call, is_latest, &answer, error));
        if (answer) TRY(json_edit_append(out, json_object_get(answer), error));
    }
    for (size_t i = 0; is_latest && i < results->count; i++) {
        if (!calls && capabilities->needs_calls)
            TRY(give_to_user(results->items[i].message, error));
        TRY(json_edit_append(out, json_object_get(results->items[i].message), error));
    }
    return LATHE_OK;
}

/* A run of results may answer any of the messages since the last such run: some clients give each
 * call a message of its own, or put an instruction before the results. */
static lathe_status pair_results(json_object *messages, const template_capabilities *capabilities,
                                 json_object *out, lathe_error *error) {
    result_list results;
    for (size_t at = 0, count = json_length(messages); at < count;) {
        size_t first = at++;
        if (is_result(item_at(messages, first)) && capabilities->needs_calls)
            TRY(give_to_user(item_at(messages, first), error));
        while (at < count && !is_result(item_at(messages, at))) at++;
        size_t end = at;
        for (results.count = 0; at < count && is_result(item_at(messages, at)); at++) {
            TRY(check_turn_size(results.count + 1, error));
            json_object *message = item_at(messages, at);
            results.items[results.count++] =
                (result){message, json_get_string(message, "tool_call_id", ""),
                         json_get_string(message, "name", "")};
        }
        for (size_t i = first; i < end; i++) {
            json_object *message = item_at(messages, i);
            json_object *calls = json_object_get(json_get(message, "tool_calls"));
            lathe_status status =
                append_exchange(out, message, calls, i + 1 == end, &results, capabilities, error);
            json_object_put(calls);
            TRY(status);
        }
    }
    return LATHE_OK;
}

/* Puts `made` in the conversation's place if `status` is good, or else releases it. */
static lathe_status replace(json_object **conversation, json_object *made, lathe_status status) {
    json_object_put(status == LATHE_OK ? *conversation : made);
    if (status == LATHE_OK) *conversation = made;
    return status;
}

static lathe_status fit_to(chat_rendering *rendering, const template_capabilities *capabilities,
                           json_object **conversation, lathe_error *error) {
    TRY(fit_tools(rendering, capabilities, error));
    json_object *messages = *conversation;
    bool is_plain = true;
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *message = item_at(messages, i), *calls = json_get(message, "tool_calls");
        /* Some templates ask only whether the member is there. */
        if (!calls || (json_object_is_type(calls, json_type_array) && json_length(calls) == 0))
            json_object_object_del(message, "tool_calls");
        is_plain &= !is_result(message) && !json_get(message, "tool_calls") &&
                    !json_get(message, "reasoning_content");
    }
    if (is_plain) return LATHE_OK;

    for (size_t i = 0; i < json_length(messages); i++)
        TRY(fit_message(item_at(messages, i), i, capabilities, error));
    json_object *paired = json_object_new_array();
    lathe_status status =
        paired ? pair_results(messages, capabilities, paired, error) : FAIL_MEMORY(error);
    return replace(conversation, paired, status);
}

/* ---- Templates that know nothing of tools ---- */

static bool needs_written_tools(const chat_rendering *rendering,
                                const template_capabilities *capabilities, json_object *messages) {
    if (!capabilities->drops_tools) return false;
    bool would_lose = json_length(json_get(rendering->variables, "tools")) > 0;
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *message = item_at(messages, i);
        would_lose |= is_result(message) ? capabilities->drops_results
                                         : capabilities->drops_calls &&
                                               json_length(json_get(message, "tool_calls")) > 0;
    }
    /* A model with markup of its own would not be understood in ours. */
    return would_lose && !(rendering->chat && reply_format_of(rendering->chat).calls);
}

lathe_status chat_fit_calls(chat_rendering *rendering, const template_capabilities *capabilities,
                            json_object **conversation, lathe_error *error) {
    if (!needs_written_tools(rendering, capabilities, *conversation))
        return fit_to(rendering, capabilities, conversation, error);
    if (rendering->chat && rendering->chat->has_other_calls)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "tools: this model's chat template has no place for tools, so lathe would ask "
                    "for calls in the qwen format; leave out --reply-format, or give a template "
                    "in that other format with --chat-template FILE");
    TRY(fit_to(rendering, &(template_capabilities){0}, conversation, error));
    json_object *written = json_object_new_array();
    if (!written) return FAIL_MEMORY(error);
    json_object *tools = json_get(rendering->variables, "tools");
    TRY(replace(conversation, written,
                written_tools_rewrite(tools, *conversation, written, error)));
    return json_object_object_add(rendering->variables, "tools", NULL) ? FAIL_MEMORY(error)
                                                                       : LATHE_OK;
}
