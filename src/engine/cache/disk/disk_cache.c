#include "engine/cache/disk/disk_cache.h"

#include <stdlib.h>

#include "base/error.h"
#include "engine/cache/disk/fingerprint.h"
#include "engine/cache/disk/worker.h"

static const int64_t DEFAULT_LIMIT = 10000000000;
static const int64_t HIGHEST_LIMIT = (int64_t)1 << 50;
/* If the disk is this far behind, prefixes go unsaved. */
enum { MOST_WAITING_SAVES = 1024 };

struct disk_cache {
    disk_store store;
    disk_layout layout;
    piece_port port;
    scheduler *scheduler;
    disk_worker writer, reader; /* two, so that no request waits behind a save */
    int32_t saves, restores;    /* ordered, and not yet finished */
};

/* ---- Opening ---- */

int64_t disk_cache_memory(const model_spec *spec) {
    size_t bytes[CACHE_KIND_COUNT];
    for (int kind = 0; kind < CACHE_KIND_COUNT; kind++)
        bytes[kind] = model_spec_cache_bytes(spec, kind);
    return spec->options.cache_dir ? 2 * (int64_t)disk_worker_bytes(bytes) : 0;
}

lathe_status disk_cache_open(const model_spec *spec, disk_cache **out, lathe_error *error) {
    const char *path = spec->options.cache_dir;
    int64_t limit = spec->options.cache_dir_bytes;
    if (!path) return LATHE_OK;
    if (!*path) return FAIL(error, LATHE_ERROR_ARGUMENT, "the cache's folder has an empty name");
    if (limit < 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "cache_dir_bytes is negative: give a size, or 0 for the default");
    disk_cache *cache = calloc(1, sizeof *cache);
    if (!cache) return FAIL_MEMORY(error);
    lathe_error cause;
    lathe_status status = disk_store_open(
        &cache->store, path, limit ? min64(limit, HIGHEST_LIMIT) : DEFAULT_LIMIT, &cause);
    if (status == LATHE_OK) {
        *out = cache;
        return LATHE_OK;
    }
    disk_cache_free(cache);
    if (status != LATHE_ERROR_BUSY) return FAIL(error, status, "%s", cause.message);
    model_spec_log(spec, true, "%s; going on without", cause.message);
    return LATHE_OK;
}

lathe_status disk_cache_bind(disk_cache *cache, const model_spec *spec, const device *d,
                             lathe_error *error) {
    if (!cache) return LATHE_OK;
    if (!d->backend->export_block)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the %s back end cannot keep its cache on disk: leave out --cache-dir, or use "
                    "--device cpu",
                    d->backend->name);
    const cache_sizes *sizes = &d->limits.cache;
    if ((sizes->window && !sizes->kept_window_blocks) ||
        (sizes->counts[CACHE_STATE] && !sizes->kept_states))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "this model's prefixes go to and from the disk as checkpoints, and none fits "
                    "their budget: raise --checkpoint-mb, or leave out --cache-dir");
    cache->layout = (disk_layout){
        .store = &cache->store,
        .sizes = *sizes,
        .piece_bytes = {d->info.block_bytes, d->info.window_block_bytes, d->info.state_bytes}};
    cache->port = (piece_port){.backend = d->backend, .runner = d->runner};
    double start = seconds_now();
    TRY(fingerprint_model(spec, d, &cache->store, &cache->layout.fingerprint, error));
    model_spec_log(spec, false,
                   "keeping prefixes in %s, up to %.0f MB; took the model's fingerprint in %.2f s",
                   spec->options.cache_dir, (double)cache->store.limit / 1e6,
                   seconds_now() - start);
    return LATHE_OK;
}

void disk_cache_free(disk_cache *cache) {
    if (!cache) return;
    disk_store_close(&cache->store);
    free(cache);
}

/* ---- Saving ---- */

static int32_t blocks_of(const disk_order *order) {
    return divide_up(order->prefix.count, KV_BLOCK_TOKENS);
}

static int compare_later_first(const void *a, const void *b) {
    return *(const int32_t *)b - *(const int32_t *)a;
}

static void order_save(disk_cache *cache, const sequence *s) {
    if (s->computed < KV_BLOCK_TOKENS || cache->saves == MOST_WAITING_SAVES) return;
    disk_order *order = disk_order_create(&cache->layout, s, s->computed);
    if (!order) return;
    order->checkpoints[order->checkpoint_count++] = s->computed;
    for (int32_t i = 0; i < s->branch_point_count; i++)
        if (s->branch_points[i] >= KV_BLOCK_TOKENS && s->branch_points[i] < s->computed)
            order->checkpoints[order->checkpoint_count++] = s->branch_points[i];
    qsort(order->checkpoints, (size_t)order->checkpoint_count, sizeof *order->checkpoints,
          compare_later_first);
    cache->saves++;
    cache->scheduler->unsaved_blocks += blocks_of(order);
    disk_worker_add(&cache->writer, order);
}

