#include "text/reply/formats.h"

#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "text/reply/learned_format.h"

static const reasoning_format HARMONY_CHANNELS = {
    .open = "<|channel|>analysis<|message|>",
    .close = "<|end|>",
    .forced_close = "<|end|>",
    .next_message = "<|start|>assistant",
    .answer_header = "<|channel|>final( <|constrain|>json)<|message|>",
    .aside_header = "<|channel|>commentary<|message|>"};
/* Only its end shows whether a message to the user was an aside. */
static const reasoning_format MUSE_RECIPIENTS = {.open = " to=self<|message|>",
                                                 .close = "<|eom|>",
                                                 .forced_close = "<|eom|>",
                                                 .next_message = "<|start|>assistant",
                                                 .answer_header = "( to=user)<|message|>",
                                                 .aside_header = " to=user<|message|>"};
static const reasoning_format GEMMA_THOUGHT = {
    .open = "<|channel>thought", .close = "<channel|>", .forced_close = "\n<channel|>"};
static const reasoning_format MISTRAL_THINK = {
    .open = "[THINK]", .close = "[/THINK]", .forced_close = "[/THINK]"};
const reasoning_format THINK_TAGS = {
    .open = "<think>", .close = "</think>", .forced_close = "\n</think>\n\n", .gap = 2};

static const reasoning_format *const REASONING_FORMATS[] = {
    &HARMONY_CHANNELS, &MUSE_RECIPIENTS, &GEMMA_THOUGHT, &MISTRAL_THINK, &THINK_TAGS, NULL};

#define JSON_NAME "{~\"name\"~:~\""
#define JSON_ARGUMENTS "\"~,~\"arguments\"~:~"
#define LLAMA_NAME "{~(\"type\"~:~\"function\"~,~)\"name\"~:~\""
#define LLAMA_ARGUMENTS "\"~,~\"parameters\"~:~"
#define NEMO_END "(~,~\"id\"~:~\"#\")~}"
#define XML_END "</function>~</tool_call>"
#define TAGGED_RESULTS "<tool_response></tool_response>"
#define MISTRAL_RESULTS "[TOOL_RESULTS][TOOL_CONTENT][/TOOL_RESULTS]"
#define DEEPSEEK_CALLS "<｜tool▁calls▁begin｜>"
#define DEEPSEEK_CALL "~<｜tool▁call▁begin｜>"
#define DEEPSEEK_CALL_END "~<｜tool▁call▁end｜>"
#define DEEPSEEK_CALLS_END DEEPSEEK_CALL_END "~<｜tool▁calls▁end｜>"
#define DEEPSEEK_RESULTS \
    "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜><｜tool▁output▁end｜><｜tool▁outputs▁end｜>"
#define R1_NAME DEEPSEEK_CALL "function<｜tool▁sep｜>"
#define KIMI_NAME "~<|tool_call_begin|>~functions."
#define MUSE_END "</atem:invoke>~</atem:function_calls>"
#define HARMONY_BODY "( (<|constrain|>)json)<|message|>"

