#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/common.h"
#include "base/mapped_file.h"
#include "base/system_files.h"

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

void region_trim(void *region, size_t bytes, size_t kept) {
    size_t start = (size_t)round_up((int64_t)kept, (int64_t)page_bytes());
    if (start >= bytes) return;
#ifdef __APPLE__ /* where that advice frees nothing */
    mmap((uint8_t *)region + start, bytes - start, PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
#else
    madvise((uint8_t *)region + start, bytes - start, MADV_DONTNEED);
#endif
}

void region_release_file_pages(const void *bytes, size_t length) {
    if (!length || !mapped_file_holds(bytes, length)) return;
    size_t into_page = (uintptr_t)bytes % page_bytes();
    madvise((uint8_t *)bytes - into_page, length + into_page, MADV_DONTNEED);
}

void region_request_file_pages(const void *bytes, size_t length) {
    size_t into_page = (uintptr_t)bytes % page_bytes();
    madvise((uint8_t *)bytes - into_page, length + into_page, MADV_WILLNEED);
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

uint64_t memory_in_use(void) {
    task_vm_info_data_t facts;
    mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
    kern_return_t result = task_info(mach_task_self(), TASK_VM_INFO, (task_info_t)&facts, &count);
    return result == KERN_SUCCESS ? facts.phys_footprint : 0;
}
#else
uint64_t memory_in_use(void) {
    int64_t resident = system_file_number("/proc/self", "statm", "", 1);
    int64_t of_files = system_file_number("/proc/self", "statm", "", 2);
    return (uint64_t)max64(resident - of_files, 0) * page_bytes();
}

/* Cached file pages count as used, but the kernel gives them up on demand. */
static int64_t room_in_group(const char *folder, bool is_version_2) {
    static const struct {
        const char *limit, *usage, *caches[2];
    } versions[] = {
        {"memory.limit_in_bytes",
         "memory.usage_in_bytes",
         {"total_active_file ", "total_inactive_file "}},
        {"memory.max", "memory.current", {"active_file ", "inactive_file "}},
    };
    int64_t limit = system_file_number(folder, versions[is_version_2].limit, "", 0);
    if (limit < 0) return INT64_MAX;
    int64_t held = system_file_number(folder, versions[is_version_2].usage, "", 0);
    for (int i = 0; i < 2; i++)
        held -= max64(
            system_file_number(folder, "memory.stat", versions[is_version_2].caches[i], 0), 0);
    return max64(limit - max64(held, 0), 0);
}

uint64_t memory_available(void) {
    int64_t kilobytes = system_file_number("/proc", "meminfo", "MemAvailable:", 0);
    int64_t available =
        kilobytes >= 0 ? kilobytes * 1024 : sysconf(_SC_PHYS_PAGES) * (int64_t)page_bytes();
    return (uint64_t)min64(available, control_groups_least("", "memory", room_in_group));
}
#endif