static void serve_writer(disk_cache *cache) {
    tray *t = disk_worker_tray(&cache->writer);
    for (int32_t i = 0; t && i < t->count; i++)
        if (!piece_export(&cache->port, &t->order->prefix, t->pieces[i], t->places[i]))
            t->count = i;
    if (t) disk_worker_hand_back(&cache->writer);
    for (disk_order *next = disk_worker_take_finished(&cache->writer); next;) {
        disk_order *order = next;
        next = order->next;
        cache->saves--;
        cache->scheduler->unsaved_blocks -= blocks_of(order);
        free(order);
    }
}

/* ---- Restoring ---- */

void disk_cache_adopt(const disk_cache *cache, sequence *s) {
    s->uses_disk = s->awaits_disk = cache != NULL;
}

bool disk_cache_search(disk_cache *cache) {
    bool all_wait = true;
    for (sequence *s = cache ? cache->scheduler->running.oldest : NULL; s; s = s->newer) {
        if (!s->awaits_disk || s->restoring) continue;
        s->restoring = disk_order_create(&cache->layout, s, s->outputs_from);
        if (!s->restoring) {
            all_wait = s->awaits_disk = false;
            continue;
        }
        s->restoring->known = s->computed;
        s->restoring->restored = s;
        cache->restores++;
        disk_worker_add(&cache->reader, s->restoring);
    }
    return all_wait;
}

static bool import(disk_cache *cache, disk_order *order, piece p, const void *bytes) {
    sequence *s = order->restored;
    if (!s || s->state != SEQUENCE_RUNNING) return false;
    order->has_imported = true;
    return piece_import(&cache->port, s, &order->prefix, p, bytes);
}

static void serve_reader(disk_cache *cache) {
    tray *t = disk_worker_tray(&cache->reader);
    for (int32_t i = 0; t && i < t->count; i++)
        if (!import(cache, t->order, t->pieces[i], t->places[i])) t->count = i;
    if (t) disk_worker_hand_back(&cache->reader);
    for (disk_order *next = disk_worker_take_finished(&cache->reader); next;) {
        disk_order *order = next;
        next = order->next;
        cache->restores--;
        sequence *s = order->restored;
        if (s) {
            s->restoring = NULL;
            s->awaits_disk = s->state != SEQUENCE_RUNNING; /* preempted, so it must ask again */
            if (order->has_imported && !s->awaits_disk) scheduler_requeue(cache->scheduler, s);
        }
        free(order);
    }
}

/* ---- Running ---- */

static void on_milestone(void *context, sequence *s, bool is_sound) {
    if (s->restoring) s->restoring->restored = NULL;
    s->restoring = NULL;
    if (is_sound && s->uses_disk && !s->awaits_disk) order_save(context, s);
}

lathe_status disk_cache_start(disk_cache *cache, scheduler *s, void (*rouse)(void *context),
                              void *context, lathe_error *error) {
    if (!cache) return LATHE_OK;
    cache->scheduler = s;
    cache->port.cache = &s->cache;
    cache->layout.rouse = rouse;
    cache->layout.context = context;
    s->on_milestone = on_milestone;
    s->milestone_context = cache;
    TRY(disk_worker_start(&cache->writer, &cache->layout, true, error));
    return disk_worker_start(&cache->reader, &cache->layout, false, error);
}

void disk_cache_serve(disk_cache *cache) {
    if (cache && cache->saves) serve_writer(cache);
    if (cache && cache->restores) serve_reader(cache);
}

void disk_cache_flush(disk_cache *cache) {
    while (cache && (cache->saves || cache->restores)) {
        disk_worker_await(cache->saves ? &cache->writer : &cache->reader);
        disk_cache_serve(cache);
    }
}

void disk_cache_stop(disk_cache *cache) {
    if (!cache) return;
    disk_worker_stop(&cache->writer);
    disk_worker_stop(&cache->reader);
}

void disk_cache_report(const disk_cache *cache, lathe_activity *activity) {
    if (!cache) return;
    activity->disk_read_bytes = cache->store.read_bytes;
    activity->disk_written_bytes = cache->store.written_bytes;
    activity->disk_errors = cache->store.errors;
}
