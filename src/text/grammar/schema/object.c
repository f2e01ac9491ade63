/* The rules for objects. */
#include <stdlib.h>
#include <string.h>

#include "text/grammar/schema/writer.h"

typedef LIST(text_form) text_form_list;

typedef struct object_writer {
    writer *out;
    schema_reader *r;
    bool is_tagged, is_call, has_bare_keys; /* a call is Python's, in round brackets */
    object_form form;
    text_form_list names; /* a member's name has one of these forms */
} object_writer;

/* `key` has its quotes, if it needs any. */
static rule_id write_member(const object_writer *o, rule_id key, condition_list value) {
    writer *out = o->out;
    compiler *c = out->c;
    if (!o->is_tagged)
        return SEQUENCE(c, key, rule_word(c, span_of(o->is_call ? "=" : ":")), out->space,
                        write_value(out, value));
    return SEQUENCE(c, key, rule_word(c, compiler_markup(c, out->style->after_key)),
                    write_bare_value(out, value),
                    rule_word(c, compiler_markup(c, out->style->after_value)));
}

static span key_opening(const object_writer *o) {
    return o->is_tagged ? compiler_markup(o->out->c, o->out->style->before_key) : span_of("");
}

/* Whether a reader of bare keys could take some of this name for a value, or for the object's end.
 */
static bool needs_marks(span name) {
    bool after_colon = false;
    for (size_t i = 0; i < name.length; i++) {
        char byte = name.bytes[i];
        if (i == 0 && ((uint8_t)byte <= ' ' || byte == '}')) return true;
        if (after_colon && strchr("{[,}", byte)) return true;
        after_colon |= byte == ':';
    }
    return false;
}

/* The same, in a call. */
static bool needs_quotes(span name) {
    return name.length == 0 || (uint8_t)name.bytes[0] <= ' ' || strchr("\"')", name.bytes[0]) ||
           memchr(name.bytes, '=', name.length);
}

static rule_id write_key(const object_writer *o, span name) {
    compiler *c = o->out->c;
    if (!o->has_bare_keys || (o->is_call && needs_quotes(name))) {
        span_list words = {0};
        write_quoted_words(o->out, name, &words);
        return rule_words(c, words);
    }
    if (o->is_tagged || o->is_call || !needs_marks(name))
        return rule_word(c, span_join(c->w, key_opening(o), name));
    span mark = compiler_markup(c, o->out->style->quote);
    return rule_word(c, span_join(c->w, span_join(c->w, mark, name), mark));
}

static rule_id write_named_member(const object_writer *o, const member_form *member) {
    bool is_allowed = false;
    for (uint32_t i = 0; i < o->names.count && !is_allowed; i++)
        is_allowed = text_form_has(o->r->w, &o->names.items[i], member->name);
    if (!is_allowed) return RULE_NOTHING;
    return write_member(o, write_key(o, member->name), member->value);
}

/* ---- Members that the schema does not name ---- */

/* Names that the same conditions apply to. */
typedef struct region {
    const automaton *names;
    condition_list value;
} region;
typedef LIST(region) region_list;

static void add_region(schema_reader *r, region_list *regions, const automaton *names,
                       condition_list value, condition *added) {
    if (automaton_is_empty(names) || added == r->never) return;
    region made = {.names = names};
    for (uint32_t i = 0; i < value.count; i++) LIST_ADD(r->w, made.value, value.items[i]);
    LIST_ADD(r->w, made.value, added);
    LIST_ADD(r->w, *regions, made);
}

static region_list divide_names(const object_writer *o) {
    schema_reader *r = o->r;
    region_list regions = {0};
    LIST_ADD(r->w, regions, {.names = compiler_any_text(r->c)});
    for (uint32_t i = 0; i < o->form.keys.count; i++) {
        const condition *keys = o->form.keys.items[i];
        region_list divided = {0};
        for (uint32_t j = 0; j < regions.count; j++) {
            region whole = regions.items[j];
            const automaton *covered = keys->language ? keys->language : compiler_any_text(r->c);
            add_region(r, &divided, compiler_intersect(r->c, whole.names, covered), whole.value,
                       keys->child);
            add_region(r, &divided, compiler_subtract(r->c, whole.names, covered), whole.value,
                       r->always);
        }
        regions = divided;
    }
    return regions;
}

static rule_id write_free_key(const object_writer *o, const automaton *names) {
    compiler *c = o->out->c;
    /* A bare key has nothing that a reader could take for its end. */
    const char *bare = o->is_call ? "[^\\x00-\\x20=,()'\"]+" : "(?! )[^\\x00-\\x1f:,{}<>]+";
    if (o->has_bare_keys) names = compiler_intersect(c, names, compiler_regex(c, bare));
    id_list ways = {0};
    for (uint32_t i = 0; i < o->names.count; i++) {
        text_form form = o->names.items[i];
        if (form.is_listed) continue; /* those are named members by now */
        const automaton *language = compiler_intersect(c, names, form.language);
        LIST_ADD(c->w, ways,
                 o->has_bare_keys ? rule_text(c, language, form.length, UNESCAPED)
                                  : write_quoted_text(o->out, language, form.length));
    }
    return SEQUENCE(c, rule_word(c, key_opening(o)), rule_choice(c, ways.items, ways.count));
}

