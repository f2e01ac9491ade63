/* Why a request failed, before a dialect gives that its own shape. */
#pragma once

#include "lathe.h"

typedef enum http_status {
    STATUS_OK = 200,
    STATUS_CREATED = 201,
    STATUS_NO_CONTENT = 204,
    STATUS_BAD_REQUEST = 400,
    STATUS_UNAUTHORIZED = 401,
    STATUS_FORBIDDEN = 403,
    STATUS_NOT_FOUND = 404,
    STATUS_WRONG_METHOD = 405,
    STATUS_TOO_LARGE = 413,
    STATUS_BUSY = 429,
    STATUS_CLIENT_LEFT = 499, /* counted, never sent */
    STATUS_INTERNAL = 500,
    STATUS_UNAVAILABLE = 503,
} http_status;

enum { FIELD_NAME_SIZE = 128, PROBLEM_MESSAGE_SIZE = 768 };

/* Starts as {0}. The first problem stays, so a parser may read on and check once, at the end. */
typedef struct problem {
    int status;                         /* 0 while all is well */
    const char *code;                   /* for the causes that clients test for; otherwise NULL */
    char field[FIELD_NAME_SIZE];        /* at fault, or empty */
    char message[PROBLEM_MESSAGE_SIZE]; /* starts with the field */

    /* Never for the client. */
    char model_folder[PROBLEM_MESSAGE_SIZE]; /* from catalog_find; with its last slash */
    char logged[PROBLEM_MESSAGE_SIZE];       /* the whole message, if folders were cut from it */
} problem;

/* `field` may be NULL. Each returns false, for `return problem_set(...)`. */
bool problem_set(problem *p, http_status status, const char *field, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Where the error is about the server's files, their paths lose their folders. */
bool problem_from_error(problem *p, const char *field, const lathe_error *error);
bool problem_out_of_memory(problem *p);
