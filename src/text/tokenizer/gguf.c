/* A tokenizer from GGUF metadata. The file names its pre-tokenizer but does not describe it. */
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "text/chat/renderers.h"
#include "text/tokenizer/private.h"
#include "text/tokenizer/split_schemes.h"

#define KEY(name) "tokenizer.ggml." name

/* ---- Tokens ---- */

static bool is_spelled(string_view spelling, const char *text) {
    return spelling.length == strlen(text) && memcmp(spelling.data, text, spelling.length) == 0;
}

static token_kind kind_of(int32_t type, string_view spelling) {
    if (type == GGUF_UNKNOWN || type == GGUF_CONTROL) return TOKEN_CONTROL;
    if (type == GGUF_UNUSED) return TOKEN_UNUSED;
    if (type == GGUF_BYTE) return TOKEN_BYTE;
    if (tokenizer_looks_like_control(spelling.data, spelling.length)) return TOKEN_CONTROL;
    /* Early converters did not mark Gemma's. */
    if (is_spelled(spelling, "<start_of_turn>") || is_spelled(spelling, "<end_of_turn>"))
        return TOKEN_CONTROL;
    return type == GGUF_USER_DEFINED ? TOKEN_ADDED : TOKEN_NORMAL;
}

static lathe_status fail_on_array(const char *key, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_FORMAT,
                "%s is missing, or of the wrong type or length; download or convert the file again",
                key);
}

/* Phi-3's markers take the white space after them, which GGUF has no way to say. */
static bool takes_spaces(const model_file *source, string_view spelling) {
    static const char *const others[] = {"<unk>", "<s>", "<|endoftext|>"};
    const char *architecture =
        json_get_string(model_file_config(source), "general.architecture", "");
    if (strcmp(architecture, "phi3") != 0) return false;
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (is_spelled(spelling, others[i])) return false;
    return true;
}

/* GGUF marks the pieces that start a word, where WordPiece marks the others. Ollama's files leave
 * any [word] as it is. */
static string_view respell_wordpiece(string_view spelling, token_kind kind,
                                     char room[VOCABULARY_MAX_TOKEN_BYTES]) {
    const size_t mark = sizeof SENTENCEPIECE_SPACE - 1, lead = sizeof WORDPIECE_INSIDE - 1;
    if (kind == TOKEN_CONTROL || kind == TOKEN_UNUSED ||
        lead + spelling.length > VOCABULARY_MAX_TOKEN_BYTES)
        return spelling;
    if (spelling.length > mark && memcmp(spelling.data, SENTENCEPIECE_SPACE, mark) == 0)
        return (string_view){spelling.data + mark, spelling.length - mark};
    if (spelling.length > 1 && spelling.data[0] == '[' && spelling.data[spelling.length - 1] == ']')
        return spelling;
    memcpy(room, WORDPIECE_INSIDE, sizeof WORDPIECE_INSIDE);
    memcpy(room + lead, spelling.data, spelling.length);
    return (string_view){room, lead + spelling.length};
}

