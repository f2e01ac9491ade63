/* Device and pinned memory. Each allocation ends at a page that cannot be touched, and starts out
 * holding NaN. */
#include <instructions.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <utility>

#include "shim.h"

namespace {

constexpr size_t ALIGNMENT = 256, POISONED_BYTES = 4 << 20;

struct allocation {
    unsigned char *pages;
    size_t page_bytes, bytes;
    bool is_uploaded_to;
    bool is_open; /* to the kernel that is running */
};

/* Allocations begin as private mappings of this. A page that is never touched then costs nothing,
 * to fill or at each change of protection. */
int file_of_nan() {
    static const int file = [] {
        std::vector<unsigned char> bytes(POISONED_BYTES, SHIM_UNSET);
        int made = memfd_create("NaN", MFD_CLOEXEC);
        if (write(made, bytes.data(), bytes.size()) != (ssize_t)bytes.size())
            shim_fault("no memory for the NaN that allocations start as");
        return made;
    }();
    return file;
}

struct heap {
    std::map<uintptr_t, allocation> allocations; /* by the address handed out */
    size_t used;

    cudaError_t allocate(void **memory, size_t bytes, int protection) {
        size_t page = getpagesize(), page_bytes = (bytes + page - 1) / page * page;
        void *mapped = mmap(nullptr, page_bytes + page, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
        auto *pages = static_cast<unsigned char *>(mapped);
        if (bytes && mmap(pages, std::min(page_bytes, POISONED_BYTES), PROT_NONE,
                          MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_of_nan(), 0) == MAP_FAILED)
            shim_fault("no memory for the NaN that allocations start as");
        mprotect(pages, page_bytes, protection);
        *memory = pages + (page_bytes - bytes) / ALIGNMENT * ALIGNMENT;
        allocations[(uintptr_t)*memory] = {pages, page_bytes, bytes, false, true};
        used += bytes;
        return cudaSuccess;
    }

    cudaError_t release(void *memory, const char *call) {
        shim_finish_all_streams(call);
        auto found = allocations.find((uintptr_t)memory);
        if (found == allocations.end())
            shim_fault("%s of %p, which is not its to free", call, memory);
        munmap(found->second.pages, found->second.page_bytes + getpagesize());
        used -= found->second.bytes;
        allocations.erase(found);
        return cudaSuccess;
    }

    bool holds(const void *address, size_t bytes) const {
        auto after = allocations.upper_bound((uintptr_t)address);
        if (after == allocations.begin()) return false;
        const auto &[start, found] = *--after;
        return (uintptr_t)address + bytes <= start + found.bytes;
    }
};

heap device, pinned;

size_t device_bytes() { return shim_setting("LATHE_SHIM_MEGABYTES", 4000) * 1000000; }

} // namespace

bool shim_is_device(const void *address, size_t bytes) { return device.holds(address, bytes); }
bool shim_is_pinned(const void *address, size_t bytes) { return pinned.holds(address, bytes); }

void shim_open_device_memory(bool open) {
    for (const auto &[start, found] : device.allocations)
        mprotect(found.pages, found.page_bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void shim_guard_device_memory() {
    for (auto &[start, found] : device.allocations) {
        mprotect(found.pages, found.page_bytes, found.is_uploaded_to ? PROT_READ : PROT_NONE);
        found.is_open = false;
    }
}

void shim_note_upload(const void *address) {
    std::prev(device.allocations.upper_bound((uintptr_t)address))->second.is_uploaded_to = true;
}

void is_settled(const void *address) {
    allocation &found = std::prev(device.allocations.upper_bound((uintptr_t)address))->second;
    if (!std::exchange(found.is_open, true))
        mprotect(found.pages, found.page_bytes, PROT_READ | PROT_WRITE);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    shim_lock lock;
    *total = device_bytes();
    *available = *total - std::min(*total, device.used);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    shim_lock lock;
    shim_finish_all_streams("cudaMalloc");
    if (device.used + bytes > device_bytes()) return cudaErrorMemoryAllocation;
    return device.allocate(memory, bytes, PROT_NONE);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    shim_lock lock;
    shim_finish_all_streams("cudaMallocHost");
    if (pinned.used + bytes >
        (size_t)shim_setting("LATHE_SHIM_PINNED_MEGABYTES", 1 << 20) * 1000000)
        return cudaErrorMemoryAllocation;
    return pinned.allocate(memory, bytes, PROT_READ | PROT_WRITE);
}

cudaError_t cudaFree(void *memory) {
    shim_lock lock;
    return device.release(memory, "cudaFree");
}

cudaError_t cudaFreeHost(void *memory) {
    shim_lock lock;
    return pinned.release(memory, "cudaFreeHost");
}
