/* What transformers' BertTokenizer makes of a folder: a tokenizer from vocab.txt, where there is no
 * tokenizer.json, and in any case the normaliser that tokenizer_config.json asks for. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_build.h"
#include "text/tokenizer/private.h"
#include "text/utf8.h"

static const char PIPELINE[] =
    "{'normalizer': {'type': 'BertNormalizer'}, 'pre_tokenizer': {'type': 'BertPreTokenizer'},"
    " 'post_processor': {'type': 'BertProcessing', 'cls': [], 'sep': []},"
    " 'decoder': {'type': 'WordPiece'}, 'model': {'type': 'WordPiece', 'vocab': {}}}";

/* A token's id is its line. */
static void list_tokens(bool *failed, json_object *ids, char *text) {
    for (int32_t id = 0; *text && !*failed; id++) {
        char *line = text;
        size_t length = strcspn(line, "\n");
        text += length + (line[length] == '\n');
        line[length - (length > 0 && line[length - 1] == '\r')] = '\0';
        json_put(failed, ids, line, json_object_new_int(id));
    }
}

static const char *named_text(const tokenizer_files *files, named_token_kind name) {
    const char *text = tokenizer_setting_text(tokenizer_named_setting(files, name));
    return text ? text : "";
}

static void name_usual_tokens(bool *failed, tokenizer_files *files, bool is_mpnet) {
    static const struct {
        named_token_kind name;
        const char *bert, *mpnet;
    } usual[] = {{NAMED_UNKNOWN, "[UNK]", "[UNK]"},
                 {NAMED_SEPARATOR, "[SEP]", "</s>"},
                 {NAMED_PADDING, "[PAD]", "<pad>"},
                 {NAMED_CLASS, "[CLS]", "<s>"},
                 {NAMED_MASK, "[MASK]", "<mask>"}};
    if (!files->config) files->config = json_object_new_object();
    for (size_t i = 0; i < COUNT_OF(usual); i++)
        if (!*named_text(files, usual[i].name))
            json_put(failed, files->config, NAMED_TOKEN_VARIABLES[usual[i].name],
                     json_object_new_string(is_mpnet ? usual[i].mpnet : usual[i].bert));
}

static lathe_status describe(tokenizer_files *files, char *text, bool is_mpnet,
                             lathe_error *error) {
    if (utf8_valid_length(text, strlen(text)) < strlen(text))
        return FAIL(error, LATHE_ERROR_FORMAT, "vocab.txt is not UTF-8 text; save it as UTF-8");
    if (files->config && !json_object_is_type(files->config, json_type_object))
        return FAIL(error, LATHE_ERROR_FORMAT, "tokenizer_config.json does not hold an object");
    bool failed = false;
    files->tokenizer = json_tokener_parse(PIPELINE);
    json_object *model = json_get(files->tokenizer, "model"), *ids = json_get(model, "vocab");
    list_tokens(&failed, ids, text);
    name_usual_tokens(&failed, files, is_mpnet);
    json_put(&failed, model, "unk_token", json_object_new_string(named_text(files, NAMED_UNKNOWN)));
    for (int is_end = 0; is_end < 2 && !failed; is_end++) {
        const char *spelling = named_text(files, is_end ? NAMED_SEPARATOR : NAMED_CLASS);
        json_object *side =
            json_get(json_get(files->tokenizer, "post_processor"), is_end ? "sep" : "cls");
        if (!json_get(ids, spelling))
            return FAIL(error, LATHE_ERROR_FORMAT,
                        "vocab.txt has no line \"%.60s\"; download it again", spelling);
        json_push(&failed, side, json_object_new_string(spelling));
        json_push(&failed, side, json_object_get(json_get(ids, spelling)));
    }
    return failed ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status tokenizer_describe_vocab_txt(const model_file *source, tokenizer_files *files,
                                          lathe_error *error) {
    char *text;
    lathe_status status = model_file_read_text(source, "vocab.txt", &text, NULL, error);
    const char *family = json_get_string(model_file_config(source), "model_type", "");
    const char *maker = json_get_string(files->config, "tokenizer_class", "");
    if (status == LATHE_OK && text && strstr(maker, "Japanese")) /* it needs a dictionary */
        status = FAIL(error, LATHE_ERROR_UNSUPPORTED, "%.60s is not supported", maker);
    if (status == LATHE_OK && text)
        status =
            describe(files, text, strcmp(family, "mpnet") == 0 || strstr(maker, "MPNet"), error);
    free(text);
    return status;
}

lathe_status tokenizer_merge_bert_settings(const tokenizer_files *files, lathe_error *error) {
    static const char *const keys[][2] = {{"do_lower_case", "lowercase"},
                                          {"strip_accents", "strip_accents"},
                                          {"tokenize_chinese_chars", "handle_chinese_chars"}};
    json_object *normalizer = json_get(files->tokenizer, "normalizer");
    const char *maker = json_get_string(files->config, "tokenizer_class", "");
    bool keeps_file = strstr(maker, "PreTrained") || strstr(maker, "TokenizersBackend");
    if (keeps_file || strcmp(json_get_string(normalizer, "type", ""), "BertNormalizer") != 0)
        return LATHE_OK;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_object *value = json_get(files->config, keys[i][0]);
        if (value) TRY(json_edit_set(normalizer, keys[i][1], json_object_get(value), error));
    }
    return LATHE_OK;
}
