/* The entry points: JSON in, text and its origins out. */
#include "text/jinja/jinja.h"

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/language.h"
#include "text/utf8.h"

#include <float.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>

struct jinja_template {
    const template_language *language;
    const void *tree;
    allocation *memory;
};

/* Runs `work`, catching its failure. Numbers and dates must not follow the host's locale. */
static lathe_status guarded(context *c, void (*work)(context *, void *), void *job) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return FAIL_MEMORY(c->error);
    locale_t previous = uselocale(plain);
    volatile bool succeeded = false;
    if (setjmp(c->on_failure) == 0) {
        work(c, job);
        succeeded = true;
    }
    uselocale(previous);
    freelocale(plain);
    return succeeded ? LATHE_OK : c->failure_status;
}

static void free_context(context *c) {
    jinja_free_allocations(c->newest);
    buffer_free(&c->bytes);
    buffer_free(&c->origins);
}

typedef struct compilation {
    text source;
    const template_language *language;
    const void *tree;
} compilation;

static void check_encoding(context *c, text source) {
    size_t valid = utf8_valid_length(source.bytes, source.length);
    if (valid == source.length) return;
    for (size_t at = 0; at < valid; at++) c->line += source.bytes[at] == '\n';
    jinja_fail(c, "byte 0x%02X is not UTF-8; save it as UTF-8", (uint8_t)source.bytes[valid]);
}

static void compile(context *c, void *job) {
    compilation *work = job;
    if (work->source.length > JINJA_MAX_SOURCE_BYTES)
        jinja_fail(c, "the template is longer than the limit of %d MiB",
                   JINJA_MAX_SOURCE_BYTES >> 20);
    check_encoding(c, work->source);
    work->tree = work->language->parse(c, work->source);
}

static const void *parse_jinja(context *c, text source) {
    return jinja_parse(c, jinja_tokenize(c, source));
}

static void render_jinja(context *c, const void *tree, dict *variables) {
    scope *s = jinja_scope_new(c, NULL);
    for (int64_t i = 0; i < variables->count; i++)
        jinja_define(c, s, variables->entries[i].key.string, variables->entries[i].value);
    jinja_execute(c, tree, s);
}

lathe_status jinja_compile(const char *source, size_t length, jinja_template **compiled,
                           lathe_error *error) {
    static const template_language JINJA = {parse_jinja, render_jinja};
    return jinja_compile_in(&JINJA, source, length, compiled, error);
}

const void *jinja_tree_in(const template_language *language, const jinja_template *compiled) {
    return compiled && compiled->language == language ? compiled->tree : NULL;
}

lathe_status jinja_compile_in(const template_language *language, const char *source, size_t length,
                              jinja_template **compiled, lathe_error *error) {
    *compiled = NULL;
    jinja_template *result = calloc(1, sizeof *result);
    if (!result) return FAIL_MEMORY(error);
    context c = {.error = error,
                 .failure_status = LATHE_ERROR_FORMAT,
                 .line = 1,
                 .max_depth = JINJA_MAX_SYNTAX_DEPTH};
    compilation work = {.source = {.bytes = source, .length = length}, .language = language};
    lathe_status status = guarded(&c, compile, &work);
    if (status == LATHE_OK) {
        *result = (jinja_template){language, work.tree, c.newest};
        c.newest = NULL;
        *compiled = result;
    } else {
        free(result);
    }
    free_context(&c);
    return status;
}

void jinja_free(jinja_template *compiled) {
    if (!compiled) return;
    jinja_free_allocations(compiled->memory);
    free(compiled);
}

typedef struct rendering {
    const jinja_template *compiled;
    json_object *variables;
    const char *const *trusted_names;
    /* All the strings of one origin share one array of it, as long as the longest. */
    const uint8_t *origins[ORIGIN_RESULT + 1];
    size_t origin_counts[ORIGIN_RESULT + 1];
} rendering;

static bool is_listed(const char *const *names, text name) {
    for (; names && *names; names++)
        if (text_is(name, *names)) return true;
    return false;
}

static text string_of(json_object *json) {
    return (text){.bytes = json_object_get_string(json),
                  .length = (size_t)json_object_get_string_len(json)};
}

static bool is_standard_role(const char *key, json_object *json) {
    static const char *const ROLES[] = {"system",      "user",     "assistant", "tool",
                                        "developer",   "function", "ipython",   "model",
                                        "observation", NULL};
    return strcmp(key, "role") == 0 && json_object_is_type(json, json_type_string) &&
           is_listed(ROLES, string_of(json));
}

bool jinja_is_result(json_object *message) {
    static const char *const ROLES[] = {"tool", "function", "ipython", "observation", NULL};
    json_object *role = json_object_object_get(message, "role");
    return json_object_is_type(role, json_type_string) &&
           (is_listed(ROLES, string_of(role)) || json_object_object_get(message, "tool_call_id"));
}

