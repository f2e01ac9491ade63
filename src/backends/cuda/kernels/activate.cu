/* The activation of a feed-forward without a gate: from one product's floats to the next one's
 * operand. */
#include "backends/cuda/kernels/operand.cuh"

namespace {

constexpr int MOST_THREADS = 512;

__device__ __forceinline__ float activated(const cuda_inner &job, float x) {
    if (!job.is_relu_squared) return activate(job.activation, x, 1.0F);
    return x < 0.0F ? 0.0F : x * x; /* not fmaxf, which would hide NaN */
}

/* A block for each token, or for each slot of the experts' tiles. */
__global__ void __launch_bounds__(MOST_THREADS, 2)
    activate_kernel(const __grid_constant__ cuda_inner job) {
    begin_kernel();
    const cuda_operand &to = job.output;
    for (int task = blockIdx.x; task < to.rows / job.sharers; task += gridDim.x) {
        int first = job.slot_visits ? job.slot_visits[task] : task * job.sharers;
        if (first < 0) continue;
        const float *values = job.values + (size_t)first * to.width;
        /* Over all the sharers, which also bounds each of them. */
        float squares = 0.0F;
        for (int at = threadIdx.x; at < job.sharers * to.width; at += blockDim.x) {
            float x = activated(job, values[at]);
            squares += x * x;
        }
        squares = block_reduce(squares, add_values(), shared_memory<reduce_space>());
        float stretch = stretch_for(sqrtf(squares));
        for (int i = 0; i < job.sharers; i++, values += to.width) {
            int row = task * job.sharers + i;
            for (int column = threadIdx.x; column < to.width; column += blockDim.x)
                to.halves[half_index(to, row, column)] =
                    half_bits(activated(job, values[column]) * stretch);
            clear_padding(to, row, threadIdx.x, blockDim.x);
        }
        if (threadIdx.x == 0) leave_measures(to, task, make_float2(squares, squares), stretch);
    }
}

} // namespace

void cuda_activate(cuda_device *device, const cuda_inner *inner) {
    int tasks = inner->output.rows / inner->sharers;
    launch_tasks(device, "activating", activate_kernel, tasks, tasks,
                 threads_for(inner->sharers * inner->output.width, 4, MOST_THREADS),
                 sizeof(reduce_space), *inner);
}
