/* The commands of a terminal chat, such as /set and /save, which are Ollama's. */
#pragma once

#include "base/buffer.h"
#include "cli/cli.h"
#include "cli/conversation.h"

typedef struct chat_session {
    cli_model *model; /* loaded, unless a command has failed to load it again */
    conversation *chat;
    /* Gives chat->request the model's settings, then those of the command line. */
    lathe_status (*start_request)(const struct chat_session *session, lathe_error *error);
    const void *flags;

    /* What the commands have changed. Each starts as zero. */
    json_object *parameters;
    hub_model changed; /* those, read as a model's would be */
    buffer system;
    enum { FORMAT_AS_FLAGS, FORMAT_JSON, FORMAT_NONE } format;
    bool forgets_lines, has_ended;
} chat_session;

/* Whether the message is meant as a command. One that starts with a path, as /etc/hosts, is not. */
bool chat_is_command(const char *message);
lathe_status chat_run_command(chat_session *session, const char *message, lathe_error *error);
void chat_session_free(chat_session *session);
