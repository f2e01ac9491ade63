#include "hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/message.h"
#include "hub/disk.h"

enum { TEXT_LIMIT_MIB = 64, CONNECT_SECONDS = 30, TEXT_SECONDS = 30, FILE_SECONDS = 120 };
/* The pauses double from a quarter of a second to 8, which makes 24 seconds in all. */
enum { USUAL_RETRIES = 7, MOST_RETRIES = 10000, LONGEST_STATED_WAIT = 900 };

typedef struct transfer {
    http_client *client;
    http_reply *reply;
    http_sink *sink;
    void *sink_context;
    lathe_status status; /* of the sink or the caller, when one of them ended the transfer */
    lathe_error *error;
} transfer;

void http_set_base(http_client *client, const char *address) {
    size_t length = strlen(address);
    while (length && address[length - 1] == '/') length--;
    buffer_append(&client->base, address, length);
}

void http_client_free(http_client *client) {
    curl_easy_cleanup(client->curl);
    buffer_free(&client->base);
    buffer_free(&client->token);
}

lathe_status http_report(http_client *client, lathe_error *error) {
    hub_progress shown = client->progress;
    if (client->hides_files && shown.stage != HUB_STAGE_WARNING)
        shown = (hub_progress){.stage = HUB_STAGE_MANIFEST};
    if (!client->callback || client->callback(client->callback_context, &shown)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_CANCELLED, "the pull was stopped; pull again to resume");
}

lathe_status http_warn(http_client *client, lathe_error *error, const char *format, ...) {
    char line[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    message_format(line, sizeof line, format, arguments);
    va_end(arguments);
    hub_progress before = client->progress;
    client->progress = (hub_progress){.stage = HUB_STAGE_WARNING, .warning = line};
    lathe_status status = http_report(client, error);
    client->progress = before;
    return status;
}

lathe_status http_pause(http_client *client, double seconds, lathe_error *error) {
    for (double end = seconds_now() + seconds; seconds_now() < end;) {
        TRY(http_report(client, error));
        nanosleep(&(struct timespec){.tv_nsec = 125000000}, NULL);
    }
    return LATHE_OK;
}

int http_usual_retries(void) {
    const char *text = disk_variable("LATHE_PULL_RETRIES");
    if (!text || text[strspn(text, "0123456789")]) return USUAL_RETRIES;
    return (int)min64(strtol(text, NULL, 10), MOST_RETRIES);
}

lathe_status http_back_off(http_client *client, lathe_status status, const http_reply *reply,
                           int failures, lathe_error *error) {
    if (!reply->worth_retrying || failures > client->retries) return status;
    long stated = reply->rate_limit_wait ? reply->rate_limit_wait : reply->retry_after;
    if (stated > LONGEST_STATED_WAIT) {
        error_prefix(error, "the hub asks for a wait of %ld minutes", stated / 60);
        return status;
    }
    /* A stated wait was rounded down. */
    double seconds = stated > 0 ? (double)stated + 1 : 0.25 * (1 << min64(failures - 1, 5));
    if (seconds >= 2 && error)
        TRY(http_warn(client, error, "%.*s; trying again in %.0f s",
                      (int)strcspn(error->message, ";"), error->message, seconds));
    return http_pause(client, seconds, error);
}

void http_append_path(buffer *url, const char *path) {
    for (const unsigned char *at = (const unsigned char *)path; *at; at++)
        buffer_printf(url, (*at < 128 && isalnum(*at)) || strchr("/-._~:", *at) ? "%c" : "%%%02X",
                      *at);
}

static bool is_success(const http_reply *reply) { return reply->code / 100 == 2; }

static void copy_header(const char *line, const char *name, char *value, size_t size) {
    if (strncasecmp(line, name, strlen(name)) != 0) return;
    line += strlen(name);
    line += strspn(line, " \t");
    snprintf(value, size, "%.*s", (int)strcspn(line, "\r\n"), line);
}

/* Link: <first>; rel="prev", <second>; rel="next" */
static void find_next_page(const char *line, http_reply *reply) {
    const char *relation = strncasecmp(line, "link:", 5) ? NULL : strstr(line, "rel=\"next\"");
    if (!relation) return;
    while (relation > line && relation[-1] != '<') relation--;
    snprintf(reply->next_page, sizeof reply->next_page, "%.*s", (int)strcspn(relation, ">"),
             relation);
}

/* RateLimit: "api";r=0;t=55 says that no requests remain for 55 seconds. Retry-After gives seconds
 * or a date. */
static void find_wait(const char *line, http_reply *reply) {
    char limit[128] = "", after[64] = "";
    copy_header(line, "ratelimit:", limit, sizeof limit);
    const char *remaining = strstr(limit, "r="),
               *reset = remaining ? strstr(remaining, "t=") : NULL;
    if (reply->code == 429 && reset && strtol(remaining + 2, NULL, 10) == 0)
        reply->rate_limit_wait = strtol(reset + 2, NULL, 10);
    copy_header(line, "retry-after:", after, sizeof after);
    if (isdigit((unsigned char)*after))
        reply->retry_after = strtol(after, NULL, 10);
    else if (*after)
        reply->retry_after = max64(curl_getdate(after, NULL) - time(NULL), 0);
}

static size_t take_header(char *bytes, size_t size, size_t count, void *context) {
    http_reply *reply = ((transfer *)context)->reply;
    char line[4096];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), bytes);
    if (strncmp(line, "HTTP/", 5) == 0) /* a new answer, after a redirect */
        *reply = (http_reply){.code = strtol(line + strcspn(line, " "), NULL, 10)};
    copy_header(line, "x-error-code:", reply->error_code, sizeof reply->error_code);
    copy_header(line, "x-error-message:", reply->error_message, sizeof reply->error_message);
    find_next_page(line, reply);
    find_wait(line, reply);
    return size * count;
}

