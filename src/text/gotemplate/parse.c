/* A Go template's tokens to its tree. */
#include "text/gotemplate/syntax.h"

typedef struct declared {
    text name;
    const struct declared *outer;
} declared;

typedef struct parser {
    context *c;
    const go_token *next;
    go_tree *tree;
    const declared *variables;
    bool in_range, in_block;
} parser;

static const go_token *advance(parser *p) {
    p->c->line = p->next->line;
    return p->next->kind == GO_TOKEN_END ? p->next : p->next++;
}

static _Noreturn void fail_unexpected(parser *p) {
    const go_token *token = advance(p);
    jinja_fail(p->c, "unexpected \"%s%.*s\"", token->kind == GO_TOKEN_FIELD ? "." : "",
               TEXT_ARGUMENTS(token->spelling));
}

/* A keyword or a sign. */
static bool is(const go_token *token, const char *spelling) {
    return (token->kind == GO_TOKEN_WORD || token->kind == GO_TOKEN_SIGN) &&
           text_is(token->spelling, spelling);
}

static bool take(parser *p, const char *spelling) { return is(p->next, spelling) && advance(p); }

static bool at_action(const parser *p, const char *keyword) {
    return p->next->kind == GO_TOKEN_OPEN && is(p->next + 1, keyword);
}

static bool take_action(parser *p, const char *keyword) {
    return at_action(p, keyword) && advance(p) && advance(p);
}

static void close_action(parser *p) {
    if (p->next->kind != GO_TOKEN_CLOSE) fail_unexpected(p);
    advance(p);
}

/* ---- Pipelines ---- */

static const go_pipeline *parse_pipeline(parser *p, bool is_range);

static void require_declared(parser *p, text name) {
    for (const declared *each = p->variables; each; each = each->outer)
        if (go_compare_texts(p->c, each->name, name) == 0) return;
    if (!text_is(name, "$")) jinja_fail(p->c, "undefined variable %.*s", TEXT_ARGUMENTS(name));
}

static void parse_operand(parser *p, go_term *term) {
    const go_token *token = p->next;
    if (token->kind == GO_TOKEN_CONSTANT) {
        term->kind = GO_TERM_CONSTANT;
        advance(p);
    } else if (token->kind == GO_TOKEN_FIELD || take(p, ".")) {
        term->kind = GO_TERM_DOT;
    } else if (token->kind == GO_TOKEN_VARIABLE) {
        term->kind = GO_TERM_VARIABLE;
        require_declared(p, advance(p)->spelling);
    } else if (token->kind == GO_TOKEN_WORD) {
        term->kind = GO_TERM_FUNCTION;
        term->function = go_find_function(advance(p)->spelling);
        if (!term->function)
            jinja_fail(p->c, "there is no function \"%.*s\"", TEXT_ARGUMENTS(token->spelling));
    } else if (take(p, "(")) {
        term->kind = GO_TERM_PIPELINE;
        term->pipeline = parse_pipeline(p, false);
        if (!take(p, ")")) jinja_fail(p->c, "a parenthesis is not closed");
    } else {
        fail_unexpected(p);
    }
}

static go_term *parse_term(parser *p) {
    go_term *term = jinja_allocate(p->c, 1, sizeof *term);
    term->token = p->next;
    parse_operand(p, term);
    if (term->kind == GO_TERM_CONSTANT || is(term->token, ".")) return term;
    term->fields = p->next;
    while (p->next->kind == GO_TOKEN_FIELD && (p->next == term->token || !p->next->follows_space)) {
        advance(p);
        term->field_count++;
    }
    return term;
}

static bool ends_pipeline(const go_token *token) {
    return token->kind == GO_TOKEN_CLOSE || is(token, ")");
}

static go_command *parse_command(parser *p) {
    go_command *command = jinja_allocate(p->c, 1, sizeof *command);
    for (const go_term **link = &command->terms;;) {
        go_term *term = parse_term(p);
        *link = term;
        link = &term->next;
        if (ends_pipeline(p->next) || take(p, "|")) return command;
        if (!p->next->follows_space) fail_unexpected(p);
    }
}

static void parse_declaration(parser *p, go_pipeline *pipeline, bool is_range) {
    const go_token *first = p->next;
    if (first->kind != GO_TOKEN_VARIABLE) return;
    bool is_pair = is_range && is(first + 1, ",") && first[2].kind == GO_TOKEN_VARIABLE;
    const go_token *sign = first + (is_pair ? 3 : 1);
    if (!is(sign, ":=") && !is(sign, "=")) return;
    pipeline->assigns = is(sign, "=");
    for (const go_token *variable = first; variable < sign; variable += 2) {
        pipeline->variables[pipeline->variable_count++] = variable;
        declared *added = jinja_allocate(p->c, 1, sizeof *added);
        *added = (declared){variable->spelling, p->variables};
        p->variables = added;
    }
    p->next = sign + 1;
}

static const go_pipeline *parse_pipeline(parser *p, bool is_range) {
    jinja_enter(p->c);
    go_pipeline *pipeline = jinja_allocate(p->c, 1, sizeof *pipeline);
    parse_declaration(p, pipeline, is_range);
    if (ends_pipeline(p->next)) jinja_fail(p->c, "a value is missing");
    go_command *last = parse_command(p);
    pipeline->commands = last;
    while (!ends_pipeline(p->next)) {
        if (p->next->kind == GO_TOKEN_CONSTANT || is(p->next, "."))
            jinja_fail(p->c, "only a function can follow a |");
        go_command *command = parse_command(p);
        last->next = command;
        last = command;
    }
    jinja_leave(p->c);
    return pipeline;
}

