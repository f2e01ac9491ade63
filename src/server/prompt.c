#include "server/prompt.h"

#include <string.h>

#include "base/common.h"
#include "server/chat_variables.h"

static bool append_id(prompt *out, const lathe_model *model, json_object *ids, size_t index,
                      const char *field, problem *p) {
    int32_t vocabulary = lathe_model_describe(model)->vocabulary;
    json_object *id = json_object_array_get_idx(ids, index);
    lathe_token token = json_object_is_type(id, json_type_int) ? json_object_get_int(id) : -1;
    if (token < 0 || token >= vocabulary)
        return problem_set(p, STATUS_BAD_REQUEST, field, "item %zu is not a token id from 0 to %d",
                           index, vocabulary - 1);
    buffer_append(&out->tokens, &token, sizeof token);
    return !out->tokens.failed || problem_out_of_memory(p);
}

/* Frees `tokens`. */
static bool append_tokens(prompt *out, lathe_token *tokens, size_t first, size_t count,
                          problem *p) {
    if (count > first)
        buffer_append(&out->tokens, tokens + first, (count - first) * sizeof *tokens);
    lathe_free(tokens);
    return !out->tokens.failed || problem_out_of_memory(p);
}

/* Whether the model wants `token` around every text, as its BOS or EOS. */
static bool is_frame(const lathe_tokenizer *tokenizer, lathe_token token) {
    lathe_token *frame;
    size_t count;
    if (lathe_tokenize(tokenizer, "", 0, LATHE_TOKENIZE_FRAME, &frame, &count, NULL) != LATHE_OK)
        return false;
    bool found = count && (frame[0] == token || frame[count - 1] == token);
    lathe_free(frame);
    return found;
}

int64_t prompt_budget(const task *t, const lathe_model *model) {
    enum { MOST_REPLY_ROOM = 4096 };
    int64_t context = lathe_model_describe(model)->context;
    int64_t room = min64(context / 8, MOST_REPLY_ROOM);
    if (t->max_tokens > 0) room = min64(room, (int64_t)t->max_tokens);
    int64_t budget = context - max64(room, 1);
    return t->most_prompt_tokens > 0 ? min64(budget, t->most_prompt_tokens) : budget;
}

void prompt_truncate(prompt *cut, const lathe_model *model, size_t length) {
    lathe_token *tokens = prompt_tokens(cut), last = tokens[prompt_length(cut) - 1];
    if (is_frame(lathe_model_tokenizer(model), last)) tokens[length - 1] = last;
    buffer_truncate(&cut->tokens, length * sizeof *tokens);
}

static bool append_text(prompt *out, const task *t, const lathe_model *model, json_object *input,
                        bool is_framed, problem *p) {
    const lathe_tokenizer *tokenizer = lathe_model_tokenizer(model);
    const char *text = json_object_get_string(input);
    size_t length = (size_t)json_object_get_string_len(input), count;
    if (t->suffix && strlen(text) != length)
        return problem_set(p, STATUS_BAD_REQUEST, t->input_field,
                           "must not hold a zero character when there is a suffix");
    unsigned frame = t->embed || t->only_tokenizes ? LATHE_TOKENIZE_FRAME : LATHE_TOKENIZE_START;
    unsigned flags = (t->controls_are_text ? 0 : LATHE_TOKENIZE_CONTROL) | (is_framed ? frame : 0);
    lathe_token *tokens;
    lathe_error error;
    lathe_status status =
        t->suffix ? lathe_infill_prompt(tokenizer, text, t->suffix, &tokens, &count, &error)
                  : lathe_tokenize(tokenizer, text, length, flags, &tokens, &count, &error);
    if (status != LATHE_OK)
        return problem_from_error(p, t->suffix && !t->names_files ? "suffix" : t->input_field,
                                  &error);
    return append_tokens(out, tokens, 0, count, p);
}

bool prompt_from_input(prompt *out, const task *t, const lathe_model *model, json_object *input,
                       problem *p) {
    if (!json_object_is_type(input, json_type_array)) {
        out->text = input;
        return append_text(out, t, model, input, !t->unframed, p);
    }
    if (t->suffix) return problem_set(p, STATUS_BAD_REQUEST, "suffix", "needs a text prompt");
    for (size_t i = 0; i < json_length(input); i++) {
        json_object *item = json_object_array_get_idx(input, i);
        bool is_added = t->mixes_tokens && json_object_is_type(item, json_type_string)
                            ? append_text(out, t, model, item, i == 0 && !t->unframed, p)
                            : append_id(out, model, input, i, t->input_field, p);
        if (!is_added) return false;
    }
    return true;
}

/* ---- Conversations ---- */

bool prompt_write_chat(prompt *out, const task *t, const lathe_model *model,
                       const lathe_model_files *files, problem *p) {
    bool reasons = lathe_chat_abilities(lathe_model_tokenizer(model)) & LATHE_CHAT_REASONS;
    chat_variables_write(&out->chat, &t->chat, t->history ? NULL : files, t->schema, reasons);
    return !out->chat.failed || problem_out_of_memory(p);
}

