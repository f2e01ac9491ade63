/* Who may use the server. */
#pragma once

#include "server/http/client.h"
#include "server/http/request.h"
#include "server/service.h"

/* Keeps web pages out: a foreign Origin gives away a cross-site call, and a foreign Host a name
 * that was rebound to this machine. An allowed origin gets its CORS headers. */
bool access_check_site(const service *s, http_request *request, problem *p);
/* Checks the key, if the server has any, and fills in `who`. */
bool access_admit(const service *s, http_request *request, client *who, problem *p);
/* Adds the headers that answer a browser's preflight. */
void access_answer_preflight(http_request *request);
