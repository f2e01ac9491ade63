/* What compute capability 9.0 adds: barriers in shared memory, bulk copies and wgmma. Each takes
 * effect as late as it may. */
#include <instructions.h>

#include <algorithm>
#include <vector>

#include "shim.h"

namespace {

constexpr unsigned WARP = SHIM_WARP, GROUP = 4; /* the warps that share a wgmma */
constexpr int MOST_COUNT = (1 << 20) - 1;       /* of a phase's arrivals, and of its bytes */
constexpr int WIDEST_TILE = 128;
constexpr uint64_t BARRIER_TAG = 0x7ffe7ffeULL << 32, POLICY_TAG = 0x7ffd7ffdULL << 32;

bool has_barriers, has_wgmma, is_wgmma_wrong;

/* ---- Barriers and bulk copies ---- */

struct bulk_copy {
    void *to;
    size_t bytes;
};

/* The barrier's own word holds BARRIER_TAG plus an index, so that overwriting it is seen. */
struct barrier_state {
    int arrivals, missing, parity; /* of the phase under way */
    size_t expected;               /* bytes */
    std::vector<bulk_copy> copies;
    std::vector<unsigned char> in_flight; /* their bytes, end to end */

    void begin_phase(int next_parity) {
        missing = arrivals;
        parity = next_parity;
        expected = 0;
        copies.clear();
        in_flight.clear();
    }

    void check_bytes() const {
        if (missing == 0 && in_flight.size() > expected)
            shim_fault("a phase that expects %zu bytes gets %zu", expected, in_flight.size());
    }

    bool try_to_complete() {
        if (missing != 0 || in_flight.size() != expected) return false;
        const unsigned char *from = in_flight.data();
        for (const bulk_copy &copy : copies) {
            memcpy(copy.to, from, copy.bytes);
            from += copy.bytes;
        }
        begin_phase(parity ^ 1);
        return true;
    }
};

std::vector<barrier_state> barriers; /* kept from block to block, for their buffers */
size_t opened;

void check_barrier_place(const uint64_t *barrier) {
    if (!has_barriers) shim_fault("an mbarrier or a bulk copy before compute capability 9.0");
    shim_check_shared(barrier, sizeof *barrier, sizeof *barrier, "an mbarrier");
}

barrier_state &state_of(const uint64_t *barrier) {
    check_barrier_place(barrier);
    if (*barrier - BARRIER_TAG >= opened) shim_fault("an mbarrier is unopened, or overwritten");
    return barriers[*barrier - BARRIER_TAG];
}

struct phase_wait {
    const uint64_t *barrier;
    int parity;
};

/* ---- wgmma ---- */

struct accumulator {
    float *sums[WARP]; /* where each lane keeps its own */
    int tile;
    float values[WIDEST_TILE][16];
};

struct step {
    shim_operand a;
    const void *lines;
    size_t accumulator;
};

/* What a warp has asked for since its last wait. Each lane fills in its part when it gets there. */
struct warp_queue {
    std::vector<accumulator> accumulators;
    std::vector<step> steps;
    struct {
        size_t accumulators, steps, committed;
        bool is_fenced;
    } lanes[WARP];
    uint64_t history; /* a hash of its steps in this block */
};

std::vector<warp_queue> queues(SHIM_MAX_THREADS / WARP);
bool used_wgmma; /* in this block */

/* Of the calling warp. */
warp_queue &queue_for(const char *call) {
    if (!has_wgmma) shim_fault("%s needs compute capability 9.0", call);
    if ((threadIdx.x / WARP | (GROUP - 1)) >= blockDim.x / WARP)
        shim_fault("%s in a group of fewer than four warps", call);
    shim_note_warp_call((uintptr_t)call);
    used_wgmma = true;
    return queues[threadIdx.x / WARP];
}

/* The first use since a wait takes the lane's sums away. */
size_t find_accumulator(warp_queue &queue, unsigned lane, float *sums, int tile) {
    size_t &count = queue.lanes[lane].accumulators;
    for (size_t i = 0; i < count; i++)
        if (queue.accumulators[i].sums[lane] == sums) {
            if (queue.accumulators[i].tile != tile) shim_fault("wgmma of two shapes on one sum");
            return i;
        }
    if (count == queue.accumulators.size()) queue.accumulators.emplace_back();
    accumulator &fresh = queue.accumulators[count];
    fresh.sums[lane] = sums;
    fresh.tile = tile;
    for (int first = 0; first < tile / 2; first += 4)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++)
            shim_sum_of(fresh.values + 2 * first, lane, i) = sums[first + i];
    memset(sums, SHIM_UNSET, tile / 2 * sizeof *sums);
    return count++;
}