static value import_string(context *c, rendering *work, text t, uint8_t origin) {
    if (origin == ORIGIN_TEMPLATE) return value_string(t);
    if (t.length > work->origin_counts[origin]) {
        size_t count = work->origin_counts[origin] = 2 * t.length;
        work->origins[origin] = memset(jinja_allocate(c, count, 1), origin, count);
    }
    t.origins = work->origins[origin];
    return value_string(t);
}

static value import_integer(context *c, json_object *json) {
    uint64_t magnitude = json_object_get_uint64(json);
    if (magnitude <= INT64_MAX) return value_integer(json_object_get_int64(json));
    size_t begin = jinja_begin(c);
    jinja_printf(c, ORIGIN_TEMPLATE, "%" PRIu64, magnitude);
    value large = value_float((double)magnitude);
    large.digits = jinja_end(c, begin).bytes;
    return large;
}

/* A number that a double may have rounded is printed as it was written. */
static value import_float(json_object *json) {
    value number = value_float(json_object_get_double(json));
    const char *written = json_number_text(json);
    if (!written) return number;
    int digits = 0;
    for (const char *at = written + strspn(written, "-0."); *at && *at != 'e' && *at != 'E'; at++)
        digits += *at != '.';
    if (digits > DBL_DIG || (digits > 0 && !isnormal(number.real))) number.digits = written;
    return number;
}

static value import(context *c, rendering *work, json_object *json, uint8_t origin);

static value import_array(context *c, rendering *work, json_object *json, uint8_t origin) {
    size_t count = json_object_array_length(json);
    value *items = jinja_allocate(c, count, sizeof *items);
    jinja_enter(c);
    for (size_t i = 0; i < count; i++)
        items[i] = import(c, work, json_object_array_get_idx(json, i), origin);
    jinja_leave(c);
    return value_list(sequence_of(items, (int64_t)count));
}

static value import_object(context *c, rendering *work, json_object *json, uint8_t origin) {
    if (jinja_is_result(json)) origin = ORIGIN_RESULT;
    dict *d = jinja_dict_new(c);
    json_object_iter member;
    jinja_enter(c);
    json_object_object_foreachC(json, member) {
        bool is_role = is_standard_role(member.key, member.val);
        jinja_dict_add(c, d, import_string(c, work, text_of(member.key), origin),
                       import(c, work, member.val, is_role ? ORIGIN_TEMPLATE : origin));
    }
    jinja_leave(c);
    return value_dict(d);
}

static value import(context *c, rendering *work, json_object *json, uint8_t origin) {
    switch (json_object_get_type(json)) {
    case json_type_boolean: return value_boolean(json_object_get_boolean(json));
    case json_type_int: return import_integer(c, json);
    case json_type_double: return import_float(json);
    case json_type_string: return import_string(c, work, string_of(json), origin);
    case json_type_array: return import_array(c, work, json, origin);
    case json_type_object: return import_object(c, work, json, origin);
    default: return value_none();
    }
}

static void render(context *c, void *job) {
    rendering *work = job;
    dict *variables = jinja_dict_new(c);
    json_object_iter member;
    json_object_object_foreachC(work->variables, member) {
        text name = text_of(member.key);
        uint8_t origin = is_listed(work->trusted_names, name) ? ORIGIN_TEMPLATE : ORIGIN_USER;
        jinja_dict_add(c, variables, value_string(name), import(c, work, member.val, origin));
    }
    work->compiled->language->render(c, work->compiled->tree, variables);
}

/* Moves the context's text into `output`. */
static lathe_status take_output(context *c, jinja_output *output) {
    if (!buffer_extend(&c->bytes, 0)) return FAIL_MEMORY(c->error);
    *output = (jinja_output){c->bytes.data, c->bytes.length, c->origins.data};
    c->bytes = c->origins = (buffer){0};
    return LATHE_OK;
}

lathe_status jinja_render(const jinja_template *compiled, json_object *variables,
                          const char *const *trusted_names, jinja_budget *budget,
                          jinja_output *output, lathe_error *error) {
    *output = (jinja_output){0};
    if (budget->overrun.status)
        return FAIL(error, budget->overrun.status, "%s", budget->overrun.message);
    if (budget->steps >= JINJA_MAX_STEPS)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the template ran past its limit of %d steps",
                    JINJA_MAX_STEPS);
    if (!json_object_is_type(variables, json_type_object))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "a template's variables must be a JSON object");
    lathe_error failure;
    context c = {.error = &failure,
                 .failure_status = LATHE_ERROR_ARGUMENT,
                 .line = 1,
                 .max_depth = JINJA_MAX_DEPTH};
    rendering work = {.compiled = compiled, .variables = variables, .trusted_names = trusted_names};
    lathe_status status = guarded(&c, render, &work);
    if (status == LATHE_OK) status = take_output(&c, output);
    budget->steps += c.steps;
    if (c.has_overrun) budget->overrun = failure;
    if (status != LATHE_OK && error) *error = failure;
    free_context(&c);
    return status;
}

void jinja_output_free(jinja_output *output) {
    free(output->text);
    free(output->from_user);
    *output = (jinja_output){0};
}
