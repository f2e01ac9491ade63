/* Mamba-2's scan, token by token in floats, and then its gate and norm. */
#include "backends/cuda/kernels/recurrent.cuh"

namespace {

constexpr int WARPS = 8, MOST_THREADS = 512;

/* A warp's tasks are [sequence][head][columns]. */
__host__ __device__ inline int count_tasks(const cuda_scan &job) {
    return job.recurrence.sequence_count * job.heads * pieces_in(job.head_size, STEP_COLUMNS);
}

/* What a warp reads of one token. */
template <int Each> struct scan_token { float b[Each], c[Each], x[STEP_COLUMNS], dt; };

template <int Each> __device__ __forceinline__ void scan_columns(const cuda_scan &job, int task) {
    constexpr int TOKENS_AT_ONCE = 16 / Each; /* what the registers hold */
    int pieces = pieces_in(job.head_size, STEP_COLUMNS), lane = threadIdx.x % WARP;
    int head = task / pieces % job.heads, in_head = task % pieces * STEP_COLUMNS;
    int first = head * job.head_size + in_head, columns = job.head_size - in_head;
    int size = job.state_size, width = job.heads * job.head_size;
    int b_at = width + head / (job.heads / job.groups) * size;
    const cuda_sequence mine = job.recurrence.sequences[task / pieces / job.heads];
    float rate = job.decay_rates[head], step_bias = job.step_biases[head], skip = job.skips[head];
    auto state_of = [&](int id, int column) {
        return job.recurrence.states + ((size_t)id * width + first + column) * size;
    };

    float state[STEP_COLUMNS][Each];
#pragma unroll
    for (int k = 0; k < STEP_COLUMNS; k++)
        read_share(state_of(greater(mine.state_from, 0), k),
                   mine.state_from >= 0 && k < columns ? size : 0, state[k]);
    for (int start = 0; start < mine.row_count; start += TOKENS_AT_ONCE) {
        scan_token<Each> tokens[TOKENS_AT_ONCE];
#pragma unroll
        for (int t = 0; t < TOKENS_AT_ONCE; t++) {
            size_t row = mine.first_row + lesser(start + t, mine.row_count - 1);
            const float *xbc = job.xbc + row * (width + 2 * job.groups * size);
            read_share(xbc + b_at, size, tokens[t].b);
            read_share(xbc + b_at + job.groups * size, size, tokens[t].c);
#pragma unroll
            for (int k = 0; k < STEP_COLUMNS; k++)
                tokens[t].x[k] = k < columns ? xbc[first + k] : 0.0F;
            tokens[t].dt = job.dt[row * job.heads + head];
        }
#pragma unroll
        for (int t = 0; t < TOKENS_AT_ONCE; t++) {
            if (start + t >= mine.row_count) break;
            const scan_token<Each> &token = tokens[t];
            float step = softplus(token.dt + step_bias), decay = expf(rate * step);
            float terms[STEP_COLUMNS];
#pragma unroll
            for (int k = 0; k < STEP_COLUMNS; k++) {
                terms[k] = lane == 0 ? skip * token.x[k] : 0.0F;
#pragma unroll
                for (int i = 0; i < Each; i++) {
                    state[k][i] = fmaf(state[k][i], decay, token.b[i] * (step * token.x[k]));
                    terms[k] = fmaf(state[k][i], token.c[i], terms[k]);
                }
            }
            float y = add_each_column(terms);
            if (lane < lesser(columns, STEP_COLUMNS))
                job.out[(size_t)(mine.first_row + start + t) * width + first + lane] = y;
        }
    }
#pragma unroll
    for (int k = 0; k < STEP_COLUMNS; k++)
#pragma unroll
        for (int i = 0; i < Each; i++)
            if (k < columns && i * WARP + lane < size)
                state_of(mine.state_to, k)[i * WARP + lane] = state[k][i];
}

template <int StateSize>
__global__ void __launch_bounds__(WARPS *WARP, 2)
    scan_kernel(const __grid_constant__ cuda_scan job) {
    begin_kernel();
    for (int task = blockIdx.x * WARPS + threadIdx.x / WARP; task < count_tasks(job);
         task += gridDim.x * WARPS)
        scan_columns<StateSize / WARP>(job, task);
}

/* In place. The tasks are [row][group]. */
__global__ void __launch_bounds__(MOST_THREADS, 2)
    gated_norm_kernel(const __grid_constant__ cuda_scan job) {
    begin_kernel();
    int size = job.norm_group, groups = job.heads * job.head_size / size;
    for (int task = blockIdx.x; task < job.recurrence.row_count * groups; task += gridDim.x) {
        float *y = job.out + (size_t)task * size, squares = 0.0F;
        const float *z = job.z + (size_t)task * size, *gains = job.gains + task % groups * size;
        for (int i = threadIdx.x; i < size; i += blockDim.x) {
            float gated = y[i] * z[i] * sigmoid(z[i]);
            y[i] = gated;
            squares += gated * gated;
        }
        squares = block_reduce(squares, add_values(), shared_memory<reduce_space>());
        float factor = 1.0F / sqrtf(squares / (float)size + job.epsilon);
        for (int i = threadIdx.x; i < size; i += blockDim.x) y[i] *= factor * gains[i];
    }
}

} // namespace

void cuda_run_scan(cuda_device *device, const cuda_scan *scan) {
    int rows = scan->recurrence.row_count;
    auto kernel = scan->state_size <= 128 ? scan_kernel<128> : scan_kernel<CUDA_MAX_KEY_SIZE>;
    launch_tasks(device, "scanning", kernel, rows, pieces_in(count_tasks(*scan), WARPS),
                 WARPS * WARP, 0, *scan);
    launch_tasks(device, "normalising a scan", gated_norm_kernel, rows,
                 rows * (scan->heads * scan->head_size / scan->norm_group),
                 threads_for(scan->norm_group, 4, MOST_THREADS), sizeof(reduce_space), *scan);
}
