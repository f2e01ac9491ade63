/* Attention for rows that are each a tile of their own, with the work of heads.cu in the same
 * launch.
 *
 * A block takes up to eight query heads that share a KV head, and its warps take turns at sixteen
 * keys each. The cache goes straight to the tensor cores' registers in 16-byte loads: the order of
 * a sum's terms is free, so a lane's operands are whichever columns its load brought.
 *
 * Scores are queries times keys, and leave lane 4 g + t with line g. That is the form in which
 * the right side of a product is held, so sums are found transposed, as values times weights. */
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/heads.cuh"
#include "backends/cuda/kernels/operand.cuh"

namespace {

constexpr int LINES = 8;
constexpr int KEYS = 16; /* in a warp's turn */

/* A wide head's warps need twice the registers, and a block may have half a multiprocessor's. */
__host__ __device__ constexpr int warps_for(int head_size) { return head_size <= 128 ? 8 : 4; }

/* What a block works on. The tasks are [part][row][group], so that short contexts come first. */
struct token_task {
    cuda_tile tile;
    int earliest;
    context_part part;
    int kv_head, first_head, lines;
    int earlier; /* rows of its sequence in this step */
    /* These are set once it is kept in shared memory, where they take no registers. */
    float scale = 0.0F;
    int index = 0;

    /* Each row is its own tile. */
    __device__ token_task(const attention_job &job, int row, int group, int part_index)
        : tile(job.attention.tiles[row]), earliest(first_seen(job.attention, tile.position)),
          part(job, row * job.row_groups + group, part_index, earliest, tile.position + 1, KEYS),
          kv_head(quotient(group, pieces_in(job.sharing, LINES))),
          earlier(job.attention.rows[row].earlier) {
        int before = (group - kv_head * pieces_in(job.sharing, LINES)) * LINES;
        first_head = kv_head * job.sharing + before;
        lines = lesser(job.sharing - before, LINES);
    }

    __device__ int first_fresh() const { return tile.position - earlier; }

    __device__ int block_at(const cuda_attention &job, int position) const {
        int index = (unsigned)lesser(position, tile.position) / CUDA_BLOCK_TOKENS;
        return job.lists[tile.blocks_at + index];
    }

    /* The cache holds f16, so the operand needs no stretch. */
    __device__ __forceinline__ void begin_operand(const cuda_operand &operand) const {
        if (!operand.halves || first_head > 0 || part.index > 0) return;
        clear_padding(operand, tile.first_row, threadIdx.x % WARP, WARP);
        operand.factors[tile.first_row] = 1.0F;
    }

    /* By a whole warp. */
    __device__ __forceinline__ void write(const cuda_attention &job, int line, int column,
                                          float4 result) const {
        const cuda_operand &operand = job.output;
        int row = tile.first_row, head = first_head + line, at = head * job.head_size + column;
        bool is_inside = column < job.head_size;
        float2 *out = reinterpret_cast<float2 *>(job.out + (row * job.heads * job.head_size + at));
        store_if(is_inside, out, make_float2(result.x, result.y));
        store_if(is_inside, out + 1, make_float2(result.z, result.w));
        if (!operand.halves) return;
        float *halves = reinterpret_cast<float *>(operand.halves + half_index(operand, row, at));
        store_if(is_inside, halves, __uint_as_float(pack_halves(result.x, result.y)));
        store_if(is_inside, halves + (operand.tile ? operand.tile * LINE / 2 : 1),
                 __uint_as_float(pack_halves(result.z, result.w)));
        if (operand.tile) return; /* whose readers want no squares */
        float squares =
            result.x * result.x + result.y * result.y + result.z * result.z + result.w * result.w;
        squares = warp_reduce(is_inside ? squares : 0.0F, add_values());
        int index = head * pieces_in(job.head_size, MERGED_COLUMNS) + column / MERGED_COLUMNS;
        if (threadIdx.x % WARP == 0)
            squares_of(operand, row)[index] = make_float2(squares, squares);
    }
};

template <int HeadSize> struct alignas(16) token_shared {
    /* Columns that are loaded, and later merged, at once. */
    static constexpr int SPAN = lesser(HeadSize, 256), WARPS = warps_for(HeadSize);
    /* Both are padded, so that a warp's lanes meet in few banks. */
    uint4 queries[LINES][HeadSize / 8 + 4]; /* f16 */
    float sums[WARPS][LINES][SPAN + 4];
    running_softmax softmax[WARPS][LINES];
    token_task task; /* kept here, as registers are short and a spill is read from far away */
    /* This step's keys, then its values, for a first turn that was read before they were made. */
    static constexpr bool READS_EARLY = SPAN == HeadSize;
    uint4 fresh[2 * CUDA_FEW_ROWS][READS_EARLY ? HeadSize / 8 : 1];
    float fresh_scales[2 * CUDA_FEW_ROWS];
};
static_assert(sizeof(token_shared<CUDA_MAX_HEAD_SIZE>) <= SHARED_LIMIT, "");

/* Where some of a turn's keys and values lie: in the cache, or among the fresh ones. */
struct turn_lines {
    cached_lines keys;     /* where the turn's first would be */
    int stride, values_at; /* in bytes from line to line, and in lines */
    int first, end;        /* of the turn's keys that are there */

