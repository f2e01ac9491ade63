/* A block's threads, as fibres. One runs until its warp must meet, and a warp runs on alone until
 * it needs another. The order of blocks, warps and lanes keeps changing, so a missing barrier gives
 * a wrong result. */
#include <instructions.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "shim.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
/* Twice the limit, so that writing past a launch's share is seen. */
alignas(128) unsigned char block_memory[2 * SHIM_SHARED_LIMIT];
uint64_t shim_warp_calls[SHIM_MAX_THREADS];

namespace {

constexpr unsigned WARP = SHIM_WARP, MOST_SLEEPS = 1 << 20;
constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10, CHECKED_BYTES = 4096;

/* Switching stacks, without the system call that swapcontext makes each time. `prepare` makes the
 * first transfer to a context run `entry`. noipa: a caller of `transfer` must not assume that any
 * register survives it. */
#ifdef __x86_64__
using context = void **; /* a stack, with six registers and a return address on top */

/* Unlike __builtin_longjmp, this keeps calls and returns paired, so returns stay predicted. */
__attribute__((naked, noipa)) void transfer(context * /* from */, context * /* to */) {
    asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

void prepare(context *fresh, char *stack, size_t bytes, void (*entry)()) {
    *fresh = reinterpret_cast<void **>(stack + bytes) - 8;
    (*fresh)[6] = reinterpret_cast<void *>(entry);
}
#else
struct context {
    void *words[5];
};

__attribute__((noipa)) void jump(context *to) { __builtin_longjmp(to->words, 1); }

__attribute__((noipa)) void transfer(context *from, context *to) {
    if (__builtin_setjmp(from->words) == 0) jump(to);
}

__attribute__((noipa)) void prepare(context *fresh, char *stack, size_t bytes, void (*entry)()) {
    static ucontext_t start;
    static context creator, *created;
    static void (*first_call)();
    created = fresh;
    first_call = entry;
    if (getcontext(&start)) shim_fault("no context for a thread");
    start.uc_stack.ss_sp = stack;
    start.uc_stack.ss_size = bytes;
    void (*park)() = [] {
        void (*call)() = first_call;
        transfer(created, &creator);
        call();
    };
    makecontext(&start, park, 0);
    if (__builtin_setjmp(creator.words) == 0) setcontext(&start);
}
#endif

enum stop { READY, AT_MEETING, AT_BARRIER, AT_CLUSTER, AT_WAIT, FINISHED };

struct warp_state {
    stop stopped;
    shim_warp_work work; /* of the meeting */
};

context fibres[SHIM_MAX_THREADS], scheduler;
void *operands[SHIM_MAX_THREADS];
warp_state warps[SHIM_MAX_THREADS / WARP];
unsigned started;         /* fibres */
unsigned turn, lane_flip; /* a warp's lanes run in the order of turn ^ lane_flip */
unsigned sleeps;
const std::function<void()> *kernel;
size_t shared_bytes;
unsigned cluster_blocks;
int barrier_votes, barrier_count;
bool gives_way;
bool guarded; /* the kernel overlaps earlier ones, and none of its blocks has waited for them */
std::minstd_rand order(shim_setting("LATHE_SHIM_SEED", 1));

/* Goes straight to the next lane, and only the last one goes back to the scheduler. */
inline void pause(stop where, shim_warp_work work = nullptr) {
    unsigned self = threadIdx.x;
    shim_note_warp_call((uintptr_t)work + where);
    if (++turn == WARP) {
        warps[self / WARP] = {where, work};
        return transfer(&fibres[self], &scheduler);
    }
    threadIdx.x = self / WARP * WARP + (turn ^ lane_flip);
    transfer(&fibres[self], &fibres[threadIdx.x]);
}

/* A fibre lives on from launch to launch. */
void fibre_main() {
    for (;;) {
        (*kernel)();
        pause(FINISHED);
    }
}

void start_fibre(unsigned thread) {
    auto *stack = static_cast<char *>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE))
        shim_fault("no memory for a thread's stack");
    /* Staggered, or the lanes' frames would all compete for the same sets of the cache. */
    prepare(&fibres[thread], stack, STACK_BYTES - thread % WARP * 128, fibre_main);
}

