/* Streams greedy completions from many clients of a server on this machine, lathe or llama-server,
 * and prints their rates and latencies as one line of JSON. One thread serves all the clients and
 * parses little, so that the figures are the server's. */
#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/common.h"

static const char USAGE[] =
    "usage: load_clients --port N [--clients 64] [--requests 1] [--prompt 8] [--generate 256]\n"
    "                    [--seed 0] [--chat]\n"
    "Each client sends its requests one after another, with prompts of that many random letters.";

enum { SILENT_MS = 600 * 1000 };

typedef struct settings {
    long port, clients, requests, prompt, generate, seed;
    bool chat;
} settings;

/* A request in progress. */
typedef struct call {
    buffer wire; /* received, and not yet a whole header or chunk */
    buffer body; /* out of its chunks, and not yet a whole line */
    bool has_header;
    long tokens;              /* by the server's count */
    double sent, first, last; /* the last two are 0 until there is text */
} call;

typedef struct load {
    settings settings;
    struct pollfd *sockets; /* [clients]; negative for one that has finished */
    call *calls;            /* [clients] */
    long *requests_sent;    /* [clients] */
    long running;
    uint64_t random;
    buffer first_waits, gaps; /* double[], in seconds */
    double steady_rates;      /* summed over requests */
} load;

static _Noreturn void fail(const char *what, const char *why) {
    fprintf(stderr, "load_clients: %s: %.1000s\n", what, why ? why : "");
    exit(1);
}

/* ---- Requests ---- */

static void write_request(load *l, buffer *out) {
    const settings *s = &l->settings;
    buffer body = {0};
    buffer_append_string(&body, s->chat ? "{\"messages\":[{\"role\":\"user\",\"content\":\""
                                        : "{\"prompt\":\"");
    for (long i = 0; i < s->prompt; i++) {
        l->random = l->random * 6364136223846793005U + 1442695040888963407U;
        buffer_printf(&body, "%c", (int)((l->random >> 63 ? 'a' : 'A') + (l->random >> 33) % 26));
    }
    buffer_printf(&body,
                  "\"%s,\"max_tokens\":%ld,\"temperature\":0,\"repeat_penalty\":1,"
                  "\"ignore_eos\":true,\"stream\":true,"
                  "\"stream_options\":{\"include_usage\":true}}",
                  s->chat ? "}]" : "", s->generate);
    buffer_printf(out,
                  "POST /v1/%scompletions HTTP/1.1\r\nHost: 127.0.0.1:%ld\r\nConnection: close\r\n"
                  "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                  s->chat ? "chat/" : "", s->port, body.length, body.data);
    if (body.failed || out->failed) fail("cannot write a request", strerror(ENOMEM));
    buffer_free(&body);
}

static void start_call(load *l, long client) {
    buffer request = {0};
    write_request(l, &request);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)l->settings.port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    l->calls[client] = (call){.sent = seconds_now()};
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connection < 0 || connect(connection, (struct sockaddr *)&address, sizeof address) ||
        write(connection, request.data, request.length) != (ssize_t)request.length)
        fail("cannot send a request", strerror(errno));
    l->sockets[client] = (struct pollfd){.fd = connection, .events = POLLIN};
    l->requests_sent[client]++;
    l->running++;
    buffer_free(&request);
}

static void end_call(load *l, long client, double now) {
    call *c = &l->calls[client];
    if (c->tokens != l->settings.generate)
        fail("a reply has the wrong number of tokens", "is the context long enough?");
    double wait = (c->first > 0 ? c->first : now) - c->sent;
    buffer_append(&l->first_waits, &wait, sizeof wait);
    if (c->first > 0 && now > c->first)
        l->steady_rates += (double)(c->tokens - 1) / (now - c->first);
    buffer_free(&c->wire);
    buffer_free(&c->body);
    close(l->sockets[client].fd);
    l->sockets[client].fd = -1;
    l->running--;
    if (l->requests_sent[client] < l->settings.requests) start_call(l, client);
}

/* ---- Replies ---- */

/* What follows `key` in a line of compact JSON, or NULL. A string's own quotes are escaped, so its
 * text cannot pass for a key. */
static const char *after(const char *line, const char *key) {
    const char *found = strstr(line, key);
    return found ? found + strlen(key) : NULL;
}

static void take_line(load *l, call *c, const char *line, double now) {
    if (after(line, "\"error\":")) fail("the server failed", line);
    const char *count = after(line, "\"completion_tokens\":");
    if (count) c->tokens = strtol(count, NULL, 10);
    const char *text = after(line, l->settings.chat ? "content\":\"" : "\"text\":\"");
    if (!text || *text == '"') return;
    if (c->first > 0)
        buffer_append(&l->gaps, &(double){now - c->last}, sizeof(double));
    else
        c->first = now;
    c->last = now;
}

static void drop_before(buffer *b, const char *kept) {
    size_t length = b->length - (size_t)(kept - b->data);
    memmove(b->data, kept, length);
    buffer_truncate(b, length);
}

static void take_chunk(load *l, call *c, const char *bytes, size_t length, double now) {
    buffer_append(&c->body, bytes, length);
    if (c->body.failed) fail("cannot read a reply", strerror(ENOMEM));
    char *line = c->body.data;
    for (char *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        take_line(l, c, line, now);
    }
    drop_before(&c->body, line);
}

