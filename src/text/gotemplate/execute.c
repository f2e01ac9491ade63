/* Running a Go template's tree. */
#include "text/gotemplate/syntax.h"

typedef struct binding {
    text name;
    go_value value;
    struct binding *outer;
} binding;

/* One call of a template. */
typedef struct frame {
    context *c;
    const go_tree *tree;
    binding *variables;
    const go_token *last; /* whatever follows it is cut off; or NULL */
} frame;

typedef enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static bool is_cut(const frame *f, const go_token *token) { return f->last && token > f->last; }

/* ---- Variables ---- */

static binding *find_variable(const frame *f, text name) {
    for (binding *each = f->variables; each; each = each->outer)
        if (go_compare_texts(f->c, each->name, name) == 0) return each;
    jinja_fail(f->c, "undefined variable %.*s", TEXT_ARGUMENTS(name));
}

static void declare(frame *f, text name, go_value v) {
    binding *added = jinja_allocate(f->c, 1, sizeof *added);
    *added = (binding){name, v, f->variables};
    f->variables = added;
}

static void assign(frame *f, text name, go_value v) {
    find_variable(f, name)->value = v;
    /* Only a string can have been made in this pass of a range. */
    if (v.kind == GO_STRING) jinja_pin(f->c);
}

/* ---- Pipelines ---- */

static go_value evaluate_pipeline(frame *f, go_value dot, const go_pipeline *pipeline);
static go_value evaluate_term(frame *f, go_value dot, const go_term *term);

/* `piped` is the last argument, or NULL. */
static go_value call_function(frame *f, go_value dot, const go_function *function,
                              const go_term *terms, const go_value *piped) {
    size_t written = 0;
    for (const go_term *term = terms; term && !is_cut(f, term->token); term = term->next) written++;
    size_t count = written + (piped != NULL);
    jinja_spend(f->c, (int64_t)count);
    if (count < function->fewest || count > function->most)
        jinja_fail(f->c, "%s cannot take %zu arguments", function->name, count);
    go_value few[4] = {0};
    go_value *arguments = count <= 4 ? few : jinja_allocate(f->c, count, sizeof *arguments);
    bool decides = strcmp(function->name, "or") == 0;
    for (size_t i = 0; i < written; i++, terms = terms->next) {
        arguments[i] = evaluate_term(f, dot, terms);
        if (!function->call && go_is_true(arguments[i]) == decides) return arguments[i];
    }
    if (piped) arguments[written] = *piped;
    return function->call ? function->call(f->c, arguments, count) : arguments[count - 1];
}

static go_value evaluate_term(frame *f, go_value dot, const go_term *term) {
    jinja_enter(f->c);
    go_value v = dot;
    switch (term->kind) {
    case GO_TERM_DOT: break;
    case GO_TERM_CONSTANT: v = term->token->constant; break;
    case GO_TERM_VARIABLE: v = find_variable(f, term->token->spelling)->value; break;
    case GO_TERM_FUNCTION: v = call_function(f, dot, term->function, NULL, NULL); break;
    case GO_TERM_PIPELINE: v = evaluate_pipeline(f, dot, term->pipeline); break;
    }
    jinja_spend(f->c, (int64_t)term->field_count);
    for (size_t i = 0; i < term->field_count; i++) v = go_field(f->c, v, term->fields[i].spelling);
    jinja_leave(f->c);
    return v;
}

static go_value evaluate_command(frame *f, go_value dot, const go_term *first,
                                 const go_value *piped) {
    if (first->kind == GO_TERM_FUNCTION && !first->field_count)
        return call_function(f, dot, first->function, first->next, piped);
    if (piped || (first->next && !is_cut(f, first->next->token)))
        jinja_fail(f->c, "%.*s is not a function, so it takes no arguments",
                   TEXT_ARGUMENTS(first->token->spelling));
    if (first->kind == GO_TERM_CONSTANT && first->token->constant.kind == GO_NIL)
        jinja_fail(f->c, "nil is not a command");
    return evaluate_term(f, dot, first);
}

static go_value evaluate_pipeline(frame *f, go_value dot, const go_pipeline *pipeline) {
    jinja_enter(f->c);
    go_value v = {0};
    for (const go_command *command = pipeline->commands; command; command = command->next) {
        v = evaluate_command(f, dot, command->terms, command == pipeline->commands ? NULL : &v);
        if (v.kind == GO_NIL) v.kind = GO_NO_VALUE;
    }
    for (int i = 0; i < pipeline->variable_count; i++)
        (pipeline->assigns ? assign : declare)(f, pipeline->variables[i]->spelling, v);
    jinja_leave(f->c);
    return v;
}

/* ---- Statements ---- */

