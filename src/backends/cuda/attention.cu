/* Paged attention on tensor cores, with a running softmax.
 *
 * A line is one query head of one token. A block takes the lines of a tile that share a KV head,
 * sixteen to a warp, and reads each slab of the cache once for all of them. That serves prompts,
 * whose tiles are several tokens, and decoding, whose tiles are one. When there are few tiles, the
 * context is split over blocks, and the last to finish merges their results.
 *
 * A wide head's sums are more than a warp's registers hold. Two warps then score the same lines and
 * sum half of the columns each, and keys and values take turns in shared memory. */
#include <float.h>
#include <mma.h>

#include "backends/cuda/cache.cuh"

namespace {

using namespace nvcuda;

constexpr int SIDE = CUDA_FRAGMENT, WARPS = CUDA_QUERY_LINES / SIDE, THREADS = WARPS * WARP;
constexpr int KEYS = CUDA_BLOCK_TOKENS;
/* Padded, so that neighbouring lines start in different banks. */
constexpr int SCORE_STRIDE = KEYS + 4, WEIGHT_STRIDE = KEYS + 8;
constexpr int MAX_SPLITS = 32, MIN_SPLIT_SLABS = 2;
static_assert(KEYS == 2 * SIDE, "two lanes share a line, a fragment of scores each");

using sum_fragment = wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float>;
using left_fragment = wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major>;
template <class Order>
using right_fragment = wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, Order>;

struct attention_job {
    cuda_attention attention;
    cuda_split_space split;
};

struct alignas(32) warp_shared {
    float scores[SIDE][SCORE_STRIDE];
    uint16_t weights[SIDE][WEIGHT_STRIDE]; /* f16 */
};

/* HeadSize is the largest that this version takes. */
template <int HeadSize> struct alignas(32) attention_shared {
    static constexpr int STRIDE = HeadSize + 8;
    static constexpr bool WIDE = HeadSize > CUDA_NARROW_HEAD;
    static constexpr int FIRST_VALUE = WIDE ? 0 : KEYS;
    uint4 slab[FIRST_VALUE + KEYS][STRIDE / 8]; /* f16 */
    warp_shared warps[WARPS];

    __device__ const __half *at(int line, int column) const {
        return reinterpret_cast<const __half *>(&slab[line][column / 8]);
    }
};
static_assert(sizeof(attention_shared<CUDA_NARROW_HEAD>) <= SHARED_LIMIT, "");
static_assert(sizeof(attention_shared<CUDA_MAX_HEAD_SIZE>) <= SHARED_LIMIT, "");

/* Eight columns of a line as the cache holds them: f16, or codes and then their scale. */
template <bool Quantised>
__device__ __forceinline__ uint4 read_cached(const cuda_attention &job, uint8_t *slab, int line,
                                             int piece) {
    int index = line * (job.head_size / 8) + piece;
    if (!Quantised) return reinterpret_cast<const uint4 *>(slab)[index];
    uint2 codes = reinterpret_cast<const uint2 *>(slab)[index];
    return make_uint4(codes.x, codes.y, __float_as_uint(slab_scales(job, slab)[line]), 0);
}

__device__ __forceinline__ uint4 expand_cached(uint4 cached) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        values[i] = __uint_as_float(cached.z) * signed_byte(i < 4 ? cached.x : cached.y, i % 4);
    return pack_halves(values);
}

/* Positions counted from the start of a slab. */
struct key_range {
    int first, end;

    __device__ bool holds(int key) const { return key >= first && key < end; }
};

/* Fills the shared slab, from line `from` on. Positions that no line sees become zeros: they may
 * hold NaN, which a weight of zero would not cancel. */
