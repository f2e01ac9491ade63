#include "hub/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool digest_is_valid(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool digest_start(EVP_MD_CTX *state, const char *expected, uint64_t size) {
    if (strlen(expected) == DIGEST_SHA256_DIGITS)
        return EVP_DigestInit_ex(state, EVP_sha256(), NULL);
    char header[32]; /* Git hashes this first, with its zero byte */
    int length = snprintf(header, sizeof header, "blob %" PRIu64, size);
    return EVP_DigestInit_ex(state, EVP_sha1(), NULL) &&
           EVP_DigestUpdate(state, header, (size_t)length + 1);
}

static void spell(const unsigned char *bytes, size_t length, char digest[HUB_DIGEST_SIZE]) {
    for (size_t i = 0; i < length; i++) snprintf(digest + 2 * i, 3, "%02x", bytes[i]);
}

bool digest_finish(EVP_MD_CTX *state, char digest[HUB_DIGEST_SIZE]) {
    unsigned char bytes[EVP_MAX_MD_SIZE];
    unsigned length;
    if (!EVP_DigestFinal_ex(state, bytes, &length)) return false;
    spell(bytes, length, digest);
    return true;
}

bool digest_sha256(const void *bytes, size_t length, char digest[HUB_DIGEST_SIZE]) {
    unsigned char result[EVP_MAX_MD_SIZE];
    unsigned result_length;
    if (!EVP_Digest(bytes, length, result, &result_length, EVP_sha256(), NULL)) return false;
    spell(result, result_length, digest);
    return true;
}
