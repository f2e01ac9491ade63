/* The three ways in which Ollama runs a template: once over .Messages, once for each turn, or to
 * fill in the middle. */
#include "text/gotemplate/go_template.h"

#include "base/common.h"
#include "text/gotemplate/data.h"
#include "text/gotemplate/syntax.h"
#include "text/jinja/language.h"
#include "text/utf8.h"

typedef struct rendering {
    context *c;
    const go_tree *tree;
    value variables;
} rendering;

static go_member named(const char *name, go_value v) {
    return (go_member){text_of(name), .value = v};
}

/* Runs the template on `own`, three members in order of name, and the settings for reasoning. That
 * is on unless the caller says, if the template has a place for it. */
static void run_once(const rendering *r, const go_member own[3], const text *response,
                     const go_token *last) {
    context *c = r->c;
    value switched = go_data_member(c, r->variables, "enable_thinking");
    text level = go_data_text(c, r->variables, "reasoning_effort");
    bool is_set = switched.kind == VALUE_BOOLEAN || level.length || r->tree->traits.thinking_open;
    bool thinks =
        switched.kind == VALUE_BOOLEAN ? switched.integer : is_set && !text_is(level, "none");
    if (!thinks || !level.length) level = text_of(thinks ? "medium" : "");

    go_member members[7] = {named("IsThinkSet", go_bool(is_set)),
                            own[0],
                            named("Response", go_string(response ? *response : text_of(""))),
                            own[1],
                            named("Think", go_bool(thinks)),
                            named("ThinkLevel", go_string(level)),
                            own[2]};
    size_t count = COUNT_OF(members) - !own[2].name.bytes;
    go_execute(c, r->tree, (go_value){GO_MAP, .count = count, .members = members}, last);
}

/* ---- Templates with .System, .Prompt and .Response ---- */

typedef struct turn {
    text system, prompt, response;
} turn;

static turn empty_turn(void) { return (turn){text_of(""), text_of(""), text_of("")}; }

/* The last turn stops where the reply starts. A template that has no .Response ends with it. */
static void run_turn(const rendering *r, turn *t, bool is_last) {
    const go_member own[3] = {named("Prompt", go_string(t->prompt)),
                              named("System", go_string(t->system))};
    run_once(r, own, &t->response, is_last ? r->tree->response : NULL);
    if (!r->tree->traits.names_response) jinja_write(r->c, t->response);
    *t = empty_turn();
}

static void run_turns(const rendering *r, go_value messages) {
    turn t = empty_turn();
    for (size_t i = 0; i < messages.count; i++) {
        text role = go_field(r->c, messages.items[i], text_of("Role")).string;
        text content = go_field(r->c, messages.items[i], text_of("Content")).string;
        if (text_is(role, "system")) {
            if (t.prompt.length || t.response.length) run_turn(r, &t, false);
            t.system = content;
        } else if (text_is(role, "user")) {
            /* Ollama overwrites a prompt that got no reply; here it keeps its turn. */
            if (t.prompt.length || t.response.length) run_turn(r, &t, false);
            t.prompt = content;
        } else if (text_is(role, "assistant")) {
            t.response = content;
        }
    }
    run_turn(r, &t, true);
}

/* ---- The language ---- */

/* `slice` can cut a character. Each stray byte becomes U+FFFD, as on its way to Ollama's runner. */
static void mend_output(context *c) {
    if (!c->bytes.length || utf8_valid_length(c->bytes.data, c->bytes.length) == c->bytes.length)
        return;
    text output = jinja_end(c, 0);
    for (size_t at = 0; at < output.length;) {
        size_t start = at;
        if (go_next_character(output, &at) < 0)
            jinja_write_character(c, 0xFFFD, ORIGIN_USER);
        else
            jinja_write(c, text_part(output, start, at));
    }
}

static void render(context *c, const void *tree, dict *variables) {
    const rendering r = {c, tree, value_dict(variables)};
    value messages = go_data_member(c, r.variables, "messages");
    if (messages.kind == VALUE_NONE && is_given(go_data_member(c, r.variables, "suffix"))) {
        const go_member own[3] = {
            named("Prompt", go_string(go_data_text(c, r.variables, "prompt"))),
            named("Suffix", go_string(go_data_text(c, r.variables, "suffix")))};
        run_once(&r, own, NULL, NULL);
    } else if (r.tree->traits.names_messages) {
        const go_member own[3] = {
            named("Messages", go_data_messages(c, messages)),
            named("System", go_string(go_data_system(c, messages))),
            named("Tools", go_data_tools(c, go_data_member(c, r.variables, "tools")))};
        run_once(&r, own, NULL, NULL);
    } else {
        run_turns(&r, go_data_messages(c, messages));
    }
    mend_output(c);
}

static const void *parse(context *c, text source) {
    go_tree *tree = go_parse(c, go_tokenize(c, source));
    go_survey(c, tree);
    return tree;
}

static const template_language GO = {parse, render};

lathe_status go_template_compile(const char *source, size_t length, jinja_template **compiled,
                                 lathe_error *error) {
    return jinja_compile_in(&GO, source, length, compiled, error);
}

const go_template_traits *go_template_describe(const jinja_template *compiled) {
    const go_tree *tree = jinja_tree_in(&GO, compiled);
    return tree ? &tree->traits : NULL;
}
