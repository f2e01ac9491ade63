#include "backends/cuda/load/fitting.h"

#include <string.h>

#include "backends/cuda/arguments.h"
#include "backends/cuda/growing.h"
#include "backends/cuda/load/placement.h"
#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"

enum {
    /* Left free for graphs, for kernels that the driver loads late, and for the desktop. */
    RESERVE_BYTES = 256 << 20,
    /* To make room for the conveyor, which speeds prompts up at that cost to replies. */
    MOST_MOVES_FOR_CONVEYOR = 2,
};

typedef struct fitting {
    resident_plan *r;
    const runner_options *options;
    uint64_t available;
    uint64_t shared; /* that a cache which grows may have beside it, in turn with other models */
    bool may_move;

    /* The latest placement that was tried, and what it asks of the GPU. */
    placement tried;
    uint64_t weights, unread;
    uint64_t working; /* with the reserve, the windows and the states */
    uint64_t each[CACHE_KIND_COUNT];
} fitting;

static void count_cut(resident_plan *r, plan_cut *cut, const runner_options *options) {
    fusion_cut(&cut->fused, cut->on_host);
    working_place_values(&r->work, &cut->fused);
    arguments_bind(r, cut, options);
}

/* The conveyor's copy must leave room for the host's own, and for the rest of the machine. */
static int64_t pinnable_bytes(const fitting *f) {
    const resident_plan *r = f->r;
    int64_t bytes = (int64_t)(memory_room(f->options->host_memory, MEMORY_FIXED) / 4 * 3);
    for (value_id value = 0; value < r->plan->op_count; value++)
        if (r->usual.on_host[value]) bytes -= (int64_t)placement_op_bytes(&r->plan->ops[value]);
    return min64(bytes, (int64_t)cuda_tuned(&r->device, "convey_kb", INT32_MAX) * 1024);
}

static void try_placement(fitting *f, placement tried, bool conveys) {
    resident_plan *r = f->r;
    f->tried = tried;
    placement_mark(r->plan, tried, r->usual.on_host);
    working_forget(&r->work);
    count_cut(r, &r->usual, f->options);
    f->weights = r->weights.used;
    f->unread = r->unread_bytes;
    if (conveys &&
        placement_mark_conveyed(r->plan, r->usual.on_host, pinnable_bytes(f), r->conveyed.on_host))
        count_cut(r, &r->conveyed, f->options);

    memset(f->each, 0, sizeof f->each);
    uint64_t last_pages = 0; /* which a part that grows may only partly use */
    for (const cache_part *part = r->caches; part < r->caches + r->plan->op_count; part++) {
        f->each[part->kind] += part->bytes;
        if (part->kind == CACHE_FULL && part->bytes) last_pages += r->growth.page_bytes;
    }
    f->working = working_bytes(&r->work) + RESERVE_BYTES + last_pages + r->weights.used -
                 f->weights + conveyor_device_bytes(&r->conveyor) +
                 f->options->window_blocks * f->each[CACHE_WINDOW] +
                 f->options->states * f->each[CACHE_STATE];
}

/* Of the blocks that are wanted. One allocation cannot count on every free page. */
static int64_t affordable_blocks(const fitting *f) {
    if (f->weights + f->working > f->available) return 0;
    uint64_t spare = (f->available + f->shared - f->weights - f->working) / 20 * 19;
    if (f->each[CACHE_FULL] == 0) return f->options->blocks;
    return min64(f->options->blocks, (int64_t)(spare / f->each[CACHE_FULL]));
}

/* The first, from `start` on, that has room for `blocks`. */
static bool find_placement(fitting *f, placement start, int64_t blocks, bool conveys) {
    int32_t moves = conveys ? MOST_MOVES_FOR_CONVEYOR : INT32_MAX;
    do {
        try_placement(f, start, conveys);
        if (affordable_blocks(f) >= blocks) return true;
    } while (f->may_move && moves-- > 0 && placement_advance(f->r->plan, &start));
    return false;
}

static bool pin_conveyor(fitting *f) {
    conveyor *c = &f->r->conveyor;
    int64_t bytes = (int64_t)c->ends[c->count];
    if (c->count == 0 || !memory_take(f->options->host_memory, bytes)) return false;
    if (conveyor_pin(c)) return true;
    memory_take(f->options->host_memory, -bytes);
    return false;
}

