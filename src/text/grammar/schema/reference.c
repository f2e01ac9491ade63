/* Following $ref within one document. Nothing is ever fetched. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/schema/condition.h"

typedef struct search {
    workspace *w;
    const char *keyword, *name; /* "$id" or "$anchor", and its value */
    json_object *found;
    int count;
} search;

static bool is_resource(json_object *schema) {
    return json_get_string(schema, "$id", "#")[0] != '#';
}

static bool is_sought(const search *s, json_object *schema) {
    const char *id = json_get_string(schema, "$id", "");
    bool is_old_anchor = strcmp(s->keyword, "$anchor") == 0 && id[0] == '#';
    return strcmp(is_old_anchor ? id + 1 : json_get_string(schema, s->keyword, ""), s->name) == 0;
}

static void search_in(search *s, json_object *value) {
    workspace_spend(s->w, 16);
    for (size_t i = 0; i < json_length(value); i++)
        if (!is_resource(json_object_array_get_idx(value, i)) || strcmp(s->keyword, "$id") == 0)
            search_in(s, json_object_array_get_idx(value, i));
    if (!json_object_is_type(value, json_type_object)) return;
    if (is_sought(s, value)) {
        s->found = value;
        s->count++;
    }
    json_object_object_foreach(value, key, member) {
        bool is_data = strcmp(key, "const") == 0 || strcmp(key, "enum") == 0 ||
                       strcmp(key, "default") == 0 || strcmp(key, "examples") == 0;
        /* An anchor is not seen from outside its own resource. */
        if (!is_data && (!is_resource(member) || strcmp(s->keyword, "$id") == 0))
            search_in(s, member);
    }
}

/* NULL unless there is just one. */
static json_object *find_named(workspace *w, json_object *within, const char *keyword,
                               const char *name) {
    search s = {.w = w, .keyword = keyword, .name = name};
    search_in(&s, within);
    return s.count == 1 ? s.found : NULL;
}

static void undo_percent_escapes(char *text) {
    char *out = text;
    for (const char *in = text; *in; in++) {
        bool is_escape = *in == '%' && isxdigit((uint8_t)in[1]) && isxdigit((uint8_t)in[2]);
        *out++ = is_escape ? (char)strtol((char[]){in[1], in[2], 0}, NULL, 16) : *in;
        if (is_escape) in += 2;
    }
    *out = '\0';
}

static void undo_tilde_escapes(char *text) {
    char *out = text;
    for (const char *in = text; *in; in++) {
        bool is_escape = *in == '~' && (in[1] == '0' || in[1] == '1');
        *out++ = is_escape ? "~/"[in[1] - '0'] : *in;
        in += is_escape;
    }
    *out = '\0';
}

/* `steps` is a JSON pointer after its first slash, and is overwritten. */
static json_object *follow_pointer(json_object **resource, char *steps) {
    json_object *at = *resource;
    while (steps && at) {
        char *step = strsep(&steps, "/"), *end;
        undo_tilde_escapes(step);
        size_t index = strtoul(step, &end, 10);
        bool is_index = end != step && !*end && index < json_length(at);
        at = is_index ? json_object_array_get_idx(at, index) : json_get(at, step);
        if (is_resource(at)) *resource = at;
    }
    return at;
}

condition *reference_follow(schema_reader *r, const char *reference) {
    char *fragment = workspace_print(r->w, "%s", reference), *address = strsep(&fragment, "#");
    json_object *resource =
        *address ? find_named(r->w, r->root, "$id", address) : r->where->resource;
    json_object *target = resource;
    if (resource && fragment && *fragment) {
        undo_percent_escapes(fragment);
        target = *fragment == '/' ? follow_pointer(&resource, fragment + 1)
                                  : find_named(r->w, resource, "$anchor", fragment);
    }
    if (target)
        return condition_of_schema(r, target, (site){.step = reference, .resource = resource});
    return condition_unenforced(
        r, TYPE_ANY, workspace_print(r->w, "\"%s\" is not found in this schema", reference));
}
