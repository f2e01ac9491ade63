/* The digests that hubs give for files, in lower-case hexadecimal: SHA-256 (64 digits), or Git's
 * SHA-1 of a blob (40 digits). */
#pragma once

#include <openssl/evp.h>

#include "hub/hub.h"

enum { DIGEST_SHA256_DIGITS = 64, DIGEST_GIT_DIGITS = 40 };

bool digest_is_valid(const char *text, size_t digits);

/* Each returns false if libcrypto failed. */
/* Starts the kind of digest that `expected` is, for a file of `size` bytes. */
bool digest_start(EVP_MD_CTX *state, const char *expected, uint64_t size);
bool digest_finish(EVP_MD_CTX *state, char digest[HUB_DIGEST_SIZE]);
bool digest_sha256(const void *bytes, size_t length, char digest[HUB_DIGEST_SIZE]);