void run_lanes(unsigned warp) {
    turn = 0;
    lane_flip = order() % WARP;
    threadIdx.x = warp * WARP + lane_flip;
    transfer(&scheduler, &fibres[threadIdx.x]);
    /* Every call that the kernels make is for a whole warp, so its lanes must stop together. */
    const uint64_t *calls = shim_warp_calls + warp * WARP;
    if (memcmp(calls, calls + 1, (WARP - 1) * sizeof *calls) == 0) return;
    unsigned other = std::adjacent_find(calls, calls + WARP, std::not_equal_to()) - calls + 1;
    shim_fault("lanes 0 and %u of warp %u parted at a call that all must make", other, warp);
}

/* Returns whether the warp moved at all. */
bool run_warp(unsigned warp) {
    const warp_state &state = warps[warp];
    bool moved = false;
    gives_way = false;
    while (!gives_way && (state.stopped == READY ||
                          (state.stopped == AT_MEETING && state.work(operands + warp * WARP)))) {
        run_lanes(warp);
        moved = true;
    }
    return moved;
}

unsigned count_stopped(const warp_state *of, stop where) {
    return std::count_if(of, of + blockDim.x / WARP,
                         [=](const warp_state &warp) { return warp.stopped == where; });
}

bool are_all(const warp_state *of, stop where) {
    return count_stopped(of, where) == blockDim.x / WARP;
}

void release(warp_state *of, stop where) {
    for (warp_state *warp = of; warp < of + blockDim.x / WARP; warp++)
        if (warp->stopped == where) warp->stopped = READY;
}

/* For when no warp can move. Returns whether that let any go. */
bool release_warps() {
    if (count_stopped(warps, AT_WAIT)) {
        guarded = false;
        shim_open_device_memory(true);
        release(warps, AT_WAIT);
        return true;
    }
    if (!are_all(warps, AT_BARRIER)) return false;
    barrier_count = std::exchange(barrier_votes, 0);
    release(warps, AT_BARRIER);
    return true;
}

void begin_block() {
    for (; started < blockDim.x; started++) start_fibre(started);
    memset(block_memory, SHIM_UNSET, shared_bytes + CHECKED_BYTES);
    sleeps = 0;
    std::fill_n(warps, blockDim.x / WARP, warp_state{READY, nullptr});
}

void end_block() {
    shim_end_async_copies();
    shim_end_hopper_work();
    const unsigned char *beyond = block_memory + shared_bytes;
    if (beyond[0] != SHIM_UNSET || memcmp(beyond, beyond + 1, CHECKED_BYTES - 1) != 0)
        shim_fault("a block wrote past its %zu bytes of shared memory", shared_bytes);
}

/* Runs the block as far as it can go by itself. Returns whether it moved at all. */
bool run_block() {
    unsigned turns[SHIM_MAX_THREADS / WARP], count = blockDim.x / WARP;
    std::iota(turns, turns + count, 0);
    bool has_moved = false;
    do {
        for (bool moved = true; std::exchange(moved, false); has_moved |= moved) {
            std::shuffle(turns, turns + count, order);
            for (unsigned i = 0; i < count; i++) moved |= run_warp(turns[i]);
        }
    } while (release_warps());
    if (has_moved && are_all(warps, FINISHED)) end_block();
    return has_moved;
}

/* ---- Clusters ---- */

/* The block whose turn it is not. */
struct {
    context fibres[SHIM_MAX_THREADS];
    void *operands[SHIM_MAX_THREADS];
    uint64_t warp_calls[SHIM_MAX_THREADS];
    warp_state warps[SHIM_MAX_THREADS / WARP];
    unsigned char memory[sizeof block_memory];
    unsigned started;
    int barrier_votes;
    std::vector<std::function<void()>> mail; /* from the other */
} parked;

