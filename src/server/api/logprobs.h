/* A reply's log-probabilities as JSON, in the two forms that the APIs use. */
#pragma once

#include "server/generation.h"

/* An array with an object for each token: OpenAI's chat, and Ollama. */
void logprobs_write_entries(const generation *g, const reply *r);
/* An object of parallel arrays: OpenAI's completions. */
void logprobs_write_columns(const generation *g, const reply *r);
/* vLLM's "prompt_logprobs": null, then for each later token an object keyed by token id. */
void logprobs_write_prompt(const generation *g, const score_list *list);
/* A token's text, or an array of its bytes if they are part of a character. */
void logprobs_write_piece(const generation *g, lathe_token token);
