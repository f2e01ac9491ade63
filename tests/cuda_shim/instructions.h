/* Stands in for the instructions of backends/cuda/mma.cuh, which describes them. */
#pragma once

#include <cuda_runtime.h>

void mma_16x8x8(float (&sums)[4], unsigned a0, unsigned a1, unsigned b);
void mma_16x8x16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void load_matrices(unsigned (&out)[4], const void *row);
void load_matrices_transposed(unsigned (&out)[4], const void *row);

/* The destination holds NaN until the wait that covers the copy. */
void copy_async(void *to, const void *from, bool present = true);
void commit_copies();
void shim_wait_for_copies(int latest);
template <int Latest> void wait_for_copies() { shim_wait_for_copies(Latest); }

void prefetch_to_l2(const void *address);
int dot_bytes(unsigned codes, int signed_codes, int sum);
unsigned fma_halves(unsigned a, unsigned b, unsigned c);
