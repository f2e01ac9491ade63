#include "engine/engine.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/thread.h"
#include "engine/cache/branch_points.h"
#include "engine/deadline.h"
#include "engine/mask_worker.h"
#include "engine/schedule/batch.h"
#include "engine/schedule/run_ahead.h"
#include "engine/stream.h"

/* Requests sent in a burst should share their first step. So an idle engine starts once none has
 * come for a moment, or the burst has gone on too long. */
static const double BURST_GAP_SECONDS = 300e-6;
static const double BURST_LIMIT_SECONDS = 5e-3;

/* First in, first out. */
typedef struct job_list {
    job *first;
    job **end;
} job_list;

struct engine {
    engine_options options;
    pthread_t thread;

    /* Shared with callers. The lock is never held during a step. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool roused, stopping;
    job_list inbox;
    int64_t inbox_sequences;
    int64_t unstarted;   /* jobs that have never run */
    int32_t free_slots;  /* in the step; 0 while any sequence is held up */
    lathe_activity load; /* without the inbox */

    /* The thread's own. */
    job_list jobs;
    scheduler scheduler;
    score_cache scores;
    speculation speculation;
    run_ahead ahead;
    executor executor;
    head_drafter head;
    batch batch;
    mask_worker masks;
};

static void list_clear(job_list *list) { *list = (job_list){NULL, &list->first}; }

static void list_append(job_list *list, job *j) {
    j->next = NULL;
    *list->end = j;
    list->end = &j->next;
}

/* ---- The engine's thread ---- */

static void wait_for_burst(engine *e) {
    double limit = seconds_now() + BURST_LIMIT_SECONDS;
    for (int64_t seen = 0; seen < e->inbox_sequences && seconds_now() < limit;) {
        seen = e->inbox_sequences;
        double deadline = seconds_now() + BURST_GAP_SECONDS;
        while (deadline_wait(&e->changed, &e->lock, deadline)) continue;
    }
}

static void adopt(engine *e, job *j) {
    const cache_sizes *sizes = &e->options.limits.cache;
    bool has_checkpoints = sizes->kept_window_blocks > 0 || sizes->kept_states > 0;
    if (j->request->no_prefix_reuse)
        j->group.root = prefix_cache_new_root(&e->scheduler.cache.full.prefixes);
    bool is_reusable = j->kind == JOB_GENERATE && !j->request->no_prefix_reuse;
    if (is_reusable) job_share_scores(j, &e->scores, sizes->original_context);
    for (int32_t i = 0; i < j->request->choices; i++) {
        sequence *added = &j->choices[i].sequence;
        if (has_checkpoints && is_reusable)
            branch_points_foresee(added, e->options.model.tokenizer);
        if (is_reusable) disk_cache_adopt(e->options.disk, added);
        scheduler_add(&e->scheduler, added);
    }
    if (!speculation_adopt(&e->speculation, j)) (void)FAIL_MEMORY(&j->error);
    list_append(&e->jobs, j);
}

static job *empty_inbox(engine *e) {
    job *arrived = e->inbox.first;
    list_clear(&e->inbox);
    e->load.waiting += e->inbox_sequences;
    e->inbox_sequences = 0;
    e->roused = false;
    return arrived;
}

/* Takes in new jobs, first sleeping until there is news if `stalled`. False if it should stop. */
static bool collect(engine *e, bool stalled) {
    pthread_mutex_lock(&e->lock);
    while (stalled && !e->roused) pthread_cond_wait(&e->changed, &e->lock);
    if (stalled || !e->jobs.first) wait_for_burst(e);
    bool defers = !stalled && e->inbox.first && run_ahead_defers_arrivals(&e->ahead, &e->scheduler);
    job *arrived = defers && !e->stopping ? NULL : empty_inbox(e);
    bool stopping = e->stopping;
    pthread_mutex_unlock(&e->lock);

    for (job *next = arrived; next;) {
        job *j = next;
        next = j->next;
        adopt(e, j);
    }
    return !stopping;
}

static void publish_load(engine *e, int64_t left_queue) {
    const scheduler *s = &e->scheduler;
    pthread_mutex_lock(&e->lock);
    e->unstarted -= left_queue;
    e->free_slots = s->waiting.count > 0 ? 0 : s->limits.max_sequences - s->running.count;
    e->load.running = s->running.count;
    e->load.waiting = s->waiting.count;
    e->load.blocks_in_use = s->cache.full.pool.held;
    e->load.window_blocks_in_use = s->cache.windows.pool.held;
    e->load.checkpoint_bytes = s->cache.windows.pool.kept * e->options.window_block_bytes +
                               s->cache.states.pool.kept * e->options.state_bytes;
    e->load.drafted_tokens = e->speculation.drafted;
    e->load.accepted_tokens = e->speculation.accepted;
    e->load.preemptions = s->preemptions;
    pthread_mutex_unlock(&e->lock);
}

