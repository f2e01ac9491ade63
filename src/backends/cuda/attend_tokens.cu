/* Attention when each sequence has one new token, with the work of heads.cu in the same launch.
 *
 * A block takes up to eight query heads that share a KV head, and its warps take turns at sixteen
 * keys each. The cache goes straight to the tensor cores' registers in 16-byte loads: the order of
 * a sum's terms is free, so a lane's operands are whichever columns its load brought.
 *
 * Scores are queries times keys, and leave lane 4 g + t with line g. That is the form in which
 * the right side of a product is held, so sums are found transposed, as values times weights. */
#include "backends/cuda/attention.cuh"
#include "backends/cuda/heads.cuh"

namespace {

constexpr int LINES = 8, WARPS = LINES, THREADS = WARPS * WARP;
constexpr int KEYS = 16; /* in a warp's turn */

template <int HeadSize> struct alignas(16) token_shared {
    /* Columns that are loaded, and later merged, at once. */
    static constexpr int SPAN = lesser(HeadSize, 128);
    /* Both are padded, so that a warp's lanes meet in few banks. */
    uint4 queries[LINES][HeadSize / 8 + 4]; /* f16 */
    float sums[WARPS][LINES][SPAN + 4];
    running_softmax softmax[WARPS][LINES];
};
static_assert(sizeof(token_shared<CUDA_MAX_HEAD_SIZE>) <= SHARED_LIMIT, "");

/* What a block works on. The grid is [row][KV head and eight of its query heads][part]. */
struct token_task {
    cuda_tile tile;
    int earliest;
    context_part part;
    int kv_head, first_head, lines;

    __device__ explicit token_task(const attention_job &job)
        : tile(job.attention.tiles[blockIdx.x]), earliest(first_seen(job.attention, tile.position)),
          part(job, earliest, tile.position + 1, KEYS) {
        int group = job.attention.heads / job.attention.kv_heads, each = pieces_in(group, LINES);
        int before = blockIdx.y % each * LINES;
        kv_head = blockIdx.y / each;
        first_head = kv_head * group + before;
        lines = lesser(group - before, LINES);
    }

    __device__ uint8_t *slab_at(const cuda_attention &job, int position) const {
        int index = lesser(position, tile.position) / CUDA_BLOCK_TOKENS;
        return slab_of(job, job.lists[tile.blocks_at + index], kv_head);
    }

    __device__ float *output(const cuda_attention &job, int line) const {
        return job.out + ((size_t)tile.first_row * job.heads + first_head + line) * job.head_size;
    }
};

/* The keys of a warp's turn. */
template <bool Quantised> struct key_run {
    const cuda_attention &job;
    const token_task &task;
    uint8_t *slab;
    int first;

    __device__ bool sees(int key) const {
        return first + key >= task.earliest && first + key <= task.tile.position;
    }

    /* What is not seen may hold NaN, which a weight of zero would not cancel. So the nearest
     * position that is seen stands in for it, and likewise the head's last columns. */
    __device__ __forceinline__ uint4 read(bool is_value, int key, int piece) const {
        unsigned position = lesser(greater(first + key, task.earliest), task.tile.position);
        return read_cached<Quantised>(job, slab,
                                      is_value * CUDA_BLOCK_TOKENS + position % CUDA_BLOCK_TOKENS,
                                      lesser(piece, job.head_size / 8 - 1));
    }
};

/* Of lane 4 g + t. */
__device__ __forceinline__ int lane_g() { return threadIdx.x % WARP / 4; }
__device__ __forceinline__ int lane_t() { return threadIdx.x % 4; }
/* The four keys whose scores and values the lane holds. */
__device__ __forceinline__ int lane_key(int i) { return 2 * lane_t() + i % 2 + i / 2 * 8; }

__device__ __forceinline__ unsigned word_of(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

template <int HeadSize, bool Quantised> struct warp_attention {
    static constexpr int SPAN = token_shared<HeadSize>::SPAN, SPANS = HeadSize / SPAN;
    using run = key_run<Quantised>;
    using key_span = uint4[SPAN / 32][2];
    using value_span = uint4[SPAN / 64][4];

    /* [j][w][2 c + l] is column 64 j + 8 g + 2 w + c of line 2 t + l. */
    float sums[HeadSize / 64][4][4] = {};
    running_softmax softmax; /* of line g */

    __device__ static __forceinline__ void read_keys(const run &keys, int span, key_span &out) {
#pragma unroll
        for (int i = 0; i < SPAN / 16; i++)
            out[i / 2][i % 2] =
                keys.read(false, lane_g() + i % 2 * 8, span * SPAN / 8 + i / 2 * 4 + lane_t());
    }

    __device__ static __forceinline__ void read_values(const run &keys, int span, value_span &out) {
#pragma unroll
        for (int i = 0; i < SPAN / 16; i++)
            out[i / 4][i % 4] =
                keys.read(true, lane_key(i % 4), span * SPAN / 8 + i / 4 * 8 + lane_g());
    }

    __device__ static __forceinline__ void score(const uint4 *query, const key_span &keys,
                                                 float (&scores)[2][4]) {
#pragma unroll
        for (int i = 0; i < SPAN / 32; i++) {
            uint4 line = query[4 * i + lane_t()];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint4 key = cached_halves<Quantised>(keys[i][half]);
                mma_16x8x16(scores[half], {line.x, 0, line.y, 0}, key.x, key.y);
                mma_16x8x16(scores[half], {line.z, 0, line.w, 0}, key.z, key.w);
            }
        }
    }

    __device__ __forceinline__ void weigh(const run &keys, const float (&products)[2][4],
                                          unsigned (&weights)[2]) {
        float scores[4], scale = keys.job.scale * LOG2_E;
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i] = keys.sees(lane_key(i)) ? products[i / 2][i % 2] * scale : -INFINITY;
        float shrink =
            softmax.raise(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])));
        weights[0] = softmax.weigh(scores[0], scores[1]);
        weights[1] = softmax.weigh(scores[2], scores[3]);
        const float shrinks[2] = {__shfl_sync(WHOLE_WARP, shrink, 8 * lane_t()),
                                  __shfl_sync(WHOLE_WARP, shrink, 8 * lane_t() + 4)};
