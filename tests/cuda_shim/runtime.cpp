/* The device, streams and graphs. Work runs as late as the runtime's rules allow, so host code that
 * does not wait for it, or reuses a pinned buffer too soon, gets wrong results. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "shim.h"

using work_list = std::vector<std::function<void()>>;

struct CUgraph_st {
    work_list work;
};
struct CUgraphExec_st {
    work_list work;
};
struct queued_work {
    uint64_t ticket; /* rises across all streams */
    std::function<void()> run;
};
struct CUstream_st {
    std::deque<queued_work> waiting;
    cudaGraph_t capture = nullptr;
    long long kernels = 0, overlapping = 0, replays = 0, early_waits = 0;
    cudaError_t failure = cudaSuccess;
};
struct CUevent_st {
    cudaStream_t stream; /* null until it is recorded */
    uint64_t ticket;     /* of the last work that it follows */
};

static std::mutex runtime_mutex;
static std::set<cudaStream_t> streams;
static std::map<const void *, size_t> allowed_shared; /* by kernel */
static uint64_t last_ticket;
static thread_local bool capturing;

shim_lock::shim_lock() { runtime_mutex.lock(); }
shim_lock::~shim_lock() { runtime_mutex.unlock(); }

void shim_fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("CUDA shim: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

long long shim_setting(const char *name, long long otherwise) {
    const char *text = getenv(name);
    return text ? atoll(text) : otherwise;
}

/* ---- The device ---- */

const char *cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorUnknown) return "unknown error";
    return error == cudaErrorMemoryAllocation ? "out of memory"
                                              : "an illegal memory access was encountered";
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = shim_setting("LATHE_SHIM_DRIVER", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (shim_setting("LATHE_SHIM_DRIVER", CUDART_VERSION) < CUDART_VERSION)
        return cudaErrorInsufficientDriver;
    *count = shim_setting("LATHE_SHIM_GPUS", 1);
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

int shim_gpu_capability() { return shim_setting("LATHE_SHIM_CAPABILITY", 90); }

int shim_built_capability() { return shim_setting("LATHE_SHIM_BUILT_FOR", shim_gpu_capability()); }

static size_t gpu_shared_limit() {
    int capability = shim_gpu_capability();
    return capability < 80 ? 64 * 1024 : capability == 90 ? SHIM_SHARED_LIMIT : 99 * 1024;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    int capability = shim_gpu_capability();
    *properties = {"host shim", capability / 10, capability % 10,
                   (int)shim_setting("LATHE_SHIM_MULTIPROCESSORS", 4), gpu_shared_limit()};
    return cudaSuccess;
}

/* ---- Streams ---- */

static void refuse_in_capture(const char *call) {
    if (capturing) shim_fault("%s while capturing a graph", call);
}

/* What LATHE_SHIM_REFUSE_GRAPHS makes of every recording. */
enum refusal { OUT_OF_MEMORY = 1, INVALIDATED };
static bool graphs_are(refusal r) { return shim_setting("LATHE_SHIM_REFUSE_GRAPHS", 0) == r; }

/* Device memory must be open. Work that waits for an event comes back here for another stream. */
static void run_until(cudaStream_t stream, uint64_t ticket) {
    while (!stream->waiting.empty() && stream->waiting.front().ticket <= ticket) {
        queued_work work = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        if (!stream->failure) work.run();
    }
}

static void finish(cudaStream_t stream, uint64_t ticket = UINT64_MAX) {
    if (stream->waiting.empty() || stream->waiting.front().ticket > ticket) return;
    shim_open_device_memory(true);
    run_until(stream, ticket);
    shim_open_device_memory(false);
}

void shim_finish_all_streams(const char *call) {
    refuse_in_capture(call);
    for (cudaStream_t stream : streams) finish(stream);
}

cudaError_t shim_enqueue(cudaStream_t stream, std::function<void()> work) {
    if (!streams.count(stream)) shim_fault("work for a stream that does not exist");
    if (stream->capture && graphs_are(INVALIDATED)) return cudaErrorStreamCaptureInvalidated;
    if (stream->capture)
        stream->capture->work.push_back(std::move(work));
    else
        stream->waiting.push_back({++last_ticket, std::move(work)});
    return stream->failure;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    shim_lock lock;
    streams.insert(*stream = new CUstream_st);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    shim_lock lock;
    finish(stream);
    if (shim_setting("LATHE_SHIM_COUNTS", 0))
        fprintf(
            stderr,
            "CUDA shim: %lld kernels, %lld overlapping, %lld replays, %lld waits with work left\n",
            stream->kernels, stream->overlapping, stream->replays, stream->early_waits);
    streams.erase(stream);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    shim_lock lock;
    refuse_in_capture("cudaStreamSynchronize");
    finish(stream);
    return stream->failure;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st{};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    shim_lock lock;
    refuse_in_capture("cudaEventRecord");
    *event = {stream, last_ticket};
    return stream->failure;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    shim_lock lock;
    refuse_in_capture("cudaEventSynchronize");
    cudaStream_t stream = event->stream;
    if (!streams.count(stream)) return cudaSuccess;
    finish(stream, event->ticket);
    stream->early_waits += !stream->waiting.empty();
    return stream->failure;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    shim_lock lock;
    refuse_in_capture("cudaStreamWaitEvent");
    return shim_enqueue(stream, [stream, record = *event] {
        if (!streams.count(record.stream)) return;
        run_until(record.stream, record.ticket);
        stream->failure = record.stream->failure;
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    shim_lock lock;
    if (shim_is_device(to, bytes) != (kind != cudaMemcpyDeviceToHost) ||
        shim_is_device(from, bytes) != (kind != cudaMemcpyHostToDevice))
        shim_fault("a copy of %zu bytes goes the wrong way, or leaves its allocation", bytes);
    bool pageable = kind != cudaMemcpyDeviceToDevice &&
                    !shim_is_pinned(kind == cudaMemcpyHostToDevice ? from : to, bytes);
    if (pageable) refuse_in_capture("a copy of pageable memory");
    if (kind == cudaMemcpyHostToDevice) shim_note_upload(to);
    shim_enqueue(stream, [=] { memcpy(to, from, bytes); });
    if (pageable && kind == cudaMemcpyDeviceToHost) finish(stream);
    return stream->failure;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    shim_lock lock;
    if (!shim_is_device(memory, bytes)) shim_fault("cudaMemsetAsync outside device memory");
    return shim_enqueue(stream, [=] { memset(memory, value, bytes); });
}

/* ---- Launches ---- */

/* Any word that points to mapped memory must point to the device's, or to pinned memory. */
static void check_pointers(const void *arguments, size_t bytes) {
    for (size_t at = 0; at + sizeof(uintptr_t) <= bytes; at += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, static_cast<const char *>(arguments) + at, sizeof word);
        /* Lower words are pairs of counts, which would hit the sanitizers' huge mappings. */
        if (word >> 45 == 0) continue;
        /* A count, before padding in which GCC left half of an old pointer. */
        if ((uint32_t)word <= UINT16_MAX) continue;
        if (shim_is_device((void *)word, 0) || shim_is_pinned((void *)word, 0)) continue;
        unsigned char resident;
        if (mincore((void *)(word - word % getpagesize()), 1, &resident) == 0)
            shim_fault("a kernel was given a host pointer, at byte %zu of its arguments", at);
    }
}

cudaError_t shim_set_attribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    shim_lock lock;
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) {
        if (value < -1 || value > 100) shim_fault("a carve-out of %d%%", value);
        return cudaSuccess;
    }
    if ((size_t)value > gpu_shared_limit())
        shim_fault("asking for %d bytes of shared memory", value);
    allowed_shared[kernel] = value;
    return cudaSuccess;
}

