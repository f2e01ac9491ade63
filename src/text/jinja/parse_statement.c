/* Statements. Each function starts after its tag's name and stops before its last closer. */
#include "base/common.h"
#include "text/jinja/parser.h"

static node *parse_statements(parser *p);

static void expect_tag_end(parser *p) {
    if (p->token->kind != TOKEN_TAG_END) jinja_fail_expecting(p, "the end of the tag");
    p->token++;
}

/* Stops at the name of the tag that ends or continues the block that `owner` opened. */
static node *parse_body(parser *p, const node *owner) {
    jinja_accept(p, ":");
    expect_tag_end(p);
    node *body = parse_statements(p);
    if (p->token->kind == TOKEN_END) {
        p->c->line = owner->line;
        jinja_fail(p->c, "this block is never closed");
    }
    return body;
}

static node *with_body(parser *p, node *n, const char *end_tag) {
    n->body = parse_body(p, n);
    jinja_expect(p, end_tag);
    return n;
}

static void check_target(parser *p, const node *target) {
    if (target->kind == NODE_NAME) return;
    if (target->kind != NODE_TUPLE) jinja_fail(p->c, "only names can be assigned to");
    for (const node *item = target->items; item; item = item->next) check_target(p, item);
}

static node *parse_target(parser *p) {
    node *target = jinja_parse_primary(p);
    check_target(p, target);
    return target;
}

static node *parse_set_target(parser *p) {
    node *target = parse_target(p);
    if (target->kind != NODE_NAME || !jinja_accept(p, ".")) return target;
    node *attribute = jinja_node(p, NODE_ATTRIBUTE);
    attribute->subject = target;
    attribute->name = jinja_expect_name(p);
    return attribute;
}

static node *parse_if(parser *p) {
    node *n = jinja_node(p, NODE_IF), **end = &n->items;
    do {
        node *branch = jinja_node(p, NODE_IF);
        branch->condition = jinja_parse_tuple(p, jinja_parse_or);
        branch->body = parse_body(p, n);
        end = append_node(end, branch);
    } while (jinja_accept(p, "elif"));
    if (jinja_accept(p, "else")) n->otherwise = parse_body(p, n);
    jinja_expect(p, "endif");
    return n;
}

static node *parse_for(parser *p) {
    node *n = jinja_node(p, NODE_FOR);
    n->subject = jinja_parse_tuple(p, parse_target);
    jinja_expect(p, "in");
    n->operand = jinja_parse_tuple(p, jinja_parse_or);
    if (jinja_accept(p, "if")) n->condition = jinja_parse_expression(p);
    n->is_recursive = jinja_accept(p, "recursive");
    bool was_in_loop = p->in_loop;
    p->in_loop = true;
    n->body = parse_body(p, n);
    p->in_loop = was_in_loop;
    if (jinja_accept(p, "else")) n->otherwise = parse_body(p, n);
    jinja_expect(p, "endfor");
    return n;
}

static node *parse_set(parser *p) {
    node *n = jinja_node(p, NODE_SET);
    n->subject = jinja_parse_tuple(p, parse_set_target);
    if (jinja_accept(p, "=")) {
        n->operand = jinja_parse_tuple(p, jinja_parse_expression);
        return n;
    }
    n->kind = NODE_SET_BLOCK;
    if (jinja_accept(p, "|")) n->operand = jinja_parse_filters(p, NULL);
    return with_body(p, n, "endset");
}

static node *parse_filter_block(parser *p) {
    node *n = jinja_node(p, NODE_FILTER_BLOCK);
    n->operand = jinja_parse_filters(p, NULL);
    return with_body(p, n, "endfilter");
}

static void parse_parameters(parser *p, node *macro) {
    jinja_expect(p, "(");
    for (node **end = &macro->items; !jinja_accept(p, ")");) {
        if (macro->items) jinja_expect(p, ",");
        node *parameter = jinja_node(p, NODE_KEYWORD);
        parameter->name = jinja_expect_name(p);
        if (jinja_accept(p, "=")) parameter->operand = jinja_parse_expression(p);
        end = append_node(end, parameter);
    }
}

static node *with_macro_body(parser *p, node *n, const char *end_tag) {
    parser outer = *p;
    p->uses = 0;
    p->in_loop = false;
    with_body(p, n, end_tag);
    n->uses = p->uses;
    p->uses |= outer.uses;
    p->in_loop = outer.in_loop;
    return n;
}