#pragma unroll
        for (int i = 0; i < HeadSize / 4; i++) sums[i / 16][i / 4 % 4][i % 4] *= shrinks[i % 2];
    }

    __device__ __forceinline__ void add_values(int span, const value_span &values,
                                               const unsigned (&weights)[2]) {
        constexpr unsigned LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
#pragma unroll
        for (int j = 0; j < SPAN / 64; j++) {
            uint4 lines[4];
#pragma unroll
            for (int i = 0; i < 4; i++) lines[i] = cached_halves<Quantised>(values[j][i]);
#pragma unroll
            for (int w = 0; w < 4; w++) {
                unsigned columns[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    columns[i] =
                        __byte_perm(word_of(lines[i / 2 * 2], w), word_of(lines[i / 2 * 2 + 1], w),
                                    i % 2 ? HIGH_HALVES : LOW_HALVES);
                mma_16x8x16(sums[span * SPAN / 64 + j][w], columns, weights[0], weights[1]);
            }
        }
    }

    __device__ __forceinline__ void take_turn(const run &keys, const uint4 *query) {
        key_span key_pieces;
        value_span value_pieces;
        float scores[2][4] = {};
        unsigned weights[2];
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            read_keys(keys, span, key_pieces);
            if (SPANS == 1) read_values(keys, 0, value_pieces); /* so that one wait serves both */
            score(query + span * SPAN / 8, key_pieces, scores);
        }
        weigh(keys, scores, weights);
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            if (SPANS > 1) read_values(keys, span, value_pieces);
            add_values(span, value_pieces, weights);
        }
    }

    __device__ __forceinline__ void share(int span, float (&out)[LINES][SPAN + 4]) const {
#pragma unroll
        for (int i = 0; i < SPAN / 16; i++) {
            int j = i / 4, w = i % 2 * 2, line = i / 2 % 2;
            const float(&from)[4][4] = sums[span * SPAN / 64 + j];
            *reinterpret_cast<float4 *>(&out[2 * lane_t() + line][64 * j + 8 * lane_g() + 2 * w]) =
                make_float4(from[w][line], from[w][2 + line], from[w + 1][line],
                            from[w + 1][2 + line]);
        }
    }
};

