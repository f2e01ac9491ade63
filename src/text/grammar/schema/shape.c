#include "text/grammar/schema/shape.h"

enum {
    MAX_NESTING = 600, /* formulas inside each other, and unions side by side, on one value */
    PROOF_DEPTH = 3,   /* how far inside two branches to look for a difference */
};

/* Lists that share their tails, so that each branch of a union adds to its own. */
typedef struct chain {
    condition *head;
    const struct chain *tail;
} chain;

typedef struct partial_shape {
    unsigned types;
    const chain *simple, *unions; /* newest first; the unions are still to be multiplied out */
    const chain *breaches;        /* these wait until the rest is known */
    int nesting;
} partial_shape;

typedef struct expansion {
    schema_reader *r;
    bool is_rough; /* "oneOf" is read as "anyOf", so the shapes may have too many values */
    shape_list shapes;
} expansion;

static const chain *chain_add(workspace *w, const chain *tail, condition *head) {
    chain *link = workspace_allocate(w, 1, sizeof *link);
    *link = (chain){head, tail};
    return link;
}

static void check_nesting(schema_reader *r, int nesting) {
    if (nesting > MAX_NESTING)
        workspace_fail(
            r->w,
            "a \"$ref\" refers to itself without end, or more than %d unions apply to one value",
            MAX_NESTING);
}

static void add_condition(schema_reader *r, partial_shape *p, condition *added, int nesting) {
    workspace_spend(r->w, 2);
    added = condition_open(r, added);
    check_nesting(r, nesting);
    if (added->kind == CONDITION_ALL) {
        for (uint32_t i = 0; i < added->children.count && p->types; i++)
            add_condition(r, p, added->children.items[i], nesting + 1);
    } else if (added->kind == CONDITION_ANY || added->kind == CONDITION_ONE) {
        p->unions = chain_add(r->w, p->unions, added);
    } else if (added->kind == CONDITION_TYPES) {
        p->types &= added->types;
    } else if (added->kind == CONDITION_BREACH) {
        p->breaches = chain_add(r->w, p->breaches, added);
    } else if (added->types & p->types) {
        p->simple = chain_add(r->w, p->simple, added);
    }
}

static shape finish(workspace *w, const partial_shape *p) {
    uint32_t count = 0;
    for (const chain *link = p->simple; link; link = link->tail) count++;
    shape made = {p->types, {workspace_allocate(w, count, sizeof(condition *)), count, count}};
    for (const chain *link = p->simple; link; link = link->tail)
        made.conditions.items[--count] = link->head;
    return made;
}

static partial_shape begin(schema_reader *r, condition_list conditions) {
    partial_shape p = {.types = TYPE_ANY};
    for (uint32_t i = 0; i < conditions.count; i++) add_condition(r, &p, conditions.items[i], 0);
    return p;
}

static void expand(expansion *e, partial_shape p);

/* ---- Showing that two branches of a "oneOf" have no value in common ---- */

static unsigned possible_types(schema_reader *r, partial_shape p, int depth);

static bool is_impossible(schema_reader *r, condition_list conditions, int depth) {
    /* One condition alone is hardly ever a contradiction. */
    return depth > 0 && conditions.count > 1 && !possible_types(r, begin(r, conditions), depth - 1);
}

static bool text_is_impossible(text_form form) {
    if (form.is_listed) return form.words.count == 0;
    return form.length.min > form.length.max || automaton_is_empty(form.language);
}

static bool array_is_impossible(schema_reader *r, const shape *s, int depth) {
    array_form form = form_of_array(s);
    for (int32_t i = 0; i < form.count.min && i <= form.tuple; i++)
        if (is_impossible(r, form_of_item(r, s, i), depth)) return true;
    return form.count.min > form.count.max;
}

static bool object_is_impossible(schema_reader *r, const shape *s, int depth) {
    object_form form = form_of_object(r, s);
    for (uint32_t i = 0; i < form.members.count; i++) {
        const member_form *member = &form.members.items[i];
        if (member->is_required && is_impossible(r, member->value, depth)) return true;
    }
    return form.count.min > form.count.max;
}

/* Every type that a value may have, and perhaps more. */
static unsigned possible_types(schema_reader *r, partial_shape p, int depth) {
    expansion e = {.r = r, .is_rough = true};
    expand(&e, p);
    unsigned possible = 0;
    for (uint32_t i = 0; i < e.shapes.count; i++) {
        const shape *s = &e.shapes.items[i];
        unsigned types = s->types & ~possible;
        if (types & TYPE_STRING && text_is_impossible(form_of_string(r, s))) types &= ~TYPE_STRING;
        if (types & TYPE_NUMBER && text_is_impossible(form_of_number(r, s))) types &= ~TYPE_NUMBER;
        if (types & TYPE_ARRAY && array_is_impossible(r, s, depth)) types &= ~TYPE_ARRAY;
        if (types & TYPE_OBJECT && object_is_impossible(r, s, depth)) types &= ~TYPE_OBJECT;
        possible |= types;
    }
    return possible;
}

/* The usual unions have a tag: each branch lists its values, or those of one required member.
 * Comparing those is far cheaper than the proof above, which matters as there are many pairs. */
typedef struct tag {
    const span *member; /* NULL for the value itself */
    span_list words;
} tag;
typedef LIST(tag) tag_list;

