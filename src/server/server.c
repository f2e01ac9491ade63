/* Starting, listening and stopping. */
#include "server/server.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <event2/thread.h>
#include <limits.h>
#include <math.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "base/common.h"
#include "base/error.h"
#include "server/http/exchange.h"
#include "server/http/routes.h"
#include "server/intake.h"
#include "server/metrics.h"
#include "server/model_pool.h"
#include "server/request_limits.h"

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};
enum { CALLBACKS_BETWEEN_POLLS = 128 };

typedef struct server {
    service service;
    struct evhttp *http;
    struct evhttp_bound_socket *listening;
    struct event *signals[COUNT_OF(STOP_SIGNALS)];
    struct event *drain_deadline;
    char url[160];
} server;

static void on_drain_deadline(evutil_socket_t unused, short what, void *context) {
    (void)unused, (void)what;
    service *s = context;
    service_log(s->options, true, "cutting off %zu requests", s->exchange_count);
    exchange_abandon_all(s);
}

static void on_stop_signal(evutil_socket_t number, short what, void *context) {
    server *self = context;
    service *s = &self->service;
    if (s->draining) {
        on_drain_deadline(number, what, s);
        return;
    }
    s->draining = true;
    evhttp_del_accept_socket(self->http, self->listening);
    if (!s->exchanges) {
        event_base_loopexit(s->loop, NULL);
        return;
    }
    service_log(s->options, false, "stopping once %zu requests end; signal again to stop now",
                s->exchange_count);
    evtimer_add(self->drain_deadline, &(struct timeval){.tv_sec = LIMIT_DRAIN_SECONDS});
}

/* Left alone, libevent runs callbacks until none is due before it looks at the sockets, and with
 * tokens coming quickly enough it would never see a new request. */
static struct event_base *new_loop(void) {
    struct event_config *config = event_config_new();
    if (!config) return NULL;
    event_config_set_max_dispatch_interval(config, NULL, CALLBACKS_BETWEEN_POLLS, 0);
    struct event_base *loop = event_base_new_with_config(config);
    event_config_free(config);
    return loop;
}

static lathe_status create_parts(server *self, lathe_error *error) {
    service *s = &self->service;
    if (evthread_use_pthreads()) return FAIL_MEMORY(error);
    s->metrics = metrics_new();
    s->pool = model_pool_new(s->options);
    s->loop = new_loop();
    if (!s->metrics || !s->pool || !s->loop) return FAIL_MEMORY(error);
    self->http = evhttp_new(s->loop);
    self->drain_deadline = evtimer_new(s->loop, on_drain_deadline, s);
    if (!self->http || !self->drain_deadline) return FAIL_MEMORY(error);

    evhttp_set_bevcb(self->http, intake_new_socket, s);
    evhttp_set_gencb(self->http, routes_dispatch, s);
    evhttp_set_allowed_methods(self->http, UINT16_MAX); /* so that a wrong one gets our answer */
    evhttp_set_default_content_type(self->http, NULL);
    evhttp_set_timeout(self->http, LIMIT_SILENT_SECONDS);
    evhttp_set_max_headers_size(self->http, LIMIT_HEADER_BYTES);
    /* A body a little over the limit is read, so that its sender is sure to see the error.
     * A far larger one is refused unread. */
    evhttp_set_max_body_size(self->http, 2 * LIMIT_BODY_BYTES);
    return LATHE_OK;
}

/* Learns the port that the system chose, and whether other machines can reach it. */
static lathe_status describe_address(server *self, evutil_socket_t socket, lathe_error *error) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[128], port[8];
    if (getsockname(socket, (struct sockaddr *)&address, &size) ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return FAIL(error, LATHE_ERROR_IO, "cannot read the server's own address");
    snprintf(self->url, sizeof self->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s",
             host, port);
    self->service.on_loopback = !strncmp(host, "127.", 4) || !strcmp(host, "::1");
    return LATHE_OK;
}

static lathe_status start_listening(server *self, lathe_error *error) {
    const server_options *options = self->service.options;
    char port[8];
    snprintf(port, sizeof port, "%hu", (unsigned short)options->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *address;
    int failure = getaddrinfo(options->host, port, &hints, &address);
    if (failure)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "cannot listen on %s: %s; check --host",
                    options->host, gai_strerror(failure));
    struct evconnlistener *listener =
        evconnlistener_new_bind(self->service.loop, NULL, NULL,
                                LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC,
                                SOMAXCONN, address->ai_addr, (int)address->ai_addrlen);
    failure = errno;
    freeaddrinfo(address);
    if (!listener)
        return FAIL(error, LATHE_ERROR_IO,
                    "cannot listen on %s port %s: %s; choose another --host or --port",
                    options->host, port, strerror(failure));
    self->listening = evhttp_bind_listener(self->http, listener);
    if (self->listening) return describe_address(self, evconnlistener_get_fd(listener), error);
    evconnlistener_free(listener);
    return FAIL_MEMORY(error);
}

static lathe_status load_served(service *s, lathe_error *error) {
    for (size_t i = 0; i < s->options->served_count && i < (size_t)s->options->max_loaded; i++) {
        catalog_model served = {.source = s->options->served[i], .is_served = true};
        lathe_model *model;
        TRY(model_pool_acquire(s->pool, &served, NULL, NULL, &model, error));
        model_pool_release(s->pool, model, NAN);
    }
    return LATHE_OK;
}

static lathe_status prepare_process(server *self, lathe_error *error) {
    /* The usual soft limit on open files is below our limit on requests. */
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
#ifdef __APPLE__ /* its hard limit is infinite, which it refuses as a soft one */
        if (files.rlim_cur > OPEN_MAX) files.rlim_cur = OPEN_MAX;
#endif
        setrlimit(RLIMIT_NOFILE, &files);
    }
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) {
        self->signals[i] = evsignal_new(self->service.loop, STOP_SIGNALS[i], on_stop_signal, self);
        if (!self->signals[i] || evsignal_add(self->signals[i], NULL)) return FAIL_MEMORY(error);
    }
    return LATHE_OK;
}

static lathe_status serve(server *self, lathe_error *error) {
    service *s = &self->service;
    TRY(create_parts(self, error));
    TRY(start_listening(self, error)); /* first, so that a taken port is told before a long load */
    TRY(load_served(s, error));
    TRY(prepare_process(self, error));
    if (!s->on_loopback && !s->options->api_keys.count)
        service_log(s->options, true,
                    "anyone who can reach %s can use its models, and nobody can pull or delete "
                    "them through it; set --api-key or LATHE_API_KEY",
                    self->url);
    service_log(s->options, false, "listening on %s", self->url);
    service_log(s->options, false, "open that address in a browser to chat");
    if (event_base_dispatch(s->loop) < 0)
        return FAIL(error, LATHE_ERROR_IO, "the event loop failed");
    return LATHE_OK;
}

lathe_status server_run(const server_options *options, lathe_error *error) {
    server self = {.service.options = options};
    lathe_status status = serve(&self, error);
    if (self.service.exchanges) return status; /* the loop failed, and threads still use it all */
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++)
        if (self.signals[i]) event_free(self.signals[i]);
    if (self.drain_deadline) event_free(self.drain_deadline);
    if (self.http) evhttp_free(self.http);
    if (self.service.loop) event_base_free(self.service.loop);
    intake_free();
    model_pool_free(self.service.pool);
    metrics_free(self.service.metrics);
    return status;
}