static lathe_status read_tokens(lathe_tokenizer *tokenizer, const model_file *source,
                                token_alphabet alphabet, lathe_error *error) {
    const metadata_array *spellings = model_file_array(source, KEY("tokens"));
    const metadata_array *types = model_file_array(source, KEY("token_type"));
    if (!spellings || !spellings->strings) return fail_on_array(KEY("tokens"), error);
    if (types && (!types->integers || types->count < spellings->count))
        return fail_on_array(KEY("token_type"), error);
    TRY(vocabulary_init(&tokenizer->words, spellings->count, alphabet, error));

    /* Ollama's Gemma 3 lists a token for pictures that has no embedding, so text cannot mean it. */
    const tensor *table = model_file_find_tensor(source, "token_embd.weight");
    int64_t rows = table && table->rank == 2 ? table->shape[0] : INT64_MAX;

    /* Some files have no types, and Ollama's Gemma 4 gives byte tokens the normal one. So the
     * spelling decides: vocabulary_set makes a token that names no byte normal again. */
    int32_t untyped = alphabet == ALPHABET_SENTENCEPIECE ? GGUF_BYTE : GGUF_NORMAL;
    for (lathe_token token = 0; token < tokenizer->words.count; token++) {
        string_view spelling = spellings->strings[token];
        token_kind kind = kind_of(types ? types->integers[token] : untyped, spelling);
        if (kind == TOKEN_NORMAL && alphabet == ALPHABET_SENTENCEPIECE) kind = TOKEN_BYTE;
        char room[VOCABULARY_MAX_TOKEN_BYTES];
        if (alphabet == ALPHABET_WORDPIECE) spelling = respell_wordpiece(spelling, kind, room);
        TRY(vocabulary_set(&tokenizer->words, token, spelling.data, spelling.length, kind, error));
        if ((kind != TOKEN_ADDED && kind != TOKEN_CONTROL) || token >= rows) continue;
        added_token entry = {.token = token, .is_control = kind == TOKEN_CONTROL};
        entry.strip_right = alphabet == ALPHABET_SENTENCEPIECE && takes_spaces(source, spelling);
        if (kind == TOKEN_ADDED && alphabet == ALPHABET_WORDPIECE)
            TRY(tokenizer_add_normalized(tokenizer, entry, spelling.data, spelling.length, error));
        else
            TRY(added_tokens_add(&tokenizer->raw_tokens, entry, spelling.data, spelling.length,
                                 error));
    }
    return LATHE_OK;
}

static lathe_token named_token(const lathe_tokenizer *tokenizer, json_object *config,
                               const char *key, lathe_token otherwise) {
    int64_t token = json_get_integer(config, key, otherwise);
    return vocabulary_has(&tokenizer->words, token) ? (lathe_token)token : NO_TOKEN;
}

static void set_frame(token_frame *frame, bool is_wanted, lathe_token token) {
    if (is_wanted && token != NO_TOKEN) *frame = (token_frame){{token}, 1};
}

/* What llama.cpp takes for each kind of model where the file is silent. */
typedef struct usual_tokens {
    lathe_token unknown, bos, eos;
    bool adds_bos, adds_eos;
} usual_tokens;

static const usual_tokens SENTENCEPIECE_TOKENS = {0, 1, 2, true, false};

static lathe_status read_named_tokens(lathe_tokenizer *tokenizer, json_object *config,
                                      usual_tokens usual, lathe_error *error) {
    lathe_token unknown = named_token(tokenizer, config, KEY("unknown_token_id"), usual.unknown);
    lathe_token bos = named_token(tokenizer, config, KEY("bos_token_id"), usual.bos);
    lathe_token eos = named_token(tokenizer, config, KEY("eos_token_id"), usual.eos);
    if (unknown == NO_TOKEN && tokenizer->kind != TOKENIZER_BPE)
        return FAIL(error, LATHE_ERROR_FORMAT, KEY("unknown_token_id") " names no token");
    tokenizer->model.unknown = usual.unknown == NO_TOKEN ? NO_TOKEN : unknown;
    set_frame(&tokenizer->before, json_get_bool(config, KEY("add_bos_token"), usual.adds_bos), bos);
    set_frame(&tokenizer->after, json_get_bool(config, KEY("add_eos_token"), usual.adds_eos), eos);
    tokenizer_mark_stop(tokenizer, eos);
    tokenizer_mark_stop(tokenizer, named_token(tokenizer, config, KEY("eot_token_id"), NO_TOKEN));
    tokenizer_mark_stop(tokenizer, named_token(tokenizer, config, KEY("eom_token_id"), NO_TOKEN));

    lathe_token named[NAMED_TOKEN_COUNT] = {
        [NAMED_BOS] = bos,
        [NAMED_EOS] = eos,
        [NAMED_UNKNOWN] = unknown,
        [NAMED_PADDING] = named_token(tokenizer, config, KEY("padding_token_id"), NO_TOKEN),
        [NAMED_SEPARATOR] = named_token(tokenizer, config, KEY("seperator_token_id"), NO_TOKEN),
        [NAMED_CLASS] = named_token(tokenizer, config, KEY("cls_token_id"), NO_TOKEN),
        [NAMED_MASK] = named_token(tokenizer, config, KEY("mask_token_id"), NO_TOKEN)};
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++)
        if (named[name] != NO_TOKEN)
            TRY(chat_templates_name_token(&tokenizer->chat, name,
                                          vocabulary_spelling(&tokenizer->words, named[name]),
                                          error));
    return LATHE_OK;
}

