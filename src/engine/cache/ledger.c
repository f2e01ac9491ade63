#include "engine/cache/ledger.h"

#include "base/common.h"
#include "lathe.h"

enum {
    GPU_MARGIN = 256 << 20,   /* for graphs, and for kernels that the driver loads late */
    PROGRAM_BYTES = 32 << 20, /* its code and threads, which free memory already leaves out */
    STEPS_IN_A_DEVICE = 64,
    LARGEST_STEP = 1 << 30,
};
static const double SECONDS_BETWEEN_MEASURES = 1;

ledger host_ledger = LEDGER_INITIALIZER(true), gpu_ledger = LEDGER_INITIALIZER(false);

/* ---- With the lock held ---- */

typedef struct totals {
    int64_t fixed, held;
    int64_t promised; /* the largest, not the sum: caches can take turns */
    bool is_loading;
} totals;

static totals totals_of(const ledger *l) {
    totals all = {0};
    for (account *a = l->accounts; a; a = a->next) {
        all.fixed += a->fixed;
        all.held += a->held;
        all.promised = max64(all.promised, max64(a->terms.promised, a->demand.longest));
        all.is_loading |= a->is_loading && a->fixed > 0;
    }
    return all;
}

/* Other programs come and go. Not during a load, which has taken more than it has allocated. */
static void measure(ledger *l) {
    totals all = totals_of(l);
    if (all.is_loading) return;
    int64_t ours = all.fixed + all.held;
    /* The host commits a page only once it is touched. */
    if (l->is_host) ours = min64(ours, (int64_t)memory_in_use());
    l->capacity = (int64_t)l->free_bytes() + ours;
    if (l->limit && l->is_host) l->capacity = l->limit - min64(PROGRAM_BYTES, l->limit / 4);
    if (l->limit && !l->is_host) l->capacity = min64(l->capacity, l->limit);
    l->measured_at = seconds_now();
    l->was_refused = false;
}

/* For all the caches. The host leaves a quarter to requests and to the rest of the machine. */
static int64_t cache_room(const ledger *l, totals all) {
    int64_t spare = l->capacity - all.fixed;
    int64_t room = l->is_host ? spare / 4 * 3 : spare - GPU_MARGIN;
    room = max64(room, l->was_refused ? min64(all.promised, spare) : all.promised);
    return max64(room, 0);
}

static int64_t whole_steps(const account *a, int64_t bytes) {
    return bytes >= a->terms.most ? a->terms.most : bytes - bytes % a->terms.step;
}

static void serve_oldest_first(const ledger *l, int64_t room) {
    for (;;) {
        account *next = NULL;
        for (account *a = l->accounts; a; a = a->next) {
            bool is_open = a->share < a->demand.oldest && a->demand.oldest <= room;
            if (is_open && (!next || a->demand.since < next->demand.since)) next = a;
        }
        if (!next) return;
        next->share = next->demand.oldest;
        room -= next->share;
    }
}

static int64_t share_at(const account *a, int64_t level, bool with_kept) {
    int64_t wanted = with_kept ? max64(a->demand.wanted, a->held) : a->demand.active;
    return max64(a->share, whole_steps(a, min64(wanted, level)));
}

/* Raises the shares that want more to one level, the highest that there is room for. */
static void fill_evenly(const ledger *l, int64_t room, bool with_kept) {
    int64_t low = 0;
    for (int64_t high = room; low < high;) {
        int64_t level = high - (high - low) / 2, total = 0;
        for (account *a = l->accounts; a; a = a->next) total += share_at(a, level, with_kept);
        if (total <= room)
            low = level;
        else
            high = level - 1;
    }
    for (account *a = l->accounts; a; a = a->next) a->share = share_at(a, low, with_kept);
}

static void divide(const ledger *l) {
    int64_t room = cache_room(l, totals_of(l));
    for (account *a = l->accounts; a; a = a->next) a->share = 0;
    serve_oldest_first(l, room);
    fill_evenly(l, room, false);
    fill_evenly(l, room, true);
}

/* Its share, or as much of that as the others have given back so far. */
static int64_t size_due(const account *a, totals all) {
    int64_t unheld = max64(cache_room(a->ledger, all) - all.held, 0);
    return min64(a->share, whole_steps(a, a->held + unheld));
}

static void send_news(account *a) {
    a->has_news = true;
    if (a->rouse) a->rouse(a->context);
}

/* Tells the caches that can or must change size, or all of them if the room has changed. */
static void announce(ledger *l, const account *except, bool to_all) {
    totals all = totals_of(l);
    for (account *a = l->accounts; a; a = a->next) {
        if (a != except && a->terms.most && (to_all || size_due(a, all) != a->held)) send_news(a);
    }
    pthread_cond_broadcast(&l->changed);
}

static void divide_again(ledger *l) {
    divide(l);
    announce(l, NULL, true);
}

static int64_t room_for(const account *a, memory_use use) {
    totals all = a->kind == ACCOUNT_TRIAL_ALONE ? (totals){0} : totals_of(a->ledger);
    int64_t unlisted = a->kind == ACCOUNT_REAL ? 0 : a->fixed + a->assumed;
    int64_t room = a->ledger->capacity - all.fixed - unlisted;
    return max64(use == MEMORY_SHARED ? room : room - all.promised, 0);
}

