/* Breaking a condition whose opposite no condition states, such as "some item is not a string".
 * What is given here is enough to break it, so a few valid values are lost and none is gained. */
#include "text/grammar/schema/shape.h"

static condition *both(schema_reader *r, condition *a, condition *b) {
    return condition_of_pair(r, CONDITION_ALL, a, b);
}

static condition *string_lacks_mark(schema_reader *r, const condition *format) {
    char mark = format_mark(json_object_get_string(format->json));
    if (!mark) return r->never;
    const automaton *language = compiler_regex(r->c, workspace_print(r->w, "[^%c]*", mark));
    return condition_new(r, (condition){CONDITION_PATTERN, TYPE_STRING, .language = language});
}

/* There is a member, and every member breaks the condition. */
static condition *every_member_breaks(schema_reader *r, const condition *keys) {
    const automaton *covered = keys->language ? keys->language : compiler_any_text(r->c);
    if (json_object_is_type(keys->json, json_type_object)) {
        span_list exempt = {0};
        json_object_object_foreach(keys->json, name, schema) {
            (void)schema;
            LIST_ADD(r->w, exempt, span_of(name));
        }
        covered = compiler_intersect(r->c, covered, automaton_other_than(r->w, exempt));
    }
    condition *name =
        condition_new(r, (condition){CONDITION_PATTERN, TYPE_STRING, .language = covered});
    condition *names = condition_new(r, (condition){CONDITION_NAMES, TYPE_OBJECT, .child = name});
    condition *values = condition_new(
        r, (condition){CONDITION_KEYS, TYPE_OBJECT, .child = condition_not(r, keys->child)});
    return both(r, condition_of_count(r, TYPE_OBJECT, 1, UNLIMITED), both(r, names, values));
}

/* One of the members that the shape names breaks the condition. */
static condition *some_member_breaks(schema_reader *r, const condition *keys, const shape *s) {
    object_form form = form_of_object(r, s);
    if (!form.is_declared) return every_member_breaks(r, keys);
    condition_list ways = {0};
    for (uint32_t i = 0; i < form.members.count; i++) {
        const member_form *member = &form.members.items[i];
        if (!keys_cover(r, keys, member->name)) continue;
        if (member->is_required && keys->child == r->never) return r->always;
        LIST_ADD(r->w, ways,
                 both(r, condition_of_required(r, member->name),
                      condition_of_property(r, member->name, condition_not(r, keys->child))));
    }
    return condition_of_list(r, CONDITION_ANY, ways);
}

condition *narrow_breach(schema_reader *r, const condition *kept, const shape *s) {
    r->where = kept->where;
    r->keyword = kept->keyword;
    if (!r->narrowed) r->narrowed = kept;
    if (kept->kind == CONDITION_ITEMS) return condition_first_item_breaks(r, kept);
    if (kept->kind == CONDITION_FORMAT) return string_lacks_mark(r, kept);
    return kept->kind == CONDITION_KEYS ? some_member_breaks(r, kept, s) : r->never;
}
