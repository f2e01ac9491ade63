#include "text/chat/template.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "text/chat/written_calls.h"
#include "text/gotemplate/go_template.h"
#include "text/reply/learned_format.h"

const char *const NAMED_TOKEN_VARIABLES[NAMED_TOKEN_COUNT] = {
    "bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"};

static void clear_template(chat_template *template) {
    free(template->source);
    jinja_free(template->compiled);
    free(template->capabilities);
    *template = (chat_template){0};
}

/* No Jinja expression starts with a dot, and a Go template for chats has one of these. */
static lathe_status compile_either(const char *source, jinja_template **compiled,
                                   lathe_error *error) {
    lathe_status status = written_calls_compile(source, compiled, error);
    if (status == LATHE_OK || status == LATHE_ERROR_MEMORY) return status;
    bool is_go = strstr(source, ".Prompt") || strstr(source, ".Messages");
    return is_go ? go_template_compile(source, strlen(source), compiled, error) : status;
}

lathe_status chat_template_set(chat_template *template, const char *source, lathe_error *error) {
    clear_template(template);
    if (!source || !*source) return LATHE_OK;
    template->source = strdup(source);
    if (!template->source) return FAIL_MEMORY(error);
    lathe_status status = compile_either(source, &template->compiled, &template->problem);
    if (status != LATHE_OK) template->compiled = NULL;
    return status == LATHE_ERROR_MEMORY ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status chat_templates_override(chat_templates *chat, const char *source, lathe_error *error) {
    clear_template(&chat->with_tools);
    TRY(chat_template_set(&chat->usual, source, error));
    if (go_template_describe(chat->usual.compiled))
        return learned_format_create(chat->usual.compiled, &chat->learned, error);
    if (chat->usual.compiled) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "the given chat template cannot be used: %s",
                chat->usual.source ? chat->usual.problem.message : "it is empty");
}

lathe_status chat_templates_name_token(chat_templates *chat, named_token_kind name,
                                       const char *spelling, lathe_error *error) {
    chat->named_tokens[name] = strdup(spelling);
    return chat->named_tokens[name] ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status chat_templates_name_own_token(chat_templates *chat, const char *variable,
                                           const char *spelling, lathe_error *error) {
    if (chat->own_token_count == MAX_OWN_TOKENS)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the tokenizer's settings name more than %d tokens of the model's own",
                    MAX_OWN_TOKENS);
    own_token *added = &chat->own_tokens[chat->own_token_count++];
    *added = (own_token){strdup(variable), strdup(spelling)};
    return added->variable && added->spelling ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status chat_templates_find_opener(chat_templates *chat, lathe_error *error) {
    const char *variables = "{\"add_generation_prompt\": true, \"messages\": "
                            "[{\"role\": \"user\", \"content\": \"" CHAT_MARKER "\"}]}";
    chat_rendering rendering;
    jinja_output output = {0};
    lathe_status status = chat_rendering_init(&rendering, chat, NULL, variables, NULL);
    if (status == LATHE_OK) status = chat_render(&rendering, &output, NULL);
    const char *opener = status == LATHE_OK ? strstr(output.text, CHAT_MARKER) : NULL;
    if (opener) {
        opener += strlen(CHAT_MARKER);
        opener += strspn(opener, " \t\r\n"); /* white space alone would match raw prompts too */
    }
    if (opener && *opener) {
        chat->reply_opener = strdup(opener);
        if (!chat->reply_opener) status = LATHE_ERROR_MEMORY;
    }
    jinja_output_free(&output);
    chat_rendering_free(&rendering);
    return status == LATHE_ERROR_MEMORY ? FAIL_MEMORY(error) : LATHE_OK;
}

void chat_templates_free(chat_templates *chat) {
    clear_template(&chat->usual);
    clear_template(&chat->with_tools);
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++) free(chat->named_tokens[name]);
    free(chat->learned);
    for (int i = 0; i < chat->own_token_count; i++) {
        free(chat->own_tokens[i].variable);
        free(chat->own_tokens[i].spelling);
    }
    free(chat->reply_opener);
}

