#include "server/http/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"

enum { HOST_SIZE = 256 };

static const char *header_of(struct evhttp_request *request, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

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

bool access_check_site(const service *s, struct evhttp_request *request, problem *p) {
    const char *host = header_of(request, "Host"), *origin = header_of(request, "Origin");
    if (!host) host = "";
    if (!host_is_allowed(s, host))
        return problem_set(p, STATUS_FORBIDDEN, "Host",
                           "\"%.200s\" is not allowed; the server's --allow-host can allow it",
                           host);
    if (!origin) return true;
    if (!origin_is_allowed(s, origin) && !is_own_page(s, origin, host))
        return problem_set(p, STATUS_FORBIDDEN, "Origin",
                           "\"%.200s\" is not allowed; the server's --allow-origin can allow it",
                           origin);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Access-Control-Allow-Origin", origin);
    evhttp_add_header(headers, "Access-Control-Expose-Headers", "Retry-After, X-Ignored-Fields");
    evhttp_add_header(headers, "Vary", "Origin");
    return true;
}

void access_answer_preflight(struct evhttp_request *request) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    const char *wanted = header_of(request, "Access-Control-Request-Headers");
    if (wanted) evhttp_add_header(headers, "Access-Control-Allow-Headers", wanted);
    evhttp_add_header(headers, "Access-Control-Allow-Methods", "GET, HEAD, POST, DELETE");
    evhttp_add_header(headers, "Access-Control-Max-Age", "600");
}

/* Compares digests, so that the time shows neither the key's length nor a matching start. */
static bool is_key(const char *given, const char *key) {
    unsigned char given_digest[SHA256_DIGEST_LENGTH], key_digest[SHA256_DIGEST_LENGTH];
    return given && SHA256((const unsigned char *)given, strlen(given), given_digest) &&
           SHA256((const unsigned char *)key, strlen(key), key_digest) &&
           !CRYPTO_memcmp(given_digest, key_digest, sizeof key_digest);
}

/* The server's key that the request carries, or NULL. */
static const char *find_key(string_list keys, struct evhttp_request *request) {
    const char *authorization = header_of(request, "Authorization");
    const char *bearer =
        authorization && !strncasecmp(authorization, "Bearer ", 7) ? authorization + 7 : NULL;
    for (size_t i = 0; i < keys.count; i++)
        if (is_key(bearer, keys.items[i]) || is_key(header_of(request, "x-api-key"), keys.items[i]))
            return keys.items[i];
    return NULL;
}

/* Whether the request may come from another machine, directly or through a proxy on this one. */
static bool may_be_remote(const service *s, struct evhttp_request *request, const char *authority) {
    char host[HOST_SIZE];
    strip_port(authority, host);
    return !s->on_loopback || (!is_local(host) && strcasecmp(host, s->options->host) != 0) ||
           header_of(request, "X-Forwarded-For") || header_of(request, "Forwarded");
}

/* Only a browser is bound to tell the truth in Origin, so it vouches for no remote client. */
static bool is_trusted_without_key(const service *s, struct evhttp_request *request) {
    const char *host = header_of(request, "Host"), *origin = header_of(request, "Origin");
    if (!host || may_be_remote(s, request, host)) return false;
    return !origin || is_listed(s->options->allowed_origins, origin) ||
           is_desktop_program(origin) || is_own_page(s, origin, host);
}

static void spell_peer(struct evhttp_request *request, char address[INET6_ADDRSTRLEN]) {
    const struct sockaddr *peer =
        evhttp_connection_get_addr(evhttp_request_get_connection(request));
    address[0] = '\0';
    if (peer && peer->sa_family == AF_INET)
        inet_ntop(AF_INET, &((const struct sockaddr_in *)peer)->sin_addr, address,
                  INET6_ADDRSTRLEN);
    if (peer && peer->sa_family == AF_INET6)
        inet_ntop(AF_INET6, &((const struct sockaddr_in6 *)peer)->sin6_addr, address,
                  INET6_ADDRSTRLEN);
}

bool access_admit(const service *s, struct evhttp_request *request, client *who, problem *p) {
    const char *key = find_key(s->options->api_keys, request);
    if (!key && s->options->api_keys.count) {
        p->code = "invalid_api_key";
        return problem_set(
            p, STATUS_UNAUTHORIZED, NULL,
            "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"");
    }
    *who = (client){.manages_models = key || is_trusted_without_key(s, request)};
    char address[INET6_ADDRSTRLEN];
    spell_peer(request, address);
    /* A forwarded address only divides the clients of one real address, so needs no trust. */
    return (client_distinguish(who, key) && client_distinguish(who, address) &&
            client_distinguish(who, header_of(request, "X-Forwarded-For"))) ||
           problem_out_of_memory(p);
}