void swap_blocks() {
    std::swap(fibres, parked.fibres), std::swap(operands, parked.operands);
    std::swap(shim_warp_calls, parked.warp_calls), std::swap(warps, parked.warps);
    std::swap(started, parked.started), std::swap(barrier_votes, parked.barrier_votes);
    std::swap_ranges(block_memory, block_memory + shared_bytes + CHECKED_BYTES, parked.memory);
    shim_swap_hopper_work();
    blockIdx.x ^= 1;
    for (const auto &work : std::exchange(parked.mail, {})) work();
}

void run_cluster() {
    bool is_pair = cluster_blocks > 1;
    begin_block();
    if (is_pair) swap_blocks(), begin_block();
    auto all_are = [=](stop where) {
        return are_all(warps, where) && (!is_pair || are_all(parked.warps, where));
    };
    for (unsigned stuck = 0; !all_are(FINISHED);) {
        stuck = run_block() ? 0 : stuck + 1;
        if (all_are(AT_CLUSTER)) release(warps, AT_CLUSTER), release(parked.warps, AT_CLUSTER);
        if (stuck == cluster_blocks)
            shim_fault(
                "no warp can go on: %u wait for a phase, %u are at a barrier and %u have left",
                count_stopped(warps, AT_MEETING),
                count_stopped(warps, AT_BARRIER) + count_stopped(warps, AT_CLUSTER),
                count_stopped(warps, FINISHED));
        if (is_pair) swap_blocks();
    }
}

} // namespace

void shim_check_shared(const void *address, size_t bytes, size_t alignment, const char *user) {
    size_t at = (uintptr_t)address - (uintptr_t)block_memory;
    if ((at & (alignment - 1)) != 0 || at > shared_bytes || bytes > shared_bytes - at)
        shim_fault("%s at %p, which is misaligned or leaves shared memory", user, address);
}

void shim_meet(void *mine, shim_warp_work work) {
    operands[threadIdx.x] = mine;
    pause(AT_MEETING, work);
}

void shim_give_way() { gives_way = true; }

int __syncthreads_count(int predicate) {
    barrier_votes += predicate != 0;
    pause(AT_BARRIER);
    return barrier_count;
}

void sync_cluster() { pause(AT_CLUSTER); }

void shim_in_block(unsigned rank, std::function<void()> work) {
    if (rank >= cluster_blocks) shim_fault("block %u of a cluster of %u", rank, cluster_blocks);
    if (rank == blockIdx.x % cluster_blocks) return work();
    if (are_all(parked.warps, FINISHED)) shim_fault("a block reached into one that had ended");
    parked.mail.push_back(std::move(work));
}

void cudaGridDependencySynchronize() {
    if (guarded) pause(AT_WAIT);
}

void __nanosleep(unsigned) {
    if (++sleeps == MOST_SLEEPS) shim_fault("a thread polls for what no earlier kernel wrote");
}

void shim_run_grid(const shim_grid &grid, const std::function<void()> &thread) {
    kernel = &thread;
    gridDim = grid.blocks;
    blockDim = grid.threads;
    threadIdx = dim3(0, 0, 0);
    shared_bytes = grid.shared_bytes;
    cluster_blocks = grid.cluster;
    shim_prepare_hopper();
    std::vector<unsigned> blocks(gridDim.x * gridDim.y * gridDim.z);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), order);
    guarded = grid.overlaps;
    if (guarded) shim_guard_device_memory();
    for (unsigned block : blocks) {
        if (block % cluster_blocks) continue;
        blockIdx =
            dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
        run_cluster();
    }
    /* The next kernel's wait would then say nothing about the one before this. */
    if (guarded) shim_fault("a kernel ended without waiting for earlier ones");
}
