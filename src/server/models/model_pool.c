#include "server/models/model_pool.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/thread.h"
#include "server/models/adapted_models.h"
#include "server/service.h"

typedef struct resident {
    lathe_model *model; /* NULL in a free slot; never with an adapter */
    adapted_model *adapted;
    bool is_adapting; /* one at a time, so that none is read twice */
    char load_digest[HUB_DIGEST_SIZE];
    int32_t context;          /* that was asked for; 0 for the model's own */
    char name[HUB_NAME_SIZE]; /* by which it was loaded */
    int users;
    double last_used, keep_alive;
    bool is_served;
    bool is_stale; /* its file was overwritten, so it only waits for its requests to end */
    /* Since when the loading thread has waited for its place, or 0. It takes no request that came
     * later, so that a busy model cannot hold the place for ever. */
    double leaving_since;
} resident;

struct model_pool {
    const server_options *options;
    pthread_t sweeper;
    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    resident residents[MODEL_POOL_LIMIT];
    bool loading;       /* one at a time, so that each load sees what memory the last one left */
    int unloading;      /* models that have left `residents` but still hold their memory */
    double unloaded_at; /* when the last of those let go of it */
    bool closing;
};

/* The static functions are called with the lock held. Those that wait or unload drop it. */

static void wait_for_change(model_pool *pool, double at_most_seconds) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long long nanoseconds = until.tv_nsec + (long long)(at_most_seconds * 1e9);
    until.tv_sec += nanoseconds / 1000000000;
    until.tv_nsec = nanoseconds % 1000000000;
    pthread_cond_timedwait(&pool->changed, &pool->lock, &until);
}

/* --context comes before a manifest's num_ctx. */
static int32_t context_for(const model_pool *pool, const hub_model *source) {
    return pool->options->model.context ? pool->options->model.context : source->context;
}

static resident *find(model_pool *pool, const hub_model *source) {
    for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++)
        if (r->model && !r->is_stale && !strcmp(r->load_digest, source->load_digest) &&
            r->context == context_for(pool, source))
            return r;
    return NULL;
}

static double seconds_left(const resident *r) {
    if (r->leaving_since > 0 || r->is_stale) return 0;
    if (r->keep_alive < 0) return INFINITY;
    return r->users ? r->keep_alive : r->last_used + r->keep_alive - seconds_now();
}

static void unload(model_pool *pool, resident *r) {
    resident gone = *r;
    *r = (resident){0};
    pool->unloading++;
    pthread_mutex_unlock(&pool->lock);
    adapted_free_all(gone.adapted);
    lathe_model_free(gone.model);
    service_log(pool->options, false, "unloaded %s", gone.name);
    pthread_mutex_lock(&pool->lock);
    pool->unloading--;
    pool->unloaded_at = seconds_now();
    pthread_cond_broadcast(&pool->changed);
}

static void *sweep(void *context) {
    model_pool *pool = context;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        resident *next = NULL;
        for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++)
            if (r->model && !r->users && (!next || seconds_left(r) < seconds_left(next))) next = r;
        double wait = next ? seconds_left(next) : INFINITY;
        if (next && wait <= 0)
            unload(pool, next);
        else
            wait_for_change(pool, fmin(wait, 3600));
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

/* One that is stale, or leaving already; else an idle one before a busy one; then the least
 * recently used. */
static bool leaves_before(const resident *a, const resident *b) {
    if (a->is_stale != b->is_stale) return a->is_stale;
    if (a->leaving_since != b->leaving_since) return a->leaving_since > b->leaving_since;
    if (!a->users != !b->users) return !a->users;
    return a->last_used < b->last_used;
}

static resident *next_to_leave(model_pool *pool, int *loaded_count) {
    resident *next = NULL;
    *loaded_count = 0;
    for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++) {
        if (!r->model) continue;
        ++*loaded_count;
        if (!next || leaves_before(r, next)) next = r;
    }
    return next;
}

/* A thread that wants a model, and how to ask whether it still does. */
typedef struct waiter {
    model_pool *pool;
    bool (*is_wanted)(void *context);
    void *context;
    double arrived;
} waiter;

