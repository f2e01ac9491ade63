/* The handlers with no socket and no loop: this takes the place of server/http/exchange.c. */
#pragma once

#include "base/buffer.h"

typedef struct answer {
    int status;
    bool is_stream;
    buffer body;
    char problem[768]; /* its message, or empty */
} answer;

/* Serves one model, under the name "m", with empty stores and no way to a hub. */
void in_process_start(const char *model_path);
void in_process_stop(void);

/* `request` is a path, a space and a body. The client leaves once the handler has asked after it
 * `patience` times. The status is 0 if there is no such route. Free the body. */
answer in_process_call(const char *request, size_t length, int patience);
void in_process_unload(void);
/* Whether the handlers have let go of every model. */
bool in_process_is_idle(void);
