#include "text/grammar/schema/value.h"

#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "text/grammar/schema/writer.h"
#include "text/utf8.h"

/* ---- Strings, numbers and the three words ---- */

static span write_string(workspace *w, span text, char quote) {
    const char SPECIAL[] = {quote, '\\', '\b', '\f', '\n', '\r', '\t'},
               LETTERS[] = {quote, '\\', 'b', 'f', 'n', 'r', 't'};
    char *start = workspace_allocate(w, 6 * text.length + 3, 1), *end = start;
    *end++ = quote;
    for (const char *at = text.bytes; at < text.bytes + text.length; at++) {
        const char *special = memchr(SPECIAL, *at, sizeof SPECIAL);
        if (special)
            end += sprintf(end, "\\%c", LETTERS[special - SPECIAL]);
        else if ((uint8_t)*at < ' ')
            end += sprintf(end, "\\u%04x", *at);
        else
            *end++ = *at;
    }
    *end++ = quote;
    return (span){start, (size_t)(end - start)};
}

void write_quoted_words(writer *out, span text, span_list *words) {
    workspace *w = out->c->w;
    LIST_ADD(w, *words, write_string(w, text, '"'));
    if (out->style->is_python && !out->is_canonical)
        LIST_ADD(w, *words, write_string(w, text, '\''));
}

static rule_id write_text_as(compiler *c, const automaton *language, count_range length,
                             escaping how) {
    rule_id quote = rule_word(c, span_of(how == AS_PYTHON_SINGLE ? "'" : "\""));
    return SEQUENCE(c, quote, rule_text(c, language, length, how), quote);
}

rule_id write_quoted_text(writer *out, const automaton *language, count_range length) {
    compiler *c = out->c;
    if (out->is_canonical) {
        /* The other control characters are written in hexadecimal, which has two cases. */
        const automaton *plain = compiler_regex(c, "[^\\x00-\\x07\\x0b\\x0e-\\x1f]*");
        return write_text_as(c, compiler_intersect(c, language, plain), length, AS_PLAIN_JSON);
    }
    if (!out->style->is_python) return write_text_as(c, language, length, AS_JSON);
    return CHOICE(c, write_text_as(c, language, length, AS_PYTHON_DOUBLE),
                  write_text_as(c, language, length, AS_PYTHON_SINGLE));
}

/* The ways to write a value. Fixed spellings are kept apart, as one rule reads any number. */
typedef struct spellings {
    span_list words;
    id_list rules;
    bool has_one_each; /* no value may be spelled in two ways */
} spellings;

static void add_strings(writer *out, const shape *s, bool is_bare, spellings *ways) {
    compiler *c = out->c;
    text_form form = form_of_string(&out->reader, s);
    const char *ending = is_bare ? out->style->after_value : out->style->quote;
    span quote = is_bare || !ending ? span_of("") : compiler_markup(c, ending);
    const automaton *fitting = ending ? compiler_text_before(c, ending) : compiler_any_text(c);
    for (uint32_t i = 0; i < form.words.count; i++) {
        span word = form.words.items[i];
        if (!ending && ways->has_one_each)
            LIST_ADD(c->w, ways->words, write_string(c->w, word, '"'));
        else if (!ending)
            write_quoted_words(out, word, &ways->words);
        else if (automaton_matches(fitting, word))
            LIST_ADD(c->w, ways->words, span_join(c->w, span_join(c->w, quote, word), quote));
    }
    if (form.is_listed) return;
    const automaton *language = compiler_intersect(c, form.language, fitting);
    rule_id text =
        ending ? SEQUENCE(c, rule_word(c, quote), rule_text(c, language, form.length, UNESCAPED),
                          rule_word(c, quote))
               : write_quoted_text(out, language, form.length);
    LIST_ADD(c->w, ways->rules, text);
}

