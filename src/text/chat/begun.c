#include "text/chat/begun.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static const char SPACE[] = " \t\r\n";

/* The text past its opening marker, or NULL. Clients write think tags whatever the model's own. */
static const char *after_opening(const char *text, const reasoning_format *format) {
    text += strspn(text, SPACE);
    if (strncmp(text, format->open, strlen(format->open)) != 0) format = &THINK_TAGS;
    return strncmp(text, format->open, strlen(format->open)) ? NULL : text + strlen(format->open);
}

/* Of content that is a string, null or a list of parts. */
static const char *text_part(json_object *message, size_t index) {
    json_object *parts = json_get_array(message, "content");
    if (!parts) return json_get_string(message, "content", "");
    return json_get_string(json_object_array_get_idx(parts, index), "text", "");
}

bool chat_has_begun_reasoning(json_object *variables, const reasoning_format *format) {
    json_object *messages = json_get_array(variables, "messages");
    if (!json_get_bool(variables, "continue_final_message", false) || json_length(messages) < 2)
        return false;
    json_object *last = json_object_array_get_idx(messages, json_length(messages) - 1);
    if (strcmp(json_get_string(last, "role", ""), "assistant") != 0 ||
        json_length(json_get(last, "tool_calls")))
        return false;
    bool has_content = false;
    for (size_t i = 0; i == 0 || i < json_length(json_get(last, "content")); i++) {
        const char *text = text_part(last, i);
        if (strstr(text, format->close) || strstr(text, THINK_TAGS.close)) return false;
        has_content |= *text != 0;
    }
    if (*json_get_string(last, "reasoning_content", "")) return !has_content;
    return after_opening(text_part(last, 0), format) != NULL;
}

static bool append(jinja_output *prompt, const char *text, bool from_user) {
    size_t added = strlen(text), size = prompt->length + added + 1;
    char *bytes = realloc(prompt->text, size);
    if (bytes) prompt->text = bytes;
    char *origins = bytes ? realloc(prompt->from_user, size) : NULL;
    if (!origins) return false;
    prompt->from_user = origins;
    memcpy(bytes + prompt->length, text, added + 1);
    memset(origins + prompt->length, from_user, added);
    prompt->length += added;
    return true;
}

static bool ends_with_own(const jinja_output *prompt, const char *marker) {
    size_t end = prompt->length, length = strlen(marker);
    while (end > 0 && strchr(SPACE, prompt->text[end - 1])) end--;
    return end >= length && !prompt->from_user[end - length] &&
           memcmp(prompt->text + end - length, marker, length) == 0;
}

lathe_status chat_append_begun_reasoning(jinja_output *prompt, json_object *message,
                                         const reasoning_format *format, lathe_error *error) {
    const char *text = json_get_string(message, "reasoning_content", "");
    if (!*text) {
        text = after_opening(json_get_string(message, "content", ""), format);
        text += strspn(text, "\n");
    }
    /* A model that closes its reasoning on a new line also starts it on one. */
    const char *lead = *format->forced_close == '\n' ? "\n" : "";
    bool is_open = ends_with_own(prompt, format->open) ||
                   (append(prompt, format->open, false) && append(prompt, lead, false));
    return is_open && append(prompt, text, true) ? LATHE_OK : FAIL_MEMORY(error);
}