static void retire(engine *e, job *j) {
    /* A job that failed in a step may have a state that is ahead of its position. */
    bool reusable = j->error.status == LATHE_OK || j->error.status == LATHE_ERROR_CANCELLED;
    for (int32_t i = 0; i < j->request->choices; i++)
        scheduler_remove(&e->scheduler, &j->choices[i].sequence, reusable);
    publish_load(e, j->started_at == 0); /* before END, so that its reader sees the blocks freed */
    job_end(j);
    job_free(j);
}

/* Retires the jobs that are over or unwanted, and pauses those that are not being read or that
 * wait for a mask. */
static void review_jobs(engine *e, bool cancel_all) {
    job *next = e->jobs.first;
    list_clear(&e->jobs);
    while (next) {
        job *j = next;
        next = j->next;
        if (!job_is_over(j) && (cancel_all || stream_is_abandoned(j->stream)))
            error_set(&j->error, LATHE_ERROR_CANCELLED, "the request was cancelled");
        bool has_all_scores = job_recall_scores(j);
        if (job_is_over(j) && mask_worker_recall(&e->masks, j)) {
            retire(e, j);
        } else {
            j->group.paused = job_is_over(j) || !has_all_scores ||
                              mask_worker_keeps(&e->masks, j) || stream_is_full(j->stream);
            list_append(&e->jobs, j);
        }
    }
}

/* False if it failed a job, which is yet to be retired. */
static bool share_memory(engine *e) {
    cache_share_update(&e->options.memory, &e->scheduler);
    bool all_fit = true;
    for (job *j = e->jobs.first; j; j = j->next)
        if (!job_is_over(j)) all_fit &= cache_share_confine(&e->options.memory, j);
    return all_fit;
}

/* Returns how many jobs the scheduler has just admitted for the first time. */
static int64_t mark_started(engine *e) {
    int64_t count = 0;
    for (sequence *s = e->scheduler.running.oldest; s; s = s->newer) {
        job *j = choice_of(s)->job;
        if (!j->has_cached_count && !s->awaits_disk) {
            j->cached_tokens = s->computed;
            j->has_cached_count = true;
        }
        if (j->started_at > 0) continue;
        j->started_at = seconds_now();
        count++;
    }
    return count;
}

static bool copy_blocks(engine *e) {
    const copy_list *copies = &e->scheduler.cache.copies;
    lathe_error error = {0};
    int32_t made = executor_copy_blocks(&e->executor, &e->scheduler.cache, &error);
    for (int32_t i = made; i < copies->count; i++)
        error_set(&choice_of(copies->items[i].owner)->job->error, LATHE_ERROR_DEVICE, "%s",
                  error.message);
    return made == copies->count;
}

static lathe_status try_step(engine *e, lathe_error *error) {
    scheduler *s = &e->scheduler;
    TRY(speculation_extend(&e->speculation, s, e->ahead.has_started, error));
    bool goes_on = e->options.runs_ahead && run_ahead_decide(&e->ahead, s, &e->speculation);
    double start = e->options.step_clock();
    TRY(batch_run(&e->batch, s, goes_on, error));
    /* Only now, as the step may have read what was written during it. */
    if (e->options.files) TRY(model_file_require_unchanged(e->options.files, error));
    double seconds = e->options.step_clock() - start;
    batch_deliver(&e->batch, s);
    speculation_review(&e->speculation, s, seconds);
    return LATHE_OK;
}

static void run_step(engine *e) {
    const scheduler *s = &e->scheduler;
    lathe_error error;
    if (try_step(e, &error) == LATHE_OK) return;
    for (const turn *t = s->turns; t < s->turns + s->turn_count; t++)
        error_set(&choice_of(t->sequence)->job->error, LATHE_ERROR_DEVICE, "%s", error.message);
}

static void *run(void *argument) {
    engine *e = argument;
    for (bool stalled = true; collect(e, stalled);) {
        disk_cache_serve(e->options.disk);
        do review_jobs(e, false);
        while (!share_memory(e));
        scheduler_choose(&e->scheduler);
        publish_load(e, mark_started(e));
        bool has_turns = e->scheduler.turn_count > 0;
        stalled = disk_cache_search(e->options.disk) && !has_turns;
        if (!copy_blocks(e))
            stalled = false; /* there are jobs to retire */
        else if (has_turns)
            run_step(e);
    }
    mask_worker_stop(&e->masks);
    review_jobs(e, true);
    disk_cache_flush(e->options.disk);
    return NULL;
}