static size_t take_body(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    if (!is_success(t->reply)) return 0;
    t->status = t->sink(t->sink_context, t->reply, bytes, size * count, t->error);
    return t->status == LATHE_OK ? size * count : 0;
}

static int take_tick(void *context, curl_off_t expected, curl_off_t received, curl_off_t to_send,
                     curl_off_t sent) {
    (void)expected, (void)received, (void)to_send, (void)sent;
    transfer *t = context;
    if (t->status == LATHE_OK) t->status = http_report(t->client, t->error);
    return t->status != LATHE_OK;
}

static void start_library(void) { curl_global_init(CURL_GLOBAL_DEFAULT); }

static CURL *open_handle(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    CURL *curl = curl_easy_init();
    if (!curl) return NULL;
    char agent[64];
    snprintf(agent, sizeof agent, "lathe/%s", lathe_version());
    curl_easy_setopt(curl, CURLOPT_USERAGENT, agent);
#if LIBCURL_VERSION_NUM >= 0x075500
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    curl_easy_setopt(curl, CURLOPT_DEFAULT_PROTOCOL, "https");
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, take_tick);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    const char *certificates = disk_variable("SSL_CERT_FILE");
    if (certificates) curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    return curl;
}

static bool add_header(struct curl_slist **headers, const char *start, const char *value) {
    buffer line = {0};
    buffer_printf(&line, "%s %s", start, value);
    struct curl_slist *longer = line.failed ? NULL : curl_slist_append(*headers, line.data);
    buffer_free(&line);
    if (longer) *headers = longer;
    return longer != NULL;
}

/* libcurl itself drops the Authorization header when a redirect leads to another host or port. */
static bool make_headers(const http_client *client, const char *url, struct curl_slist **headers) {
    bool on_hub =
        !strncmp(url, client->base.data, client->base.length) && url[client->base.length] == '/';
    return add_header(headers, "Accept:", client->accept ? client->accept : "*/*") &&
           (!on_hub || !client->token.length ||
            add_header(headers, "Authorization: Bearer", client->token.data));
}

