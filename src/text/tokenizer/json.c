/* A tokenizer from tokenizer.json, the format of Hugging Face's `tokenizers`. */
#include <openssl/evp.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "text/tokenizer/private.h"

static const char *type_of(const json_object *part) { return json_get_string(part, "type", ""); }
static bool has_type(const json_object *part, const char *type) {
    return strcmp(type_of(part), type) == 0;
}

static lathe_status refuse(const char *what, const char *name, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "the %s \"%.60s\" is not supported; try a GGUF of this model", what, name);
}

typedef lathe_status part_reader(lathe_tokenizer *tokenizer, json_object *part, lathe_error *error);

/* A stage is null, one part, or a Sequence that lists its parts under `list_key`. */
static lathe_status read_stage(lathe_tokenizer *tokenizer, json_object *stage, const char *list_key,
                               part_reader *read_part, lathe_error *error) {
    if (!stage) return LATHE_OK;
    if (!has_type(stage, "Sequence")) return read_part(tokenizer, stage, error);
    json_object *parts = json_get_array(stage, list_key);
    for (size_t i = 0; i < json_length(parts); i++)
        TRY(read_stage(tokenizer, json_object_array_get_idx(parts, i), list_key, read_part, error));
    return LATHE_OK;
}

static lathe_status read_pattern(json_object *part, pattern **out, lathe_error *error) {
    json_object *choice = json_get_object(part, "pattern");
    const char *literal = json_get_string(choice, "String", NULL);
    const char *source = json_get_string(choice, "Regex", literal);
    if (!source) return FAIL(error, LATHE_ERROR_FORMAT, "a %s step has no pattern", type_of(part));
    return pattern_compile(source, source == literal, out, error);
}

/* ---- Normalisers ---- */

static unsigned bert_changes(json_object *part) {
    bool lowers = json_get_bool(part, "lowercase", true);
    return (json_get_bool(part, "clean_text", true) ? BERT_CLEANS : 0) |
           (json_get_bool(part, "handle_chinese_chars", true) ? BERT_SPACES_CHINESE : 0) |
           (json_get_bool(part, "strip_accents", lowers) ? BERT_STRIPS_ACCENTS : 0) |
           (lowers ? BERT_LOWERS_CASE : 0);
}

static lathe_status read_character_map(text_steps *steps, json_object *part, lathe_error *error) {
    const char *base64 = json_get_string(part, "precompiled_charsmap", "");
    size_t length = strlen(base64);
    if (length == 0) return LATHE_OK;
    buffer map = {0};
    unsigned char *bytes = buffer_extend(&map, length);
    int64_t size = bytes ? EVP_DecodeBlock(bytes, (const unsigned char *)base64, (int)length) : 0;
    while (length > 0 && base64[--length] == '=') size--; /* which decodes to a zero byte */
    buffer_truncate(&map, (size_t)max64(size, 0));
    return text_steps_add_map(steps, map, error);
}

static lathe_status read_normalizer(lathe_tokenizer *tokenizer, json_object *part,
                                    lathe_error *error) {
    text_steps *steps = &tokenizer->normalizer;
    bool compose = has_type(part, "NFC") || has_type(part, "NFKC");
    bool compatibility = has_type(part, "NFKC") || has_type(part, "NFKD");
    if (compose || compatibility || has_type(part, "NFD")) {
        text_step step = {
            .kind = TEXT_STEP_UNICODE, .compose = compose, .compatibility = compatibility};
        return text_steps_add(steps, step, NULL, error);
    }
    if (has_type(part, "BertNormalizer") || has_type(part, "Lowercase")) {
        unsigned changes = has_type(part, "Lowercase") ? BERT_LOWERS_CASE : bert_changes(part);
        return text_steps_add(steps, (text_step){.kind = TEXT_STEP_BERT, .changes = changes}, NULL,
                              error);
    }
    if (has_type(part, "Precompiled")) return read_character_map(steps, part, error);
    if (has_type(part, "Prepend"))
        return text_steps_add(steps, (text_step){.kind = TEXT_STEP_PREPEND},
                              json_get_string(part, "prepend", ""), error);
    if (has_type(part, "Replace")) {
        text_step step = {.kind = TEXT_STEP_REPLACE};
        TRY(read_pattern(part, &step.matcher, error));
        return text_steps_add(steps, step, json_get_string(part, "content", ""), error);
    }
    if (!has_type(part, "Strip")) return refuse("normalizer", type_of(part), error);
    if (json_get_bool(part, "strip_left", true))
        TRY(text_steps_add_replacement(steps, "\\A\\s+", "", error));
    if (json_get_bool(part, "strip_right", true))
        TRY(text_steps_add_replacement(steps, "(?<!\\s)\\s++\\z", "", error));
    return LATHE_OK;
}

