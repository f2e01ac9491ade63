#include "text/chat/renderers.h"

#include <string.h>

#include "base/buffer.h"
#include "base/common.h"
#include "base/embedded_file.h"
#include "base/error.h"
#include "base/json.h"

static const embedded_file FILES[] = {
#include "renderer_files.inc"
};

enum { MAX_PIECES = 4 };

typedef struct renderer {
    const char *name;
    const char *settings;           /* Jinja, which sets the variables that choose a variant */
    const char *pieces[MAX_PIECES]; /* files that follow common.jinja */
} renderer;

#define SET(name, value) "{% set " name " = " value " %}"
#define THINKS SET("can_think", "true")
#define KEEPS_THOUGHTS THINKS SET("keeps_thoughts", "true")

static const renderer RENDERERS[] = {
    {"qwen3-coder", "", {"chatml", "xml_calls", "qwen3_coder"}},
    {"qwen3-vl-instruct", "", {"chatml", "qwen3_vl"}},
    {"qwen3-vl-thinking",
     THINKS SET("thought_tags", "['<think>\\n', '\\n</think>\\n\\n']"),
     {"chatml", "qwen3_vl"}},
    {"qwen3.5", THINKS, {"chatml", "xml_calls", "qwen3_5"}},
    {"ornith", KEEPS_THOUGHTS, {"chatml", "xml_calls", "qwen3_5"}},
    {"qwen3.8", KEEPS_THOUGHTS, {"chatml", "xml_calls", "qwen3_8", "qwen3_5"}},
    {"gemma4-small", THINKS, {"gemma4"}},
    {"gemma4-large", THINKS SET("is_large", "true"), {"gemma4"}},
    {"glm-4.7", THINKS, {"glm"}},
    {"deepseek3.1", THINKS, {"deepseek3"}},
    {"cogito", THINKS, {"cogito"}},
    {"lfm2", "", {"chatml", "lfm2"}},
    {"lfm2-thinking", THINKS SET("thought_tags", "['<think>', '</think>']"), {"chatml", "lfm2"}},
    {"glimmer", THINKS, {"glimmer"}},
    {"nemotron-3-nano", THINKS SET("has_switches", "true"), {"chatml", "xml_calls", "nemotron"}},
    {"nemotron-3.5-nano", THINKS, {"chatml", "xml_calls", "nemotron"}},
};

/* Ollama tells E2B and E4B by their names. They alone have embeddings for each layer. */
static const char *gemma4_variant(const json_object *config) {
    const json_object *text_config = json_get_object(config, "text_config");
    bool is_small =
        json_get_integer(config, "gemma4.embedding_length_per_layer_input", 0) ||
        json_get_integer(text_config ? text_config : config, "hidden_size_per_layer_input", 0);
    return is_small ? "gemma4-small" : "gemma4-large";
}

static void append_piece(buffer *source, const char *piece) {
    size_t length = strlen(piece);
    for (const embedded_file *file = FILES; file < FILES + COUNT_OF(FILES); file++)
        if (strncmp(file->name, piece, length) == 0 && strcmp(file->name + length, ".jinja") == 0)
            buffer_append(source, file->bytes, file->size);
}

lathe_status chat_use_renderer(chat_templates *chat, const char *name, const json_object *config,
                               lathe_error *error) {
    if (strcmp(name, "gemma4") == 0) name = gemma4_variant(config);
    const renderer *found = RENDERERS;
    while (strcmp(found->name, name) != 0)
        if (++found == RENDERERS + COUNT_OF(RENDERERS)) return LATHE_ERROR_NOT_FOUND;
    buffer source = {0};
    buffer_append_string(&source, found->settings);
    append_piece(&source, "common");
    for (int i = 0; i < MAX_PIECES && found->pieces[i]; i++)
        append_piece(&source, found->pieces[i]);
    chat_template_set(&chat->with_tools, NULL, NULL);
    lathe_status status =
        source.failed ? FAIL_MEMORY(error) : chat_template_set(&chat->usual, source.data, error);
    buffer_free(&source);
    return status;
}
