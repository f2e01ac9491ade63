/* Reading a request of OpenAI's Responses API. */
#pragma once

#include "server/task.h"

/* All that makes the prompt, and what the answer must match. */
task responses_read_conversation(fields *body);
