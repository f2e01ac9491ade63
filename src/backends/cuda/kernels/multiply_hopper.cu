/* Products of larger steps on Hopper's wgmma. A block takes jobs in turn. Eight warps multiply, in
 * two groups of which one unpacks while the other's products run. Two more keep a ring filled: one
 * with weights, which need not wait for the kernel in front, and one with the input.
 *
 * Float weights are so large that few stages fit, and that the second-level cache is the limit. So
 * their room is given back as soon as they are in registers, and two blocks that take neighbouring
 * tiles each fetch half of them for both. */
#include "backends/cuda/kernels/tiles.cuh"

namespace {

constexpr int MOST_STAGES = 8;

template <int Tile, int Strips> struct design {
    static constexpr int BAND = TILE_WARPS * Strips;
    /* Only four warps together can give up registers. */
    static constexpr int THREADS = (TILE_WARPS + (Strips > 1 ? 4 : 2)) * WARP;
    static constexpr int BLOCKS = Tile < CUDA_LARGEST_TILE ? 2 : 1; /* on a multiprocessor */
};

struct handshake {
    uint64_t filled, emptied;
};

/* After this come the stages, and then a tile_token[Tile] for each job that may be under way. */
struct alignas(128) ring_barriers {
    handshake stages[MOST_STAGES];
    handshake floats[MOST_STAGES]; /* [stage][a warp's strip] */
};

/* A block's jobs may be of several matrices, so it reads their codebooks from device memory. */
template <int Tile, int Strips, bool Floats, bool Books> struct worker {
    using D = design<Tile, Strips>;
    using task_type = tile_task<D::BAND>;
    static constexpr int INPUT_BYTES = Tile * CUDA_SLICE * 2;
    static constexpr int PORTIONS = Floats ? Strips : 1; /* in which a stage's weights come */
    const tile_job &job;
    const cuda_product &p;
    ring_barriers &barriers;
    int stage = 0, phase = 0, table = 0;

    __device__ uint8_t *stage_at(int index) const {
        return block_memory + sizeof barriers + index * job.stage_bytes;
    }
    __device__ tile_token *tokens() const {
        return reinterpret_cast<tile_token *>(stage_at(job.stages)) + table * Tile;
    }
    __device__ handshake &for_input() const { return barriers.stages[stage]; }
    __device__ handshake &for_weights(int portion) const {
        return Floats ? barriers.floats[stage * Strips + portion] : for_input();
    }
    __device__ void next_stage() {
        if (++stage == job.stages) stage = 0, phase ^= 1;
    }

    template <class Work> __device__ __forceinline__ void for_each_task(Work work) {
#pragma unroll 1
        for (int index = blockIdx.x, count = count_jobs(job); index < count; index += gridDim.x) {
            work(task_type(job, index));
            if (++table > job.stages) table = 0;
        }
    }

    __device__ __forceinline__ void bring_weights(const task_type &task) {
        const cuda_matrix &matrix = p.parts[task.part].matrix;
        constexpr int EACH = D::BAND / PORTIONS;
        int lane = threadIdx.x % WARP, window = cuda_window_bytes(&matrix);
        bool shares = Floats && job.cluster > 1;
        bool copies = lane < EACH && (!shares || (lane ^ blockIdx.x) % 2 == 0);
        const uint8_t *strips[PORTIONS];
#pragma unroll
        for (int i = 0; i < PORTIONS; i++)
            strips[i] =
                matrix.strips + (size_t)task.strip_at(matrix, task.expert(p), lane * PORTIONS + i) *
                                    matrix.strip_bytes;
        uint64_t policy = cache_policy(job.tiles == job.cluster || p.role != ROLE_DENSE);
        for (int slice = task.first_slice; slice < task.end_slice; slice++, next_stage())
#pragma unroll
            for (int i = 0; i < PORTIONS; i++) {
                uint64_t *filled = &for_weights(i).filled;
                uint8_t *to = stage_at(stage) + INPUT_BYTES + (lane * PORTIONS + i) * job.window;
                const uint8_t *from = strips[i] + cuda_window_at(&matrix, slice);
                wait_for_phase(&for_weights(i).emptied, phase ^ 1);
                if (lane == 0) expect_bytes(filled, EACH * window);
                __syncwarp();
                if (copies && shares) copy_to_both(to, from, window, filled, policy);
                if (copies && !shares) copy_in_bulk(to, from, window, filled, policy);
            }
    }

    __device__ __forceinline__ void send_input(const task_type &task, int slice) {
        if (threadIdx.x % WARP == 0) {
            expect_bytes(&for_input().filled, INPUT_BYTES);
            copy_in_bulk(stage_at(stage), task.input_slice(p.input, slice), INPUT_BYTES,
                         &for_input().filled, cache_policy(false));
        }
        next_stage();
    }

    /* The tile's tokens go with its last slice. */
    __device__ __forceinline__ void bring_input(const task_type &task) {
        constexpr int EACH = pieces_in(Tile, WARP);
        for (int slice = task.first_slice; slice + 1 < task.end_slice; slice++) {
            wait_for_phase(&for_input().emptied, phase ^ 1);
            send_input(task, slice);
        }
        tile_token mine[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++)
            mine[i] = task.read_token(p, (i * WARP + threadIdx.x % WARP) % Tile);
        wait_for_phase(&for_input().emptied, phase ^ 1);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (int at = i * WARP + threadIdx.x % WARP; at < Tile) tokens()[at] = mine[i];
        __syncwarp();
        send_input(task, task.end_slice - 1);
    }

    /* A lane tells each block that fetches them. */
    __device__ __forceinline__ void give_back_floats(int portion) {
        int lane = threadIdx.x % WARP;
        __syncwarp();
        if (lane < job.cluster) arrive_in(lane, &for_weights(portion).emptied);
    }

    template <class Kind>
    __device__ __forceinline__ void add_slices(const task_type &task, int warp,
                                               tile_sums<Tile, Strips> &sums) {
        const cuda_matrix &matrix = p.parts[task.part].matrix;
#pragma unroll 1
        for (int slice = task.first_slice; slice < task.end_slice; slice++, next_stage()) {
            const uint8_t *input = stage_at(stage);
#pragma unroll
            for (int s = 0; s < Strips; s++) {
                if (s < PORTIONS) wait_for_phase(&for_weights(s).filled, phase);
                cell<Kind> weights(matrix, input + INPUT_BYTES + (warp * Strips + s) * job.window,
                                   slice, threadIdx.x % WARP, matrix.book.entries);
                unsigned a[STEPS][4];
#pragma unroll
                for (int step = 0; step < STEPS; step++) operand_of(weights, step, a[step]);
#pragma unroll
                for (int i = 0; i < 4 * STEPS; i++) settle(a[i / 4][i % 4]);
                if (Floats && s == 0) wait_for_phase(&for_input().filled, phase);
                wgmma_fence();
#pragma unroll
                for (int step = 0; step < STEPS; step++)
                    wgmma<Tile>(sums.values[s], a[step], input + step * Tile * 2 * sizeof(uint4));
                wgmma_commit();
                if (Floats) give_back_floats(s);
                wgmma_wait();
            }
            if (threadIdx.x % WARP == 0) arrive(&for_input().emptied);
        }
#pragma unroll
        for (int i = 0; i < Strips * Tile / 2; i++) settle(sums.values[i % Strips][i / Strips]);
    }

    __device__ __forceinline__ void multiply(const task_type &task, int warp) {
        const cuda_matrix &matrix = p.parts[task.part].matrix;
        tile_sums<Tile, Strips> sums;
        int expert = task.expert(p);
        sums.read_units(matrix, task, expert, warp);
        if constexpr (Floats)
            add_slices<cell_kind<CODES_F16>>(task, warp, sums);
        else
            with_kind<Books>(matrix,
                             [&](auto kind) { add_slices<decltype(kind)>(task, warp, sums); });
        sums.finish(job, task, expert, warp, tokens());
    }

    __device__ __forceinline__ void run() {
        int warp = uniform(threadIdx.x / WARP);
        if (threadIdx.x < MOST_STAGES) {
            open_barrier(&barriers.stages[threadIdx.x].filled, Floats ? 1 : 2);
            open_barrier(&barriers.stages[threadIdx.x].emptied, TILE_WARPS);
            if (Floats) open_barrier(&barriers.floats[threadIdx.x].filled, 1);
            if (Floats)
                open_barrier(&barriers.floats[threadIdx.x].emptied, TILE_WARPS * job.cluster);
        }
        Floats ? sync_cluster() : __syncthreads();
        if (warp >= TILE_WARPS) {
            if constexpr (Strips > 1) keep_registers<56>();
            if (warp != TILE_WARPS || p.role != ROLE_DENSE) wait_for_earlier_kernels();
            if (warp == TILE_WARPS) for_each_task([&](auto task) { bring_weights(task); });
            if (warp == TILE_WARPS + 1) for_each_task([&](auto task) { bring_input(task); });
        } else {
            if constexpr (Strips > 1) claim_registers<224>();
            wait_for_earlier_kernels();
            for_each_task([&](auto task) { multiply(task, warp); });
        }
        if (Floats) sync_cluster(); /* the other block may still tell this one of its progress */
    }
};

template <int Tile, int Strips, bool Floats, bool Books>
__global__ void __launch_bounds__(design<Tile, Strips>::THREADS, design<Tile, Strips>::BLOCKS)
    hopper_kernel(const __grid_constant__ tile_job job) {
    let_next_kernel_start();
    if constexpr (BUILT_FOR_HOPPER)
        worker<Tile, Strips, Floats, Books>{job, job.product, shared_memory<ring_barriers>()}.run();
}

template <int Tile, int Strips, bool Floats = false, bool Books = false> struct schedule {
    using D = design<Tile, Strips>;
    tile_job job;
    int places;
    float time;

    schedule(const cuda_device *device, const cuda_product &product, const cuda_split_space &split)
        : job(job_for(product, split, D::BAND)), places(device->multiprocessors * D::BLOCKS) {
        if (Floats && product.role == ROLE_DENSE && job.tiles % 2 == 0 && places % 2 == 0)
            job.cluster = 2;
        int room = (device->shared_limit + 1024) / D::BLOCKS - 1024;
        for (job.stages = MOST_STAGES; shared_bytes() > room;) job.stages--;
        int split_cost = cuda_tuned(device, "split_cost", Tile < CUDA_LARGEST_TILE ? 50 : 100);
        time = choose_splits(job, D::BAND, places, (float)split_cost * 0.01F);
    }

    int shared_bytes() const {
        return sizeof(ring_barriers) + job.stages * job.stage_bytes +
               (job.stages + 1) * Tile * sizeof(tile_token);
    }

    void queue(cuda_device *device) const {
        launch(device, "multiplying with wgmma", hopper_kernel<Tile, Strips, Floats, Books>,
               dim3(lesser(places, job.tiles * job.bands * job.splits)), D::THREADS, shared_bytes(),
               job, job.cluster);
    }
};

/* A band of twice the rows reads the input half as often, but makes half as many jobs. With floats,
 * reading counts for more. */
template <bool Floats>
void multiply_largest_tiles(cuda_device *device, const cuda_product &product,
                            const cuda_split_space &split) {
    const schedule<CUDA_LARGEST_TILE, 1, Floats> narrow(device, product, split);
    const schedule<CUDA_LARGEST_TILE, 2, Floats> wide(device, product, split);
    if (wide.time * (float)cuda_tuned(device, "wide_cost", Floats ? 150 : 190) < 100 * narrow.time)
        return wide.queue(device);
    narrow.queue(device);
}

} // namespace

void multiply_on_hopper(cuda_device *device, const cuda_product &product,
                        const cuda_split_space &split) {
    /* Smaller tiles share a look-up among few tokens, and need the codebook in shared memory. */
    if (has_codebooks(product) && product.input.tile < CUDA_LARGEST_TILE)
        return multiply_portably(device, product, split);
    if (has_codebooks(product))
        return schedule<CUDA_LARGEST_TILE, 1, false, true>(device, product, split).queue(device);
    if (product.input.tile == 16) return schedule<16, 1>(device, product, split).queue(device);
    if (product.input.tile == 32) return schedule<32, 1>(device, product, split).queue(device);
    if (product.input.tile == 64) return schedule<64, 1>(device, product, split).queue(device);
    for (int i = 0; i < product.part_count; i++)
        if (product.parts[i].matrix.codes != CODES_F16)
            return multiply_largest_tiles<false>(device, product, split);
    multiply_largest_tiles<true>(device, product, split);
}
