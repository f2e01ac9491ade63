/* Reading a request of Anthropic's Messages API. */
#pragma once

#include "server/task.h"

/* Starts the signature of each thinking block. What follows it is reasoning that was not shown. */
#define SIGNATURE_PREFIX "lathe:"

/* All that makes the prompt, and what the answer must match. */
task anthropic_read_conversation(fields *body);
