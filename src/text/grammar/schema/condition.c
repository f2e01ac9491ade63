/* Making conditions, and negating them. */
#include "text/grammar/schema/condition.h"

#include "text/utf8.h"

condition *condition_new(schema_reader *r, condition made) {
    condition *copy = workspace_allocate(r->w, 1, sizeof *copy);
    *copy = made;
    copy->id = r->condition_count++;
    copy->where = r->where;
    copy->keyword = r->keyword;
    return copy;
}

condition *condition_of_types(schema_reader *r, unsigned types) {
    return condition_new(r, (condition){.kind = CONDITION_TYPES, .types = types});
}

condition *condition_of_list(schema_reader *r, condition_kind kind, condition_list children) {
    if (children.count == 0) return kind == CONDITION_ALL ? r->always : r->never;
    if (children.count == 1) return children.items[0];
    return condition_new(r, (condition){.kind = kind, .children = children});
}

condition *condition_of_pair(schema_reader *r, condition_kind kind, condition *a, condition *b) {
    condition_list pair = {0};
    LIST_ADD(r->w, pair, a);
    LIST_ADD(r->w, pair, b);
    return condition_of_list(r, kind, pair);
}

condition *condition_of_count(schema_reader *r, unsigned types, int32_t min, int32_t max) {
    return condition_new(r, (condition){CONDITION_COUNT, types, .range = {min, max}});
}

condition *condition_of_items(schema_reader *r, int32_t first, int32_t last, condition *child) {
    return condition_new(
        r, (condition){CONDITION_ITEMS, TYPE_ARRAY, .child = child, .range = {first, last}});
}

condition *condition_of_property(schema_reader *r, span name, condition *child) {
    return condition_new(
        r, (condition){CONDITION_PROPERTY, TYPE_OBJECT, .child = child, .name = name});
}

condition *condition_of_required(schema_reader *r, span name) {
    return condition_new(r, (condition){CONDITION_REQUIRED, TYPE_OBJECT, .name = name});
}

condition *condition_unenforced(schema_reader *r, unsigned types, const char *reason) {
    reason = workspace_print(r->w, "%s", reason); /* it may be the last failure's message */
    return condition_new(r, (condition){CONDITION_UNENFORCED, types, .reason = reason});
}

condition *condition_not(schema_reader *r, condition *negated) {
    if (!negated->opposite)
        negated->opposite = condition_new(r, (condition){CONDITION_NOT, .opposite = negated});
    return negated->opposite;
}

condition *condition_of_schema(schema_reader *r, json_object *schema, site where) {
    if (json_object_is_type(schema, json_type_boolean))
        return json_object_get_boolean(schema) ? r->always : r->never;
    if (!json_object_is_type(schema, json_type_object))
        return condition_unenforced(r, TYPE_ANY, "a schema must be an object, true or false");
    if (json_object_object_length(schema) == 0) return r->always;
    uintptr_t address = (uintptr_t)schema;
    uint32_t id = key_table_add(r->w, &r->schemas, &address, sizeof address);
    if (!r->schemas.entries.items[id].value) {
        site *kept = workspace_allocate(r->w, 1, sizeof *kept);
        *kept = where;
        if (json_get_string(schema, "$id", "#")[0] != '#') kept->resource = schema;
        condition *made = condition_new(r, (condition){CONDITION_UNREAD, .json = schema});
        made->where = kept;
        r->schemas.entries.items[id].value = made;
    }
    return (condition *)r->schemas.entries.items[id].value;
}

condition *schema_reader_start(schema_reader *r, compiler *c, json_object *root, rigour level) {
    *r = (schema_reader){.c = c, .w = c->w, .root = root, .rigour = level};
    r->always = condition_of_types(r, TYPE_ANY);
    r->never = condition_of_types(r, 0);
    r->always->opposite = r->never;
    r->never->opposite = r->always;
    return condition_of_schema(r, root, (site){.step = "#", .resource = root});
}

span_list condition_words(schema_reader *r, const condition *listed) {
    span_list words = {0};
    for (uint32_t i = 0; i < listed->values.count; i++) {
        json_object *value = listed->values.items[i];
        LIST_ADD(r->w, words,
                 json_is_number(value) ? number_spelling(r->w, value) : span_of_json(value));
    }
    span_list_sort(r->w, &words);
    return words;
}

static const char *pointer_to(workspace *w, const site *where) {
    const char *own =
        where->key ? workspace_print(w, "%s/%s", where->step, where->key) : where->step;
    return where->parent ? workspace_print(w, "%s/%s", pointer_to(w, where->parent), own) : own;
}

void condition_refuse(schema_reader *r, const condition *culprit, const char *reason) {
    enum { MAX_POINTER_BYTES = 200, WORK_FOR_MESSAGE = 1 << 20 };
    if (r->rigour != RIGOUR_EXACT) return;
    if (!culprit->where) workspace_fail(r->w, "%s", reason);
    r->w->work_limit = r->w->work + WORK_FOR_MESSAGE; /* the reason may be that it is spent */
    span pointer = span_of(pointer_to(r->w, culprit->where));
    size_t cut = pointer.length > MAX_POINTER_BYTES ? pointer.length - MAX_POINTER_BYTES : 0;
    while (utf8_is_continuation(pointer.bytes[cut])) cut++;
    workspace_fail(r->w, "\"%s\" at %s%s cannot be enforced: %s", culprit->keyword,
                   cut ? "..." : "", pointer.bytes + cut, reason);
}

/* ---- Negation ---- */

