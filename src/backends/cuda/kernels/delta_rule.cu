/* The gated delta rule. A few tokens step the state one by one, in floats. A prompt goes a run of
 * tokens at a time, on tensor cores.
 *
 * Within a run that starts from state S, let d(i, j) be the decay after token j up to token i, and
 * d(i) that from the run's start. Token i adds k[i] u[i] to the state, where
 *
 *     u[i] = beta[i] (v[i] - d(i) k[i] S - sum over j < i of d(i, j) (k[i] . k[j]) u[j])
 *     out[i] = d(i) q[i] S + sum over j <= i of d(i, j) (q[i] . k[j]) u[j]
 *
 * The first line is a triangular system whose matrix does not involve S. So one kernel inverts it
 * for every run at once, and a second walks through the runs with matrix products alone. */
#include <mma.h>

#include "backends/cuda/kernels/recurrent.cuh"

namespace {

using namespace nvcuda;

constexpr int WARPS = 4, THREADS = WARPS * WARP, SIDE = CUDA_FRAGMENT, RUN = CUDA_RUN_TOKENS;
static_assert(RUN == WARP && RUN == 2 * SIDE, "a lane for each token, in two fragments");

using sum_fragment = wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float>;
using left_fragment = wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major>;
template <class Order>
using right_fragment = wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, Order>;

__host__ __device__ constexpr int padded(int size) { return pieces_in(size, SIDE) * SIDE; }

/* Where one value head finds its numbers. */
struct head_view {
    const cuda_delta_rule &job;
    int head;

