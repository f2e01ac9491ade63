/* How many threads are worth starting here. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/common.h"
#include "base/thread_pool.h"

#ifdef __linux__
/* The first two numbers in a system file; zero for any that is not there. */
static void read_numbers(const char *path, long numbers[2]) {
    char line[64] = "";
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(line, sizeof line, file)) line[0] = '\0';
        fclose(file);
    }
    char *rest;
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

/* Two threads on one core share its vector units, so a core counts once. */
static int allowed_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char path[96];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        long siblings[2] = {cpu};
        if (access(path, R_OK) == 0) read_numbers(path, siblings);
        CPU_SET(siblings[0], &cores);
    }
    return CPU_COUNT(&cores);
}

int thread_count_default(void) {
    int64_t count = allowed_cores();
    long quota[2]; /* microseconds allowed, in each period of so many */
    read_numbers("/sys/fs/cgroup/cpu.max", quota);
    if (quota[0] > 0 && quota[1] > 0) count = min64(count, quota[0] / quota[1]);
    return (int)max64(count, 1);
}
#else
int thread_count_default(void) { return (int)max64(sysconf(_SC_NPROCESSORS_ONLN), 1); }
#endif
