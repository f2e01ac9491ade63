/* The instructions of compute capability 9.0: bulk copies, barriers in memory, and wgmma. The host
 * shim has a twin of each. Kernels that use them are empty where they are missing. */
#pragma once

#include "backends/cuda/kernels/mma.cuh"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool BUILT_FOR_HOPPER = true;
#else
constexpr bool BUILT_FOR_HOPPER = false;
#endif

#ifdef __CUDACC__

/* True in one lane, which the compiler then knows to be alone. The whole warp must call it. */
__device__ __forceinline__ bool is_leader() {
    unsigned is_elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_elected));
    return is_elected;
}

/* A phase ends when that many have arrived, and the bytes that they expect have come. */
__device__ __forceinline__ void open_barrier(uint64_t *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(
                     shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

__device__ __forceinline__ void arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

/* Counts as an arrival. */
__device__ __forceinline__ void expect_bytes(uint64_t *barrier, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Returns at once for parity 1 on a new barrier. The whole warp must call it. */
__device__ __forceinline__ void wait_for_phase(uint64_t *barrier, int parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again; }" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

/* What is read once should not push activations out of the second-level cache. */
__device__ __forceinline__ uint64_t cache_policy(bool is_read_once) {
    uint64_t once, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(usual));
    return is_read_once ? once : usual;
}

/* From device to shared memory, in multiples of 16 bytes. */
__device__ __forceinline__ void copy_in_bulk(void *to, const void *from, int bytes,
                                             uint64_t *barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
                 : "memory");
}

/* The same, to the second-level cache. */
__device__ __forceinline__ void prefetch_in_bulk(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
                 "r"(bytes), "l"(cache_policy(true)));
}

/* ---- Clusters of two blocks ---- */

/* A bulk copy to the same place in both, which counts at the same barrier in each. */
__device__ __forceinline__ void copy_to_both(void *to, const void *from, int bytes,
                                             uint64_t *barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster.L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(barrier)), "h"((uint16_t)3), "l"(policy)
                 : "memory");
}

/* At that block's copy of the barrier. A block outside a cluster is number 0. */
__device__ __forceinline__ void arrive_in(int block, uint64_t *barrier) {
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(shared_address(barrier)),
                 "r"(block)
                 : "memory");
}

/* As __syncthreads, for the threads of both. */
__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* ---- wgmma ---- */

/* clang-format off */
#define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16 FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(tile, sums, operands, ...)                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #tile "k16.f32.f16.f16 {" sums "}, "     \
                 operands ", 1, 1, 1, 0;" : __VA_ARGS__                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

/* Starts d += a b, for four warps together. Each has 16 rows, held as for mma_16x8x16 with four
 * sums for every eight tokens. `lines` is [half of the step][Tile] in shared memory. */
template <int Tile>
__device__ __forceinline__ void wgmma(float (&d)[Tile / 2], const unsigned (&a)[4],
                                      const void *lines) {
    /* The address, the distance between the halves, and that between eights of tokens, over 16.
     * In a cluster, an address has its block's number at the top. */
    uint64_t b = (shared_address(lines) & 0x3ffff) >> 4 | Tile << 16 | 8ULL << 32;
    if constexpr (Tile == 16) WGMMA(16, FIRST_8, "{%8,%9,%10,%11}, %12", EIGHT(0));
    if constexpr (Tile == 32) WGMMA(32, FIRST_16, "{%16,%17,%18,%19}, %20", EIGHT(0), EIGHT(8));
    if constexpr (Tile == 64)
        WGMMA(64, FIRST_32, "{%32,%33,%34,%35}, %36", EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24));
    if constexpr (Tile == 128)
        WGMMA(128, FIRST_64, "{%64,%65,%66,%67}, %68", EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24),
              EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56));
}
/* clang-format on */

/* After the registers that the next products read were written. */
__device__ __forceinline__ void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/* Four warps together give up registers, or take those that others gave up. */
template <int Count> __device__ __forceinline__ void keep_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> __device__ __forceinline__ void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

#endif