    __device__ const float *qkv(int row) const {
        int width = 2 * job.key_heads * job.key_size + job.value_heads * job.value_size;
        return job.qkv + (size_t)row * width;
    }
    __device__ const float *query(int row) const {
        int shared_by = job.value_heads / job.key_heads;
        return qkv(row) +
               (job.tiled_heads ? head % job.key_heads : head / shared_by) * job.key_size;
    }
    __device__ const float *key(int row) const { return query(row) + job.key_heads * job.key_size; }
    __device__ const float *value(int row) const {
        return qkv(row) + 2 * job.key_heads * job.key_size + head * job.value_size;
    }
    __device__ float *out(int row) const {
        return job.out + ((size_t)row * job.value_heads + head) * job.value_size;
    }
    __device__ float beta(int row) const {
        return sigmoid(job.b[(size_t)row * job.value_heads + head]);
    }
    __device__ float log_decay(int row) const {
        float x = job.a[(size_t)row * job.value_heads + head] + job.step_biases[head];
        return job.decay_rates[head] * softplus(x);
    }
    /* The numbers of a state that make one column of the output. */
    __device__ float *state(int id, int column) const {
        size_t line = ((size_t)id * job.value_heads + head) * padded(job.value_size) + column;
        return job.recurrence.states + line * padded(job.key_size);
    }
    __device__ float output_scale() const { return 1.0F / sqrtf((float)job.key_size); }
};

template <int Each>
__device__ __forceinline__ float warp_dot(const float (&a)[Each], const float (&b)[Each]) {
    return warp_reduce(lane_dot(a, b), add_values());
}

constexpr float LEAST_SQUARES = 1e-6F; /* added to those of a query or key */

template <int Each> __device__ __forceinline__ void to_unit_length(float (&share)[Each]) {
    float factor = 1.0F / sqrtf(warp_dot(share, share) + LEAST_SQUARES);
#pragma unroll
    for (int i = 0; i < Each; i++) share[i] *= factor;
}

/* ---- Token by token ---- */

/* A warp's tasks are [sequence][head][columns]. */
__host__ __device__ inline int count_step_tasks(const cuda_delta_rule &job) {
    return job.recurrence.sequence_count * job.value_heads * padded(job.value_size) / STEP_COLUMNS;
}

/* A few columns' state, in a warp's registers. */
template <int KeySize> struct step_task {
    static constexpr int EACH = KeySize / WARP;
    const cuda_delta_rule &job;
    int head, first;
    const cuda_sequence &sequence;

    __device__ __forceinline__ step_task(const cuda_delta_rule &job, unsigned index)
        : job(job), head(index / (padded(job.value_size) / STEP_COLUMNS) % job.value_heads),
          first(index % (padded(job.value_size) / STEP_COLUMNS) * STEP_COLUMNS),
          sequence(job.recurrence.sequences[index / (padded(job.value_size) / STEP_COLUMNS) /
                                            job.value_heads]) {}

    __device__ bool goes_by_runs() const { return job.summaries && sequence.long_runs_before >= 0; }

    __device__ __forceinline__ void prefetch() const {
        constexpr int CACHE_LINE = 32;
        int at = threadIdx.x % WARP * CACHE_LINE;
        if (!goes_by_runs() && sequence.state_from >= 0 && at < STEP_COLUMNS * padded(job.key_size))
            prefetch_to_l2(head_view{job, head}.state(sequence.state_from, first) + at);
    }

    /* Every load is asked for at once, and no sum over the warp waits for another. */
    __device__ __forceinline__ void run() const {
        const head_view view = {job, head};
        const cuda_sequence mine = sequence;
        if (goes_by_runs()) return;
        int lane = threadIdx.x % WARP, stride = padded(job.key_size);
        float state[STEP_COLUMNS][EACH];
        const float *from = view.state(greater(mine.state_from, 0), first) + lane;
#pragma unroll
        for (int i = 0; i < STEP_COLUMNS * EACH; i++)
            state[i / EACH][i % EACH] =
                load_if(mine.state_from >= 0 && i % EACH * WARP + lane < job.key_size,
                        from + i / EACH * stride + i % EACH * WARP);
#pragma unroll 1
        for (int row = mine.first_row; row < mine.first_row + mine.row_count; row++) {
            float query[EACH], key[EACH];
            int column = first + lane % STEP_COLUMNS;
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                int at = i * WARP + lane;
                query[i] = load_if(at < job.key_size, view.query(row) + at);
                key[i] = load_if(at < job.key_size, view.key(row) + at);
            }
            float value = load_if(column < job.value_size, view.value(row) + column);
            float beta = view.beta(row), decay = expf(view.log_decay(row));
            float by_key[STEP_COLUMNS], by_query[STEP_COLUMNS];
#pragma unroll
            for (int c = 0; c < STEP_COLUMNS; c++)
                by_key[c] = lane_dot(key, state[c]), by_query[c] = lane_dot(query, state[c]);
            float key_factor = rough_inverse_root(warp_dot(key, key) + LEAST_SQUARES);
            float query_factor = rough_inverse_root(warp_dot(query, query) + LEAST_SQUARES);
            float update =
                key_factor * beta * (value - decay * key_factor * add_each_column(by_key));
            float result = decay * add_each_column(by_query) + warp_dot(query, key) * update;
            store_if(lane < STEP_COLUMNS && column < job.value_size, view.out(row) + column,
                     result * query_factor * rough_inverse_root((float)job.key_size));
#pragma unroll
            for (int c = 0; c < STEP_COLUMNS; c++) {
                float of_column = __shfl_sync(WHOLE_WARP, update, c);
#pragma unroll
                for (int i = 0; i < EACH; i++)
                    state[c][i] = decay * state[c][i] + key[i] * of_column;
            }
        }
        float *to = view.state(mine.state_to, first) + lane;
#pragma unroll
        for (int i = 0; i < STEP_COLUMNS * EACH; i++)
            store_if(i % EACH * WARP + lane < stride, to + i / EACH * stride + i % EACH * WARP,
                     state[i / EACH][i % EACH]);
    }
};

/* A warp's tasks are neighbours, so that all but the first find their token in the nearest cache.
 */
template <int KeySize>
__global__ void __launch_bounds__(STEP_WARPS *WARP, 2)
    step_kernel(const __grid_constant__ cuda_delta_rule job) {
    let_next_kernel_start();
    int each = pieces_in(count_step_tasks(job), STEP_WARPS * gridDim.x);
    int first = (uniform(threadIdx.x / WARP) * gridDim.x + blockIdx.x) * each;
    int end = lesser(first + each, count_step_tasks(job));
#pragma unroll 1
    for (int task = first; task < end; task++) step_task<KeySize>(job, task).prefetch();
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int task = first; task < end; task++) step_task<KeySize>(job, task).run();
}

