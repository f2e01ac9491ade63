/* Latent attention. A line is one head of one token. A block takes 16 lines of a tile, and holds a
 * slab of the cache at a time in shared memory, where it serves as both keys and values. When lines
 * are few, the context is split among blocks too, and a last kernel merges their results. */
#include "backends/cuda/kernels/mma.cuh"
#include "backends/cuda/latent.h"

namespace {

constexpr int LINES = CUDA_FRAGMENT, WARPS = CUDA_BLOCK_TOKENS / 8, THREADS = WARPS * WARP;
constexpr int OCTETS = CUDA_MAX_LATENT_SIZE / 8 / WARPS; /* of output columns, in a warp */
constexpr int MOST_SPLITS = 64, LEAST_SPLIT_SLABS = 2;
constexpr int SCORE_STRIDE = CUDA_BLOCK_TOKENS + 8;
constexpr float NO_PEAK = -1e30F; /* finite, so that a line that sees nothing weighs nothing */

struct latent_job : cuda_latent {
    int groups; /* of lines, in a tile */
    int splits;

    __host__ __device__ int width() const { return latent_size + rotary_size; }
    /* Of a line in shared memory, in eights of columns: odd, so that lines differ in their banks.
     */
    __host__ __device__ int stride() const { return 2 * pieces_in(width(), CUDA_FRAGMENT) + 1; }
    __device__ uint8_t *slab(int block) const {
        return cache.slabs + (size_t)block * cache.slab_bytes;
    }
    __device__ float *scales(uint8_t *slab, int slot) const {
        return reinterpret_cast<float *>(slab + CUDA_BLOCK_TOKENS * width()) + 2 * slot;
    }
    /* A line's sums, its peak and its total. */
    __device__ float *partial(int group, int split, int line) const {
        return partials + (((size_t)group * splits + split) * LINES + line) * (latent_size + 2);
    }
};

/* ---- Storing ---- */

/* A warp for each row's latent, and one for its rotary key. */
__global__ void store_latents_kernel(const __grid_constant__ latent_job job) {
    begin_kernel();
    int lane = threadIdx.x % WARP, part = threadIdx.x / WARP;
    int size = part ? job.rotary_size : job.latent_size;
    for (int row = blockIdx.x; row < job.row_count; row += gridDim.x) {
        const float *x = (part ? job.rotary_keys : job.latents) + (size_t)row * size;
        uint8_t *slab = job.slab(job.rows[row].block);
        int slot = job.rows[row].position % CUDA_BLOCK_TOKENS;
        int first = slot * job.width() + part * job.latent_size;
        if (!job.cache.quantised) {
            for (int i = lane; i < size; i += WARP)
                reinterpret_cast<uint16_t *>(slab)[first + i] = half_bits(x[i]);
            continue;
        }
        unsigned bits = 0;
        for (int i = lane; i < size; i += WARP) bits = keep_larger()(bits, magnitude_bits(x[i]));
        float largest = __uint_as_float(warp_max(bits)), factor = stretch_factor(largest, 127.0F);
        for (int i = lane; i < size; i += WARP)
            slab[first + i] = (uint8_t)__float2int_rn(x[i] * factor);
        if (lane == 0) job.scales(slab, slot)[part] = largest / 127.0F;
    }
}

/* ---- Attending ---- */

/* Up to 16 lines of a tile. */
struct line_group {
    cuda_tile tile;
    int first, count; /* among the tile's lines; the count may be 0 or less */
    int heads, slabs, split_slabs;

