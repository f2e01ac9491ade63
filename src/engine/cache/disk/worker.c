#include "engine/cache/disk/worker.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"

/* Copying this much delays a step by a few milliseconds. */
enum { TRAY_BYTES = 32 << 20 };
/* Each damaged entry ends one attempt. */
enum { RESTORE_ATTEMPTS = 3 };
/* Later pieces are stamped as older, so that a prefix outlives its continuations. */
enum { NANOSECONDS_EACH_TOKEN = 32 };

size_t disk_worker_bytes(const size_t piece_bytes[CACHE_KIND_COUNT]) {
    int64_t largest = 0;
    for (int kind = 0; kind < CACHE_KIND_COUNT; kind++)
        largest = max64(largest, (int64_t)piece_bytes[kind]);
    return (size_t)max64(largest, min64(TRAY_BYTES, largest * TRAY_PIECES));
}

disk_order *disk_order_create(const disk_layout *layout, const sequence *s, int32_t count) {
    size_t pieces = (size_t)checkpoint_piece_limit(&layout->sizes, count);
    size_t parents = (size_t)count / KV_BLOCK_TOKENS + 1;
    disk_order *order = malloc(sizeof *order + pieces * sizeof(piece) +
                               (size_t)count * sizeof(lathe_token) + parents * sizeof(prefix_name));
    if (!order) return NULL;
    *order = (disk_order){.pieces = (piece *)(order + 1)};
    lathe_token *tokens = (lathe_token *)(order->pieces + pieces);
    memcpy(tokens, s->tokens, (size_t)count * sizeof *tokens);
    order->prefix = (named_tokens){tokens, count, s->is_long, (prefix_name *)(tokens + count)};
    order->prefix.parents[0] = s->group->root;
    return order;
}

/* ---- The tray ---- */

static prefix_name name_of(const disk_worker *w, piece p) {
    return piece_name(w->layout->fingerprint, &w->tray.order->prefix, p);
}

static size_t size_of(const disk_worker *w, piece p) { return w->layout->piece_bytes[p.kind]; }

static bool has_room(const disk_worker *w, piece p) {
    return w->tray.count < TRAY_PIECES && w->tray.used + size_of(w, p) <= w->memory_bytes;
}

static void add_to_tray(disk_worker *w, piece p) {
    tray *t = &w->tray;
    t->places[t->count] = w->memory + t->used;
    t->pieces[t->count++] = p;
    t->used += size_of(w, p);
}

/* Empties the tray, and returns how many of its pieces the engine moved. */
static int32_t pass_tray(disk_worker *w) {
    if (w->tray.count == 0) return 0;
    pthread_mutex_lock(&w->lock);
    w->is_waiting = true;
    pthread_cond_broadcast(&w->changed);
    pthread_mutex_unlock(&w->lock);
    w->layout->rouse(w->layout->context);
    pthread_mutex_lock(&w->lock);
    while (w->is_waiting) pthread_cond_wait(&w->changed, &w->lock);
    pthread_mutex_unlock(&w->lock);
    int32_t moved = w->tray.count;
    w->tray.count = 0;
    w->tray.used = 0;
    return moved;
}

static bool has_checkpoints(const disk_layout *layout) {
    return layout->sizes.window || layout->sizes.counts[CACHE_STATE];
}

/* ---- Saving: each of these is false if a piece is lost, which makes later ones useless ---- */

static int64_t stamp_of(piece p, int64_t now) {
    return now - (int64_t)p.end * NANOSECONDS_EACH_TOKEN;
}

static bool write_tray(disk_worker *w, int64_t now) {
    int32_t wanted = w->tray.count, moved = pass_tray(w);
    for (int32_t i = 0; i < moved; i++) {
        piece p = w->tray.pieces[i];
        if (!disk_store_write(w->layout->store, name_of(w, p), w->tray.places[i], size_of(w, p),
                              stamp_of(p, now)))
            return false;
    }
    return moved == wanted;
}

static bool save_piece(disk_worker *w, piece p, int64_t now) {
    if (disk_store_restamp(w->layout->store, name_of(w, p), stamp_of(p, now))) return true;
    if (!has_room(w, p) && !write_tray(w, now)) return false;
    add_to_tray(w, p);
    return true;
}

