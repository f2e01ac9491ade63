/* Who sent a request: what they may do, and whose cached prefixes they may reuse. */
#pragma once

#include "server/fields.h"

enum { CLIENT_DIGEST_SIZE = 32 };

/* Starts as {0}. */
typedef struct client {
    unsigned char identity[CLIENT_DIGEST_SIZE]; /* a digest of all that it is known by */
    bool manages_models;                        /* it may pull, delete and unload them */
} client;

/* Adds one more thing that the client is known by; NULL is a value too. False if memory ran out. */
bool client_distinguish(client *who, const char *trait);

/* Sets the problem, a 403, unless the client manages models. */
bool client_check_manages(const client *who, problem *p);

/* A lathe_request's `cache_owner`: from the client, the user that the body states and its
 * "cache_salt". With `is_shared`, from the salt alone. */
int64_t client_cache_owner(client who, fields *body, bool is_shared);
