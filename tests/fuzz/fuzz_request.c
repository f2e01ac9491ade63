/* A path, a space and a request's body. The model computes nothing. */
#include <string.h>

#include "../unit/fake_backend.h"
#include "engine/model.h"
#include "server/problem.h"
#include "support/fuzz.h"
#include "support/in_process.h"

enum { PATIENCE = 200 };

static bool is_reranker; /* the model is loaded as one for the route that needs it */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses this name */
__typeof__(lathe_model_load_files) __wrap_lathe_model_load_files;
lathe_status __wrap_lathe_model_load_files(const lathe_model_files *files,
                                           const lathe_model_options *options, lathe_model **model,
                                           lathe_error *error) {
    lathe_status status = model_load_on(&fake_backend, files, options, model, error);
    if (status == LATHE_OK && is_reranker) (*model)->spec.traits.recipe.pair = PAIR_QUESTION;
    return status;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* Every line that starts a value holds a whole one, in either framing. */
static void check_stream(const char *line) {
    for (size_t length; line && *line; line += length + (line[length] != '\0')) {
        if (strncmp(line, "data: ", 6) == 0) line += 6;
        length = strcspn(line, "\n");
        REQUIRE(*line != '{' || fuzz_is_json(line, length));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_started;
    if (!has_started) {
        in_process_start(fuzz_chat_model());
        REQUIRE(atexit(in_process_stop) == 0);
        has_started = true;
    }
    bool reranks = size > strlen("/rerank") && memcmp(data, "/rerank", strlen("/rerank")) == 0;
    if (reranks != is_reranker) in_process_unload();
    is_reranker = reranks;
    answer got = in_process_call((const char *)data, size, PATIENCE);
    if (!got.status) return 0;
    /* The fake back end's own failures are the only ones that are not the client's. */
    REQUIRE(got.status < STATUS_INTERNAL || strstr(got.problem, "NaN") ||
            strstr(got.problem, "fake"));
    REQUIRE(fuzz_is_utf8(got.body.data, got.body.length));
    if (got.is_stream)
        check_stream(got.body.data);
    else
        REQUIRE(fuzz_is_json(got.body.data, got.body.length));
    REQUIRE(in_process_is_idle());
    buffer_free(&got.body);
    return 0;
}
