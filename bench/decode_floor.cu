// How fast could one decode step be? Streams a model's weight bytes through a chain of
// dependent kernels, five a layer, with no dequantisation and no attention arithmetic.
// It bounds a design (kernels per layer, launch style); it is not an engine.
// Its first line is the bandwidth that check_gpu.py holds generation against.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call)                                                                \
    do {                                                                           \
        cudaError_t error = (call);                                                \
        if (error != cudaSuccess) {                                                \
            fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorString(error)); \
            exit(1);                                                               \
        }                                                                          \
    } while (0)

enum { THREADS = 512, LOADS = 8 };
enum Launch { PLAIN, OVERLAP, OVERLAP_PREFETCH };

__device__ void load(uint4 *to, const uint4 *weights, size_t first, size_t count) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        size_t at = first + (size_t)i * gridDim.x * THREADS;
        to[i] = at < count ? __ldcs(weights + at) : uint4{};
    }
}

__global__ void __launch_bounds__(THREADS, 2)
    stage(const uint4 *weights, size_t count, const int *in, int *out, Launch launch) {
    __shared__ int partial[THREADS / 32];
    size_t first = (size_t)blockIdx.x * THREADS + threadIdx.x;
    uint4 w[LOADS];
#if __CUDA_ARCH__ >= 900
    if (launch != PLAIN) cudaTriggerProgrammaticLaunchCompletion();
    if (launch == OVERLAP_PREFETCH) load(w, weights, first, count);
    if (launch != PLAIN) cudaGridDependencySynchronize();
#endif
    if (launch != OVERLAP_PREFETCH) load(w, weights, first, count);
    int x = __ldcg(in + threadIdx.x), sum = 0;
    for (;;) {
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            sum = __dp4a((int)(w[i].x ^ w[i].y), x, __dp4a((int)(w[i].z ^ w[i].w), x, sum));
        first += (size_t)LOADS * gridDim.x * THREADS;
        if (first >= count) break;
        load(w, weights, first, count);
    }
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x < 4) {
        int *p = partial + 4 * threadIdx.x;
        out[blockIdx.x * 4 + threadIdx.x] = p[0] + p[1] + p[2] + p[3];
    }
}

__global__ void scramble(unsigned *words, size_t count) {
    size_t step = (size_t)gridDim.x * blockDim.x;
    for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step)
        words[i] = (unsigned)(i * 0x9E3779B97F4A7C15ull >> 29);
}

static float median_ms(const std::vector<double> &stages, const uint4 *weights, int *activations,
                       int blocks, Launch launch) {
    cudaStream_t stream;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (size_t i = 0; i < stages.size(); i++) {
        cudaLaunchAttribute overlap = {};
        overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        overlap.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config = {dim3(blocks), dim3(THREADS), 0,
                                     stream,       &overlap,      launch != PLAIN};
        size_t count = (size_t)stages[i] / 512 * 32;
        CHECK(cudaLaunchKernelEx(&config, stage, weights, count, activations + i % 2 * 4096,
                                 activations + (i + 1) % 2 * 4096, launch));
        weights += count;
    }
    cudaGraph_t graph;
    cudaGraphExec_t step;
    cudaEvent_t begin, end;
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&step, graph));
    CHECK(cudaEventCreate(&begin));
    CHECK(cudaEventCreate(&end));
    std::vector<float> times(201);
    for (float &ms : times) {
        CHECK(cudaEventRecord(begin, stream));
        CHECK(cudaGraphLaunch(step, stream));
        CHECK(cudaEventRecord(end, stream));
        CHECK(cudaEventSynchronize(end));
        CHECK(cudaEventElapsedTime(&ms, begin, end));
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

int main() {
    struct Model {
        const char *name;
        int layers;
        double hidden, q, kv, ffn, vocab;
    };
    const Model models[] = {{"qwen2.5-1.5b", 28, 1536, 1536, 256, 8960, 151936},
                            {"llama3-8b", 32, 4096, 4096, 1024, 14336, 128256},
                            {"qwen3-30b-a3b", 48, 2048, 4096, 512, 8 * 768, 151936}};
    const double q4 = 144.0 / 256, q6 = 210.0 / 256, mixed = (q4 + q6) / 2;
    size_t available, total;
    CHECK(cudaMemGetInfo(&available, &total));
    const size_t pool = std::min<size_t>(6ull << 30, available / 4 * 3);
    cudaFuncAttributes built;
    CHECK(cudaFuncGetAttributes(&built, stage));
    uint4 *weights;
    int *activations, sms;
    CHECK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
    CHECK(cudaMalloc(&weights, pool));
    CHECK(cudaMalloc(&activations, 8192 * sizeof(int)));
    scramble<<<1024, 256>>>((unsigned *)weights, pool / 4);
    scramble<<<8, 256>>>((unsigned *)activations, 8192);
    CHECK(cudaDeviceSynchronize());
    printf("read bandwidth %.0f GB/s\n",
           pool / 1e6 / median_ms({(double)pool}, weights, activations, 2 * sms, PLAIN));
    for (const Model &m : models) {
        std::vector<double> stages;
        for (int i = 0; i < m.layers; i++)
            stages.insert(stages.end(), {m.hidden * ((m.q + m.kv) * q4 + m.kv * mixed),
                                         128 * m.kv * 4, m.q * m.hidden * q4,
                                         2 * m.hidden * m.ffn * q4, m.hidden * m.ffn * mixed});
        stages.push_back(m.vocab * m.hidden * q6);
        double bytes = 0;
        for (double b : stages) bytes += b;
        if (bytes > pool) continue;
        for (int per_sm : {1, 2}) {
            printf("%-14s %5.0f MB, %d block/SM, tok/s:", m.name, bytes / 1e6, per_sm);
            const char *names[] = {"graph", "+dependent launch", "+weight prefetch"};
            for (Launch launch : {PLAIN, OVERLAP, OVERLAP_PREFETCH})
                if (launch == PLAIN || built.ptxVersion >= 90)
                    printf("  %s %.0f", names[launch],
                           1e3 / median_ms(stages, weights, activations, per_sm * sms, launch));
            printf("\n");
        }
    }
}
