/* The grammars of a reply. */
#pragma once

#include "text/reply/rules.h"

/* Sets the rules' grammars, from the rest of them. */
lathe_status constraint_compile(reply_rules *rules, const lathe_request *request,
                                lathe_error *error);