static lathe_status wait_turn(const waiter *w, lathe_error *error) {
    wait_for_change(w->pool, 0.1);
    if (!w->is_wanted || w->is_wanted(w->context)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_CANCELLED, "the model is no longer wanted");
}

/* Unloads until at most `most_loaded` remain. */
static lathe_status make_room(const waiter *w, int most_loaded, lathe_error *error) {
    for (;;) {
        while (w->pool->unloading) TRY(wait_turn(w, error));
        int loaded;
        resident *r = next_to_leave(w->pool, &loaded);
        if (!r || loaded <= most_loaded) return LATHE_OK;
        if (r->leaving_since == 0) r->leaving_since = seconds_now();
        if (r->users)
            TRY(wait_turn(w, error));
        else
            unload(w->pool, r);
    }
}

static lathe_model_options options_for(const model_pool *pool, const catalog_model *wanted) {
    lathe_model_options options = pool->options->model;
    if (!wanted->is_served) options.draft = NULL; /* it was chosen for the command line's models */
    options.context = context_for(pool, &wanted->source);
    return options;
}

/* Unloads no more than the model needs, and nothing for one that could not load even alone. */
static lathe_status make_room_for(const waiter *w, const catalog_model *wanted,
                                  lathe_error *error) {
    lathe_model_options options = options_for(w->pool, wanted);
    for (int others; next_to_leave(w->pool, &others);) {
        bool has_room;
        pthread_mutex_unlock(&w->pool->lock);
        lathe_status status = lathe_model_fits(wanted->source.files, &options, &has_room, error);
        pthread_mutex_lock(&w->pool->lock);
        TRY(status);
        if (has_room) return make_room(w, w->pool->options->max_loaded - 1, error);
        TRY(make_room(w, others - 1, error));
    }
    return make_room(w, 0, error);
}

static void log_loaded(const server_options *options, const hub_model *source,
                       const lathe_model *model) {
    service_log(options, false, "loaded %s", source->name);
    if (*source->unused)
        service_log(options, true, "these settings of %s have no effect here: %s", source->name,
                    source->unused);
    int32_t context = lathe_model_describe(model)->context;
    if (source->context > context)
        service_log(options, true, "%s asks for a num_ctx of %d, but --context gives it %d",
                    source->name, source->context, context);
}

static lathe_status load_into_free_slot(model_pool *pool, const catalog_model *wanted,
                                        resident **loaded, lathe_error *error) {
    resident fresh = {
        .context = context_for(pool, &wanted->source),
        .keep_alive = pool->options->keep_alive_seconds,
    };
    memcpy(fresh.name, wanted->source.name, HUB_NAME_SIZE);
    memcpy(fresh.load_digest, wanted->source.load_digest, HUB_DIGEST_SIZE);

    lathe_model_options options = options_for(pool, wanted);
    lathe_model_files base = *wanted->source.files;
    base.adapter = NULL;
    pthread_mutex_unlock(&pool->lock);
    lathe_status status = lathe_model_load_files(&base, &options, &fresh.model, error);
    if (status == LATHE_OK) log_loaded(pool->options, &wanted->source, fresh.model);
    pthread_mutex_lock(&pool->lock);

    TRY(status);
    /* One of the same name is the version before an update, which nobody can ask for again. */
    for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++)
        if (r->model && !strcmp(r->name, fresh.name)) r->keep_alive = 0;
    for (*loaded = pool->residents; (*loaded)->model;) ++*loaded;
    **loaded = fresh;
    return LATHE_OK;
}

static lathe_status load(const waiter *w, const catalog_model *wanted, resident **loaded,
                         lathe_error *error) {
    TRY(make_room_for(w, wanted, error));
    for (int others;;) {
        lathe_status status = load_into_free_slot(w->pool, wanted, loaded, error);
        /* Other programs may have taken memory since the trial. */
        if (status != LATHE_ERROR_MEMORY || !next_to_leave(w->pool, &others)) return status;
        TRY(make_room(w, others - 1, error));
    }
}