static bool append_turns(prompt *out, const task *t, const lathe_tokenizer *tokenizer, problem *p) {
    lathe_token *tokens;
    size_t count;
    lathe_error error;
    lathe_status status = lathe_chat_prompt(tokenizer, out->chat.data, &tokens, &count, &error);
    if (status != LATHE_OK) return task_fail(t, t->input_field, &error, p);
    bool repeats_bos = prompt_length(out) && count && is_frame(tokenizer, tokens[0]);
    return append_tokens(out, tokens, repeats_bos, count, p);
}

bool prompt_from_messages(prompt *out, const task *t, const lathe_model *model, problem *p) {
    const lathe_tokenizer *tokenizer = lathe_model_tokenizer(model);
    const chat_turn *begun = t->chat.continues_last ? chat_input_last(&t->chat) : NULL;
    if (begun && begun->parts.length && *t->format_field)
        return problem_set(p, STATUS_BAD_REQUEST, t->format_field,
                           "cannot be enforced on a reply that the last message has begun");
    for (size_t i = 0; i < json_length(t->history); i++)
        if (!append_id(out, model, t->history, i, "context", p)) return false;
    return append_turns(out, t, tokenizer, p);
}

/* ---- Refusing early ---- */

enum { PIECE_BYTES = 64 << 10 };

typedef struct rough_count {
    const lathe_tokenizer *tokenizer;
    size_t tokens;
    size_t enough; /* tokens after which the counting stops */
} rough_count;

static void count_text(rough_count *count, const char *text, size_t length) {
    for (size_t at = 0, end; at < length && count->tokens < count->enough; at = end) {
        end = length - at > PIECE_BYTES ? at + PIECE_BYTES : length;
        while (end < length && (text[end] & 0xc0) == 0x80) end++;
        lathe_token *tokens;
        size_t added;
        if (lathe_tokenize(count->tokenizer, text + at, end - at, LATHE_TOKENIZE_CONTROL, &tokens,
                           &added, NULL) != LATHE_OK)
            return; /* the real pass will tell why */
        lathe_free(tokens);
        count->tokens += added;
    }
}

size_t prompt_count_roughly(const lathe_tokenizer *tokenizer, const char *text, size_t length,
                            size_t enough) {
    rough_count count = {.tokenizer = tokenizer, .enough = enough};
    count_text(&count, text, length);
    return count.tokens;
}

/* No template drops these, so they need not be rendered. Returns their bytes. */
static size_t count_users_turns(rough_count *count, const chat_input *chat) {
    size_t bytes = 0;
    for (size_t i = 0; i < chat_input_count(chat); i++) {
        const chat_turn *turn = &chat_input_turns(chat)[i];
        if (!strcmp(turn->role, "assistant")) continue;
        const chat_text *parts = (const chat_text *)turn->parts.data;
        for (size_t k = 0; k < turn->parts.length / sizeof *parts; k++) {
            count_text(count, parts[k].bytes, parts[k].length);
            bytes += parts[k].length;
        }
    }
    return bytes;
}

/* Only the template knows what reaches the prompt: many drop the reasoning of earlier turns. */
static void count_chat(rough_count *count, const chat_input *chat, const buffer *variables) {
    if (variables->length <= LIMIT_COUNTED_BYTES) return;
    if (count_users_turns(count, chat) > LIMIT_COUNTED_BYTES && count->tokens >= count->enough)
        return;
    count->tokens = 0;
    char *text;
    size_t length;
    if (lathe_chat_text(count->tokenizer, variables->data, &text, &length, NULL) != LATHE_OK)
        return; /* the real pass will tell why */
    if (length > LIMIT_COUNTED_BYTES) count_text(count, text, length);
    lathe_free(text);
}

static void count_input(rough_count *count, json_object *input, const char *suffix) {
    for (size_t i = 0; i < json_length(input); i++)
        count_input(count, json_object_array_get_idx(input, i), NULL);
    size_t length = (size_t)json_object_get_string_len(input); /* 0 for token ids */
    size_t suffix_length = suffix ? strlen(suffix) : 0;
    if (length + suffix_length <= LIMIT_COUNTED_BYTES) return;
    if (length) count_text(count, json_object_get_string(input), length);
    count_text(count, suffix, suffix_length);
}

bool prompt_is_far_too_long(const prompt *built, const task *t, const lathe_model *model,
                            json_object *input) {
    /* Twice, since pieces make a few more tokens than the whole. */
    rough_count count = {.tokenizer = lathe_model_tokenizer(model),
                         .enough = 2 * (size_t)lathe_model_describe(model)->context};
    if (task_is_chat(t))
        count_chat(&count, &t->chat, &built->chat);
    else
        count_input(&count, input, t->suffix);
    return count.tokens >= count.enough;
}