static void add_numbers(writer *out, const shape *s, spellings *ways) {
    text_form form = form_of_number(&out->reader, s);
    for (uint32_t i = 0; i < form.words.count; i++)
        LIST_ADD(out->c->w, ways->words, form.words.items[i]);
    if (form.is_listed) return;
    /* A fraction keeps to 15 digits, so that no two are read as the same double. */
    const char *canonical = "0|-?[1-9]\\d*|-?(?=.{3,16}$)(0|[1-9]\\d*)\\.\\d*[1-9]";
    if (out->is_canonical)
        form.language =
            compiler_intersect(out->c, form.language, compiler_regex(out->c, canonical));
    LIST_ADD(out->c->w, ways->rules, rule_text(out->c, form.language, form.length, UNESCAPED));
}

static void add_scalars(writer *out, const shape *s, bool is_bare, spellings *ways) {
    static const struct {
        unsigned type;
        const char *json, *python;
    } WORDS[] = {
        {TYPE_NULL, "null", "None"}, {TYPE_TRUE, "true", "True"}, {TYPE_FALSE, "false", "False"}};
    for (size_t i = 0; i < COUNT_OF(WORDS); i++) {
        if (!(s->types & WORDS[i].type)) continue;
        LIST_ADD(out->c->w, ways->words, span_of(WORDS[i].json));
        if (is_bare || (out->style->is_python && !ways->has_one_each))
            LIST_ADD(out->c->w, ways->words, span_of(WORDS[i].python));
    }
    if (s->types & TYPE_STRING) add_strings(out, s, is_bare, ways);
    if (s->types & TYPE_NUMBER) add_numbers(out, s, ways);
}

/* ---- Arrays ---- */

enum { MAX_DISTINCT_VALUES = 64 };

rule_id write_brackets(writer *out, const char *brackets, rule_id content, bool may_be_empty) {
    compiler *c = out->c;
    rule_id inside =
        CHOICE(c, SEQUENCE(c, content, out->padding), may_be_empty ? RULE_EMPTY : RULE_NOTHING);
    return SEQUENCE(c, rule_word(c, (span){brackets, 1}), out->padding, inside,
                    rule_word(c, (span){brackets + 1, 1}));
}

/* One or more items, all different. RULE_NOTHING if their values are not a short list. */
static rule_id write_listed_items(writer *out, const shape *s, array_form form) {
    compiler *c = out->c;
    shape_list items = shapes_of(&out->reader, form_of_item(&out->reader, s, 0));
    spellings ways = {.has_one_each = true};
    for (uint32_t i = 0; i < items.count; i++) {
        if (items.items[i].types & (TYPE_ARRAY | TYPE_OBJECT)) return RULE_NOTHING;
        add_scalars(out, &items.items[i], false, &ways);
    }
    span_list_sort(c->w, &ways.words);
    if (form.tuple > 0 || ways.rules.count > 0 || ways.words.count > MAX_DISTINCT_VALUES)
        return RULE_NOTHING;
    id_list values = {0};
    for (uint32_t i = 0; i < ways.words.count; i++)
        LIST_ADD(c->w, values, rule_word(c, ways.words.items[i]));
    members_rule members = {.is_required = workspace_allocate(c->w, values.count, sizeof(bool)),
                            .separator = out->comma,
                            .order = ORDER_ANY};
    return rule_members(c, values, members, form.count);
}

static void set_canonical(writer *out, bool is_canonical) {
    compiler *c = out->c;
    out->is_canonical = is_canonical;
    if (out->style->quote)
        out->space = RULE_EMPTY;
    else
        out->space = is_canonical ? rule_word(c, span_of(" ")) : rule_space(c);
    out->padding = is_canonical ? RULE_EMPTY : out->space;
    out->comma = SEQUENCE(c, rule_word(c, span_of(",")), out->space);
}

/* One or more items of any values, which the matcher keeps apart. */
static rule_id write_distinct_items(writer *out, const shape *s, count_range count) {
    bool was_canonical = out->is_canonical;
    out->is_canonical = true;
    rule_id each = write_value(out, form_of_item(&out->reader, s, 0));
    out->is_canonical = was_canonical;
    return rule_distinct(out->c, out->space, each, count);
}