/* ---- Pre-tokenizers ---- */

static lathe_status read_behavior(json_object *part, split_behavior *behavior, lathe_error *error) {
    static const char *const names[] = {[SPLIT_ISOLATED] = "Isolated",
                                        [SPLIT_REMOVED] = "Removed",
                                        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
                                        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
                                        [SPLIT_CONTIGUOUS] = "Contiguous"};
    const char *name = json_get_string(part, "behavior", "Isolated");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i]) != 0) continue;
        *behavior = (split_behavior)i;
        return LATHE_OK;
    }
    return refuse("split behavior", name, error);
}

static lathe_status read_byte_level(text_steps *steps, json_object *part, lathe_error *error) {
    text_step prefix = {.kind = TEXT_STEP_PREPEND, .only_if_missing = true};
    if (json_get_bool(part, "add_prefix_space", true))
        TRY(text_steps_add(steps, prefix, " ", error));
    if (json_get_bool(part, "use_regex", true))
        TRY(text_steps_add_split(steps, GPT2_PATTERN, SPLIT_ISOLATED, error));
    return text_steps_add(steps, (text_step){.kind = TEXT_STEP_SPELL_BYTES}, NULL, error);
}

/* Older files have a flag in place of the scheme. */
static const char *prepend_scheme(json_object *metaspace) {
    if (!json_get_bool(metaspace, "add_prefix_space", true)) return "never";
    return json_get_string(metaspace, "prepend_scheme", "always");
}

static lathe_status read_metaspace(text_steps *steps, json_object *part, lathe_error *error) {
    const char *replacement = json_get_string(part, "replacement", SENTENCEPIECE_SPACE);
    if (strcmp(replacement, SENTENCEPIECE_SPACE) != 0)
        return refuse("Metaspace replacement", replacement, error);
    return text_steps_add_metaspace(steps, prepend_scheme(part), json_get_bool(part, "split", true),
                                    error);
}

static lathe_status read_pre_tokenizer(lathe_tokenizer *tokenizer, json_object *part,
                                       lathe_error *error) {
    text_steps *steps = &tokenizer->pre_tokenizer;
    if (has_type(part, "ByteLevel")) return read_byte_level(steps, part, error);
    if (has_type(part, "Metaspace")) return read_metaspace(steps, part, error);
    if (has_type(part, "BertPreTokenizer"))
        return text_steps_add(steps, (text_step){.kind = TEXT_STEP_SPLIT_WORDS}, NULL, error);
    if (has_type(part, "WhitespaceSplit"))
        return text_steps_add_split(steps, "\\s+", SPLIT_REMOVED, error);
    if (has_type(part, "Digits")) {
        bool one_by_one = json_get_bool(part, "individual_digits", false);
        return text_steps_add_split(steps, one_by_one ? "\\p{N}" : "\\p{N}+", SPLIT_ISOLATED,
                                    error);
    }
    text_step step = {.kind = TEXT_STEP_SPLIT, .invert = json_get_bool(part, "invert", false)};
    TRY(read_behavior(part, &step.behavior, error));
    if (has_type(part, "Punctuation"))
        return text_steps_add_split(steps, "[\\p{P}$+<=>^`|~]", step.behavior, error);
    if (!has_type(part, "Split")) return refuse("pre-tokenizer", type_of(part), error);
    TRY(read_pattern(part, &step.matcher, error));
    return text_steps_add(steps, step, NULL, error);
}

/* ---- Decoders and post-processors ---- */