void return_sums(accumulator &from, unsigned lane) {
    float *sums = from.sums[lane];
    unsigned untouched = ~0U;
    for (int first = 0; first < from.tile / 2; first += 4)
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            untouched &= __float_as_uint(sums[first + i]);
            sums[first + i] = shim_sum_of(from.values + 2 * first, lane, i);
        }
    if (untouched != ~0U) shim_fault("a thread wrote to wgmma's sums before the wait");
}

bool run_steps(void *const *operands) {
    warp_queue &queue = shim_lanes<warp_queue>{operands}[0];
    for (size_t i = 0; i < queue.lanes[0].steps; i++) {
        const step &next = queue.steps[i];
        accumulator &to = queue.accumulators[next.accumulator];
        shim_multiply(to.values, next.a, next.lines, to.tile);
        queue.history = shim_hash(shim_hash(queue.history, (uintptr_t)next.lines), to.tile);
    }
    for (unsigned lane = 0; lane < WARP; lane++) {
        for (size_t i = 0; i < queue.lanes[lane].accumulators; i++)
            return_sums(queue.accumulators[i], lane);
        queue.lanes[lane] = {};
    }
    return true;
}

} // namespace

void shim_prepare_hopper() {
    int gpu = shim_gpu_capability(), built = shim_built_capability();
    has_barriers = std::min(gpu, built) >= 90;
    has_wgmma = gpu == 90 && built == 90; /* later GPUs dropped it */
    is_wgmma_wrong = shim_setting("LATHE_SHIM_WRONG_HOPPER", 0);
}

void shim_end_hopper_work() {
    for (; opened > 0; opened--)
        if (!barriers[opened - 1].copies.empty())
            shim_fault("a block ended without waiting for its bulk copies");
    if (!used_wgmma) return;
    used_wgmma = false;
    for (unsigned warp = blockDim.x / WARP; warp-- > 0;) {
        warp_queue &queue = queues[warp];
        if (queue.lanes[0].steps) shim_fault("warp %u ended without waiting for its wgmma", warp);
        if (queue.history != queues[warp / GROUP * GROUP].history)
            shim_fault("warp %u made other wgmma calls than the first of its four", warp);
        queue.history = 0;
        for (auto &lane : queue.lanes) lane = {};
    }
}

void shim_swap_hopper_work() {
    static std::vector<barrier_state> parked_barriers;
    static std::vector<warp_queue> parked_queues(queues.size());
    static size_t parked_opened;
    static bool parked_used_wgmma;
    barriers.swap(parked_barriers), queues.swap(parked_queues);
    std::swap(opened, parked_opened), std::swap(used_wgmma, parked_used_wgmma);
}

void open_barrier(uint64_t *barrier, int arrivals) {
    check_barrier_place(barrier);
    if (arrivals < 1 || arrivals > MOST_COUNT) shim_fault("an mbarrier for %d arrivals", arrivals);
    if (opened == barriers.size()) barriers.emplace_back();
    barriers[opened].arrivals = arrivals;
    barriers[opened].begin_phase(0);
    *barrier = BARRIER_TAG + opened++;
}

void arrive(uint64_t *barrier) { expect_bytes(barrier, 0); }

