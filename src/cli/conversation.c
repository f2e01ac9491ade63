#include "cli/conversation.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "cli/cli.h"

enum { INTERRUPT_POLL_MS = 50, REPLY_ROOM = 2048 };

typedef struct prompt_tokens {
    lathe_token *tokens;
    size_t count;
    buffer variables; /* the conversation that they were made from; empty for a raw text */
} prompt_tokens;

static void prompt_clear(prompt_tokens *prompt) {
    lathe_free(prompt->tokens);
    buffer_free(&prompt->variables);
    *prompt = (prompt_tokens){0};
}

static double per_second(int64_t tokens, double seconds) {
    return seconds > 0 ? (double)tokens / seconds : 0;
}

static void print_timings(const lathe_event *end) {
    /* The reply's first token comes out of the prompt's last step. */
    fprintf(stderr,
            "[prompt: %" PRId64 " tokens, %" PRId64 " cached, %.1f tokens/s; reply: %" PRId64
            " tokens, %.1f tokens/s",
            end->prompt_tokens, end->cached_tokens,
            per_second(end->prompt_tokens - end->cached_tokens, end->prompt_seconds),
            end->generated_tokens,
            per_second(max64(end->generated_tokens - 1, 0), end->generation_seconds));
    if (end->drafted_tokens > 0)
        fprintf(stderr, "; guessed: %" PRId64 " tokens, %" PRId64 " accepted", end->drafted_tokens,
                end->accepted_tokens);
    fputs("]\n", stderr);
}

/* Reasoning is no result, so it goes to standard error: faint, on a terminal. */
static void print_reasoning(const lathe_event *event) {
    const char *no_color = getenv("NO_COLOR");
    bool is_faint = isatty(STDERR_FILENO) && !(no_color && *no_color);
    if (is_faint) fputs("\033[2m", stderr);
    cli_write_text(stderr, event->text, event->text_length);
    if (is_faint) fputs("\033[22m", stderr);
}

/* Returns the END event, or NULL if the user or the output ended the reply first. */
static const lathe_event *print_text(const conversation *chat, lathe_stream *stream, buffer *reply,
                                     lathe_finish *finish) {
    const lathe_event *end = NULL;
    bool is_reasoning = false;
    while (!end && !(chat->interrupted && *chat->interrupted) && !ferror(stdout)) {
        const lathe_event *event = lathe_stream_next(stream, INTERRUPT_POLL_MS);
        if (!event) continue;
        if (event->kind == LATHE_EVENT_END) end = event;
        if (event->kind == LATHE_EVENT_CHOICE_END) *finish = event->finish;
        if (!event->text_length) continue;
        if (event->kind == LATHE_EVENT_REASONING) {
            print_reasoning(event);
            is_reasoning = true;
            continue;
        }
        if (is_reasoning) fputs("\n\n", stderr);
        is_reasoning = false;
        cli_write_text(stdout, event->text, event->text_length);
        fflush(stdout);
        buffer_append(reply, event->text, event->text_length);
    }
    if (is_reasoning) fputc('\n', stderr);
    return end;
}

/* A script that asked for a form must not take half of it for the whole. */
static lathe_status check_whole(const lathe_request *request, lathe_finish finish,
                                lathe_error *error) {
    if (!request->schema && !request->regex && !request->grammar) return LATHE_OK;
    if (finish != LATHE_FINISH_LENGTH && finish != LATHE_FINISH_CONTEXT) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_CONTEXT,
                "the reply was cut short, so may not match %s; raise %s",
                request->schema  ? "--schema"
                : request->regex ? "--regex"
                                 : "--grammar",
                finish == LATHE_FINISH_LENGTH ? "-n" : "--context");
}

static lathe_status print_reply(const conversation *chat, const prompt_tokens *prompt,
                                bool end_line, buffer *reply, lathe_error *error) {
    lathe_request request = chat->request;
    request.prompt = prompt->tokens;
    request.prompt_count = prompt->count;
    request.chat = prompt->variables.data;
    lathe_stream *stream;
    TRY(lathe_generate(chat->model, &request, &stream, error));
    lathe_finish finish = LATHE_FINISH_STOP_TOKEN;
    const lathe_event *end = print_text(chat, stream, reply, &finish);
    bool line_open = reply->length && reply->data[reply->length - 1] != '\n';
    if (end_line && (line_open || !end)) putchar('\n');
    fflush(stdout);

    lathe_status status = end ? cli_end_status(end, error) : LATHE_OK;
    if (finish == LATHE_FINISH_CONTEXT)
        cli_note("the reply stopped because the context of %d tokens is full",
                 lathe_model_describe(chat->model)->context);
    if (finish == LATHE_FINISH_LENGTH && end && end->reasoning_tokens > 0 && !reply->length)
        cli_note("the reasoning used up the reply's tokens; raise -n, or set --reasoning-budget");
    if (end && status == LATHE_OK && chat->show_timings) print_timings(end);
    lathe_stream_free(stream);
    TRY(status);
    return reply->failed ? FAIL_MEMORY(error) : check_whole(&request, finish, error);
}