static lathe_status read_own_tokens(chat_templates *chat, json_object *config, lathe_error *error) {
    size_t skipped = strlen(GGUF_OWN_TOKEN_PREFIX);
    json_object_iter member;
    json_object_object_foreachC(config, member) {
        if (strncmp(member.key, GGUF_OWN_TOKEN_PREFIX, skipped) == 0 &&
            json_object_is_type(member.val, json_type_string))
            TRY(chat_templates_name_own_token(chat, member.key + skipped,
                                              json_object_get_string(member.val), error));
    }
    return LATHE_OK;
}

static void read_infill_markers(lathe_tokenizer *tokenizer, json_object *config) {
    infill_markers markers = {named_token(tokenizer, config, KEY("fim_pre_token_id"), NO_TOKEN),
                              named_token(tokenizer, config, KEY("fim_suf_token_id"), NO_TOKEN),
                              named_token(tokenizer, config, KEY("fim_mid_token_id"), NO_TOKEN)};
    if (markers.prefix != NO_TOKEN && markers.suffix != NO_TOKEN && markers.middle != NO_TOKEN)
        tokenizer->infill = markers;
}

/* ---- The kinds of model ---- */

static lathe_status read_merges(lathe_tokenizer *tokenizer, const model_file *source,
                                lathe_error *error) {
    const metadata_array *merges = model_file_array(source, KEY("merges"));
    if (!merges || (merges->count > 0 && !merges->strings))
        return fail_on_array(KEY("merges"), error);
    for (size_t i = 0; i < merges->count && !tokenizer->is_surveyed; i++)
        TRY(bpe_add_merge_line(&tokenizer->model, merges->strings[i].data,
                               merges->strings[i].length, error));
    return LATHE_OK;
}

static bool has_value(json_object *config, const char *key, const char *value) {
    return strcmp(json_get_string(config, key, ""), value) == 0;
}