/* The first whose signs a template holds is its format. */
static const call_format CALL_FORMATS[] = {
    {.name = "harmony",
     .signs = {"<|channel|>commentary"},
     .forms = {{NULL, "to=functions.", "<|channel|>commentary" HARMONY_BODY, NULL, "", NULL},
               {NULL, "<|channel|>commentary to=functions.", HARMONY_BODY, NULL, "", NULL},
               {NULL, "<|channel|>analysis to=functions.", HARMONY_BODY, NULL, "", NULL}},
     .reasoning = &HARMONY_CHANNELS},
    {.name = "muse",
     .signs = {"<atem:invoke name="},
     .forms = {{NULL, "to=", "<|message|><atem:function_calls>~<atem:invoke name=\"",
                MUSE_END "<|eom|><|start|>assistant to=", MUSE_END, "\">\n"}},
     .arguments = {.before_key = "<atem:parameter name=\"",
                   .after_key = "\">",
                   .after_value = "</atem:parameter>\n"},
     .broken_close = "(</atem:parameter>~)",
     .reasoning = &MUSE_RECIPIENTS},
    {.name = "gemma4",
     .signs = {"<|tool_call>call:"},
     .results = "<|tool_response><tool_response|>",
     .forms = {{"<|tool_call>", "call:", "", "<tool_call|>~<|tool_call>call:", "<tool_call|>",
                NULL}},
     .arguments = {.quote = "<|\"|>"},
     .reasoning = &GEMMA_THOUGHT},
    {.name = "mistral",
     .signs = {"[TOOL_CALLS]", "[ARGS]"},
     .results = MISTRAL_RESULTS,
     .forms = {{"[TOOL_CALLS]", "", "([CALL_ID]#)[ARGS]", "[TOOL_CALLS]", "", NULL}},
     .reasoning = &MISTRAL_THINK},
    {.name = "mistral-nemo",
     .signs = {"[TOOL_CALLS]"},
     .results = MISTRAL_RESULTS,
     .forms = {{"[TOOL_CALLS]", "~[~" JSON_NAME, JSON_ARGUMENTS, NEMO_END "~,~" JSON_NAME,
                NEMO_END "~]", NULL}}},
    {.name = "granite3",
     .signs = {"<|tool_call|>"},
     /* The small models write the second, whatever their prompt asks for. */
     .forms = {{"<|tool_call|>", "~[~" JSON_NAME, JSON_ARGUMENTS, "~}~,~" JSON_NAME, "~}~]", NULL},
               {"<tool_call>", "~[~" JSON_NAME, JSON_ARGUMENTS, "~}~,~" JSON_NAME, "~}~]", NULL}}},
    {.name = "lfm2",
     .signs = {"List of tools: "},
     .results = "<|tool_response_start|><|tool_response_end|>",
     .forms = {{"<|tool_call_start|>", "~[~", "", "~,~", "~]~<|tool_call_end|>", NULL}},
     .arguments = {.is_python = true}},
    {.name = "nemotron",
     .signs = {"<TOOLCALL>"},
     .results = "<TOOL_RESPONSE></TOOL_RESPONSE>",
     .forms = {{"<TOOLCALL>", "~[~" JSON_NAME, JSON_ARGUMENTS, "~}~,~" JSON_NAME,
                "~}~]~</TOOLCALL>", NULL}}},
    {.name = "qwen-xml",
     .signs = {"<tool_call>", "<parameter="},
     .results = TAGGED_RESULTS,
     /* Qwen3-Coder often leaves out the outer tag. */
     .forms = {{"<tool_call>", "~<function=", ">\n", XML_END "~<tool_call>~<function=", XML_END,
                NULL},
               {"<function=", "", ">\n", "</function>(~</tool_call>)(~<tool_call>)~<function=",
                "</function>(~</tool_call>)", NULL}},
     .arguments = {.before_key = "<parameter=",
                   .after_key = ">\n",
                   .after_value = "\n</parameter>\n"},
     .broken_close = "(\n)(</parameter>~)"},
    {.name = "glm",
     .signs = {"<tool_call>", "</arg_key><arg_value>"},
     .results = TAGGED_RESULTS,
     .forms = {{"<tool_call>", "", "", "</tool_call>~<tool_call>", "</tool_call>", NULL}},
     .arguments = {.before_key = "<arg_key>",
                   .after_key = "</arg_key><arg_value>",
                   .after_value = "</arg_value>"},
     .broken_close = ""},
    {.name = "glm4.5",
     .signs = {"<tool_call>", "</arg_key>\n<arg_value>"},
     .results = TAGGED_RESULTS,
     .forms = {{"<tool_call>", "", "\n", "</tool_call>~<tool_call>", "</tool_call>", NULL}},
     .arguments = {.before_key = "<arg_key>",
                   .after_key = "</arg_key>\n<arg_value>",
                   .after_value = "</arg_value>\n"},
     .broken_close = "(</arg_value>)~"},
    /* DeepSeek's own templates print calls, but never tell the model of any tools. */
    {.name = "deepseek-r1",
     .signs = {DEEPSEEK_CALLS, "if tools", "```json"},
     .results = DEEPSEEK_RESULTS,
     .forms = {{DEEPSEEK_CALLS, R1_NAME, "\n```json\n", "~```" DEEPSEEK_CALL_END R1_NAME,
                "~```" DEEPSEEK_CALLS_END, NULL}}},
    {.name = "deepseek",
     .signs = {DEEPSEEK_CALLS, "if tools"},
     .results = DEEPSEEK_RESULTS,
     .forms = {{DEEPSEEK_CALLS, DEEPSEEK_CALL, "<｜tool▁sep｜>", DEEPSEEK_CALL_END DEEPSEEK_CALL,
                DEEPSEEK_CALLS_END, NULL}}},
    {.name = "kimi",
     .signs = {"<|tool_calls_section_begin|>"},
     .forms = {{"<|tool_calls_section_begin|>", KIMI_NAME, ":%~<|tool_call_argument_begin|>~",
                "~<|tool_call_end|>" KIMI_NAME, "~<|tool_call_end|>~<|tool_calls_section_end|>",
                NULL}}},
    {.name = "qwen",
     .signs = {"<tool_call>", "\"arguments\":"},
     .results = TAGGED_RESULTS,
     .forms = {{"<tool_call>", "~" JSON_NAME, JSON_ARGUMENTS,
                "~}~</tool_call>~<tool_call>~" JSON_NAME, "~}~</tool_call>", NULL}}},
    {.name = "llama3",
     .signs = {"<|start_header_id|>ipython", "\"parameters\": "},
     .forms = {{NULL, LLAMA_NAME, LLAMA_ARGUMENTS, NULL, "~}", NULL},
               {"<|python_tag|>", "~" LLAMA_NAME, LLAMA_ARGUMENTS, NULL, "~}", NULL}}},
};