/* ---- Statements ---- */

static const go_node *parse_list(parser *p);

static void parse_end(parser *p, const go_token *opener) {
    if (p->next->kind == GO_TOKEN_END) {
        p->c->line = opener->line;
        jinja_fail(p->c, "this %.*s has no {{ end }}", TEXT_ARGUMENTS(opener->spelling));
    }
    advance(p);
    if (!take(p, "end")) fail_unexpected(p);
    close_action(p);
}

/* From its keyword on. `{{ else if }}` is an `if` in the else branch, and shares the one end. */
static go_node *parse_control(parser *p, go_node_kind kind) {
    jinja_enter(p->c);
    const parser outer = *p;
    go_node *node = jinja_allocate(p->c, 1, sizeof *node);
    *node = (go_node){.kind = kind, .token = advance(p)};
    node->pipeline = parse_pipeline(p, kind == GO_NODE_RANGE);
    close_action(p);
    p->in_block = true;
    p->in_range |= kind == GO_NODE_RANGE;
    node->body = parse_list(p);
    p->in_range = outer.in_range;
    bool has_else = take_action(p, "else");
    if (has_else && kind != GO_NODE_RANGE && is(p->next, kind == GO_NODE_IF ? "if" : "with")) {
        node->otherwise = parse_control(p, kind);
    } else {
        if (has_else) close_action(p);
        if (has_else) node->otherwise = parse_list(p);
        parse_end(p, node->token);
    }
    p->variables = outer.variables;
    p->in_block = outer.in_block;
    jinja_leave(p->c);
    return node;
}

static text parse_name(parser *p) {
    if (p->next->kind != GO_TOKEN_CONSTANT || p->next->constant.kind != GO_STRING)
        fail_unexpected(p);
    return advance(p)->constant.string;
}

go_definition *go_find_definition(context *c, const go_tree *tree, text name) {
    go_definition *each = tree->definitions;
    while (each && go_compare_texts(c, each->name, name) != 0) each = each->next;
    return each;
}

static bool is_blank(context *c, const go_node *node) {
    for (; node && node->kind == GO_NODE_TEXT; node = node->next)
        if (jinja_strip(c, node->token->spelling, NULL, SIDE_BOTH).length) return false;
    return !node;
}

/* The body of a `define` or a `block`, which sees none of the variables around it. */
static void parse_definition(parser *p, const go_token *keyword, text name) {
    jinja_enter(p->c);
    parser inner = {.c = p->c, .next = p->next, .tree = p->tree, .in_block = true};
    const go_node *body = parse_list(&inner);
    parse_end(&inner, keyword);
    p->next = inner.next;
    go_definition *known = go_find_definition(p->c, p->tree, name);
    if (!known) {
        known = jinja_allocate(p->c, 1, sizeof *known);
        *known = (go_definition){.name = name, .next = p->tree->definitions};
        p->tree->definitions = known;
    }
    if (is_blank(p->c, known->body))
        known->body = body;
    else if (!is_blank(p->c, body))
        jinja_fail(p->c, "the template \"%.*s\" is defined twice", TEXT_ARGUMENTS(name));
    jinja_leave(p->c);
}

/* After its {{. NULL for a definition. */
static go_node *parse_action(parser *p) {
    const go_token *first = p->next;
    if (is(first, "if")) return parse_control(p, GO_NODE_IF);
    if (is(first, "with")) return parse_control(p, GO_NODE_WITH);
    if (is(first, "range")) return parse_control(p, GO_NODE_RANGE);
    go_node *node = jinja_allocate(p->c, 1, sizeof *node);
    *node = (go_node){.kind = GO_NODE_ACTION, .token = first};
    if (take(p, "break") || take(p, "continue")) {
        if (!p->in_range)
            jinja_fail(p->c, "%.*s is outside a range", TEXT_ARGUMENTS(first->spelling));
        node->kind = is(first, "break") ? GO_NODE_BREAK : GO_NODE_CONTINUE;
    } else if (take(p, "define")) {
        if (p->in_block) jinja_fail(p->c, "define is inside another block");
        node->name = parse_name(p);
    } else if (take(p, "template") || take(p, "block")) {
        node->kind = GO_NODE_TEMPLATE;
        node->name = parse_name(p);
        if (p->next->kind != GO_TOKEN_CLOSE || is(first, "block"))
            node->pipeline = parse_pipeline(p, false);
    } else {
        node->pipeline = parse_pipeline(p, false);
    }
    close_action(p);
    if (is(first, "define") || is(first, "block")) parse_definition(p, first, node->name);
    return is(first, "define") ? NULL : node;
}

/* Up to an else, an end, or the source's end. */
static const go_node *parse_list(parser *p) {
    const go_node *first = NULL, **link = &first;
    while (p->next->kind != GO_TOKEN_END && !at_action(p, "end") && !at_action(p, "else")) {
        const go_token *token = advance(p);
        go_node *node;
        if (token->kind == GO_TOKEN_TEXT) {
            node = jinja_allocate(p->c, 1, sizeof *node);
            *node = (go_node){.kind = GO_NODE_TEXT, .token = token};
        } else {
            node = parse_action(p);
        }
        if (!node) continue;
        *link = node;
        link = &node->next;
    }
    return first;
}

go_tree *go_parse(context *c, const go_token *tokens) {
    parser p = {.c = c, .next = tokens, .tree = jinja_allocate(c, 1, sizeof(go_tree))};
    p.tree->body = parse_list(&p);
    if (advance(&p)->kind != GO_TOKEN_END) fail_unexpected(&p);
    return p.tree;
}