cudaError_t shim_launch(const cudaLaunchConfig_t &config, const void *kernel,
                        std::function<void()> thread, const void *arguments, size_t bytes) {
    shim_lock lock;
    dim3 grid = config.gridDim, block = config.blockDim;
    if (grid.x - 1 >= 0x7fffffffU || grid.y - 1 >= 65535 || grid.z - 1 >= 65535)
        shim_fault("a grid of %u x %u x %u blocks", grid.x, grid.y, grid.z);
    if (block.x - 1 >= SHIM_MAX_THREADS || block.x % 32 != 0 || block.y * block.z != 1)
        shim_fault("a block of %u x %u x %u threads", block.x, block.y, block.z);
    if (config.dynamicSmemBytes > std::max(SHIM_SHARED_UNASKED, allowed_shared[kernel]))
        shim_fault("a block with %zu bytes of shared memory", config.dynamicSmemBytes);
    shim_grid launched = {grid, block, config.dynamicSmemBytes, false, 1};
    for (const cudaLaunchAttribute *a = config.attrs; a < config.attrs + config.numAttrs; a++) {
        if (shim_built_capability() < 90)
            shim_fault("a cluster or an overlapping launch, of code that was built without them");
        launched.overlaps |= a->id == cudaLaunchAttributeProgrammaticStreamSerialization;
        if (a->id == cudaLaunchAttributeClusterDimension) launched.cluster = a->val.clusterDim.x;
    }
    if (launched.cluster > 2 || grid.x % launched.cluster)
        shim_fault("clusters of %u in a grid of %u", launched.cluster, grid.x);
    check_pointers(arguments, bytes);
    return shim_enqueue(config.stream, [=] {
        config.stream->kernels++;
        config.stream->overlapping += launched.overlaps;
        shim_run_grid(launched, thread);
    });
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    shim_lock lock;
    refuse_in_capture("cudaStreamBeginCapture");
    stream->capture = new CUgraph_st;
    capturing = true;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    shim_lock lock;
    *graph = std::exchange(stream->capture, nullptr);
    capturing = false;
    if (!*graph || !graphs_are(INVALIDATED)) return stream->failure;
    delete std::exchange(*graph, nullptr);
    return cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                          unsigned long long) {
    if (graphs_are(OUT_OF_MEMORY)) return cudaErrorMemoryAllocation;
    *out = new CUgraphExec_st{graph->work};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    shim_lock lock;
    refuse_in_capture("cudaGraphLaunch");
    stream->replays++;
    /* Two faults of a real GPU: one that it reports, and one that it does not. */
    if (stream->replays == shim_setting("LATHE_SHIM_FAIL_REPLAY", 0))
        shim_enqueue(stream, [=] { stream->failure = cudaErrorIllegalAddress; });
    if (stream->replays == shim_setting("LATHE_SHIM_SKIP_REPLAY", 0)) return cudaSuccess;
    for (const auto &work : graph->work) shim_enqueue(stream, work);
    return stream->failure;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    delete graph;
    return cudaSuccess;
}
