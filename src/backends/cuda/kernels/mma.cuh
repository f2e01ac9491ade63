/* The instructions that CUDA C++ has no function for. The host shim has a twin of each.
 *
 * In a tensor-core product, lane 4 g + t holds these elements, two f16 to a word:
 *
 *     a, 16 x 16   a[0] row g, columns 2t and 2t + 1     a[2] row g, columns 2t + 8 and 2t + 9
 *                  a[1] row g + 8, likewise              a[3] row g + 8, likewise
 *     b, 16 x 8    b0   column g, rows 2t and 2t + 1     b1   column g, rows 2t + 8 and 2t + 9
 *     sums, 16 x 8 [0] and [1] row g, columns 2t and 2t + 1; [2] and [3] row g + 8, likewise */
#pragma once

#include "backends/cuda/kernels/common.cuh"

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

/* The same with sums in f16, a word for each row, which consumer GPUs do twice as fast. */
__device__ __forceinline__ void mma_16x8x16_halves(unsigned (&sums)[2], const unsigned (&a)[4],
                                                   unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
                 "{%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
                 : "+r"(sums[0]), "+r"(sums[1])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int i = 0; i < 2; i++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 "
                     "{%0, %1}, {%2, %3}, {%4}, {%0, %1};"
                     : "+r"(sums[0]), "+r"(sums[1])
                     : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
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

/* a b + c on pairs of f16, rounded once. Subnormal numbers are kept. */
__device__ __forceinline__ unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

__device__ __forceinline__ unsigned multiply_halves(unsigned a, unsigned b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

/* One f16 of a pair, twice over. In this form it costs the instruction that reads it nothing. */
__device__ __forceinline__ unsigned both_low(unsigned pair) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}
__device__ __forceinline__ unsigned both_high(unsigned pair) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    return pair;
}

/* Into the first-level cache, which only a copy can do. It lands in `unread`, in shared memory, and
 * the thread must call wait_for_prefetches before it ends. */
__device__ __forceinline__ void prefetch_to_l1(const void *address, unsigned *unread) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(unread)),
                 "l"(__cvta_generic_to_global(address)));
#endif
}
__device__ __forceinline__ void wait_for_prefetches() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;");
#endif
}

/* For the shim: this may be read before the wait for earlier kernels, as none of them writes it. */
__device__ __forceinline__ void is_settled(const void *) {}

/* Loads and stores of device memory under a condition. The compiler would often branch around
 * them, which in code that runs once costs a miss of the instruction cache each time. A load that
 * is not made gives zeros. */
#define IF(operand, instruction) \
    "{ .reg .pred p; setp.ne.u32 p, %" #operand ", 0; @p " instruction "; }"
#define WHERE(is_wanted, address) "r"((unsigned)(is_wanted)), "l"(__cvta_generic_to_global(address))
__device__ __forceinline__ float load_if(bool is_wanted, const float *from) {
    float x = 0.0F;
    asm volatile(IF(1, "ld.global.f32 %0, [%2]") : "+f"(x) : WHERE(is_wanted, from));
    return x;
}
__device__ __forceinline__ float2 load_if(bool is_wanted, const float2 *from) {
    float2 x = {};
    asm volatile(IF(2, "ld.global.v2.f32 {%0, %1}, [%3]")
                 : "+f"(x.x), "+f"(x.y)
                 : WHERE(is_wanted, from));
    return x;
}
__device__ __forceinline__ void store_if(bool is_wanted, float *to, float x) {
    asm volatile(IF(0, "st.global.f32 [%1], %2")::WHERE(is_wanted, to), "f"(x));
}
__device__ __forceinline__ void store_if(bool is_wanted, float2 *to, float2 x) {
    asm volatile(IF(0, "st.global.v2.f32 [%1], {%2, %3}")::WHERE(is_wanted, to), "f"(x.x),
                 "f"(x.y));
}
__device__ __forceinline__ void store_if(bool is_wanted, uint16_t *to, uint16_t x) {
    asm volatile(IF(0, "st.global.u16 [%1], %2")::WHERE(is_wanted, to), "h"(x));
}
/* These leave `to` alone instead, and may also read shared memory. */
__device__ __forceinline__ void reload_if(bool is_wanted, const uint4 *from, uint4 &to) {
    asm volatile(IF(4, "ld.v4.u32 {%0, %1, %2, %3}, [%5]")
                 : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
                 : "r"((unsigned)is_wanted), "l"(from)
                 : "memory");
}
#undef IF
#undef WHERE

/* One instruction each, and good to about 22 bits. Subnormal floats count as zero. */
#define ROUGH(name, instruction)                              \
    __device__ __forceinline__ float name(float x) {          \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
        return x;                                             \
    }
ROUGH(rough_inverse, "rcp")
ROUGH(rough_root, "sqrt")
ROUGH(rough_inverse_root, "rsqrt")
ROUGH(rough_exp2, "ex2")
#undef ROUGH

/* Keeps the compiler from moving a register's writing below here, or its reading above. */
__device__ __forceinline__ void settle(unsigned &value) { asm volatile("" : "+r"(value)); }
__device__ __forceinline__ void settle(int &value) { asm volatile("" : "+r"(value)); }
__device__ __forceinline__ void settle(float &value) { asm volatile("" : "+f"(value)); }

/* The whole warp must call it. */
__device__ __forceinline__ unsigned warp_max(unsigned value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(WHOLE_WARP, value);
#else
    return warp_reduce(value, keep_larger());
#endif
}

#endif

/* The same as wait_for_copies, for a count up to MOST_COPY_GROUPS - 1 that is known only now. */
constexpr int MOST_COPY_GROUPS = 4;
__device__ __forceinline__ void wait_for_all_copies_but(int latest) {
    if (latest >= 3)
        wait_for_copies<3>();
    else if (latest == 2)
        wait_for_copies<2>();
    else if (latest == 1)
        wait_for_copies<1>();
    else
        wait_for_copies<0>();
}

/* a / b in a few instructions, for an `a` from 0 to a million. */
__device__ __forceinline__ int quotient(int a, int b) {
    return (int)(((float)a + 0.5F) * rough_inverse((float)b));
}

constexpr float LOG2_E = 1.44269504F;

__device__ __forceinline__ float sigmoid(float x) {
    return rough_inverse(1.0F + rough_exp2(-LOG2_E * x));
}

__device__ __forceinline__ float activate(const cuda_activation &how, float gate, float x) {
    /* Not fminf, which would hide NaN. */
    gate = gate > how.limit ? how.limit : gate;
    x = fabsf(x) > how.limit ? copysignf(how.limit, x) : x;
    float opening = rough_inverse(1.0F + rough_exp2(gate * (how.linear + how.cubic * gate * gate)));
    return (how.is_sigmoid ? 1.0F : gate) * opening * (x + how.shift);
}
