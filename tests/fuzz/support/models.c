#include <limits.h>
#include <string.h>

#include "../../unit/byte_model.h"
#include "base/common.h"
#include "fuzz.h"

_Static_assert(FUZZ_MASK_WORDS * 32 == BYTE_MODEL_VOCABULARY, "a mask has a bit for each token");

static void try_tokens(const lathe_tokenizer *tokenizer, lathe_token *tokens, size_t count) {
    lathe_error error;
    char *text;
    size_t length;
    for (size_t i = 0; i < count; i++) REQUIRE(lathe_token_bytes(tokenizer, tokens[i], &length));
    REQUIRE(lathe_detokenize(tokenizer, tokens, count, &text, &length, &error) == LATHE_OK);
    REQUIRE(fuzz_is_utf8(text, length));
    lathe_free(text);
    lathe_free(tokens);
}

void fuzz_try_tokenizer(const char *path, const char *text) {
    const char *chat = "{\"messages\": [{\"role\": \"user\", \"content\": \"a <s> \\u00e9\"}]}";
    lathe_error error;
    lathe_tokenizer *tokenizer;
    if (!fuzz_succeeded(lathe_tokenizer_open(path, &tokenizer, &error), &error)) return;
    lathe_token *tokens;
    size_t count;
    for (unsigned flags = 0; flags <= 3; flags += 3) {
        lathe_status status =
            lathe_tokenize(tokenizer, text, strlen(text), flags, &tokens, &count, &error);
        if (fuzz_succeeded(status, &error)) try_tokens(tokenizer, tokens, count);
    }
    if (fuzz_succeeded(lathe_chat_prompt(tokenizer, chat, &tokens, &count, &error), &error))
        try_tokens(tokenizer, tokens, count);
    if (fuzz_succeeded(lathe_infill_prompt(tokenizer, text, " b", &tokens, &count, &error), &error))
        try_tokens(tokenizer, tokens, count);
    lathe_tokenizer_free(tokenizer);
}

static void run_tokens(lathe_model *model) {
    const lathe_model_info *info = lathe_model_describe(model);
    const lathe_token prompt[] = {0, info->vocabulary - 1};
    lathe_request request;
    lathe_request_init(model, &request, sizeof request);
    request.prompt = prompt;
    request.prompt_count = COUNT_OF(prompt);
    request.max_tokens = 2;
    request.seed = 1;
    lathe_error error;
    lathe_stream *stream;
    if (!fuzz_succeeded(lathe_generate(model, &request, &stream, &error), &error)) return;
    for (const lathe_event *event; (event = lathe_stream_next(stream, -1));)
        REQUIRE(fuzz_is_utf8(event->text, event->text_length));
    lathe_stream_free(stream);
}

void fuzz_try_model(const char *path) {
    setenv("LATHE_CPU", "plain", 0);
    lathe_model_options options = {.size = sizeof options,
                                   .device = "cpu",
                                   .threads = 1,
                                   .context = 32,
                                   .kv_tokens = 64,
                                   .max_running = 1};
    lathe_error error;
    char *report;
    if (!fuzz_succeeded(lathe_inspect(path, &options, 0, &report, &error), &error)) return;
    lathe_free(report);
    lathe_model *model;
    if (!fuzz_succeeded(lathe_model_load(path, &options, &model, &error), &error)) return;
    run_tokens(model);
    lathe_model_free(model);
}

/* ---- The model for chats ---- */

/* They follow the byte model's stop token. Those that start with "<|" become control tokens. */
static const char *const PIECES[] = {
    "<|im_start|>",  "<|im_end|>",   "<think>",      "</think>",       "<tool_call>",
    "</tool_call>",  "<|channel|>",  "<|message|>",  "<|end|>",        "<|start|>",
    "<|return|>",    "<|tool_call>", "<tool_call|>", "<|\\\"|>",       "<|channel>",
    "<channel|>",    "[TOOL_CALLS]", "[ARGS]",       "<|python_tag|>", "\\\": \\\"",
    "\\\"}",         ">\\n",         "12",           "true,",          "\\u4e2d\\\\",
    "<arg_key>",     "\\n</",        " {\\\"",       "<|fim_prefix|>", "<|fim_suffix|>",
    "<|fim_middle|>"};

static const char TEMPLATE[] =
    "{% for t in tools or [] %}<tool_call>{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}<tool_call>\n"
    "{\"name\": \"{{ c.function.name }}\", \"arguments\": {{ c.function.arguments | tojson }}}\n"
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}";

static char *chat_model;

static void remove_chat_model(void) { byte_model_remove(chat_model); }

static void save(const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", chat_model, name);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

const char *fuzz_chat_model(void) {
    if (chat_model) return chat_model;
    chat_model = byte_model_write("lasttoken");
    REQUIRE(atexit(remove_chat_model) == 0);
    buffer added = {0};
    for (size_t i = 0; i < COUNT_OF(PIECES); i++)
        buffer_printf(&added, "%s\"%zu\": {\"content\": \"%s\"}",
                      i ? ", " : "{\"added_tokens_decoder\": {", BYTE_MODEL_STOP + 1 + i,
                      PIECES[i]);
    buffer_append_string(&added, "}}");
    REQUIRE(!added.failed);
    save("tokenizer_config.json", added.data);
    save("chat_template.jinja", TEMPLATE);
    buffer_free(&added);
    return chat_model;
}

lathe_token fuzz_allowed_token(const uint32_t mask[FUZZ_MASK_WORDS], lathe_token wanted) {
    for (int i = 0; i < BYTE_MODEL_VOCABULARY; i++) {
        lathe_token token = (wanted + i) % BYTE_MODEL_VOCABULARY;
        if (mask[token / 32] >> token % 32 & 1) return token;
    }
    fuzz_fail(__FILE__, __LINE__, "the mask allows some token");
}
