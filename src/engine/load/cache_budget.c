#include "engine/load/cache_budget.h"

#include "base/common.h"
#include "plan/totals.h"

static const int64_t DEFAULT_CHECKPOINT_BYTES = (int64_t)2 << 30;
/* A generous estimate at all but the weights and the caches. */
static const int64_t SCRATCH_BYTES = 256 << 20;

enum {
    DEFAULT_CHECKPOINTS = 256,
    CHECKPOINTS_PER_SEQUENCE = 8,
    MOST_KEPT = 1 << 20, /* of either kind, however small they are */
    DRAFT_STATES = 4,    /* beside the sequences' own, so that draft tokens can be taken back */
};

/* A quarter is left to the rest of the machine. Tables that are only looked up stay in their file.
 * So do experts that cannot fit, and the CPU back end then leaves half of the memory free. */
int64_t cache_budget_on_host(const plan *p, int64_t available) {
    plan_totals totals = plan_totals_of(p);
    int64_t busy = (int64_t)totals.multiplied.bytes, idle = (int64_t)totals.idle.bytes;
    if (idle > 0 && busy + idle > available - available / 16) return max64(available - busy, 0) / 8;
    return max64(available - busy - idle - min64(SCRATCH_BYTES, available / 8), 0) / 4 * 3;
}

/* At least an eighth, even if weights must then stay on the host. */
int64_t cache_budget_on_gpu(const plan *p, int64_t available) {
    int64_t weights = (int64_t)plan_totals_of(p).all.bytes;
    return max64(available - weights - 4 * SCRATCH_BYTES, available / 8);
}

static int64_t checkpoint_budget(const model_spec *spec, int64_t spare_bytes, int64_t bytes_each) {
    if (spec->options.checkpoint_bytes) return max64(spec->options.checkpoint_bytes, 0);
    int64_t count = DEFAULT_CHECKPOINTS;
    if (spec->options.max_running)
        count = min64(count, (int64_t)CHECKPOINTS_PER_SEQUENCE * spec->options.max_running);
    return min64(min64(DEFAULT_CHECKPOINT_BYTES, spare_bytes / 4), count * bytes_each);
}

int64_t cache_budget_divide(const model_spec *spec, int64_t spare_bytes, int32_t context,
                            scheduler_limits *limits) {
    int64_t block_bytes = (int64_t)model_spec_cache_bytes(spec, CACHE_WINDOW);
    int64_t state_bytes = (int64_t)model_spec_cache_bytes(spec, CACHE_STATE);
    int64_t claim = paged_cache_window_claim(spec->plan->window, context);
    int64_t bytes_each = claim * block_bytes + state_bytes; /* of a sequence, or a checkpoint */
    if (bytes_each == 0) return 0;

    int64_t sequences = limits->max_sequences;
    /* No other model can borrow these, so a small one must not take a third of a large device. */
    int64_t weights = (int64_t)plan_totals_of(spec->plan).all.bytes;
    int64_t allowed = min64(spare_bytes / 3, max64(weights, spare_bytes / 8));
    if (!spec->options.max_running) sequences = min64(sequences, max64(allowed / bytes_each, 1));
    int64_t budget = checkpoint_budget(spec, spare_bytes, bytes_each);
    cache_sizes *cache = &limits->cache;
    if (state_bytes) {
        cache->kept_states = min64(budget / bytes_each, MOST_KEPT);
        budget -= cache->kept_states * state_bytes;
        limits->max_sequences = (int32_t)sequences;
        cache->counts[CACHE_STATE] = (int32_t)sequences + DRAFT_STATES + cache->kept_states;
    }
    if (block_bytes) {
        /* Short sequences claim less than a window, so more than `sequences` of them may run. */
        int64_t running = sequences * claim + limits->max_tokens / KV_BLOCK_TOKENS;
        cache->window = spec->plan->window;
        cache->kept_window_blocks = min64(budget / block_bytes, MOST_KEPT);
        cache->counts[CACHE_WINDOW] = (int32_t)running + cache->kept_window_blocks;
    }
    return cache->counts[CACHE_WINDOW] * block_bytes + cache->counts[CACHE_STATE] * state_bytes;
}

static int32_t fit(int32_t count, uint64_t planned_bytes, uint64_t real_bytes) {
    return real_bytes > planned_bytes ? (int32_t)(count * planned_bytes / real_bytes) : count;
}

void cache_budget_settle(const model_spec *spec, const runner_info *info, cache_sizes *cache) {
    cache->kept_window_blocks =
        fit(cache->kept_window_blocks, model_spec_cache_bytes(spec, CACHE_WINDOW),
            info->window_block_bytes);
    cache->kept_states =
        fit(cache->kept_states, model_spec_cache_bytes(spec, CACHE_STATE), info->state_bytes);
}
