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

/* Claude Code's id names a device, an account and a session: as JSON text, or before 2.1.78 as
 * "user_DEVICE_account_ACCOUNT_session_SESSION". A new session is not a new user. */
static bool distinguish_by_user_id(client *who, json_object *id) {
    enum { LONGEST = 512 };
    size_t length = (size_t)json_object_get_string_len(id);
    if (!length || length >= LONGEST) return distinguish_by_value(who, id);
    char text[LONGEST];
    memcpy(text, json_object_get_string(id), length + 1);
    char *account = strstr(text, "_account_");
    char *session = account && strstr(text, "user_") == text ? strstr(account, "_session_") : NULL;
    if (session) {
        *session = '\0';
        return client_distinguish(who, text);
    }
    json_object *parts = NULL;
    if (json_parse_text(text, length, &parts, NULL) == LATHE_ERROR_MEMORY) return false;
    bool names_device = *json_get_string(parts, "device_id", "");
    if (names_device) json_object_object_del(parts, "session_id");
    bool done = distinguish_by_value(who, names_device ? parts : id);
    json_object_put(parts);
    return done;
}

/* OpenAI's two spellings, and Anthropic's. */
static bool distinguish_by_user(client *who, fields *body) {
    json_object *user_id = json_get(json_get_object(body->object, "metadata"), "user_id");
    if (user_id) field_any(body, "metadata");
    return distinguish_by_value(who, field_any(body, "user")) &&
           distinguish_by_value(who, field_any(body, "safety_identifier")) &&
           distinguish_by_user_id(who, user_id);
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
