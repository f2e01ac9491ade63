/* What every stage of a conversion uses: its log, and settings under either format's keys. */
#include "convert/conversion.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/message.h"

void conversion_log(const conversion *c, bool is_warning, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    message_log(c->options.log, c->options.context, is_warning, format, arguments);
    va_end(arguments);
}

typedef struct full_key {
    char text[128];
} full_key;

static full_key spell_key(const conversion *c, bool is_gguf, const char *key) {
    full_key full;
    snprintf(full.text, sizeof full.text, "%s%s%s", is_gguf ? c->notes.architecture.gguf : "",
             is_gguf ? "." : "", key);
    return full;
}

json_object *conversion_set(conversion *c, const char *key, json_object *value) {
    return json_put(&c->failed, c->model.settings,
                    spell_key(c, c->target->has_gguf_names, key).text, value);
}

void conversion_unset(conversion *c, const char *key) {
    json_object_object_del(c->model.settings, spell_key(c, c->target->has_gguf_names, key).text);
}

json_object *conversion_stated(const conversion *c, const char *key) {
    return json_get(c->notes.stated, spell_key(c, c->notes.is_gguf, key).text);
}

json_object *conversion_real(double value) {
    char text[40];
    for (int digits = 7; digits <= 9; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == (float)value) break;
    }
    double short_value = strtod(text, NULL);
    char *comma = strchr(text, ','); /* of the caller's locale */
    if (comma) *comma = '.';
    if (!strpbrk(text, ".e")) memcpy(text + strlen(text), ".0", sizeof ".0");
    return json_object_new_double_s(short_value, text);
}
