/* The instructions that CUDA C++ has no function for. The host shim has a twin of each.
 *
 * In a tensor-core product, lane 4 g + t holds these elements, two f16 to a word:
 *
 *     a, 16 x 16   a[0] row g, columns 2t and 2t + 1     a[2] row g, columns 2t + 8 and 2t + 9
 *                  a[1] row g + 8, likewise              a[3] row g + 8, likewise
 *     b, 16 x 8    b0   column g, rows 2t and 2t + 1     b1   column g, rows 2t + 8 and 2t + 9
 *     sums, 16 x 8 [0] and [1] row g, columns 2t and 2t + 1; [2] and [3] row g + 8, likewise */
#pragma once

#include "backends/cuda/common.cuh"

#ifndef __CUDACC__
#include <instructions.h>
#else

/* sums += a b, with a of 16 x 8 and b of 8 x 8. The whole warp must call it. */
__device__ __forceinline__ void mma_16x8x8(float (&sums)[4], unsigned a0, unsigned a1, unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

/* sums += a b. The whole warp must call it. */
__device__ __forceinline__ void mma_16x8x16(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                            unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    mma_16x8x8(sums, a[0], a[1], b0);
    mma_16x8x8(sums, a[2], a[3], b1);
#endif
}

__device__ __forceinline__ unsigned shared_address(const void *pointer) {
    return (unsigned)__cvta_generic_to_shared(pointer);
}

/* Four 8 x 8 matrices of f16 from shared memory. Lane 8 i + r points to row r of matrix i, and lane
 * 4 g + t gets in out[i] its columns 2t and 2t + 1 of row g. The whole warp must call it. */
__device__ __forceinline__ void load_matrices(unsigned (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* The same, but it gets rows 2t and 2t + 1 of column g. */
__device__ __forceinline__ void load_matrices_transposed(unsigned (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* Starts to copy 16 bytes from device to shared memory, or zeros if they are not `present`. `from`
 * must be valid either way. Before compute capability 8.0, it copies at once. */
__device__ __forceinline__ void copy_async(void *to, const void *from, bool present = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
                 : "memory");
#else
    uint4 bytes = *static_cast<const uint4 *>(from);
    *static_cast<uint4 *>(to) = present ? bytes : make_uint4(0, 0, 0, 0);
#endif
}

/* Makes a group of this thread's copies since the last call, even if there are none. */
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/* For all but this thread's `Latest` groups. Other threads' copies need a barrier after it. */
template <int Latest> __device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

/* sum + the products of four unsigned bytes with four signed ones. */
__device__ __forceinline__ int dot_bytes(unsigned codes, int signed_codes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(signed_codes));
    return sum;
}

/* a b + c on pairs of f16, rounded once. Subnormal numbers are kept. */
__device__ __forceinline__ unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

#endif