    __device__ line_group(const latent_job &job, int index) {
        tile = job.tiles[index / job.groups];
        heads = job.heads;
        first = index % job.groups * LINES;
        count = lesser(LINES, tile.row_count * heads - first);
        slabs = position_of(LINES - 1) / CUDA_BLOCK_TOKENS + 1;
        split_slabs = greater(pieces_in(slabs, job.splits), LEAST_SPLIT_SLABS);
    }
    /* Lines past the last repeat it. */
    __device__ int position_of(int line) const {
        return tile.position + (first + lesser(line, count - 1)) / heads;
    }
    __device__ size_t index_of(int line) const {
        return (size_t)tile.first_row * heads + first + lesser(line, count - 1);
    }
};

__device__ __forceinline__ void load_queries(const latent_job &job, const line_group &lines,
                                             uint4 *queries) {
    for (int i = threadIdx.x; i < LINES * job.stride(); i += THREADS) {
        size_t line = lines.index_of(i / job.stride());
        int column = i % job.stride() * 8;
        float values[8] = {};
        if (column < job.width()) {
            const float *from = column < job.latent_size ? job.q + line * job.latent_size + column
                                                         : job.rotary_q + line * job.rotary_size +
                                                               (column - job.latent_size);
#pragma unroll
            for (int j = 0; j < 8; j++) values[j] = from[j];
        }
        queries[i] = pack_halves(values);
    }
}

/* Slots from `filled` on hold another sequence's leavings, and become zeros. */
__device__ __forceinline__ void load_slab(const latent_job &job, uint8_t *slab, int filled,
                                          uint4 *keys) {
    int pieces = job.width() / 8;
    for (int slot = threadIdx.x / WARP; slot < CUDA_BLOCK_TOKENS; slot += WARPS)
        for (int piece = threadIdx.x % WARP; piece < job.stride() - 1; piece += WARP) {
            bool is_present = slot < filled && piece < pieces;
            int index = is_present ? slot * pieces + piece : 0;
            uint4 *to = &keys[slot * job.stride() + piece];
            if (!job.cache.quantised) {
                copy_async(to, reinterpret_cast<const uint4 *>(slab) + index, is_present);
                continue;
            }
            uint2 codes = reinterpret_cast<const uint2 *>(slab)[index];
            float scale = job.scales(slab, is_present ? slot : 0)[8 * piece >= job.latent_size];
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                values[i] =
                    is_present ? scale * signed_byte(i < 4 ? codes.x : codes.y, i % 4) : 0.0F;
            *to = pack_halves(values);
        }
    commit_copies();
    wait_for_copies<0>();
}

/* Each warp scores eight slots. `first` is the slab's first position. */
__device__ __forceinline__ void score_slab(const latent_job &job, const line_group &lines,
                                           int first, const uint4 *queries, const uint4 *keys,
                                           float *scores) {
    int lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4, slots = threadIdx.x / WARP * 8;
    const unsigned *key = reinterpret_cast<const unsigned *>(keys + (slots + g) * job.stride()) + t;
    float sums[4] = {};
#pragma unroll 4
    for (int piece = 0; piece < job.stride() - 1; piece += 2) {
        unsigned query[4];
        load_matrices(query, &queries[lane % 16 * job.stride() + piece + lane / 16]);
        mma_16x8x16(sums, query, key[4 * piece], key[4 * piece + 4]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int line = g + i / 2 * 8, slot = slots + 2 * t + i % 2;
        scores[line * SCORE_STRIDE + slot] =
            first + slot <= lines.position_of(line) ? sums[i] * job.scale * LOG2_E : -INFINITY;
    }
}

/* What a lane holds of lines g and g + 8. Every warp keeps all the peaks and totals, and a quarter
 * of the columns. */
struct running_softmax {
    float peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {}; /* the totals of this lane's slots alone */
    float sums[OCTETS][4] = {};
};

__device__ __forceinline__ int column_of(int octet) {
    return (octet * WARPS + threadIdx.x / WARP) * 8;
}

__device__ __forceinline__ void weigh_slab(const latent_job &job, const float *scores,
                                           const uint4 *keys, running_softmax &s) {
    int lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    unsigned shares[2][4];
    float shrinks[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float mine[8], peak = s.peaks[half];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            mine[i] = scores[(g + 8 * half) * SCORE_STRIDE + i / 2 * 8 + 2 * t + i % 2];
            peak = fmaxf(peak, mine[i]);
        }
        peak = warp_reduce<4>(peak, keep_larger());
        shrinks[half] = rough_exp2(s.peaks[half] - peak);
        s.peaks[half] = peak;
        s.totals[half] *= shrinks[half];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float low = rough_exp2(mine[2 * i] - peak), high = rough_exp2(mine[2 * i + 1] - peak);
            s.totals[half] += low + high;
            shares[i / 2][i % 2 * 2 + half] = pack_halves(low, high);
        }
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        if (column_of(octet) >= job.latent_size) continue;
        unsigned values[4];
        load_matrices_transposed(values, &keys[lane * job.stride() + column_of(octet) / 8]);
#pragma unroll
        for (int i = 0; i < 4; i++) s.sums[octet][i] *= shrinks[i / 2];
        mma_16x8x16(s.sums[octet], shares[0], values[0], values[1]);
        mma_16x8x16(s.sums[octet], shares[1], values[2], values[3]);
    }
}