template <bool Quantised, int HeadSize>
__device__ __forceinline__ void load_lines(const cuda_attention &job, uint8_t *slab, int from,
                                           key_range seen, attention_shared<HeadSize> &shared) {
    constexpr int LINES = attention_shared<HeadSize>::FIRST_VALUE + KEYS;
    constexpr int PIECES = HeadSize / 8, LINE_STEP = THREADS / PIECES;
    constexpr int LOADS = lesser(LINES / LINE_STEP, LOADS_IN_FLIGHT);
    int piece = threadIdx.x % PIECES, last_piece = job.head_size / 8 - 1;
#pragma unroll 1
    for (int first = threadIdx.x / PIECES; first < LINES; first += LOADS * LINE_STEP) {
        uint4 cached[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            cached[i] = read_cached<Quantised>(job, slab, from + first + i * LINE_STEP,
                                               lesser(piece, last_piece));
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            int line = first + i * LINE_STEP;
            if (!seen.holds(line % KEYS) || piece > last_piece) cached[i] = make_uint4(0, 0, 0, 0);
            shared.slab[line][piece] = Quantised ? expand_cached(cached[i]) : cached[i];
        }
    }
}

template <int HeadSize>
__device__ __forceinline__ void load_slab(const cuda_attention &job, uint8_t *slab, int from,
                                          key_range seen, attention_shared<HeadSize> &shared) {
    if (job.cache.quantised)
        load_lines<true>(job, slab, from, seen, shared);
    else
        load_lines<false>(job, slab, from, seen, shared);
    __syncthreads();
}

/* A warp's sixteen lines. Lanes 2i and 2i + 1 keep the softmax of line i. */
template <int HeadSize> struct warp_attention {
    static constexpr int PARTS = attention_shared<HeadSize>::WIDE ? 2 : 1;
    static constexpr int FRAGMENTS = HeadSize / PARTS / SIDE;
    sum_fragment sums[FRAGMENTS];
    float largest; /* score so far */
    float total;   /* of this lane's weights, relative to `largest` */

    __device__ static int first_line() { return threadIdx.x / WARP / PARTS * SIDE; }
    __device__ static int first_column() { return threadIdx.x / WARP % PARTS * FRAGMENTS * SIDE; }
    __device__ static int line() { return threadIdx.x % WARP / 2; }
    __device__ static int side() { return threadIdx.x % 2; }

    __device__ __forceinline__ void clear() {
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++) wmma::fill_fragment(sums[f], 0.0F);
        largest = -FLT_MAX;
        total = 0.0F;
    }

    __device__ static __forceinline__ void score(const __half *queries, int padded,
                                                 const attention_shared<HeadSize> &shared,
                                                 warp_shared &mine) {
        sum_fragment scores[2];
        left_fragment query;
        right_fragment<wmma::col_major> keys;
        wmma::fill_fragment(scores[0], 0.0F);
        wmma::fill_fragment(scores[1], 0.0F);
        for (int column = 0; column < padded; column += SIDE) {
            wmma::load_matrix_sync(query, queries + column, padded);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                wmma::load_matrix_sync(keys, shared.at(i * SIDE, column), shared.STRIDE);
                wmma::mma_sync(scores[i], query, keys, scores[i]);
            }
        }
        wmma::store_matrix_sync(&mine.scores[0][0], scores[0], SCORE_STRIDE, wmma::mem_row_major);
        wmma::store_matrix_sync(&mine.scores[0][SIDE], scores[1], SCORE_STRIDE,
                                wmma::mem_row_major);
        __syncwarp();
    }

    /* Turns the scores of the line's `visible` keys into weights. In their place it leaves
     * the factor by which the line's earlier sums shrink. */
    __device__ __forceinline__ void weigh(key_range visible, float scale, warp_shared &mine) {
        float *scores = &mine.scores[line()][side() * SIDE], before = largest;
        visible = {visible.first - side() * SIDE, visible.end - side() * SIDE};
#pragma unroll
        for (int i = 0; i < SIDE; i++)
            if (visible.holds(i)) largest = fmaxf(largest, scores[i] * scale);
        largest = warp_reduce<2>(largest, keep_larger());
        float shrink = expf(before - largest);
        total *= shrink;
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            uint16_t weight =
                half_bits(expf(visible.holds(i) ? scores[i] * scale - largest : -INFINITY));
            mine.weights[line()][side() * SIDE + i] = weight;
            total += low_half(weight);
            scores[i] = shrink;
        }
        __syncwarp();
    }

    /* Which lane holds which sum is not defined, but it is the same in fragments of one type: so
     * the factors are loaded as one. */
    __device__ __forceinline__ void add_values(int padded, const attention_shared<HeadSize> &shared,
                                               const warp_shared &mine) {
        sum_fragment shrink;
        left_fragment weights[2];
        right_fragment<wmma::row_major> values;
        wmma::load_matrix_sync(shrink, &mine.scores[0][0], SCORE_STRIDE, wmma::mem_row_major);
#pragma unroll
        for (int i = 0; i < 2; i++)
            wmma::load_matrix_sync(weights[i],
                                   reinterpret_cast<const __half *>(&mine.weights[0][i * SIDE]),
                                   WEIGHT_STRIDE);
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++) {
            int column = first_column() + f * SIDE;
            if (column >= padded) continue;
#pragma unroll
            for (int i = 0; i < shrink.num_elements; i++) sums[f].x[i] *= shrink.x[i];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                wmma::load_matrix_sync(values, shared.at(shared.FIRST_VALUE + i * SIDE, column),
                                       shared.STRIDE);
                wmma::mma_sync(sums[f], weights[i], values, sums[f]);
            }
        }
    }

    /* Writes the line's sums times `factor`, unless `out` is NULL. */
    __device__ __forceinline__ void write(float *out, float factor, int head_size,
                                          warp_shared &mine) const {
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++) {
            wmma::store_matrix_sync(&mine.scores[0][0], sums[f], SCORE_STRIDE, wmma::mem_row_major);
            __syncwarp();
            int first = side() * (SIDE / 2), column = first_column() + f * SIDE;
            if (out && column + first < head_size)
                for (int i = first; i < first + SIDE / 2; i++)
                    out[column + i] = mine.scores[line()][i] * factor;
            __syncwarp();
        }
    }
};

