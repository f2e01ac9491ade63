/* Values as Go's encoding/json writes them: compact, with HTML's signs escaped. */
#include "text/gotemplate/value.h"

static bool needs_escape(int32_t character) {
    return character < ' ' || (character < 0x80 && strchr("\"\\<>&", character)) ||
           character == 0x2028 || character == 0x2029;
}

static void write_string(context *c, text t) {
    static const char LETTERS[128] = {['\n'] = 'n', ['\r'] = 'r',  ['\t'] = 't', ['\b'] = 'b',
                                      ['\f'] = 'f', ['\\'] = '\\', ['"'] = '"'};
    jinja_spend(c, (int64_t)t.length / 2);
    go_write_mark(c, "\"");
    size_t copied = 0;
    for (size_t at = 0; at < t.length;) {
        size_t start = at;
        int32_t character = go_next_character(t, &at);
        if (!needs_escape(character)) continue;
        jinja_write(c, text_part(t, copied, start));
        if (character >= 0 && character < 128 && LETTERS[character])
            jinja_printf(c, text_origin(t, start), "\\%c", LETTERS[character]);
        else
            jinja_printf(c, text_origin(t, start), "\\u%04x", character < 0 ? 0xFFFD : character);
        copied = at;
    }
    jinja_write(c, text_part(t, copied, t.length));
    go_write_mark(c, "\"");
}

/* As JavaScript prints a number, whose exponent has no leading zero. */
static void write_float(context *c, double x) {
    text t = go_shortest_float(c, x, -6, 20);
    bool is_padded = t.length > 4 && memcmp(t.bytes + t.length - 4, "e-0", 3) == 0;
    jinja_write(c, is_padded ? text_part(t, 0, t.length - 2) : t);
    if (is_padded) jinja_write(c, text_part(t, t.length - 1, t.length));
}

static void write_items(context *c, go_value v) {
    go_write_mark(c, "[");
    for (size_t i = 0; i < v.count; i++) {
        if (i > 0) go_write_mark(c, ",");
        go_write_json(c, v.items[i]);
    }
    go_write_mark(c, "]");
}

static void write_members(context *c, go_value v) {
    go_write_mark(c, "{");
    size_t written = 0;
    for (size_t i = 0; i < v.count; i++) {
        const go_member *member = &v.members[i];
        if (v.kind == GO_STRUCT && !member->json_name) continue;
        if (written++) go_write_mark(c, ",");
        write_string(c, v.kind == GO_STRUCT ? text_of(member->json_name) : member->name);
        go_write_mark(c, ":");
        go_write_json(c, member->value);
    }
    go_write_mark(c, "}");
}

void go_write_json(context *c, go_value v) {
    jinja_enter(c);
    if (go_is_absent(v) || v.is_nil)
        go_write_mark(c, "null");
    else if (v.type == GO_TYPE_NAMES && v.count == 1)
        go_write_json(c, v.items[0]);
    else if (v.kind == GO_STRING)
        write_string(c, v.string);
    else if (v.kind == GO_SLICE)
        write_items(c, v);
    else if (v.kind == GO_MAP || v.kind == GO_STRUCT)
        write_members(c, v);
    else if (v.kind == GO_FLOAT && !v.digits)
        write_float(c, v.real);
    else
        go_write_value(c, v);
    jinja_leave(c);
}
