/* The limits that docs/http-api.md states. */
#pragma once

enum {
    LIMIT_BODY_BYTES = 32 << 20,
    LIMIT_REFUSED_BODY_BYTES = 48 << 20, /* thrown away, so that the sender sees the refusal */
    LIMIT_ALL_BODY_BYTES = 256 << 20,    /* of requests in progress; again, of those arriving */
    LIMIT_JSON_VALUES = 2 << 20,
    LIMIT_JSON_CONTAINERS = 1 << 17,
    LIMIT_JSON_MEMBERS = 1 << 19, /* of objects, which are slower to parse than an array's items */
    LIMIT_HEADER_BYTES = 64 << 10,
    LIMIT_HEADER_SECONDS = 30,
    LIMIT_CONNECTIONS = 2048,
    LIMIT_REQUESTS = 1024,      /* in progress */
    LIMIT_SILENT_SECONDS = 300, /* that a client may neither send nor read */
    LIMIT_QUIET_SECONDS = 10,   /* that a stream goes without a sign of life */
    LIMIT_DRAIN_SECONDS = 60,
    LIMIT_CHOICES = 128,           /* of one prompt */
    LIMIT_REPLIES = 4096,          /* prompts times choices, in one request */
    LIMIT_ECHOED = 1 << 20,        /* prompt tokens times choices, with "echo" */
    LIMIT_PROMPT_SCORES = 1 << 21, /* the same, times the log-probabilities given for each */
    LIMIT_COUNTED_BYTES = 1 << 20, /* of a prompt far too long, for an exact count of its tokens */
    LIMIT_PATTERN_BYTES = 1 << 20, /* of a regular expression, or of all the choices of an answer */
    LIMIT_REPEATED_BYTES = 64 << 20, /* of a query and an instruction, times the texts */
    LIMIT_FUNCTIONS = 1024,
    LIMIT_CONTEXT_EDITS = 16,
    LIMIT_BIAS_TEXTS = 4096,
    LIMIT_BIAS_TEXT_BYTES = 256,
    LIMIT_STOPS = 64,
    LIMIT_STOP_BYTES = 1024,
    LIMIT_TOP_LOGPROBS = 20,
};
