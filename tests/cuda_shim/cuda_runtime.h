/* Stands in for the toolkit's header, so that g++ can build the CUDA sources and run them on the
 * host. It has only what they use, and is stricter than a GPU wherever it can be: docs/cuda.md
 * lists its checks. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <functional>

#define CUDART_VERSION 13000
#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

/* Prints the message and aborts: the CUDA sources broke a rule. */
[[noreturn]] void shim_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* ---- Vectors ---- */

template <class T> struct alignas(4 * sizeof(T)) shim_vector4 { T x, y, z, w; };
using uint4 = shim_vector4<unsigned>;
using int4 = shim_vector4<int>;
using float4 = shim_vector4<float>;
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(8) float2 {
    float x, y;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

/* ---- Device functions ---- */

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From> To shim_bits_as(From from) {
    To to = {};
    memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

/* These switch to other threads until all have arrived. */
int __syncthreads_count(int predicate);
void __syncwarp();
uint64_t shim_read_lane(unsigned mask, uint64_t value, int lane);
unsigned __ballot_sync(unsigned mask, int predicate);

inline void __syncthreads() { __syncthreads_count(0); }
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) > 0; }
template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    return shim_bits_as<T>(shim_read_lane(mask, shim_bits_as<uint64_t>(value), lane));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int lane_xor) {
    if ((unsigned)lane_xor >= 32) shim_fault("a shuffle with a lane outside the warp");
    return __shfl_sync(mask, value, threadIdx.x ^ lane_xor);
}

/* Nothing else runs meanwhile, so a thread may poll only for what an earlier kernel wrote. */
void __nanosleep(unsigned nanoseconds);

void cudaGridDependencySynchronize();
inline void cudaTriggerProgrammaticLaunchCompletion() {}

inline void __threadfence() {}
inline int atomicAdd(int *address, int value) { return (*address += value) - value; }
inline void atomicMax(unsigned *address, unsigned value) {
    if (value > *address) *address = value;
}
inline unsigned atomicOr(unsigned *address, unsigned bits) {
    unsigned old = *address;
    *address = old | bits;
    return old;
}
inline unsigned atomicInc(unsigned *address, unsigned limit) {
    unsigned old = *address;
    *address = old >= limit ? 0 : old + 1;
    return old;
}

template <class T> T __ldg(const T *address) { return *address; }
template <class T> T __ldcg(const T *address) { return *address; }

inline unsigned __float_as_uint(float value) { return shim_bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return shim_bits_as<float>(bits); }
inline int __float2int_rn(float value) { return value == value ? (int)lrintf(value) : 0; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

/* Inlined, so that constant selectors fold away. */
__attribute__((always_inline)) inline unsigned __byte_perm(unsigned low, unsigned high,
                                                           unsigned selectors) {
    /* The instruction gives a selector's fourth bit a meaning that the function does not have. */
    if (selectors & 0x8888) shim_fault("a byte selector above 7");
    uint64_t bytes = (uint64_t)high << 32 | low;
    return (bytes >> 8 * (selectors & 7) & 0xff) | (bytes >> 8 * (selectors >> 4 & 7) & 0xff) << 8 |
           (bytes >> 8 * (selectors >> 8 & 7) & 0xff) << 16 |
           (bytes >> 8 * (selectors >> 12 & 7) & 0xff) << 24;
}

/* Macros, because some C libraries declare these names. */
#define __expf(x) expf(x)
#define __sinf(x) sinf(x)
#define __logf(x) logf(x)
#define __cosf(x) cosf(x)
#define rsqrtf(x) (1.0F / sqrtf(x))
/* A GPU multiplies by the reciprocal, and flushes a subnormal one to zero. */
inline float __fdividef(float x, float y) { return x * (fabsf(y) > 0x1p126F ? 0.0F : 1.0F / y); }

/* ---- The runtime ---- */

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorMemoryAllocation = 2,
    cudaErrorStubLibrary = 34,
    cudaErrorInsufficientDriver = 35,
    cudaErrorNoDevice = 100,
    cudaErrorNoKernelImageForDevice = 209,
    cudaErrorUnsupportedPtxVersion = 222,
    cudaErrorIllegalAddress = 700,
    cudaErrorStreamCaptureInvalidated = 901,
    cudaErrorUnknown = 999,
};
enum cudaMemcpyKind {
    cudaMemcpyHostToDevice = 1,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeThreadLocal = 1 };
constexpr unsigned cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2;

using cudaStream_t = struct CUstream_st *;
using cudaEvent_t = struct CUevent_st *;
using cudaGraph_t = struct CUgraph_st *;
using cudaGraphExec_t = struct CUgraphExec_st *;

struct cudaDeviceProp {
    char name[256];
    int major, minor, multiProcessorCount;
    size_t sharedMemPerBlockOptin;
};

struct cudaFuncAttributes {
    int ptxVersion;
};
enum cudaFuncAttribute {
    cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
    cudaFuncAttributePreferredSharedMemoryCarveout,
};

enum cudaLaunchAttributeID {
    cudaLaunchAttributeClusterDimension = 4,
    cudaLaunchAttributeProgrammaticStreamSerialization = 6
};
struct cudaLaunchAttribute {
    cudaLaunchAttributeID id;
    struct {
        int programmaticStreamSerializationAllowed;
        struct {
            unsigned x, y, z;
        } clusterDim;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaDriverGetVersion(int *version);
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaSetDevice(int device);
constexpr unsigned long long cudaEnableDefault = 0;
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags);
cudaError_t cudaMemGetInfo(size_t *available, size_t *total);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaMallocHost(void **memory, size_t bytes);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph);

int shim_built_capability();
cudaError_t shim_set_attribute(const void *kernel, cudaFuncAttribute attribute, int value);
cudaError_t shim_launch(const cudaLaunchConfig_t &config, const void *kernel,
                        std::function<void()> thread, const void *arguments, size_t bytes);

template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *out, Kernel *) {
    out->ptxVersion = shim_built_capability();
    return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute attribute, int value) {
    return shim_set_attribute((const void *)kernel, attribute, value);
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Arguments),
                               Arguments arguments) {
    static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters");
    /* Leftovers in padding could pass for host pointers. They are cleared in a copy, because
     * GCC 12 clears the wrong bytes of an array of padded structs. */
    Arguments checked = arguments;
    __builtin_clear_padding(&checked);
    return shim_launch(
        *config, (const void *)kernel, [=] { kernel(arguments); }, &checked, sizeof checked);
}
