/* The HTTP server. One loop owns every socket (http/transport.h). Each request's handler is plain
 * blocking code on a thread of its own (http/exchange.h), so a load, a pull or a huge prompt delays
 * nobody else.
 *
 *   routes -> dialect (openai, ollama, anthropic) -> task -> prompts -> generation -> dialect
 */
#pragma once

#include "hub/hub.h"
#include "lathe.h"

typedef struct string_list {
    const char *const *items;
    size_t count;
} string_list;

typedef struct log_options {
    bool is_json, only_errors; /* the second leaves out requests that succeed */
    bool shows_prompts;
} log_options;

typedef struct server_options {
    const char *host;
    int port;             /* 0 takes any free one */
    string_list api_keys; /* any one lets a client in; with none, everyone is let in */
    bool share_prefixes;  /* among all clients and users */
    string_list allowed_hosts, allowed_origins;
    const hub_model *served; /* [served_count]: named by the owner, and loaded at the start */
    size_t served_count;
    int max_loaded;            /* models in memory at once */
    double keep_alive_seconds; /* until an idle stored model is unloaded; negative for never */
    log_options log;
    lathe_model_options model; /* its log takes the server's lines too */
} server_options;

/* Serves until SIGTERM, SIGINT or SIGHUP, then lets running requests finish. */
lathe_status server_run(const server_options *options, lathe_error *error);