static bool is_overdrawn(const ledger *l) {
    totals all = totals_of(l);
    return all.held > cache_room(l, all);
}

/* ---- Loading ---- */

static uint64_t source_room(memory_source *source, memory_use use) {
    account *a = (account *)source;
    pthread_mutex_lock(&a->ledger->lock);
    /* Until it takes any: a back end's start-up may have used some. */
    if (a->fixed == 0 && !a->ledger->was_refused) {
        measure(a->ledger);
        divide_again(a->ledger);
    }
    int64_t room = room_for(a, use);
    pthread_mutex_unlock(&a->ledger->lock);
    return (uint64_t)room;
}

/* Caches give way between two of their steps. */
static bool source_take(memory_source *source, int64_t bytes) {
    account *a = (account *)source;
    ledger *l = a->ledger;
    pthread_mutex_lock(&l->lock);
    bool fits = bytes <= room_for(a, MEMORY_FIXED);
    if (fits) a->fixed += bytes;
    if (fits && a->kind == ACCOUNT_REAL) {
        divide_again(l);
        while (is_overdrawn(l)) pthread_cond_wait(&l->changed, &l->lock);
    }
    pthread_mutex_unlock(&l->lock);
    return fits;
}

void account_open(account *a, ledger *l, account_kind kind, uint64_t (*free_bytes)(void)) {
    *a = (account){.source = {source_room, source_take}, .ledger = l, .kind = kind};
    pthread_mutex_lock(&l->lock);
    l->free_bytes = free_bytes;
    measure(l);
    if (kind == ACCOUNT_REAL) {
        a->is_loading = true;
        a->next = l->accounts;
        l->accounts = a;
    }
    divide_again(l);
    pthread_mutex_unlock(&l->lock);
}

void account_close(account *a) {
    ledger *l = a->ledger;
    if (!l) return;
    pthread_mutex_lock(&l->lock);
    account **link = &l->accounts;
    while (*link && *link != a) link = &(*link)->next;
    if (*link) *link = a->next;
    divide_again(l);
    pthread_mutex_unlock(&l->lock);
    a->ledger = NULL;
}

void account_settle(account *a, cache_terms terms) {
    if (!a->ledger) return;
    pthread_mutex_lock(&a->ledger->lock);
    a->terms = terms;
    a->is_loading = false;
    divide_again(a->ledger);
    pthread_mutex_unlock(&a->ledger->lock);
}

int64_t account_step_bytes(account *a) {
    pthread_mutex_lock(&a->ledger->lock);
    int64_t bytes = min64(cache_room(a->ledger, (totals){0}) / STEPS_IN_A_DEVICE + 1, LARGEST_STEP);
    pthread_mutex_unlock(&a->ledger->lock);
    return bytes;
}

/* So the device holds no more than the ledger had handed out, less `missing`. */
static void note_refusal(ledger *l, int64_t missing) {
    totals all = totals_of(l);
    l->capacity = all.fixed + all.held - missing;
    l->measured_at = seconds_now();
    l->was_refused = true;
}

void account_retry(account *a) {
    pthread_mutex_lock(&a->ledger->lock);
    note_refusal(a->ledger, a->fixed / 4 - GPU_MARGIN); /* which a load sets aside by itself */
    a->fixed = 0;
    divide_again(a->ledger);
    pthread_mutex_unlock(&a->ledger->lock);
}

/* ---- Running ---- */

void account_watch(account *a, void (*rouse)(void *context), void *context) {
    pthread_mutex_lock(&a->ledger->lock);
    a->rouse = rouse;
    a->context = context;
    send_news(a);
    pthread_mutex_unlock(&a->ledger->lock);
}

cache_grant account_ask(account *a, cache_demand demand) {
    ledger *l = a->ledger;
    pthread_mutex_lock(&l->lock);
    a->has_news = false;
    if (demand.wanted > a->held && seconds_now() > l->measured_at + SECONDS_BETWEEN_MEASURES)
        measure(l);
    cache_grant grant = {.reach = whole_steps(a, cache_room(l, totals_of(l)))};
    a->demand = demand;
    a->demand.longest = min64(demand.longest, grant.reach);
    divide(l);
    grant.size = size_due(a, totals_of(l));
    a->held = max64(a->held, grant.size);
    announce(l, a, false);
    pthread_mutex_unlock(&l->lock);
    return grant;
}

void account_report(account *a, int64_t size, bool was_refused) {
    ledger *l = a->ledger;
    pthread_mutex_lock(&l->lock);
    a->held = size;
    if (was_refused) note_refusal(l, 0);
    divide(l);
    announce(l, NULL, was_refused);
    pthread_mutex_unlock(&l->lock);
}

static void set_limit(ledger *l, uint64_t bytes) {
    pthread_mutex_lock(&l->lock);
    l->limit = bytes > INT64_MAX / 4 ? INT64_MAX / 4 : (int64_t)bytes;
    pthread_mutex_unlock(&l->lock);
}

void lathe_memory_limit(uint64_t host_bytes, uint64_t gpu_bytes) {
    set_limit(&host_ledger, host_bytes);
    set_limit(&gpu_ledger, gpu_bytes);
}
