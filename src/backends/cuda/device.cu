#include "backends/cuda/device.h"

#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>

extern "C" {
#include "base/error.h"
}

/* Makes a runtime call unless an earlier one failed. */
#define ATTEMPT(device, task, call)             \
    do {                                        \
        if ((device)->failure == cudaSuccess) { \
            (device)->failure = (call);         \
            (device)->failed_task = (task);     \
        }                                       \
    } while (0)

/* The same for work that no kernel may overlap. */
#define QUEUE(device, task, call)         \
    do {                                  \
        ATTEMPT(device, task, call);      \
        (device)->follows_kernel = false; \
    } while (0)

enum { OLDEST_CAPABILITY = 75, PORTABLE_CAPABILITY = 80, HOPPER_CAPABILITY = 90 };

static std::atomic<bool> avoids_hopper;

/* Never run. The driver says which of the built architectures it would take it from. */
static __global__ void probe_kernel(int) {}

/* Of a block, on the GPUs of that capability that have the least. */
static int32_t shared_limit_of(int32_t capability) {
    return (capability < 80 ? 64 : capability < 90 ? 99 : 227) * 1024;
}

static lathe_status lower_capability(cuda_device *device, lathe_error *error) {
    const char *asked = getenv("LATHE_CUDA_CAPABILITY");
    if (!asked || !*asked) return LATHE_OK;
    char *end;
    long capability = strtol(asked, &end, 10);
    if (*end || capability < OLDEST_CAPABILITY)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "LATHE_CUDA_CAPABILITY is \"%s\", but takes a number from 75 up, such as 86",
                    asked);
    if (capability < device->capability) device->capability = (int32_t)capability;
    return LATHE_OK;
}

static lathe_status choose_features(cuda_device *device, const cudaDeviceProp &properties,
                                    lathe_error *error) {
    TRY(lower_capability(device, error));
    int32_t own = device->capability;
    device->prefers_half_sums = own == 75 || own == 86 || own == 89 || own / 10 == 12;
    /* Code that the driver compiled from an older architecture's lacks the newer instructions,
     * among them the wait that makes overlapping safe. */
    cudaFuncAttributes built;
    ATTEMPT(device, "loading its kernels", cudaFuncGetAttributes(&built, probe_kernel));
    TRY(cuda_status(device, error));
    if (built.ptxVersion < device->capability) device->capability = built.ptxVersion;
    if (device->capability == HOPPER_CAPABILITY && avoids_hopper)
        device->capability = PORTABLE_CAPABILITY;
    device->shared_limit = shared_limit_of(device->capability);
    if (properties.sharedMemPerBlockOptin < (size_t)device->shared_limit)
        device->shared_limit = (int32_t)properties.sharedMemPerBlockOptin;
    device->is_hopper = device->capability == HOPPER_CAPABILITY && properties.major == 9;
    device->overlaps =
        device->capability >= HOPPER_CAPABILITY && !cuda_is_switched_off("LATHE_CUDA_OVERLAP");
    device->pairs_kernels = device->overlaps && device->is_hopper;
    device->tuning = getenv("LATHE_CUDA_TUNE");
    return LATHE_OK;
}

void cuda_avoid_hopper(void) { avoids_hopper = true; }

bool cuda_is_switched_off(const char *variable) {
    const char *value = getenv(variable);
    return value && strcmp(value, "0") == 0;
}

int32_t cuda_tuned(const cuda_device *device, const char *name, int32_t otherwise) {
    size_t length = strlen(name);
    for (const char *at = device->tuning; at; at = strchr(at, ',')) {
        at += *at == ',';
        if (strncmp(at, name, length) == 0 && at[length] == '=') return atoi(at + length + 1);
    }
    return otherwise;
}

