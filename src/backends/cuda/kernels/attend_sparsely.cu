/* Attention to the groups of positions that an indexer chooses. Rows go in waves: their groups are
 * scored, the best are chosen, spans of those are attended to, and the partials are folded. Every
 * row goes alone, so its result does not depend on the others. */
#include "backends/cuda/kernels/cache.cuh"

namespace {

constexpr int THREADS = CUDA_SPARSE_SPAN, BUNDLE = 4; /* heads that read a position together */
constexpr int DIGITS = 256;
static_assert(DIGITS == THREADS, "each thread clears one count");

struct sparse_job {
    cuda_attention attention;
    cuda_indexer indexer;
    int first_row, rows; /* of the wave */
};

/* Lines 0 to 31 are the positions' keys, and the rest the groups'. */
__device__ __forceinline__ uint16_t *index_line(const sparse_job &job, int block, int line) {
    const cuda_indexer &x = job.indexer;
    uint8_t *slab = slab_of(job.attention, block, line / x.lines_in_slab);
    return reinterpret_cast<uint16_t *>(slab + x.lines_offset) +
           line % x.lines_in_slab * x.head_size;
}

__device__ __forceinline__ const int32_t *blocks_of(const cuda_attention &job, int row) {
    int low = 0, high = job.tile_count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (job.tiles[middle].first_row <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return job.lists + job.tiles[low].blocks_at;
}

__device__ __forceinline__ int whole_groups(const sparse_job &job, int row) {
    return (job.attention.rows[row].position + 1) / job.indexer.group_size;
}

/* Positions. */
__device__ __forceinline__ int dropped_count(const sparse_job &job, int row) {
    return greater(whole_groups(job, row) - job.indexer.chosen, 0) * job.indexer.group_size;
}

__device__ __forceinline__ int seen_count(const sparse_job &job, int row) {
    return job.attention.rows[row].position + 1 - dropped_count(job, row);
}

__device__ __forceinline__ void unpack_halves(uint4 packed, float (&out)[8]) {
    const unsigned pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 8; i++) out[i] = low_half(pairs[i / 2] >> 16 * (i % 2));
}

/* ---- The indexer's cache ---- */

__global__ void __launch_bounds__(THREADS) index_kernel(const __grid_constant__ sparse_job job) {
    begin_kernel();
    int size = job.indexer.head_size;
    for (int row = blockIdx.x; row < job.rows; row += gridDim.x) {
        const cuda_row &at = job.attention.rows[row];
        uint16_t *line = index_line(job, at.block, at.position % CUDA_BLOCK_TOKENS);
        for (int i = threadIdx.x; i < size; i += THREADS)
            line[i] = half_bits(job.indexer.keys[(size_t)row * size + i]);
    }
}

/* For each row that ends a group. */
__global__ void __launch_bounds__(THREADS) pool_kernel(const __grid_constant__ sparse_job job) {
    begin_kernel();
    const cuda_indexer &x = job.indexer;
    for (int row = blockIdx.x; row < job.rows; row += gridDim.x) {
        const cuda_row &at = job.attention.rows[row];
        if ((at.position + 1) % x.group_size != 0) continue;
        int first = at.position + 1 - x.group_size, slot = first % CUDA_BLOCK_TOKENS;
        auto mean = [&](int column) {
            float sum = 0.0F;
            for (int i = 0; i < x.group_size; i++)
                sum += low_half(index_line(job, at.block, slot + i)[column]);
            return sum / (float)x.group_size;
        };
        float squares = 0.0F;
        for (int i = threadIdx.x; i < x.head_size; i += THREADS) squares += mean(i) * mean(i);
        squares = block_reduce(squares, add_values(), shared_memory<reduce_space>());
        float factor = 1.0F / sqrtf(squares / (float)x.head_size + x.epsilon);
        auto normed = [&](int column) { return mean(column) * factor * x.gains[column]; };
        const cuda_turn &turn = x.turn;
        const float *frequencies =
            turn.long_frequencies && at.is_long ? turn.long_frequencies : turn.frequencies;
        uint16_t *key = index_line(job, at.block, CUDA_BLOCK_TOKENS + slot / x.group_size);
        for (int i = threadIdx.x; i < x.head_size; i += THREADS) {
            float value = normed(i), sine, cosine;
            if (i < 2 * turn.pairs) {
                float partner = i < turn.pairs ? -normed(i + turn.pairs) : normed(i - turn.pairs);
                sincosf((float)first * frequencies[i % turn.pairs], &sine, &cosine);
                value = (value * cosine + partner * sine) * turn.magnitude;
            }
            key[i] = half_bits(value);
        }
    }
}

/* ---- Choosing ---- */

/* The tasks are [run of groups][row], and a thread takes a group. */
__global__ void __launch_bounds__(THREADS) score_kernel(const __grid_constant__ sparse_job job) {
    begin_kernel();
    const cuda_indexer &x = job.indexer;
    int tasks = pieces_in(x.most_groups, THREADS) * job.rows;
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        int token = task % job.rows, row = job.first_row + token;
        int group = task / job.rows * THREADS + threadIdx.x, groups = whole_groups(job, row);
        if (groups <= x.chosen || group >= groups) continue;
        int position = group * x.group_size;
        const uint4 *key = reinterpret_cast<const uint4 *>(
            index_line(job, blocks_of(job.attention, row)[position / CUDA_BLOCK_TOKENS],
                       CUDA_BLOCK_TOKENS + position % CUDA_BLOCK_TOKENS / x.group_size));
        const float *query = x.queries + (size_t)row * x.heads * x.head_size;
        float total = 0.0F;
        for (int head = 0; head < x.heads; head++) {
            float sum = 0.0F, values[8];
            for (int piece = 0; piece < x.head_size / 8; piece++, query += 8) {
                unpack_halves(key[piece], values);
#pragma unroll
                for (int i = 0; i < 8; i++) sum += values[i] * query[i];
            }
            total += sum > 0.0F ? sum : 0.0F;
        }
        x.scores[(size_t)token * x.most_groups + group] = total;
    }
}

