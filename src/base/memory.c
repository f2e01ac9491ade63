#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/common.h"
#include "base/mapped_file.h"

enum { HUGE_PAGE_BYTES = 2 << 20 };

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* An empty region still takes a page, so that NULL always means failure. */
static size_t whole_pages(size_t bytes) {
    return (size_t)round_up(max64((int64_t)bytes, 1), (int64_t)page_bytes());
}

void *region_reserve(size_t bytes, bool huge) {
    if (bytes > SIZE_MAX / 4) return NULL;
    size_t length = whole_pages(bytes);
    size_t slack = huge ? HUGE_PAGE_BYTES : 0;
    uint8_t *mapping = mmap(NULL, length + slack, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    size_t skipped = huge ? -(uintptr_t)mapping % HUGE_PAGE_BYTES : 0;
    uint8_t *region = mapping + skipped;
    if (skipped) munmap(mapping, skipped);
    if (slack) munmap(region + length, slack - skipped);
#ifdef MADV_HUGEPAGE
    /* Where huge pages are the default, one touch of a sparse region would commit 2 MB. */
    madvise(region, length, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    return region;
}

void region_free(void *region, size_t bytes) {
    if (region) munmap(region, whole_pages(bytes));
}

void region_release_file_pages(const void *bytes, size_t length) {
    if (!length || !mapped_file_holds(bytes, length)) return;
    size_t into_page = (uintptr_t)bytes % page_bytes();
    madvise((uint8_t *)bytes - into_page, length + into_page, MADV_DONTNEED);
}

#ifdef __APPLE__
#include <mach/mach.h>

/* All but what Activity Monitor calls used: programs' own, wired and compressed pages. */
uint64_t memory_available(void) {
    uint64_t total = (uint64_t)sysconf(_SC_PHYS_PAGES) * page_bytes();
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    mach_port_t host = mach_host_self();
    kern_return_t result = host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages, &count);
    mach_port_deallocate(mach_task_self(), host);
    if (result != KERN_SUCCESS) return total;
    uint64_t used = ((uint64_t)pages.internal_page_count + pages.wire_count +
                     pages.compressor_page_count - pages.purgeable_count) *
                    vm_kernel_page_size;
    return used < total ? total - used : 0;
}
#else
/* The number after `label` at the start of a line of a kernel's status file. */
static bool read_counter(const char *folder, const char *name, const char *label, uint64_t *value) {
    char line[4096];
    if (snprintf(line, sizeof line, "%s/%s", folder, name) >= (int)sizeof line) return false;
    FILE *file = fopen(line, "re");
    if (!file) return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        char *digits = line + strlen(label);
        char *end;
        uint64_t number = strtoull(digits, &end, 10);
        found = end != digits; /* "max" is no limit */
        if (found) *value = number;
    }
    fclose(file);
    return found;
}

/* The files of one version of Linux's control groups. */
typedef struct group_files {
    const char *root;
    const char *controller; /* as /proc/self/cgroup spells it */
    const char *limit, *usage, *active_cache, *inactive_cache;
} group_files;

static const group_files group_versions[] = {
    {"/sys/fs/cgroup", "::", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {"/sys/fs/cgroup/memory", ":memory:", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

/* Cached file pages count as used, but the kernel gives them up on demand. */
static uint64_t room_in_group(const group_files *files, const char *folder) {
    uint64_t limit, usage = 0, active = 0, inactive = 0;
    if (!read_counter(folder, files->limit, "", &limit)) return UINT64_MAX;
    read_counter(folder, files->usage, "", &usage);
    read_counter(folder, "memory.stat", files->active_cache, &active);
    read_counter(folder, "memory.stat", files->inactive_cache, &inactive);
    uint64_t held = usage > active + inactive ? usage - active - inactive : 0;
    return limit > held ? limit - held : 0;
}

/* A limit may be set on this process's group or on any group above it. */
static uint64_t room_in_groups(const group_files *files) {
    char folder[4096], line[2048];
    snprintf(folder, sizeof folder, "%s", files->root);
    FILE *list = fopen("/proc/self/cgroup", "re");
    if (!list) return UINT64_MAX;
    while (fgets(line, sizeof line, list)) {
        line[strcspn(line, "\n")] = '\0';
        const char *found = strstr(line, files->controller);
        if (found)
            snprintf(folder, sizeof folder, "%s%s", files->root, found + strlen(files->controller));
    }
    fclose(list);
    uint64_t least = UINT64_MAX;
    for (;;) {
        uint64_t room = room_in_group(files, folder);
        if (room < least) least = room;
        char *slash = strrchr(folder + strlen(files->root), '/');
        if (!slash) return least;
        *slash = '\0';
    }
}

uint64_t memory_available(void) {
    uint64_t kilobytes;
    uint64_t available = read_counter("/proc", "meminfo", "MemAvailable:", &kilobytes)
                             ? kilobytes * 1024
                             : (uint64_t)sysconf(_SC_PHYS_PAGES) * page_bytes();
    for (size_t i = 0; i < COUNT_OF(group_versions); i++) {
        uint64_t room = room_in_groups(&group_versions[i]);
        if (room < available) available = room;
    }
    return available;
}
#endif