/* What a block works on. The grid is [tile][KV head][split]. */
struct block_task {
    cuda_tile tile;
    int group, lines;
    int earliest, positions; /* the first that any line sees, and the one after the last */
    int split_slabs, splits; /* only the first `splits` blocks have work */

    __device__ explicit block_task(const cuda_attention &job) : tile(job.tiles[blockIdx.x]) {
        group = job.heads / job.kv_heads;
        lines = tile.row_count * group;
        positions = tile.position + tile.row_count;
        earliest = first_seen(job, tile.position);
        int slabs = pieces_in(positions, KEYS) - earliest / KEYS;
        split_slabs = greater(pieces_in(slabs, gridDim.z), MIN_SPLIT_SLABS);
        splits = pieces_in(slabs, split_slabs);
    }

    __device__ static int first_seen(const cuda_attention &job, int position) {
        return job.window ? greater(position + 1 - job.window, 0) : 0;
    }

    __device__ float *output(const cuda_attention &job, int line) const {
        size_t head = (size_t)(tile.first_row + line / group) * job.heads + blockIdx.y * group;
        return job.out + (head + line % group) * job.head_size;
    }
};

__device__ __forceinline__ int split_group() { return blockIdx.x * gridDim.y + blockIdx.y; }

/* A line's sums, then its largest score and its total weight. */
__device__ __forceinline__ float *partial_line(const attention_job &job, int split, int line) {
    size_t block = (size_t)split_group() * gridDim.z + split;
    return job.split.partials + block * CUDA_SPLIT_FLOATS + line * (job.attention.head_size + 2);
}

/* A warp to a line: its lanes weigh one split each, then share the columns. */
__device__ __forceinline__ void merge_splits(const attention_job &job, const block_task &task,
                                             warp_shared &mine) {
    static_assert(MAX_SPLITS <= WARP, "");
    int head_size = job.attention.head_size, lane = threadIdx.x % WARP;
    float *factors = mine.scores[0];
    for (int line = threadIdx.x / WARP; line < task.lines; line += WARPS) {
        float largest = -FLT_MAX, total = 0.0F;
        if (lane < task.splits) {
            largest = __ldcg(partial_line(job, lane, line) + head_size);
            total = __ldcg(partial_line(job, lane, line) + head_size + 1);
        }
        float shrink = expf(largest - warp_reduce(largest, keep_larger()));
        factors[lane] = shrink / warp_reduce(total * shrink, add_values());
        __syncwarp();
        for (int column = lane; column < head_size; column += WARP) {
            float sum = 0.0F;
            for (int split = 0; split < task.splits; split++)
                sum += factors[split] * __ldcg(partial_line(job, split, line) + column);
            task.output(job.attention, line)[column] = sum;
        }
        __syncwarp();
    }
}

