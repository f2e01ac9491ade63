/* The tests of each template's source are those of Ollama's server/images.go. */
#include "text/chat/modelfile.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "text/chat/renderers.h"
#include "text/gotemplate/go_template.h"
#include "text/reply/learned_format.h"

typedef struct abilities {
    bool tools, thinking, suffix;
    bool replays_calls; /* shows earlier calls and their results */
} abilities;

static bool has_any(const char *source, const char *const *texts) {
    while (*texts && !strstr(source, *texts)) texts++;
    return *texts;
}
#define HAS(source, ...) has_any(source, (const char *const[]){__VA_ARGS__, NULL})

static abilities of_jinja(const char *source) {
    bool cuts_thinking = HAS(source, "content.split('</think>')", "content.split(\"</think>\")") &&
                         !HAS(source, "reasoning_content", "<SPECIAL_12>");
    bool shows_results = HAS(source, "tool_response", "tool_results", "ipython", "role'] == 'tool'",
                             "role'] == \"tool\"", "role\"] == 'tool'", "role\"] == \"tool\"",
                             "message.role == 'tool'", "message.role == \"tool\"");
    return (abilities){
        .tools = HAS(source, "tools", "tool_call"),
        .thinking = (HAS(source, "<think>") && HAS(source, "</think>")) || cuts_thinking,
        .replays_calls = HAS(source, "tool_calls", "assistant_tool_call") && shows_results};
}

static abilities of_go(const char *source, const go_template_traits *traits) {
    bool shows_results = HAS(source, "eq .Role \"tool\"", "tool_response", "TOOL_RESULTS");
    return (abilities){.tools = traits->names_tools,
                       .thinking = traits->thinking_open,
                       .suffix = traits->names_suffix,
                       .replays_calls =
                           traits->names_tools && traits->names_calls && shows_results};
}

static bool prefers_jinja(abilities jinja, abilities go) {
    if (jinja.tools + jinja.thinking > go.tools + go.thinking + go.suffix)
        return jinja.replays_calls || !go.replays_calls;
    bool are_alike = jinja.tools && go.tools && jinja.thinking == go.thinking && !go.suffix;
    return are_alike && jinja.replays_calls && !go.replays_calls;
}

/* Of the parsers that go with a Go template, which need not spell out the markup that they read. */
static const char *format_of_parser(const char *parser) {
    static const char *const FORMATS[][2] = {
        {"harmony", "harmony"},  {"qwen3", "qwen"},           {"qwen3-thinking", "qwen"},
        {"qwen3.5", "qwen-xml"}, {"qwen3-coder", "qwen-xml"}, {"ministral", "mistral"},
        {"glm-4.7", "glm"},      {"gemma4", "gemma4"},        {"passthrough", "none"}};
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcmp(parser, FORMATS[i][0]) == 0) return FORMATS[i][1];
    return NULL;
}

/* A renderer that lathe lacks was written after the model's own template, which stands in. */
static lathe_status adopt_renderer(chat_templates *chat, const char *name,
                                   const json_object *config, lathe_error *error) {
    lathe_status status = chat_use_renderer(chat, name, config, error);
    if (status != LATHE_ERROR_NOT_FOUND) return status;
    if (chat->usual.source) return LATHE_OK;
    error_set(&chat->usual.problem, LATHE_ERROR_UNSUPPORTED, "lathe has no RENDERER \"%.80s\"",
              name);
    chat->usual.source = strdup("");
    return chat->usual.source ? LATHE_OK : FAIL_MEMORY(error);
}

static lathe_status adopt_template(chat_templates *chat, const char *source, bool has_parser,
                                   lathe_error *error) {
    chat_template go = {0};
    lathe_status status = go_template_compile(source, strlen(source), &go.compiled, &go.problem);
    if (status == LATHE_ERROR_MEMORY) return FAIL_MEMORY(error);
    if (status != LATHE_OK &&
        strstr(source, "{%")) { /* Ollama takes no Jinja, but people have it */
        chat_template_set(&chat->with_tools, NULL, NULL);
        return chat_template_set(&chat->usual, source, error);
    }
    if (status != LATHE_OK) error_prefix(&go.problem, "the Modelfile's TEMPLATE");
    const go_template_traits *traits = go_template_describe(go.compiled);
    if (traits && chat->usual.compiled && !has_parser &&
        prefers_jinja(of_jinja(chat->usual.source), of_go(source, traits))) {
        jinja_free(go.compiled);
        return LATHE_OK;
    }
    chat_template_set(&chat->usual, NULL, NULL);
    chat_template_set(&chat->with_tools, NULL, NULL);
    chat->usual = go;
    chat->usual.source = strdup(source);
    if (!chat->usual.source) return FAIL_MEMORY(error);
    return traits ? learned_format_create(go.compiled, &chat->learned, error) : LATHE_OK;
}

lathe_status chat_adopt_modelfile(chat_templates *chat, const lathe_model_files *files,
                                  const json_object *config, lathe_error *error) {
    if (files->renderer && *files->renderer)
        return adopt_renderer(chat, files->renderer, config, error);
    const char *source = files->go_template, *parser = files->parser ? files->parser : "";
    if (!source || !*source) return LATHE_OK;
    if (!*parser && HAS(source, "<|start|>") && HAS(source, "<|end|>") &&
        HAS(source, "<|channel|>"))
        parser = "harmony";
    chat->parsed_format = format_of_parser(parser);
    return adopt_template(chat, source, *parser, error);
}