    /* What is not read keeps an older turn's numbers or zeros, where the cache might hold NaN,
     * which a weight of zero would not cancel. */
    template <bool Quantised>
    __device__ __forceinline__ void read(bool is_value, int key, int piece, int pieces,
                                         uint4 &out) const {
        bool is_there = key >= first && key < end && piece < pieces;
        int line = key + (is_value ? values_at : 0);
        const uint8_t *bytes = keys.bytes + line * stride;
        if (!Quantised)
            return reload_if(is_there, reinterpret_cast<const uint4 *>(bytes) + piece, out);
        if (!is_there) return;
        uint2 codes = reinterpret_cast<const uint2 *>(bytes)[piece];
        out = make_uint4(codes.x, codes.y, __float_as_uint(keys.scales[line]), 0);
    }
};

/* Those of the turn from `position` on that are before `end`. */
template <bool Quantised>
__device__ __forceinline__ turn_lines in_cache(const cuda_attention &job, const token_task &task,
                                               int block, int position, int end) {
    uint8_t *slab = slab_of(job, block, task.kv_head);
    int stride = job.head_size * (Quantised ? 1 : 2), line = (unsigned)position % CUDA_BLOCK_TOKENS;
    return {{slab + line * stride, lines_of(job, slab).scales + line},
            stride,
            CUDA_BLOCK_TOKENS,
            task.earliest - position,
            end - position};
}

template <int HeadSize>
__device__ __forceinline__ turn_lines among_fresh(token_shared<HeadSize> &shared,
                                                  const token_task &task, int position) {
    int stride = sizeof shared.fresh[0],
        before = greater(lesser(task.first_fresh() - position, KEYS), -KEYS);
    return {
        {reinterpret_cast<uint8_t *>(shared.fresh) - before * stride, shared.fresh_scales - before},
        stride,
        CUDA_FEW_ROWS,
        greater(before, task.earliest - position),
        task.tile.position + 1 - position};
}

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
    using key_span = uint4[SPAN / 32][2];
    using value_span = uint4[SPAN / 64][4];

    /* [j][w][2 c + l] is column 64 j + 8 g + 2 w + c of line 2 t + l. */
    float sums[HeadSize / 64][4][4];
    running_softmax softmax; /* of line g */

    key_span key_pieces = {};
    value_span value_pieces = {};

    __device__ __forceinline__ void read_keys(const turn_lines &from, int pieces, int span) {
#pragma unroll
        for (int i = 0; i < SPAN / 16; i++) {
            if (SPANS > 1) key_pieces[i / 2][i % 2] = {};
            from.read<Quantised>(false, lane_g() + i % 2 * 8,
                                 span * SPAN / 8 + i / 2 * 4 + lane_t(), pieces,
                                 key_pieces[i / 2][i % 2]);
        }
    }