static void add_conveyor(fitting *f, int64_t blocks) {
    placement without = f->tried;
    bool helps = without.expert_layers + without.layers > 0 && !f->options->only_counts &&
                 f->options->max_tokens >= CUDA_SMALLEST_TILE &&
                 !cuda_is_switched_off("LATHE_CUDA_CONVEYOR");
    if (!helps) return;
    if (!find_placement(f, without, blocks, true) || !pin_conveyor(f))
        try_placement(f, without, false);
}

/* As many as leave room for `blocks`. Only a model that is all on the GPU runs ahead. */
static int32_t add_spare_states(fitting *f, int64_t blocks) {
    if (f->each[CACHE_STATE] == 0 || f->tried.tables) return 0;
    int32_t most = (int32_t)min64(f->options->max_sequences, CUDA_FEW_ROWS), count = 0;
    for (; count < most; count++) {
        fitting with = *f;
        with.working += f->each[CACHE_STATE];
        if (affordable_blocks(&with) < blocks) break;
        *f = with;
    }
    return count;
}

/* A cache that cannot be given back leaves half of the room to other models, or has one context. */
static int64_t modest_blocks(const fitting *f) {
    uint64_t half = (f->available - f->weights - f->working) / 2;
    return max64((int64_t)half / max64((int64_t)f->each[CACHE_FULL], 1),
                 divide_up(f->options->context, KV_BLOCK_TOKENS));
}

static lathe_status refuse(const fitting *f, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_MEMORY,
                "%s has %.0f MB free, but %s needs %.0f MB for weights and %.0f MB to work in: "
                "free some, or use %s or --device cpu",
                f->r->device.name, (double)f->available / 1e6,
                f->may_move ? "even one layer with the output head" : "its part of the model",
                (double)f->weights / 1e6, (double)(f->working + f->each[CACHE_FULL]) / 1e6,
                f->options->is_placed ? "a larger --cpu-experts or --cpu-layers"
                                      : "a smaller model");
}

lathe_status fitting_choose(resident_plan *r, const runner_options *options, runner_info *info,
                            lathe_error *error) {
    if (options->cache_step_bytes && !cuda_is_switched_off("LATHE_CUDA_GROW"))
        r->growth.page_bytes = cuda_page_bytes();
    memory_source *budget = options->gpu_memory;
    fitting f = {r, options,
                 budget ? memory_room(budget, MEMORY_FIXED) : cuda_free_bytes(&r->device),
                 .may_move = options->host && !options->is_placed};
    if (budget && r->growth.page_bytes)
        f.shared = max64((int64_t)(memory_room(budget, MEMORY_SHARED) - f.available), 0);
    TRY(cuda_status(&r->device, error));
    placement start = options->host && options->is_placed
                          ? placement_within(r->plan, options->placement)
                          : (placement){0};
    int64_t needed = max64(min64(options->needed_blocks, options->blocks), 1);
    if (find_placement(&f, start, needed, false)) {
        add_conveyor(&f, needed);
        r->spare_states = add_spare_states(&f, needed);
    } else if (!find_placement(&f, start, 1, false)) {
        return refuse(&f, error);
    }
    info->placement = f.tried;
    info->blocks = affordable_blocks(&f);
    if (r->growth.page_bytes)
        runner_info_grow(info, options, f.each[CACHE_FULL]);
    else if (options->cache_step_bytes)
        info->blocks = min64(info->blocks, max64(needed, modest_blocks(&f)));
    r->fixed_bytes = f.weights + f.working - RESERVE_BYTES;
    r->block_bytes = f.each[CACHE_FULL];
    info->block_bytes = f.each[CACHE_FULL];
    info->window_block_bytes = f.each[CACHE_WINDOW];
    info->state_bytes = f.each[CACHE_STATE];
    info->weight_bytes = f.weights;
    info->weight_bytes_per_step = f.weights - f.unread;
    return LATHE_OK;
}

lathe_status fitting_take(const resident_plan *r, const runner_options *options,
                          const runner_info *info, lathe_error *error) {
    uint64_t bytes = r->fixed_bytes + (info->cache_step ? 0 : info->blocks * r->block_bytes);
    if (memory_take(options->gpu_memory, (int64_t)bytes)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_MEMORY, "another model has just taken the memory of %s",
                r->device.name);
}
