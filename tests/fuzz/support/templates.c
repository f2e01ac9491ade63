#include <string.h>

#include "base/json.h"
#include "fuzz.h"
#include "text/jinja/jinja.h"

void fuzz_render(const jinja_template *compiled, const char *variables) {
    json_object *parsed;
    if (json_parse_text(variables, strlen(variables), &parsed, NULL) != LATHE_OK) return;
    lathe_error error;
    jinja_output output;
    lathe_status status = jinja_render(compiled, parsed, NULL, &(jinja_budget){0}, &output, &error);
    if (fuzz_succeeded(status, &error)) {
        REQUIRE(fuzz_is_utf8(output.text, output.length));
        for (size_t i = 0; i < output.length; i++)
            REQUIRE((uint8_t)output.from_user[i] <= JINJA_FROM_RESULT);
    }
    jinja_output_free(&output);
    json_object_put(parsed);
}
