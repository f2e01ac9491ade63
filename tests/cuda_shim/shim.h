/* What the shim's files share. */
#pragma once

#include <cuda_runtime.h>

#include <vector>

constexpr size_t SHIM_SHARED_UNASKED = 48 * 1024, SHIM_SHARED_LIMIT = 227 * 1024;
constexpr unsigned SHIM_MAX_THREADS = 1024, SHIM_WARP = 32;
constexpr unsigned char SHIM_UNSET = 0xff; /* NaN as a float of any size */

extern const std::vector<float> FLOAT_OF_HALF; /* by its bits */

struct shim_grid {
    dim3 blocks, threads;
    size_t shared_bytes;
    bool overlaps;    /* earlier kernels */
    unsigned cluster; /* 1 or 2 blocks */
};

/* Runs every thread of a launch. */
void shim_run_grid(const shim_grid &grid, const std::function<void()> &thread);
/* Has that block of the cluster do something to its shared memory, before it next runs. */
void shim_in_block(unsigned rank, std::function<void()> work);

/* Faults unless the bytes are aligned, and within the block's shared memory. */
void shim_check_shared(const void *address, size_t bytes, size_t alignment, const char *user);

/* For each thread, a hash of the calls that its whole warp must make alike. A warp's are compared
 * when it next meets. */
extern uint64_t shim_warp_calls[SHIM_MAX_THREADS];
inline uint64_t shim_hash(uint64_t hash, uint64_t next) { return hash * 1099511628211U + next + 1; }
inline void shim_note_warp_call(uint64_t detail) {
    shim_warp_calls[threadIdx.x] = shim_hash(shim_warp_calls[threadIdx.x], detail);
}

/* Done once for a warp whose lanes have all arrived, on the operands of each. If it returns false,
 * the warp is blocked, and it is tried again after others have run. */
using shim_warp_work = bool (*)(void *const *operands);
void shim_meet(void *operands, shim_warp_work work);
template <class Operands> struct shim_lanes {
    void *const *operands;
    Operands &operator[](unsigned lane) const { return *static_cast<Operands *>(operands[lane]); }
};
/* Lets other warps run before the work of this one's next meeting. */
void shim_give_way();

/* Each faults if the block that has just ended left such work under way. */
void shim_end_async_copies();
void shim_end_hopper_work();
/* The blocks of a cluster take turns in one shared memory. */
void shim_swap_hopper_work();
/* Reads the settings that Hopper's instructions depend on, once for each launch. */
void shim_prepare_hopper();
int shim_gpu_capability();

/* The first operand of a tensor-core product, as f16. */
struct shim_operand {
    uint16_t columns[16][16];

    void set_lane(unsigned lane, const unsigned (&a)[4]) {
#pragma GCC unroll 8
        for (unsigned i = 0; i < 8; i++)
            columns[lane % 4 * 2 + i / 4 * 8 + i % 2][lane / 4 + i / 2 % 2 * 8] =
                a[i / 2] >> i % 2 * 16;
    }
};
/* A lane's sum number `i`, among columns of 16 rows. */
inline float &shim_sum_of(float (*sums)[16], unsigned lane, unsigned i) {
    return sums[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8];
}
/* sums += a b, where b is f16 as [half of the depth][column][8]. `columns` is a multiple of 8. */
void shim_multiply(float (*sums)[16], const shim_operand &a, const void *b, int columns);

bool shim_is_device(const void *address, size_t bytes);
bool shim_is_pinned(const void *address, size_t bytes);
/* Device memory is unreadable except between these calls, so host code that touches it crashes. */
void shim_open_device_memory(bool open);
/* Leaves a kernel that has not waited for earlier ones only what the host uploaded, to read. */
void shim_guard_device_memory();
void shim_note_upload(const void *address);
/* The caller holds the lock. */
cudaError_t shim_enqueue(cudaStream_t stream, std::function<void()> work);
/* What follows a call that synchronises the whole device. Faults if this thread is capturing. */
void shim_finish_all_streams(const char *call);

/* Holds the runtime's one lock, under which all kernels run. */
struct shim_lock {
    shim_lock();
    ~shim_lock();
};

/* An environment variable's number. */
long long shim_setting(const char *name, long long otherwise);
