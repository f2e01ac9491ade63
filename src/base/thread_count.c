/* How many threads are worth starting here. */
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include "base/common.h"
#include "base/system_files.h"
#include "base/thread_pool.h"

#ifdef __linux__
/* Two threads on one core share its vector units, so a core counts once. */
static int allowed_cores(const char *root) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        int64_t first_sibling = system_file_number(root, name, "", 0);
        CPU_SET(first_sibling < 0 ? cpu : first_sibling, &cores);
    }
    return CPU_COUNT(&cores);
}

/* Part of a core is left unused: a thread that is throttled within a job holds up the others. */
static int64_t cores_in_quota(const char *folder, bool is_version_2) {
    int64_t quota =
        system_file_number(folder, is_version_2 ? "cpu.max" : "cpu.cfs_quota_us", "", 0);
    int64_t period = is_version_2 ? system_file_number(folder, "cpu.max", "", 1)
                                  : system_file_number(folder, "cpu.cfs_period_us", "", 0);
    return quota > 0 && period > 0 ? quota / period : INT64_MAX;
}

int thread_count_under(const char *root) {
    int64_t quota = control_groups_least(root, "cpu", cores_in_quota);
    return (int)max64(min64(allowed_cores(root), quota), 1);
}

int thread_count_default(void) { return thread_count_under(""); }
#elif defined(__APPLE__)
#include <sys/sysctl.h>

/* The performance cores, where there are two kinds: a job would wait for the slower ones. */
int thread_count_default(void) {
    int cores = 1;
    if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &(size_t){sizeof cores}, NULL, 0) != 0)
        sysctlbyname("hw.physicalcpu", &cores, &(size_t){sizeof cores}, NULL, 0);
    return cores;
}
#else
int thread_count_default(void) { return (int)max64(sysconf(_SC_NPROCESSORS_ONLN), 1); }
#endif
