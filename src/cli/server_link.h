/* Asking a running `lathe serve`. */
#pragma once

#include <json-c/json.h>

#include "cli/cli.h"

typedef struct server_link {
    const char *host, *api_key;
    int64_t port;
} server_link;

/* cli_parse, for a command whose options say where the server is. */
bool server_link_parse(server_link *link, cli_syntax syntax, int argc, char **argv,
                       cli_arguments *arguments);
/* A GET, or with a `body` a POST. The caller releases `*reply` either way. */
lathe_status server_link_ask(const server_link *link, const char *path, json_object *body,
                             json_object **reply, lathe_error *error);
