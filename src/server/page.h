/* The chat page, whose files in page/ are built into the program. */
#pragma once

#include "server/http/request.h"
#include "server/service.h"

/* Answers a browser's request for "/", or any request for one of the page's files. They hold no
 * secret, so they need no key. False if the request is for something else. */
bool page_answer(service *s, http_request *request);