    __device__ __forceinline__ void read_values(const turn_lines &from, int pieces, int span) {
#pragma unroll
        for (int i = 0; i < SPAN / 16; i++) {
            if (SPANS > 1) value_pieces[i / 4][i % 4] = {};
            from.read<Quantised>(true, lane_key(i % 4), span * SPAN / 8 + i / 4 * 8 + lane_g(),
                                 pieces, value_pieces[i / 4][i % 4]);
        }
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

    __device__ __forceinline__ void weigh(const cuda_attention &job, const token_task &task,
                                          int first, const float (&products)[2][4],
                                          unsigned (&weights)[2]) {
        float scores[4], scale = task.scale;
#pragma unroll
        for (int i = 0; i < 4; i++) scores[i] = products[i / 2][i % 2] * scale;
        if (job.cap != 0.0F)
#pragma unroll
            for (float &score : scores) score = capped(job, score);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int position = first + lane_key(i);
            bool is_seen = position >= task.earliest && position <= task.tile.position;
            scores[i] = is_seen ? scores[i] : -INFINITY;
        }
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

    __device__ __forceinline__ void clear() {
#pragma unroll
        for (int i = 0; i < HeadSize / 4; i++) sums[i / 16][i / 4 % 4][i % 4] = 0.0F;
    }

    __device__ __forceinline__ void take_turn(const cuda_attention &job, const token_task &task,
                                              int first, const turn_lines &from,
                                              const uint4 *query) {
        float scores[2][4] = {};
        unsigned weights[2];
        int pieces = job.head_size / 8;
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            read_keys(from, pieces, span);
            if (SPANS == 1) read_values(from, pieces, 0); /* so that one wait serves both */
            score(query + span * SPAN / 8, key_pieces, scores);
        }
        weigh(job, task, first, scores, weights);
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            if (SPANS > 1) read_values(from, pieces, span);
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
        partial_sums parts[WARPS];
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            parts[warp] = {
                *reinterpret_cast<const float4 *>(&shared.sums[warp][line][in_span % SPAN]),
                shared.softmax[warp][line].largest, shared.softmax[warp][line].total};
        const partial_sums merged = partial_sums::of(parts);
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
 * write the same bytes. */
template <int HeadSize, bool Quantised>
__device__ __forceinline__ void form_heads(const cuda_attention &job, const token_task &task,
                                           token_shared<HeadSize> &shared) {
    bool caches = job.sources[HEAD_KEY].values && task.part.end > task.first_fresh();
    int count = task.lines + (caches ? 2 * (task.earlier + 1) : 0);
#pragma unroll 1
    for (int first = uniform(threadIdx.x / WARP * 2); first < count;
         first += 2 * warps_for(HeadSize)) {
        int index = first + threadIdx.x / HEAD_LANES % 2,
            cached = lesser(index, count - 1) - task.lines;
        bool is_query = cached < 0;
        head_kind kind = is_query ? HEAD_QUERY : cached & 1 ? HEAD_VALUE : HEAD_KEY;
        int row = task.tile.first_row - (is_query ? 0 : task.earlier - (cached >> 1));
        new_head<HeadSize> head(job, kind, row, is_query ? task.first_head + index : task.kv_head,
                                index < count);
        int line = is_query ? 0 : (cached & 1) * CUDA_FEW_ROWS + (cached >> 1);
        uint4 *kept = is_query ? shared.queries[index % LINES] : shared.fresh[line];
        bool keeps = index < count && (is_query || shared.READS_EARLY);
        wait_for_earlier_kernels();
        head.form(job);
        float scale = head.template cache<Quantised>([&](int column, bool, uint16_t stored) {
            if (keeps && Quantised && !is_query)
                reinterpret_cast<uint8_t *>(kept)[column] = (uint8_t)stored;
            else if (keeps)
                reinterpret_cast<uint16_t *>(kept)[column] = stored;
        });
        if (Quantised && keeps && !is_query && threadIdx.x % HEAD_LANES == 0)
            shared.fresh_scales[line] = scale;
    }
    wait_for_earlier_kernels();
    __syncthreads();
}

/* What a warp's next turn will read is asked for while the projections are still running. Whatever
 * is written to it later goes through the same cache. */
__device__ __forceinline__ void prefetch_slab(const cuda_attention &job, const uint8_t *slab) {
    constexpr int CACHE_LINE = 128;
#pragma unroll 1
    for (int at = threadIdx.x % (2 * WARP) * CACHE_LINE; at < job.cache.slab_bytes;
         at += 2 * WARP * CACHE_LINE)
        prefetch_to_l2(slab + at);
}

template <int HeadSize, bool Quantised>
__device__ __forceinline__ void attend(const attention_job &job, const token_task &task) {
    constexpr int WARPS = warps_for(HeadSize), ROUND = WARPS * KEYS;
    const cuda_attention &attention = job.attention;
    token_shared<HeadSize> &shared = shared_memory<token_shared<HeadSize>>();
    int warp = uniform(threadIdx.x / WARP), first = task.part.first + warp * KEYS;
    auto line = [&] { return lesser(lane_g(), task.lines - 1); }; /* spare lanes repeat the last */
    int block = task.block_at(attention, first);
    bool has_sink = attention.sinks && task.part.index == 0 && warp == 0;
    float sink = load_if(has_sink, attention.sinks + task.first_head + line());
    warp_attention<HeadSize, Quantised> state;
    /* A borrowed cache's newest lines are another kernel's. */
    bool reads_early = shared.READS_EARLY && attention.sources[HEAD_KEY].values;
    if (reads_early) {
        is_settled(attention.cache.slabs);
        const turn_lines early = in_cache<Quantised>(attention, task, block, first,
                                                     lesser(task.first_fresh(), task.part.end));
        state.read_keys(early, attention.head_size / 8, 0);
        state.read_values(early, attention.head_size / 8, 0);
    }
    if (int later = first + (reads_early ? ROUND : 0); later < task.part.end)
        prefetch_slab(attention, slab_of(attention, task.block_at(attention, later), task.kv_head));
    form_heads<HeadSize, Quantised>(attention, task, shared);

    state.clear();
    if (has_sink) state.softmax.add_sink(sink);
    if (warp == WARPS - 1) task.begin_operand(attention.output);
#pragma unroll 1
    for (; first < task.part.end; first += ROUND, reads_early = false) {
        const turn_lines from =
            reads_early ? among_fresh(shared, task, first)
                        : in_cache<Quantised>(attention, task, block, first, task.part.end);
        if (first + ROUND < task.part.end) block = task.block_at(attention, first + ROUND);
        state.take_turn(attention, task, first, from, shared.queries[line()]);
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
    merge_parts(job, task.part, task.lines, [&](int i, int column, float4 result) {
        task.write(attention, i, column, result);
    });
}

template <int HeadSize, bool Quantised>
__global__ void __launch_bounds__(warps_for(HeadSize) * WARP, 2)
    tokens_kernel(const __grid_constant__ attention_job job) {
    let_next_kernel_start();
    int rows = job.attention.row_count, parts = job.splits;
    if (rows <= CUDA_FEW_ROWS) { /* so that no block looks for work long after the last of it */
        unsigned last =
            warp_max(job.attention.tiles[lesser(threadIdx.x % WARP, rows - 1)].position);
        parts = lesser(parts, quotient(lesser(last, 1 << 19), job.fewest_split_keys) + 1);
    }
#pragma unroll 1
    for (int index = blockIdx.x; index < parts * rows * job.row_groups; index += gridDim.x) {
        int rest = quotient(index, job.row_groups), part = quotient(rest, rows);
        const token_task task(job, rest - part * rows, index - rest * job.row_groups, part);
        if (part >= task.part.count) continue;
        token_task &kept = shared_memory<token_shared<HeadSize>>().task;
        __syncthreads();
        if (threadIdx.x == 0) {
            kept = task;
            kept.scale = scale_at(job.attention, task.tile.position), kept.index = index;
        }
        __syncthreads();
        attend<HeadSize, Quantised>(job, kept);
        index = kept.index;
    }
    wait_for_earlier_kernels();
}

} // namespace

void cuda_attend_tokens(cuda_device *device, cuda_attention *attention,
                        const cuda_split_space *split) {
    int rows = attention->row_count;
    attention->output.parts =
        attention->output.tile ? 1
                               : attention->heads * pieces_in(attention->head_size, MERGED_COLUMNS);
    attention_job job = job_for(attention, split, cuda_tuned(device, "token_split_keys", 256));
    int each = job.row_groups = attention->kv_heads * pieces_in(job.sharing, LINES);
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
