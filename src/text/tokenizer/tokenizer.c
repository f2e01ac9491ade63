/* Loading a tokenizer, and what is learned from its spellings whatever the format. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/model_files.h"
#include "text/chat/modelfile.h"
#include "text/reply/formats.h"
#include "text/tokenizer/private.h"

/* Added tokens that end a reply, whether or not the file says so. */
static const char *const STOP_SPELLINGS[] = {
    "<|im_end|>",       "<|eot_id|>",
    "<|eom_id|>",       "<|end_of_text|>",
    "<|endoftext|>",    "<end_of_turn>",
    "<turn|>",          "<|return|>",
    "<|call|>",         "<｜end▁of▁sentence｜>",
    "<|EOT|>",          "<EOT>",
    "<|fim_pad|>",      "<|file_sep|>",
    "<|repo_name|>",    "<file_sep>",
    "<|tool_response>", "<|observation|>",
};

static const struct {
    const char *prefix, *suffix, *middle;
} INFILL_SPELLINGS[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}, /* Qwen */
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},       /* StarCoder, Granite */
    {"<fim-prefix>", "<fim-suffix>", "<fim-middle>"},       /* SantaCoder */
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"}, /* DeepSeek */
    {"▁<PRE>", "▁<SUF>", "▁<MID>"},                         /* Code Llama */
    {"[PREFIX]", "[SUFFIX]", NULL},                         /* Codestral */
};

static bool is_enclosed(const char *text, size_t length, const char *open, const char *close) {
    size_t open_length = strlen(open), close_length = strlen(close);
    return length > open_length + close_length && memcmp(text, open, open_length) == 0 &&
           memcmp(text + length - close_length, close, close_length) == 0;
}

/* Gemma 4 opens with <|turn> and closes with <turn|>. */
static bool is_one_sided_marker(const char *text, size_t length) {
    bool opens = is_enclosed(text, length, "<|", ">");
    if (!opens && !is_enclosed(text, length, "<", "|>")) return false;
    const char *word = text + (opens ? 2 : 1);
    return strspn(word, "abcdefghijklmnopqrstuvwxyz_") == length - strlen("<|>");
}

bool tokenizer_looks_like_control(const char *spelling, size_t length) {
    return is_one_sided_marker(spelling, length) || is_enclosed(spelling, length, "<|", "|>") ||
           is_enclosed(spelling, length, "<｜", "｜>") ||
           is_enclosed(spelling, length, "<", "_of_turn>");
}

void tokenizer_mark_stop(lathe_tokenizer *tokenizer, int64_t token) {
    if (vocabulary_has(&tokenizer->words, token)) tokenizer->words.entries[token].is_stop = true;
}

bool tokenizer_is_usual_stop(const char *spelling) {
    for (size_t i = 0; i < COUNT_OF(STOP_SPELLINGS); i++)
        if (strcmp(spelling, STOP_SPELLINGS[i]) == 0) return true;
    return false;
}

lathe_token tokenizer_named_token(const lathe_tokenizer *tokenizer, named_token_kind name) {
    const char *spelling = tokenizer->chat.named_tokens[name];
    return spelling ? vocabulary_find_string(&tokenizer->words, spelling) : NO_TOKEN;
}

static lathe_token find_added(const vocabulary *words, const char *spelling) {
    lathe_token token = vocabulary_find_string(words, spelling);
    if (token == NO_TOKEN) return NO_TOKEN;
    token_kind kind = words->entries[token].kind;
    return kind == TOKEN_ADDED || kind == TOKEN_CONTROL ? token : NO_TOKEN;
}

static void mark_undeclared_stops(lathe_tokenizer *tokenizer) {
    const vocabulary *words = &tokenizer->words;
    for (size_t i = 0; i < COUNT_OF(STOP_SPELLINGS); i++)
        tokenizer_mark_stop(tokenizer, find_added(words, STOP_SPELLINGS[i]));
    /* Gemma also has a </s> that is not a control token, and only closes an HTML tag. */
    static const char *const text_ends[] = {"<eos>", "</s>"};
    for (size_t i = 0; i < COUNT_OF(text_ends); i++) {
        lathe_token token = vocabulary_find_string(words, text_ends[i]);
        if (tokenizer_is_control(tokenizer, token)) tokenizer_mark_stop(tokenizer, token);
    }
    /* Code Llama's markers are ordinary pieces of its vocabulary. */
    tokenizer_mark_stop(tokenizer, vocabulary_find_string(words, "▁<EOT>"));
    /* <|end|> ends Phi's turn; beside <|return|> it only separates the parts of one reply. */
    if (find_added(words, "<|return|>") == NO_TOKEN)
        tokenizer_mark_stop(tokenizer, find_added(words, "<|end|>"));
}

static infill_markers find_infill_markers(const vocabulary *words) {
    for (size_t i = 0; i < COUNT_OF(INFILL_SPELLINGS); i++) {
        const char *middle = INFILL_SPELLINGS[i].middle;
        infill_markers markers = {vocabulary_find_string(words, INFILL_SPELLINGS[i].prefix),
                                  vocabulary_find_string(words, INFILL_SPELLINGS[i].suffix),
                                  middle ? vocabulary_find_string(words, middle) : NO_TOKEN};
        if (markers.prefix != NO_TOKEN && markers.suffix != NO_TOKEN &&
            (!middle || markers.middle != NO_TOKEN))
            return markers;
    }
    return (infill_markers){NO_TOKEN, NO_TOKEN, NO_TOKEN};
}