/* ---- A run's summary ---- */

/* f16 lines, padded so that neighbours start in different banks. */
template <int Lines, int Columns> struct alignas(32) half_matrix {
    static constexpr int STRIDE = Columns + 8;
    uint16_t at[Lines][STRIDE];

    template <class Fragment>
    __device__ __forceinline__ void load(Fragment &to, int line, int column) const {
        wmma::load_matrix_sync(to, reinterpret_cast<const __half *>(&at[line][column]), STRIDE);
    }
};

/* All that a run does to any state. Tokens past the sequence's end are zeros that do not decay. */
template <int KeySize> struct alignas(32) run_summary {
    half_matrix<RUN, KeySize> keys;
    half_matrix<RUN, KeySize> queries; /* times d(i) */
    half_matrix<RUN, RUN> solver;      /* u[i] is line i times each v[j] - d(j) k[j] S */
    half_matrix<RUN, RUN> attention;   /* d(i, j) (q[i] . k[j]) for j <= i */
    float decay_before[RUN];           /* d(i) */
    float decay_after[RUN];            /* d(last, i) */
};

template <int KeySize>
__device__ __forceinline__ run_summary<KeySize> &
summary_of(const cuda_delta_rule &job, const cuda_sequence &sequence, int row) {
    size_t run = sequence.long_runs_before + (row - sequence.first_row) / RUN;
    auto *all = reinterpret_cast<run_summary<KeySize> *>(job.summaries);
    return all[run * job.value_heads + blockIdx.y];
}

/* The whole block must call it. */
template <class T> __device__ __forceinline__ void copy_together(T &to, const T &from) {
    constexpr int PIECES = sizeof(T) / sizeof(uint4), EACH = pieces_in(PIECES, THREADS);
    uint4 pieces[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        pieces[i] =
            reinterpret_cast<const uint4 *>(&from)[lesser(i * THREADS + threadIdx.x, PIECES - 1)];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (i * THREADS + threadIdx.x < PIECES)
            reinterpret_cast<uint4 *>(&to)[i * THREADS + threadIdx.x] = pieces[i];
}

constexpr int PRODUCT_STRIDE = RUN + 4;

template <int KeySize> struct alignas(32) summary_shared {
    run_summary<KeySize> summary;
    float key_products[RUN][PRODUCT_STRIDE], query_products[RUN][PRODUCT_STRIDE];
    float log_steps[RUN], log_decays[RUN], betas[RUN]; /* each token's own, and log d(i) */
};

template <int KeySize>
__device__ __forceinline__ void read_run(const head_view &head, const cuda_tile &run,
                                         summary_shared<KeySize> &shared) {
    constexpr int EACH = KeySize / WARP;
    int lane = threadIdx.x % WARP;
    if (threadIdx.x < RUN) {
        bool inside = lane < run.row_count;
        float log_step = inside ? head.log_decay(run.first_row + lane) : 0.0F;
        /* This already forgets everything; more would only cost the sums below their precision. */
        shared.log_steps[lane] = log_step < -50.0F ? -50.0F : log_step;
        shared.betas[lane] = inside ? head.beta(run.first_row + lane) : 0.0F;
        __syncwarp();
        float before = 0.0F, after = 0.0F;
        for (int i = 0; i < RUN; i++) {
            before += i <= lane ? shared.log_steps[i] : 0.0F;
            after += i > lane ? shared.log_steps[i] : 0.0F;
        }
        shared.log_decays[lane] = before;
        shared.summary.decay_before[lane] = expf(before);
        shared.summary.decay_after[lane] = expf(after);
    }
    for (int token = threadIdx.x / WARP; token < RUN; token += WARPS) {
        float query[EACH] = {}, key[EACH] = {};
        if (token < run.row_count) {
            read_share(head.query(run.first_row + token), head.job.key_size, query);
            read_share(head.key(run.first_row + token), head.job.key_size, key);
            to_unit_length(query);
            to_unit_length(key);
        }
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            shared.summary.queries.at[token][i * WARP + lane] = half_bits(query[i]);
            shared.summary.keys.at[token][i * WARP + lane] = half_bits(key[i]);
        }
    }
}

