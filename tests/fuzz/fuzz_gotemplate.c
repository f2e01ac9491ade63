/* A Go template, then optionally a form feed and its variables. */
#include <string.h>

#include "support/fuzz.h"
#include "text/gotemplate/go_template.h"
#include "text/reply/learned_format.h"

static const char USUAL_VARIABLES[] =
    "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": "
    "{\"required\": [\"a\"], \"properties\": {\"a\": {\"type\": [\"string\", \"null\"]}, \"b\": "
    "{\"anyOf\": [{}], \"enum\": [1, null], \"properties\": {}}}}}}], \"messages\": [{\"role\": "
    "\"system\", \"content\": \"h\\u00e9\"}, {\"role\": \"user\", \"content\": \"<a>\"}, "
    "{\"role\": \"assistant\", \"reasoning_content\": \"r\", \"tool_calls\": [{\"function\": "
    "{\"name\": \"f\", \"arguments\": {\"n\": [2.5e300, 18446744073709551615, {}]}}}]}, "
    "{\"role\": \"tool\", \"content\": \"t\"}]}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_input input = {data, size};
    char *source = fuzz_take_text(&input), *variables = fuzz_take_text(&input);
    lathe_error error;
    jinja_template *compiled;
    lathe_status status = go_template_compile(source, strlen(source), &compiled, &error);
    free(source); /* the tree keeps none of it */
    if (fuzz_succeeded(status, &error))
        fuzz_render(compiled, *variables ? variables : USUAL_VARIABLES);
    learned_format *learned = NULL;
    if (compiled) fuzz_succeeded(learned_format_create(compiled, &learned, &error), &error);
    free(learned);
    jinja_free(compiled);
    free(variables);
    return 0;
}
