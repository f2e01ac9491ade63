/* A tokenizer from a Hugging Face folder: tokenizer.json, and the files that add to it. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "text/tokenizer/private.h"

static lathe_status read_named_tokens(lathe_tokenizer *tokenizer, const tokenizer_files *files,
                                      lathe_error *error) {
    for (int name = 0; name < NAMED_TOKEN_COUNT; name++) {
        const char *text = tokenizer_setting_text(tokenizer_named_setting(files, name));
        if (!text) continue;
        TRY(chat_templates_name_token(&tokenizer->chat, name, text, error));
        if (name == NAMED_EOS)
            tokenizer_mark_stop(tokenizer, vocabulary_find_string(&tokenizer->words, text));
    }
    return LATHE_OK;
}

/* eos_token_id is one id or a list. */
static void read_stops(lathe_tokenizer *tokenizer, json_object *settings) {
    tokenizer_mark_stop(tokenizer, json_get_integer(settings, "eos_token_id", NO_TOKEN));
    json_object *list = json_get_array(settings, "eos_token_id");
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *id = json_object_array_get_idx(list, i);
        if (json_is_number(id)) tokenizer_mark_stop(tokenizer, json_object_get_int64(id));
    }
}

/* "chat_template" is the default template, a list of {name, template}, or an object of them. */
static const char *listed_template(json_object *settings, const char *name) {
    json_object *by_name = json_get_object(settings, "chat_template");
    if (by_name) return json_get_string(by_name, name, NULL);
    json_object *list = json_get_array(settings, "chat_template");
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        if (strcmp(json_get_string(item, "name", ""), name) == 0)
            return json_get_string(item, "template", NULL);
    }
    return strcmp(name, "default") == 0 ? json_get_string(settings, "chat_template", NULL) : NULL;
}

static lathe_status read_template_file(chat_template *template, const model_file *source,
                                       const char *name, lathe_error *error) {
    char *text;
    TRY(model_file_read_text(source, name, &text, NULL, error));
    lathe_status status = chat_template_set(template, text, error);
    free(text);
    return status;
}

static lathe_status read_templates(chat_templates *chat, const model_file *source,
                                   const tokenizer_files *files, lathe_error *error) {
    TRY(read_template_file(&chat->usual, source, "chat_template.jinja", error));
    if (chat->usual.source)
        return read_template_file(&chat->with_tools, source,
                                  "additional_chat_templates/tool_use.jinja", error);
    json_object *settings =
        json_get(files->config, "chat_template") ? files->config : files->template;
    TRY(chat_template_set(&chat->usual, listed_template(settings, "default"), error));
    return chat_template_set(&chat->with_tools, listed_template(settings, "tool_use"), error);
}

static lathe_status read_files(lathe_tokenizer *tokenizer, const model_file *source,
                               tokenizer_files *files, lathe_error *error) {
    TRY(model_file_read_json(source, "tokenizer.json", &files->tokenizer, error));
    TRY(model_file_read_json(source, "tokenizer_config.json", &files->config, error));
    if (!json_get(files->config, "added_tokens_decoder")) { /* which took the place of these two */
        TRY(model_file_read_json(source, "special_tokens_map.json", &files->special_tokens, error));
        TRY(model_file_read_json(source, "added_tokens.json", &files->added_tokens, error));
    }
    TRY(model_file_read_json(source, "generation_config.json", &files->generation, error));
    TRY(model_file_read_json(source, "chat_template.json", &files->template, error));

    const char *name = files->tokenizer ? "tokenizer.json" : "vocab.txt";
    if (!files->tokenizer) TRY(tokenizer_describe_vocab_txt(source, files, error));
    if (!files->tokenizer)
        return FAIL(error, LATHE_ERROR_NOT_FOUND,
                    "there is no tokenizer.json; copy it from the model's repository, or write it "
                    "with transformers' AutoTokenizer and save_pretrained");
    TRY(tokenizer_merge_bert_settings(files, error));
    TRY(tokenizer_merge_additions(files, &tokenizer->chat, error));
    lathe_status status = tokenizer_read_json(tokenizer, files->tokenizer, error);
    if (status != LATHE_OK) {
        error_prefix(error, "%s", name);
        return status;
    }
    TRY(read_named_tokens(tokenizer, files, error));
    read_stops(tokenizer, files->generation);
    read_stops(tokenizer, model_file_config(source));
    read_stops(tokenizer, json_get(model_file_config(source), "text_config"));
    return read_templates(&tokenizer->chat, source, files, error);
}

lathe_status tokenizer_read_folder(lathe_tokenizer *tokenizer, const model_file *source,
                                   lathe_error *error) {
    tokenizer_files files = {0};
    lathe_status status = read_files(tokenizer, source, &files, error);
    json_object_put(files.tokenizer);
    json_object_put(files.config);
    json_object_put(files.special_tokens);
    json_object_put(files.added_tokens);
    json_object_put(files.generation);
    json_object_put(files.template);
    return status;
}