void expect_bytes(uint64_t *barrier, int bytes) {
    barrier_state &state = state_of(barrier);
    if (state.missing == 0) shim_fault("an arrival at a phase that has all of its arrivals");
    if (bytes < 0 || (state.expected += bytes) > MOST_COUNT)
        shim_fault("a phase cannot expect %d more bytes", bytes);
    state.missing--;
    state.check_bytes();
    /* Whoever waited may now overwrite what this warp gave up too soon. */
    if (state.expected == 0 && state.try_to_complete()) shim_give_way();
}

uint64_t cache_policy(bool is_read_once) { return POLICY_TAG + is_read_once; }

void copy_in_bulk(void *to, const void *from, int bytes, uint64_t *barrier, uint64_t policy) {
    barrier_state &state = state_of(barrier);
    if (bytes <= 0 || bytes % 16 != 0) shim_fault("a bulk copy of %d bytes", bytes);
    shim_check_shared(to, bytes, 16, "a bulk copy");
    if ((uintptr_t)from % 16 != 0 || !shim_is_device(from, bytes))
        shim_fault("a bulk copy from %p, which is misaligned or leaves device memory", from);
    if (policy - POLICY_TAG > 1) shim_fault("a bulk copy's policy is not from cache_policy");
    const auto *source = static_cast<const unsigned char *>(from);
    state.in_flight.insert(state.in_flight.end(), source, source + bytes);
    state.copies.push_back({to, (size_t)bytes});
    state.check_bytes();
    memset(to, SHIM_UNSET, bytes);
}

void copy_to_both(void *to, const void *from, int bytes, uint64_t *barrier, uint64_t policy) {
    for (unsigned rank : {0U, 1U})
        shim_in_block(rank, [=] { copy_in_bulk(to, from, bytes, barrier, policy); });
}

void arrive_in(int block, uint64_t *barrier) {
    shim_in_block(block, [=] { arrive(barrier); });
}

void wait_for_phase(uint64_t *barrier, int parity) {
    state_of(barrier); /* now, while the lane that opens it may not have run */
    if (parity != 0 && parity != 1) shim_fault("a wait for parity %d", parity);
    shim_note_warp_call((uintptr_t)barrier + parity);
    phase_wait mine = {barrier, parity};
    shim_meet(&mine, [](void *const *operands) {
        const phase_wait &wait = shim_lanes<phase_wait>{operands}[0];
        barrier_state &state = state_of(wait.barrier);
        return state.parity != wait.parity || state.try_to_complete();
    });
}

void wgmma_fence() { queue_for("wgmma_fence").lanes[threadIdx.x % WARP].is_fenced = true; }

void shim_wgmma(int tile, float *sums, const unsigned (&a)[4], const void *lines) {
    warp_queue &queue = queue_for("wgmma");
    unsigned lane = threadIdx.x % WARP;
    if (!queue.lanes[lane].is_fenced) shim_fault("wgmma without a fence since the last wait");
    shim_check_shared(lines, tile * 32, 16, "wgmma");
    if (queue.lanes[lane].steps == queue.steps.size()) queue.steps.emplace_back();
    step &next = queue.steps[queue.lanes[lane].steps++];
    next.a.set_lane(is_wgmma_wrong ? lane ^ 4 : lane, a); /* swaps neighbouring rows */
    next.lines = lines;
    next.accumulator = find_accumulator(queue, lane, sums, tile);
    shim_note_warp_call(shim_hash(shim_hash((uintptr_t)lines, tile), next.accumulator));
}

void wgmma_commit() {
    auto &mine = queue_for("wgmma_commit").lanes[threadIdx.x % WARP];
    mine.committed = mine.steps;
}

void wgmma_wait() {
    warp_queue &queue = queue_for("wgmma_wait");
    const auto &mine = queue.lanes[threadIdx.x % WARP];
    if (mine.committed != mine.steps) shim_fault("a wait for wgmma that was not committed");
    shim_give_way();
    shim_meet(&queue, run_steps);
}
