/* What all kernels share: launching, shared memory and reductions. */
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include "backends/cuda/kernels.h"

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffU;
/* What every GPU gives a block without being asked for more. */
constexpr size_t SHARED_LIMIT = 48 * 1024;
/* A thread stalls at the first use of a load, and nvcc moves no load above a branch. So loops that
 * wait on memory read this many values, at clamped indexes, before they look at any. */
constexpr int LOADS_IN_FLIGHT = 8;
/* Of a multiprocessor's shared memory, what two kernels divide. More would leave too little L1. */
constexpr int HOPPER_KB = 228, PAIR_KB = 196;

__host__ __device__ constexpr int pieces_in(int n, int size) { return (n + size - 1) / size; }
__host__ __device__ constexpr int lesser(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int greater(int a, int b) { return a > b ? a : b; }

/* Where the device overlaps kernels, this one may start while earlier ones still run. So it must
 * call wait_for_earlier_kernels. Only Hopper's kernels may have a `cluster` of several blocks. */
template <class Arguments>
void launch(cuda_device *device, const char *task, void (*kernel)(Arguments), dim3 grid,
            int threads, size_t shared_bytes, const Arguments &arguments, int cluster = 1) {
    if (device->failure) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = device->stream;
    cudaLaunchAttribute attributes[2] = {};
    config.attrs = attributes;
    if (device->overlaps && device->follows_kernel) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {(unsigned)cluster, 1, 1};
    }
    device->follows_kernel = true;
    device->failed_task = task;
    if (shared_bytes > SHARED_LIMIT)
        device->failure = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               device->shared_limit);
    /* Neighbours share a multiprocessor only if they divide its memory alike. */
    if (!device->failure && device->pairs_kernels)
        device->failure =
            cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 device->was_paired ? PAIR_KB * 100 / HOPPER_KB : -1);
    device->was_paired = false;
    if (!device->failure) device->failure = cudaLaunchKernelEx(&config, kernel, arguments);
}

/* In a step of few rows on Hopper, every kernel is one block for each multiprocessor, and takes
 * half of it. So two neighbouring kernels are always resident, and the second asks for its weights
 * while the first runs. Should two blocks of one kernel share a multiprocessor, later kernels would
 * inherit that. So every other kernel takes a little more than half of the shared memory, and even
 * blocks without work stay until the kernel in front has ended. */
inline int least_paired_bytes(const cuda_device *device) {
    return lesser(device->shared_limit, (PAIR_KB / 2 - 2) * 1024);
}

inline int next_paired_bytes(cuda_device *device) {
    if (!device->pairs_kernels) return least_paired_bytes(device);
    device->took_more = !device->follows_kernel || !device->took_more;
    device->was_paired = true;
    return least_paired_bytes(device) + device->took_more * 2 * 1024;
}

/* For a kernel whose blocks take `tasks` in turn, and need at most half of a multiprocessor. */
template <class Arguments>
void launch_tasks(cuda_device *device, const char *task, void (*kernel)(Arguments), int rows,
                  int tasks, int threads, size_t shared_bytes, const Arguments &arguments) {
    if (device->pairs_kernels && rows <= CUDA_FEW_ROWS)
        tasks = device->multiprocessors, shared_bytes = next_paired_bytes(device);
    launch(device, task, kernel, dim3(tasks), threads, shared_bytes, arguments);
}

/* Whole warps, so that each thread has about `each` of the items. */
inline int threads_for(int items, int each, int most) {
    return lesser(pieces_in(items, each * WARP) * WARP, most);
}

/* Once every block has called this or ended, the next kernel's blocks may take what room is left.
 */
__device__ __forceinline__ void let_next_kernel_start() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/* Before this, a thread may read only weights and the step's packet, and write only shared memory.
 * The whole warp must call it. What an earlier kernel wrote must never be read with __ldg or
 * through a __restrict__ pointer, as the compiler may move such a load above the wait. */
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
}