/* Each warp takes a quarter of both products. */
template <int KeySize>
__device__ __forceinline__ void multiply_pairs(summary_shared<KeySize> &shared) {
    int line = threadIdx.x / WARP / 2 * SIDE, column = threadIdx.x / WARP % 2 * SIDE;
    sum_fragment of_keys, of_queries;
    left_fragment later;
    right_fragment<wmma::col_major> earlier;
    wmma::fill_fragment(of_keys, 0.0F);
    wmma::fill_fragment(of_queries, 0.0F);
#pragma unroll
    for (int at = 0; at < KeySize; at += SIDE) {
        shared.summary.keys.load(earlier, column, at);
        shared.summary.keys.load(later, line, at);
        wmma::mma_sync(of_keys, later, earlier, of_keys);
        shared.summary.queries.load(later, line, at);
        wmma::mma_sync(of_queries, later, earlier, of_queries);
    }
    wmma::store_matrix_sync(&shared.key_products[line][column], of_keys, PRODUCT_STRIDE,
                            wmma::mem_row_major);
    wmma::store_matrix_sync(&shared.query_products[line][column], of_queries, PRODUCT_STRIDE,
                            wmma::mem_row_major);
}

template <int KeySize>
__device__ __forceinline__ void apply_decays(summary_shared<KeySize> &shared) {
    run_summary<KeySize> &summary = shared.summary;
    int j = threadIdx.x % WARP;
    for (int i = threadIdx.x / WARP; i < RUN; i += WARPS) {
        float decay = j <= i ? expf(shared.log_decays[i] - shared.log_decays[j]) : 0.0F;
        shared.key_products[i][j] *= decay * shared.betas[i];
        summary.attention.at[i][j] = half_bits(shared.query_products[i][j] * decay);
        for (int at = j; at < KeySize; at += WARP)
            summary.queries.at[i][at] =
                half_bits(low_half(summary.queries.at[i][at]) * summary.decay_before[i]);
    }
}

/* Forward substitution, a column for each of the first RUN threads. */
template <int KeySize> __device__ __forceinline__ void solve(summary_shared<KeySize> &shared) {
    float column[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        column[i] = i == (int)threadIdx.x ? shared.betas[i] : 0.0F;
#pragma unroll
        for (int j = 0; j < i; j++) column[i] -= shared.key_products[i][j] * column[j];
        shared.summary.solver.at[i][threadIdx.x] = half_bits(column[i]);
    }
}

/* The grid is [run][head]. */
template <int KeySize>
__global__ void __launch_bounds__(THREADS)
    summarise_kernel(const __grid_constant__ cuda_delta_rule job) {
    begin_kernel();
    const cuda_tile run = job.recurrence.runs[blockIdx.x];
    const cuda_sequence sequence = job.recurrence.sequences[run.sequence];
    if (sequence.long_runs_before < 0) return;
    summary_shared<KeySize> &shared = shared_memory<summary_shared<KeySize>>();
    read_run({job, (int)blockIdx.y}, run, shared);
    __syncthreads();
    multiply_pairs(shared);
    __syncthreads();
    apply_decays(shared);
    __syncthreads();
    if (threadIdx.x < RUN) solve(shared);
    __syncthreads();
    copy_together(summary_of<KeySize>(job, sequence, run.first_row), shared.summary);
}

/* ---- From run to run ---- */

/* Each run scales a warp's state and values so that the largest is this. Sums of them then stay
 * far from both ends of the range of f16. */
constexpr float SCALED_LIMIT = 64.0F;

/* Where sums become operands: which lane holds which sum is not defined. */
struct alignas(32) warp_patch {
    float sums[SIDE][PRODUCT_STRIDE];
    half_matrix<SIDE, RUN> halves;
};

template <int KeySize> struct alignas(32) walk_shared {
    run_summary<KeySize> summary;
    warp_patch patches[WARPS];
};
static_assert(sizeof(walk_shared<CUDA_RUN_KEY_SIZE>) <= SHARED_LIMIT, "");
static_assert(sizeof(summary_shared<CUDA_RUN_KEY_SIZE>) <= SHARED_LIMIT, "");

