/* What Ollama reads off a template's tree: the fields that it names, where its reply starts, and
 * the tags around its reasoning. */
#include <strings.h>

#include "text/gotemplate/syntax.h"

/* Where the walk stands. */
typedef struct place {
    go_tree *tree;
    const go_node *list; /* the first node of the innermost list */
    bool in_definition;
    bool in_messages; /* the innermost range is over .Messages */
    bool prints;      /* the pipeline is an action's, and not a condition */
} place;

static bool is_named(const go_token *field, const char *name) {
    return field->spelling.length == strlen(name) &&
           strncasecmp(field->spelling.bytes, name, strlen(name)) == 0;
}

static void note_tag(context *c, const go_node *node, const char **tag) {
    if (node->kind != GO_NODE_TEXT) return;
    size_t begin = jinja_begin(c);
    jinja_write(c, jinja_strip(c, node->token->spelling, NULL, SIDE_BOTH));
    *tag = jinja_end(c, begin).bytes;
}

static void note_thinking(context *c, const place *at) {
    const go_node *last = at->list;
    for (; last->next; last = last->next) jinja_spend(c, 1);
    note_tag(c, at->list, &at->tree->traits.thinking_open);
    note_tag(c, last, &at->tree->traits.thinking_close);
}

static void survey_fields(context *c, const place *at, const go_term *term) {
    go_template_traits *traits = &at->tree->traits;
    for (size_t i = 0; i < term->field_count; i++) {
        const go_token *field = &term->fields[i];
        traits->names_messages |= is_named(field, "Messages");
        traits->names_system |= is_named(field, "System");
        traits->names_response |= is_named(field, "Response");
        traits->names_tools |= is_named(field, "Tools");
        traits->names_calls |= is_named(field, "ToolCalls");
        traits->names_suffix |= is_named(field, "Suffix");
        if (term->kind != GO_TERM_DOT || at->in_definition) continue;
        if (at->prints && !at->tree->response && text_is(field->spelling, "Response"))
            at->tree->response = field;
        if (i == 0 && at->in_messages && text_is(field->spelling, "Thinking")) note_thinking(c, at);
    }
}

/* Returns whether it names .Messages. */
static bool survey_pipeline(context *c, const place *at, const go_pipeline *pipeline) {
    bool has_messages = false;
    for (const go_command *command = pipeline->commands; command; command = command->next) {
        for (const go_term *term = command->terms; term; term = term->next) {
            if (term->pipeline) has_messages |= survey_pipeline(c, at, term->pipeline);
            survey_fields(c, at, term);
            has_messages |= term->kind == GO_TERM_DOT && term->field_count &&
                            text_is(term->fields->spelling, "Messages");
        }
    }
    return has_messages;
}

static void survey_list(context *c, place at, const go_node *list) {
    at.list = list;
    for (const go_node *node = list; node; node = node->next) {
        at.prints = node->kind == GO_NODE_ACTION;
        bool has_messages = node->pipeline && survey_pipeline(c, &at, node->pipeline);
        place inside = at;
        if (node->kind == GO_NODE_RANGE) inside.in_messages = has_messages;
        survey_list(c, inside, node->body);
        survey_list(c, inside, node->otherwise);
    }
}

void go_survey(context *c, go_tree *tree) {
    survey_list(c, (place){.tree = tree}, tree->body);
    for (const go_definition *each = tree->definitions; each; each = each->next)
        survey_list(c, (place){.tree = tree, .in_definition = true}, each->body);
    go_template_traits *traits = &tree->traits;
    if (!traits->thinking_open || !*traits->thinking_open || !traits->thinking_close ||
        !*traits->thinking_close)
        traits->thinking_open = traits->thinking_close = NULL;
}
