/* Stands in for the instructions of backends/cuda/kernels/mma.cuh, which describes them. */
#pragma once

#include <cuda_runtime.h>

void mma_16x8x16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void mma_16x8x16_halves(unsigned (&sums)[2], const unsigned (&a)[4], unsigned b0, unsigned b1);
void load_matrices(unsigned (&out)[4], const void *row);
void load_matrices_transposed(unsigned (&out)[4], const void *row);

/* The destination holds NaN until the wait that covers the copy. */
void copy_async(void *to, const void *from, bool present = true);
void commit_copies();
void shim_wait_for_copies(int latest);
template <int Latest> void wait_for_copies() { shim_wait_for_copies(Latest); }

void prefetch_to_l2(const void *address);
unsigned fma_halves(unsigned a, unsigned b, unsigned c);
unsigned multiply_halves(unsigned a, unsigned b);
inline unsigned both_low(unsigned pair) { return (pair & 0xffff) * 0x10001; }
inline unsigned both_high(unsigned pair) { return (pair >> 16) * 0x10001; }
unsigned warp_max(unsigned value);

/* ---- From compute capability 9.0 ---- */

void open_barrier(uint64_t *barrier, int arrivals);
void arrive(uint64_t *barrier);
void expect_bytes(uint64_t *barrier, int bytes);
uint64_t cache_policy(bool is_read_once);
/* Reads at once, but the destination holds NaN until a wait sees the phase complete. */
void copy_in_bulk(void *to, const void *from, int bytes, uint64_t *barrier, uint64_t policy);
void prefetch_in_bulk(const void *from, int bytes);
void wait_for_phase(uint64_t *barrier, int parity);
void copy_to_both(void *to, const void *from, int bytes, uint64_t *barrier, uint64_t policy);
void arrive_in(int block, uint64_t *barrier);
void sync_cluster();

/* The sums hold NaN until the wait, which is also when the lines are read. */
void shim_wgmma(int tile, float *sums, const unsigned (&a)[4], const void *lines);
template <int Tile> void wgmma(float (&sums)[Tile / 2], const unsigned (&a)[4], const void *lines) {
    static_assert(Tile == 16 || Tile == 32 || Tile == 64 || Tile == 128);
    shim_wgmma(Tile, sums, a, lines);
}
void wgmma_fence();
void wgmma_commit();
void wgmma_wait();

template <int N> void keep_registers() { static_assert(N >= 24 && N <= 256 && N % 8 == 0); }
template <int N> void claim_registers() { keep_registers<N>(); }
inline bool is_leader() { return threadIdx.x % 32 == 0; }
inline void prefetch_to_l1(const void *address, unsigned *) { prefetch_to_l2(address); }
inline void wait_for_prefetches() {}
void is_settled(const void *address);

template <class T> T load_if(bool is_wanted, const T *from) { return is_wanted ? *from : T{}; }
inline void reload_if(bool is_wanted, const uint4 *from, uint4 &to) {
    if (is_wanted) to = *from;
}
template <class T> void store_if(bool is_wanted, T *to, T value) {
    if (is_wanted) *to = value;
}

inline float shim_flushed(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }
inline float rough_inverse(float x) { return shim_flushed(1 / shim_flushed(x)); }
inline float rough_root(float x) { return sqrtf(shim_flushed(x)); }
inline float rough_inverse_root(float x) { return 1 / rough_root(x); }
inline float rough_exp2(float x) { return shim_flushed(exp2f(x)); }

inline void settle(int &) {}
inline void settle(unsigned &) {}
inline void settle(float &) {}
