/* Fitting a conversation to what its template can take, without losing any of it. */
#pragma once

#include "text/chat/template.h"

/* Renders the variables' "messages", which it may rewrite. A conversation that the template takes
 * as it stands is not changed. */
lathe_status chat_render_messages(chat_rendering *rendering, jinja_output *output,
                                  lathe_error *error);
