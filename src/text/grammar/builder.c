#include "text/grammar/builder.h"

#include <string.h>

#include "text/grammar/gbnf/gbnf.h"
#include "text/grammar/schema/value.h"

typedef enum part_kind {
    PART_TEXT,
    PART_MARKUP,
    PART_UNTIL,
    PART_REGEX,
    PART_GBNF,
    PART_SPACE,
    PART_SEQUENCE,
    PART_CHOICE,
    PART_REPEAT,
    PART_VALUE,
} part_kind;

/* A string is recorded as its offset in the builder's `strings` plus one, so that 0 is NULL. A part
 * has no padding, being a piece of the cache's key. */
typedef struct part_record {
    part_kind kind;
    uint32_t content; /* the text, the schema's JSON, or `count` grammar_parts */
    uint32_t count;
    count_range times;
    uint32_t is_arguments, is_strict, is_python, prefers_object, name, quote, before_key, after_key,
        after_value;
} part_record;

void grammar_builder_free(grammar_builder *builder) {
    buffer_free(&builder->parts);
    buffer_free(&builder->strings);
}

/* ---- Recording ---- */

static uint32_t add_bytes(grammar_builder *builder, const void *bytes, size_t length) {
    size_t offset = builder->strings.length;
    builder->strings.failed |= offset + length >= UINT32_MAX;
    buffer_append(&builder->strings, bytes, length);
    return (uint32_t)offset + 1;
}

static uint32_t add_string(grammar_builder *builder, const char *text) {
    return text ? add_bytes(builder, text, strlen(text) + 1) : 0;
}

static grammar_part add_part(grammar_builder *builder, part_record record) {
    grammar_part part = (grammar_part)(builder->parts.length / sizeof record);
    buffer_append(&builder->parts, &record, sizeof record);
    return part;
}

static grammar_part add_textual(grammar_builder *builder, part_kind kind, const char *text) {
    return add_part(builder, (part_record){.kind = kind, .content = add_string(builder, text)});
}

static grammar_part add_parent(grammar_builder *builder, part_kind kind, const grammar_part *parts,
                               size_t count, count_range times) {
    uint32_t content = add_bytes(builder, parts, count * sizeof *parts);
    return add_part(builder, (part_record){kind, content, (uint32_t)count, .times = times});
}

grammar_part grammar_text(grammar_builder *builder, const char *text) {
    return add_textual(builder, PART_TEXT, text);
}

grammar_part grammar_markup(grammar_builder *builder, const char *markup) {
    return add_textual(builder, PART_MARKUP, markup);
}

grammar_part grammar_until(grammar_builder *builder, const char *markup) {
    return add_textual(builder, PART_UNTIL, markup);
}

grammar_part grammar_regex(grammar_builder *builder, const char *pattern) {
    return add_textual(builder, PART_REGEX, pattern);
}

grammar_part grammar_gbnf(grammar_builder *builder, const char *source) {
    return add_textual(builder, PART_GBNF, source);
}

grammar_part grammar_space(grammar_builder *builder) {
    return add_part(builder, (part_record){.kind = PART_SPACE});
}

grammar_part grammar_sequence(grammar_builder *builder, const grammar_part *parts, size_t count) {
    return add_parent(builder, PART_SEQUENCE, parts, count, ANY_COUNT);
}

grammar_part grammar_choice(grammar_builder *builder, const grammar_part *parts, size_t count) {
    return add_parent(builder, PART_CHOICE, parts, count, ANY_COUNT);
}

grammar_part grammar_repeat(grammar_builder *builder, grammar_part part, int32_t min, int32_t max) {
    count_range times = {min, max == GRAMMAR_UNBOUNDED ? UNLIMITED : max};
    return add_parent(builder, PART_REPEAT, &part, 1, times);
}