static const shape *only_shape(schema_reader *r, partial_shape p) {
    expansion e = {.r = r, .is_rough = true};
    expand(&e, p);
    return e.shapes.count == 1 ? e.shapes.items : NULL;
}

static void add_tag(schema_reader *r, tag_list *tags, const span *member, const shape *s) {
    if (!s || (s->types != TYPE_STRING && s->types & ~TYPE_NUMBER)) return;
    text_form form = s->types == TYPE_STRING ? form_of_string(r, s) : form_of_number(r, s);
    if (form.is_listed) LIST_ADD(r->w, *tags, {member, form.words});
}

static tag_list find_tags(schema_reader *r, partial_shape p) {
    tag_list tags = {0};
    const shape *s = only_shape(r, p);
    add_tag(r, &tags, NULL, s);
    if (!s || s->types != TYPE_OBJECT) return tags;
    object_form form = form_of_object(r, s);
    for (uint32_t i = 0; i < form.members.count; i++) {
        const member_form *member = &form.members.items[i];
        if (member->is_required)
            add_tag(r, &tags, &member->name, only_shape(r, begin(r, member->value)));
    }
    return tags;
}

static bool tags_conflict(workspace *w, const tag *a, const tag *b) {
    workspace_spend(w, 2 + (a->member ? (int64_t)a->member->length / 64 : 0));
    if (a->member && b->member ? !span_equals(*a->member, *b->member) : a->member != b->member)
        return false;
    for (uint32_t i = 0; i < a->words.count; i++) {
        workspace_spend(w, 4 + (int64_t)a->words.items[i].length / 64);
        if (span_list_has(b->words, a->words.items[i])) return false;
    }
    return true;
}

static bool any_tags_conflict(workspace *w, tag_list a, tag_list b) {
    for (uint32_t i = 0; i < a.count; i++)
        for (uint32_t j = 0; j < b.count; j++)
            if (tags_conflict(w, &a.items[i], &b.items[j])) return true;
    return false;
}

/* [branches][branches]: the types in which each two may overlap. */
static const uint8_t *find_overlaps(schema_reader *r, partial_shape p, condition_list branches) {
    size_t count = branches.count;
    uint8_t *overlaps = workspace_allocate(r->w, count, count);
    tag_list *tags = workspace_allocate(r->w, count, sizeof *tags);
    p.unions = NULL;
    for (size_t i = 0; i < count; i++) {
        partial_shape one = p;
        add_condition(r, &one, branches.items[i], p.nesting);
        tags[i] = find_tags(r, one);
        for (size_t j = 0; j < i; j++) {
            if (any_tags_conflict(r->w, tags[i], tags[j])) continue;
            partial_shape two = one;
            add_condition(r, &two, branches.items[j], p.nesting);
            overlaps[i * count + j] = overlaps[j * count + i] = possible_types(r, two, PROOF_DEPTH);
        }
    }
    return overlaps;
}

/* Holds for values of other types, and for those of `types` that fail `branch`. */
static condition *outside(schema_reader *r, condition *branch, unsigned types) {
    condition *failing =
        condition_of_pair(r, CONDITION_ALL, condition_of_types(r, types), condition_not(r, branch));
    return condition_of_pair(r, CONDITION_ANY, condition_of_types(r, TYPE_ANY & ~types), failing);
}

/* ---- Multiplying out ---- */

/* A breach is narrowed, so a rough shape, which must lose no value, does without it. */
static void expand_breaches(expansion *e, partial_shape p) {
    schema_reader *r = e->r;
    shape s = finish(r->w, &p);
    if (!p.breaches || e->is_rough || r->rigour != RIGOUR_EXACT) {
        LIST_ADD(r->w, e->shapes, s);
        return;
    }
    const condition *kept = p.breaches->head->child;
    p.breaches = p.breaches->tail;
    add_condition(r, &p, narrow_breach(r, kept, &s), ++p.nesting);
    expand(e, p);
}

static void expand(expansion *e, partial_shape p) {
    schema_reader *r = e->r;
    if (!p.types) return;
    if (!p.unions) {
        expand_breaches(e, p);
        return;
    }
    const condition *split = p.unions->head;
    condition_list branches = split->children;
    p.unions = p.unions->tail;
    check_nesting(r, ++p.nesting);
    bool is_exclusive = split->kind == CONDITION_ONE && !e->is_rough;
    const uint8_t *overlaps = is_exclusive ? find_overlaps(r, p, branches) : NULL;
    for (size_t i = 0; i < branches.count; i++) {
        partial_shape chosen = p;
        for (size_t j = 0; is_exclusive && j < branches.count; j++) {
            unsigned shared = overlaps[i * branches.count + j];
            if (shared) add_condition(r, &chosen, outside(r, branches.items[j], shared), p.nesting);
        }
        add_condition(r, &chosen, branches.items[i], p.nesting);
        expand(e, chosen);
    }
}

shape_list shapes_of(schema_reader *r, condition_list conditions) {
    expansion e = {.r = r};
    expand(&e, begin(r, conditions));
    for (const shape *s = e.shapes.items; s && s < e.shapes.items + e.shapes.count; s++)
        for (uint32_t i = 0; i < s->conditions.count; i++) {
            const condition *each = s->conditions.items[i];
            if (each->kind == CONDITION_UNENFORCED && each->types & s->types)
                condition_refuse(r, each, each->reason);
        }
    return e.shapes;
}