/* One or more items. */
static rule_id write_items(writer *out, const shape *s, array_form form) {
    compiler *c = out->c;
    schema_reader *r = &out->reader;
    count_range count = form.count;
    if (count.max == 0 || count.min > count.max) return RULE_NOTHING;
    if (form.unique && count.max > 1) {
        rule_id listed = write_listed_items(out, s, form);
        if (listed != RULE_NOTHING) return listed;
        if (form.tuple > 0) condition_refuse(r, form.unique, "the array is a tuple");
        out->distinct = form.unique;
        if (r->rigour == RIGOUR_EXACT) return write_distinct_items(out, s, count);
    }
    /* From the end: `rest` is what may come after the first `index` items. */
    int32_t index = (int32_t)min64(max64(form.tuple, 1), count.max);
    count_range times = {(int32_t)max64(count.min - index, 0),
                         count.max == UNLIMITED ? UNLIMITED : count.max - index};
    rule_id later = times.max ? write_value(out, form_of_item(r, s, index)) : RULE_NOTHING;
    rule_id rest = rule_repeat(c, SEQUENCE(c, out->comma, later), times);
    while (--index > 0) {
        rest = SEQUENCE(c, out->comma, write_value(out, form_of_item(r, s, index)), rest);
        if (index >= count.min) rest = CHOICE(c, RULE_EMPTY, rest);
    }
    return SEQUENCE(c, write_value(out, form_of_item(r, s, 0)), rest);
}

/* ---- Any value ---- */

static id_list ways_to_write(writer *out, condition_list conditions, bool is_bare) {
    workspace *w = out->c->w;
    shape_list shapes = shapes_of(&out->reader, conditions);
    spellings ways = {.has_one_each = out->is_canonical};
    for (uint32_t i = 0; i < shapes.count; i++) {
        const shape *s = &shapes.items[i];
        add_scalars(out, s, is_bare, &ways);
        /* Gemma's template writes Python's word for null. */
        if (s->types & TYPE_NULL && out->style->quote && !out->is_canonical)
            LIST_ADD(w, ways.words, span_of("None"));
        if (s->types & TYPE_OBJECT) LIST_ADD(w, ways.rules, write_object(out, s, false));
        if (!(s->types & TYPE_ARRAY)) continue;
        array_form form = form_of_array(s);
        LIST_ADD(w, ways.rules,
                 write_brackets(out, "[]", write_items(out, s, form), form.count.min == 0));
    }
    LIST_ADD(w, ways.rules, rule_words(out->c, ways.words));
    return ways.rules;
}

rule_id write_bare_value(writer *out, condition_list conditions) {
    id_list ways = ways_to_write(out, conditions, true);
    return rule_choice(out->c, ways.items, ways.count);
}

rule_id write_value(writer *out, condition_list conditions) {
    schema_reader *r = &out->reader;
    key_table seen = {0};
    condition_list distinct = {0};
    id_list key = {0};
    for (uint32_t i = 0; i < conditions.count; i++) {
        condition *each = condition_open(r, conditions.items[i]);
        if (each == r->never) return RULE_NOTHING;
        if (each == r->always || key_table_add(r->w, &seen, &each->id, sizeof each->id) < key.count)
            continue;
        LIST_ADD(r->w, distinct, each);
        LIST_ADD(r->w, key, each->id);
    }
    id_list_sort(&key);
    LIST_ADD(r->w, key, out->is_canonical);
    uint32_t id = key_table_add(r->w, &out->known, key.items, key.count * sizeof *key.items);
    if (id == out->values.count)
        LIST_ADD(r->w, out->values, {rule_promise(out->c, false), distinct, out->is_canonical});
    return out->values.items[id].promise;
}

static rule_id write_outer_object(writer *out, condition_list conditions) {
    shape_list shapes = shapes_of(&out->reader, conditions);
    id_list ways = {0};
    for (uint32_t i = 0; i < shapes.count; i++)
        LIST_ADD(out->c->w, ways, write_object(out, &shapes.items[i], true));
    return rule_choice(out->c, ways.items, ways.count);
}

/* ---- A whole schema ---- */

typedef struct attempt {
    compiler *c;
    const char *schema;
    const grammar_style *style;
    rigour rigour;
    bool tries_object;
    rule_id made;
} attempt;

