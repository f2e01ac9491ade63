/* From a request's method and path to its handler, past the checks that every request gets. */
#pragma once

#include <event2/http.h>

#include "server/http/exchange.h"

/* Whose errors a request for this path gets. */
const dialect *routes_dialect(const char *path);

/* libevent's callback for every request. `context` is the service. */
void routes_dispatch(struct evhttp_request *request, void *context);
