#include "backends/cpu/kernels.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"

lathe_status cpu_kernels_choose(const cpu_kernels **kernels, lathe_error *error) {
    struct {
        const char *name;
        const cpu_kernels *kernels; /* NULL if the processor lacks the instructions */
    } levels[] = {{"plain", &cpu_kernels_plain}, {"avx2", NULL}, {"avx512", NULL}};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        levels[1].kernels = &cpu_kernels_avx2;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
        levels[2].kernels = &cpu_kernels_avx512;
#endif
    const char *cap = getenv("LATHE_CPU");
    if (!cap || !*cap) cap = levels[COUNT_OF(levels) - 1].name;
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (levels[i].kernels) *kernels = levels[i].kernels;
        if (strcmp(cap, levels[i].name) == 0) return LATHE_OK;
    }
    return FAIL(error, LATHE_ERROR_ARGUMENT, "LATHE_CPU is \"%s\": use plain, avx2 or avx512", cap);
}
