/* The limits of CPU inference on x86: read bandwidth bounds decoding, and multiply-adds bound
 * prompt processing. Prints them as JSON, for the widest instructions that it was compiled for.
 *
 *     cc -O2 -march=native -fopenmp -Isrc bench/limits.c -o build/limits
 *     OMP_NUM_THREADS=2 build/limits
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/common.h"

#ifdef __AVX2__
enum { TRIES = 5, CHAINS = 12, ROUNDS = 10000000 };

/* Without VNNI, a product and its addition are two instructions. */
#ifdef __AVX512VNNI__
enum { VECTOR_BYTES = 64 };
#define INT8_STEP "vpdpbusd %2, %2, %0"
#elif defined(__AVXVNNI__)
enum { VECTOR_BYTES = 32 };
#define INT8_STEP "%{vex%} vpdpbusd %2, %2, %0"
#else
enum { VECTOR_BYTES = 32 };
#define INT8_STEP "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
#endif

typedef int vector __attribute__((vector_size(VECTOR_BYTES)));

static int thread_count(void) {
    int count = 0;
#pragma omp parallel reduction(+ : count)
    count++;
    return count;
}

/* Some processors read fastest through one page after another, and some through several at once.
 * Each also has its own best distance at which to ask for a line, here in windows. */
static double bytes_per_second(const vector *data, size_t count, size_t streams, size_t ahead) {
    enum { PAGE = 4096 / VECTOR_BYTES, LINE = 64 / VECTOR_BYTES };
    double start = seconds_now();
#pragma omp parallel
    {
        vector sum = {0};
#pragma omp for schedule(dynamic, 256)
        for (size_t window = 0; window < count; window += streams * PAGE)
            for (size_t i = 0, at = window; i < PAGE; i += LINE)
                for (size_t stream = 0; stream < streams; stream++, at += LINE) {
                    __builtin_prefetch(data + window + (ahead * streams + stream) * PAGE + i);
                    for (size_t part = 0; part < LINE; part++) sum += data[at + part];
                }
        __asm__ volatile("" : : "x"(sum));
    }
    return (double)(count * sizeof *data) / (seconds_now() - start);
}

/* A multiply-add counts as two operations. */
static inline double operations_per_second(size_t element_bytes) {
    double start = seconds_now();
#pragma omp parallel
    {
        vector sums[CHAINS] = {0}, operand = {0}, product;
        for (int round = 0; element_bytes == 1 && round < ROUNDS; round++) {
#pragma GCC unroll CHAINS
            for (int i = 0; i < CHAINS; i++)
                __asm__ volatile(INT8_STEP : "+x"(sums[i]), "=&x"(product) : "x"(operand));
        }
        for (int round = 0; element_bytes == 4 && round < ROUNDS; round++) {
#pragma GCC unroll CHAINS
            for (int i = 0; i < CHAINS; i++)
                __asm__ volatile("vfmadd231ps %1, %1, %0" : "+x"(sums[i]) : "x"(operand));
        }
    }
    return 2.0 * VECTOR_BYTES / (double)element_bytes * CHAINS * ROUNDS * thread_count() /
           (seconds_now() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
    size_t bytes = (size_t)1 << 30;
    vector *data = aligned_alloc(2 << 20, bytes + (2 << 20));
    if (!data) return 1;
    madvise(data, bytes, MADV_HUGEPAGE);
    memset(data, 1, bytes);
    double read = 0, int8 = 0, float32 = 0;
    for (int i = 0; i < TRIES; i++) {
        for (size_t ahead = 0; ahead <= 8; ahead = ahead ? 2 * ahead : 1)
            read = larger(read, bytes_per_second(data, bytes / sizeof *data, 1, ahead));
        read = larger(read, bytes_per_second(data, bytes / sizeof *data, 8, 1));
        read = larger(read, bytes_per_second(data, bytes / sizeof *data, 16, 1));
        int8 = larger(int8, operations_per_second(1));
        float32 = larger(float32, operations_per_second(4));
    }
    printf("{\"bytes\": %.3g, \"int8\": %.3g, \"float\": %.3g}\n", read, int8, float32);
    free(data);
}
#endif
