#include "text/chat/messages.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "text/chat/begun.h"
#include "text/chat/calls.h"
#include "text/chat/schemas.h"
#include "text/gotemplate/go_template.h"

static json_object *item_at(json_object *array, size_t index) {
    return json_object_array_get_idx(array, index);
}

static bool has_role(json_object *message, const char *role) {
    return strcmp(json_get_string(message, "role", ""), role) == 0;
}

static bool is_instruction(json_object *message) {
    return has_role(message, "system") || has_role(message, "developer");
}

static void append_member(buffer *text, json_object *object, const char *key) {
    json_object *value = json_get(object, key);
    if (json_object_is_type(value, json_type_string))
        buffer_append(text, json_object_get_string(value),
                      (size_t)json_object_get_string_len(value));
}

/* Empties `text`. */
static lathe_status set_content(json_object *message, buffer *text, lathe_error *error) {
    bool is_whole = buffer_extend(text, 0) && text->length <= INT_MAX;
    json_object *content =
        is_whole ? json_object_new_string_len(text->data, (int)text->length) : NULL;
    buffer_free(text);
    return json_edit_set(message, "content", content, error);
}

static lathe_status render_these(chat_rendering *rendering, json_object *messages,
                                 jinja_output *output, lathe_error *error) {
    TRY(json_edit_set(rendering->variables, "messages", json_object_get(messages), error));
    return chat_render(rendering, output, error);
}

/* ---- Content in parts ---- */

static lathe_status join_parts(json_object *message, size_t index, const char *separator,
                               lathe_error *error) {
    json_object *parts = json_get(message, "content");
    buffer text = {0};
    for (size_t i = 0; i < json_length(parts); i++) {
        json_object *part = item_at(parts, i);
        if (!json_get_string(part, "text", NULL)) {
            buffer_free(&text);
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "messages[%zu].content[%zu] (type \"%.40s\") has no text; lathe reads only "
                        "text parts",
                        index, i, json_get_string(part, "type", ""));
        }
        if (i > 0) buffer_append_string(&text, separator);
        append_member(&text, part, "text");
    }
    return set_content(message, &text, error);
}

/* Leaves every content a string or null, and every role one that the template may know. */
static lathe_status tidy_messages(const template_capabilities *capabilities, json_object *messages,
                                  lathe_error *error) {
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *message = item_at(messages, i), *content = json_get(message, "content");
        if (!json_get_string(message, "role", NULL))
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "messages[%zu] must be an object with a \"role\"", i);
        if (has_role(message, "developer") && !capabilities->knows_developer)
            TRY(json_edit_set(message, "role", json_object_new_string("system"), error));
        if (json_object_is_type(content, json_type_array)) {
            TRY(join_parts(message, i, capabilities->joins_parts ? "" : "\n", error));
        } else if (content && !json_object_is_type(content, json_type_string)) {
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "messages[%zu].content must be a string, a list of text parts, or null", i);
        }
    }
    return LATHE_OK;
}

/* Sets `changed` if any message had no content. */
static lathe_status fill_empty_content(json_object *messages, bool *changed, lathe_error *error) {
    for (size_t i = 0; i < json_length(messages); i++) {
        if (json_get(item_at(messages, i), "content")) continue;
        TRY(json_edit_set(item_at(messages, i), "content", json_object_new_string(""), error));
        *changed = true;
    }
    return LATHE_OK;
}

/* ---- Moving system messages ---- */

/* In the order tried. Moving a late instruction to the front comes late, since it loses its place
 * in the conversation and the cached prefix with it. */
typedef enum arrangement {
    AS_GIVEN,
    LATE_INTO_USER_TURNS, /* the leading ones become one */
    ALL_AT_THE_FRONT,
    ALL_INTO_USER_TURNS, /* for a template with no system role */
    ARRANGEMENT_COUNT,
} arrangement;

/* Appends the content as a paragraph of its own. */
static void add_paragraph(buffer *text, json_object *message) {
    if (text->length > 0) buffer_append_string(text, "\n\n");
    append_member(text, message, "content");
}

/* A message made of those from `first` to before `end` is a tool's result if any of them is. */
static lathe_status inherit_origin(json_object *joined, json_object *messages, size_t first,
                                   size_t end, lathe_error *error) {
    for (size_t i = first; i < end && !jinja_is_result(joined); i++)
        if (jinja_is_result(item_at(messages, i)))
            TRY(json_edit_set(joined, "tool_call_id", json_object_new_string(""), error));
    return LATHE_OK;
}