/* ---- Rendering ---- */

lathe_status chat_parse_variables(const char *text, json_object **variables, lathe_error *error) {
    lathe_error reason;
    lathe_status status = json_parse_text(text, strlen(text), variables, &reason);
    if (status == LATHE_ERROR_MEMORY) return FAIL_MEMORY(error);
    if (status != LATHE_OK)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the template's variables: %s", reason.message);
    if (!json_object_is_type(*variables, json_type_object))
        return FAIL(
            error, LATHE_ERROR_ARGUMENT,
            "the template's variables must be a JSON object, such as {\"messages\": [...]}");
    return LATHE_OK;
}

static bool is_given(const chat_rendering *rendering, const char *name) {
    return json_object_object_get_ex(rendering->variables, name, NULL);
}

/* Only the model's own spellings are trusted: a caller's bos_token is text like any other. */
static lathe_status supply_token(chat_rendering *rendering, const char *variable,
                                 const char *spelling, int *count, lathe_error *error) {
    if (!spelling || is_given(rendering, variable)) return LATHE_OK;
    rendering->trusted_names[(*count)++] = variable;
    return json_edit_set(rendering->variables, variable, json_object_new_string(spelling), error);
}

static lathe_status supply_named_tokens(chat_rendering *rendering, const chat_templates *chat,
                                        lathe_error *error) {
    int count = 0;
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++)
        TRY(supply_token(rendering, NAMED_TOKEN_VARIABLES[name], chat->named_tokens[name], &count,
                         error));
    for (const own_token *own = chat->own_tokens; own < chat->own_tokens + chat->own_token_count;
         own++)
        TRY(supply_token(rendering, own->variable, own->spelling, &count, error));
    return LATHE_OK;
}

static lathe_status supply_null(chat_rendering *rendering, const char *name, lathe_error *error) {
    if (is_given(rendering, name) || json_object_object_add(rendering->variables, name, NULL) == 0)
        return LATHE_OK;
    return FAIL_MEMORY(error);
}

static lathe_status use_own_template(chat_rendering *rendering, const chat_templates *chat,
                                     lathe_error *error) {
    bool for_tools = chat->with_tools.source && json_get(rendering->variables, "tools");
    const chat_template *template = for_tools ? &chat->with_tools : &chat->usual;
    if (!template->source)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "this model has no chat template; use --raw to continue plain text, or give a "
                    "template with --chat-template FILE");
    if (!template->compiled)
        return FAIL(
            error, LATHE_ERROR_UNSUPPORTED,
            "this model's chat template does not parse (%.300s); use --raw, or give another "
            "with --chat-template FILE",
            template->problem.message);
    rendering->compiled = template->compiled;
    rendering->source = template->source;
    rendering->capabilities = (probed_capabilities *)&template->capabilities;
    /* transformers always defines these two. */
    TRY(supply_null(rendering, "tools", error));
    return supply_null(rendering, "documents", error);
}

lathe_status chat_rendering_init(chat_rendering *rendering, const chat_templates *chat,
                                 const char *source, const char *variables, lathe_error *error) {
    *rendering = (chat_rendering){.source = source, .chat = chat};
    if (!variables || (!chat && !source))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "rendering needs variables, and a tokenizer or a template");
    TRY(chat_parse_variables(variables, &rendering->variables, error));
    if (chat) TRY(supply_named_tokens(rendering, chat, error));
    if (!source) return use_own_template(rendering, chat, error);
    TRY(compile_either(source, &rendering->owned, error));
    rendering->compiled = rendering->owned;
    return LATHE_OK;
}

lathe_status chat_render(chat_rendering *rendering, jinja_output *output, lathe_error *error) {
    return jinja_render(rendering->compiled, rendering->variables, rendering->trusted_names,
                        &rendering->budget, output, error);
}

void chat_rendering_free(chat_rendering *rendering) {
    json_object_put(rendering->variables);
    jinja_free(rendering->owned);
}
