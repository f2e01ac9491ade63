/* The ops that need no matrix and no other row. */
#include "backends/cuda/common.cuh"

namespace {

constexpr int MOST_THREADS = 1024, ROTATE_THREADS = 256;

__device__ __forceinline__ float read_view(const cuda_view &view, size_t row, int column) {
    if (view.order) column = view.order[column];
    return view.values[row * view.stride + column / view.count * view.period + column % view.count];
}

__device__ __forceinline__ float read_source(const cuda_rowwise &job, size_t row, int column) {
    if (!job.shares) return read_view(job.source, job.pick ? job.pick[row] : row, column);
    const float *shares = job.shares + row * job.mixed;
    const float *values = job.source.values + row * job.mixed * job.width + column;
    float sum = 0.0F;
#pragma unroll 4
    for (int i = 0; i < job.mixed; i++) sum += shares[i] * values[(size_t)i * job.width];
    return sum;
}

/* The columns that one block takes: a norm needs its whole group. */
__host__ __device__ inline int span_of(const cuda_rowwise &job) {
    return job.gains ? job.group : lesser(job.width, MOST_THREADS);
}

/* The grid is [row][span]. */
__global__ void __launch_bounds__(MOST_THREADS)
    rowwise_kernel(const __grid_constant__ cuda_rowwise job) {
    begin_kernel();
    size_t row = blockIdx.x;
    int first = blockIdx.y * span_of(job), end = lesser(first + span_of(job), job.width);
    float *out = job.out + row * job.width, norm_factor = 0.0F;
    if (job.gains) {
        /* Each thread parks its columns in the output, and reads back only those. */
        float squares = 0.0F;
        for (int column = first + threadIdx.x; column < end; column += blockDim.x) {
            float x = read_source(job, row, column);
            out[column] = x;
            squares += x * x;
        }
        squares = block_reduce(squares, add_values(), shared_memory<reduce_space>());
        norm_factor = 1.0F / sqrtf(squares / (float)job.group + job.epsilon);
    }
    for (int column = first + threadIdx.x; column < end; column += blockDim.x) {
        float x = job.gains ? out[column] * norm_factor * job.gains[column - first]
                            : read_source(job, row, column);
        if (job.gate.values) x = activate(job.activation, read_view(job.gate, row, column), x);
        if (job.addend) x += job.addend[row * job.width + column];
        if (job.scales) x *= job.factor;
        if (job.cap != 0.0F) x = job.cap * tanhf(x / job.cap);
        out[column] = x;
    }
}

/* A thread for each column. */
__global__ void rotate_kernel(const __grid_constant__ cuda_rotation job) {
    begin_kernel();
    int column = blockIdx.y * ROTATE_THREADS + threadIdx.x, in_head = column % job.head_size;
    if (column >= job.width) return;
    const cuda_turn &turn = job.turn;
    size_t at = (size_t)blockIdx.x * job.width + column;
    float x = job.values[at];
    if (in_head < 2 * turn.pairs) {
        int pair = turn.adjacent_pairs ? in_head / 2 : in_head % turn.pairs;
        int gap = turn.adjacent_pairs ? 1 : turn.pairs;
        float partner = in_head / gap % 2 ? job.values[at - gap] : -job.values[at + gap];
        int position = job.rows[blockIdx.x].position;
        float sine, cosine;
        sincosf((float)position * turn.frequencies[pair], &sine, &cosine);
        x = (x * cosine + partner * sine) * turn.magnitude;
    }
    job.out[at] = x;
}

} // namespace

void cuda_run_rowwise(cuda_device *device, const cuda_rowwise *rowwise) {
    /* A few rows wait on latency, and so get every thread that can help. */
    int span = span_of(*rowwise), columns_each = rowwise->count <= CUDA_DOT_TOKENS ? 1 : 4;
    int threads = lesser(pieces_in(span, columns_each * WARP) * WARP, MOST_THREADS);
    launch(device, "working on rows", rowwise_kernel,
           dim3(rowwise->count, pieces_in(rowwise->width, span)), threads, sizeof(reduce_space),
           *rowwise);
}

void cuda_rotate(cuda_device *device, const cuda_rotation *rotation) {
    launch(device, "rotating", rotate_kernel,
           dim3(rotation->count, pieces_in(rotation->width, ROTATE_THREADS)), ROTATE_THREADS, 0,
           *rotation);
}
