/* Attention for rows that are each a tile of their own, with the work of heads.cu in the same launch.
 *
 * A block takes up to eight query heads that share a KV head, and its warps take turns at sixteen
 * keys each. The cache goes straight to the tensor cores' registers in 16-byte loads: the order of
 * a sum's terms is free, so a lane's operands are whichever columns its load brought.
 *
 * Scores are queries times keys, and leave lane 4 g + t with line g. That is the form in which
 * the right side of a product is held, so sums are found transposed, as values times weights. */
#include "backends/cuda/attention.cuh"
#include "backends/cuda/heads.cuh"
#include "backends/cuda/operand.cuh"

namespace {

constexpr int LINES = 8;
constexpr int KEYS = 16; /* in a warp's turn */

/* A wide head's warps need twice the registers, and a block may have half a multiprocessor's. */
__host__ __device__ constexpr int warps_for(int head_size) { return head_size <= 128 ? 8 : 4; }

template <int HeadSize> struct alignas(16) token_shared {
    /* Columns that are loaded, and later merged, at once. */
    static constexpr int SPAN = lesser(HeadSize, 256), WARPS = warps_for(HeadSize);
    /* Both are padded, so that a warp's lanes meet in few banks. */
    uint4 queries[LINES][HeadSize / 8 + 4]; /* f16 */
    float sums[WARPS][LINES][SPAN + 4];
    running_softmax softmax[WARPS][LINES];
};
static_assert(sizeof(token_shared<CUDA_MAX_HEAD_SIZE>) <= SHARED_LIMIT, "");

/* Of a row: one for each KV head and eight of its query heads. */
__host__ __device__ inline int count_groups(const cuda_attention &job) {
    return job.kv_heads * pieces_in(job.heads / job.kv_heads, LINES);
}

/* What a block works on. The tasks are [part][row][group], so that short contexts come first. */
struct token_task {
    cuda_tile tile;
    int earliest;
    context_part part;
    int kv_head, first_head, lines;

    __device__ token_task(const attention_job &job, int groups, int group, int part_index)
        : tile(job.attention.tiles[group / groups]),
          earliest(first_seen(job.attention, tile.position)),
          part(job, group, part_index, earliest, tile.position + 1, KEYS) {
        int sharing = job.attention.heads / job.attention.kv_heads, each = pieces_in(sharing, LINES);
        int before = group % each * LINES;
        kv_head = group % groups / each;
        first_head = kv_head * sharing + before;
        lines = lesser(sharing - before, LINES);
    }

    __device__ uint8_t *slab_at(const cuda_attention &job, int position) const {
        int index = lesser(position, tile.position) / CUDA_BLOCK_TOKENS;
        return slab_of(job, job.lists[tile.blocks_at + index], kv_head);
    }

