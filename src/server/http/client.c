#include "server/http/client.h"

#include <openssl/sha.h>
#include <string.h>

_Static_assert(CLIENT_DIGEST_SIZE == SHA256_DIGEST_LENGTH, "an identity is a SHA-256 digest");

/* Digests are chained, so no choice of one trait can stand for another client's several. */
bool client_distinguish(client *who, const char *trait) {
    unsigned char pair[2 * CLIENT_DIGEST_SIZE] = {0};
    memcpy(pair, who->identity, CLIENT_DIGEST_SIZE);
    if (trait && !SHA256((const unsigned char *)trait, strlen(trait), pair + CLIENT_DIGEST_SIZE))
        return false;
    return SHA256(pair, sizeof pair, who->identity) != NULL;
}

bool client_check_manages(const client *who, problem *p) {
    return who->manages_models ||
           problem_set(p, STATUS_FORBIDDEN, NULL,
                       "this client may use models, but not pull, delete or unload them; give the "
                       "server an --api-key, or on loopback name the page in --allow-origin");
}

/* Clients name users by numbers as well as by strings. */
static bool distinguish_by_value(client *who, json_object *value) {
    if (!value) return client_distinguish(who, NULL);
    const char *text = json_object_to_json_string(value);
    return text && client_distinguish(who, text);
}

/* OpenAI's two spellings, and Anthropic's. */
static bool distinguish_by_user(client *who, fields *body) {
    json_object *user_id = json_get(json_get_object(body->object, "metadata"), "user_id");
    if (user_id) field_any(body, "metadata");
    return distinguish_by_value(who, field_any(body, "user")) &&
           distinguish_by_value(who, field_any(body, "safety_identifier")) &&
           distinguish_by_value(who, user_id);
}

int64_t client_cache_owner(client who, fields *body, bool is_shared) {
    if (is_shared) who = (client){0};
    if (!(is_shared || distinguish_by_user(&who, body)) ||
        !client_distinguish(&who, field_string(body, "cache_salt", NULL)))
        problem_out_of_memory(body->problem);
    uint64_t bits;
    memcpy(&bits, who.identity, sizeof bits);
    return (int64_t)(bits >> 1);
}