static void mark_markup(void *context, const char *text) {
    lathe_tokenizer *tokenizer = context;
    added_tokens_mark_markup(&tokenizer->raw_tokens, text);
    added_tokens_mark_markup(&tokenizer->normalized_tokens, text);
}

static lathe_status load(lathe_tokenizer *tokenizer, const model_file *source,
                         const char *template_override, lathe_error *error) {
    tokenizer->model.words = &tokenizer->words;
    tokenizer->infill.prefix = NO_TOKEN;
    if (model_file_has_gguf_tokenizer(source))
        TRY(tokenizer_read_gguf(tokenizer, source, error));
    else
        TRY(tokenizer_read_folder(tokenizer, source, error));
    TRY(bpe_finish(&tokenizer->model, error));
    added_tokens_sort(&tokenizer->raw_tokens);
    added_tokens_sort(&tokenizer->normalized_tokens);
    mark_undeclared_stops(tokenizer);
    if (tokenizer->infill.prefix == NO_TOKEN)
        tokenizer->infill = find_infill_markers(&tokenizer->words);

    if (template_override)
        TRY(chat_templates_override(&tokenizer->chat, template_override, error));
    else if (!tokenizer->ignores_modelfile)
        TRY(chat_adopt_modelfile(&tokenizer->chat, model_file_parts(source),
                                 model_file_config(source), error));
    /* The templates' own tags count too, as they may be of a format that is not known. */
    reply_formats_visit_all(mark_markup, tokenizer);
    mark_markup(tokenizer, tokenizer->chat.usual.source);
    mark_markup(tokenizer, tokenizer->chat.with_tools.source);
    if (tokenizer->has_leading_space) TRY(chat_templates_find_opener(&tokenizer->chat, error));
    return tokenizer->is_surveyed ? LATHE_OK : tokenizer_learn_turn_end(tokenizer, error);
}

static lathe_status create(const model_file *source, const char *template_override,
                           bool ignores_modelfile, lathe_tokenizer **out, lathe_error *error) {
    *out = NULL;
    lathe_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) return FAIL_MEMORY(error);
    tokenizer->ignores_modelfile = ignores_modelfile;
    lathe_status status = load(tokenizer, source, template_override, error);
    if (status == LATHE_OK)
        *out = tokenizer;
    else
        lathe_tokenizer_free(tokenizer);
    return status;
}

lathe_status tokenizer_load(const model_file *source, const char *template_override,
                            lathe_tokenizer **out, lathe_error *error) {
    return create(source, template_override, false, out, error);
}

lathe_status tokenizer_load_own(const model_file *source, lathe_tokenizer **out,
                                lathe_error *error) {
    return create(source, NULL, true, out, error);
}

lathe_status tokenizer_survey(const model_file *source, const char *template_override,
                              bool *has_template, lathe_error *error) {
    *has_template = false;
    lathe_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer) return FAIL_MEMORY(error);
    tokenizer->is_surveyed = true;
    lathe_status status = load(tokenizer, source, template_override, error);
    *has_template = status == LATHE_OK && lathe_chat_template(tokenizer);
    lathe_tokenizer_free(tokenizer);
    return status;
}

lathe_status lathe_tokenizer_open(const char *path, lathe_tokenizer **tokenizer,
                                  lathe_error *error) {
    return lathe_tokenizer_open_files(MODEL_FILES_AT(path), tokenizer, error);
}

lathe_status lathe_tokenizer_open_files(const lathe_model_files *files, lathe_tokenizer **tokenizer,
                                        lathe_error *error) {
    if (!files || !files->path || !tokenizer)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_tokenizer_open was given a NULL argument");
    *tokenizer = NULL;
    model_file *source;
    TRY(model_file_open_all(files, &source, error));
    lathe_status status = tokenizer_load(source, NULL, tokenizer, error);
    model_file_free(source);
    if (status != LATHE_OK) error_prefix(error, "%s", files->path);
    return status;
}

void lathe_tokenizer_free(lathe_tokenizer *tokenizer) {
    if (!tokenizer) return;
    vocabulary_free(&tokenizer->words);
    added_tokens_free(&tokenizer->raw_tokens);
    text_steps_free(&tokenizer->normalizer);
    added_tokens_free(&tokenizer->normalized_tokens);
    text_steps_free(&tokenizer->pre_tokenizer);
    bpe_free(&tokenizer->model);
    unigram_free(&tokenizer->unigram);
    chat_templates_free(&tokenizer->chat);
    free(tokenizer->turn_end);
    free(tokenizer);
}

int32_t tokenizer_size(const lathe_tokenizer *tokenizer) { return tokenizer->words.count; }

bool tokenizer_is_stop(const lathe_tokenizer *tokenizer, lathe_token token) {
    return vocabulary_has(&tokenizer->words, token) && tokenizer->words.entries[token].is_stop;
}

bool tokenizer_is_control(const lathe_tokenizer *tokenizer, lathe_token token) {
    return vocabulary_has(&tokenizer->words, token) &&
           tokenizer->words.entries[token].kind == TOKEN_CONTROL;
}
