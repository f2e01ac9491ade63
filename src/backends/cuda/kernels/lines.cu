/* The work of rows.cu on the rows that models usually have, with their operands in the same launch.
 * A block keeps a row in its registers, each thread the eight columns of an operand's line. */
#include "backends/cuda/kernels/mma.cuh"
#include "backends/cuda/kernels/operand.cuh"

namespace {

constexpr int MOST_THREADS = 1024;

/* Blocks may share a row's operands. Each then computes the row, and the first writes it. */
struct lines_job {
    cuda_rowwise rowwise;
    cuda_operand layout; /* has the width and the tile */
    int sharers;
};

struct line {
    float at[LINE] = {};
};

/* Which columns a thread has: a pair from `first`, and three more `gap` apart. */
struct line_columns {
    int first, gap, width;

    __device__ explicit line_columns(const cuda_operand &layout)
        : first(column_in(layout, threadIdx.x, 0)), gap(column_in(layout, 0, 1)),
          width(layout.width) {}

    __device__ bool has(int word) const { return first + word * gap < width; }

    /* `from` is where the first would be. */
    __device__ __forceinline__ line read(const float *from) const {
        line out;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 two = load_if(has(i), reinterpret_cast<const float2 *>(from + i * gap));
            out.at[2 * i] = two.x, out.at[2 * i + 1] = two.y;
        }
        return out;
    }

    __device__ __forceinline__ const float *in_view(const cuda_view &view, size_t row) const {
        unsigned run = view.count == view.period ? 0 : (unsigned)first / view.count;
        return view.values + row * view.stride + first + run * (view.period - view.count);
    }
};

/* With one barrier, as its uses alternate between two sets of slots. */
struct block_adder {
    int turn = 0;

    __device__ __forceinline__ float2 add(float2 pair) {
        float2 *slots = &shared_memory<float2>() + (turn ^= WARP);
        unsigned lane = threadIdx.x % WARP;
        pair = warp_add(pair);
        if (lane == 0) slots[threadIdx.x / WARP] = pair;
        __syncthreads();
        return warp_add(lane < blockDim.x / WARP ? slots[lane] : float2{});
    }
};

template <class Body> __device__ __forceinline__ void each_column(Body body) {
#pragma unroll
    for (int i = 0; i < LINE; i++) body(i);
}

__device__ __forceinline__ line mix_experts(const cuda_rowwise &job, const line_columns &columns,
                                            size_t row) {
    line sum;
#pragma unroll 2
    for (size_t visit = row * job.mixed; visit < (row + 1) * job.mixed; visit++) {
        float share = job.shares[visit];
        line x = columns.read(job.source.values + visit * job.width + columns.first);
        each_column([&](int i) { sum.at[i] += share * x.at[i]; });
    }
    return sum;
}

__device__ __forceinline__ void normalise(const cuda_rowwise &job, const line &gains, line &x,
                                          block_adder &adder) {
    float squares = 0.0F;
    each_column([&](int i) { squares += x.at[i] * x.at[i]; });
    if (job.group == job.width)
        squares = adder.add({squares, 0.0F}).x;
    else if (job.group == CUDA_SLICE)
        squares = warp_reduce<SLICE_LINES>(squares, add_values());
    else
        squares = warp_reduce(squares, add_values());
    float factor = rough_inverse_root(squares * rough_inverse((float)job.group) + job.epsilon);
    each_column([&](int i) { x.at[i] *= factor * gains.at[i]; });
}

__device__ __forceinline__ void write_operand(const cuda_operand &to, int row, const line &x,
                                              line staged, block_adder &adder) {
    float2 squares = {};
    each_column([&](int i) {
        staged.at[i] = to.gains ? staged.at[i] * x.at[i] : x.at[i];
        squares.x += x.at[i] * x.at[i], squares.y += staged.at[i] * staged.at[i];
    });
    squares = adder.add(squares);
    float stretch = stretch_for(rough_root(squares.y));
    each_column([&](int i) { staged.at[i] *= stretch; });
    if ((int)threadIdx.x < slices_of(to) * SLICE_LINES)
        reinterpret_cast<uint4 *>(to.halves)[line_index(to, row, threadIdx.x)] =
            pack_halves(staged.at);
    if (threadIdx.x == 0) leave_measures(to, row, squares, stretch);
}

