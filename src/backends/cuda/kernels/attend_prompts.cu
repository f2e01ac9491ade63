/* Flash attention over the paged cache, for steps in which a sequence has several new tokens.
 *
 * A block takes the lines of a tile that share a KV head, sixteen to a warp. It copies a stage of
 * keys and values to shared memory while it works on the one before. Queries, scores, weights and
 * sums never leave registers.
 *
 * A wide head's sums are more than a warp's registers hold. Two warps then score the same lines and
 * sum half of the columns each, and read their queries anew for each stage. */
#include "backends/cuda/kernels/attention.cuh"

namespace {

constexpr int SIDE = CUDA_FRAGMENT, WARPS = CUDA_QUERY_LINES / SIDE, THREADS = WARPS * WARP;

/* The f16 keys, then the values, in pieces of eight columns. HeadSize is the largest that it takes.
 */
template <int HeadSize, int Keys> struct stage {
    static constexpr int PIECES = HeadSize / 8;
    uint4 pieces[2 * Keys][PIECES];

    /* Each line is shuffled, so that a piece of eight lines in a row lies in different banks. */
    __device__ uint4 *at(int line, int piece) { return &pieces[line][piece ^ line % 8]; }
};

/* What a block works on. The grid is [tile][KV head][part]. */
struct tile_task {
    cuda_tile tile;
    int group, lines;
    int earliest; /* position that any line sees */
    context_part part;

    /* Later tiles have more to read, so they start first. */
    __device__ tile_task(const attention_job &job, int keys)
        : tile(job.attention.tiles[gridDim.x - 1 - blockIdx.x]),
          group(job.attention.heads / job.attention.kv_heads), lines(tile.row_count * group),
          earliest(first_seen(job.attention, tile.position)),
          part(job, blockIdx.x * gridDim.y + blockIdx.y, blockIdx.z, earliest,
               tile.position + tile.row_count, keys) {}