lathe_status cuda_find_gpu(lathe_error *error) {
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return FAIL(error, LATHE_ERROR_NOT_FOUND,
                    "no NVIDIA driver was found: install one, or use --device cpu");
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorInsufficientDriver)
        return FAIL(error, LATHE_ERROR_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d, but lathe was built with CUDA %d.%d: "
                    "update the driver, or build with an older toolkit",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                    CUDART_VERSION % 1000 / 10);
    if (result == cudaErrorNoDevice || result == cudaErrorStubLibrary)
        return FAIL(error, LATHE_ERROR_NOT_FOUND,
                    "the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, or "
                    "use --device cpu");
    if (result != cudaSuccess)
        return FAIL(error, LATHE_ERROR_DEVICE, "CUDA did not start: %s (error %d)",
                    cudaGetErrorString(result), (int)result);
    return LATHE_OK;
}

lathe_status cuda_open(cuda_device *device, lathe_error *error) {
    cudaDeviceProp properties;
    ATTEMPT(device, "asking about the GPU", cudaGetDeviceProperties(&properties, 0));
    TRY(cuda_status(device, error));
    snprintf(device->name, sizeof device->name, "%.63s", properties.name);
    device->multiprocessors = properties.multiProcessorCount;
    device->capability = properties.major * 10 + properties.minor;
    if (device->capability < OLDEST_CAPABILITY)
        return FAIL(error, LATHE_ERROR_DEVICE,
                    "%s has compute capability %d.%d, and lathe needs 7.5 or later: use --device "
                    "cpu",
                    device->name, properties.major, properties.minor);
    TRY(choose_features(device, properties, error));
    ATTEMPT(device, "starting", cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking));
    ATTEMPT(device, "starting", cudaEventCreateWithFlags(&device->mark, cudaEventDisableTiming));
    cuda_transfer_open(device, &device->aside);
    return cuda_status(device, error);
}

void cuda_close(cuda_device *device) {
    cuda_transfer_close(&device->aside);
    if (device->stream) cudaStreamDestroy(device->stream);
    if (device->mark) cudaEventDestroy(device->mark);
}

lathe_status cuda_status(const cuda_device *device, lathe_error *error) {
    cudaError_t failure = (cudaError_t)device->failure;
    if (failure == cudaSuccess) return LATHE_OK;
    bool wrong_build =
        failure == cudaErrorNoKernelImageForDevice || failure == cudaErrorUnsupportedPtxVersion;
    return FAIL(error,
                failure == cudaErrorMemoryAllocation ? LATHE_ERROR_MEMORY : LATHE_ERROR_DEVICE,
                "CUDA failed while %s: %s (error %d)%s", device->failed_task,
                cudaGetErrorString(failure), device->failure,
                wrong_build ? ": build for this GPU with `make cuda CUDA_ARCH=native`" : "");
}

lathe_status cuda_wait(cuda_device *device, lathe_error *error) {
    /* Even after a failure, so that no copy is still writing to the caller's memory. */
    cudaError_t result = cudaStreamSynchronize(device->stream);
    ATTEMPT(device, "running queued work", result);
    return cuda_status(device, error);
}

void cuda_mark(cuda_device *device) {
    QUEUE(device, "marking its work", cudaEventRecord(device->mark, device->stream));
}

lathe_status cuda_wait_for_mark(cuda_device *device, lathe_error *error) {
    ATTEMPT(device, "running queued work", cudaEventSynchronize(device->mark));
    return device->failure ? cuda_wait(device, error) : LATHE_OK;
}

uint64_t cuda_free_bytes(cuda_device *device) {
    size_t available = 0, total = 0;
    ATTEMPT(device, "measuring its memory", cudaMemGetInfo(&available, &total));
    return available;
}

uint64_t cuda_spare_memory(void) {
    cuda_device unopened = {};
    return cuda_find_gpu(NULL) == LATHE_OK ? cuda_free_bytes(&unopened) : 0;
}

void *cuda_allocate(cuda_device *device, size_t bytes) {
    void *memory = NULL;
    ATTEMPT(device, "allocating GPU memory", cudaMalloc(&memory, bytes));
    return device->failure ? NULL : memory;
}

void cuda_release(void *memory) {
    if (memory) cudaFree(memory);
}

void *cuda_allocate_pinned(cuda_device *device, size_t bytes) {
    void *memory = NULL;
    ATTEMPT(device, "allocating pinned host memory", cudaMallocHost(&memory, bytes));
    return device->failure ? NULL : memory;
}

