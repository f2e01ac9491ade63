/* Runs one request on a CPU that has some trouble with the model's own draft head, and prints what
 * happened as JSON, for test_draft_heads.py.
 *
 *     head_rig MODEL ADAPTER TROUBLE CHOICES
 *
 * ADAPTER may be "-". TROUBLE is "none", "unwanted", "memory", "unsupported" or "crowding". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "engine/model.h"

static const char *trouble;
static int head_steps, steps_ahead;

static bool trouble_is(const char *name) { return strcmp(trouble, name) == 0; }

static lathe_status prepare(const plan *p, const runner_options *options, runner **out,
                            runner_info *info, lathe_error *error) {
    if (plan_has_head(p) && trouble_is("memory")) return FAIL_MEMORY(error);
    if (plan_has_head(p) && trouble_is("unsupported"))
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "no kernel");
    TRY(cpu_backend.prepare(p, options, out, info, error));
    info->mapped_bytes = plan_has_head(p) && trouble_is("crowding");
    info->runs_ahead = true; /* which only has the engine say when it could */
    return LATHE_OK;
}

static lathe_status submit(runner *r, const step *s, lathe_error *error) {
    head_steps += s->pass == PASS_DRAFT;
    steps_ahead += s->goes_on;
    return cpu_backend.submit(r, s, error);
}

static lathe_status print_replies(lathe_model *model, int32_t choices, lathe_error *error) {
    static const lathe_token prompt[] = {5, 40, 77, 114, 151};
    lathe_request request;
    lathe_request_init(model, &request, sizeof request);
    request.prompt = prompt;
    request.prompt_count = sizeof prompt / sizeof *prompt;
    request.max_tokens = 24;
    request.choices = choices;
    request.temperature = 1;
    request.seed = 1;
    request.logprobs = request.ignore_stop_tokens = true;
    lathe_stream *stream = NULL;
    TRY(lathe_generate(model, &request, &stream, error));
    printf("{\"logprobs\": \"");
    const lathe_event *event;
    while ((event = lathe_stream_next(stream, -1))->kind != LATHE_EVENT_END)
        if (event->kind == LATHE_EVENT_TOKEN) printf("%a ", event->logprob);
    printf("\", \"head_steps\": %d, \"steps_ahead\": %d}\n", head_steps, steps_ahead);
    if (event->error) *error = *event->error;
    lathe_stream_free(stream);
    return error->status;
}

int main(int argc, char **argv) {
    if (argc != 5) return 2;
    trouble = argv[3];
    backend troubled = cpu_backend;
    troubled.prepare = prepare;
    troubled.submit = submit;
    lathe_model_files files = {
        .size = sizeof files, .path = argv[1], .adapter = strcmp(argv[2], "-") ? argv[2] : NULL};
    lathe_model_options options = {.size = sizeof options,
                                   .threads = 1,
                                   .context = 256,
                                   .max_running = 16,
                                   .no_lookup = true,
                                   .no_draft_head = trouble_is("unwanted")};
    lathe_model *model = NULL;
    lathe_error error = {0};
    lathe_status status = model_load_on(&troubled, &files, &options, &model, &error);
    if (status == LATHE_OK)
        status = print_replies(model, (int32_t)strtol(argv[4], NULL, 10), &error);
    if (status != LATHE_OK) fprintf(stderr, "%s\n", error.message);
    lathe_model_free(model);
    return status != LATHE_OK;
}