/* Appends a message that holds `text`, and empties that. */
static lathe_status add_message(json_object *messages, const char *role, buffer *text,
                                lathe_error *error) {
    json_object *message = json_object_new_object();
    TRY(json_edit_append(messages, message, error));
    TRY(json_edit_set(message, "role", json_object_new_string(role), error));
    return set_content(message, text, error);
}

/* Instructions join the user's turn after them, or else the one before, or else become one. */
static lathe_status fold_into_user_turns(json_object *messages, size_t first, json_object *out,
                                         buffer *text, lathe_error *error) {
    size_t count = json_length(messages);
    for (size_t at = first; at < count;) {
        size_t end = at + has_role(item_at(messages, at), "user"), instructions = end;
        while (end < count && is_instruction(item_at(messages, end))) end++;
        bool user_follows = end < count && has_role(item_at(messages, end), "user");
        if (end == instructions || (instructions > at && user_follows)) {
            TRY(json_edit_append(out, json_object_get(item_at(messages, at++)), error));
            continue;
        }
        end += user_follows;
        for (size_t i = at; i < end; i++) add_paragraph(text, item_at(messages, i));
        TRY(add_message(out, "user", text, error));
        TRY(inherit_origin(item_at(out, json_length(out) - 1), messages, at, end, error));
        at = end;
    }
    return LATHE_OK;
}

static lathe_status arrange_into(json_object *messages, arrangement how, json_object *out,
                                 buffer *text, lathe_error *error) {
    size_t count = json_length(messages), leading = 0;
    if (how == ALL_INTO_USER_TURNS) return fold_into_user_turns(messages, 0, out, text, error);
    while (leading < count && is_instruction(item_at(messages, leading))) leading++;
    for (size_t i = 0; i < (how == ALL_AT_THE_FRONT ? count : leading); i++)
        if (is_instruction(item_at(messages, i))) add_paragraph(text, item_at(messages, i));
    if (text->length > 0 || text->failed) TRY(add_message(out, "system", text, error));
    if (how == LATE_INTO_USER_TURNS)
        return fold_into_user_turns(messages, leading, out, text, error);
    for (size_t i = leading; i < count; i++)
        if (!is_instruction(item_at(messages, i)))
            TRY(json_edit_append(out, json_object_get(item_at(messages, i)), error));
    return LATHE_OK;
}

static lathe_status render_arranged(chat_rendering *rendering, json_object *messages,
                                    arrangement how, jinja_output *output, lathe_error *error) {
    if (how == AS_GIVEN) return render_these(rendering, messages, output, error);
    json_object *arranged = json_object_new_array();
    if (!arranged) return FAIL_MEMORY(error);
    buffer text = {0};
    lathe_status status = arrange_into(messages, how, arranged, &text, error);
    if (status == LATHE_OK) status = render_these(rendering, arranged, output, error);
    buffer_free(&text);
    json_object_put(arranged);
    return status;
}

/* ---- Seeing whether the template drops any ---- */

/* The same conversation, with a numbered marker in place of each instruction. */
typedef struct marked_messages {
    json_object *messages;
    size_t marker_count;
} marked_messages;

static lathe_status mark_instructions(json_object *messages, marked_messages *marked,
                                      lathe_error *error) {
    marked->messages = json_object_new_array();
    if (!marked->messages) return FAIL_MEMORY(error);
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *message = item_at(messages, i);
        if (!is_instruction(message)) {
            TRY(json_edit_append(marked->messages, json_object_get(message), error));
            continue;
        }
        buffer marker = {0};
        buffer_printf(&marker, CHAT_MARKER "%zu.", marked->marker_count++);
        lathe_status status =
            add_message(marked->messages, json_get_string(message, "role", ""), &marker, error);
        buffer_free(&marker);
        TRY(status);
    }
    return LATHE_OK;
}

static lathe_status find_markers(const jinja_output *output, size_t count, lathe_error *error) {
    bool *seen = calloc(count, sizeof *seen);
    if (!seen) return FAIL_MEMORY(error);
    const size_t length = strlen(CHAT_MARKER);
    const char *at = output->text, *end = at + output->length;
    while ((at = memmem(at, (size_t)(end - at), CHAT_MARKER, length))) {
        at += length;
        char *after;
        size_t number = strtoull(at, &after, 10);
        if (after > at && number < count) seen[number] = true;
    }
    bool has_all = !memchr(seen, false, count);
    free(seen);
    if (has_all) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "the chat template leaves out a system message; put its text in a user message");
}

static lathe_status try_arrangement(chat_rendering *rendering, json_object *messages,
                                    const marked_messages *marked, arrangement how,
                                    jinja_output *output, lathe_error *error) {
    if (marked->marker_count > 0) {
        TRY(render_arranged(rendering, marked->messages, how, output, error));
        lathe_status status = find_markers(output, marked->marker_count, error);
        jinja_output_free(output);
        TRY(status);
    }
    return render_arranged(rendering, messages, how, output, error);
}