void *cuda_try_pinning(cuda_device *device, size_t bytes) {
    void *memory = NULL;
    return !device->failure && cudaMallocHost(&memory, bytes) == cudaSuccess ? memory : NULL;
}

void cuda_release_pinned(void *memory) {
    if (memory) cudaFreeHost(memory);
}

void cuda_upload(cuda_device *device, void *to, const void *from, size_t bytes) {
    QUEUE(device, "copying to the GPU",
          cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, device->stream));
}

void cuda_upload_aside(cuda_device *device, void *to, const void *from, size_t bytes) {
    ATTEMPT(device, "copying to the GPU",
            cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, device->aside.stream));
    cuda_transfer_await(device, &device->aside);
}

void cuda_download(cuda_device *device, void *to, const void *from, size_t bytes) {
    QUEUE(device, "copying from the GPU",
          cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, device->stream));
}

void cuda_copy(cuda_device *device, void *to, const void *from, size_t bytes) {
    QUEUE(device, "copying within the GPU",
          cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, device->stream));
}

void cuda_clear(cuda_device *device, void *memory, size_t bytes) {
    QUEUE(device, "clearing GPU memory", cudaMemsetAsync(memory, 0, bytes, device->stream));
}

void cuda_transfer_open(cuda_device *device, cuda_transfer *transfer) {
    ATTEMPT(device, "starting",
            cudaStreamCreateWithFlags(&transfer->stream, cudaStreamNonBlocking));
    ATTEMPT(device, "starting", cudaEventCreateWithFlags(&transfer->event, cudaEventDisableTiming));
}

void cuda_transfer_close(cuda_transfer *transfer) {
    if (transfer->stream) cudaStreamSynchronize(transfer->stream);
    if (transfer->stream) cudaStreamDestroy(transfer->stream);
    if (transfer->event) cudaEventDestroy(transfer->event);
}

static void order_streams(cuda_device *device, cudaStream_t earlier, cudaStream_t later,
                          cudaEvent_t event) {
    QUEUE(device, "ordering a copy", cudaEventRecord(event, earlier));
    QUEUE(device, "ordering a copy", cudaStreamWaitEvent(later, event));
}

void cuda_transfer_start(cuda_device *device, cuda_transfer *transfer, void *to, const void *from,
                         size_t bytes) {
    order_streams(device, device->stream, transfer->stream, transfer->event);
    ATTEMPT(device, "bringing weights to the GPU",
            cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, transfer->stream));
}

void cuda_transfer_await(cuda_device *device, cuda_transfer *transfer) {
    order_streams(device, transfer->stream, device->stream, transfer->event);
}

void cuda_record_begin(cuda_device *device) {
    /* Thread-local, so that other threads may load and free their own models meanwhile. */
    QUEUE(device, "recording a graph",
          cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal));
}

cuda_graph *cuda_record_end(cuda_device *device) {
    cudaGraph_t recording = NULL;
    cudaGraphExec_t graph = NULL;
    /* The stream must leave capture mode even if a launch failed. */
    cudaError_t result = cudaStreamEndCapture(device->stream, &recording);
    /* Another thread that waits for the whole GPU does this, and the launches after it fail too.
     * A fault of their own comes back when they are run directly. */
    if (result == cudaErrorStreamCaptureInvalidated) {
        device->failure = cudaSuccess;
        device->follows_kernel = false;
        return NULL;
    }
    QUEUE(device, "recording a graph", result);
    if (!device->failure) result = cudaGraphInstantiateWithFlags(&graph, recording, 0);
    if (recording) cudaGraphDestroy(recording);
    if (result == cudaErrorMemoryAllocation) return NULL;
    ATTEMPT(device, "building a graph", result);
    return device->failure ? NULL : graph;
}

void cuda_replay(cuda_device *device, cuda_graph *graph) {
    QUEUE(device, "replaying a graph", cudaGraphLaunch(graph, device->stream));
}

void cuda_graph_free(cuda_graph *graph) {
    if (graph) cudaGraphExecDestroy(graph);
}