struct choice_space {
    int counts[DIGITS], above[THREADS], equal[THREADS];
};

/* As indexer_choose does it. Each thread then lists those of a run of groups. */
__device__ __forceinline__ void choose(const float *scores, int count, int wanted,
                                       int32_t *chosen) {
    choice_space &space = shared_memory<choice_space>();
    unsigned lowest = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        space.counts[threadIdx.x] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += THREADS) {
            unsigned bits = __float_as_uint(scores[i]);
            if ((bits & known) == lowest) atomicAdd(&space.counts[bits >> shift & (DIGITS - 1)], 1);
        }
        __syncthreads();
        unsigned digit = DIGITS - 1;
        while (digit > 0 && space.counts[digit] < wanted) wanted -= space.counts[digit--];
        lowest |= digit << shift, known |= (DIGITS - 1U) << shift;
        __syncthreads();
    }
    int run = pieces_in(count, THREADS), first = threadIdx.x * run,
        end = lesser(first + run, count);
    int above = 0, equal = 0;
    for (int i = first; i < end; i++)
        above += __float_as_uint(scores[i]) > lowest, equal += __float_as_uint(scores[i]) == lowest;
    space.above[threadIdx.x] = above, space.equal[threadIdx.x] = equal;
    __syncthreads();
    above = equal = 0;
    for (unsigned i = 0; i < threadIdx.x; i++) above += space.above[i], equal += space.equal[i];
    chosen += above + lesser(equal, wanted);
    for (int i = first; i < end; i++) {
        unsigned bits = __float_as_uint(scores[i]);
        if (bits > lowest || (bits == lowest && equal++ < wanted)) *chosen++ = i;
    }
}