/* Returns whether the reply has ended. */
static bool take_wire(load *l, call *c, double now) {
    const char *at = c->wire.data, *end = at + c->wire.length;
    if (!c->has_header) {
        const char *body = after(at, "\r\n\r\n");
        if (!body || strncmp(at, "HTTP/1.1 200", strlen("HTTP/1.1 200")) != 0) return false;
        c->has_header = true;
        at = body;
    }
    for (const char *bytes; (bytes = after(at, "\r\n"));) {
        size_t length = strtoul(at, NULL, 16), left = (size_t)(end - bytes);
        if (left < 2 || left - 2 < length) break;
        if (length == 0) return true;
        take_chunk(l, c, bytes, length, now);
        at = bytes + length + 2;
    }
    drop_before(&c->wire, at);
    return false;
}

static void receive(load *l, long client) {
    static char bytes[1 << 16];
    call *c = &l->calls[client];
    ssize_t length = read(l->sockets[client].fd, bytes, sizeof bytes);
    double now = seconds_now();
    if (length <= 0) fail(c->has_header ? "a reply was cut off" : "no stream came", c->wire.data);
    buffer_append(&c->wire, bytes, (size_t)length);
    if (c->wire.failed) fail("cannot read a reply", strerror(ENOMEM));
    if (take_wire(l, c, now)) end_call(l, client, now);
}

/* ---- The run ---- */

static int compare_seconds(const void *a, const void *b) {
    double difference = *(const double *)a - *(const double *)b;
    return (difference > 0) - (difference < 0);
}

static void print_latency(const char *name, buffer *samples) {
    double *seconds = (double *)samples->data;
    size_t count = samples->length / sizeof *seconds;
    if (samples->failed) fail("cannot keep the times", strerror(ENOMEM));
    if (!count) {
        printf(", \"%s\": null", name);
        return;
    }
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    printf(", \"%s\": {\"median\": %.3f, \"p99\": %.3f}", name, 1e3 * seconds[count / 2],
           1e3 * seconds[(size_t)ceil(0.99 * (double)count) - 1]);
}

/* The output rate is from the first request to the last reply's end, prompts included. The steady
 * rate sums the clients' rates after their first tokens, which is what `lathe bench` times. */
static void report(load *l, double seconds) {
    const settings *s = &l->settings;
    double tokens = (double)s->clients * (double)s->requests * (double)s->generate;
    printf("{\"clients\": %ld, \"tokens\": %.0f, \"output_rate\": %.3f, \"steady_rate\": %.3f",
           s->clients, tokens, tokens / seconds, l->steady_rates / (double)s->requests);
    print_latency("first_token_ms", &l->first_waits);
    print_latency("gap_ms", &l->gaps);
    printf(", \"own_cpu_share\": %.2f}\n", (double)clock() / CLOCKS_PER_SEC / seconds);
}

static long number(long least, long most) {
    char *end;
    long value = strtol(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most) fail("a bad number", optarg);
    return value;
}

static settings read_settings(int argc, char **argv) {
    static const struct option OPTIONS[] = {
        {"port", required_argument, NULL, 'p'},     {"clients", required_argument, NULL, 'c'},
        {"requests", required_argument, NULL, 'r'}, {"prompt", required_argument, NULL, 'l'},
        {"generate", required_argument, NULL, 'g'}, {"seed", required_argument, NULL, 's'},
        {"chat", no_argument, NULL, 'm'},           {0}};
    settings s = {.clients = 64, .requests = 1, .prompt = 8, .generate = 256};
    for (int code; (code = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        switch (code) {
        case 'p': s.port = number(1, UINT16_MAX); break;
        case 'c': s.clients = number(1, 1024); break;
        case 'r': s.requests = number(1, INT32_MAX); break;
        case 'l': s.prompt = number(1, 1 << 24); break;
        case 'g': s.generate = number(1, INT32_MAX); break;
        case 's': s.seed = number(0, INT32_MAX); break;
        case 'm': s.chat = true; break;
        default: fail("bad arguments", USAGE);
        }
    }
    if (!s.port || optind < argc) fail("bad arguments", USAGE);
    return s;
}

int main(int argc, char **argv) {
    static load l;
    l.settings = read_settings(argc, argv);
    long clients = l.settings.clients;
    l.random = (uint64_t)l.settings.seed << 32 | (uint64_t)clients;
    l.sockets = calloc((size_t)clients, sizeof *l.sockets);
    l.calls = calloc((size_t)clients, sizeof *l.calls);
    l.requests_sent = calloc((size_t)clients, sizeof *l.requests_sent);
    if (!l.sockets || !l.calls || !l.requests_sent) fail("cannot start", strerror(ENOMEM));
    signal(SIGPIPE, SIG_IGN);

    double start = seconds_now();
    for (long i = 0; i < clients; i++) start_call(&l, i);
    while (l.running) {
        int ready = poll(l.sockets, (nfds_t)clients, SILENT_MS);
        if (ready <= 0) fail("no reply came", strerror(ready ? errno : ETIMEDOUT));
        for (long i = 0; i < clients; i++)
            if (l.sockets[i].revents) receive(&l, i);
    }
    report(&l, seconds_now() - start);
    return 0;
}
