/* From a task's input to token ids. */
#pragma once

#include "server/task.h"

typedef struct prompt {
    buffer tokens;      /* lathe_token[] */
    json_object *text;  /* the string that they came from, if they came from one */
    buffer chat;        /* or the conversation, as lathe_chat_prompt's variables */
    lathe_input *input; /* takes the place of all those, where the model's recipe is followed */
} prompt;

static inline size_t prompt_length(const prompt *p) {
    return p->tokens.length / sizeof(lathe_token);
}
static inline lathe_token *prompt_tokens(const prompt *p) { return (lathe_token *)p->tokens.data; }

/* Fills in out->chat. The system prompt and messages of `files` open a conversation that the
 * request begins. */
bool prompt_write_chat(prompt *out, const task *t, const lathe_model *model,
                       const lathe_model_files *files, problem *p);
/* Then, its tokens. */
bool prompt_from_messages(prompt *out, const task *t, const lathe_model *model, problem *p);
/* `input` is one of the task's prompts. */
bool prompt_from_input(prompt *out, const task *t, const lathe_model *model, json_object *input,
                       problem *p);
/* Whether a huge text is well beyond the context, told without tokenizing all of it. It is the
 * conversation in `built` if there is one, and otherwise `input` with the task's suffix. */
bool prompt_is_far_too_long(const prompt *built, const task *t, const lathe_model *model,
                            json_object *input);
/* About how many tokens a text has. The counting stops once it has passed `enough`. */
size_t prompt_count_roughly(const lathe_tokenizer *tokenizer, const char *text, size_t length,
                            size_t enough);
/* The tokens to which a prompt is shortened, where the task allows that: they leave room to reply.
 */
int64_t prompt_budget(const task *t, const lathe_model *model);
/* Keeps the first `length` tokens, but still ends with the one that the model expects there. */
void prompt_truncate(prompt *cut, const lathe_model *model, size_t length);
