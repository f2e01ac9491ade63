/* The two limits of CPU inference: read bandwidth bounds decoding, and int8 multiply-adds
 * bound prompt processing. Needs AVX-512 VNNI.
 *
 *     cc -O2 -march=native -fopenmp -Isrc bench/limits_avx512.c -o build/limits
 *     OMP_NUM_THREADS=2 build/limits
 */
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/common.h"

enum { TRIES = 7, CHAINS = 16, ROUNDS = 20000000 };

static int thread_count(void) {
    int count = 0;
#pragma omp parallel reduction(+ : count)
    count++;
    return count;
}

static double read_gb_per_second(const __m512i *data, size_t count) {
    double start = seconds_now();
#pragma omp parallel
    {
        __m512i sum = _mm512_setzero_si512();
#pragma omp for schedule(static)
        for (size_t i = 0; i < count; i++) sum = _mm512_add_epi32(sum, data[i]);
        __asm__ volatile("" : : "v"(sum));
    }
    return count * sizeof *data / 1e9 / (seconds_now() - start);
}

static double int8_gop_per_second(void) {
    double start = seconds_now();
#pragma omp parallel
    {
        __m512i sums[CHAINS] = {0}, operand = _mm512_set1_epi8(3);
        for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll CHAINS
            for (int i = 0; i < CHAINS; i++)
                __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(operand));
        }
    }
    return 128.0 * CHAINS * ROUNDS * thread_count() / 1e9 / (seconds_now() - start);
}

int main(void) {
    size_t bytes = (size_t)1 << 30;
    __m512i *data = aligned_alloc(2 << 20, bytes);
    if (!data) return 1;
    madvise(data, bytes, MADV_HUGEPAGE);
    memset(data, 1, bytes);
    double read = 0, int8 = 0;
    for (int i = 0; i < TRIES; i++) {
        double r = read_gb_per_second(data, bytes / sizeof *data), m = int8_gop_per_second();
        read = r > read ? r : read;
        int8 = m > int8 ? m : int8;
    }
    printf("%d threads: read %.1f GB/s, int8 %.0f GOP/s\n", thread_count(), read, int8);
    free(data);
}