/* The scheme, host and port that were asked last. Large files come from other servers than the
 * hub's, which a firewall may block alone; their paths are left out, as they hold signatures. */
static disk_path last_server(const http_client *client) {
    char *url = NULL;
    curl_easy_getinfo(client->curl, CURLINFO_EFFECTIVE_URL, &url);
    const char *host = url ? strstr(url, "://") : NULL;
    if (!host) return disk_format("%s", client->base.data);
    host += strlen("://");
    return disk_format("%.*s", (int)(host - url + strcspn(host, "/?")), url);
}

static bool is_network_fault(CURLcode result) {
    static const CURLcode faults[] = {
        CURLE_COULDNT_RESOLVE_PROXY,
        CURLE_COULDNT_RESOLVE_HOST,
        CURLE_COULDNT_CONNECT,
        CURLE_OPERATION_TIMEDOUT,
        CURLE_SSL_CONNECT_ERROR,
        CURLE_GOT_NOTHING,
        CURLE_RECV_ERROR,
        CURLE_SEND_ERROR,
        CURLE_PARTIAL_FILE,
        CURLE_HTTP2,
        CURLE_HTTP2_STREAM,
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++)
        if (result == faults[i]) return true;
    return false;
}

static lathe_status explain(const http_client *client, CURLcode result, http_reply *reply,
                            lathe_error *error) {
    disk_path server = last_server(client);
    if (reply->code >= 400 || (result == CURLE_OK && !is_success(reply))) {
        reply->worth_retrying = reply->code == 408 || reply->code == 429 || reply->code >= 500;
        return FAIL(error, reply->code == 404 ? LATHE_ERROR_NOT_FOUND : LATHE_ERROR_IO,
                    "%s answered with HTTP status %ld%s%s%s", server.text, reply->code,
                    *reply->error_message ? ": " : "", reply->error_message,
                    reply->worth_retrying ? "; try again later" : "");
    }
    if (result == CURLE_OK) return LATHE_OK;
    reply->worth_retrying = is_success(reply) || is_network_fault(result);
    bool is_untrusted =
        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    return FAIL(error, LATHE_ERROR_IO, "%s %s: %s; %s",
                is_success(reply) ? "lost the connection to" : "cannot reach", server.text,
                curl_easy_strerror(result),
                is_untrusted ? "install ca-certificates, or point SSL_CERT_FILE at those to trust"
                             : "check the network and pull again");
}

static lathe_status request(http_client *client, const char *url, http_range range, long timeout,
                            transfer t) {
    http_reply *reply = t.reply;
    lathe_error *error = t.error;
    *reply = (http_reply){0};
    if (!client->curl) client->curl = open_handle();
    struct curl_slist *headers = NULL;
    if (!client->curl || !make_headers(client, url, &headers)) {
        curl_slist_free_all(headers);
        return FAIL_MEMORY(error);
    }
    char span[48];
    int length = snprintf(span, sizeof span, "%" PRIu64 "-", range.start);
    if (range.end) snprintf(span + length, sizeof span - length, "%" PRIu64, range.end - 1);
    curl_easy_setopt(client->curl, CURLOPT_URL, url);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, range.start || range.end ? span : NULL);
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, (long)min64(timeout, CONNECT_SECONDS));
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, timeout);
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, &t);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, &t);
    curl_easy_setopt(client->curl, CURLOPT_XFERINFODATA, &t);
    CURLcode result = curl_easy_perform(client->curl);
    curl_slist_free_all(headers);
    return t.status != LATHE_OK ? t.status : explain(client, result, reply, error);
}