    /* By a whole warp. The cache holds f16, so the operand needs no stretch. */
    __device__ __forceinline__ void write(const cuda_attention &job, int line, int column,
                                          float4 result) const {
        const cuda_operand &operand = job.output;
        int row = tile.first_row, head = first_head + line, at = head * job.head_size + column;
        bool is_inside = column < job.head_size;
        if (is_inside)
            *reinterpret_cast<float4 *>(job.out + (size_t)row * job.heads * job.head_size + at) =
                result;
        if (!operand.halves) return;
        if (is_inside) {
            *reinterpret_cast<unsigned *>(half_at(operand, row, at)) = pack_halves(result.x, result.y);
            *reinterpret_cast<unsigned *>(half_at(operand, row, at + 2)) =
                pack_halves(result.z, result.w);
        }
        if (head == 0 && column < MERGED_COLUMNS) {
            clear_padding(operand, row, threadIdx.x % WARP, WARP);
            if (column == 0) operand.factors[row] = 1.0F;
        }
        if (operand.tile) return; /* whose readers want no squares */
        float squares = result.x * result.x + result.y * result.y + result.z * result.z +
                        result.w * result.w;
        squares = warp_reduce(is_inside ? squares : 0.0F, add_values());
        int index = head * pieces_in(job.head_size, MERGED_COLUMNS) + column / MERGED_COLUMNS;
        if (threadIdx.x % WARP == 0) squares_of(operand, row)[index] = make_float2(squares, squares);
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

/* A warp takes a line's columns, four to a lane. */
template <int HeadSize>
__device__ __forceinline__ void merge_warps(const attention_job &job, const token_task &task,
                                            int span, const token_shared<HeadSize> &shared) {
    constexpr int WARPS = warps_for(HeadSize), SPAN = token_shared<HeadSize>::SPAN;
    constexpr int EACH = pieces_in(SPAN, MERGED_COLUMNS);
    int head_size = job.attention.head_size, lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int at = threadIdx.x / WARP; at < task.lines * EACH; at += WARPS) {
        int line = at / EACH, in_span = at % EACH * MERGED_COLUMNS + lane * 4;
        int column = span * SPAN + in_span;
        if (column - lane * 4 >= head_size) continue;
        partial_sums merged, parts[WARPS];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            parts[warp] = {
                *reinterpret_cast<const float4 *>(&shared.sums[warp][line][in_span % SPAN]),
                shared.softmax[warp][line].largest, shared.softmax[warp][line].total};
        merged.take_in(parts);
        if (task.part.count == 1) {
            task.write(job.attention, line, column, merged.result());
            continue;
        }
        float *partial = task.part.partial_line(job, task.part.index, line);
        if (column < head_size) *reinterpret_cast<float4 *>(partial + column) = merged.sums;
        if (column == 0)
            *reinterpret_cast<float2 *>(partial + head_size) =
                make_float2(merged.largest, merged.total);
    }
}

/* A block that reads keys and values of this step writes them first. Where several do, they all
 * write the same bytes. Each warp has two heads at a time, so that one wait serves both. */
template <int HeadSize>
__device__ __forceinline__ void form_heads(const cuda_attention &job, const token_task &task,
                                           token_shared<HeadSize> &shared) {
    constexpr int WARPS = warps_for(HeadSize);
    int row = task.tile.first_row, earlier = job.rows[row].earlier;
    bool caches = job.keys.values && task.part.end > task.tile.position - earlier;
    int count = task.lines + (caches ? 2 * (earlier + 1) : 0);
    auto head_at = [&](int index) {
        int cached = lesser(index, count - 1) - task.lines;
        head_kind kind = cached < 0 ? HEAD_QUERY : cached % 2 ? HEAD_VALUE : HEAD_KEY;
        return new_head<HeadSize>(job, kind, row - greater(cached, 0) / 2,
                                  cached < 0 ? task.first_head + task.lines + cached : task.kv_head);
    };
    auto store = [&](new_head<HeadSize> &head, int index) {
        if (index < count)
            head.store(job, reinterpret_cast<uint16_t *>(shared.queries[index % LINES]), HeadSize);
    };
    int index = threadIdx.x / WARP;
#pragma unroll 1
    do {
        new_head<HeadSize> first = head_at(index), second = head_at(index + WARPS);
        wait_for_earlier_kernels();
        first.read(job), second.read(job);
        store(first, index), store(second, index + WARPS);
    } while ((index += 2 * WARPS) < count);
    __syncthreads();
}

/* The slabs of a block's first turns are asked for while the projections are still running.
 * Whatever is written to them later goes through the same cache. */
template <int HeadSize>
__device__ __forceinline__ void prefetch_slabs(const cuda_attention &job, const token_task &task) {
    constexpr int CACHE_LINE = 128, MOST_KEYS = 256;
    int end = lesser(task.part.end, task.part.first + MOST_KEYS);
    for (int first = task.part.first + threadIdx.x / WARP * CUDA_BLOCK_TOKENS; first < end;
         first += warps_for(HeadSize) * CUDA_BLOCK_TOKENS) {
        const uint8_t *slab = task.slab_at(job, first);
        for (int at = threadIdx.x % WARP * CACHE_LINE; at < job.cache.slab_bytes;
             at += WARP * CACHE_LINE)
            prefetch_to_l2(slab + at);
    }
}

template <int HeadSize, bool Quantised>
__device__ __forceinline__ void attend(const attention_job &job, const token_task &task) {
    constexpr int WARPS = warps_for(HeadSize);
    const cuda_attention &attention = job.attention;
    token_shared<HeadSize> &shared = shared_memory<token_shared<HeadSize>>();
    int warp = threadIdx.x / WARP, first = task.part.first + warp * KEYS;
    int line = lesser(lane_g(), task.lines - 1); /* spare lanes repeat the last */
    uint8_t *slab = task.slab_at(attention, first);
    bool has_sink = attention.sinks && task.part.index == 0 && warp == 0;
    float sink = has_sink ? __ldg(attention.sinks + task.first_head + line) : 0.0F;
    prefetch_slabs<HeadSize>(attention, task);
    form_heads(attention, task, shared);

    warp_attention<HeadSize, Quantised> state;
    if (has_sink) state.softmax.add_sink(sink);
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
    merge_parts(job, task.part, task.lines,
                [&](int i, int column, float4 result) { task.write(attention, i, column, result); });
}

template <int HeadSize, bool Quantised>
__global__ void __launch_bounds__(warps_for(HeadSize) * WARP, 2)
    tokens_kernel(const __grid_constant__ attention_job job) {
    let_next_kernel_start();
    int each = count_groups(job.attention), groups = job.attention.row_count * each;
    auto task_at = [&](int index) { return token_task(job, each, index % groups, index / groups); };
    /* Looking for work after the last of it would delay the kernel's end. */
    int end = 0;
    for (int index = blockIdx.x; index < groups * job.splits; index += gridDim.x)
        if (index / groups < task_at(index).part.count) end = index + 1;
#pragma unroll 1
    for (int index = blockIdx.x; index < end; index += gridDim.x) {
        const token_task task = task_at(index);
        if (task.part.index < task.part.count) attend<HeadSize, Quantised>(job, task);
    }
    wait_for_earlier_kernels();
}

} // namespace

void cuda_attend_tokens(cuda_device *device, cuda_attention *attention,
                        const cuda_split_space *split) {
    int rows = attention->row_count, each = count_groups(*attention);
    attention->output.parts =
        attention->output.tile ? 1
                               : attention->heads * pieces_in(attention->head_size, MERGED_COLUMNS);
    attention_job job = job_for(attention, split, cuda_tuned(device, "token_split_keys", 256));
    job.split_floats = LINES * (attention->head_size + 4);
    /* Among few rows, where a context is cut must not depend on how many there are. */
    job.splits = rows <= CUDA_FEW_ROWS
                     ? count_splits(device, device->multiprocessors, each)
                     : count_splits(device, blocks_wanted(device, split), rows * each);
    with_head_size(attention->head_size, [&](auto size) {
        constexpr int SIZE = decltype(size)::value;
        auto kernel =
            attention->cache.quantised ? tokens_kernel<SIZE, true> : tokens_kernel<SIZE, false>;
        launch_tasks(device, "attending", kernel, rows, rows * each * job.splits,
                     warps_for(SIZE) * WARP, sizeof(token_shared<SIZE>), job);
    });
}
