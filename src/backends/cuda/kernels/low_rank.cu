/* Adapters' products, in plain floats. A token's sums have one order, whatever else is in the step.
 */
#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/mma.cuh"
#include "backends/cuda/low_rank.h"

namespace {

constexpr int THREADS = 256;

/* The inverse of cuda_output_of, for side 0. */
__device__ __forceinline__ float &output_at(const cuda_outputs &o, size_t token, int column) {
    if (!o.is_by_strip) return o.values[token * o.stride + column];
    int strip = column / CUDA_SIDE, g = column % CUDA_SIDE;
    if (column / CUDA_SLICE < o.count / CUDA_SLICE) {
        strip = column / CUDA_SLICE * (CUDA_SLICE / CUDA_SIDE) + column % CUDA_CHUNK / 2;
        g = column % CUDA_SLICE / CUDA_CHUNK * 2 + column % 2;
    }
    return o.values[token * o.stride + strip * CUDA_STRIP + g];
}

/* `index` counts through the tokens of all the runs. Sets the step's row of that one. */
__device__ __forceinline__ const cuda_adapted_run &find_run(const cuda_low_rank &job, int index,
                                                            size_t &token) {
    int run = 0;
    for (; index >= job.runs[run].count; run++) index -= job.runs[run].count;
    token = job.runs[run].first + index;
    return job.runs[run];
}

/* The tasks are [token][row of A]. */
__global__ void __launch_bounds__(THREADS)
    shrink_kernel(const __grid_constant__ cuda_low_rank job) {
    begin_kernel();
    size_t stride = pieces_in(job.columns, CUDA_LOW_RANK_COLUMNS) * CUDA_LOW_RANK_COLUMNS;
    for (int task = blockIdx.x; task < job.tokens * job.most_rank; task += gridDim.x) {
        size_t token;
        const cuda_adapted_run &run = find_run(job, task / job.most_rank, token);
        int k = task % job.most_rank;
        if (k >= run.rank) continue;
        float sum = 0.0F, squares = 0.0F;
        for (int column = threadIdx.x; column < job.columns; column += blockDim.x) {
            float x = job.x[token * job.columns + column];
            squares += x * x;
            if (job.gains) x *= job.gains[column];
            sum += x * __half2float(__ushort_as_half(run.a[k * stride + column]));
        }
        sum = block_reduce(sum, add_values(), shared_memory<reduce_space>());
        if (job.gains) {
            squares = block_reduce(squares, add_values(), shared_memory<reduce_space>());
            sum /= sqrtf(squares / job.columns + job.epsilon);
        }
        if (threadIdx.x == 0) job.shrunk[task] = sum * run.scale;
    }
}

/* The tasks are [token][span of outputs]. */
__global__ void __launch_bounds__(THREADS)
    expand_kernel(const __grid_constant__ cuda_low_rank job) {
    begin_kernel();
    int spans = pieces_in(job.out.count, THREADS);
    for (int task = blockIdx.x; task < job.tokens * spans; task += gridDim.x) {
        size_t token;
        const cuda_adapted_run &run = find_run(job, task / spans, token);
        int row = task % spans * THREADS + threadIdx.x;
        if (row >= job.out.count) continue;
        const float *shrunk = job.shrunk + task / spans * job.most_rank;
        const uint16_t *b =
            run.b + (size_t)(row - row % CUDA_LOW_RANK_TILE) * run.rank + row % CUDA_LOW_RANK_TILE;
        float sum = 0.0F;
        for (int k = 0; k < run.rank; k++)
            sum += shrunk[k] * __half2float(__ushort_as_half(b[k * CUDA_LOW_RANK_TILE]));
        output_at(job.out, token, row) += sum;
    }
}

__device__ __forceinline__ float biased(const cuda_outputs &o, size_t token, int column) {
    return output_at(o, token, column) + (o.biases ? o.biases[column] : 0.0F);
}

/* The tasks are [token][span of columns]. */
__global__ void __launch_bounds__(THREADS) gating_kernel(const __grid_constant__ cuda_gating job) {
    begin_kernel();
    int width = job.gates.count, spans = pieces_in(width, THREADS);
    for (int task = blockIdx.x; task < job.tokens * spans; task += gridDim.x) {
        size_t token = task / spans;
        int column = task % spans * THREADS + threadIdx.x;
        if (column >= width) continue;
        float gate = biased(job.gates, token, column);
        float up = job.ups.values ? biased(job.ups, token, column) : 1.0F;
        float squared = gate < 0.0F ? 0.0F : gate * gate;
        job.out[token * width + column] =
            job.is_relu_squared ? squared : activate(job.activation, gate, up);
    }
}

} // namespace

void cuda_add_low_rank(cuda_device *device, const cuda_low_rank *job) {
    launch_tasks(device, "multiplying by an adapter", shrink_kernel, job->tokens,
                 job->tokens * job->most_rank, threads_for(job->columns, 8, THREADS),
                 sizeof(reduce_space), *job);
    launch_tasks(device, "adding an adapter", expand_kernel, job->tokens,
                 job->tokens * pieces_in(job->out.count, THREADS), THREADS, 0, *job);
}

void cuda_gate(cuda_device *device, const cuda_gating *job) {
    launch_tasks(device, "gating", gating_kernel, job->tokens,
                 job->tokens * pieces_in(job->gates.count, THREADS), THREADS, 0, *job);
}
