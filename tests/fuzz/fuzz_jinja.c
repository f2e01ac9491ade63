/* A template, then optionally a form feed and its variables. */
#include <string.h>

#include "support/fuzz.h"
#include "text/jinja/jinja.h"

/* The names that tests/reference/text/jinja_snippets.txt and chat templates use. */
static const char USUAL_VARIABLES[] =
    "{\"text\": \"h\\u00e9llo w \\u4e16\", \"items\": [3, 1, 2, 1], \"numbers\": [1.0, 2.5e300, "
    "-9223372036854775808, 18446744073709551615], \"person\": {\"name\": \"Z\", \"age\": 30, "
    "\"tags\": [\"a\", null]}, \"people\": [{\"name\": \"b\", \"age\": 3, \"city\": \"O\"}, "
    "{\"name\": \"C\", \"age\": 2}], \"schema\": {\"type\": \"array\", \"items\": {}}, "
    "\"messages\": [{\"role\": \"user\", \"content\": \"a\"}, {\"role\": \"assistant\", "
    "\"content\": \"\", \"tool_calls\": [{\"id\": \"abcdefghi\", \"function\": {\"name\": \"f\", "
    "\"arguments\": {\"n\": 1}}}]}], \"bos_token\": \"<s>\", \"eos_token\": \"</s>\"}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_input input = {data, size};
    char *source = fuzz_take_text(&input), *variables = fuzz_take_text(&input);
    lathe_error error;
    jinja_template *compiled;
    if (fuzz_succeeded(jinja_compile(source, strlen(source), &compiled, &error), &error))
        fuzz_render(compiled, *variables ? variables : USUAL_VARIABLES);
    jinja_free(compiled);
    free(source);
    free(variables);
    return 0;
}