/* An APR file may have config.json's settings beside a tokenizer in GGUF's keys. */
static bool is_of_family(json_object *config, const char *prefix) {
    const char *name =
        json_get_string(config, "general.architecture", json_get_string(config, "model_type", ""));
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

/* Of a vocabulary whose files are older than the key that names it. NULL if it is none of these. */
static const char *scheme_by_vocabulary(const model_file *source) {
    static const struct {
        size_t token;
        const char *spelling, *scheme;
    } marks[] = {{128009, "<|eot_id|>", "llama-bpe"},
                 {32013, "<｜begin▁of▁sentence｜>", "deepseek-coder"},
                 {100000, "<｜begin▁of▁sentence｜>", "deepseek-llm"}};
    const metadata_array *tokens = model_file_array(source, KEY("tokens"));
    for (size_t i = 0; tokens && tokens->strings && i < COUNT_OF(marks); i++)
        if (marks[i].token < tokens->count &&
            is_spelled(tokens->strings[marks[i].token], marks[i].spelling))
            return marks[i].scheme;
    return NULL;
}

/* NULL if it is not known. */
static const char *scheme_name(const model_file *source) {
    json_object *config = model_file_config(source);
    const char *name = json_get_string(config, KEY("pre"), "");
    /* Some old files were given "default" when the key came. */
    bool is_unsaid = !*name || strcmp(name, "default") == 0;
    const char *known = is_unsaid ? scheme_by_vocabulary(source) : NULL;
    if (known) return known;
    /* Ollama's own engine knows the pattern by the architecture. */
    static const char *const implied[][2] = {{"gptoss", "gpt-4o"},     {"mistral3", "tekken"},
                                             {"nemotron_h", "tekken"}, {"qwen35", "qwen35"},
                                             {"qwen3", "qwen2"},       {"qwen25vl", "qwen2"},
                                             {"glm4moelite", "glm4"},  {"lfm2", "lfm2"}};
    for (size_t i = 0; is_unsaid && i < COUNT_OF(implied); i++)
        if (is_of_family(config, implied[i][0])) return implied[i][1];
    if (*name) return name;
    /* Qwen1.5's are older too, and no other tokenizer then had its architecture. */
    return has_value(config, "general.architecture", "qwen2") ? "qwen2" : NULL;
}

static lathe_status read_byte_level(lathe_tokenizer *tokenizer, const model_file *source,
                                    lathe_error *error) {
    json_object *config = model_file_config(source);
    const char *name = scheme_name(source);
    if (!name)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    KEY("pre") " is missing, so the way to split text is unknown; get a GGUF made "
                               "since May 2024, or use the model's Hugging Face folder");
    const split_scheme *scheme = split_scheme_find(name);
    if (!scheme)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the pre-tokenizer \"%.60s\" is not supported; use the model's Hugging Face "
                    "folder, which describes it",
                    name);

    text_step nfc = {.kind = TEXT_STEP_UNICODE, .compose = true};
    if (scheme->traits & USES_NFC) TRY(text_steps_add(&tokenizer->normalizer, nfc, NULL, error));
    text_steps *steps = &tokenizer->pre_tokenizer;
    TRY(split_scheme_add_steps(scheme, steps, error));
    TRY(text_steps_add(steps, (text_step){.kind = TEXT_STEP_SPELL_BYTES}, NULL, error));
    tokenizer->model.ignore_merges = scheme->traits & IGNORES_MERGES;

    TRY(read_tokens(tokenizer, source, ALPHABET_BYTE_LEVEL, error));
    TRY(read_merges(tokenizer, source, error));
    usual_tokens usual = {NO_TOKEN, NO_TOKEN, NO_TOKEN, scheme->traits & ADDS_BOS, false};
    return read_named_tokens(tokenizer, config, usual, error);
}

static lathe_status read_scored_tokens(lathe_tokenizer *tokenizer, const model_file *source,
                                       const float **out, lathe_error *error) {
    TRY(read_tokens(tokenizer, source, ALPHABET_SENTENCEPIECE, error));
    const metadata_array *scores = model_file_array(source, KEY("scores"));
    if (!scores || !scores->floats || scores->count < (size_t)tokenizer->words.count)
        return fail_on_array(KEY("scores"), error);
    *out = scores->floats;
    return LATHE_OK;
}

static lathe_status read_sentencepiece(lathe_tokenizer *tokenizer, const model_file *source,
                                       lathe_error *error) {
    json_object *config = model_file_config(source);
    /* No Gemma adds a space, and neither Ollama's files nor APR's say so. */
    tokenizer->has_leading_space =
        json_get_bool(config, KEY("add_space_prefix"), !is_of_family(config, "gemma"));
    if (tokenizer->has_leading_space)
        TRY(text_steps_add(&tokenizer->normalizer, (text_step){.kind = TEXT_STEP_PREPEND},
                           SENTENCEPIECE_SPACE, error));
    TRY(text_steps_add_spaces(&tokenizer->normalizer, SENTENCEPIECE_SPACE, error));

    const float *scores;
    TRY(read_scored_tokens(tokenizer, source, &scores, error));
    if (!tokenizer->is_surveyed) bpe_add_scored_merges(&tokenizer->model, scores);
    tokenizer->model.fuse_unknown = true;
    return read_named_tokens(tokenizer, config, SENTENCEPIECE_TOKENS, error);
}