/* ---- Callers' threads ---- */

static void rouse_locked(engine *e) {
    e->roused = true;
    pthread_cond_signal(&e->changed);
}

static void rouse(void *context) {
    engine *e = context;
    pthread_mutex_lock(&e->lock);
    rouse_locked(e);
    pthread_mutex_unlock(&e->lock);
}

static void destroy(engine *e) {
    disk_cache_stop(e->options.disk);
    scheduler_free(&e->scheduler);
    score_cache_free(&e->scores);
    executor_free(&e->executor);
    head_drafter_free(&e->head);
    batch_free(&e->batch);
    mask_worker_free(&e->masks);
    pthread_cond_destroy(&e->changed);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

lathe_status engine_start(const engine_options *options, engine **out, lathe_error *error) {
    engine *e = calloc(1, sizeof *e);
    if (!e) return FAIL_MEMORY(error);
    e->options = *options;
    e->load.blocks = options->limits.cache.counts[CACHE_FULL];
    e->free_slots = options->limits.max_sequences;
    pthread_mutex_init(&e->lock, NULL);
    deadline_condition_init(&e->changed);
    list_clear(&e->inbox);
    list_clear(&e->jobs);
    mask_worker_init(&e->masks, rouse, e);
    if (!scheduler_init(&e->scheduler, &options->limits) ||
        !score_cache_init(&e->scores, options->model.context) ||
        !executor_init(&e->executor, options->backend, options->runner, &options->limits,
                       options->model.vocabulary) ||
        !head_drafter_init(&e->head, &e->executor, options->plan, &options->limits,
                           options->step_clock) ||
        !batch_init(&e->batch, &e->executor, &e->head, &options->limits, &options->model)) {
        destroy(e);
        return FAIL_MEMORY(error);
    }
    speculation_init(&e->speculation, options->uses_lookup, options->drafter, &e->head,
                     options->exact_tokens);
    if (options->memory.account) scheduler_resize(&e->scheduler, 0, NULL, NULL);
    lathe_status status = disk_cache_start(options->disk, &e->scheduler, rouse, e, error);
    if (status != LATHE_OK) {
        destroy(e);
        return status;
    }
    int code = thread_start(&e->thread, run, e);
    if (code != 0) {
        destroy(e);
        return FAIL(error, LATHE_ERROR_IO, "cannot start the engine's thread: %s", strerror(code));
    }
    if (options->memory.account) account_watch(options->memory.account, rouse, e);
    *out = e;
    return LATHE_OK;
}

void engine_free(engine *e) {
    if (!e) return;
    if (e->options.memory.account) account_watch(e->options.memory.account, NULL, NULL);
    pthread_mutex_lock(&e->lock);
    e->stopping = true;
    rouse_locked(e);
    pthread_mutex_unlock(&e->lock);
    pthread_join(e->thread, NULL);
    destroy(e);
}

static bool enqueue(engine *e, job *j) {
    pthread_mutex_lock(&e->lock);
    /* A job with a free slot ahead of it is not really waiting. */
    bool has_room = e->unstarted - e->free_slots < e->options.max_waiting;
    if (has_room) {
        e->unstarted++;
        e->inbox_sequences += j->request->choices;
        list_append(&e->inbox, j);
        rouse_locked(e);
    }
    pthread_mutex_unlock(&e->lock);
    return has_room;
}

lathe_status engine_submit(engine *e, const job_order *order, lathe_stream **stream,
                           lathe_error *error) {
    job *j = job_create(&e->options.model, order);
    lathe_stream *created =
        j ? stream_create(&order->request, e->options.model.width, rouse, e) : NULL;
    if (!created) {
        job_free(j);
        return FAIL_MEMORY(error);
    }
    j->stream = created;
    *stream = created; /* first, as `notify` may look at it before this call returns */
    if (enqueue(e, j)) return LATHE_OK;
    *stream = NULL;
    stream_destroy(created);
    job_free(j);
    return FAIL(error, LATHE_ERROR_BUSY, "the queue is full, with %d requests: try again later",
                e->options.max_waiting);
}

lathe_activity engine_load(engine *e) {
    pthread_mutex_lock(&e->lock);
    lathe_activity load = e->load;
    load.waiting += e->inbox_sequences;
    pthread_mutex_unlock(&e->lock);
    disk_cache_report(e->options.disk, &load);
    return load;
}
