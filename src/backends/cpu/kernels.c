#include "backends/cpu/kernels.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"

typedef struct level {
    const cpu_kernels *kernels;
    bool (*runs_here)(void);
} level;

static bool always(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

static bool has_avxvnni(void) {
    unsigned eax, ebx, ecx, edx;
    return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI;
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512vnni") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq");
}

#define LEVEL_NAMES "plain, avx2, avxvnni or avx512"
static const level LEVELS[] = {{&cpu_kernels_plain, always},
                               {&cpu_kernels_avx2, has_avx2},
                               {&cpu_kernels_avxvnni, has_avxvnni},
                               {&cpu_kernels_avx512, has_avx512}};

#elif defined(__aarch64__)
#ifdef __APPLE__
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int value = 0;
    return sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) == 0 && value;
}

static bool has_dot_product(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static bool has_matrices(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
#include <sys/auxv.h>

static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_matrices(void) { return has_dot_product() && getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
#endif

#define LEVEL_NAMES "plain, neon or i8mm"
static const level LEVELS[] = {{&cpu_kernels_plain, always},
                               {&cpu_kernels_neon, has_dot_product},
                               {&cpu_kernels_i8mm, has_matrices}};

#else
#define LEVEL_NAMES "plain"
static const level LEVELS[] = {{&cpu_kernels_plain, always}};
#endif

const char *cpu_level_name(int index) {
    return index < (int)COUNT_OF(LEVELS) ? LEVELS[index].kernels->name : NULL;
}

lathe_status cpu_kernels_choose(const cpu_kernels **kernels, lathe_error *error) {
    const char *cap = getenv("LATHE_CPU");
    if (!cap || !*cap) cap = cpu_level_name(COUNT_OF(LEVELS) - 1);
    for (const level *l = LEVELS; l < LEVELS + COUNT_OF(LEVELS); l++) {
        if (l->runs_here()) *kernels = l->kernels;
        if (strcmp(cap, l->kernels->name) == 0) return LATHE_OK;
    }
    return FAIL(error, LATHE_ERROR_ARGUMENT, "LATHE_CPU is \"%s\": use " LEVEL_NAMES, cap);
}