/* `room` is what the order may still take of the store. */
static void save_checkpoint(disk_worker *w, int32_t position, int64_t now, int64_t *room) {
    piece *pieces = w->tray.order->pieces;
    int32_t count = checkpoint_pieces(&w->layout->sizes, position, pieces);
    int64_t bytes = 0;
    for (int32_t i = 0; i < count; i++) bytes += disk_store_footprint(size_of(w, pieces[i]));
    if (bytes > *room) return;
    for (int32_t i = 0; i < count; i++)
        if (!save_piece(w, pieces[i], now)) return;
    if (write_tray(w, now)) *room -= bytes;
}

static void save(disk_worker *w, const disk_order *order) {
    disk_store *store = w->layout->store;
    int64_t now = disk_store_now();
    /* Any more, and its end would evict its start. */
    int64_t room = store->limit - store->limit / 8;
    int64_t each = disk_store_footprint(w->layout->piece_bytes[CACHE_FULL]);
    int32_t blocks = (int32_t)min64(order->prefix.count / KV_BLOCK_TOKENS, room / each);
    room -= blocks * each;
    /* First, so that no write evicts them. */
    for (int32_t i = 1; i <= blocks; i++) {
        piece p = {CACHE_FULL, i * KV_BLOCK_TOKENS};
        if (!disk_store_restamp(store, name_of(w, p), stamp_of(p, now))) break;
    }
    /* Memory forgets these sooner than it does full blocks. */
    for (int32_t i = 0; has_checkpoints(w->layout) && i < order->checkpoint_count; i++)
        if (order->checkpoints[i] / KV_BLOCK_TOKENS <= blocks)
            save_checkpoint(w, order->checkpoints[i], now, &room);
    for (int32_t i = 1; i <= blocks; i++)
        if (!save_piece(w, (piece){CACHE_FULL, i * KV_BLOCK_TOKENS}, now)) return;
    write_tray(w, now);
}

/* ---- Restoring ---- */

static bool has_checkpoint(const disk_worker *w, int32_t position) {
    const cache_sizes *sizes = &w->layout->sizes;
    cache_kind telling = sizes->counts[CACHE_STATE] ? CACHE_STATE : CACHE_WINDOW;
    if (!disk_store_has(w->layout->store, name_of(w, (piece){telling, position}))) return false;
    piece *pieces = w->tray.order->pieces;
    int32_t count = checkpoint_pieces(sizes, position, pieces), windows = 0;
    for (int32_t i = 0; i < count; i++) {
        if (!disk_store_has(w->layout->store, name_of(w, pieces[i]))) return false;
        windows += pieces[i].kind == CACHE_WINDOW;
    }
    return windows <= sizes->kept_window_blocks;
}

/* The latest position from which the disk lets it resume, if that is past what it knows. Memory
 * has the first `blocks` full blocks. */
static int32_t find_position(const disk_worker *w, const disk_order *order, int32_t blocks) {
    int32_t end = (blocks + 1) * KV_BLOCK_TOKENS, count = order->prefix.count;
    while (end <= count && disk_store_has(w->layout->store, name_of(w, (piece){CACHE_FULL, end})))
        end += KV_BLOCK_TOKENS;
    if (!has_checkpoints(w->layout)) return end - KV_BLOCK_TOKENS;
    int32_t position = min64(end - 1, count);
    while (position > order->known && !has_checkpoint(w, position)) position--;
    return position;
}

typedef enum outcome { RESTORED, DAMAGED, UNWANTED } outcome;

static bool deliver_tray(disk_worker *w) {
    int32_t offered = w->tray.count;
    return pass_tray(w) == offered;
}

static outcome restore_piece(disk_worker *w, piece p) {
    if (!has_room(w, p) && !deliver_tray(w)) return UNWANTED;
    if (!disk_store_read(w->layout->store, name_of(w, p), w->memory + w->tray.used, size_of(w, p)))
        return DAMAGED;
    add_to_tray(w, p);
    return RESTORED;
}

/* Reading removes the damaged ones among the pieces that were still to come, so one save replaces
 * them all. Otherwise each would spoil a request of its own. */
static outcome remove_damaged(disk_worker *w, const disk_order *order, int32_t blocks,
                              int32_t position) {
    if (!deliver_tray(w)) return UNWANTED;
    int32_t count = checkpoint_pieces(&w->layout->sizes, position, order->pieces);
    for (int32_t i = blocks - position / KV_BLOCK_TOKENS; i < count; i++) {
        piece p = i < 0 ? (piece){CACHE_FULL, ++blocks * KV_BLOCK_TOKENS} : order->pieces[i];
        disk_store_read(w->layout->store, name_of(w, p), w->memory, size_of(w, p));
    }
    return DAMAGED;
}