    __device__ float *output(const cuda_attention &job, int line) const {
        size_t head = (size_t)(tile.first_row + line / group) * job.heads + blockIdx.y * group;
        return job.out + (head + line % group) * job.head_size;
    }
};

/* Positions that no line sees become zeros: they may hold NaN, which a weight of zero would not
 * cancel. So do columns past the head's end. */
template <bool Quantised, int HeadSize, int Keys>
__device__ __forceinline__ void fill_lines(const cuda_attention &job, const tile_task &task,
                                           int first, stage<HeadSize, Keys> &to) {
    constexpr int PIECES = HeadSize / 8, RUN = lesser(Keys, CUDA_BLOCK_TOKENS); /* in one slab */
    int piece = threadIdx.x % PIECES, last_piece = job.head_size / 8 - 1;
#pragma unroll
    for (int run = 0; run < Keys; run += RUN) {
        int held = lesser(greater(first + run, task.earliest), task.part.end - 1);
        uint8_t *slab =
            slab_of(job, job.lists[task.tile.blocks_at + held / CUDA_BLOCK_TOKENS], blockIdx.y);
#pragma unroll
        for (int i = 0; i < 2 * RUN * PIECES / THREADS; i++) {
            int is_value = i % 2, key = run + i / 2 * (THREADS / PIECES) + threadIdx.x / PIECES;
            int position = first + key, from = lesser(piece, last_piece);
            int line = is_value * CUDA_BLOCK_TOKENS + (unsigned)position % CUDA_BLOCK_TOKENS;
            bool is_seen =
                position >= task.earliest && position < task.part.end && piece <= last_piece;
            uint4 *place = to.at(is_value * Keys + key, piece);
            if (Quantised) {
                uint4 halves =
                    cached_halves<true>(read_cached<true>(job, lines_of(job, slab), line, from));
                *place = is_seen ? halves : make_uint4(0, 0, 0, 0);
            } else {
                copy_async(place, reinterpret_cast<uint4 *>(slab) + line * (last_piece + 1) + from,
                           is_seen);
            }
        }
    }
}

template <class Stage>
__device__ __forceinline__ void fill_stage(const cuda_attention &job, const tile_task &task,
                                           int first, Stage &to) {
    if (job.cache.quantised)
        fill_lines<true>(job, task, first, to);
    else
        fill_lines<false>(job, task, first, to);
    commit_copies();
}

/* A warp's sixteen lines, of which lane 4 g + t has a share of lines g and g + 8. */
template <int HeadSize, int Keys> struct warp_attention {
    static constexpr bool WIDE = HeadSize > CUDA_NARROW_HEAD;
    static constexpr int PARTS = WIDE ? 2 : 1, COLUMNS = HeadSize / PARTS;
    static constexpr bool HOLDS_QUERIES = HeadSize <= 128;
    using products = float[Keys / 8][4];

    const cuda_attention &job;
    const tile_task &task;
    const uint16_t *query_lines[2];
    int positions[2];
    float scales[2];
    running_softmax softmax[2];
    unsigned queries[HOLDS_QUERIES ? HeadSize / SIDE : 1][4];
    float sums[COLUMNS / 8][4] = {};

    __device__ static int lane() { return threadIdx.x % WARP; }
    __device__ static int first_line() { return threadIdx.x / WARP / PARTS * SIDE; }
    __device__ static int first_column() { return threadIdx.x / WARP % PARTS * COLUMNS; }
    __device__ static int line_of(int half) { return first_line() + 8 * half + lane() / 4; }

    __device__ __forceinline__ warp_attention(const cuda_attention &job, const tile_task &task)
        : job(job), task(task) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int line = lesser(line_of(half), task.lines - 1); /* spare lanes repeat the last */
            query_lines[half] =
                query_lines_of(job, blockIdx.y, task.tile.first_row) + line * padded_head_size(job);
            positions[half] = task.tile.position + line / task.group;
            scales[half] = scale_at(job, positions[half]);
            if (job.sinks && blockIdx.z == 0)
                softmax[half].add_sink(job.sinks[blockIdx.y * task.group + line % task.group]);
        }
        if constexpr (HOLDS_QUERIES) {
#pragma unroll
            for (int i = 0; i < HeadSize / SIDE; i++) read_queries(i, queries[i]);
        }
    }

    /* Past the head's end its last columns stand in, and meet keys of zero. */
    __device__ __forceinline__ void read_queries(int fragment, unsigned (&out)[4]) const {
        int column = lesser(fragment * SIDE, padded_head_size(job) - SIDE) + lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = *reinterpret_cast<const unsigned *>(query_lines[i % 2] + column + i / 2 * 8);
    }

    __device__ __forceinline__ void score(stage<HeadSize, Keys> &from, products &scores) {
        /* Unrolled further, the loads of a wide head's queries push the sums out of registers. */
#pragma unroll(HOLDS_QUERIES ? 8 : 2)
        for (int i = 0; i < HeadSize / SIDE; i++) {
            unsigned(&query)[4] = queries[HOLDS_QUERIES ? i : 0], keys[4];
            if (!HOLDS_QUERIES) read_queries(i, query);
#pragma unroll
            for (int key = 0; key < Keys; key += SIDE) {
                load_matrices(keys,
                              from.at(key + lane() / 16 * 8 + lane() % 8, 2 * i + lane() / 8 % 2));
                mma_16x8x16(scores[key / 8], query, keys[0], keys[1]);
                mma_16x8x16(scores[key / 8 + 1], query, keys[2], keys[3]);
            }
        }
    }

    __device__ __forceinline__ void scale_and_mask(int first, products &scores) const {
#pragma unroll
        for (int i = 0; i < Keys / 2; i++) scores[i / 4][i % 4] *= scales[i / 2 % 2];
        if (job.cap != 0.0F)
#pragma unroll
            for (int i = 0; i < Keys / 2; i++)
                scores[i / 4][i % 4] = capped(job, scores[i / 4][i % 4]);
        int last = task.tile.position + task.tile.row_count - 1;
        if (first >= first_seen(job, last) && first + Keys - 1 <= task.tile.position) return;
#pragma unroll
        for (int i = 0; i < Keys / 2; i++) {
            int key = first + i / 4 * 8 + lane() % 4 * 2 + i % 2, position = positions[i / 2 % 2];
            if (key > position || key < first_seen(job, position)) scores[i / 4][i % 4] = -INFINITY;
        }
    }

    __device__ __forceinline__ void raise_softmax(const products &scores) {
        float largest[2] = {-FLT_MAX, -FLT_MAX};
#pragma unroll
        for (int i = 0; i < Keys / 2; i++)
            largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i / 4][i % 4]);
        const float shrinks[2] = {softmax[0].raise(largest[0]), softmax[1].raise(largest[1])};
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i++) sums[i / 4][i % 4] *= shrinks[i / 2 % 2];
    }

    __device__ __forceinline__ void add_values(stage<HeadSize, Keys> &from,
                                               const products &scores) {
#pragma unroll
        for (int key = 0; key < Keys; key += SIDE) {
            unsigned weights[4], values[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *pair = &scores[key / 8 + i / 2][i % 2 * 2];
                weights[i] = softmax[i % 2].weigh(pair[0], pair[1]);
            }
#pragma unroll
            for (int piece = 0; piece < COLUMNS / 8; piece += 2) {
                load_matrices_transposed(values, from.at(Keys + key + lane() % 16,
                                                         first_column() / 8 + piece + lane() / 16));
                mma_16x8x16(sums[piece], weights, values[0], values[1]);
                mma_16x8x16(sums[piece + 1], weights, values[2], values[3]);
            }
        }
    }

    __device__ __forceinline__ void take_stage(stage<HeadSize, Keys> &from, int first) {
        products scores = {};
        score(from, scores);
        scale_and_mask(first, scores);
        raise_softmax(scores);
        add_values(from, scores);
    }

    __device__ __forceinline__ void write(const attention_job &whole_job) const {
        bool is_whole = task.part.count == 1;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = warp_reduce<4>(softmax[half].total, ::add_values());
            int line = line_of(half);
            if (line >= task.lines) continue;
            float *out = is_whole ? task.output(job, line)
                                  : task.part.partial_line(whole_job, blockIdx.z, line);
            float factor = is_whole ? 1.0F / total : 1.0F;
            int column = first_column() + lane() % 4 * 2;
#pragma unroll
            for (int i = 0; i < COLUMNS / 8; i++)
                if (column + 8 * i < job.head_size)
                    *reinterpret_cast<float2 *>(out + column + 8 * i) =
                        make_float2(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
            if (!is_whole && column == 0)
                *reinterpret_cast<float2 *>(out + job.head_size) =
                    make_float2(softmax[half].largest, total);
        }
    }
};