/* Each token's text follows from the alphabet, so a decoder adds only the leading-space rule. */
static lathe_status read_decoder(lathe_tokenizer *tokenizer, json_object *part,
                                 lathe_error *error) {
    if (has_type(part, "Strip"))
        tokenizer->has_leading_space = json_get_integer(part, "start", 0) > 0;
    else if (has_type(part, "Metaspace"))
        tokenizer->has_leading_space = strcmp(prepend_scheme(part), "never") != 0;
    else if (has_type(part, "WordPiece"))
        tokenizer->has_leading_space = true;
    else if (!has_type(part, "ByteLevel") && !has_type(part, "Replace") &&
             !has_type(part, "ByteFallback") && !has_type(part, "Fuse"))
        return refuse("decoder", type_of(part), error);
    return LATHE_OK;
}

static lathe_status add_to_frame(const vocabulary *words, token_frame *frame, json_object *id,
                                 lathe_error *error) {
    if (!json_object_is_type(id, json_type_int) ||
        !vocabulary_has(words, json_object_get_int64(id)))
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "the post-processor adds a token that does not exist");
    if (frame->count == FRAME_MAX_TOKENS)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the post-processor adds more than %d tokens on one side", FRAME_MAX_TOKENS);
    frame->tokens[frame->count++] = json_object_get_int(id);
    return LATHE_OK;
}

/* The item of a list of two, or NULL. */
static json_object *half_of(json_object *pair, size_t index) {
    return json_length(pair) == 2 ? json_object_array_get_idx(pair, index) : NULL;
}

static lathe_status read_post_processor(lathe_tokenizer *tokenizer, json_object *part,
                                        lathe_error *error) {
    if (has_type(part, "ByteLevel")) return LATHE_OK; /* it only adjusts offsets */
    if (has_type(part, "BertProcessing") || has_type(part, "RobertaProcessing")) {
        const vocabulary *words = &tokenizer->words;
        TRY(add_to_frame(words, &tokenizer->before, half_of(json_get(part, "cls"), 1), error));
        return add_to_frame(words, &tokenizer->after, half_of(json_get(part, "sep"), 1), error);
    }
    if (!has_type(part, "TemplateProcessing"))
        return refuse("post-processor", type_of(part), error);
    json_object *items = json_get_array(part, "single");
    token_frame *frame = &tokenizer->before;
    for (size_t i = 0; i < json_length(items); i++) {
        json_object *special = json_get_object(json_object_array_get_idx(items, i), "SpecialToken");
        if (!special) {
            frame = &tokenizer->after;
            continue;
        }
        const char *name = json_get_string(special, "id", "");
        json_object *ids = json_get_array(json_get(json_get(part, "special_tokens"), name), "ids");
        if (!ids)
            return FAIL(error, LATHE_ERROR_FORMAT, "the post-processor has no id for \"%.60s\"",
                        name);
        for (size_t j = 0; j < json_length(ids); j++)
            TRY(add_to_frame(&tokenizer->words, frame, json_object_array_get_idx(ids, j), error));
    }
    return LATHE_OK;
}

/* ---- The vocabulary and its merges ---- */

static lathe_status cover_id(json_object *id, const char *spelling, size_t *count,
                             lathe_error *error) {
    int64_t value = json_object_is_type(id, json_type_int) ? json_object_get_int64(id) : -1;
    if (value < 0 || value >= VOCABULARY_MAX_TOKENS)
        return FAIL(error, LATHE_ERROR_FORMAT, "the id of \"%.60s\" is not a number from 0 to %d",
                    spelling, VOCABULARY_MAX_TOKENS - 1);
    *count = (size_t)max64((int64_t)*count, value + 1);
    return LATHE_OK;
}

static token_alphabet alphabet_of(const lathe_tokenizer *tokenizer) {
    if (tokenizer->kind == TOKENIZER_WORDPIECE) return ALPHABET_WORDPIECE;
    bool spells_bytes = text_steps_find(&tokenizer->pre_tokenizer, TEXT_STEP_SPELL_BYTES);
    return spells_bytes ? ALPHABET_BYTE_LEVEL : ALPHABET_SENTENCEPIECE;
}

/* `count` is that of the model's own tokens. */
static lathe_status start_vocabulary(lathe_tokenizer *tokenizer, size_t count, json_object *added,
                                     lathe_error *error) {
    for (size_t i = 0; i < json_length(added); i++) {
        json_object *token = json_object_array_get_idx(added, i);
        TRY(cover_id(json_get(token, "id"), json_get_string(token, "content", ""), &count, error));
    }
    return vocabulary_init(&tokenizer->words, count, alphabet_of(tokenizer), error);
}

