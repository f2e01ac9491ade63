/* From a request's method and path to its handler, past the checks that every request gets. */
#pragma once

#include "server/http/request.h"

/* `context` is the service. */
http_dispatch routes_dispatch;
