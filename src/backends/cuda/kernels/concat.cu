/* Rows side by side. */
#include "backends/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256, SPAN = 8 * THREADS;

__device__ __forceinline__ float read_column(const cuda_concat &job, size_t row, int column) {
    if (column < job.widths[0]) return job.parts[0][row * job.widths[0] + column];
    column -= job.widths[0];
    if (column < job.widths[1]) return job.parts[1][row * job.widths[1] + column];
    return job.parts[2][row * job.widths[2] + column - job.widths[1]];
}

/* The tasks are [row][span]. */
__global__ void __launch_bounds__(THREADS) concat_kernel(const __grid_constant__ cuda_concat job) {
    begin_kernel();
    int spans = pieces_in(job.width, SPAN);
    for (int task = blockIdx.x; task < job.count * spans; task += gridDim.x) {
        size_t row = task / spans;
        int first = task % spans * SPAN, end = lesser(first + SPAN, job.width);
        for (int column = first + threadIdx.x; column < end; column += THREADS)
            job.out[row * job.width + column] = read_column(job, row, column);
    }
}

} // namespace

void cuda_concatenate(cuda_device *device, const cuda_concat *concat) {
    launch_tasks(device, "joining rows", concat_kernel, concat->count,
                 concat->count * pieces_in(concat->width, SPAN), THREADS, 0, *concat);
}
