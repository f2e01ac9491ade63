/* Starting, running the loop and stopping. */
#include "server/server.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/thread.h"
#include "server/http/exchange.h"
#include "server/http/listener.h"
#include "server/http/routes.h"
#include "server/http/transport.h"
#include "server/metrics.h"
#include "server/models/model_pool.h"
#include "server/request_limits.h"

enum { LAST_WORDS_SECONDS = 2 }; /* for clients that were cut off to read their errors */

typedef struct server {
    service service;
    listener listener;
    /* The first load's thread sets these, the flag last. */
    lathe_status load_status;
    lathe_error load_error;
    atomic_bool load_has_ended;
} server;

/* ---- Signals ---- */

static transport *_Atomic signalled_transport;
static atomic_int stop_requests;

static void on_signal(int number) {
    int saved = errno;
    /* A closing terminal may send several hangups, so none counts as a second request. */
    if (number != SIGHUP || !stop_requests) stop_requests++;
    transport *t = signalled_transport;
    if (t) transport_wake(t);
    errno = saved;
}

static void catch_signals(transport *t) {
    signalled_transport = t;
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, hangup;
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN) /* as under nohup */
        sigaction(SIGHUP, &action, NULL);
}

/* ---- Running ---- */

static lathe_status load_served(service *s, lathe_error *error) {
    const hub_model *all = s->options->served;
    for (size_t i = 0; i < s->options->served_count; i++) {
        bool shares_first = !strcmp(all[i].load_digest, all->load_digest);
        if (i >= (size_t)s->options->max_loaded && !shares_first) continue;
        catalog_model served = {.source = all[i], .is_served = true};
        lathe_model *model;
        TRY(model_pool_acquire(s->pool, &served, NULL, NULL, &model, error));
        model_pool_release(s->pool, model, NAN);
    }
    return LATHE_OK;
}

static void *run_first_load(void *context) {
    server *self = context;
    self->load_status = load_served(&self->service, &self->load_error);
    self->load_has_ended = true;
    transport_wake(self->service.transport);
    return NULL;
}

static void turn(service *s) {
    transport_wait(s->transport);
    exchange_attend_all(s);
    transport_run(s->transport);
}

/* Meanwhile /health answers, and other requests wait for their models. */
static lathe_status serve_while_loading(server *self, lathe_error *error) {
    pthread_t loader;
    if (thread_start(&loader, run_first_load, self)) return FAIL_MEMORY(error);
    while (!self->load_has_ended) turn(&self->service);
    pthread_join(loader, NULL);
    if (self->load_status != LATHE_OK && error) *error = self->load_error;
    return self->load_status;
}

static void serve_until_signal(server *self) {
    service *s = &self->service;
    s->is_ready = true;
    catch_signals(s->transport); /* not sooner, as nothing else can interrupt a load */
    if (!s->on_loopback && !s->options->api_keys.count)
        service_log(s->options, true,
                    "anyone who can reach %s can use its models, and nobody can pull or delete "
                    "them through it; set --api-key or LATHE_API_KEY",
                    self->listener.url);
    service_log(s->options, false, "listening on %s", self->listener.url);
    service_log(s->options, false, "open that address in a browser to chat");
    while (!stop_requests) turn(s);
}

/* ---- Stopping ---- */

static size_t requests_in_progress(const service *s) {
    return (size_t)max64((int64_t)s->exchange_count, (int64_t)transport_busy_count(s->transport));
}

static void let_requests_finish(service *s) {
    if (requests_in_progress(s))
        service_log(s->options, false, "stopping once %zu requests end; signal again to stop now",
                    requests_in_progress(s));
    double deadline = seconds_now() + LIMIT_DRAIN_SECONDS;
    while (requests_in_progress(s) && stop_requests < 2 && seconds_now() < deadline) turn(s);
}

static void cut_off_requests(service *s) {
    if (requests_in_progress(s))
        service_log(s->options, true, "cutting off %zu requests", requests_in_progress(s));
    double deadline = seconds_now() + LAST_WORDS_SECONDS;
    while (requests_in_progress(s)) {
        exchange_cut_off_all(s); /* each time, as a body may just have arrived */
        if (seconds_now() >= deadline) transport_abort_all(s->transport);
        turn(s);
    }
}

static lathe_status serve(server *self, lathe_error *error) {
    service *s = &self->service;
    s->metrics = metrics_new();
    s->pool = model_pool_new(s->options);
    if (!s->metrics || !s->pool) return FAIL_MEMORY(error);
    signal(SIGPIPE, SIG_IGN);
    /* First, so that a taken port is told before a long load. */
    TRY(listener_open(s->options->host, s->options->port, &self->listener, error));
    s->on_loopback = self->listener.on_loopback;
    TRY(transport_new(s->options, self->listener.socket, routes_dispatch, s, &s->transport, error));

    lathe_status status = serve_while_loading(self, error);
    if (status == LATHE_OK) serve_until_signal(self);
    transport_drain(s->transport);
    if (status == LATHE_OK) let_requests_finish(s);
    cut_off_requests(s);
    return status;
}

lathe_status server_run(const server_options *options, lathe_error *error) {
    server self = {.service.options = options};
    lathe_status status = serve(&self, error);
    signalled_transport = NULL;
    model_pool_free(self.service.pool);
    transport_free(self.service.transport);
    metrics_free(self.service.metrics);
    return status;
}