/* Takes the first arrangement that loses nothing. If none does, the first failure is reported. */
static lathe_status render_keeping_instructions(chat_rendering *rendering, json_object *messages,
                                                jinja_output *output, lathe_error *error) {
    /* Guard models' Go templates read .System as a setting, and rightly never print it. */
    const go_template_traits *go = go_template_describe(rendering->compiled);
    if (go && go->names_system) return render_these(rendering, messages, output, error);
    marked_messages marked = {0};
    lathe_status status = mark_instructions(messages, &marked, error);
    if (status == LATHE_OK)
        status = try_arrangement(rendering, messages, &marked, AS_GIVEN, output, error);
    bool can_move = status == LATHE_ERROR_ARGUMENT && marked.marker_count > 0;
    for (arrangement how = AS_GIVEN + 1; can_move && how < ARRANGEMENT_COUNT; how++) {
        lathe_status outcome = try_arrangement(rendering, messages, &marked, how, output, NULL);
        can_move = outcome == LATHE_ERROR_ARGUMENT;
        if (!can_move) status = outcome == LATHE_OK ? LATHE_OK : FAIL_MEMORY(error);
    }
    json_object_put(marked.messages);
    return status;
}

/* ---- Templates that insist on turns ---- */

static bool is_said_to_model(json_object *message) {
    return has_role(message, "user") || is_instruction(message);
}

static bool is_plain_answer(json_object *message) {
    return has_role(message, "assistant") && !json_get(message, "tool_calls") &&
           json_get_string(message, "content", NULL);
}

static bool may_join(json_object *first, json_object *later) {
    if (is_plain_answer(first)) return is_plain_answer(later);
    return (has_role(first, "user") || has_role(first, "tool")) && is_said_to_model(later);
}

/* The list is closed up in one pass: deleting messages one by one would be quadratic. */
static void keep(json_object *messages, size_t *kept, json_object *message) {
    json_object_array_put_idx(messages, (*kept)++, json_object_get(message));
}

static void drop_the_rest(json_object *messages, size_t kept, bool *changed) {
    if (kept == json_length(messages)) return;
    json_object_array_del_idx(messages, kept, json_length(messages) - kept);
    *changed = true;
}

/* A client sends back even a reply that was empty, or was cut short before it said anything. */
static void drop_empty_answers(json_object *messages, bool *changed) {
    size_t kept = 0;
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *message = item_at(messages, i);
        if (!is_plain_answer(message) || json_object_get_string_len(json_get(message, "content")))
            keep(messages, &kept, message);
    }
    drop_the_rest(messages, kept, changed);
}

/* Agents send user and system messages straight after a user's, or after a function's result, and
 * one answer after another. Each such message becomes a paragraph of the one before it. */
static lathe_status join_neighbours(json_object *messages, bool *changed, lathe_error *error) {
    size_t kept = 0;
    for (size_t first = 0, end; first < json_length(messages); first = end) {
        json_object *message = item_at(messages, first);
        end = first + 1;
        while (end < json_length(messages) && may_join(message, item_at(messages, end))) end++;
        keep(messages, &kept, message);
        if (end == first + 1) continue;
        buffer text = {0};
        for (size_t i = first; i < end; i++) add_paragraph(&text, item_at(messages, i));
        TRY(set_content(message, &text, error));
        TRY(inherit_origin(message, messages, first, end, error));
    }
    drop_the_rest(messages, kept, changed);
    return LATHE_OK;
}

static lathe_status render_with_repairs(chat_rendering *rendering, json_object *messages,
                                        jinja_output *output, lathe_error *error) {
    lathe_status status = render_keeping_instructions(rendering, messages, output, error);
    if (status != LATHE_ERROR_ARGUMENT) return status;
    /* Some templates test for null content and absent descriptions, and others fail on them. */
    bool changed = false;
    TRY(fill_empty_content(messages, &changed, error));
    TRY(chat_complete_tools(rendering, &changed, error));
    if (changed) status = render_keeping_instructions(rendering, messages, output, error);
    if (status != LATHE_ERROR_ARGUMENT) return status;
    changed = false;
    drop_empty_answers(messages, &changed);
    TRY(join_neighbours(messages, &changed, error));
    return changed ? render_keeping_instructions(rendering, messages, output, error) : status;
}

/* ---- A reply that the caller has begun. Its turn is rendered as a whole one, then cut. ---- */

#define BEGUN_END CHAT_MARKER "end"

