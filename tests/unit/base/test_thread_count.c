/* The default number of threads, within an affinity mask and a container's quota. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/common.h"
#include "base/thread_pool.h"

#ifdef __linux__
static void default_count_respects_affinity(void **state) {
    (void)state;
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_in_range(thread_count_default(), 1, CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(thread_count_default(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
}

typedef struct system_file {
    const char *name, *text;
} system_file;

static void write_under(const char *root, system_file file) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, file.name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *out = fopen(path, "we");
    assert_non_null(out);
    fputs(file.text, out);
    fclose(out);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int count_and_remove(const char *root) {
    int count = thread_count_under(root);
    assert_int_equal(nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
    return count;
}

static int allowed_processors(cpu_set_t *allowed) {
    assert_int_equal(sched_getaffinity(0, sizeof *allowed, allowed), 0);
    if (CPU_COUNT(allowed) > 1) return CPU_COUNT(allowed);
    print_message("on one processor, every count is 1\n");
    skip();
    return 1;
}

static void threads_of_one_core_count_once(void **state) {
    (void)state;
    cpu_set_t allowed;
    allowed_processors(&allowed);
    char root[] = "/tmp/lathe-system-XXXXXX", name[96];
    assert_non_null(mkdtemp(root));
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        if (CPU_ISSET(cpu, &allowed)) write_under(root, (system_file){name, "0-1023\n"});
    }
    assert_int_equal(count_and_remove(root), 1);
}

#define GROUPS "proc/self/cgroup"
#define V1 "sys/fs/cgroup/cpu/"
#define V2 "sys/fs/cgroup/"

static const struct {
    int cores;
    system_file files[4];
} QUOTAS[] = {
    {CPU_SETSIZE, {{GROUPS, "0::/\n"}, {V2 "cpu.max", "max 100000\n"}}},
    {2, {{GROUPS, "0::/\n"}, {V2 "cpu.max", "100000 50000\n"}}},
    {1, {{GROUPS, "0::/\n"}, {V2 "cpu.max", "150000 100000\n"}}},
    {1, {{GROUPS, "0::/\n"}, {V2 "cpu.max", "20000 100000\n"}}},
    /* A service, and then the slice above it. */
    {1, {{GROUPS, "0::/a.slice/b:c\n"}, {V2 "a.slice/b:c/cpu.max", "100000 100000\n"}}},
    {1,
     {{GROUPS, "0::/a.slice/b\n"},
      {V2 "a.slice/b/cpu.max", "800000 100000\n"},
      {V2 "a.slice/cpu.max", "100000 100000\n"}}},
    {CPU_SETSIZE,
     {{GROUPS, "1:cpu:/\n0::/\n"},
      {V1 "cpu.cfs_quota_us", "-1\n"},
      {V1 "cpu.cfs_period_us", "100000\n"}}},
    /* Docker names the host's group, and mounts it as the top one. */
    {1,
     {{GROUPS, "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n"},
      {V1 "cpu.cfs_quota_us", "100000\n"},
      {V1 "cpu.cfs_period_us", "100000\n"}}},
    {1,
     {{GROUPS, "4:cpuacct,cpu:/job\n3:cpuset:/\n"},
      {V1 "job/cpu.cfs_quota_us", "100000\n"},
      {V1 "job/cpu.cfs_period_us", "100000\n"}}},
    {CPU_SETSIZE,
     {{GROUPS, "3:cpuset:/job\n2:cpuacct:/job\n1:cpu:/\n"},
      {V1 "job/cpu.cfs_quota_us", "100000\n"},
      {V1 "job/cpu.cfs_period_us", "100000\n"}}},
};

static void default_count_respects_quotas(void **state) {
    (void)state;
    cpu_set_t allowed;
    int processors = allowed_processors(&allowed);
    for (size_t i = 0; i < COUNT_OF(QUOTAS); i++) {
        char root[] = "/tmp/lathe-system-XXXXXX";
        assert_non_null(mkdtemp(root));
        for (const system_file *file = QUOTAS[i].files; file->name; file++)
            write_under(root, *file);
        int count = count_and_remove(root);
        if (count != min64(QUOTAS[i].cores, processors)) fail_msg("case %zu gives %d", i, count);
    }
}
#else
static void this_is_linux(void **state) {
    (void)state;
    print_message("only Linux has affinity masks and control groups\n");
    skip();
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
#ifdef __linux__
        cmocka_unit_test(default_count_respects_affinity),
        cmocka_unit_test(threads_of_one_core_count_once),
        cmocka_unit_test(default_count_respects_quotas),
#else
        cmocka_unit_test(this_is_linux),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