/* A warp to each line, four columns of the span to a lane. */
template <int HeadSize>
__device__ __forceinline__ void merge_warps(const attention_job &job, const token_task &task,
                                            int span, const token_shared<HeadSize> &shared) {
    int line = threadIdx.x / WARP, in_span = threadIdx.x % WARP * 4;
    int column = span * shared.SPAN + in_span, head_size = job.attention.head_size;
    if (line >= task.lines || column >= head_size) return;
    partial_sums merged = {{}, -FLT_MAX, 0.0F};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        merged.take_in({*reinterpret_cast<const float4 *>(&shared.sums[warp][line][in_span]),
                        shared.softmax[warp][line].largest, shared.softmax[warp][line].total});
    if (task.part.count == 1) return merged.finish(task.output(job.attention, line) + column);
    float *partial = partial_line(job, blockIdx.z, line);
    *reinterpret_cast<float4 *>(partial + column) = merged.sums;
    if (column > 0) return;
    partial[head_size] = merged.largest;
    partial[head_size + 1] = merged.total;
}

/* The block that reads the new key and value writes them first. Where a KV head has several such
 * blocks, they all write the same bytes. */
template <int HeadSize>
__device__ __forceinline__ void form_heads(const cuda_attention &job, const token_task &task,
                                           token_shared<HeadSize> &shared) {
    int warp = threadIdx.x / WARP, row = task.tile.first_row;
    if (warp < task.lines)
        form_query<HeadSize>(job, row, task.first_head + warp,
                             reinterpret_cast<uint16_t *>(shared.queries[warp]), HeadSize);
    if (warp >= WARPS - 2 && job.keys.values && (int)blockIdx.z == task.part.count - 1)
        form_cached<HeadSize>(job, row, task.kv_head, warp % 2);
    __syncthreads();
}

/* The slab of a warp's first turn, which it shares with a neighbour, is asked for while the
 * projections are still running. Whatever is written to it later goes through the same cache. */
__device__ __forceinline__ void prefetch_slab(const cuda_attention &job, const uint8_t *slab) {
    constexpr int CACHE_LINE = 128;
    for (int at = threadIdx.x % (2 * WARP) * CACHE_LINE; at < job.cache.slab_bytes;
         at += 2 * WARP * CACHE_LINE)
        prefetch_to_l2(slab + at);
}

template <int HeadSize, bool Quantised>
__global__ void __launch_bounds__(THREADS, HeadSize <= 128 ? 2 : 1)
    tokens_kernel(const __grid_constant__ attention_job job) {
    let_next_kernel_start();
    const cuda_attention &attention = job.attention;
    const token_task task(job);
    if ((int)blockIdx.z >= task.part.count) return;
    int warp = threadIdx.x / WARP, first = task.part.first + warp * KEYS;
    uint8_t *slab = task.slab_at(attention, first);
    if (first < task.part.end) prefetch_slab(attention, slab);
    wait_for_earlier_kernels();

    token_shared<HeadSize> &shared = shared_memory<token_shared<HeadSize>>();
    form_heads(attention, task, shared);
    warp_attention<HeadSize, Quantised> state;
    int line = lesser(lane_g(), task.lines - 1); /* spare lanes repeat the last */
    if (attention.sinks && blockIdx.z == 0 && warp == 0)
        state.softmax.add_sink(attention.sinks[task.first_head + line]);
    for (; first < task.part.end; first += WARPS * KEYS) {
        uint8_t *next = task.slab_at(attention, first + WARPS * KEYS);
        state.take_turn({attention, task, slab, first}, shared.queries[line]);
        slab = next;
    }

    state.softmax.total = warp_reduce<4>(state.softmax.total, add_values());
    if (lane_t() == 0) shared.softmax[warp][lane_g()] = state.softmax;
#pragma unroll
    for (int span = 0; span < state.SPANS; span++) {
        if (span > 0) __syncthreads();
        state.share(span, shared.sums[warp]);
        __syncthreads();
        merge_warps(job, task, span, shared);
    }
    merge_parts(job, task.part.count, task.lines, [&](int i) { return task.output(attention, i); });
}

} // namespace

void cuda_attend_tokens(cuda_device *device, const cuda_attention *attention,
                        const cuda_split_space *split) {
    attention_job job = job_for(attention, split, cuda_tuned(device, "token_split_keys", 256));
    int each = attention->kv_heads * pieces_in(attention->heads / attention->kv_heads, LINES);
    dim3 grid(attention->row_count, each, count_splits(device, split, attention->row_count * each));
    with_head_size(attention->head_size, [&](auto size) {
        constexpr int SIZE = decltype(size)::value;
        auto kernel =
            attention->cache.quantised ? tokens_kernel<SIZE, true> : tokens_kernel<SIZE, false>;
        launch(device, "attending", kernel, grid, THREADS, sizeof(token_shared<SIZE>), job);
    });
}
