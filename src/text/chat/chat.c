#include "text/chat/chat.h"

#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "text/chat/effort.h"
#include "text/chat/messages.h"
#include "text/gotemplate/go_template.h"
#include "text/reply/formats.h"
#include "text/tokenizer/private.h"

const char *lathe_chat_template(const lathe_tokenizer *tokenizer) {
    return tokenizer ? tokenizer->chat.usual.source : NULL;
}

lathe_status lathe_template_render(const lathe_tokenizer *tokenizer, const char *source,
                                   const char *variables, char **text, size_t *length,
                                   lathe_error *error) {
    if (!text)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_template_render was given a NULL argument");
    chat_rendering rendering;
    jinja_output output = {0};
    const chat_templates *chat = tokenizer ? &tokenizer->chat : NULL;
    lathe_status status = chat_rendering_init(&rendering, chat, source, variables, error);
    if (status == LATHE_OK) status = chat_render(&rendering, &output, error);
    *text = output.text;
    if (length) *length = output.length;
    output.text = NULL;
    jinja_output_free(&output);
    chat_rendering_free(&rendering);
    return status;
}

/* Encoding takes up to 40 bytes of memory for one of text, so a template may add only so much. */
static lathe_status encode_prompt(const lathe_tokenizer *tokenizer, const jinja_output *prompt,
                                  size_t given_bytes, buffer *tokens, lathe_error *error) {
    enum { MAX_GROWTH = 16 };
    if (prompt->length > MAX_GROWTH * given_bytes + JINJA_MAX_SOURCE_BYTES)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the chat template makes %zu bytes of a conversation of %zu; the limit is %d "
                    "times as many, and %d MiB more",
                    prompt->length, given_bytes, MAX_GROWTH, JINJA_MAX_SOURCE_BYTES >> 20);
    text_piece text = {prompt->text, prompt->length, .from_user = prompt->from_user};
    lathe_status status = tokenizer_encode(tokenizer, text, LATHE_TOKENIZE_CONTROL, tokens, error);
    tokenizer_ensure_start(tokenizer, tokens);
    return status;
}

/* One that is not JSON is left for the grammar to refuse. */
static lathe_status supply_schema(json_object *variables, const char *text, lathe_error *error) {
    json_object *schema;
    if (json_parse_text(text, strlen(text), &schema, NULL) == LATHE_ERROR_MEMORY)
        return FAIL_MEMORY(error);
    return schema ? json_edit_set(variables, "response_schema", schema, error) : LATHE_OK;
}

/* The caller frees `prompt` either way. */
static lathe_status render_prompt(const lathe_tokenizer *tokenizer, const char *variables,
                                  const char *schema, jinja_output *prompt, lathe_error *error) {
    const char *opens_reply = "add_generation_prompt";
    chat_rendering rendering;
    lathe_status status = chat_rendering_init(&rendering, &tokenizer->chat, NULL, variables, error);
    if (status == LATHE_OK && !json_get(rendering.variables, opens_reply))
        status =
            json_edit_set(rendering.variables, opens_reply, json_object_new_boolean(true), error);
    if (status == LATHE_OK && schema) status = supply_schema(rendering.variables, schema, error);
    if (status == LATHE_OK) status = effort_fit(&rendering, error);
    if (status == LATHE_OK) status = chat_render_messages(&rendering, prompt, error);
    chat_rendering_free(&rendering);
    return status;
}

lathe_status chat_prompt(const lathe_tokenizer *tokenizer, const char *variables,
                         const char *schema, lathe_token **tokens, size_t *count,
                         lathe_error *error) {
    jinja_output prompt = {0};
    buffer ids = {0};
    lathe_status status = render_prompt(tokenizer, variables, schema, &prompt, error);
    if (status == LATHE_OK)
        status = encode_prompt(tokenizer, &prompt,
                               strlen(variables) + (schema ? strlen(schema) : 0), &ids, error);
    jinja_output_free(&prompt);
    return tokenizer_hand_over(status, &ids, tokens, count, error);
}

lathe_status lathe_chat_prompt(const lathe_tokenizer *tokenizer, const char *variables,
                               lathe_token **tokens, size_t *count, lathe_error *error) {
    if (!tokenizer || !tokens || !count)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_chat_prompt was given a NULL argument");
    return chat_prompt(tokenizer, variables, NULL, tokens, count, error);
}

lathe_status lathe_chat_text(const lathe_tokenizer *tokenizer, const char *variables, char **text,
                             size_t *length, lathe_error *error) {
    if (!tokenizer || !text)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_chat_text was given a NULL argument");
    jinja_output prompt = {0};
    lathe_status status = render_prompt(tokenizer, variables, NULL, &prompt, error);
    *text = status == LATHE_OK ? prompt.text : NULL;
    if (length) *length = *text ? prompt.length : 0;
    if (*text) prompt.text = NULL;
    jinja_output_free(&prompt);
    return status;
}

unsigned lathe_chat_abilities(const lathe_tokenizer *tokenizer) {
    if (!tokenizer) return 0;
    reply_format format = reply_format_of(&tokenizer->chat);
    return (format.calls ? LATHE_CHAT_CALLS : 0) | (format.reasoning ? LATHE_CHAT_REASONS : 0);
}

/* ---- Fill in the middle ---- */

static lathe_status render_infill(const lathe_tokenizer *tokenizer, const char *prefix,
                                  const char *suffix, buffer *tokens, lathe_error *error) {
    chat_rendering rendering;
    jinja_output prompt = {0};
    lathe_status status = chat_rendering_init(&rendering, &tokenizer->chat, NULL, "{}", error);
    if (status == LATHE_OK)
        status =
            json_edit_set(rendering.variables, "prompt", json_object_new_string(prefix), error);
    if (status == LATHE_OK)
        status =
            json_edit_set(rendering.variables, "suffix", json_object_new_string(suffix), error);
    if (status == LATHE_OK) status = chat_render(&rendering, &prompt, error);
    if (status == LATHE_OK)
        status = encode_prompt(tokenizer, &prompt, strlen(prefix) + strlen(suffix), tokens, error);
    jinja_output_free(&prompt);
    chat_rendering_free(&rendering);
    return status;
}

lathe_status lathe_infill_prompt(const lathe_tokenizer *tokenizer, const char *prefix,
                                 const char *suffix, lathe_token **tokens, size_t *count,
                                 lathe_error *error) {
    if (!tokenizer || !tokens || !count)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_infill_prompt was given a NULL argument");
    if (!prefix) prefix = "";
    if (!suffix) suffix = "";
    /* A Go template takes an empty suffix for a chat, so the markers do better with one. */
    const go_template_traits *go = go_template_describe(tokenizer->chat.usual.compiled);
    bool by_template = go && go->names_suffix && (*suffix || tokenizer->infill.prefix == NO_TOKEN);
    buffer ids = {0};
    lathe_status status = by_template
                              ? render_infill(tokenizer, prefix, suffix, &ids, error)
                              : tokenizer_encode_infill(tokenizer, prefix, suffix, &ids, error);
    return tokenizer_hand_over(status, &ids, tokens, count, error);
}