static void parse_schema(compiler *c, span text) {
    json_object_put(c->schema);
    c->schema = NULL;
    if (text.length > SCHEMA_MAX_BYTES)
        workspace_fail(c->w, "it has %zu bytes, and the limit is %d", text.length,
                       SCHEMA_MAX_BYTES);
    workspace_spend(c->w, 4 * (int64_t)text.length);
    if (utf8_valid_length(text.bytes, text.length) != text.length)
        workspace_fail(c->w, "it is not valid UTF-8");
    lathe_status status = json_parse_text(text.bytes, text.length, &c->schema, &c->w->failure);
    if (status == LATHE_ERROR_MEMORY) workspace_fail_again(c->w);
    if (status != LATHE_OK) workspace_fail(c->w, "%s", c->w->failure.message);
}

static void write_schema(void *argument) {
    attempt *a = argument;
    compiler *c = a->c;
    parse_schema(c, span_of(a->schema));
    writer out = {.c = c, .style = a->style};
    set_canonical(&out, false);
    condition_list whole = {0};
    LIST_ADD(c->w, whole, schema_reader_start(&out.reader, c, c->schema, a->rigour));
    if (a->tries_object || a->style->is_arguments || a->style->before_key)
        LIST_ADD(c->w, whole, condition_of_types(&out.reader, TYPE_OBJECT));
    a->made = a->style->before_key || a->style->is_python ? write_outer_object(&out, whole)
                                                          : write_value(&out, whole);
    for (uint32_t i = 0; i < out.values.count; i++) {
        owed_value owed = out.values.items[i];
        if (owed.is_canonical != out.is_canonical) set_canonical(&out, owed.is_canonical);
        rule_fulfil(c, owed.promise, ways_to_write(&out, owed.conditions, false));
    }
    compiler_settle(c);
    if (c->rules.items[a->made].is_possible || a->tries_object) return;
    if (out.reader.narrowed) condition_refuse(&out.reader, out.reader.narrowed, REASON_NEGATED);
    if (out.distinct)
        condition_refuse(&out.reader, out.distinct, "no item that can be compared fits");
    workspace_fail(c->w, "no value satisfies it");
}

static void write_preferred(void *argument) {
    attempt *a = argument;
    a->tries_object = a->style->prefers_object;
    write_schema(a);
    if (a->c->rules.items[a->made].is_possible) return;
    a->tries_object = false;
    write_schema(a);
}

/* Made once for each style, however many functions fall back on it. */
static rule_id write_any_arguments(compiler *c, const grammar_style *style) {
    const char *marks[] = {style->quote, style->before_key, style->after_key, style->after_value};
    span key = span_of(style->is_python ? "(" : "{");
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        key =
            span_join(c->w, key, marks[i] ? (span){marks[i], strlen(marks[i]) + 1} : (span){"", 1});
    uint32_t id = key_table_add(c->w, &c->styles, key.bytes, key.length);
    if (id == c->any_arguments.count) {
        attempt a = {.c = c, .schema = "true", .style = style};
        write_schema(&a);
        LIST_ADD(c->w, c->any_arguments, a.made);
    }
    return c->any_arguments.items[id];
}

/* Each try leaves work for the functions that are still to come, and half is kept for outlines. */
static rule_id write_arguments(attempt a) {
    workspace *w = a.c->w;
    a.rigour = a.style->is_strict ? RIGOUR_EXACT : RIGOUR_LENIENT;
    for (; a.rigour <= RIGOUR_OUTLINE; a.rigour++) {
        int64_t reserve = WORK_FOR_GRAMMAR / (a.rigour == RIGOUR_OUTLINE ? 8 : 2);
        int64_t spare = (w->work_limit - w->work - reserve) / 3;
        if (spare > 0 && workspace_try(w, spare, write_schema, &a)) return a.made;
    }
    return write_any_arguments(a.c, a.style);
}

rule_id value_compile(compiler *c, const char *schema, const grammar_style *style) {
    attempt a = {.c = c, .schema = schema, .style = style, .rigour = RIGOUR_EXACT};
    if (style->is_arguments) return write_arguments(a);
    if (!workspace_try(c->w, WORK_FOR_SCHEMA, write_preferred, &a))
        workspace_fail(c->w, "%s: %s", style->name ? style->name : "the schema",
                       c->w->failure.message);
    return a.made;
}
