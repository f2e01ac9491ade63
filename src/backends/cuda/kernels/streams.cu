/* Work on rows that hold several residual streams. plan.h says what each kind computes. */
#include "backends/cuda/kernels/common.cuh"

namespace {

constexpr int MOST_THREADS = 512, MIX_THREADS = 256;

__device__ __forceinline__ float logistic(float x) { return 1.0F / (1.0F + expf(-x)); }

__device__ __forceinline__ float dot_in_block(const float *a, const float *b, int size) {
    float sum = 0.0F;
    for (int i = threadIdx.x; i < size; i += blockDim.x) sum += a[i] * b[i];
    return block_reduce(sum, add_values(), shared_memory<reduce_space>());
}

/* `stream` counts through all rows. */
__device__ __forceinline__ void work_on_stream(const cuda_streams &job, size_t stream) {
    size_t at = stream * job.size, row_start = stream / job.streams * job.size;
    const float *x = job.inputs[0] + at;
    float *out = job.out + at;
    if (job.work == CUDA_STREAMS_NORM) {
        float factor = 1.0F / sqrtf(dot_in_block(x, x, job.size) / (float)job.size + job.epsilon);
        const float *gains = job.gains + stream % job.streams * job.size;
        for (int i = threadIdx.x; i < job.size; i += blockDim.x) out[i] = x[i] * factor * gains[i];
    } else if (job.work == CUDA_STREAMS_ADD) {
        float share = 2.0F * logistic(job.inputs[2][stream] / (float)job.streams);
        for (int i = threadIdx.x; i < job.size; i += blockDim.x)
            out[i] = x[i] + share * job.inputs[1][row_start + i];
    } else {
        float score = dot_in_block(x, job.inputs[1] + at, job.size) / sqrtf((float)job.size);
        float root = sqrtf(fmaxf(fabsf(score), 1e-6F));
        float share = logistic(score > 0.0F ? root : score < 0.0F ? -root : score);
        for (int i = threadIdx.x; i < job.size; i += blockDim.x)
            out[i] = share * job.inputs[2][row_start + i];
    }
}

/* The tasks are [row][stream]. */
__global__ void __launch_bounds__(MOST_THREADS, 2)
    streams_kernel(const __grid_constant__ cuda_streams job) {
    begin_kernel();
    for (int task = blockIdx.x; task < job.count * job.streams; task += gridDim.x)
        work_on_stream(job, task);
}

/* The tasks are [row][run of columns]. */
__global__ void __launch_bounds__(MIX_THREADS)
    mix_streams_kernel(const __grid_constant__ cuda_streams job) {
    begin_kernel();
    int runs = pieces_in(job.size, MIX_THREADS);
    for (int task = blockIdx.x; task < job.count * runs; task += gridDim.x) {
        size_t row = task / runs;
        int column = task % runs * MIX_THREADS + threadIdx.x;
        if (column >= job.size) continue;
        float sum = 0.0F;
        for (int stream = 0; stream < job.streams; stream++) {
            size_t at = (row * job.streams + stream) * job.size + column;
            sum += logistic(job.inputs[1][at]) * job.inputs[0][at];
        }
        job.out[row * job.size + column] = sum / (float)job.streams;
    }
}

} // namespace

void cuda_work_on_streams(cuda_device *device, const cuda_streams *job) {
    if (job->work == CUDA_STREAMS_MIX)
        launch_tasks(device, "mixing streams", mix_streams_kernel, job->count,
                     job->count * pieces_in(job->size, MIX_THREADS), MIX_THREADS, 0, *job);
    else
        launch_tasks(device, "working on streams", streams_kernel, job->count,
                     job->count * job->streams, threads_for(job->size, 4, MOST_THREADS),
                     sizeof(reduce_space), *job);
}
