/* The ops that need no matrix and no other row, and the writing of their operands. */
#include "backends/cuda/mma.cuh"
#include "backends/cuda/operand.cuh"

namespace {

constexpr int MOST_THREADS = 512, ROTATE_THREADS = 256;
constexpr int BATCH = LOADS_IN_FLIGHT; /* columns that a thread has at once, a block apart */
constexpr int MOST_PARKED = 12000;     /* columns that fit in shared memory */

struct rowwise_shared {
    reduce_space space;
    float parked[MOST_PARKED];
};
static_assert(sizeof(rowwise_shared) <= SHARED_LIMIT, "");

struct batch {
    int first, end;

    __device__ int column(int i) const { return has(i) ? first + i * blockDim.x : first; }
    __device__ bool has(int i) const { return first + i * (int)blockDim.x < end; }

    __device__ __forceinline__ void read(const float *row, float (&out)[BATCH]) const {
#pragma unroll
        for (int i = 0; i < BATCH; i++) out[i] = row[column(i)];
    }

    __device__ __forceinline__ void read(const cuda_view &view, size_t row,
                                         float (&out)[BATCH]) const {
        const float *from = view.values + row * view.stride;
        if (view.count == view.period && !view.order) return read(from, out);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            unsigned at = view.order ? view.order[column(i)] : column(i);
            out[i] = from[at / view.count * view.period + at % view.count];
        }
    }
};

template <class Body> __device__ __forceinline__ void for_each_batch(int first, int end, Body body) {
#pragma unroll 1
    for (first += threadIdx.x; first < end; first += BATCH * blockDim.x) body(batch{first, end});
}

/* The whole block must call it. */
__device__ __forceinline__ void stage_row(const cuda_operand &to, int token, const float *row,
                                          reduce_space &space) {
    float2 squares = {};
    for_each_batch(0, to.width, [&](batch b) {
        float values[BATCH], gains[BATCH];
        b.read(row, values);
        b.read(to.gains ? to.gains : row, gains);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float x = b.has(i) ? values[i] : 0.0F, gained = to.gains ? x * gains[i] : x;
            squares = make_float2(squares.x + x * x, squares.y + gained * gained);
        }
    });
    squares = block_reduce_pair(squares, space);
    float stretch = stretch_for(sqrtf(squares.y));
    for (int line = threadIdx.x; line < slices_of(to) * SLICE_LINES; line += blockDim.x) {
        float values[LINE], gains[LINE];
#pragma unroll
        for (int i = 0; i < LINE; i++) {
            int column = lesser(column_in(to, line, i / 2) + i % 2, to.width - 1);
            values[i] = row[column], gains[i] = (to.gains ? to.gains : row)[column];
        }
#pragma unroll
        for (int i = 0; i < LINE; i++) {
            float value = values[i] * (to.gains ? gains[i] : 1.0F) * stretch;
            values[i] = column_in(to, line, i / 2) + i % 2 < to.width ? value : 0.0F;
        }
        reinterpret_cast<uint4 *>(to.halves)[line_index(to, token, line)] = pack_halves(values);
    }
    if (threadIdx.x > 0) return;
    to.factors[token] = inverse_of(stretch);
    *squares_of(to, token) = make_float2(squares.x, squares.y * stretch * stretch);
}

__device__ __forceinline__ void read_source(const cuda_rowwise &job, size_t row, batch b,
                                            float (&out)[BATCH]) {
    if (!job.shares) return b.read(job.source, job.pick ? job.pick[row] : row, out);
#pragma unroll
    for (int i = 0; i < BATCH; i++) out[i] = 0.0F;
#pragma unroll 2
    for (size_t visit = row * job.mixed; visit < (row + 1) * job.mixed; visit++) {
        float share = job.shares[visit], values[BATCH];
        b.read(job.source.values + visit * job.width, values);
#pragma unroll
        for (int i = 0; i < BATCH; i++) out[i] += share * values[i];
    }
}

/* Parks the row, and returns the factor that it still owes. The whole block must call it. */
__device__ __forceinline__ float normalise(const cuda_rowwise &job, int row, float *parked,
                                           reduce_space &space) {
    float squares = 0.0F;
    for_each_batch(0, job.width, [&](batch b) {
        float values[BATCH];
        read_source(job, row, b, values);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (b.has(i)) parked[b.column(i)] = values[i], squares += values[i] * values[i];
    });
    auto factor_of = [&](float sum) { return 1.0F / sqrtf(sum / (float)job.group + job.epsilon); };
    if (job.group == job.width) return factor_of(block_reduce_pair({squares, 0.0F}, space).x);
    __syncthreads();
    for (int at = threadIdx.x / WARP * job.group; at < job.width; at += blockDim.x / WARP * job.group) {
        squares = 0.0F;
        for (int i = threadIdx.x % WARP; i < job.group; i += WARP)
            squares += parked[at + i] * parked[at + i];
        float factor = factor_of(warp_reduce(squares, add_values()));
        for (int i = threadIdx.x % WARP; i < job.group; i += WARP) parked[at + i] *= factor;
    }
    __syncthreads();
    return 1.0F;
}

