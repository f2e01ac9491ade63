/* Expressions, from the tightest binding to the loosest. */
#include "base/common.h"
#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

static bool is_word(const token *t, const char *word) {
    return (t->kind == TOKEN_NAME || t->kind == TOKEN_SYMBOL) && text_is(t->spelling, word);
}

bool jinja_at(const parser *p, const char *word) { return is_word(p->token, word); }

bool jinja_accept(parser *p, const char *word) {
    if (!jinja_at(p, word)) return false;
    p->c->line = p->token++->line;
    return true;
}

void jinja_fail_expecting(parser *p, const char *wanted) {
    p->c->line = p->token->line;
    jinja_fail(p->c, "expected %s, found '%.*s'", wanted, TEXT_ARGUMENTS(p->token->spelling));
}

void jinja_expect(parser *p, const char *word) {
    if (jinja_accept(p, word)) return;
    size_t begin = jinja_begin(p->c);
    jinja_printf(p->c, ORIGIN_TEMPLATE, "'%s'", word);
    jinja_fail_expecting(p, jinja_end(p->c, begin).bytes);
}

text jinja_expect_name(parser *p) {
    if (p->token->kind != TOKEN_NAME) jinja_fail_expecting(p, "a name");
    return p->token++->spelling;
}

node *jinja_node(parser *p, node_kind kind) {
    node *n = jinja_allocate(p->c, 1, sizeof *n);
    n->kind = kind;
    n->line = p->c->line = p->token->line;
    return n;
}

static node *node_on(parser *p, node_kind kind, node *subject) {
    node *n = jinja_node(p, kind);
    n->subject = subject;
    return n;
}

static node *literal_node(parser *p, value literal) {
    node *n = jinja_node(p, NODE_LITERAL);
    n->literal = literal;
    return n;
}

static node *negated(parser *p, node *operand) {
    node *n = jinja_node(p, NODE_NOT);
    n->operand = operand;
    return n;
}

/* Whether a list between commas has another item before `closer`, which is consumed. */
static bool has_next_item(parser *p, const node *first, const char *closer) {
    if (first && !jinja_accept(p, ",")) {
        jinja_expect(p, closer);
        return false;
    }
    return !jinja_accept(p, closer);
}

node *jinja_parse_tuple(parser *p, node *(*parse_item)(parser *)) {
    node *first = parse_item(p);
    if (!jinja_at(p, ",")) return first;
    node *tuple = jinja_node(p, NODE_TUPLE), **end = append_node(&tuple->items, first);
    while (jinja_accept(p, ",") && p->token->kind != TOKEN_TAG_END && !jinja_at(p, ")") &&
           !jinja_at(p, "in"))
        end = append_node(end, parse_item(p));
    return tuple;
}

static node *parse_name(parser *p) {
    if (jinja_accept(p, "true") || jinja_accept(p, "True"))
        return literal_node(p, value_boolean(true));
    if (jinja_accept(p, "false") || jinja_accept(p, "False"))
        return literal_node(p, value_boolean(false));
    if (jinja_accept(p, "none") || jinja_accept(p, "None")) return literal_node(p, value_none());
    if (jinja_at(p, "caller")) p->uses |= USES_CALLER;
    if (jinja_at(p, "varargs")) p->uses |= USES_VARARGS;
    if (jinja_at(p, "kwargs")) p->uses |= USES_KWARGS;
    node *n = jinja_node(p, NODE_NAME);
    n->name = jinja_expect_name(p);
    return n;
}

static node *parse_literal(parser *p) {
    node *n = literal_node(p, p->token->literal);
    p->token++;
    if (n->literal.kind != VALUE_STRING) return n;
    /* Neighbouring strings join. The result has no room, since renderings share it. */
    size_t begin = jinja_begin(p->c);
    jinja_write(p->c, n->literal.string);
    for (; p->token->literal.kind == VALUE_STRING; p->token++)
        jinja_write(p->c, p->token->literal.string);
    n->literal.string = jinja_end(p->c, begin);
    return n;
}

static node *parse_collection(parser *p, node_kind kind, const char *closer) {
    node *n = jinja_node(p, kind), **end = &n->items;
    while (has_next_item(p, n->items, closer)) {
        end = append_node(end, jinja_parse_expression(p));
        if (kind != NODE_DICT) continue;
        jinja_expect(p, ":");
        end = append_node(end, jinja_parse_expression(p));
    }
    return n;
}

