/* The name of a prefix: a chained SHA-256 digest of everything that made its keys and values.
 *
 * So it means the same in every process that has the same model, and nobody can craft tokens that
 * take another prefix's name. */
#pragma once

#include <string.h>

#include "lathe.h"

typedef struct prefix_name {
    uint8_t bytes[32];
} prefix_name;

/* All that sets a sequence's cache apart, before any token. Whatever changes keys and values from
 * one request to another belongs here. It must be named by its contents, and never by an address or
 * a place in a list, as names outlive the process. What is the same for all of a model's requests
 * is in disk/fingerprint.c instead. */
typedef struct prefix_origin {
    int64_t owner;       /* as in lathe_request */
    uint64_t private_to; /* a serial number, for a prefix that nobody else may find; or 0 */
    prefix_name adapter; /* a digest of its weights and scale; all 0 for none */
} prefix_origin;

/* The name of the empty prefix. */
prefix_name prefix_name_root(prefix_origin origin);
/* The name of `parent` with up to a block of tokens after it. `is_long` is as in step_sequence. */
prefix_name prefix_name_extend(prefix_name parent, const lathe_token *tokens, int32_t count,
                               bool is_long);
/* One link of a chain, for any other part. */
prefix_name prefix_name_add(prefix_name parent, const void *bytes, size_t length);

static inline bool prefix_name_equals(prefix_name a, prefix_name b) {
    return memcmp(a.bytes, b.bytes, sizeof a.bytes) == 0;
}