__global__ void __launch_bounds__(THREADS) choose_kernel(const __grid_constant__ sparse_job job) {
    begin_kernel();
    const cuda_indexer &x = job.indexer;
    for (int token = blockIdx.x; token < job.rows; token += gridDim.x) {
        int groups = whole_groups(job, job.first_row + token);
        if (groups > x.chosen)
            choose(x.scores + (size_t)token * x.most_groups, groups, x.chosen,
                   x.choices + (size_t)token * x.chosen);
    }
}

/* ---- Attending ---- */

struct span_space {
    reduce_space reduction;
    const uint8_t *values[THREADS];
    float shares[THREADS][BUNDLE]; /* times the value's scale */
};

/* The largest score, the total, and then the sums. */
__device__ __forceinline__ float *partial_of(const sparse_job &job, int token, int head, int span) {
    size_t index = ((size_t)token * job.attention.heads + head) * job.indexer.spans + span;
    return job.indexer.partials + index * (2 + job.attention.head_size);
}

__device__ __forceinline__ int seen_position(const sparse_job &job, int token, int index) {
    const cuda_indexer &x = job.indexer;
    int dropped = dropped_count(job, job.first_row + token), rank = index / x.group_size;
    if (!dropped || rank >= x.chosen) return index + dropped;
    return x.choices[(size_t)token * x.chosen + rank] * x.group_size + index % x.group_size;
}

/* A thread scores a position, and then weighs a column. `first` counts the heads of `kv_head`. */
template <bool Quantised>
__device__ __forceinline__ void attend_span(const sparse_job &job, int token, int kv_head,
                                            int first, int span) {
    const cuda_attention &a = job.attention;
    span_space &space = shared_memory<span_space>();
    int row = job.first_row + token, sharers = a.heads / a.kv_heads;
    int count = lesser(THREADS, seen_count(job, row) - span * THREADS);
    if (count <= 0) return;
    int position = seen_position(job, token, span * THREADS + lesser(threadIdx.x, count - 1));
    int line = position % CUDA_BLOCK_TOKENS, value_line = CUDA_BLOCK_TOKENS + line;
    cached_lines from =
        lines_of(a, slab_of(a, blocks_of(a, row)[position / CUDA_BLOCK_TOKENS], kv_head));
    float scores[BUNDLE] = {};
    for (int piece = 0; piece < a.head_size / 8; piece++) {
        float key[8], query[8];
        unpack_halves(cached_halves<Quantised>(read_cached<Quantised>(a, from, line, piece)), key);
#pragma unroll
        for (int h = 0; h < BUNDLE; h++) {
            const uint16_t *queries = query_lines_of(a, kv_head, row) +
                                      lesser(first + h, sharers - 1) * padded_head_size(a);
            unpack_halves(reinterpret_cast<const uint4 *>(queries)[piece], query);
#pragma unroll
            for (int i = 0; i < 8; i++) scores[h] += key[i] * query[i];
        }
    }
    auto partial = [&](int h) {
        return partial_of(job, token, kv_head * sharers + first + h, span);
    };
#pragma unroll
    for (int h = 0; h < BUNDLE; h++) {
        float score = scores[h] * a.scale,
              peak = block_reduce(score, keep_larger(), space.reduction);
        float share = (int)threadIdx.x < count ? expf(score - peak) : 0.0F;
        float total = block_reduce(share, add_values(), space.reduction);
        space.shares[threadIdx.x][h] = Quantised ? share * from.scales[value_line] : share;
        if (threadIdx.x == 0 && first + h < sharers) partial(h)[0] = peak, partial(h)[1] = total;
    }
    space.values[threadIdx.x] = from.bytes + value_line * a.head_size * (Quantised ? 1 : 2);
    __syncthreads();
    for (int column = threadIdx.x; column < a.head_size; column += THREADS) {
        float sums[BUNDLE] = {};
#pragma unroll 8
        for (int i = 0; i < count; i++) {
            float value =
                Quantised ? signed_byte(space.values[i][column], 0)
                          : low_half(reinterpret_cast<const uint16_t *>(space.values[i])[column]);
#pragma unroll
            for (int h = 0; h < BUNDLE; h++) sums[h] += space.shares[i][h] * value;
        }
#pragma unroll
        for (int h = 0; h < BUNDLE; h++)
            if (first + h < sharers) partial(h)[2 + column] = sums[h];
    }
}

