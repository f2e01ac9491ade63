/* Some templates ask the model for calls, but print only a message's content: their makers send an
 * earlier call back as the text that the model wrote. */
#pragma once

#include "text/jinja/jinja.h"

/* As jinja_compile. Such a template first writes each message's tool_calls into its content. */
lathe_status written_calls_compile(const char *source, jinja_template **compiled,
                                   lathe_error *error);