node *jinja_parse_primary(parser *p) {
    if (p->token->kind == TOKEN_NAME) return parse_name(p);
    if (p->token->kind == TOKEN_LITERAL) return parse_literal(p);
    if (jinja_accept(p, "[")) return parse_collection(p, NODE_LIST, "]");
    if (jinja_accept(p, "{")) return parse_collection(p, NODE_DICT, "}");
    if (!jinja_accept(p, "(")) jinja_fail_expecting(p, "an expression");
    node *inner =
        jinja_at(p, ")") ? jinja_node(p, NODE_TUPLE) : jinja_parse_tuple(p, jinja_parse_expression);
    jinja_expect(p, ")");
    return inner;
}

static node *parse_argument(parser *p) {
    node *n;
    if (jinja_accept(p, "*")) {
        n = jinja_node(p, NODE_SPREAD);
    } else if (jinja_accept(p, "**")) {
        n = jinja_node(p, NODE_SPREAD_KEYWORDS);
    } else if (p->token->kind == TOKEN_NAME && is_word(p->token + 1, "=")) {
        n = jinja_node(p, NODE_KEYWORD);
        n->name = jinja_expect_name(p);
        jinja_expect(p, "=");
    } else {
        return jinja_parse_expression(p);
    }
    n->operand = jinja_parse_expression(p);
    return n;
}

/* Starts after the opening bracket. */
static node *with_arguments(parser *p, node *n) {
    for (node **end = &n->items; has_next_item(p, n->items, ")");)
        end = append_node(end, parse_argument(p));
    return n;
}

static node *parse_slice_bound(parser *p) {
    if (jinja_at(p, ":") || jinja_at(p, "]")) return literal_node(p, value_none());
    return jinja_parse_tuple(p, jinja_parse_expression);
}

static node *parse_subscript(parser *p, node *subject) {
    node *n = node_on(p, NODE_ITEM, subject);
    n->operand = parse_slice_bound(p);
    if (jinja_accept(p, ":")) {
        n->kind = NODE_SLICE;
        node **end = append_node(append_node(&n->items, n->operand), parse_slice_bound(p));
        jinja_accept(p, ":");
        append_node(end, parse_slice_bound(p));
    }
    jinja_expect(p, "]");
    return n;
}

static node *parse_dotted(parser *p, node *subject) {
    bool is_index = p->token->literal.kind == VALUE_INTEGER;
    node *n = node_on(p, is_index ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (is_index)
        n->operand = parse_literal(p);
    else
        n->name = jinja_expect_name(p);
    return n;
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (jinja_accept(p, "."))
            n = parse_dotted(p, n);
        else if (jinja_accept(p, "["))
            n = parse_subscript(p, n);
        else if (jinja_accept(p, "("))
            n = with_arguments(p, node_on(p, NODE_CALL, n));
        else
            return n;
    }
}

node *jinja_parse_filters(parser *p, node *subject) {
    do {
        subject = node_on(p, NODE_FILTER, subject);
        subject->name = jinja_expect_name(p);
        subject->builtin = jinja_find_filter(subject->name);
        if (jinja_accept(p, "(")) with_arguments(p, subject);
    } while (jinja_accept(p, "|"));
    return subject;
}

/* A test may take one argument without brackets: `x is divisibleby 3`. */
static bool at_bare_argument(const parser *p) {
    if (p->token->kind == TOKEN_NAME)
        return !jinja_at(p, "else") && !jinja_at(p, "or") && !jinja_at(p, "and");
    return p->token->kind == TOKEN_LITERAL || jinja_at(p, "[") || jinja_at(p, "{");
}

static node *parse_test(parser *p, node *subject) {
    bool is_negated = jinja_accept(p, "not");
    node *n = node_on(p, NODE_TEST, subject);
    n->name = jinja_expect_name(p);
    n->builtin = jinja_find_builtin(jinja_tests, n->name);
    if (jinja_accept(p, "("))
        with_arguments(p, n);
    else if (at_bare_argument(p))
        n->items = parse_postfix(p, jinja_parse_primary(p));
    return is_negated ? negated(p, n) : n;
}

static node *parse_signed(parser *p) {
    bool is_minus = jinja_accept(p, "-");
    if (!is_minus && !jinja_accept(p, "+")) return parse_postfix(p, jinja_parse_primary(p));
    node *n = jinja_node(p, NODE_SIGN);
    n->op = is_minus ? OP_SUBTRACT : OP_ADD;
    jinja_enter(p->c);
    n->operand = parse_signed(p);
    jinja_leave(p->c);
    return n;
}