/* SentencePiece's alphabet with a list of merges, over text that is not split. */
static lathe_status read_gemma4(lathe_tokenizer *tokenizer, const model_file *source,
                                lathe_error *error) {
    TRY(text_steps_add_spaces(&tokenizer->normalizer, SENTENCEPIECE_SPACE, error));
    TRY(read_tokens(tokenizer, source, ALPHABET_SENTENCEPIECE, error));
    TRY(read_merges(tokenizer, source, error));
    tokenizer->model.fuse_unknown = true;
    TRY(read_named_tokens(tokenizer, model_file_config(source), SENTENCEPIECE_TOKENS, error));
    /* The model needs BOS, although the first published files say not to add it. */
    set_frame(&tokenizer->before, true, vocabulary_find_string(&tokenizer->words, "<bos>"));
    return LATHE_OK;
}

static lathe_status read_wordpiece(lathe_tokenizer *tokenizer, const model_file *source,
                                   lathe_error *error) {
    json_object *config = model_file_config(source);
    tokenizer->kind = TOKENIZER_WORDPIECE;
    tokenizer->longest_word = WORDPIECE_USUAL_LONGEST_WORD;
    tokenizer->has_leading_space = true;
    bool lowers = json_get_bool(config, KEY("normalizer.lowercase"), true);
    text_step step = {.kind = TEXT_STEP_BERT, .changes = BERT_CLEANS};
    if (lowers) step.changes |= BERT_LOWERS_CASE;
    if (json_get_bool(config, KEY("normalizer.strip_accents"), lowers))
        step.changes |= BERT_STRIPS_ACCENTS;
    if (!json_get_bool(config, GGUF_JOINS_CHINESE, false)) step.changes |= BERT_SPACES_CHINESE;
    TRY(text_steps_add(&tokenizer->normalizer, step, NULL, error));
    TRY(text_steps_add(&tokenizer->pre_tokenizer, (text_step){.kind = TEXT_STEP_SPLIT_WORDS}, NULL,
                       error));
    TRY(read_tokens(tokenizer, source, ALPHABET_WORDPIECE, error));
    usual_tokens usual = {.unknown = 100,
                          .bos = named_token(tokenizer, config, KEY("cls_token_id"), 101),
                          .eos = named_token(tokenizer, config, KEY("seperator_token_id"), 102)};
    TRY(read_named_tokens(tokenizer, config, usual, error));
    /* Both are always added, whatever the flags say, and the end is the separator if there is one.
     */
    set_frame(&tokenizer->before, true, tokenizer_named_token(tokenizer, NAMED_BOS));
    set_frame(&tokenizer->after, true, tokenizer_named_token(tokenizer, NAMED_EOS));
    set_frame(&tokenizer->after, true, tokenizer_named_token(tokenizer, NAMED_SEPARATOR));
    return LATHE_OK;
}

static lathe_status read_character_map(text_steps *steps, const model_file *source,
                                       lathe_error *error) {
    const metadata_array *array = model_file_array(source, KEY("precompiled_charsmap"));
    if (!array || array->count == 0) return LATHE_OK;
    if (!array->integers) return fail_on_array(KEY("precompiled_charsmap"), error);
    buffer map = {0};
    uint8_t *bytes = buffer_extend(&map, array->count);
    for (size_t i = 0; bytes && i < array->count; i++) bytes[i] = (uint8_t)array->integers[i];
    return text_steps_add_map(steps, map, error);
}