grammar_part grammar_value(grammar_builder *builder, json_object *schema,
                           const grammar_style *style) {
    const char *text =
        schema ? json_object_to_json_string_ext(schema, JSON_C_TO_STRING_NOSLASHESCAPE) : "true";
    builder->strings.failed |= !text;
    part_record record = {.kind = PART_VALUE, .content = add_string(builder, text)};
    if (!style) return add_part(builder, record);
    record.is_arguments = style->is_arguments;
    record.is_strict = style->is_strict;
    record.is_python = style->is_python;
    record.prefers_object = style->prefers_object;
    record.name = add_string(builder, style->name);
    record.quote = add_string(builder, style->quote);
    record.before_key = add_string(builder, style->before_key);
    record.after_key = add_string(builder, style->after_key);
    record.after_value = add_string(builder, style->after_value);
    return add_part(builder, record);
}

/* ---- Compiling ---- */

typedef struct translation {
    compiler *c;
    const grammar_builder *builder;
    rule_id *rules; /* [parts]: each one's rule plus one, once it is made */
} translation;

static const char *string_at(const translation *t, uint32_t place) {
    return place ? t->builder->strings.data + place - 1 : NULL;
}

static rule_id translate(const translation *t, grammar_part part);

static rule_id translate_parent(const translation *t, const part_record *record) {
    rule_id *children = workspace_allocate(t->c->w, record->count, sizeof *children);
    for (uint32_t i = 0; i < record->count; i++) {
        grammar_part child;
        memcpy(&child, t->builder->strings.data + record->content - 1 + i * sizeof child,
               sizeof child);
        children[i] = translate(t, child);
    }
    if (record->kind == PART_REPEAT) return rule_repeat(t->c, children[0], record->times);
    return (record->kind == PART_CHOICE ? rule_choice : rule_sequence)(t->c, children,
                                                                       record->count);
}

static rule_id translate_regex(compiler *c, const char *pattern) {
    const counted_text *text = compiler_try_counted_regex(c, span_of(pattern), false);
    if (!text)
        workspace_fail(c->w, "the regular expression cannot be enforced: %s",
                       c->w->failure.message);
    rule_id made = rule_text(c, text->language, text->length, UNESCAPED);
    if (made == RULE_NOTHING) workspace_fail(c->w, "the regular expression matches no text");
    return made;
}

static rule_id translate_record(const translation *t, const part_record *record) {
    compiler *c = t->c;
    const char *text = string_at(t, record->content);
    switch (record->kind) {
    case PART_TEXT: return rule_word(c, compiler_text(c, text));
    case PART_MARKUP: return rule_word(c, compiler_markup(c, text));
    case PART_UNTIL:
        if (!text) return rule_text(c, compiler_any_text(c), ANY_COUNT, UNESCAPED);
        return SEQUENCE(c, rule_text(c, compiler_text_before(c, text), ANY_COUNT, UNESCAPED),
                        rule_word(c, compiler_markup(c, text)));
    case PART_REGEX: return translate_regex(c, text);
    case PART_GBNF: return gbnf_compile(c, text);
    case PART_SPACE: return rule_space(c);
    case PART_VALUE:
        return value_compile(c, text,
                             &(grammar_style){.name = string_at(t, record->name),
                                              .is_arguments = record->is_arguments,
                                              .is_strict = record->is_strict,
                                              .is_python = record->is_python,
                                              .prefers_object = record->prefers_object,
                                              .quote = string_at(t, record->quote),
                                              .before_key = string_at(t, record->before_key),
                                              .after_key = string_at(t, record->after_key),
                                              .after_value = string_at(t, record->after_value)});
    default: return translate_parent(t, record);
    }
}

static rule_id translate(const translation *t, grammar_part part) {
    if (t->rules[part] == 0)
        t->rules[part] = 1 + translate_record(t, (part_record *)t->builder->parts.data + part);
    return t->rules[part] - 1;
}

rule_id builder_compile(compiler *c, const grammar_builder *builder, grammar_part root) {
    size_t count = builder->parts.length / sizeof(part_record);
    translation t = {c, builder, workspace_allocate(c->w, count, sizeof(rule_id))};
    return translate(&t, root);
}