/* Sixteen columns of the output, as the lines of every matrix here. In the patch, a lane works on
 * every second token of one line. */
template <int KeySize> struct warp_state {
    static constexpr int FRAGMENTS = KeySize / SIDE, LANE_TOKENS = RUN / 2;
    const run_summary<KeySize> &summary;
    warp_patch &patch;
    sum_fragment state[FRAGMENTS];

    __device__ static int line() { return threadIdx.x % SIDE; }
    __device__ static int token(int i) { return 2 * i + threadIdx.x % WARP / SIDE; }

    __device__ __forceinline__ void scale(float factor) {
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++)
#pragma unroll
            for (int i = 0; i < state[f].num_elements; i++) state[f].x[i] *= factor;
    }

    __device__ __forceinline__ float largest_with(const float (&values)[LANE_TOKENS]) const {
        unsigned bits = 0;
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) bits = keep_larger()(bits, magnitude_bits(values[i]));
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++)
#pragma unroll
            for (int i = 0; i < state[f].num_elements; i++)
                bits = keep_larger()(bits, magnitude_bits(state[f].x[i]));
        return __uint_as_float(warp_reduce(bits, keep_larger()));
    }

    __device__ __forceinline__ void put_in_patch(const sum_fragment *two) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; i++)
            wmma::store_matrix_sync(&patch.sums[0][i * SIDE], two[i], PRODUCT_STRIDE,
                                    wmma::mem_row_major);
        __syncwarp();
    }

    /* Makes operands of change(i, the patch's sum for the lane's i-th token). */
    template <class Change>
    __device__ __forceinline__ void take_from_patch(left_fragment (&out)[2], Change change) {
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++)
            patch.halves.at[line()][token(i)] = half_bits(change(i, patch.sums[line()][token(i)]));
        __syncwarp();
        patch.halves.load(out[0], 0, 0);
        patch.halves.load(out[1], 0, SIDE);
    }

    /* Adds, for each token, `left` times 32 columns of that token's line. */
    template <class Matrix>
    __device__ static __forceinline__ void add_dots(sum_fragment (&sums)[2],
                                                    const left_fragment (&left)[2],
                                                    const Matrix &lines, int first_column) {
        right_fragment<wmma::col_major> right;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            lines.load(right, i % 2 * SIDE, first_column + i / 2 * SIDE);
            wmma::mma_sync(sums[i % 2], left[i / 2], right, sums[i % 2]);
        }
    }

    /* Leaves the run's outputs in the patch. The state and `values` are scaled alike. */
    __device__ __forceinline__ void advance(const float (&values)[LANE_TOKENS]) {
        sum_fragment recalled[2], updates[2], outputs[2];
        left_fragment operands[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            wmma::fill_fragment(recalled[i], 0.0F);
            wmma::fill_fragment(updates[i], 0.0F);
            wmma::fill_fragment(outputs[i], 0.0F);
        }
        auto unchanged = [](int, float sum) { return sum; };
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f += 2) {
            put_in_patch(state + f);
            take_from_patch(operands, unchanged);
            add_dots(recalled, operands, summary.keys, f * SIDE);
            add_dots(outputs, operands, summary.queries, f * SIDE);
        }
        put_in_patch(recalled);
        take_from_patch(operands, [&](int i, float sum) {
            return values[i] - summary.decay_before[token(i)] * sum;
        });
        add_dots(updates, operands, summary.solver, 0);
        put_in_patch(updates);
        take_from_patch(operands, unchanged);
        add_dots(outputs, operands, summary.attention, 0);
        __syncwarp();
        take_from_patch(operands,
                        [&](int i, float sum) { return sum * summary.decay_after[token(i)]; });
        scale(summary.decay_before[RUN - 1]);
        right_fragment<wmma::row_major> keys;
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            int f = i % FRAGMENTS;
            summary.keys.load(keys, i / FRAGMENTS * SIDE, f * SIDE);
            wmma::mma_sync(state[f], operands[i / FRAGMENTS], keys, state[f]);
        }
        put_in_patch(outputs);
    }
};