__device__ __forceinline__ void write_lines(const latent_job &job, const line_group &lines,
                                            int group, int split, const running_softmax &s) {
    int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    bool is_whole = job.splits == 1;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int line = g + 8 * half;
        float total = warp_reduce<4>(s.totals[half], add_values());
        if (line >= lines.count) continue;
        float *out = is_whole ? job.out + lines.index_of(line) * job.latent_size
                              : job.partial(group, split, line);
        float factor = is_whole ? rough_inverse(total) : 1.0F;
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++)
            if (column_of(i / 2) < job.latent_size)
                out[column_of(i / 2) + 2 * t + i % 2] = s.sums[i / 2][2 * half + i % 2] * factor;
        if (is_whole || t > 0 || threadIdx.x >= WARP) continue;
        out[job.latent_size] = s.peaks[half];
        out[job.latent_size + 1] = total;
    }
}

/* The tasks are [split][group], so that those with work come first. */
__global__ void __launch_bounds__(THREADS, 2)
    attend_latents_kernel(const __grid_constant__ latent_job job) {
    begin_kernel();
    uint4 *queries = &shared_memory<uint4>(), *keys = queries + LINES * job.stride();
    float *scores = reinterpret_cast<float *>(keys + CUDA_BLOCK_TOKENS * job.stride());
    int groups = job.tile_count * job.groups;
    for (int task = blockIdx.x; task < groups * job.splits; task += gridDim.x) {
        const line_group lines(job, task % groups);
        int first = task / groups * lines.split_slabs;
        if (lines.count <= 0 || first >= lines.slabs) continue;
        load_queries(job, lines, queries);
        running_softmax softmax;
        for (int index = first; index < lesser(first + lines.split_slabs, lines.slabs); index++) {
            int position = index * CUDA_BLOCK_TOKENS;
            load_slab(job, job.slab(job.lists[lines.tile.blocks_at + index]),
                      lines.position_of(LINES - 1) + 1 - position, keys);
            __syncthreads();
            score_slab(job, lines, position, queries, keys, scores);
            __syncthreads();
            weigh_slab(job, scores, keys, softmax);
            __syncthreads();
        }
        write_lines(job, lines, task % groups, task / groups, softmax);
    }
}

/* The tasks are [group][line], and a thread has a column. */
__global__ void __launch_bounds__(CUDA_MAX_LATENT_SIZE, 2)
    merge_latents_kernel(const __grid_constant__ latent_job job) {
    begin_kernel();
    int size = job.latent_size, column = threadIdx.x;
    for (int task = blockIdx.x; task < job.tile_count * job.groups * LINES; task += gridDim.x) {
        const line_group lines(job, task / LINES);
        int line = task % LINES;
        if (line >= lines.count || column >= size) continue;
        float peak = NO_PEAK, total = 0.0F, sum = 0.0F;
#pragma unroll 4
        for (int split = 0; split < pieces_in(lines.slabs, lines.split_slabs); split++) {
            const float *part = job.partial(task / LINES, split, line);
            float higher = fmaxf(peak, part[size]);
            float kept = rough_exp2(peak - higher), added = rough_exp2(part[size] - higher);
            total = total * kept + part[size + 1] * added;
            sum = sum * kept + part[column] * added;
            peak = higher;
        }
        job.out[lines.index_of(line) * size + column] = sum * rough_inverse(total);
    }
}

int splits_for(const cuda_device *device, int groups) {
    return greater(1, lesser(device->multiprocessors / groups, MOST_SPLITS));
}

} // namespace

int64_t cuda_latent_partial_floats(const cuda_device *device, int32_t heads, int32_t latent_size) {
    int groups = pieces_in(heads, LINES);
    int64_t tasks = CUDA_FEW_ROWS * groups * splits_for(device, groups);
    return greater(tasks, device->multiprocessors) * (int64_t)LINES * (latent_size + 2);
}

void cuda_attend_latents(cuda_device *device, const cuda_latent *latent) {
    int rows = latent->row_count, tile_rows = rows > latent->tile_count ? CUDA_LATENT_TILE_ROWS : 1;
    latent_job job = {*latent, pieces_in(tile_rows * latent->heads, LINES), 1};
    int groups = job.tile_count * job.groups;
    /* In a step of few rows, a row's bits must not depend on the others. */
    job.splits = splits_for(device, rows <= CUDA_FEW_ROWS ? job.groups : groups);
    size_t shared_bytes = sizeof(uint4) * (LINES + CUDA_BLOCK_TOKENS) * job.stride() +
                          sizeof(float) * LINES * SCORE_STRIDE;
    launch_tasks(device, "storing latents", store_latents_kernel, rows, rows, 2 * WARP, 0, job);
    launch_tasks(device, "attending to latents", attend_latents_kernel, rows, groups * job.splits,
                 THREADS, shared_bytes, job);
    if (job.splits > 1)
        launch_tasks(device, "merging latents", merge_latents_kernel, rows, groups * LINES,
                     threads_for(job.latent_size, 1, CUDA_MAX_LATENT_SIZE), 0, job);
}
