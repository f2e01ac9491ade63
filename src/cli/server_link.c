#include "cli/server_link.h"

#include <curl/curl.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "hub/disk.h"

enum { REPLY_BYTES_LIMIT = 16 << 20, TIMEOUT_SECONDS = 120 };

bool server_link_parse(server_link *link, cli_syntax syntax, int argc, char **argv,
                       cli_arguments *arguments) {
    *link = (server_link){"127.0.0.1", disk_variable("LATHE_API_KEY"), 8080};
    const cli_option options[] = {
        {"host", "H", "the server's address (default: 127.0.0.1)", .text = &link->host},
        {"port", "P", "its port (default: 8080)", .integer = &link->port, .minimum = 1,
         .maximum = 65535},
        {"api-key", "K", "its key (default: $LATHE_API_KEY)", .text = &link->api_key},
        {0},
    };
    syntax.options = options;
    return cli_parse(&syntax, argc, argv, arguments);
}

static size_t take_bytes(char *bytes, size_t size, size_t count, void *context) {
    buffer *text = context;
    buffer_append(text, bytes, size * count);
    return text->failed || text->length > REPLY_BYTES_LIMIT ? 0 : size * count;
}

static lathe_status exchange(CURL *curl, const server_link *link, const char *path,
                             const char *body, buffer *text, long *code, lathe_error *error) {
    bool needs_brackets = strchr(link->host, ':') && *link->host != '[';
    disk_path url = disk_format("http://%s%s%s:%d%s", needs_brackets ? "[" : "", link->host,
                                needs_brackets ? "]" : "", (int)link->port, path);
    curl_easy_setopt(curl, CURLOPT_URL, url.text);
    curl_easy_setopt(curl, CURLOPT_NOPROXY, "*"); /* the key is for the server alone */
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, text);
    if (body) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
    if (link->api_key) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, link->api_key);
    }
    CURLcode result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, code);
    if (result == CURLE_OK) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_IO,
                "no server answers at %.200s port %d (%s); start `lathe serve`, or give --host and "
                "--port",
                link->host, (int)link->port, curl_easy_strerror(result));
}

lathe_status server_link_ask(const server_link *link, const char *path, json_object *body,
                             json_object **reply, lathe_error *error) {
    *reply = NULL;
    const char *sent = body ? json_object_to_json_string(body) : NULL;
    CURL *curl = sent || !body ? curl_easy_init() : NULL;
    if (!curl) return FAIL_MEMORY(error);
    buffer text = {0};
    long code = 0;
    lathe_status status = exchange(curl, link, path, sent, &text, &code, error);
    curl_easy_cleanup(curl);
    if (text.length) json_parse_text(text.data, text.length, reply, NULL);
    buffer_free(&text);
    if (status != LATHE_OK || (code == 200 && *reply)) return status;
    return FAIL(error, LATHE_ERROR_IO, "the server answered %ld: %s", code,
                json_get_string(*reply, "error", "it does not seem to be lathe"));
}
