#include "server/http/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"

enum { HOST_SIZE = 256 };

/* "name", "name:80" or "[::1]:80" to the name alone. Anything else gives an empty one. */
static void strip_port(const char *authority, char host[HOST_SIZE]) {
    host[0] = '\0';
    bool bracketed = authority[0] == '[';
    const char *start = authority + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ":");
    if (length >= HOST_SIZE || (bracketed && !start[length])) return;
    const char *rest = start + length + bracketed;
    if (*rest == ':') rest += 1 + strspn(rest + 1, "0123456789");
    if (*rest) return;
    memcpy(host, start, length);
    host[length] = '\0';
}

static bool is_local(const char *host) {
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
    return !strcasecmp(host, "localhost") || !strcmp(host, "::1");
}

static bool is_listed(string_list list, const char *value) {
    for (size_t i = 0; i < list.count; i++)
        if (!strcmp(list.items[i], "*") || !strcasecmp(list.items[i], value)) return true;
    return false;
}

static bool host_is_allowed(const service *s, const char *authority) {
    string_list allowed = s->options->allowed_hosts;
    /* A server on the network cannot know the names that lead to it, unless it is told. */
    if (!s->on_loopback && !allowed.count) return true;
    char host[HOST_SIZE];
    strip_port(authority, host);
    return is_local(host) || !strcasecmp(host, s->options->host) || is_listed(allowed, host) ||
           is_listed(allowed, authority);
}

/* Installed programs built on a web view send these, and no page on the web can. */
static bool is_desktop_program(const char *origin) {
    static const char *const SCHEMES[] = {"app://", "tauri://", "vscode-file://",
                                          "vscode-webview://"};
    for (size_t i = 0; i < COUNT_OF(SCHEMES); i++)
        if (!strncmp(origin, SCHEMES[i], strlen(SCHEMES[i]))) return true;
    return false;
}

static bool origin_is_allowed(const service *s, const char *origin) {
    if (is_listed(s->options->allowed_origins, origin) || is_desktop_program(origin)) return true;
    char host[HOST_SIZE] = "";
    if (!strncmp(origin, "http://", 7)) strip_port(origin + 7, host);
    if (!strncmp(origin, "https://", 8)) strip_port(origin + 8, host);
    return is_local(host);
}

/* The chat page, opened from another machine. By DNS rebinding, a stranger's page can also have
 * this server's host as its origin; but then under a name of its own, and without the key. */
static bool is_own_page(const service *s, const char *origin, const char *authority) {
    const char *rest = !strncmp(origin, "http://", 7)    ? origin + 7
                       : !strncmp(origin, "https://", 8) ? origin + 8
                                                         : NULL;
    if (!rest || strcasecmp(rest, authority) != 0) return false;
    char host[HOST_SIZE];
    strip_port(authority, host);
    struct in6_addr address;
    bool is_known =
        s->options->api_keys.count || is_local(host) || !strcasecmp(host, s->options->host) ||
        inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
    string_list named = s->options->allowed_hosts;
    for (size_t i = 0; i < named.count; i++)
        is_known |= !strcasecmp(named.items[i], host) || !strcasecmp(named.items[i], authority);
    return is_known;
}

bool access_check_site(const service *s, http_request *request, problem *p) {
    const char *host = http_header(request, "Host"), *origin = http_header(request, "Origin");
    /* A probe may send no Host. A browser always does, so that is no rebinding. */
    if (host && !host_is_allowed(s, host))
        return problem_set(p, STATUS_FORBIDDEN, "Host",
                           "\"%.200s\" is not allowed; the server's --allow-host can allow it",
                           host);
    if (!origin) return true;
    if (!origin_is_allowed(s, origin) && !(host && is_own_page(s, origin, host)))
        return problem_set(p, STATUS_FORBIDDEN, "Origin",
                           "\"%.200s\" is not allowed; the server's --allow-origin can allow it",
                           origin);
    http_add_header(request, "Access-Control-Allow-Origin", origin);
    http_add_header(request, "Access-Control-Expose-Headers", "Retry-After, X-Ignored-Fields");
    http_add_header(request, "Vary", "Origin");
    return true;
}

void access_answer_preflight(http_request *request) {
    const char *wanted = http_header(request, "Access-Control-Request-Headers");
    if (wanted) http_add_header(request, "Access-Control-Allow-Headers", wanted);
    http_add_header(request, "Access-Control-Allow-Methods", "GET, HEAD, POST, DELETE");
    http_add_header(request, "Access-Control-Max-Age", "600");
}

/* Compares digests, so that the time shows neither the key's length nor a matching start. */
static bool is_key(const char *given, const char *key) {
    unsigned char given_digest[SHA256_DIGEST_LENGTH], key_digest[SHA256_DIGEST_LENGTH];
    return given && SHA256((const unsigned char *)given, strlen(given), given_digest) &&
           SHA256((const unsigned char *)key, strlen(key), key_digest) &&
           !CRYPTO_memcmp(given_digest, key_digest, sizeof key_digest);
}

/* The server's key that the request carries, or NULL. */
static const char *find_key(string_list keys, http_request *request) {
    const char *authorization = http_header(request, "Authorization");
    const char *bearer =
        authorization && !strncasecmp(authorization, "Bearer ", 7) ? authorization + 7 : NULL;
    for (size_t i = 0; i < keys.count; i++)
        if (is_key(bearer, keys.items[i]) ||
            is_key(http_header(request, "x-api-key"), keys.items[i]))
            return keys.items[i];
    return NULL;
}

/* Whether the request may come from another machine, directly or through a proxy on this one. */
static bool may_be_remote(const service *s, http_request *request, const char *authority) {
    char host[HOST_SIZE];
    strip_port(authority, host);
    return !s->on_loopback || (!is_local(host) && strcasecmp(host, s->options->host) != 0) ||
           http_header(request, "X-Forwarded-For") || http_header(request, "Forwarded");
}

/* Only a browser is bound to tell the truth in Origin, so it vouches for no remote client. */
static bool is_trusted_without_key(const service *s, http_request *request) {
    const char *host = http_header(request, "Host"), *origin = http_header(request, "Origin");
    if (!host || may_be_remote(s, request, host)) return false;
    return !origin || is_listed(s->options->allowed_origins, origin) ||
           is_desktop_program(origin) || is_own_page(s, origin, host);
}

bool access_admit(const service *s, http_request *request, client *who, problem *p) {
    const char *key = find_key(s->options->api_keys, request);
    if (!key && s->options->api_keys.count) {
        p->code = "invalid_api_key";
        return problem_set(
            p, STATUS_UNAUTHORIZED, NULL,
            "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"");
    }
    *who = (client){.manages_models = key || is_trusted_without_key(s, request)};
    /* A forwarded address only divides the clients of one real address, so needs no trust. */
    return (client_distinguish(who, key) && client_distinguish(who, http_peer(request)) &&
            client_distinguish(who, http_header(request, "X-Forwarded-For"))) ||
           problem_out_of_memory(p);
}
