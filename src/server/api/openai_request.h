/* The parts of OpenAI's requests that several routes share. Ollama spells a chat the same way. */
#pragma once

#include "server/task.h"

/* "messages", with their reasoning, calls and results. */
void openai_read_messages(chat_input *chat, fields *body);
/* "tools", then "tool_choice" and "parallel_tool_calls". */
void openai_read_tools(chat_input *chat, fields *body);
/* The last two alone, as either the chat or the Responses API spells them. */
void openai_read_tool_choice(chat_input *chat, fields *body);
/* All that makes a chat completion's prompt. */
void openai_read_chat(task *t, fields *body);
/* `format` has the type, and `named` the schema with its name. They may be one object. */
void openai_read_format(task *t, fields *format, fields *named);
/* In OpenAI's spellings and llama-server's. */
void openai_read_max_tokens(task *t, fields *body);
void openai_read_choice_count(task *t, fields *body);