static lathe_status read_scored_vocabulary(lathe_tokenizer *tokenizer, json_object *model,
                                           json_object *added, lathe_error *error) {
    if (json_get_bool(model, "byte_fallback", false))
        return refuse("Unigram option", "byte_fallback", error);
    json_object *pieces = json_get_array(model, "vocab");
    if (!pieces) return FAIL(error, LATHE_ERROR_FORMAT, "model.vocab is missing or not an array");
    TRY(start_vocabulary(tokenizer, json_length(pieces), added, error));
    TRY(unigram_init(&tokenizer->unigram, &tokenizer->words, error));
    /* Backwards, as of two pieces with one spelling the later is found. */
    for (lathe_token token = (lathe_token)json_length(pieces); token-- > 0;) {
        json_object *pair = json_object_array_get_idx(pieces, (size_t)token);
        json_object *text = half_of(pair, 0), *score = half_of(pair, 1);
        if (!json_object_is_type(text, json_type_string) || !json_is_number(score))
            return FAIL(error, LATHE_ERROR_FORMAT, "token %d is not a string and its score", token);
        TRY(vocabulary_set(&tokenizer->words, token, json_object_get_string(text),
                           (size_t)json_object_get_string_len(text), TOKEN_NORMAL, error));
        TRY(unigram_set_score(&tokenizer->unigram, token, json_object_get_double(score), error));
    }
    return LATHE_OK;
}

static lathe_status read_vocabulary(lathe_tokenizer *tokenizer, json_object *model,
                                    json_object *added, lathe_error *error) {
    json_object *ids = json_get_object(model, "vocab");
    if (!ids) return FAIL(error, LATHE_ERROR_FORMAT, "model.vocab is missing or not an object");
    size_t count = 0;
    json_object_iter member;
    json_object_object_foreachC(ids, member) TRY(cover_id(member.val, member.key, &count, error));
    TRY(start_vocabulary(tokenizer, count, added, error));
    vocabulary *words = &tokenizer->words;
    /* A spelling that names no byte falls back to a normal token. */
    token_kind kind = json_get_bool(model, "byte_fallback", false) ? TOKEN_BYTE : TOKEN_NORMAL;
    json_object_object_foreachC(ids, member) TRY(vocabulary_set(
        words, json_object_get_int(member.val), member.key, strlen(member.key), kind, error));
    return LATHE_OK;
}

static lathe_status read_added_token(lathe_tokenizer *tokenizer, json_object *token,
                                     lathe_error *error) {
    const char *text = json_get_string(token, "content", "");
    size_t length = strlen(text);
    bool is_special = json_get_bool(token, "special", false);
    added_token entry = {.token = (lathe_token)json_get_integer(token, "id", 0),
                         .is_control = is_special || tokenizer_looks_like_control(text, length),
                         .single_word = json_get_bool(token, "single_word", false),
                         .strip_left = json_get_bool(token, "lstrip", false),
                         .strip_right = json_get_bool(token, "rstrip", false)};
    token_kind kind = entry.is_control ? TOKEN_CONTROL : TOKEN_ADDED;
    TRY(vocabulary_set(&tokenizer->words, entry.token, text, length, kind, error));
    if (json_get_bool(token, "normalized", !is_special))
        return tokenizer_add_normalized(tokenizer, entry, text, length, error);
    return added_tokens_add(&tokenizer->raw_tokens, entry, text, length, error);
}

static lathe_status read_merge(bpe_model *model, json_object *merge, lathe_error *error) {
    if (json_object_is_type(merge, json_type_string))
        return bpe_add_merge_line(model, json_object_get_string(merge),
                                  (size_t)json_object_get_string_len(merge), error);
    json_object *left = half_of(merge, 0), *right = half_of(merge, 1);
    if (!json_object_is_type(left, json_type_string) ||
        !json_object_is_type(right, json_type_string))
        return FAIL(error, LATHE_ERROR_FORMAT, "a merge is neither a string nor a pair of strings");
    return bpe_add_merge(model, json_object_get_string(left),
                         (size_t)json_object_get_string_len(left), json_object_get_string(right),
                         (size_t)json_object_get_string_len(right), error);
}