static flow run_list(frame *f, go_value dot, const go_node *node);

static void run_action(frame *f, go_value dot, const go_pipeline *pipeline) {
    for (const go_command *command = pipeline->commands; command; command = command->next)
        if (is_cut(f, command->terms->token)) return;
    go_value v = evaluate_pipeline(f, dot, pipeline);
    if (pipeline->variable_count) return;
    if (v.kind == GO_NO_VALUE)
        jinja_write_string(f->c, "<no value>");
    else
        go_write_value(f->c, v);
}

static int64_t count_passes(frame *f, const go_pipeline *pipeline, go_value over) {
    if (over.kind == GO_NO_VALUE) return 0;
    if (over.kind == GO_SLICE || over.kind == GO_MAP) return (int64_t)over.count;
    if (over.kind == GO_INT && pipeline->variable_count < 2) return over.integer;
    jinja_fail(f->c, "cannot range over %s%s", go_type_name(over),
               over.kind == GO_INT ? " with two variables" : "");
}

static flow run_range(frame *f, go_value dot, const go_node *node) {
    const go_pipeline *pipeline = node->pipeline;
    go_value over = evaluate_pipeline(f, dot, pipeline);
    int64_t passes = count_passes(f, pipeline, over);
    if (passes <= 0) {
        /* In Go, a break here ends this range, and a continue goes to the one around it. */
        flow outcome = run_list(f, dot, node->otherwise);
        return outcome == FLOW_BREAK ? FLOW_ON : outcome;
    }
    binding *outer = f->variables;
    flow outcome = FLOW_ON;
    for (int64_t i = 0; i < passes && outcome != FLOW_BREAK; i++) {
        jinja_spend(f->c, 4);
        go_value pair[2] = {go_int(i), go_int(i)};
        if (over.kind == GO_SLICE) pair[1] = over.items[i];
        if (over.kind == GO_MAP) pair[0] = go_string(over.members[i].name);
        if (over.kind == GO_MAP) pair[1] = over.members[i].value;
        for (int k = 0; k < pipeline->variable_count; k++)
            find_variable(f, pipeline->variables[k]->spelling)->value =
                pair[2 - pipeline->variable_count + k];
        size_t allocations = f->c->allocation_count;
        outcome = run_list(f, pair[1], node->body);
        f->variables = outer;
        jinja_release(f->c, allocations);
    }
    return FLOW_ON;
}

static flow run_branch(frame *f, go_value dot, const go_node *node) {
    go_value v = evaluate_pipeline(f, dot, node->pipeline);
    if (!go_is_true(v)) return run_list(f, dot, node->otherwise);
    return run_list(f, node->kind == GO_NODE_WITH ? v : dot, node->body);
}

static void run_template(frame called, go_value dot, const go_node *body) {
    declare(&called, text_of("$"), dot);
    run_list(&called, dot, body);
}

static void call_template(frame *f, go_value dot, const go_node *node) {
    const go_definition *called = go_find_definition(f->c, f->tree, node->name);
    if (!called) jinja_fail(f->c, "there is no template \"%.*s\"", TEXT_ARGUMENTS(node->name));
    go_value argument = node->pipeline ? evaluate_pipeline(f, dot, node->pipeline) : (go_value){0};
    run_template((frame){.c = f->c, .tree = f->tree}, argument, called->body);
}

static flow run_node(frame *f, go_value dot, const go_node *node) {
    binding *outer = f->variables;
    flow outcome = FLOW_ON;
    switch (node->kind) {
    case GO_NODE_TEXT: jinja_write(f->c, node->token->spelling); return FLOW_ON;
    case GO_NODE_ACTION: run_action(f, dot, node->pipeline); return FLOW_ON;
    case GO_NODE_TEMPLATE: call_template(f, dot, node); return FLOW_ON;
    case GO_NODE_BREAK: return FLOW_BREAK;
    case GO_NODE_CONTINUE: return FLOW_CONTINUE;
    case GO_NODE_RANGE: outcome = run_range(f, dot, node); break;
    case GO_NODE_IF:
    case GO_NODE_WITH: outcome = run_branch(f, dot, node); break;
    }
    f->variables = outer;
    return outcome;
}

static flow run_list(frame *f, go_value dot, const go_node *node) {
    flow outcome = FLOW_ON;
    for (; node && outcome == FLOW_ON && !is_cut(f, node->token); node = node->next) {
        f->c->line = node->token->line;
        jinja_enter(f->c);
        outcome = run_node(f, dot, node);
        jinja_leave(f->c);
    }
    return outcome;
}

void go_execute(context *c, const go_tree *tree, go_value data, const go_token *last) {
    run_template((frame){.c = c, .tree = tree, .last = last}, data, tree->body);
}