/* For a kernel with nothing to do in between. */
__device__ __forceinline__ void begin_kernel() {
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

/* All shared memory is sized at launch, which lets the host shim check its bounds. */
extern __shared__ __align__(128) unsigned char block_memory[];
template <class T> __device__ __forceinline__ T &shared_memory() {
    return *reinterpret_cast<T *>(block_memory);
}

struct add_values {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct keep_larger {
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

/* Over each aligned run of `Lanes` lanes. The whole warp must call it. */
template <int Lanes = WARP, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
}

struct reduce_space {
    unsigned long long slots[WARP];
};

/* The whole block must call it, and every thread gets the same result. Also a barrier. */
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine, reduce_space &space) {
    value = warp_reduce(value, combine);
    if (threadIdx.x % WARP == 0) memcpy(&space.slots[threadIdx.x / WARP], &value, sizeof value);
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
        T part;
        memcpy(&part, &space.slots[warp], sizeof part);
        value = warp == 0 ? part : combine(value, part);
    }
    __syncthreads();
    return value;
}

__device__ __forceinline__ float2 other_lane(float2 pair, int distance) {
    return make_float2(__shfl_xor_sync(WHOLE_WARP, pair.x, distance),
                       __shfl_xor_sync(WHOLE_WARP, pair.y, distance));
}

__device__ __forceinline__ float2 warp_add(float2 pair) {
    return make_float2(warp_reduce(pair.x, add_values()), warp_reduce(pair.y, add_values()));
}

/* For what a whole warp has alike. The compiler then keeps it once, and branches on it cheaply. */
template <class T> __device__ __forceinline__ T uniform(T value) {
    return __shfl_sync(WHOLE_WARP, value, 0);
}

/* Magnitudes compare as these integers do, and NaN beats them all, so a maximum cannot hide it. */
__device__ __forceinline__ unsigned magnitude_bits(float value) {
    return __float_as_uint(value) & 0x7fffffffU;
}

/* What takes `largest` to `limit`; zero for values too small to matter. */
__device__ __forceinline__ float stretch_factor(float largest, float limit) {
    return largest > 1e-30F ? limit / largest : 0.0F;
}

__device__ __forceinline__ unsigned short half_bits(float value) {
    return __half_as_ushort(__float2half_rn(value));
}
__device__ __forceinline__ float low_half(unsigned pair) {
    return __half2float(__ushort_as_half((unsigned short)pair));
}
__device__ __forceinline__ unsigned pack_halves(float low, float high) {
    return half_bits(low) | (unsigned)half_bits(high) << 16;
}
__device__ __forceinline__ uint4 pack_halves(const float (&values)[8]) {
    return make_uint4(pack_halves(values[0], values[1]), pack_halves(values[2], values[3]),
                      pack_halves(values[4], values[5]), pack_halves(values[6], values[7]));
}
__device__ __forceinline__ float signed_byte(unsigned word, int index) {
    return (float)(signed char)(word >> 8 * index);
}

/* Without LongRoPE, reading them does not wait for the row. */
/* True in the last of `expected` blocks to get here, which may then read, with __ldcg, what the
 * others wrote. No block waits for another. The whole block must call it. */
__device__ __forceinline__ bool arrived_last(uint32_t *arrivals, int expected) {
    __threadfence();
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        /* Wraps to zero at the last arrival, ready for the next kernel. */
        last = atomicInc(arrivals, expected - 1) == (unsigned)expected - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

/* The same among warps. The whole warp must call it. */
__device__ __forceinline__ bool warp_arrived_last(uint32_t *arrivals, int expected) {
    __threadfence();
    __syncwarp();
    bool last = false;
    if (threadIdx.x % WARP == 0) last = atomicInc(arrivals, expected - 1) == (unsigned)expected - 1;
    last = __ballot_sync(WHOLE_WARP, last);
    if (last) __threadfence();
    return last;
}
