/* Attributes, items and slices. */
#include "base/common.h"
#include "text/jinja/builtins.h"
#include "text/jinja/interpreter.h"

static value missing(void) { return (value){.kind = VALUE_MISSING}; }

static value dict_item(context *c, const dict *d, value key) {
    const value *found = jinja_dict_find(c, d, key);
    return found ? *found : missing();
}

static value method(context *c, value v, const builtin *table, text name) {
    const builtin *found = jinja_find_builtin(table, name);
    if (!found) return missing();
    /* Methods that would change their subject are listed with no function: the sandbox's rule. */
    if (!found->function) return value_undefined(name, "read-only value");
    value *subject = jinja_allocate(c, 1, sizeof *subject);
    *subject = v;
    return (value){.kind = VALUE_FUNCTION, .function = {found, subject}};
}

value jinja_own_attribute(context *c, value v, text name) {
    switch (v.kind) {
    case VALUE_STRING: return method(c, v, jinja_string_methods, name);
    case VALUE_LIST: return method(c, v, jinja_list_methods, name);
    case VALUE_TUPLE:
    case VALUE_RANGE:
        if (v.is_group && v.list.length == 2 && (text_is(name, "grouper") || text_is(name, "list")))
            return sequence_item(v.list, text_is(name, "list"));
        return method(c, v, jinja_tuple_methods, name);
    case VALUE_DICT: return method(c, v, jinja_dict_methods, name);
    case VALUE_NAMESPACE: return dict_item(c, v.dict, value_string(name));
    case VALUE_LOOP: {
        value found = jinja_loop_attribute(c, v.loop, name);
        return found.kind != VALUE_MISSING ? found : method(c, v, jinja_loop_methods, name);
    }
    case VALUE_CYCLER:
        if (text_is(name, "current")) return sequence_item(v.cursor->items, v.cursor->position);
        return method(c, v, jinja_cycler_methods, name);
    case VALUE_MACRO:
        return text_is(name, "name") ? value_string(v.macro.definition->name) : missing();
    case VALUE_FUNCTION:
        if (strcmp(v.function.builtin->name, "dict") != 0) return missing();
        return text_is(name, "fromkeys") ? method(c, v, jinja_dict_methods, name) : missing();
    default: return missing();
    }
}

static value character_at(context *c, value v, int64_t index) {
    size_t start = jinja_character_offset(c, v.string, index), end = start;
    bool is_clamped = index < -1 && jinja_character_offset(c, v.string, index + 1) == 0;
    if (is_clamped || start == v.string.length) return missing();
    jinja_next_character(v.string, &end);
    return value_string_like(v, text_part(v.string, start, end));
}

static value own_item(context *c, value v, value key) {
    if (v.kind == VALUE_DICT) return dict_item(c, v.dict, key);
    if (!is_integral(key)) return missing();
    if (v.kind == VALUE_STRING) return character_at(c, v, key.integer);
    if (!is_indexed(v)) return missing();
    int64_t index = key.integer < 0 ? key.integer + v.list.length : key.integer;
    return index >= 0 && index < v.list.length ? sequence_item(v.list, index) : missing();
}

value jinja_attribute(context *c, value v, text name) {
    jinja_require_defined(c, v);
    value found = jinja_own_attribute(c, v, name);
    if (found.kind == VALUE_MISSING) found = own_item(c, v, value_string(name));
    return value_or(found, value_undefined(name, jinja_type_name(v)));
}

value jinja_item(context *c, value v, value key) {
    jinja_require_defined(c, v);
    value found = own_item(c, v, key);
    if (found.kind == VALUE_MISSING && key.kind == VALUE_STRING)
        found = jinja_own_attribute(c, v, key.string);
    if (found.kind != VALUE_MISSING) return found;
    return value_undefined(jinja_to_text(c, key), jinja_type_name(v));
}

static int64_t slice_bound(context *c, value bound, int64_t length, int64_t step, int64_t absent) {
    if (!is_given(bound)) return absent;
    int64_t index = jinja_require_integer(c, bound);
    if (index < 0) return max64(index + length, step < 0 ? -1 : 0);
    return min64(index, step < 0 ? length - 1 : length);
}

static sequence slice_items(context *c, sequence s, value start, value stop, int64_t step) {
    int64_t first = slice_bound(c, start, s.length, step, step < 0 ? s.length - 1 : 0);
    int64_t end = slice_bound(c, stop, s.length, step, step < 0 ? -1 : s.length);
    if (step < 0 ? end >= first : end <= first) return (sequence){.step = 1};
    sequence part = sequence_part(s, first, (end - first + (step < 0 ? 1 : -1)) / step + 1);
    if (part.length > 1 && step != 1) {
        part.step *= step;
        part.room = NULL;
    }
    return part;
}

static text slice_text(context *c, value v, value start, value stop, int64_t step) {
    text t = v.string;
    if (step == 1) {
        size_t first = 0, end = t.length;
        if (is_given(start)) first = jinja_character_offset(c, t, jinja_require_integer(c, start));
        if (is_given(stop)) end = jinja_character_offset(c, t, jinja_require_integer(c, stop));
        return text_part(t, first, end > first ? end : first);
    }
    sequence characters = slice_items(c, jinja_iterate(c, v), start, stop, step);
    size_t begin = jinja_begin(c);
    for (int64_t i = 0; i < characters.length; i++)
        jinja_write(c, sequence_item(characters, i).string);
    return jinja_end(c, begin);
}

value jinja_slice(context *c, value v, value start, value stop, value step) {
    jinja_require_defined(c, v);
    int64_t stride = is_given(step) ? jinja_require_integer(c, step) : 1;
    if (stride == 0) jinja_fail(c, "a slice's step cannot be zero");
    if (v.kind == VALUE_STRING) return value_string_like(v, slice_text(c, v, start, stop, stride));
    if (!is_indexed(v)) jinja_fail(c, "%s cannot be sliced", jinja_type_name(v));
    v.list = slice_items(c, v.list, start, stop, stride);
    return v;
}
