/* Products of larger steps on any GPU, through cp.async and mma.sync. A block takes one job, and
 * all its warps both copy and multiply. */
#include "backends/cuda/kernels/tiles.cuh"

namespace {

constexpr int THREADS = TILE_WARPS * WARP;

template <int Tile> struct block_worker {
    static constexpr int INPUT_BYTES = Tile * CUDA_SLICE * 2;
    const tile_job &job;
    const tile_task<TILE_WARPS> &task;
    const cuda_matrix &matrix;
    const uint8_t *strip; /* the warp's own */

    __device__ static tile_token *tokens() { return &shared_memory<tile_token>(); }
    __device__ uint8_t *stage_at(int stage) const {
        return reinterpret_cast<uint8_t *>(tokens() + Tile) + stage * job.stage_bytes;
    }
    __device__ uint8_t *codebook() const { return stage_at(job.stages); }
    __device__ uint8_t *window_in(int stage) const {
        return stage_at(stage) + INPUT_BYTES + threadIdx.x / WARP * job.window;
    }

    __device__ __forceinline__ void fill(int stage, int slice) const {
        if (slice < task.end_slice) {
            const uint8_t *input = task.input_slice(job.product.input, slice);
            const uint8_t *window = strip + cuda_window_at(&matrix, slice);
#pragma unroll
            for (int i = 0; i < INPUT_BYTES / 16 / THREADS; i++) {
                int at = (i * THREADS + threadIdx.x) * 16;
                copy_async(stage_at(stage) + at, input + at);
            }
            for (int at = threadIdx.x % WARP * 16; at < cuda_window_bytes(&matrix); at += WARP * 16)
                copy_async(window_in(stage) + at, window + at);
        }
        commit_copies();
    }

    /* With HalfSums, a slice is summed in f16 and then added to the floats. */
    template <class Kind, bool HalfSums>
    __device__ __forceinline__ void add_slice(int stage, int slice, float (&sums)[Tile / 2]) const {
        int lane = threadIdx.x % WARP;
        const cell<Kind> weights(matrix, window_in(stage), slice, lane, codebook());
        const uint4 *lines = reinterpret_cast<const uint4 *>(stage_at(stage)) +
                             lane / 8 % 2 * Tile + lane / 16 * 8 + lane % 8;
        unsigned halves[Tile / 8][2] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            unsigned a[4], b[4];
            operand_of(weights, step, a);
#pragma unroll
            for (int j = 0; j < Tile / 8; j++) {
                if (j % 2 == 0) load_matrices(b, lines + 2 * step * Tile + 8 * j);
                if constexpr (HalfSums)
                    mma_16x8x16_halves(halves[j], a, b[j % 2 * 2], b[j % 2 * 2 + 1]);
                else
                    mma_16x8x16(reinterpret_cast<float(&)[4]>(sums[4 * j]), a, b[j % 2 * 2],
                                b[j % 2 * 2 + 1]);
            }
        }
#pragma unroll
        for (int i = 0; i < (HalfSums ? Tile / 2 : 0); i++)
            sums[i] += low_half(halves[i / 4][i / 2 % 2] >> i % 2 * 16);
    }

    template <class Kind, bool HalfSums>
    __device__ __forceinline__ void add_slices(float (&sums)[Tile / 2]) const {
#pragma unroll 1
        for (int slice = task.first_slice, stage = 0; slice < task.end_slice; slice++) {
            wait_for_all_copies_but(job.stages - 1);
            __syncthreads();
            add_slice<Kind, HalfSums>(stage, slice, sums);
            __syncthreads();
            fill(stage, slice + job.stages);
            if (++stage == job.stages) stage = 0;
        }
    }
};

template <int Tile, bool HalfSums, bool Books>
__global__ void __launch_bounds__(THREADS, 2)
    portable_kernel(const __grid_constant__ tile_job job) {
    begin_kernel();
    if ((int)blockIdx.x >= count_jobs(job)) return;
    const cuda_product &p = job.product;
    const tile_task<TILE_WARPS> task(job, blockIdx.x);
    const cuda_matrix &matrix = p.parts[task.part].matrix;
    int warp = threadIdx.x / WARP, expert = task.expert(p);
    const block_worker<Tile> worker = {job, task, matrix,
                                       matrix.strips + (size_t)task.strip_at(matrix, expert, warp) *
                                                           matrix.strip_bytes};
    if constexpr (Books) copy_codebook<THREADS>(worker.codebook(), matrix);
#pragma unroll 1
    for (int stage = 0; stage < job.stages; stage++) worker.fill(stage, task.first_slice + stage);
    if (threadIdx.x < Tile) worker.tokens()[threadIdx.x] = task.read_token(p, threadIdx.x);
    tile_sums<Tile, 1> sums;
    sums.read_units(matrix, task, expert, warp);
    with_kind<Books>(matrix, [&](auto kind) {
        /* Floats use all of f16's range, so their sums would not fit. */
        worker.template add_slices<decltype(kind), HalfSums && kind.CODES != CODES_F16>(
            sums.values[0]);
    });
    sums.finish(job, task, expert, warp, worker.tokens());
}

/* Smaller tiles wait on memory, and gain nothing from quicker sums. */
template <bool Books> auto kernel_for(const cuda_device *device, const cuda_operand &input) {
    bool has_half_sums = device->prefers_half_sums && !input.is_gated;
    return input.tile == 16   ? portable_kernel<16, false, Books>
           : input.tile == 32 ? portable_kernel<32, false, Books>
           : has_half_sums    ? portable_kernel<64, true, Books>
                              : portable_kernel<64, false, Books>;
}

} // namespace

void multiply_portably(cuda_device *device, const cuda_product &product,
                       const cuda_split_space &split) {
    tile_job job = job_for(product, split, TILE_WARPS);
    int table_bytes = product.input.tile * sizeof(tile_token) + largest_codebook(product);
    /* Two blocks on a multiprocessor hide each other's barriers, and on 7.5 their copies. */
    int room = (device->shared_limit - 1024) / 2 - table_bytes;
    if (room < job.stage_bytes) room = device->shared_limit - table_bytes;
    job.stages = device->capability < 80 ? 1 : lesser(room / job.stage_bytes, MOST_COPY_GROUPS);
    choose_splits(job, TILE_WARPS, 2 * device->multiprocessors, 0.5F);
    auto kernel =
        (has_codebooks(product) ? kernel_for<true> : kernel_for<false>)(device, product.input);
    launch(device, "multiplying", kernel, dim3(job.tiles * job.bands * job.splits), THREADS,
           table_bytes + job.stages * job.stage_bytes, job);
}