static rule_id write_other_member(const object_writer *o) {
    const object_form *form = &o->form;
    compiler *c = o->out->c;
    /* Others would be valid, but whoever lists properties and no more wants just those. */
    if (o->out->is_canonical && form->members.count > 0) return RULE_NOTHING;
    if (form->is_declared && form->keys.count == 0 &&
        form->count.min <= (int64_t)form->members.count)
        return RULE_NOTHING;
    region_list regions = divide_names(o);
    if (regions.count == 0) return RULE_NOTHING;
    span_list taken = {0};
    for (uint32_t i = 0; i < form->members.count; i++)
        LIST_ADD(c->w, taken, form->members.items[i].name);
    const automaton *unused =
        taken.count ? automaton_other_than(c->w, taken) : compiler_any_text(c);
    id_list ways = {0};
    for (uint32_t i = 0; i < regions.count; i++) {
        rule_id key = write_free_key(o, compiler_intersect(c, regions.items[i].names, unused));
        if (key != RULE_NOTHING) LIST_ADD(c->w, ways, write_member(o, key, regions.items[i].value));
    }
    return rule_choice(c, ways.items, ways.count);
}

/* ---- The whole object ---- */

/* Listed names become members, so that none is written twice. */
static void read_names(object_writer *o) {
    schema_reader *r = o->r;
    condition_list conditions = o->form.names;
    LIST_ADD(r->w, conditions, condition_of_types(r, TYPE_STRING));
    shape_list shapes = shapes_of(r, conditions);
    for (uint32_t i = 0; i < shapes.count; i++) {
        text_form names = form_of_string(r, &shapes.items[i]);
        LIST_ADD(r->w, o->names, names);
        for (uint32_t j = 0; j < names.words.count; j++)
            object_form_member(r, &o->form, names.words.items[j]);
    }
}

typedef struct ranked_member {
    uint32_t rank;
    member_form member;
} ranked_member;

static int compare_ranks(const void *left, const void *right) {
    const ranked_member *a = left, *b = right;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

/* One order serves every shape, or two branches of a union could write one value in two ways.
 * Members of any name have no order, so there is at most one. */
static void make_canonical(object_writer *o) {
    object_form *form = &o->form;
    uint32_t count = form->members.count;
    ranked_member *ranked = workspace_allocate(o->r->w, count, sizeof *ranked);
    for (uint32_t i = 0; i < count; i++) {
        span name = form->members.items[i].name;
        ranked[i].rank = key_table_add(o->r->w, &o->out->canonical_order, name.bytes, name.length);
        ranked[i].member = form->members.items[i];
    }
    qsort(ranked, count, sizeof *ranked, compare_ranks);
    for (uint32_t i = 0; i < count; i++) form->members.items[i] = ranked[i].member;
    if (count == 0 && form->count.max > 1) form->count.max = 1;
}

static member_order order_of(const object_writer *o) {
    if (o->out->is_canonical) return ORDER_FIXED;
    return o->out->style->is_arguments || !o->form.is_declared ? ORDER_ANY : ORDER_OF_REQUIRED;
}

rule_id write_object(writer *out, const shape *s, bool is_outer) {
    compiler *c = out->c;
    bool is_tagged = is_outer && !out->style->is_python;
    object_writer o = {.out = out,
                       .r = &out->reader,
                       .is_tagged = is_tagged,
                       .is_call = is_outer && !is_tagged,
                       .has_bare_keys = is_outer || out->style->quote,
                       .form = form_of_object(&out->reader, s)};
    read_names(&o);
    if (out->is_canonical) make_canonical(&o);
    id_list children = {0};
    bool *is_required = workspace_allocate(c->w, o.form.members.count, sizeof *is_required);
    int32_t required = 0;
    for (uint32_t i = 0; i < o.form.members.count; i++) {
        LIST_ADD(c->w, children, write_named_member(&o, &o.form.members.items[i]));
        is_required[i] = o.form.members.items[i].is_required;
        required += is_required[i];
    }
    members_rule members = {.is_required = is_required,
                            .separator = is_tagged ? RULE_EMPTY : out->comma,
                            .extra = write_other_member(&o),
                            .order = order_of(&o)};
    if (members.extra != RULE_NOTHING && o.form.count.min > required + 1)
        condition_refuse(o.r, o.form.fewest,
                         "more than one member of any name would be needed, and names may repeat");
    rule_id content = rule_members(c, children, members, o.form.count);
    bool may_be_empty = required == 0 && o.form.count.min == 0;
    if (is_tagged) return may_be_empty ? CHOICE(c, RULE_EMPTY, content) : content;
    return write_brackets(out, o.is_call ? "()" : "{}", content, may_be_empty);
}
