/* Only the driver's API has virtual memory. Its functions are found through the runtime, so that
 * the plug-in still loads on a machine with no driver. */
#include "backends/cuda/growing.h"

#include <cuda.h>
#include <cuda_runtime.h>

namespace {

constexpr int GPU = 0;
constexpr unsigned API_VERSION = 12000;

template <class Function> bool find(const char *name, Function *function) {
    void *found = nullptr;
#if CUDART_VERSION >= 12050
    cudaError_t result =
        cudaGetDriverEntryPointByVersion(name, &found, API_VERSION, cudaEnableDefault);
#else
    cudaError_t result = cudaGetDriverEntryPoint(name, &found, cudaEnableDefault);
#endif
    *function = reinterpret_cast<Function>(found);
    return result == cudaSuccess && found;
}

struct driver_calls {
    decltype(&cuDeviceGet) get_device;
    decltype(&cuDeviceGetAttribute) get_attribute;
    decltype(&cuMemGetAllocationGranularity) get_granularity;
    decltype(&cuMemAddressReserve) reserve;
    decltype(&cuMemAddressFree) unreserve;
    decltype(&cuMemCreate) create;
    decltype(&cuMemRelease) release;
    decltype(&cuMemMap) map;
    decltype(&cuMemUnmap) unmap;
    decltype(&cuMemSetAccess) set_access;
    bool is_whole;

    driver_calls() {
        is_whole = find("cuDeviceGet", &get_device) &&
                   find("cuDeviceGetAttribute", &get_attribute) &&
                   find("cuMemGetAllocationGranularity", &get_granularity) &&
                   find("cuMemAddressReserve", &reserve) && find("cuMemAddressFree", &unreserve) &&
                   find("cuMemCreate", &create) && find("cuMemRelease", &release) &&
                   find("cuMemMap", &map) && find("cuMemUnmap", &unmap) &&
                   find("cuMemSetAccess", &set_access);
    }
};

/* Unlike the runtime, the driver does not give a new thread a context by itself. */
const driver_calls &driver() {
    cudaSetDevice(GPU);
    static const driver_calls calls;
    return calls;
}

CUmemAllocationProp memory_on_gpu() {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = GPU;
    return properties;
}

} // namespace

size_t cuda_page_bytes(void) {
    const driver_calls &calls = driver();
    CUdevice gpu;
    int is_supported = 0;
    if (!calls.is_whole || calls.get_device(&gpu, GPU) != CUDA_SUCCESS) return 0;
    calls.get_attribute(&is_supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                        gpu);
    if (!is_supported) return 0;
    CUmemAllocationProp properties = memory_on_gpu();
    size_t bytes = 0;
    CUresult result =
        calls.get_granularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return result == CUDA_SUCCESS ? bytes : 0;
}

uint8_t *cuda_reserve_addresses(cuda_device *device, size_t bytes) {
    CUdeviceptr addresses = 0;
    if (device->failure) return nullptr;
    if (driver().reserve(&addresses, bytes, cuda_page_bytes(), 0, 0) == CUDA_SUCCESS)
        return reinterpret_cast<uint8_t *>(addresses);
    device->failure = cudaErrorMemoryAllocation;
    device->failed_task = "reserving addresses for the cache";
    return nullptr;
}

void cuda_release_addresses(uint8_t *addresses, size_t bytes) {
    if (addresses) driver().unreserve(reinterpret_cast<CUdeviceptr>(addresses), bytes);
}

bool cuda_map(uint8_t *at, size_t bytes) {
    const driver_calls &calls = driver();
    auto address = reinterpret_cast<CUdeviceptr>(at);
    CUmemAllocationProp properties = memory_on_gpu();
    CUmemGenericAllocationHandle memory;
    if (calls.create(&memory, bytes, &properties, 0) != CUDA_SUCCESS) return false;
    CUresult mapped = calls.map(address, bytes, 0, memory, 0);
    calls.release(memory); /* it lives on until it is unmapped */
    if (mapped != CUDA_SUCCESS) return false;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (calls.set_access(address, bytes, &access, 1) == CUDA_SUCCESS) return true;
    calls.unmap(address, bytes);
    return false;
}

void cuda_unmap(uint8_t *at, size_t bytes) {
    driver().unmap(reinterpret_cast<CUdeviceptr>(at), bytes);
}