static lathe_status read_merges(bpe_model *bpe, json_object *model, lathe_error *error) {
    json_object *merges = json_get_array(model, "merges");
    if (!merges) return FAIL(error, LATHE_ERROR_FORMAT, "model.merges is missing or not an array");
    for (size_t i = 0; i < json_length(merges); i++)
        TRY(read_merge(bpe, json_object_array_get_idx(merges, i), error));
    bpe->unknown = vocabulary_find_string(bpe->words, json_get_string(model, "unk_token", ""));
    bpe->fuse_unknown = json_get_bool(model, "fuse_unk", false);
    bpe->ignore_merges = json_get_bool(model, "ignore_merges", false);
    return LATHE_OK;
}

static lathe_status read_model(lathe_tokenizer *tokenizer, json_object *model, lathe_error *error) {
    if (tokenizer->kind == TOKENIZER_BPE) return read_merges(&tokenizer->model, model, error);
    tokenizer->longest_word =
        json_get_integer(model, "max_input_chars_per_word", WORDPIECE_USUAL_LONGEST_WORD);
    const char *spelling = json_get_string(model, "unk_token", "");
    int64_t unknown =
        json_get_integer(model, "unk_id", vocabulary_find_string(&tokenizer->words, spelling));
    if (!vocabulary_has(&tokenizer->words, unknown))
        return FAIL(error, LATHE_ERROR_FORMAT, "the vocabulary has no token for unknown text");
    tokenizer->model.unknown = (lathe_token)unknown;
    return LATHE_OK;
}

/* Older files give no type. */
static const char *model_type(json_object *model) {
    if (*type_of(model)) return type_of(model);
    if (json_get_array(model, "vocab")) return "Unigram";
    return json_get(model, "max_input_chars_per_word") ? "WordPiece" : "BPE";
}

static lathe_status read_kind(json_object *model, tokenizer_kind *kind, lathe_error *error) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!model) return FAIL(error, LATHE_ERROR_FORMAT, "\"model\" is missing or not an object");
    const char *type = model_type(model);
    const char *prefix = json_get_string(model, affixes[0], WORDPIECE_INSIDE);
    if (strcmp(type, "Unigram") == 0) *kind = TOKENIZER_UNIGRAM;
    if (strcmp(type, "WordPiece") == 0) *kind = TOKENIZER_WORDPIECE;
    if (*kind != TOKENIZER_BPE)
        return strcmp(prefix, WORDPIECE_INSIDE) == 0 ? LATHE_OK : refuse("prefix", prefix, error);
    if (strcmp(type, "BPE") != 0) return refuse("tokenizer model", type, error);
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (*json_get_string(model, affixes[i], "")) return refuse("BPE option", affixes[i], error);
    if (json_get_number(model, "dropout", 0) > 0) return refuse("BPE option", "dropout", error);
    return LATHE_OK;
}

lathe_status tokenizer_read_json(lathe_tokenizer *tokenizer, json_object *file,
                                 lathe_error *error) {
    json_object *model = json_get_object(file, "model");
    json_object *added = json_get_array(file, "added_tokens");
    TRY(read_kind(model, &tokenizer->kind, error));
    TRY(read_stage(tokenizer, json_get(file, "normalizer"), "normalizers", read_normalizer, error));
    TRY(read_stage(tokenizer, json_get(file, "pre_tokenizer"), "pretokenizers", read_pre_tokenizer,
                   error));
    TRY(read_stage(tokenizer, json_get(file, "decoder"), "decoders", read_decoder, error));
    if (tokenizer->kind == TOKENIZER_UNIGRAM)
        TRY(read_scored_vocabulary(tokenizer, model, added, error));
    else
        TRY(read_vocabulary(tokenizer, model, added, error));
    for (size_t i = 0; i < json_length(added); i++)
        TRY(read_added_token(tokenizer, json_object_array_get_idx(added, i), error));
    TRY(read_model(tokenizer, model, error));
    return read_stage(tokenizer, json_get(file, "post_processor"), "processors",
                      read_post_processor, error);
}
