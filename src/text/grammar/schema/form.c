/* Gathering a shape's conditions on one type. */
#include <math.h>

#include "base/common.h"
#include "text/grammar/schema/shape.h"
#include "text/utf8.h"

static count_range count_of(const shape *s, unsigned type) {
    count_range range = ANY_COUNT;
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind != CONDITION_COUNT || each->types != type) continue;
        range.min = (int32_t)max64(range.min, each->range.min);
        range.max = (int32_t)min64(range.max, each->range.max);
    }
    return range;
}

/* ---- Strings and numbers ---- */

bool text_form_has(workspace *w, const text_form *form, span text) {
    workspace_spend(w, 1 + (int64_t)text.length);
    if (form->is_listed) return span_list_has(form->words, text);
    int64_t length = 0;
    for (size_t i = 0; i < text.length; i++) length += !utf8_is_continuation(text.bytes[i]);
    return length >= form->length.min && length <= form->length.max &&
           automaton_matches(form->language, text);
}

/* `language` is NULL if it could not be made. */
static void narrow(schema_reader *r, text_form *form, const condition *source,
                   const automaton *language) {
    if (language) language = compiler_try_intersect(r->c, form->language, language);
    if (language)
        form->language = language;
    else
        condition_refuse(r, source, r->w->failure.message);
}

static text_form with_listed_values(schema_reader *r, const shape *s, unsigned types,
                                    text_form form) {
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind != CONDITION_LISTED || each->types != types) continue;
        span_list words = condition_words(r, each);
        uint32_t kept = 0;
        for (uint32_t j = 0; j < words.count; j++)
            if (text_form_has(r->w, &form, words.items[j])) words.items[kept++] = words.items[j];
        words.count = kept;
        form.words = words;
        form.is_listed = true;
    }
    return form;
}

text_form form_of_string(schema_reader *r, const shape *s) {
    text_form form = {.language = compiler_any_text(r->c), .length = count_of(s, TYPE_STRING)};
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind == CONDITION_PATTERN || each->kind == CONDITION_FORMAT)
            narrow(r, &form, each, each->language);
    }
    return with_listed_values(r, s, TYPE_STRING, form);
}

static const void *make_number(workspace *w, const void *limits) {
    return number_compile(w, limits);
}

static const automaton *try_number(schema_reader *r, const number_limits *limits) {
    json_object *low = limits->low.value, *high = limits->high.value, *unit = limits->multiple_of;
    const char *key =
        workspace_print(r->w, "%La %La %La %d%d%d", low ? number_value(low) : -HUGE_VALL,
                        high ? number_value(high) : HUGE_VALL, unit ? number_value(unit) : 0,
                        limits->low.is_exclusive, limits->high.is_exclusive, limits->is_integer);
    return compiler_try_once(r->c, "number", span_of(key), make_number, limits);
}

/* `inwards` is 1 for a low bound and -1 for a high one. */
static void tighten(number_bound *bound, number_bound other, int inwards) {
    long double gain =
        bound->value ? inwards * (number_value(other.value) - number_value(bound->value)) : 1;
    if (gain > 0 || (gain == 0 && other.is_exclusive)) *bound = other;
}

text_form form_of_number(schema_reader *r, const shape *s) {
    /* A double holds 17 digits; without a limit, a model can lose itself in a run of zeros. */
    enum { SPARE_CHARACTERS = 31 };
    number_limits limits = {.is_integer = !(s->types & TYPE_FRACTION)};
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind == CONDITION_MINIMUM) tighten(&limits.low, each->bound, 1);
        if (each->kind == CONDITION_MAXIMUM) tighten(&limits.high, each->bound, -1);
    }
    text_form form = {.language = try_number(r, &limits), .length = ANY_COUNT};
    if (!form.language) workspace_fail_again(r->w);
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind != CONDITION_MULTIPLE) continue;
        number_limits multiples = {.multiple_of = each->json, .is_integer = limits.is_integer};
        narrow(r, &form, each, try_number(r, &multiples));
    }
    /* Only those fractions that no reader would round to a whole number. */
    if (!(s->types & TYPE_INTEGER))
        form.language = compiler_intersect(
            r->c, form.language, compiler_regex(r->c, "-?\\d{1,9}\\.(?!0{6}|9{6})0*[1-9]\\d*"));
    form = with_listed_values(r, s, TYPE_NUMBER, form);
    if (!automaton_is_empty(form.language))
        form.length.max = form.language->shortest[STATE_START] + SPARE_CHARACTERS;
    return form;
}

/* ---- Arrays ---- */

array_form form_of_array(const shape *s) {
    array_form form = {.count = count_of(s, TYPE_ARRAY)};
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind == CONDITION_UNIQUE) form.unique = each;
        if (each->kind != CONDITION_ITEMS) continue;
        count_range range = each->range;
        form.tuple = (int32_t)max64(form.tuple, range.max == UNLIMITED ? range.min : range.max + 1);
    }
    return form;
}

condition_list form_of_item(schema_reader *r, const shape *s, int32_t index) {
    condition_list value = {0};
    workspace_spend(r->w, s->conditions.count);
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind == CONDITION_ITEMS && each->range.min <= index && index <= each->range.max)
            LIST_ADD(r->w, value, each->child);
    }
    return value;
}

/* ---- Objects ---- */

bool keys_cover(schema_reader *r, const condition *keys, span name) {
    workspace_spend(r->w, 4 + (int64_t)name.length);
    return !json_object_object_get_ex(keys->json, name.bytes, NULL) &&
           (!keys->language || automaton_matches(keys->language, name));
}

member_form *object_form_member(schema_reader *r, object_form *form, span name) {
    uint32_t id = key_table_add(r->w, &form->member_names, name.bytes, name.length);
    if (id < form->members.count) return &form->members.items[id];
    member_form member = {.name = name};
    for (uint32_t i = 0; i < form->keys.count; i++) {
        const condition *keys = form->keys.items[i];
        if (keys_cover(r, keys, name)) LIST_ADD(r->w, member.value, keys->child);
    }
    LIST_ADD(r->w, form->members, member);
    return &form->members.items[id];
}

object_form form_of_object(schema_reader *r, const shape *s) {
    object_form form = {.count = count_of(s, TYPE_OBJECT)};
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        condition *each = s->conditions.items[i];
        form.is_declared |= each->kind == CONDITION_DECLARED;
        if (each->kind == CONDITION_KEYS) LIST_ADD(r->w, form.keys, each);
        if (each->kind == CONDITION_NAMES) LIST_ADD(r->w, form.names, each->child);
        if (each->kind == CONDITION_COUNT && each->types == TYPE_OBJECT &&
            each->range.min == form.count.min)
            form.fewest = each;
    }
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind != CONDITION_PROPERTY) continue;
        member_form *member = object_form_member(r, &form, each->name);
        LIST_ADD(r->w, member->value, each->child);
    }
    for (uint32_t i = 0; i < s->conditions.count; i++) {
        const condition *each = s->conditions.items[i];
        if (each->kind == CONDITION_REQUIRED)
            object_form_member(r, &form, each->name)->is_required = true;
    }
    return form;
}