/* The hub refuses an expired token even for a model that needs none. */
static lathe_status request_as_anyone(const char *url, http_range range, long timeout, transfer t) {
    http_client *client = t.client;
    lathe_status status = request(client, url, range, timeout, t);
    if (t.reply->code != 401 || !client->token.length) return status;
    buffer_free(&client->token);
    client->token_was_refused = true;
    TRY(request(client, url, range, timeout, t));
    return http_warn(client, t.error, "the hub did not accept your token; going on without it");
}

lathe_status http_get(http_client *client, const char *url, http_range range, http_sink *sink,
                      void *context, http_reply *reply, lathe_error *error) {
    return request_as_anyone(url, range, client->file_timeout ? client->file_timeout : FILE_SECONDS,
                             (transfer){client, reply, sink, context, LATHE_OK, error});
}

typedef struct range_reader {
    buffer *bytes;
    http_range rest;
    uint64_t position; /* in an answer that is the whole file */
} range_reader;

static lathe_status append_range(void *context, const http_reply *reply, const char *bytes,
                                 size_t length, lathe_error *error) {
    range_reader *r = context;
    size_t skipped = 0;
    if (reply->code != 206 && r->position < r->rest.start)
        skipped = (size_t)min64((int64_t)length, (int64_t)(r->rest.start - r->position));
    r->position += length;
    size_t taken =
        (size_t)min64((int64_t)(length - skipped), (int64_t)(r->rest.end - r->rest.start));
    buffer_append(r->bytes, bytes + skipped, taken);
    r->rest.start += taken;
    if (r->bytes->failed) return FAIL_MEMORY(error);
    /* Hangs up on a server that sends more. */
    return skipped + taken < length ? LATHE_ERROR_CANCELLED : LATHE_OK;
}

lathe_status http_get_range(http_client *client, const char *url, http_range range, buffer *bytes,
                            http_reply *reply, lathe_error *error) {
    for (int failures = 0; range.start < range.end;) {
        range_reader r = {bytes, range, 0};
        lathe_status status = http_get(client, url, range, append_range, &r, reply, error);
        if (bytes->failed) return status;
        if (r.rest.start == range.end) break;
        if (status != LATHE_OK)
            TRY(http_back_off(client, status, reply, ++failures, error));
        else if (r.rest.start == range.start)
            return FAIL(error, LATHE_ERROR_IO, "%s is shorter than the hub said; pull again later",
                        url);
        range = r.rest;
    }
    return LATHE_OK;
}

static lathe_status append_body(void *context, const http_reply *reply, const char *bytes,
                                size_t length, lathe_error *error) {
    (void)reply;
    buffer *body = context;
    if (body->length + length > (size_t)TEXT_LIMIT_MIB << 20)
        return FAIL(error, LATHE_ERROR_FORMAT, "the hub sent a description of over %d MiB",
                    TEXT_LIMIT_MIB);
    buffer_append(body, bytes, length);
    return body->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status http_get_text(http_client *client, const char *url, buffer *body, http_reply *reply,
                           lathe_error *error) {
    if (!buffer_extend(body, 0)) return FAIL_MEMORY(error);
    long timeout = client->text_timeout ? client->text_timeout : TEXT_SECONDS;
    transfer t = {client, reply, append_body, body, LATHE_OK, error};
    for (int failures = 1;; failures++) {
        buffer_truncate(body, 0);
        lathe_status status = request_as_anyone(url, (http_range){0}, timeout, t);
        if (status == LATHE_OK) return status;
        TRY(http_back_off(client, status, reply, failures, error));
    }
}

lathe_status http_get_json(http_client *client, const char *url, json_object **body,
                           http_reply *reply, lathe_error *error) {
    buffer text = {0};
    lathe_status status = http_get_text(client, url, &text, reply, error);
    if (status == LATHE_OK && json_parse_text(text.data, text.length, body, error) != LATHE_OK)
        status = FAIL(error, LATHE_ERROR_FORMAT,
                      "%s did not answer with JSON; check the address and any proxy", url);
    buffer_free(&text);
    return status;
}