static bool shows_calls(const char *source, const call_format *format) {
    for (size_t i = 0; i < COUNT_OF(format->signs); i++)
        if (format->signs[i] && !strstr(source, format->signs[i])) return false;
    return true;
}

/* `source` may be NULL. */
static reply_format detect(const char *source) {
    reply_format format = {0};
    for (size_t i = 0; source && !format.calls && i < COUNT_OF(CALL_FORMATS); i++)
        if (shows_calls(source, &CALL_FORMATS[i])) format.calls = &CALL_FORMATS[i];
    for (size_t i = 0; source && !format.reasoning && REASONING_FORMATS[i]; i++) {
        const reasoning_format *each = REASONING_FORMATS[i];
        /* Some templates only cut old reasoning off at its close. Harmony's close is Phi's too. */
        if (strstr(source, each->open) || (!each->next_message && strstr(source, each->close)))
            format.reasoning = each;
    }
    return format;
}

reply_format reply_format_of(const chat_templates *chat) {
    reply_format format = detect(chat->with_tools.source), usual = detect(chat->usual.source);
    if (!format.calls) format.calls = usual.calls;
    if (!format.reasoning) format.reasoning = usual.reasoning;
    if (chat->learned && !format.calls) format.calls = chat->learned->format.calls;
    if (chat->learned && !format.reasoning) format.reasoning = chat->learned->format.reasoning;
    if (chat->parsed_format) reply_format_override(&format, chat->parsed_format, NULL);
    return format;
}

lathe_status reply_format_override(reply_format *format, const char *name, lathe_error *error) {
    if (strcmp(name, "none") == 0) {
        *format = (reply_format){0};
        return LATHE_OK;
    }
    for (const call_format *each = CALL_FORMATS; each < CALL_FORMATS + COUNT_OF(CALL_FORMATS);
         each++) {
        if (strcmp(name, each->name) != 0) continue;
        format->calls = each;
        if (each->reasoning) format->reasoning = each->reasoning;
        return LATHE_OK;
    }
    buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(CALL_FORMATS); i++)
        buffer_printf(&names, "%s, ", CALL_FORMATS[i].name);
    error_set(error, LATHE_ERROR_ARGUMENT, "there is no reply format \"%.60s\"; choose %sor none",
              name, names.failed ? "" : names.data);
    buffer_free(&names);
    return LATHE_ERROR_ARGUMENT;
}

bool reply_format_is_reasoning_marker(const char *spelling, size_t length) {
    for (const reasoning_format *const *each = REASONING_FORMATS; length > 2 && *each; each++) {
        const char *markup[] = {(*each)->open, (*each)->close, (*each)->next_message,
                                (*each)->answer_header};
        for (size_t i = 0; i < COUNT_OF(markup); i++)
            if (markup[i] && memmem(markup[i], strlen(markup[i]), spelling, length)) return true;
    }
    return false;
}

static void visit_each(const char *const *patterns, size_t count, pattern_visitor *visit,
                       void *context) {
    for (size_t i = 0; i < count; i++) visit(context, patterns[i]);
}

void reply_format_visit(reply_format format, pattern_visitor *visit, void *context) {
    if (format.calls) {
        const grammar_style *style = &format.calls->arguments;
        const char *marks[] = {style->quote, style->before_key, style->after_key,
                               style->after_value};
        visit_each(marks, COUNT_OF(marks), visit, context);
    }
    for (int i = 0; i < call_form_count(format.calls); i++) {
        const call_form *f = &format.calls->forms[i];
        const char *patterns[] = {f->opener, f->head, f->middle, f->between, f->tail, f->echo};
        visit_each(patterns, COUNT_OF(patterns), visit, context);
    }
    const reasoning_format *r = format.reasoning;
    if (!r) return;
    const char *patterns[] = {r->open, r->close, r->next_message, r->answer_header,
                              r->aside_header};
    visit_each(patterns, COUNT_OF(patterns), visit, context);
}

void reply_formats_visit_all(pattern_visitor *visit, void *context) {
    for (size_t i = 0; i < COUNT_OF(CALL_FORMATS); i++) {
        reply_format_visit((reply_format){.calls = &CALL_FORMATS[i]}, visit, context);
        visit(context, CALL_FORMATS[i].results);
    }
    for (size_t i = 0; REASONING_FORMATS[i]; i++)
        reply_format_visit((reply_format){.reasoning = REASONING_FORMATS[i]}, visit, context);
}