static node *parse_macro(parser *p) {
    node *n = jinja_node(p, NODE_MACRO);
    n->name = jinja_expect_name(p);
    parse_parameters(p, n);
    return with_macro_body(p, n, "endmacro");
}

static node *parse_call_block(parser *p) {
    node *n = jinja_node(p, NODE_CALL_BLOCK);
    n->name = text_of("caller");
    if (jinja_at(p, "(")) parse_parameters(p, n);
    n->operand = jinja_parse_expression(p);
    if (n->operand->kind != NODE_CALL) jinja_fail(p->c, "'call' must be followed by a call");
    return with_macro_body(p, n, "endcall");
}

static node *parse_with(parser *p) {
    node *n = jinja_node(p, NODE_WITH);
    for (node **end = &n->items; p->token->kind != TOKEN_TAG_END;) {
        if (n->items) jinja_expect(p, ",");
        node *assignment = jinja_node(p, NODE_SET);
        assignment->subject = jinja_parse_tuple(p, parse_target);
        jinja_expect(p, "=");
        assignment->operand = jinja_parse_expression(p);
        end = append_node(end, assignment);
    }
    return with_body(p, n, "endwith");
}

/* It marks the assistant's text for training, so here it is only a scope. */
static node *parse_generation(parser *p) {
    return with_body(p, jinja_node(p, NODE_WITH), "endgeneration");
}

/* With no other template to override it, a named block is only a scope too. */
static node *parse_named_block(parser *p) {
    jinja_expect_name(p);
    jinja_accept(p, "scoped");
    node *n = with_body(p, jinja_node(p, NODE_WITH), "endblock");
    if (p->token->kind == TOKEN_NAME) p->token++;
    return n;
}

static node *parse_output(parser *p) {
    node *n = jinja_node(p, NODE_OUTPUT);
    n->operand = jinja_parse_tuple(p, jinja_parse_expression);
    return n;
}

static node *parse_loop_control(parser *p) {
    bool is_break = text_is(p->token[-1].spelling, "break");
    if (!p->in_loop) jinja_fail(p->c, "'%s' is outside a loop", is_break ? "break" : "continue");
    return jinja_node(p, is_break ? NODE_BREAK : NODE_CONTINUE);
}

static _Noreturn void fail_tag(parser *p) {
    p->c->line = p->token->line;
    jinja_fail(p->c, "unknown or misplaced tag '%.*s'", TEXT_ARGUMENTS(p->token->spelling));
}

static node *parse_tag(parser *p) {
    static const struct {
        const char *name;
        node *(*parse)(parser *);
    } TAGS[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"generation", parse_generation},
        {"block", parse_named_block},
        {"print", parse_output},
        {"break", parse_loop_control},
        {"continue", parse_loop_control},
    };
    for (size_t i = 0; i < COUNT_OF(TAGS); i++)
        if (jinja_accept(p, TAGS[i].name)) return TAGS[i].parse(p);
    fail_tag(p);
}

static node *parse_text(parser *p) {
    node *n = jinja_node(p, NODE_OUTPUT);
    n->operand = jinja_node(p, NODE_LITERAL);
    n->operand->literal = value_string(p->token++->spelling);
    return n;
}

static bool at_block_boundary(const parser *p) {
    text name = p->token->spelling;
    return jinja_at(p, "else") || jinja_at(p, "elif") ||
           (name.length > 3 && text_is(text_part(name, 0, 3), "end"));
}

static node *parse_statements(parser *p) {
    jinja_enter(p->c);
    node *first = NULL;
    for (node **end = &first; p->token->kind != TOKEN_END;) {
        if (p->token->kind == TOKEN_TEXT) {
            end = append_node(end, parse_text(p));
            continue;
        }
        bool is_output = p->token++->kind == TOKEN_OUTPUT_BEGIN;
        if (!is_output && at_block_boundary(p)) break;
        end = append_node(end, is_output ? parse_output(p) : parse_tag(p));
        expect_tag_end(p);
    }
    jinja_leave(p->c);
    return first;
}

const node *jinja_parse(context *c, const token *tokens) {
    parser p = {.c = c, .token = tokens};
    const node *first = parse_statements(&p);
    if (p.token->kind != TOKEN_END) fail_tag(&p);
    return first;
}
