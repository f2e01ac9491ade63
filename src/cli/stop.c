/* lathe stop: has a server unload a model. */
#include "base/json_edit.h"
#include "cli/server_link.h"

static lathe_status stop(const server_link *link, const char *name, lathe_error *error) {
    json_object *body = json_object_new_object(), *reply = NULL;
    if (!body) return FAIL_MEMORY(error);
    lathe_status status = json_edit_set(body, "model", json_object_new_string(name), error);
    if (status == LATHE_OK)
        status = json_edit_set(body, "keep_alive", json_object_new_int(0), error);
    if (status == LATHE_OK) status = server_link_ask(link, "/api/generate", body, &reply, error);
    json_object_put(body);
    json_object_put(reply);
    return status;
}

int command_stop(int argc, char **argv) {
    const cli_syntax syntax = {
        .operands = "NAME",
        .summary = "Has a running server unload a model, once its requests have ended."};
    server_link link;
    cli_arguments arguments;
    if (!server_link_parse(&link, syntax, argc, argv, &arguments)) return arguments.exit_status;
    lathe_error error;
    if (stop(&link, arguments.operands[0], &error) != LATHE_OK) return cli_fail(&error);
    printf("stopped %s\n", arguments.operands[0]);
    return EXIT_SUCCESS;
}
