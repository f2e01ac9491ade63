/* How many threads are worth starting here. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/thread_pool.h"

#ifdef __linux__
static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return NULL;
    return fopen(path, "re");
}

/* The number at `index` in a system file's first line; -1 if there is none, as for "max". */
static long read_number(const char *folder, const char *name, int index) {
    FILE *file = open_in(folder, name);
    if (!file) return -1;
    char line[64], *at = fgets(line, sizeof line, file);
    fclose(file);
    for (char *end; at; at = end, index--) {
        long number = strtol(at, &end, 10);
        if (end == at) break;
        if (index == 0) return number;
    }
    return -1;
}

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
        long first_sibling = read_number(root, name, 0);
        CPU_SET(first_sibling < 0 ? cpu : first_sibling, &cores);
    }
    return CPU_COUNT(&cores);
}

/* Where one version of Linux's control groups keeps the microseconds allowed in each period. */
typedef struct quota_files {
    const char *mount, *quota, *period;
    int period_index;
} quota_files;

static const quota_files VERSION_1 = {"sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us",
                                      0};
static const quota_files VERSION_2 = {"sys/fs/cgroup", "cpu.max", "cpu.max", 1};

/* A quota may be set on `group` or on any above it, and a container may see its own as the top one.
 * Part of a core is left unused: a thread that is throttled within a job holds up the others. */
static int64_t cores_in_groups(const char *root, const quota_files *files, char *group) {
    for (int64_t least = INT_MAX;;) {
        char folder[PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s/%s%s", root, files->mount, group) < PATH_MAX) {
            long quota = read_number(folder, files->quota, 0);
            long period = read_number(folder, files->period, files->period_index);
            if (quota > 0 && period > 0) least = min64(least, quota / period);
        }
        char *slash = strrchr(group, '/');
        if (!slash) return least;
        *slash = '\0';
    }
}

static const quota_files *files_of_controllers(char *controllers) {
    if (!*controllers) return &VERSION_2;
    while (controllers)
        if (strcmp(strsep(&controllers, ","), "cpu") == 0) return &VERSION_1;
    return NULL;
}

static int64_t cores_in_quota(const char *root) {
    int64_t least = INT_MAX;
    FILE *list = open_in(root, "proc/self/cgroup");
    if (!list) return least;
    for (char line[PATH_MAX]; fgets(line, sizeof line, list);) { /* number:controllers:group */
        line[strcspn(line, "\n")] = '\0';
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        const quota_files *files = rest ? files_of_controllers(controllers) : NULL;
        if (files) least = min64(least, cores_in_groups(root, files, rest));
    }
    fclose(list);
    return least;
}

int thread_count_under(const char *root) {
    return (int)max64(min64(allowed_cores(root), cores_in_quota(root)), 1);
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