__device__ __forceinline__ void do_row(const lines_job &whole, int row, int sharer,
                                       block_adder &adder) {
    const cuda_rowwise &job = whole.rowwise;
    const line_columns columns(whole.layout);
    auto gains_of = [&](int operand) {
        const float *gains = operand < job.operand_count ? job.operands[operand].gains : nullptr;
        return gains ? columns.read(gains + columns.first) : line();
    };
    line gains, next_gains = gains_of(sharer), gates, addends;
    if (job.gains)
        gains = columns.read(
            job.gains + (job.group == job.width ? columns.first : columns.first & (job.group - 1)));
    const float *source = columns.in_view(job.source, job.pick ? job.pick[row] : row);
    const float *gate = job.gate.values ? columns.in_view(job.gate, row) : nullptr;
    size_t at = (size_t)row * job.width + columns.first;
    wait_for_earlier_kernels();

    float one_gate = load_if(gate && job.gate.count == 1, job.gate.values + row * job.gate.stride);
    if (job.addend) addends = columns.read(job.addend + at);
    if (gate && job.gate.count > 1) gates = columns.read(gate);
    line x = job.shares ? mix_experts(job, columns, row) : columns.read(source);
    if (job.gains) normalise(job, gains, x, adder);
    if (gate)
        each_column([&](int i) {
            float gated = activate(job.activation, gates.at[i] + one_gate, x.at[i]);
            x.at[i] = columns.has(i / 2) ? gated : 0.0F;
        });
    each_column(
        [&](int i) { x.at[i] = (x.at[i] + addends.at[i]) * (job.scales ? job.factor : 1.0F); });
#pragma unroll
    for (int i = 0; i < 4; i++)
        store_if(job.out && sharer == 0 && columns.has(i),
                 reinterpret_cast<float2 *>(job.out + at + i * columns.gap),
                 make_float2(x.at[2 * i], x.at[2 * i + 1]));
#pragma unroll 1
    for (int i = sharer; i < job.operand_count; i += whole.sharers) {
        if (i > sharer) next_gains = gains_of(i);
        write_operand(job.operands[i], row, x, next_gains, adder);
    }
}

/* The grid's blocks take [sharer][row] in turn. */
__global__ void __launch_bounds__(MOST_THREADS)
    lines_kernel(const __grid_constant__ lines_job job) {
    let_next_kernel_start();
    block_adder adder;
    unsigned count = job.rowwise.count;
#pragma unroll 1
    for (unsigned task = blockIdx.x; task < count * job.sharers; task += gridDim.x)
        do_row(job, task % count, task / count, adder);
    wait_for_earlier_kernels();
}

/* Whether each slice of it is contiguous, and its pairs aligned. */
bool has_whole_slices(const cuda_view &view) {
    return !view.order && (uintptr_t)view.values % sizeof(float2) == 0 &&
           (view.stride | view.period) % 2 == 0 &&
           (view.count == view.period || view.count % CUDA_SLICE == 0);
}

} // namespace

bool cuda_run_in_lines(cuda_device *device, const cuda_rowwise *rowwise) {
    const cuda_rowwise &r = *rowwise;
    int lines = pieces_in(r.width, CUDA_SLICE) * SLICE_LINES;
    bool has_one_gate = r.gate.count == 1 && r.gate.period == 0;
    if (r.width % 2 || lines > MOST_THREADS || r.cap != 0.0F || !has_whole_slices(r.source) ||
        (r.gate.values && !has_one_gate && !has_whole_slices(r.gate)) ||
        (r.gains && r.group != r.width && r.group != CUDA_SLICE && r.group != 2 * CUDA_SLICE))
        return false;
    lines_job job = {r, {}, r.count <= CUDA_FEW_ROWS ? greater(r.operand_count, 1) : 1};
    job.layout.width = r.width;
    job.layout.tile = cuda_tile_for(device, r.count);
    launch_tasks(device, "working on rows", lines_kernel, r.count, r.count * job.sharers,
                 threads_for(lines, 1, MOST_THREADS), 2 * WARP * sizeof(float2), job);
    return true;
}
