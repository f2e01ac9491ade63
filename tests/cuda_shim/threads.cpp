/* A block's threads, as fibres. One runs until it reaches a barrier or a shuffle, and a warp runs
 * on alone until all its lanes need the rest of the block. The order of blocks, warps and lanes
 * keeps changing, so a missing barrier gives a wrong result. */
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

namespace {

constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10, CHECKED_BYTES = 4096;
constexpr unsigned char UNSET = 0xff; /* NaN as a float of any size */

enum stop { AT_BARRIER, AT_SHUFFLE, AT_WAIT, FINISHED };

/* For __builtin_setjmp: swapcontext would make a system call at every switch. */
struct context {
    void *words[5];
};

struct fibre {
    context resume;
    bool started;
    stop stopped;
    uint64_t offered, received;
    int lane_xor;
    uint64_t calls; /* a hash of the warp-wide calls that it has made */
};

fibre fibres[SHIM_MAX_THREADS];
context scheduler;
const std::function<void()> *kernel;
int barrier_count;
bool guarded; /* the kernel overlaps earlier ones, and none of its blocks has waited for them */
std::minstd_rand order(shim_setting("LATHE_SHIM_SEED", 1));

/* noipa: a caller must not assume that any register survives a switch. */
__attribute__((noipa)) void jump(context &to) { __builtin_longjmp(to.words, 1); }

__attribute__((noipa)) void transfer(context &from, context &to) {
    if (__builtin_setjmp(from.words) == 0) jump(to);
}

fibre &pause(stop where) {
    fibre &self = fibres[threadIdx.x];
    self.stopped = where;
    transfer(self.resume, scheduler);
    return self;
}

/* A fibre lives on from launch to launch. */
void fibre_main() {
    for (;;) {
        (*kernel)();
        shim_expect_no_copies();
        pause(FINISHED);
    }
}

__attribute__((noipa)) void start_fibre() {
    static ucontext_t start;
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE) || getcontext(&start))
        shim_fault("no memory for a thread's stack");
    start.uc_stack.ss_sp = stack;
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, fibre_main, 0);
    if (__builtin_setjmp(scheduler.words) == 0) setcontext(&start);
}

void resume(unsigned thread) {
    threadIdx.x = thread;
    if (std::exchange(fibres[thread].started, true))
        transfer(scheduler, fibres[thread].resume);
    else
        start_fibre();
}

/* Every call that the kernels make is for a whole warp, so its lanes must always stop together. */
stop run_warp(unsigned warp) {
    fibre *lanes = fibres + warp * WARP;
    for (;;) {
        unsigned shuffle = order();
        for (unsigned i = 0; i < WARP; i++) resume(warp * WARP + (i ^ shuffle) % WARP);
        for (unsigned i = 0; i < WARP; i++) {
            if (lanes[i].stopped != lanes[0].stopped || lanes[i].calls != lanes[0].calls)
                shim_fault("lanes 0 and %u of warp %u parted at a call that all must make", i,
                           warp);
            lanes[i].received = lanes[i ^ lanes[i].lane_xor].offered;
        }
        if (lanes[0].stopped != AT_SHUFFLE) return lanes[0].stopped;
    }
}

void run_block(size_t shared_bytes) {
    memset(block_memory, UNSET, shared_bytes + CHECKED_BYTES);
    for (unsigned thread = 0; thread < blockDim.x; thread++) fibres[thread].calls = 0;
    unsigned warps[SHIM_MAX_THREADS / WARP], count = blockDim.x / WARP, finished = 0;
    std::iota(warps, warps + count, 0);
    while (finished == 0) {
        std::shuffle(warps, warps + count, order);
        stop stops[SHIM_MAX_THREADS / WARP];
        for (unsigned i = 0; i < count; i++) stops[i] = run_warp(warps[i]);
        for (unsigned i = 0; i < count; i++) {
            if (stops[i] == AT_WAIT) {
                if (std::exchange(guarded, false)) shim_open_device_memory(true);
                stops[i] = run_warp(warps[i]);
            }
            finished += stops[i] == FINISHED;
        }
        barrier_count = 0;
        for (unsigned thread = 0; thread < blockDim.x; thread++)
            barrier_count += fibres[thread].offered != 0;
    }
    if (finished != count) shim_fault("some warps left while others waited at a barrier");
    const unsigned char *beyond = block_memory + shared_bytes;
    if (beyond[0] != UNSET || memcmp(beyond, beyond + 1, CHECKED_BYTES - 1) != 0)
        shim_fault("a block wrote past its %zu bytes of shared memory", shared_bytes);
}

} // namespace

void shim_note_warp_call(const void *address) {
    uint64_t &calls = fibres[threadIdx.x].calls;
    calls = calls * 1099511628211U + (uintptr_t)address + 1;
}

int __syncthreads_count(int predicate) {
    fibres[threadIdx.x].offered = predicate != 0;
    pause(AT_BARRIER);
    return barrier_count;
}

void cudaGridDependencySynchronize() {
    if (guarded) pause(AT_WAIT);
}

uint64_t shim_exchange(unsigned mask, uint64_t value, int lane_xor) {
    if (mask != 0xffffffffU || (unsigned)lane_xor >= WARP)
        shim_fault("a shuffle of part of a warp");
    fibres[threadIdx.x].offered = value;
    fibres[threadIdx.x].lane_xor = lane_xor;
    return pause(AT_SHUFFLE).received;
}

void shim_run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread) {
    kernel = &thread;
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    threadIdx = dim3(0, 0, 0);
    std::vector<unsigned> blocks(gridDim.x * gridDim.y * gridDim.z);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), order);
    guarded = config.numAttrs > 0;
    if (guarded) shim_guard_device_memory();
    for (unsigned block : blocks) {
        blockIdx =
            dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
        run_block(config.dynamicSmemBytes);
    }
    /* The next kernel's wait would then say nothing about the one before this. */
    if (guarded) shim_fault("a kernel ended without waiting for earlier ones");
}