/* Those who were already waiting get in, or each would have to load the model again in turn. */
static bool admits(const resident *r, const waiter *w) {
    return r->leaving_since == 0 || w->arrived <= r->leaving_since;
}

static lathe_status find_or_load(const waiter *w, const catalog_model *wanted, resident **found,
                                 lathe_error *error) {
    model_pool *pool = w->pool;
    for (;;) {
        *found = find(pool, &wanted->source);
        if (*found && lathe_model_is_stale((*found)->model)) {
            service_log(pool->options, true, "the file of %s was overwritten: loading it again",
                        (*found)->name);
            (*found)->is_stale = true;
            *found = NULL;
            pthread_cond_broadcast(&pool->changed);
        }
        if (*found && admits(*found, w)) return LATHE_OK;
        if (!*found && !pool->loading) break;
        TRY(wait_turn(w, error));
    }
    pool->loading = true;
    lathe_status status = load(w, wanted, found, error);
    pool->loading = false;
    /* If the load was given up, nobody needs their places any more. */
    for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++)
        r->leaving_since = 0;
    pthread_cond_broadcast(&pool->changed);
    return status;
}

static void free_idle_adapters(model_pool *pool, resident *r, int kept) {
    adapted_model *idle = adapted_take_idle(&r->adapted, kept);
    pthread_mutex_unlock(&pool->lock);
    adapted_free_all(idle);
    pthread_mutex_lock(&pool->lock);
}

/* Frees idle ones first, but for the latest `kept`. */
static lathe_status load_adapter(model_pool *pool, resident *r, const hub_model *source, int kept,
                                 lathe_model **model, lathe_error *error) {
    free_idle_adapters(pool, r, kept);
    pthread_mutex_unlock(&pool->lock);
    lathe_status status = lathe_model_adapt(r->model, source->files->adapter, model, error);
    if (status == LATHE_OK)
        service_log(pool->options, false, "loaded the adapter of %s", source->name);
    pthread_mutex_lock(&pool->lock);
    return status;
}

/* The caller is one of the resident's users, so that it stays. */
static lathe_status adapt(const waiter *w, resident *r, const hub_model *source, uint64_t version,
                          lathe_model **model, lathe_error *error) {
    while (!adapted_use(&r->adapted, version) && r->is_adapting) TRY(wait_turn(w, error));
    if (!adapted_use(&r->adapted, version)) {
        adapted_model *fresh = calloc(1, sizeof *fresh);
        if (!fresh) return FAIL_MEMORY(error);
        r->is_adapting = true;
        lathe_status status =
            load_adapter(w->pool, r, source, MOST_IDLE_ADAPTERS, &fresh->model, error);
        if (status == LATHE_ERROR_MEMORY)
            status = load_adapter(w->pool, r, source, 0, &fresh->model, error);
        r->is_adapting = false;
        pthread_cond_broadcast(&w->pool->changed);
        if (status != LATHE_OK) {
            free(fresh);
            return status;
        }
        fresh->version = version;
        fresh->next = r->adapted;
        r->adapted = fresh;
    }
    r->adapted->users++;
    *model = r->adapted->model;
    return LATHE_OK;
}

static bool holds(const resident *r, const lathe_model *model) {
    return r->model == model || adapted_holding(r->adapted, model);
}

lathe_status model_pool_acquire(model_pool *pool, const catalog_model *wanted,
                                bool (*is_wanted)(void *context), void *context,
                                lathe_model **model, lathe_error *error) {
    const char *adapter = wanted->source.files->adapter;
    uint64_t version = adapter ? adapted_version_of(adapter) : 0;
    pthread_mutex_lock(&pool->lock);
    resident *r;
    waiter w = {pool, is_wanted, context, seconds_now()};
    lathe_status status = find_or_load(&w, wanted, &r, error);
    if (status == LATHE_OK) {
        if (wanted->is_served && !r->is_served) r->keep_alive = -1;
        r->is_served |= wanted->is_served;
        r->users++;
        r->last_used = seconds_now();
        if (adapter)
            status = adapt(&w, r, &wanted->source, version, model, error);
        else
            *model = r->model;
        if (status != LATHE_OK && --r->users == 0) pthread_cond_broadcast(&pool->changed);
    }
    pthread_mutex_unlock(&pool->lock);
    return status;
}