__host__ __device__ inline int bundles_in_head(const cuda_attention &a) {
    return pieces_in(a.heads / a.kv_heads, BUNDLE);
}

/* The tasks are [span][row][kv head][bundle]. */
template <bool Quantised>
__global__ void __launch_bounds__(THREADS, 2) span_kernel(const __grid_constant__ sparse_job job) {
    begin_kernel();
    int each = bundles_in_head(job.attention), bundles = each * job.attention.kv_heads;
    for (int task = blockIdx.x; task < job.indexer.spans * job.rows * bundles; task += gridDim.x)
        attend_span<Quantised>(job, task / bundles % job.rows, task % bundles / each,
                               task % each * BUNDLE, task / bundles / job.rows);
}

/* The tasks are [row][head]. */
__global__ void __launch_bounds__(THREADS) fold_kernel(const __grid_constant__ sparse_job job) {
    begin_kernel();
    const cuda_attention &a = job.attention;
    for (int task = blockIdx.x; task < job.rows * a.heads; task += gridDim.x) {
        int token = task / a.heads, head = task % a.heads, row = job.first_row + token;
        int spans = pieces_in(seen_count(job, row), THREADS);
        for (int column = threadIdx.x; column < a.head_size; column += THREADS) {
            float peak = -INFINITY, total = 0.0F, sum = 0.0F;
            for (int span = 0; span < spans; span++)
                peak = fmaxf(peak, partial_of(job, token, head, span)[0]);
            for (int span = 0; span < spans; span++) {
                const float *partial = partial_of(job, token, head, span);
                float factor = expf(partial[0] - peak);
                total += partial[1] * factor, sum += partial[2 + column] * factor;
            }
            a.out[((size_t)row * a.heads + head) * a.head_size + column] = sum / total;
        }
    }
}

} // namespace

void cuda_attend_sparsely(cuda_device *device, const cuda_attention *attention,
                          const cuda_indexer *indexer) {
    constexpr int BLOCKS_EACH = 8; /* multiprocessor; most tasks of a short context are empty */
    sparse_job job = {*attention, *indexer, 0, attention->row_count};
    auto run = [&](const char *task, void (*kernel)(sparse_job), int tasks, size_t shared_bytes) {
        launch_tasks(device, task, kernel, attention->row_count,
                     lesser(tasks, BLOCKS_EACH * device->multiprocessors), THREADS, shared_bytes,
                     job);
    };
    cuda_store_heads(device, attention);
    run("caching an indexer's keys", index_kernel, job.rows, 0);
    run("pooling an indexer's keys", pool_kernel, job.rows, sizeof(reduce_space));
    int bundles = attention->kv_heads * bundles_in_head(*attention);
    for (; job.first_row < attention->row_count; job.first_row += job.rows) {
        job.rows = lesser(CUDA_SPARSE_WAVE, attention->row_count - job.first_row);
        if (indexer->most_groups > indexer->chosen) {
            run("scoring groups", score_kernel, pieces_in(indexer->most_groups, THREADS) * job.rows,
                0);
            run("choosing groups", choose_kernel, job.rows, sizeof(choice_space));
        }
        run("attending to groups",
            attention->cache.quantised ? span_kernel<true> : span_kernel<false>,
            indexer->spans * job.rows * bundles, sizeof(span_space));
        run("folding spans", fold_kernel, job.rows * attention->heads, 0);
    }
}