template <int HeadSize>
__device__ __forceinline__ void finish_lines(const attention_job &job, const block_task &task,
                                             const warp_attention<HeadSize> &state,
                                             warp_shared &mine) {
    int line = state.first_line() + state.line(), head_size = job.attention.head_size;
    float total = warp_reduce<2>(state.total, add_values());
    bool whole = task.splits == 1;
    float *out = line >= task.lines ? NULL
                 : whole            ? task.output(job.attention, line)
                                    : partial_line(job, blockIdx.z, line);
    state.write(out, whole ? 1.0F / total : 1.0F, head_size, mine);
    if (out && !whole && state.first_column() == 0)
        out[head_size + state.side()] = state.side() ? total : state.largest;
}

template <int HeadSize>
__global__ void __launch_bounds__(THREADS)
    attention_kernel(const __grid_constant__ attention_job job) {
    begin_kernel();
    const cuda_attention &attention = job.attention;
    const block_task task(attention);
    if ((int)blockIdx.z >= task.splits) return;
    attention_shared<HeadSize> &shared = shared_memory<attention_shared<HeadSize>>();
    warp_shared &mine = shared.warps[threadIdx.x / WARP];
    warp_attention<HeadSize> state;
    state.clear();
    int first_line = state.first_line(), line = first_line + state.line();
    int padded = padded_head_size(attention);
    bool has_lines = first_line < task.lines; /* the same for a whole warp */
    int sees_to = line < task.lines ? task.tile.position + line / task.group + 1 : 0;
    int sees_from = task.first_seen(attention, sees_to - 1);
    const __half *queries = reinterpret_cast<const __half *>(
        query_lines_of(attention, blockIdx.y, task.tile.first_row) + first_line * padded);
    if (attention.sinks && blockIdx.z == 0) {
        state.largest =
            fmaxf(attention.sinks[blockIdx.y * task.group + line % task.group], -FLT_MAX);
        state.total = state.side() == 0 ? 1.0F : 0.0F;
    }

    int first = (task.earliest / KEYS + blockIdx.z * task.split_slabs) * KEYS;
    int end = lesser(first + task.split_slabs * KEYS, task.positions);
    for (int position = first; position < end; position += KEYS) {
        int block = attention.lists[task.tile.blocks_at + position / KEYS];
        uint8_t *slab = slab_of(attention, block, blockIdx.y);
        key_range seen = {task.earliest - position, end - position};
        load_slab(attention, slab, 0, seen, shared);
        if (has_lines) {
            state.score(queries, padded, shared, mine);
            state.weigh({sees_from - position, sees_to - position}, attention.scale, mine);
        }
        if (shared.WIDE) {
            __syncthreads();
            load_slab(attention, slab, KEYS, seen, shared);
        }
        if (has_lines) state.add_values(padded, shared, mine);
        __syncthreads();
    }
    if (has_lines) finish_lines(job, task, state, mine);
    if (task.splits > 1 && arrived_last(job.split.arrivals + split_group(), task.splits))
        merge_splits(job, task, mine);
}

template <int HeadSize> void launch_attention(cuda_device *device, const attention_job &job) {
    int tiles = job.attention.tile_count, kv_heads = job.attention.kv_heads;
    int splits = greater(1, lesser(job.split.blocks / (tiles * kv_heads), MAX_SPLITS));
    launch(device, "attending", attention_kernel<HeadSize>, dim3(tiles, kv_heads, splits), THREADS,
           sizeof(attention_shared<HeadSize>), job);
}

} // namespace

void cuda_attend(cuda_device *device, const cuda_attention *attention,
                 const cuda_split_space *split) {
    attention_job job = {*attention, *split};
    if (attention->head_size <= 64) return launch_attention<64>(device, job);
    if (attention->head_size <= 128) return launch_attention<128>(device, job);
    if (attention->head_size <= CUDA_NARROW_HEAD)
        return launch_attention<CUDA_NARROW_HEAD>(device, job);
    launch_attention<CUDA_MAX_HEAD_SIZE>(device, job);
}
