/* Device and pinned memory. Each allocation ends at a page that cannot be touched, and starts out
 * holding NaN. */
#include <cuda.h>
#include <instructions.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <string>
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

/* Some may be reported free and yet be refused, as when another program has just taken it. */
bool has_room_for(size_t bytes) {
    return device.used + bytes + shim_setting("LATHE_SHIM_HIDDEN_MEGABYTES", 0) * 1000000 <=
           device_bytes();
}

/* Addresses whose memory is mapped from their start on. The allocation at that start covers the
 * part that may be accessed. */
struct reservation {
    size_t bytes;
    std::vector<size_t> ends; /* of its mappings */

    size_t mapped() const { return ends.empty() ? 0 : ends.back(); }
};
std::map<uintptr_t, reservation> reservations;

struct physical_memory {
    size_t bytes;
    bool is_mapped;
};

thread_local bool has_context;

std::pair<const uintptr_t, reservation> &reservation_of(CUdeviceptr address, size_t bytes,
                                                        const char *call) {
    if (!has_context) shim_fault("%s on a thread with no context", call);
    if (!bytes || (address | bytes) % getpagesize()) shim_fault("%s of part of a page", call);
    auto found = reservations.upper_bound(address);
    if (found == reservations.begin() || address + bytes > (--found)->first + found->second.bytes)
        shim_fault("%s outside a reservation", call);
    return *found;
}

void set_accessible(uintptr_t start, size_t bytes) {
    allocation &whole = device.allocations.at(start);
    whole.page_bytes = whole.bytes = bytes;
}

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
    if (!has_room_for(bytes)) return cudaErrorMemoryAllocation;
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

/* ---- The driver's virtual memory ---- */

CUresult cuDeviceGet(CUdevice *gpu, int ordinal) {
    *gpu = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice) {
    *value = 1;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
    *bytes = getpagesize();
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
    shim_lock lock;
    void *pages = mmap(nullptr, bytes + getpagesize(), PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (uintptr_t)pages;
    reservations[*address] = {bytes, {}};
    device.allocations[*address] = {static_cast<unsigned char *>(pages), 0, 0, false, true};
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    shim_lock lock;
    const reservation &found = reservation_of(address, bytes, "cuMemAddressFree").second;
    if (found.bytes != bytes || found.mapped())
        shim_fault("cuMemAddressFree of part of a reservation, or of one that is mapped");
    munmap((void *)address, bytes + getpagesize());
    reservations.erase(address);
    device.allocations.erase(address);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *, unsigned long long) {
    shim_lock lock;
    if (!has_room_for(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    device.used += bytes;
    *handle = (uintptr_t) new physical_memory{bytes, false};
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    shim_lock lock;
    auto *memory = (physical_memory *)handle;
    if (!memory->is_mapped) device.used -= memory->bytes;
    delete memory;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
    shim_lock lock;
    auto &[start, found] = reservation_of(address, bytes, "cuMemMap");
    auto *memory = (physical_memory *)handle;
    if (address != start + found.mapped() || offset || bytes != memory->bytes)
        shim_fault("cuMemMap of part of some memory, or not just after what is mapped");
    memory->is_mapped = true;
    found.ends.push_back(found.mapped() + bytes);
    mmap((void *)address, std::min(bytes, POISONED_BYTES), PROT_NONE,
         MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_of_nan(), 0);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *, size_t) {
    shim_lock lock;
    auto &[start, found] = reservation_of(address, bytes, "cuMemSetAccess");
    if (address + bytes != start + found.mapped()) shim_fault("cuMemSetAccess beside the mapping");
    set_accessible(start, found.mapped());
    return CUDA_SUCCESS;
}

/* It does not wait for queued work, which crashes if it still needs the memory. */
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    shim_lock lock;
    auto &[start, found] = reservation_of(address, bytes, "cuMemUnmap");
    bool is_last = address + bytes == start + found.mapped();
    if (is_last) found.ends.pop_back();
    if (!is_last || address != start + found.mapped())
        shim_fault("cuMemUnmap of anything but the whole of the last mapping");
    mmap((void *)address, bytes, PROT_NONE, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS | MAP_NORESERVE,
         -1, 0);
    set_accessible(start, found.mapped());
    device.used -= bytes;
    return CUDA_SUCCESS;
}

cudaError_t cudaSetDevice(int) {
    has_context = true;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long) {
#define ENTRY(call) \
    { #call, (void *)(call) }
    const std::map<std::string, void *> entries = {ENTRY(cuDeviceGet),
                                                   ENTRY(cuDeviceGetAttribute),
                                                   ENTRY(cuMemGetAllocationGranularity),
                                                   ENTRY(cuMemAddressReserve),
                                                   ENTRY(cuMemAddressFree),
                                                   ENTRY(cuMemCreate),
                                                   ENTRY(cuMemRelease),
                                                   ENTRY(cuMemMap),
                                                   ENTRY(cuMemSetAccess),
                                                   ENTRY(cuMemUnmap)};
    *function = entries.at(name);
    return cudaSuccess;
}