template <int HeadSize, int Keys>
__global__ void __launch_bounds__(THREADS, HeadSize *Keys <= 4096 ? 3 : 1)
    prompts_kernel(const __grid_constant__ attention_job job) {
    let_next_kernel_start();
    const cuda_attention &attention = job.attention;
    const tile_task task(job, Keys);
    if ((int)blockIdx.z >= task.part.count) return;
    wait_for_earlier_kernels();

    stage<HeadSize, Keys> *stages = &shared_memory<stage<HeadSize, Keys>>(); /* two */
    fill_stage(attention, task, task.part.first, stages[0]);
    warp_attention<HeadSize, Keys> state(attention, task);
    bool has_lines = state.first_line() < task.lines; /* the same for a whole warp */
    for (int first = task.part.first, turn = 0; first < task.part.end; first += Keys, turn ^= 1) {
        wait_for_copies<0>();
        __syncthreads(); /* this stage is whole, and every warp has done with the other */
        if (first + Keys < task.part.end)
            fill_stage(attention, task, first + Keys, stages[turn ^ 1]);
        if (has_lines) state.take_stage(stages[turn], first);
    }
    if (has_lines) state.write(job);
    merge_parts(job, task.part, task.lines, [&](int line, int column, float4 result) {
        if (column < attention.head_size)
            *reinterpret_cast<float4 *>(task.output(attention, line) + column) = result;
    });
}

template <int HeadSize, int Keys> void launch_prompts(cuda_device *device, attention_job job) {
    constexpr size_t SHARED_BYTES = 2 * sizeof(stage<HeadSize, Keys>);
    static_assert(SHARED_BYTES <= 64 * 1024, "the most that compute capability 7.5 gives a block");
    int tiles = job.attention.tile_count, kv_heads = job.attention.kv_heads;
    job.splits = count_splits(device, blocks_wanted(device, &job.split), tiles * kv_heads);
    dim3 grid(tiles, kv_heads, job.splits);
    launch(device, "attending to a prompt", prompts_kernel<HeadSize, Keys>, grid, THREADS,
           SHARED_BYTES, job);
}

} // namespace

void cuda_attend_prompts(cuda_device *device, const cuda_attention *attention,
                         const cuda_split_space *split) {
    bool is_busy = 2 * attention->tile_count * attention->kv_heads > device->multiprocessors;
    attention_job job =
        job_for(attention, split, cuda_tuned(device, "prompt_split_keys", is_busy ? 512 : 128));
    /* Longer stages spend less on the softmax, where there is room for several blocks of them. */
    bool is_long =
        cuda_tuned(device, "prompt_keys", device->shared_limit > 128 * 1024 ? 64 : 32) == 64;
    with_head_size(attention->head_size, [&](auto size) {
        constexpr int SIZE = decltype(size)::value;
        if (SIZE == 128 && is_long) return launch_prompts<128, 64>(device, job);
        launch_prompts<SIZE, SIZE == 64 ? 64 : SIZE <= CUDA_NARROW_HEAD ? 32 : 16>(device, job);
    });
}