void model_pool_release(model_pool *pool, const lathe_model *model, double keep_alive_seconds) {
    pthread_mutex_lock(&pool->lock);
    resident *r = pool->residents;
    while (!holds(r, model)) r++;
    if (r->model != model) adapted_holding(r->adapted, model)->users--;
    r->last_used = seconds_now();
    /* Many of Ollama's clients send a time with every request, whether or not their user chose it.
     */
    bool is_overruled = r->is_served && keep_alive_seconds > 0;
    if (!isnan(keep_alive_seconds) && !is_overruled) r->keep_alive = keep_alive_seconds;
    if (--r->users == 0) pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

bool model_pool_is_in_the_way(model_pool *pool, const lathe_model *model) {
    bool is_awaited = false;
    pthread_mutex_lock(&pool->lock);
    for (const resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++)
        is_awaited |= holds(r, model) && r->leaving_since > 0;
    pthread_mutex_unlock(&pool->lock);
    return is_awaited;
}

void model_pool_unload(model_pool *pool, const hub_model *source) {
    pthread_mutex_lock(&pool->lock);
    resident *r = find(pool, source);
    if (r && r->users)
        r->keep_alive = 0;
    else if (r)
        unload(pool, r);
    pthread_mutex_unlock(&pool->lock);
}

bool model_pool_unload_idle(model_pool *pool, double since) {
    pthread_mutex_lock(&pool->lock);
    while (pool->unloading) wait_for_change(pool, 1);
    resident *idle = NULL;
    for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++)
        if (r->model && !r->users && (!idle || leaves_before(r, idle))) idle = r;
    if (idle && pool->unloaded_at <= since) unload(pool, idle);
    bool has_gone = pool->unloaded_at > since;
    pthread_mutex_unlock(&pool->lock);
    return has_gone;
}

int32_t model_pool_context(model_pool *pool, const hub_model *source) {
    pthread_mutex_lock(&pool->lock);
    const resident *r = find(pool, source);
    int32_t context = r && r->model ? lathe_model_describe(r->model)->context : 0;
    pthread_mutex_unlock(&pool->lock);
    if (!context) context = context_for(pool, source);
    if (context) return context;
    json_object *report = hub_inspect(source->files, NULL);
    context = (int32_t)json_get_integer(report, "context", 0);
    json_object_put(report);
    return context;
}

size_t model_pool_list(model_pool *pool, model_status statuses[MODEL_POOL_LIMIT]) {
    size_t count = 0;
    pthread_mutex_lock(&pool->lock);
    for (const resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++) {
        if (!r->model) continue;
        const lathe_model_info *info = lathe_model_describe(r->model);
        model_status *status = &statuses[count++];
        *status = (model_status){
            .users = r->users,
            .seconds_left = seconds_left(r),
            .bytes = info->weight_bytes,
            .on_gpu = !strncmp(info->device, "cuda", 4) || !strncmp(info->device, "mlx (Apple", 10),
            .context = info->context,
            .block_tokens = info->block_tokens,
            .load.size = sizeof status->load,
        };
        memcpy(status->name, r->name, HUB_NAME_SIZE);
        lathe_model_activity(r->model, &status->load);
    }
    pthread_mutex_unlock(&pool->lock);
    return count;
}

model_pool *model_pool_new(const server_options *options) {
    model_pool *pool = malloc(sizeof *pool);
    if (!pool) return NULL;
    *pool = (model_pool){
        .options = options, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    if (!thread_start(&pool->sweeper, sweep, pool)) return pool;
    free(pool);
    return NULL;
}

void model_pool_free(model_pool *pool) {
    if (!pool) return;
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    pthread_join(pool->sweeper, NULL);
    for (resident *r = pool->residents; r < pool->residents + MODEL_POOL_LIMIT; r++) {
        adapted_free_all(r->adapted);
        lathe_model_free(r->model);
    }
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
