/* The handlers, by the API that they belong to. */
#pragma once

#include "server/generation.h"

extern const dialect OPENAI_DIALECT, OLLAMA_DIALECT, ANTHROPIC_DIALECT;

exchange_handler openai_chat, openai_completions, openai_embeddings, openai_models, openai_model;
exchange_handler rerank_documents;
exchange_handler responses_create, responses_count_tokens;
exchange_handler ollama_chat, ollama_generate, ollama_embed, ollama_embeddings;
exchange_handler ollama_tags, ollama_show, ollama_ps, ollama_pull, ollama_delete, ollama_version;
exchange_handler ollama_create, ollama_copy, ollama_blob_keep, ollama_blob_exists;
http_receiver ollama_blob_receive;
exchange_handler anthropic_messages, anthropic_count_tokens;
exchange_handler llama_server_completion, llama_server_infill, llama_server_embeddings;
exchange_handler llama_server_props;
exchange_handler tokens_tokenize, tokens_detokenize, tokens_apply_template, tokens_describe;

/* The tokenizer's named tokens and chat template, as members of an object. Any that it lacks is
 * given as `absent`, which may be NULL. */
void tokens_write_description(const generation *g, const char *absent);