static node *parse_filtered(parser *p) {
    for (node *n = parse_signed(p);;) {
        if (jinja_accept(p, "|"))
            n = jinja_parse_filters(p, n);
        else if (jinja_accept(p, "is"))
            n = parse_test(p, n);
        else if (jinja_accept(p, "("))
            n = with_arguments(p, node_on(p, NODE_CALL, n));
        else
            return n;
    }
}

enum { LEVEL_COMPARISON, LEVEL_SUM, LEVEL_CONCATENATION, LEVEL_PRODUCT, LEVEL_POWER };

static bool accept_operator(parser *p, int level, operation *op) {
    static const struct {
        const char *word;
        int level;
        operation op;
    } OPERATORS[] = {
        {"==", LEVEL_COMPARISON, OP_EQUAL},
        {"!=", LEVEL_COMPARISON, OP_NOT_EQUAL},
        {"<", LEVEL_COMPARISON, OP_LESS},
        {"<=", LEVEL_COMPARISON, OP_LESS_EQUAL},
        {">", LEVEL_COMPARISON, OP_GREATER},
        {">=", LEVEL_COMPARISON, OP_GREATER_EQUAL},
        {"in", LEVEL_COMPARISON, OP_IN},
        {"not", LEVEL_COMPARISON, OP_NOT_IN},
        {"+", LEVEL_SUM, OP_ADD},
        {"-", LEVEL_SUM, OP_SUBTRACT},
        {"~", LEVEL_CONCATENATION, OP_CONCATENATE},
        {"*", LEVEL_PRODUCT, OP_MULTIPLY},
        {"/", LEVEL_PRODUCT, OP_DIVIDE},
        {"//", LEVEL_PRODUCT, OP_FLOOR_DIVIDE},
        {"%", LEVEL_PRODUCT, OP_MODULO},
        {"**", LEVEL_POWER, OP_POWER},
    };
    for (size_t i = 0; i < COUNT_OF(OPERATORS); i++) {
        if (OPERATORS[i].level != level || !jinja_accept(p, OPERATORS[i].word)) continue;
        *op = OPERATORS[i].op;
        if (*op == OP_NOT_IN) jinja_expect(p, "in");
        return true;
    }
    return false;
}

static node *parse_binary(parser *p, int level) {
    if (level > LEVEL_POWER) return parse_filtered(p);
    node *n = parse_binary(p, level + 1);
    for (operation op; accept_operator(p, level, &op);) {
        n = node_on(p, NODE_BINARY, n);
        n->op = op;
        n->operand = parse_binary(p, level + 1);
    }
    return n;
}

static node *parse_comparison(parser *p) {
    node *subject = parse_binary(p, LEVEL_SUM), *links = NULL, **end = &links;
    for (operation op; accept_operator(p, LEVEL_COMPARISON, &op);) {
        node *link = jinja_node(p, NODE_BINARY);
        link->op = op;
        link->operand = parse_binary(p, LEVEL_SUM);
        end = append_node(end, link);
    }
    if (!links) return subject;
    node *n = node_on(p, NODE_COMPARISON, subject);
    n->items = links;
    return n;
}

static node *parse_not(parser *p) {
    jinja_enter(p->c);
    node *n = jinja_accept(p, "not") ? negated(p, parse_not(p)) : parse_comparison(p);
    jinja_leave(p->c);
    return n;
}

static node *parse_logical(parser *p, const char *word, node_kind kind,
                           node *(*parse_operand)(parser *)) {
    node *n = parse_operand(p);
    while (jinja_accept(p, word)) {
        n = node_on(p, kind, n);
        n->operand = parse_operand(p);
    }
    return n;
}

static node *parse_and(parser *p) { return parse_logical(p, "and", NODE_AND, parse_not); }
node *jinja_parse_or(parser *p) { return parse_logical(p, "or", NODE_OR, parse_and); }

node *jinja_parse_expression(parser *p) {
    jinja_enter(p->c);
    node *n = jinja_parse_or(p);
    while (jinja_accept(p, "if")) {
        n = node_on(p, NODE_CONDITIONAL, n);
        n->condition = jinja_parse_or(p);
        if (jinja_accept(p, "else")) n->otherwise = jinja_parse_expression(p);
    }
    jinja_leave(p->c);
    return n;
}