static lathe_status mark_begun_reply(chat_rendering *rendering, json_object *messages,
                                     lathe_error *error) {
    json_object *last = item_at(messages, json_length(messages) - 1);
    if (!has_role(last, "assistant") || json_length(json_get(last, "tool_calls")))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "continue_final_message needs a last message from the assistant, with no call");
    buffer text = {0};
    append_member(&text, last, "content");
    buffer_append_string(&text, BEGUN_END);
    TRY(set_content(last, &text, error));
    return json_edit_set(rendering->variables, "add_generation_prompt",
                         json_object_new_boolean(false), error);
}

static lathe_status cut_at_begun_reply(jinja_output *output, lathe_error *error) {
    const size_t length = strlen(BEGUN_END);
    size_t end = output->length;
    while (end >= length && memcmp(output->text + end - length, BEGUN_END, length) != 0) end--;
    if (end < length)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the chat template leaves out the last message, so it cannot be continued");
    output->length = end -= length;
    output->text[end] = 0;
    return LATHE_OK;
}

/* ---- The whole conversation ---- */

/* The user's latest message is near the answer, and leaves the cached start of the prompt alone. */
static lathe_status show_schema(json_object *schema, json_object *messages, lathe_error *error) {
    size_t at = json_length(messages) - 1;
    while (at > 0 &&
           (!has_role(item_at(messages, at), "user") || jinja_is_result(item_at(messages, at))))
        at--;
    buffer text = {0};
    add_paragraph(&text, item_at(messages, at));
    if (text.length > 0) buffer_append_string(&text, "\n\n");
    size_t length = text.length;
    chat_ask_for_schema(schema, messages, &text);
    if (text.length > length || text.failed)
        return set_content(item_at(messages, at), &text, error);
    buffer_free(&text);
    return LATHE_OK;
}

static lathe_status render_fitted(chat_rendering *rendering,
                                  const template_capabilities *capabilities, json_object **messages,
                                  jinja_output *output, lathe_error *error) {
    json_object *schema = json_get(rendering->variables, "response_schema");
    if (schema) TRY(show_schema(schema, *messages, error));
    TRY(chat_fit_calls(rendering, capabilities, messages, error));
    return render_with_repairs(rendering, *messages, output, error);
}

static lathe_status render_begun_reasoning(chat_rendering *rendering,
                                           const template_capabilities *capabilities,
                                           const reasoning_format *format, json_object **messages,
                                           jinja_output *output, lathe_error *error) {
    static const char *const SWITCHES[] = {"add_generation_prompt", "enable_thinking"};
    for (size_t i = 0; i < COUNT_OF(SWITCHES); i++)
        TRY(json_edit_set(rendering->variables, SWITCHES[i], json_object_new_boolean(true), error));
    size_t last = json_length(*messages) - 1;
    json_object *begun = json_object_get(item_at(*messages, last));
    json_object_array_del_idx(*messages, last, 1);
    lathe_status status = render_fitted(rendering, capabilities, messages, output, error);
    if (status == LATHE_OK) status = chat_append_begun_reasoning(output, begun, format, error);
    json_object_put(begun);
    return status;
}

/* The caller's reference in `*messages` may be exchanged for one to another list. */
static lathe_status render_conversation(chat_rendering *rendering, json_object **messages,
                                        jinja_output *output, lathe_error *error) {
    template_capabilities capabilities;
    TRY(chat_capabilities_of(rendering, &capabilities, error));
    if (capabilities.drops_messages)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the chat template never prints the user's message; give one that reads "
                    "`messages` with --chat-template FILE, or use --raw");
    TRY(tidy_messages(&capabilities, *messages, error));
    if (!json_get_bool(rendering->variables, "continue_final_message", false))
        return render_fitted(rendering, &capabilities, messages, output, error);
    const reasoning_format *format =
        rendering->chat ? reply_format_of(rendering->chat).reasoning : NULL;
    if (!format) format = &THINK_TAGS;
    if (chat_has_begun_reasoning(rendering->variables, format))
        return render_begun_reasoning(rendering, &capabilities, format, messages, output, error);
    TRY(mark_begun_reply(rendering, *messages, error));
    TRY(render_fitted(rendering, &capabilities, messages, output, error));
    return cut_at_begun_reply(output, error);
}

lathe_status chat_render_messages(chat_rendering *rendering, jinja_output *output,
                                  lathe_error *error) {
    json_object *messages = json_get_array(rendering->variables, "messages");
    if (json_length(messages) == 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "\"messages\" must be a list of at least one message");
    json_object_get(messages); /* each arrangement replaces the variable */
    lathe_status status = render_conversation(rendering, &messages, output, error);
    json_object_put(messages);
    return status;
}
