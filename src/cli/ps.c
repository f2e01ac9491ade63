/* lathe ps: the models that a server has loaded. */
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "cli/progress.h"
#include "cli/server_link.h"

static void print_time_left(const char *expiry) {
    struct tm parts = {0};
    double seconds =
        strptime(expiry, "%Y-%m-%dT%H:%M:%S", &parts) ? difftime(timegm(&parts), time(NULL)) : 0;
    if (seconds > 10 * 365 * 86400.0)
        puts("for ever");
    else if (seconds >= 90)
        printf("%.0f minutes from now\n", seconds / 60);
    else
        printf("%.0f seconds from now\n", seconds > 0 ? seconds : 0);
}

static void print_table(const json_object *models) {
    int width = 4;
    for (size_t i = 0; i < json_length(models); i++) {
        const char *name = json_get_string(json_object_array_get_idx(models, i), "name", "");
        width = (int)max64(width, (int64_t)strlen(name));
    }
    printf("%-*s  %7s  %-9s  %7s  %s\n", width, "NAME", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL");
    for (size_t i = 0; i < json_length(models); i++) {
        const json_object *model = json_object_array_get_idx(models, i);
        const char *name = json_get_string(model, "name", "");
        cli_write_string(stdout, name);
        printf("%*s  %7s  %-9s  %7lld  ", width - (int)strlen(name), "",
               progress_format_size(json_get_number(model, "size", 0)).text,
               json_get_integer(model, "size_vram", 0) ? "GPU" : "CPU",
               (long long)json_get_integer(model, "context_length", 0));
        print_time_left(json_get_string(model, "expires_at", ""));
    }
}

int command_ps(int argc, char **argv) {
    const cli_syntax syntax = {.operands = "",
                               .summary = "Lists the models that a running server has loaded."};
    server_link link;
    cli_arguments arguments;
    if (!server_link_parse(&link, syntax, argc, argv, &arguments)) return arguments.exit_status;

    json_object *reply;
    lathe_error error;
    lathe_status status = server_link_ask(&link, "/api/ps", NULL, &reply, &error);
    if (status == LATHE_OK) print_table(json_get_array(reply, "models"));
    json_object_put(reply);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}