lathe_status conversation_continue(conversation *chat, const char *text, lathe_error *error) {
    prompt_tokens prompt = {0};
    TRY(lathe_tokenize(lathe_model_tokenizer(chat->model), text, strlen(text),
                       LATHE_TOKENIZE_CONTROL | LATHE_TOKENIZE_START, &prompt.tokens, &prompt.count,
                       error));
    buffer reply = {0};
    lathe_status status = print_reply(chat, &prompt, isatty(STDOUT_FILENO), &reply, error);
    buffer_free(&reply);
    prompt_clear(&prompt);
    return status;
}

static lathe_status append_message(json_object *messages, const char *role, const char *content,
                                   lathe_error *error) {
    json_object *message = json_object_new_object();
    TRY(json_edit_append(messages, message, error));
    TRY(json_edit_set(message, "role", json_object_new_string(role), error));
    return json_edit_set(message, "content", json_object_new_string(content), error);
}

/* The system prompt, the history after its first `skipped` messages, and the new message. */
static lathe_status fill_variables(const conversation *chat, size_t skipped, const char *message,
                                   json_object *variables, lathe_error *error) {
    json_object *messages = json_object_new_array();
    TRY(json_edit_set(variables, "messages", messages, error));
    if (chat->system) TRY(append_message(messages, "system", chat->system, error));
    for (size_t i = skipped; i < json_object_array_length(chat->history); i++)
        TRY(json_edit_append(messages, json_object_get(json_object_array_get_idx(chat->history, i)),
                             error));
    if (chat->think || chat->no_think)
        TRY(json_edit_set(variables, "enable_thinking", json_object_new_boolean(chat->think),
                          error));
    if (chat->effort)
        TRY(json_edit_set(variables, "reasoning_effort", json_object_new_string(chat->effort),
                          error));
    const char *text = chat->request.schema;
    json_object *schema = NULL;
    if (text) TRY(json_parse_text(text, strlen(text), &schema, error));
    if (schema) TRY(json_edit_set(variables, "response_schema", schema, error));
    return append_message(messages, "user", message, error);
}

static lathe_status make_prompt(const conversation *chat, size_t skipped, const char *message,
                                prompt_tokens *prompt, lathe_error *error) {
    json_object *variables = json_object_new_object();
    bool made = variables && fill_variables(chat, skipped, message, variables, error) == LATHE_OK;
    const char *text = made ? json_object_to_json_string(variables) : NULL;
    prompt_clear(prompt);
    if (text) buffer_append_string(&prompt->variables, text);
    json_object_put(variables);
    if (!prompt->variables.length) return FAIL_MEMORY(error);
    return lathe_chat_prompt(lathe_model_tokenizer(chat->model), prompt->variables.data,
                             &prompt->tokens, &prompt->count, error);
}

/* Skips old turns until the prompt leaves room for a reply, or none is left to skip. */
static lathe_status fit_prompt(const conversation *chat, const char *message, size_t *skipped,
                               prompt_tokens *prompt, lathe_error *error) {
    int32_t context = lathe_model_describe(chat->model)->context;
    int64_t room = min64(context / 4, REPLY_ROOM);
    if (chat->request.max_tokens >= 0) room = min64(room, chat->request.max_tokens);
    for (*skipped = 0;; *skipped += 2) {
        TRY(make_prompt(chat, *skipped, message, prompt, error));
        if ((int64_t)prompt->count + room <= context ||
            *skipped >= json_object_array_length(chat->history))
            break;
    }
    if (*skipped && prompt->count < (size_t)context)
        cli_note("the context of %d tokens is full: dropped the oldest %zu turn%s", context,
                 *skipped / 2, *skipped > 2 ? "s" : "");
    return LATHE_OK;
}

static lathe_status remember(conversation *chat, size_t skipped, const char *message,
                             const char *reply, lathe_error *error) {
    size_t count = json_object_array_length(chat->history);
    if (append_message(chat->history, "user", message, error) == LATHE_OK &&
        append_message(chat->history, "assistant", reply, error) == LATHE_OK) {
        if (skipped) json_object_array_del_idx(chat->history, 0, skipped < count ? skipped : count);
        return LATHE_OK;
    }
    json_object_array_del_idx(chat->history, count,
                              json_object_array_length(chat->history) - count);
    return FAIL_MEMORY(error);
}

lathe_status conversation_answer(conversation *chat, const char *message, lathe_error *error) {
    if (!chat->history && chat->examples)
        TRY(json_parse_text(chat->examples, strlen(chat->examples), &chat->history, error));
    if (!chat->history) chat->history = json_object_new_array();
    if (!chat->history) return FAIL_MEMORY(error);
    size_t skipped;
    prompt_tokens prompt = {0};
    buffer reply = {0};
    lathe_status status = fit_prompt(chat, message, &skipped, &prompt, error);
    if (status == LATHE_OK) status = print_reply(chat, &prompt, true, &reply, error);
    if (status == LATHE_OK)
        status = remember(chat, skipped, message, reply.length ? reply.data : "", error);
    buffer_free(&reply);
    prompt_clear(&prompt);
    return status;
}

void conversation_clear(conversation *chat) {
    json_object_put(chat->history);
    chat->history = NULL;
}