/* The grid is [sequence][head][columns]. Warps share each summary and nothing else. */
template <int KeySize>
__global__ void __launch_bounds__(THREADS)
    walk_kernel(const __grid_constant__ cuda_delta_rule job) {
    begin_kernel();
    const cuda_sequence sequence = job.recurrence.sequences[blockIdx.x];
    if (sequence.long_runs_before < 0) return;
    walk_shared<KeySize> &shared = shared_memory<walk_shared<KeySize>>();
    const head_view head = {job, (int)blockIdx.y};
    warp_state<KeySize> mine = {shared.summary, shared.patches[threadIdx.x / WARP], {}};
    int first = (blockIdx.z * WARPS + threadIdx.x / WARP) * SIDE, column = first + mine.line();
    bool has_columns = first < job.value_size; /* the same for a whole warp */
    int stride = padded(job.key_size), end = sequence.first_row + sequence.row_count;
#pragma unroll
    for (int f = 0; f < mine.FRAGMENTS; f++) {
        wmma::fill_fragment(mine.state[f], 0.0F);
        if (has_columns && f * SIDE < stride && sequence.state_from >= 0)
            wmma::load_matrix_sync(mine.state[f], head.state(sequence.state_from, first) + f * SIDE,
                                   stride, wmma::mem_row_major);
    }
    for (int row = sequence.first_row; row < end; row += RUN) {
        auto inside = [&](int i) { return column < job.value_size && row + mine.token(i) < end; };
        float values[RUN / 2];
#pragma unroll
        for (int i = 0; i < RUN / 2; i++)
            values[i] = inside(i) ? head.value(row + mine.token(i))[column] : 0.0F;
        copy_together(shared.summary, summary_of<KeySize>(job, sequence, row));
        __syncthreads();
        if (has_columns) {
            float largest = mine.largest_with(values);
            float stretch = stretch_factor(largest, SCALED_LIMIT), shrink = largest / SCALED_LIMIT;
#pragma unroll
            for (float &value : values) value *= stretch;
            mine.scale(stretch);
            mine.advance(values);
            mine.scale(shrink);
            shrink *= head.output_scale();
#pragma unroll
            for (int i = 0; i < RUN / 2; i++)
                if (inside(i))
                    head.out(row + mine.token(i))[column] =
                        mine.patch.sums[mine.line()][mine.token(i)] * shrink;
        }
        __syncthreads();
    }
#pragma unroll
    for (int f = 0; f < mine.FRAGMENTS; f++)
        if (has_columns && f * SIDE < stride)
            wmma::store_matrix_sync(head.state(sequence.state_to, first) + f * SIDE, mine.state[f],
                                    stride, wmma::mem_row_major);
}

template <int KeySize> void launch_runs(cuda_device *device, const cuda_delta_rule &rule) {
    launch(device, "summarising the delta rule's runs", summarise_kernel<KeySize>,
           dim3(rule.recurrence.run_count, rule.value_heads), THREADS,
           sizeof(summary_shared<KeySize>), rule);
    dim3 grid(rule.recurrence.sequence_count, rule.value_heads,
              pieces_in(rule.value_size, WARPS * SIDE));
    launch(device, "applying the delta rule to a prompt", walk_kernel<KeySize>, grid, THREADS,
           sizeof(walk_shared<KeySize>), rule);
}

} // namespace

size_t cuda_summary_bytes(int32_t key_size) {
    return key_size <= CUDA_RUN_KEY_SIZE ? sizeof(run_summary<CUDA_RUN_KEY_SIZE>) : 0;
}

void cuda_run_delta_rule(cuda_device *device, const cuda_delta_rule *rule) {
    const cuda_recurrence &recurrence = rule->recurrence;
    int by_runs = rule->summaries ? recurrence.long_sequences : 0;
    if (by_runs > 0) launch_runs<CUDA_RUN_KEY_SIZE>(device, *rule);
    if (by_runs == recurrence.sequence_count) return;
    auto kernel = rule->key_size <= 128 ? step_kernel<128> : step_kernel<CUDA_MAX_KEY_SIZE>;
    launch_tasks(device, "applying the delta rule", kernel, recurrence.row_count,
                 pieces_in(count_step_tasks(*rule), STEP_WARPS), STEP_WARPS * WARP, 0, *rule);
}