static lathe_status read_unigram(lathe_tokenizer *tokenizer, const model_file *source,
                                 lathe_error *error) {
    json_object *config = model_file_config(source);
    tokenizer->kind = TOKENIZER_UNIGRAM;
    tokenizer->has_leading_space = json_get_bool(config, KEY("add_space_prefix"), false);
    TRY(read_character_map(&tokenizer->normalizer, source, error));
    if (json_get_bool(config, KEY("remove_extra_whitespaces"), false)) {
        if (tokenizer->has_leading_space && !json_get_bool(config, GGUF_KEEPS_END_SPACES, false))
            TRY(text_steps_add_split(&tokenizer->pre_tokenizer, "\\s+", SPLIT_REMOVED, error));
        else
            TRY(text_steps_add_replacement(&tokenizer->normalizer, " {2,}", " ", error));
    }
    TRY(text_steps_add_metaspace(&tokenizer->pre_tokenizer,
                                 tokenizer->has_leading_space ? "always" : "never", true, error));
    const float *scores;
    TRY(read_scored_tokens(tokenizer, source, &scores, error));
    TRY(unigram_init(&tokenizer->unigram, &tokenizer->words, error));
    for (lathe_token token = 0; token < tokenizer->words.count; token++)
        if (tokenizer->words.entries[token].kind != TOKEN_UNUSED)
            TRY(unigram_set_score(&tokenizer->unigram, token, scores[token], error));
    return read_named_tokens(tokenizer, config, (usual_tokens){2, NO_TOKEN, 1, false, true}, error);
}

/* Ollama's files name SentencePiece's model, although their scores are not the merges' order. */
static bool is_gemma4(const model_file *source) {
    json_object *config = model_file_config(source);
    return has_value(config, KEY("model"), "gemma4") || has_value(config, KEY("pre"), "gemma4") ||
           (has_value(config, KEY("model"), "llama") && is_of_family(config, "gemma4") &&
            model_file_array(source, KEY("merges")));
}

/* ---- The whole tokenizer ---- */

/* Ollama's Gemma 3 has its template outside the file, in Go's language. */
static const char GEMMA3_TEMPLATE[] =
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ['user', 'assistant'] %}"
    "{{ raise_exception('Gemma 3 has only user and assistant turns') }}{% endif %}"
    "<start_of_turn>{{ 'user' if message.role == 'user' else 'model' }}\n"
    "{{ message.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}";

lathe_status tokenizer_read_gguf(lathe_tokenizer *tokenizer, const model_file *source,
                                 lathe_error *error) {
    json_object *config = model_file_config(source);
    const char *model = json_get_string(config, KEY("model"), "none");
    if (is_gemma4(source))
        TRY(read_gemma4(tokenizer, source, error));
    else if (strcmp(model, "gpt2") == 0)
        TRY(read_byte_level(tokenizer, source, error));
    else if (strcmp(model, "llama") == 0)
        TRY(read_sentencepiece(tokenizer, source, error));
    else if (strcmp(model, "bert") == 0)
        TRY(read_wordpiece(tokenizer, source, error));
    else if (strcmp(model, "t5") == 0)
        TRY(read_unigram(tokenizer, source, error));
    else if (strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0)
        return FAIL(
            error, LATHE_ERROR_NOT_FOUND,
            "the file holds no tokenizer; convert the model again with its tokenizer files");
    else
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the tokenizer model \"%.60s\" is not supported; lathe reads \"gpt2\", "
                    "\"llama\", \"gemma4\", \"bert\" and \"t5\"",
                    model);
    read_infill_markers(tokenizer, config);
    TRY(read_own_tokens(&tokenizer->chat, config, error));
    const metadata_array *stops = model_file_array(source, KEY("eos_token_ids")); /* Ollama's */
    for (size_t i = 0; stops && stops->integers && i < stops->count; i++)
        tokenizer_mark_stop(tokenizer, stops->integers[i]);
    const char *usual =
        has_value(config, "general.architecture", "gemma3") ? GEMMA3_TEMPLATE : NULL;
    TRY(chat_template_set(&tokenizer->chat.usual,
                          json_get_string(config, "tokenizer.chat_template", usual), error));
    /* Ollama's Gemma 4 leaves it to a renderer, which a copy of the file alone does not name. */
    if (!tokenizer->chat.usual.source && is_gemma4(source) && strcmp(model, "llama") == 0)
        return chat_use_renderer(&tokenizer->chat, "gemma4", config, error);
    return chat_template_set(&tokenizer->chat.with_tools,
                             json_get_string(config, "tokenizer.chat_template.tool_use", NULL),
                             error);
}