static condition *negate_each(schema_reader *r, condition_kind kind, condition_list children) {
    condition_list negated = {0};
    for (uint32_t i = 0; i < children.count; i++)
        LIST_ADD(r->w, negated, condition_not(r, children.items[i]));
    return condition_of_list(r, kind, negated);
}

static condition *none_or_several(schema_reader *r, condition_list children) {
    condition_list ways = {0};
    LIST_ADD(r->w, ways, negate_each(r, CONDITION_ALL, children));
    for (uint32_t i = 0; i < children.count; i++)
        for (uint32_t j = 0; j < i; j++)
            LIST_ADD(r->w, ways,
                     condition_of_pair(r, CONDITION_ALL, children.items[j], children.items[i]));
    return condition_of_list(r, CONDITION_ANY, ways);
}

static condition *beyond(schema_reader *r, condition_kind kind, json_object *value,
                         bool is_exclusive) {
    return condition_new(r, (condition){kind, TYPE_NUMBER, .bound = {value, is_exclusive}});
}

static condition *not_listed(schema_reader *r, const condition *listed) {
    if (listed->types == TYPE_STRING) {
        const automaton *others = automaton_other_than(r->w, condition_words(r, listed));
        return condition_new(r, (condition){CONDITION_PATTERN, TYPE_STRING, .language = others});
    }
    condition_list each = {0};
    for (uint32_t i = 0; i < listed->values.count; i++) {
        json_object *value = listed->values.items[i];
        LIST_ADD(r->w, each,
                 condition_of_pair(r, CONDITION_ANY, beyond(r, CONDITION_MAXIMUM, value, true),
                                   beyond(r, CONDITION_MINIMUM, value, true)));
    }
    return condition_of_list(r, CONDITION_ALL, each);
}

condition *condition_first_item_breaks(schema_reader *r, const condition *items) {
    int32_t first = items->range.min;
    return condition_of_pair(r, CONDITION_ALL,
                             condition_of_count(r, TYPE_ARRAY, first + 1, UNLIMITED),
                             condition_of_items(r, first, first, condition_not(r, items->child)));
}

/* What a value of the condition's own types must be, to break it. */
static condition *way_to_break(schema_reader *r, condition *kept) {
    if (kept->child == r->always || kept->kind == CONDITION_DECLARED) return r->never;
    switch (kept->kind) {
    case CONDITION_LISTED: return not_listed(r, kept);
    case CONDITION_COUNT: {
        count_range range = kept->range;
        condition *fewer = condition_of_count(r, kept->types, 0, range.min - 1);
        condition *more = condition_of_count(r, kept->types, range.max + 1, UNLIMITED);
        return condition_of_pair(r, CONDITION_ANY, range.min > 0 ? fewer : r->never,
                                 range.max < UNLIMITED ? more : r->never);
    }
    case CONDITION_MINIMUM:
        return beyond(r, CONDITION_MAXIMUM, kept->bound.value, !kept->bound.is_exclusive);
    case CONDITION_MAXIMUM:
        return beyond(r, CONDITION_MINIMUM, kept->bound.value, !kept->bound.is_exclusive);
    case CONDITION_PATTERN: {
        const automaton *rest = compiler_subtract(r->c, compiler_any_text(r->c), kept->language);
        return condition_new(r, (condition){CONDITION_PATTERN, TYPE_STRING, .language = rest});
    }
    case CONDITION_ITEMS:
        if (kept->range.max != kept->range.min && kept->child != r->never) break;
        return condition_first_item_breaks(r, kept);
    case CONDITION_PROPERTY:
        return condition_of_pair(
            r, CONDITION_ALL, condition_of_required(r, kept->name),
            condition_of_property(r, kept->name, condition_not(r, kept->child)));
    case CONDITION_REQUIRED: return condition_of_property(r, kept->name, r->never);
    case CONDITION_UNENFORCED: return condition_unenforced(r, kept->types, kept->reason);
    case CONDITION_MULTIPLE: return condition_unenforced(r, kept->types, REASON_NEGATED);
    default: break;
    }
    return condition_new(r, (condition){CONDITION_BREACH, kept->types, .child = kept});
}

static condition *negate(schema_reader *r, condition *kept) {
    r->where = kept->where;
    r->keyword = kept->keyword;
    switch (kept->kind) {
    case CONDITION_ALL: return negate_each(r, CONDITION_ANY, kept->children);
    case CONDITION_ANY: return negate_each(r, CONDITION_ALL, kept->children);
    case CONDITION_ONE: return none_or_several(r, kept->children);
    case CONDITION_TYPES: return condition_of_types(r, TYPE_ANY & ~kept->types);
    default:
        return condition_of_pair(r, CONDITION_ALL, condition_of_types(r, kept->types),
                                 way_to_break(r, kept));
    }
}

/* ---- Opening ---- */

static void open_in_place(schema_reader *r, condition *closed) {
    condition_list children = {0};
    if (closed->kind == CONDITION_UNREAD) {
        r->where = closed->where;
        children = keywords_read(r, closed->json);
    } else if (closed->kind == CONDITION_NOT) {
        open_in_place(r, closed->opposite);
        LIST_ADD(r->w, children, negate(r, closed->opposite));
    } else {
        return;
    }
    closed->kind = CONDITION_ALL;
    closed->children = children;
}

condition *condition_open(schema_reader *r, condition *closed) {
    /* Seeing through bare references lets all uses of a definition share its rules. A cycle of
     * them is left for the caller to find. */
    enum { MAX_LINKS = 8 };
    for (int links = 0;; links++) {
        open_in_place(r, closed);
        if (closed->kind != CONDITION_ALL || closed->children.count > 1 || links == MAX_LINKS)
            return closed;
        closed = condition_of_list(r, CONDITION_ALL, closed->children);
    }
}
