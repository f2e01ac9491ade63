/* The ops that need no matrix and no other row, on rows of any shape. lines.cu is quicker. */
#include "backends/cuda/kernels/operand.cuh"

namespace {

constexpr int MOST_THREADS = 512, ROTATE_THREADS = 256, SPAN = 4 * MOST_THREADS;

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
    return job.gains ? job.group : lesser(job.width, SPAN);
}

__device__ __forceinline__ void do_span(const cuda_rowwise &job, size_t row, int first) {
    int end = lesser(first + span_of(job), job.width);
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

/* The tasks are [row][span]. */
__global__ void __launch_bounds__(MOST_THREADS, 2)
    rowwise_kernel(const __grid_constant__ cuda_rowwise job) {
    begin_kernel();
    int spans = pieces_in(job.width, span_of(job));
    for (int task = blockIdx.x; task < job.count * spans; task += gridDim.x)
        do_span(job, task / spans, task % spans * span_of(job));
}

/* For the logits, whose rows are too wide for lines.cu. */
__global__ void __launch_bounds__(MOST_THREADS, 2)
    cap_kernel(const __grid_constant__ cuda_rowwise job) {
    begin_kernel();
    auto capped = [&](float x) { return job.cap * tanhf(x * job.factor / job.cap); };
    size_t quads = (size_t)job.count * job.width / 4;
#pragma unroll 2
    for (size_t i = blockIdx.x * MOST_THREADS + threadIdx.x; i < quads;
         i += gridDim.x * MOST_THREADS) {
        float4 x = reinterpret_cast<const float4 *>(job.source.values)[i];
        reinterpret_cast<float4 *>(job.out)[i] =
            make_float4(capped(x.x), capped(x.y), capped(x.z), capped(x.w));
    }
}

bool only_caps(const cuda_rowwise &r) {
    return r.cap != 0.0F && !r.pick && !r.shares && !r.gains && !r.gate.values && !r.addend &&
           !r.source.order && r.source.stride == r.width && r.source.count == r.width &&
           r.width % 4 == 0;
}

struct stage_job {
    const float *values;
    cuda_operand to;
};

/* A block for each row. */
__global__ void __launch_bounds__(MOST_THREADS, 2)
    stage_kernel(const __grid_constant__ stage_job job) {
    begin_kernel();
    const cuda_operand &to = job.to;
    reduce_space &space = shared_memory<reduce_space>();
    for (int row = blockIdx.x; row < to.rows; row += gridDim.x) {
        const float *values = job.values + (size_t)row * to.width;
        auto gained = [&](int column) {
            return values[column] * (to.gains ? to.gains[column] : 1.0F);
        };
        float2 squares = {};
        for (int column = threadIdx.x; column < to.width; column += blockDim.x)
            squares.x += values[column] * values[column],
                squares.y += gained(column) * gained(column);
        squares.x = block_reduce(squares.x, add_values(), space);
        squares.y = block_reduce(squares.y, add_values(), space);
        float stretch = stretch_for(sqrtf(squares.y));
        for (int column = threadIdx.x; column < to.width; column += blockDim.x)
            to.halves[half_index(to, row, column)] = half_bits(gained(column) * stretch);
        clear_padding(to, row, threadIdx.x, blockDim.x);
        if (threadIdx.x == 0) leave_measures(to, row, squares, stretch);
    }
}

/* A thread for each column. */
__global__ void rotate_kernel(const __grid_constant__ cuda_rotation job) {
    begin_kernel();
    const cuda_turn &turn = job.turn;
    for (int row = blockIdx.x; row < job.count; row += gridDim.x)
        for (int column = threadIdx.x; column < job.width; column += ROTATE_THREADS) {
            size_t at = (size_t)row * job.width + column;
            int in_head = column % job.head_size;
            float x = job.values[at];
            if (in_head < 2 * turn.pairs) {
                int pair = turn.adjacent_pairs ? in_head / 2 : in_head % turn.pairs;
                int gap = turn.adjacent_pairs ? 1 : turn.pairs;
                float partner = in_head / gap % 2 ? job.values[at - gap] : -job.values[at + gap];
                float sine, cosine;
                const cuda_row &place = job.rows[row];
                const float *frequencies = turn.long_frequencies && place.is_long
                                               ? turn.long_frequencies
                                               : turn.frequencies;
                sincosf((float)(place.position + job.shift) * frequencies[pair], &sine, &cosine);
                x = (x * cosine + partner * sine) * turn.magnitude;
            }
            job.out[at] = x;
        }
}

void stage_plainly(cuda_device *device, const float *values, const cuda_operand &operand) {
    launch_tasks(device, "staging an operand", stage_kernel, operand.rows, operand.rows,
                 threads_for(operand.width, 4, MOST_THREADS), sizeof(reduce_space),
                 stage_job{values, operand});
}

} // namespace

void cuda_run_rowwise(cuda_device *device, const cuda_rowwise *rowwise) {
    if (cuda_run_in_lines(device, rowwise)) return;
    int span = span_of(*rowwise);
    if (only_caps(*rowwise))
        launch_tasks(device, "capping", cap_kernel, rowwise->count,
                     rowwise->count * pieces_in(rowwise->width, SPAN), MOST_THREADS, 0, *rowwise);
    else if (rowwise->out)
        launch_tasks(device, "working on rows", rowwise_kernel, rowwise->count,
                     rowwise->count * pieces_in(rowwise->width, span),
                     threads_for(span, rowwise->count <= CUDA_FEW_ROWS ? 1 : 4, MOST_THREADS),
                     sizeof(reduce_space), *rowwise);
    for (int i = 0; i < rowwise->operand_count; i++)
        stage_plainly(device, rowwise->out ? rowwise->out : rowwise->source.values,
                      rowwise->operands[i]);
}

void cuda_stage(cuda_device *device, const float *values, const cuda_operand *operand) {
    cuda_rowwise copy = {};
    copy.source = {values, operand->width, operand->width, operand->width, nullptr};
    copy.width = operand->width, copy.count = operand->rows;
    copy.operands[copy.operand_count++] = *operand;
    cuda_run_rowwise(device, &copy);
}

void cuda_rotate(cuda_device *device, const cuda_rotation *rotation) {
    launch_tasks(device, "rotating", rotate_kernel, rotation->count, rotation->count,
                 ROTATE_THREADS, 0, *rotation);
}