/* Everything after the norm's factor. */
__device__ __forceinline__ void finish_batch(const cuda_rowwise &job, size_t row, batch b,
                                             const float *parked, float factor,
                                             float (&values)[BATCH]) {
    float gains[BATCH] = {}, gates[BATCH] = {}, addends[BATCH] = {};
    if (job.addend) b.read(job.addend + row * job.width, addends);
    if (job.gate.values) b.read(job.gate, row, gates);
    if (job.gains) {
        b.read({job.gains, 0, job.group, job.group == job.width ? job.group : 0, nullptr}, 0, gains);
        b.read(parked, values);
    } else {
        read_source(job, row, b, values);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        float x = job.gains ? values[i] * factor * gains[i] : values[i];
        if (job.gate.values) x = activate(job.activation, gates[i], x);
        x += addends[i];
        if (job.scales) x *= job.factor;
        values[i] = job.cap != 0.0F ? job.cap * tanhf(x / job.cap) : x;
    }
}

/* A block takes a span of a row. If that is the whole row, blocks may instead share its operands:
 * each then computes it, and the first writes it. */
struct rowwise_job {
    cuda_rowwise rowwise;
    int span, spans, sharers;
};

__global__ void __launch_bounds__(MOST_THREADS, 2)
    rowwise_kernel(const __grid_constant__ rowwise_job whole) {
    const cuda_rowwise &job = whole.rowwise;
    rowwise_shared &shared = shared_memory<rowwise_shared>();
    int each = whole.spans * whole.sharers;
    let_next_kernel_start();
    if ((int)blockIdx.x < job.count * each) {
        prefetch_floats(job.gains, job.group);
        for (int i = 0; i < job.operand_count; i++) prefetch_floats(job.operands[i].gains, job.width);
    }
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int task = blockIdx.x; task < job.count * each; task += gridDim.x) {
        int row = task / each, sharer = task % each / whole.spans;
        int first = task % whole.spans * whole.span;
        float *out = job.out + (size_t)row * job.width;
        bool parks = whole.spans == 1 && job.width <= MOST_PARKED;
        float *parked = parks ? shared.parked : out;
        float factor = job.gains ? normalise(job, row, parked, shared.space) : 1.0F;
        for_each_batch(first, lesser(first + whole.span, job.width), [&](batch b) {
            float values[BATCH];
            finish_batch(job, row, b, parked, factor, values);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (b.has(i) && parks) shared.parked[b.column(i)] = values[i];
                if (b.has(i) && sharer == 0) out[b.column(i)] = values[i];
            }
        });
#pragma unroll 1
        for (int i = sharer; i < job.operand_count; i += whole.sharers)
            stage_row(job.operands[i], row, parked, shared.space);
        __syncthreads();
    }
}

struct stage_job {
    const float *values;
    cuda_operand to;
};

/* A block for each row. */
__global__ void __launch_bounds__(MOST_THREADS, 2) stage_kernel(const __grid_constant__ stage_job job) {
    begin_kernel();
    for (int row = blockIdx.x; row < job.to.rows; row += gridDim.x)
        stage_row(job.to, row, job.values + (size_t)row * job.to.width,
                  shared_memory<reduce_space>());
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
                sincosf((float)job.rows[row].position * turn.frequencies[pair], &sine, &cosine);
                x = (x * cosine + partner * sine) * turn.magnitude;
            }
            job.out[at] = x;
        }
}

} // namespace

void cuda_run_rowwise(cuda_device *device, const cuda_rowwise *rowwise) {
    bool is_whole = rowwise->gains || rowwise->operand_count;
    rowwise_job job = {*rowwise, is_whole ? rowwise->width : BATCH * MOST_THREADS, 1, 1};
    job.spans = pieces_in(rowwise->width, job.span);
    int parked = job.spans == 1 && rowwise->width <= MOST_PARKED ? rowwise->width : 0;
    if (rowwise->count <= CUDA_FEW_ROWS && parked) job.sharers = greater(rowwise->operand_count, 1);
    launch_tasks(device, "working on rows", rowwise_kernel, rowwise->count,
                 rowwise->count * job.spans * job.sharers,
                 threads_for(rowwise->width, BATCH, MOST_THREADS),
                 sizeof(reduce_space) + parked * sizeof(float), job);
}

void cuda_stage(cuda_device *device, const float *values, const cuda_operand *operand) {
    launch_tasks(device, "staging an operand", stage_kernel, operand->rows, operand->rows,
                 threads_for(operand->width, BATCH, MOST_THREADS), sizeof(reduce_space),
                 stage_job{values, *operand});
}

void cuda_rotate(cuda_device *device, const cuda_rotation *rotation) {
    launch_tasks(device, "rotating", rotate_kernel, rotation->count, rotation->count, ROTATE_THREADS,
                 0, *rotation);
}
