#include "engine/cache/prefix_name.h"

/* OpenSSL's newer calls allocate, which a step must not. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

_Static_assert(sizeof(prefix_name) == SHA256_DIGEST_LENGTH, "a name is a SHA-256 digest");

/* So that no link of one kind can pass for one of another. */
typedef enum link_kind { LINK_PART, LINK_TOKENS, LINK_LONG_TOKENS } link_kind;

static prefix_name chain(prefix_name parent, uint8_t kind, const void *bytes, size_t length) {
    SHA256_CTX state;
    SHA256_Init(&state);
    SHA256_Update(&state, parent.bytes, sizeof parent.bytes);
    SHA256_Update(&state, &kind, sizeof kind);
    SHA256_Update(&state, bytes, length);
    prefix_name name;
    SHA256_Final(name.bytes, &state);
    return name;
}

prefix_name prefix_name_add(prefix_name parent, const void *bytes, size_t length) {
    return chain(parent, LINK_PART, bytes, length);
}

prefix_name prefix_name_root(prefix_origin origin) {
    const uint64_t numbers[] = {(uint64_t)origin.owner, origin.private_to};
    return prefix_name_add(origin.adapter, numbers, sizeof numbers);
}

prefix_name prefix_name_extend(prefix_name parent, const lathe_token *tokens, int32_t count,
                               bool is_long) {
    return chain(parent, is_long ? LINK_LONG_TOKENS : LINK_TOKENS, tokens,
                 (size_t)count * sizeof *tokens);
}
