/* A Modelfile's text. What is read is plain JSON, and its system prompt survives being written. */
#include <string.h>

#include "base/json.h"
#include "hub/modelfile.h"
#include "support/fuzz.h"

static void check_round_trip(const char *system) {
    if (strstr(system, "\"\"\"")) return; /* the format has no way to escape these */
    lathe_model_files files = {.system = system};
    buffer text = {0};
    modelfile_write(&text, &(hub_model){.files = &files}, "base");
    json_object *again;
    REQUIRE(modelfile_parse(text.data, text.length, &again, NULL) == LATHE_OK);
    REQUIRE(strcmp(json_get_string(again, "system", ""), system) == 0);
    json_object_put(again);
    buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_object *recipe, *copy = NULL;
    lathe_error error;
    lathe_status status = modelfile_parse((const char *)data, size, &recipe, &error);
    REQUIRE(status == LATHE_OK || strstr(error.message, "line"));
    if (status == LATHE_OK) {
        const char *json = json_object_to_json_string(recipe);
        REQUIRE(json_parse_text(json, strlen(json), &copy, NULL) == LATHE_OK);
        check_round_trip(json_get_string(recipe, "system", ""));
    }
    json_object_put(copy);
    json_object_put(recipe);
    return 0;
}