static outcome try_restoring(disk_worker *w, const disk_order *order, int32_t *blocks) {
    int32_t position = find_position(w, order, *blocks);
    if (position <= order->known) return UNWANTED;
    outcome read = RESTORED;
    while (*blocks < position / KV_BLOCK_TOKENS && read == RESTORED) {
        read = restore_piece(w, (piece){CACHE_FULL, (*blocks + 1) * KV_BLOCK_TOKENS});
        *blocks += read == RESTORED;
    }
    int32_t count = checkpoint_pieces(&w->layout->sizes, position, order->pieces);
    for (int32_t i = 0; i < count && read == RESTORED; i++)
        read = restore_piece(w, order->pieces[i]);
    return read == DAMAGED ? remove_damaged(w, order, *blocks, position) : read;
}

static void restore(disk_worker *w, const disk_order *order) {
    int32_t blocks = order->known / KV_BLOCK_TOKENS;
    for (int i = 0; i < RESTORE_ATTEMPTS && try_restoring(w, order, &blocks) == DAMAGED; i++)
        continue;
    deliver_tray(w);
}

/* ---- The thread ---- */

static void *run(void *argument) {
    disk_worker *w = argument;
    for (;;) {
        pthread_mutex_lock(&w->lock);
        while (!w->orders && !w->is_stopping) pthread_cond_wait(&w->changed, &w->lock);
        disk_order *order = w->tray.order = w->orders;
        pthread_mutex_unlock(&w->lock);
        if (!order) return NULL;

        named_tokens_chain(&order->prefix);
        (w->saves ? save : restore)(w, order);

        pthread_mutex_lock(&w->lock);
        w->orders = order->next;
        order->next = w->finished;
        w->finished = order;
        pthread_cond_broadcast(&w->changed);
        pthread_mutex_unlock(&w->lock);
        w->layout->rouse(w->layout->context);
    }
}

static void release(disk_worker *w) {
    pthread_cond_destroy(&w->changed);
    pthread_mutex_destroy(&w->lock);
    region_free(w->memory, w->memory_bytes);
    w->memory = NULL;
}

lathe_status disk_worker_start(disk_worker *w, const disk_layout *layout, bool saves,
                               lathe_error *error) {
    *w = (disk_worker){
        .layout = layout, .saves = saves, .memory_bytes = disk_worker_bytes(layout->piece_bytes)};
    w->memory = region_reserve(w->memory_bytes, true);
    if (!w->memory) return FAIL_MEMORY(error);
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->changed, NULL);
    int code = thread_start(&w->thread, run, w);
    if (code == 0) return LATHE_OK;
    release(w);
    return FAIL(error, LATHE_ERROR_IO, "cannot start a thread: %s", strerror(code));
}

void disk_worker_stop(disk_worker *w) {
    if (!w->memory) return;
    pthread_mutex_lock(&w->lock);
    w->is_stopping = true;
    pthread_cond_broadcast(&w->changed);
    pthread_mutex_unlock(&w->lock);
    pthread_join(w->thread, NULL);
    release(w);
}

void disk_worker_add(disk_worker *w, disk_order *order) {
    pthread_mutex_lock(&w->lock);
    disk_order **end = &w->orders;
    while (*end) end = &(*end)->next;
    *end = order;
    pthread_cond_broadcast(&w->changed);
    pthread_mutex_unlock(&w->lock);
}

tray *disk_worker_tray(disk_worker *w) {
    pthread_mutex_lock(&w->lock);
    bool is_waiting = w->is_waiting;
    pthread_mutex_unlock(&w->lock);
    return is_waiting ? &w->tray : NULL;
}

void disk_worker_hand_back(disk_worker *w) {
    pthread_mutex_lock(&w->lock);
    w->is_waiting = false;
    pthread_cond_broadcast(&w->changed);
    pthread_mutex_unlock(&w->lock);
}

disk_order *disk_worker_take_finished(disk_worker *w) {
    pthread_mutex_lock(&w->lock);
    disk_order *finished = w->finished;
    w->finished = NULL;
    pthread_mutex_unlock(&w->lock);
    return finished;
}

void disk_worker_await(disk_worker *w) {
    pthread_mutex_lock(&w->lock);
    while (!w->is_waiting && !w->finished) pthread_cond_wait(&w->changed, &w->lock);
    pthread_mutex_unlock(&w->lock);
}
