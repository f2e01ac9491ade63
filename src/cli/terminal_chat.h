/* A chat at the terminal, with line editing. */
#pragma once

#include "cli/chat_commands.h"

/* Returns when the user leaves. A turn that fails is reported, and the chat goes on. */
lathe_status terminal_chat(chat_session *session, lathe_error *error);
