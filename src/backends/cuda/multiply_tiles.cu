/* Matrix products for several tokens, on tensor cores. Weights go from memory to registers, become
 * f16 there, and are the first operand; tokens are the second, and pass through shared memory.
 *
 * A sum may take its columns in any order, so lane 4 g + t supplies all of chunk t in a slice of
 * four, for row g of each of its warp's strips and for token g of each eight. When there are too
 * few tiles to fill the GPU, the slices are split over several blocks. With experts, a tile's
 * tokens are visits to one of them. */
#include "backends/cuda/multiply.cuh"

namespace {

constexpr int MOST_WARPS = 8, WARP_STRIPS = 4, WARP_ROWS = WARP_STRIPS * CUDA_STRIP;
constexpr int GROUP = 8 /* tokens */, STAGES = 3;
/* A tile is one group or one of these. Before compute capability 8.0 the first of them serves
 * alone, and skips its empty groups. */
constexpr int MIDDLE_TILE = 32, LARGEST_TILE = 64;
/* Warps that a multiprocessor has registers for. */
constexpr int resident_warps(int tile_size) { return tile_size == GROUP ? 12 : 8; }
static_assert(MOST_WARPS * WARP_ROWS * LARGEST_TILE <= CUDA_SPLIT_FLOATS, "sums fit a partial");

struct tiles_job {
    cuda_product product;
    cuda_staged staged;
    cuda_split_space split;
    int tile_size;
    int split_slices; /* that each block takes */
    int prefetch_chunks;
};

template <int Tokens> struct tile_shared {
    uint4 inputs[STAGES][Tokens][SLICE_PIECES]; /* f16, each piece at its swizzled place */
    int input_rows[Tokens], output_rows[Tokens];
};

template <int Tokens, bool Older> struct tile_work {
    static constexpr int GROUPS = Tokens / GROUP, PAIRS = WARP_STRIPS / 2;
    const tiles_job &job;
    const cuda_part &part;
    tile_shared<Tokens> &shared;
    cuda_expert_tile tile;
    int first_row;                /* of this warp */
    int first, end;               /* slices */
    float stretches[WARP_STRIPS]; /* the inverses of their units */
    float sums[GROUPS][PAIRS][4];

    __device__ __forceinline__ const uint8_t *strip(int index) const {
        return strip_of(part.matrix, tile.expert, first_row + index * CUDA_STRIP);
    }

    __device__ __forceinline__ void prefetch_weights() {
        int from = first * SLICE_CHUNKS;
        int to = lesser(lesser(end * SLICE_CHUNKS, part.matrix.chunks), from + job.prefetch_chunks);
#pragma unroll
        for (int s = 0; s < WARP_STRIPS; s++)
            stretches[s] =
                inverse_of(unit_of(part.matrix, tile.expert, first_row + s * CUDA_STRIP));
#pragma unroll 1
        for (int s = 0; s < WARP_STRIPS; s++) prefetch_chunks(part.matrix, strip(s), from, to);
    }

    /* Tokens past the tile's last repeat it. */
    __device__ __forceinline__ void list_tokens() {
        const cuda_visits &visits = job.product.visits;
        for (int token = threadIdx.x; token < Tokens; token += blockDim.x) {
            int row = tile.first + lesser(token, tile.count - 1);
            if (visits.experts) row = visits.order[row];
            shared.output_rows[token] = row;
            shared.input_rows[token] = visits.experts ? row / visits.per_input : row;
        }
        __syncthreads();
    }

    /* Past the last chunk inputs are zero, and weights repeat it. */
    __device__ __forceinline__ void copy_slice(int slice, unsigned stage) {
        unsigned pieces = part.matrix.chunks * CHUNK_PIECES, piece = threadIdx.x % SLICE_PIECES;
        unsigned column = slice * SLICE_PIECES + piece, token = threadIdx.x / SLICE_PIECES;
        const uint4 *halves = reinterpret_cast<const uint4 *>(job.staged.halves);
        /* A thread's tokens are all even or all odd, so its place in their lines is the same. */
        unsigned place = swizzled(token, piece), count = slice < end ? tile.count : 0;
#pragma unroll 1
        for (; token < count; token += blockDim.x / SLICE_PIECES) {
            uint4 *to = &shared.inputs[stage][token][place];
            const uint4 *from =
                halves + (shared.input_rows[token] * pieces + lesser(column, pieces - 1));
            if (Older)
                *to = column < pieces ? *from : make_uint4(0, 0, 0, 0);
            else
                copy_async(to, from, column < pieces);
        }
        if (!Older) commit_copies();
    }

    /* `weights` is [pair of strips][half of the piece], each a first operand. Lines of tokens past
     * the tile's last are never written, and spoil only their own sums. */
    __device__ __forceinline__ void add_piece(const unsigned (&weights)[PAIRS][2][4],
                                              const uint4 *inputs) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (Older && group * GROUP >= tile.count) break;
            uint4 four = inputs[group * GROUP * SLICE_PIECES];
            const unsigned b[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
            for (int i = 0; i < 2 * PAIRS; i++) {
                const unsigned(&a)[4] = weights[i % PAIRS][i / PAIRS];
                float(&to)[4] = sums[group][i % PAIRS];
                if (Older) {
                    mma_16x8x8(to, a[0], a[1], b[i / PAIRS][0]);
                    mma_16x8x8(to, a[2], a[3], b[i / PAIRS][1]);
                } else {
                    mma_16x8x16(to, a, b[i / PAIRS][0], b[i / PAIRS][1]);
                }
            }
        }
    }

    /* A step is one share from each lane. The next step's weights load while it is multiplied. */
    template <cuda_layout Layout> __device__ __forceinline__ void add_slices() {
        constexpr int SHARES = chunk_shares(Layout), PIECES = share_pieces(Layout);
        const cuda_matrix &matrix = part.matrix;
        int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
        int last_chunk = lesser(end * SLICE_CHUNKS, matrix.chunks) - 1;
        const uint8_t *strips[WARP_STRIPS];
        packed_share next[WARP_STRIPS], now[WARP_STRIPS];
        auto load = [&](unsigned step) {
            int chunk = lesser(step / SHARES * SLICE_CHUNKS + t, last_chunk);
#pragma unroll
            for (int s = 0; s < WARP_STRIPS; s++)
                next[s] = load_share<Layout>(matrix, strips[s], g, chunk * SHARES + step % SHARES);
        };
#pragma unroll
        for (int s = 0; s < WARP_STRIPS; s++) strips[s] = strip(s);
        load(first * SHARES);
        unsigned stage = STAGES - 1;
#pragma unroll 1
        for (unsigned step = first * SHARES; step < (unsigned)end * SHARES; step++) {
            half_scaling<Layout> scaling[WARP_STRIPS];
#pragma unroll
            for (int s = 0; s < WARP_STRIPS; s++) {
                now[s] = next[s];
                scaling[s] = {matrix, g, now[s], stretches[s]};
            }
            load(step + 1);
            if (step % SHARES == 0) {
                if (!Older) wait_for_copies<STAGES - 2>();
                __syncthreads();
                copy_slice(step / SHARES + STAGES - 1, stage); /* over the slice before */
                stage = stage == STAGES - 1 ? 0 : stage + 1;
            }
            if (first_row >= matrix.rows) continue;
            const uint4 *line = shared.inputs[stage][g];
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++) {
                unsigned weights[PAIRS][2][4];
#pragma unroll
                for (int i = 0; i < 4 * WARP_STRIPS; i++) {
                    int s = i / 4, pair = i % 4;
                    weights[s / 2][pair / 2][pair % 2 * 2 + s % 2] =
                        scaling[s].pair(matrix, now[s], 4 * piece + pair);
                }
                add_piece(weights,
                          line + swizzled(g, t * CHUNK_PIECES + step % SHARES * PIECES + piece));
            }
        }
    }

    /* True in the block that ends up with the sums of all the splits, added in a fixed order. */
    __device__ __forceinline__ bool join_splits() {
        constexpr int EACH = GROUPS * PAIRS, IN_FLIGHT = greater(1, 16 / EACH);
        int index = blockIdx.y * gridDim.x + blockIdx.x, splits = gridDim.z;
        float4 *partials = reinterpret_cast<float4 *>(job.split.partials) +
                           (size_t)index * splits * EACH * blockDim.x + threadIdx.x;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            float(&sum)[4] = sums[i / PAIRS][i % PAIRS];
            partials[(blockIdx.z * EACH + i) * blockDim.x] =
                make_float4(sum[0], sum[1], sum[2], sum[3]);
            sum[0] = sum[1] = sum[2] = sum[3] = 0.0F;
        }
        if (!arrived_last(job.split.arrivals + index, splits)) return false;
#pragma unroll 1
        for (int split = 0; split < splits; split += IN_FLIGHT) {
            float4 loaded[IN_FLIGHT * EACH];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * EACH; i++)
                loaded[i] = split + i / EACH < splits
                                ? __ldcg(partials + (split * EACH + i) * blockDim.x)
                                : make_float4(0.0F, 0.0F, 0.0F, 0.0F);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * EACH; i++) {
                float(&sum)[4] = sums[i % EACH / PAIRS][i % PAIRS];
                sum[0] += loaded[i].x, sum[1] += loaded[i].y;
                sum[2] += loaded[i].z, sum[3] += loaded[i].w;
            }
        }
        return true;
    }

    /* All loads come before any store, behind which they would have to wait their turn. */
    __device__ __forceinline__ void write() {
        int row = first_row + threadIdx.x % WARP / 4;
        auto token_of = [](int i) { return i / 2 * GROUP + (int)threadIdx.x % 4 * 2 + i % 2; };
        auto sum_of = [&](int i, int s) -> float & {
            return sums[i / 2][s / 2][s % 2 * 2 + i % 2];
        };
        float biases[WARP_STRIPS];
#pragma unroll
        for (int s = 0; s < WARP_STRIPS; s++)
            biases[s] = bias_of(part, tile.expert, row + s * CUDA_STRIP);
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            float factor = job.staged.factors[shared.input_rows[token_of(i)]];
#pragma unroll
            for (int s = 0; s < WARP_STRIPS; s++)
                sum_of(i, s) =
                    sum_of(i, s) * factor * inverse_of(stretches[s]) + biases[s] +
                    addend_of(job.product, shared.output_rows[token_of(i)], row + s * CUDA_STRIP);
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            if (token_of(i) >= tile.count) break;
#pragma unroll
            for (int s = 0; s < WARP_STRIPS; s++)
                write_output(part, shared.output_rows[token_of(i)], row + s * CUDA_STRIP,
                             sum_of(i, s));
        }
    }
};

/* The grid is [tile of tokens][band of rows][split of the slices], so that blocks which run
 * together share their weights in the cache. */
template <int Tokens, bool Older>
__global__ void __launch_bounds__(resident_warps(Tokens) * WARP, 1)
    tiles_kernel(const __grid_constant__ tiles_job job) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    if (!Older) return; /* never launched, so not worth compiling */
#endif
    let_next_kernel_start();
    const cuda_product &product = job.product;
    int first_token = blockIdx.x * job.tile_size;
    cuda_expert_tile tile = {0, first_token,
                             lesser(job.tile_size, product.input.count - first_token)};
    if (product.visits.experts) {
        wait_for_earlier_kernels();
        tile = product.visits.tiles[blockIdx.x];
        if (tile.count == 0) return;
    }
    int first_row, first = blockIdx.z * job.split_slices;
    const cuda_part &part =
        product.parts[find_band(product, blockDim.x / WARP * WARP_ROWS, blockIdx.y, &first_row)];
    tile_work<Tokens, Older> work = {
        job,
        part,
        shared_memory<tile_shared<Tokens>>(),
        tile,
        first_row + (int)threadIdx.x / WARP * WARP_ROWS,
        first,
        lesser(first + job.split_slices, pieces_in(part.matrix.chunks, SLICE_CHUNKS)),
        {},
        {}};
    work.prefetch_weights();
    work.list_tokens();
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) work.copy_slice(first + stage, stage);
    with_layout(part.matrix.layout,
                [&](auto layout) { work.template add_slices<decltype(layout)::value>(); });
    if (gridDim.z == 1 || work.join_splits()) work.write();
}

template <int Tokens, bool Older = false>
void launch_tiles(cuda_device *device, dim3 grid, int warps, const tiles_job &job) {
    launch(device, "multiplying on tensor cores", tiles_kernel<Tokens, Older>, grid, warps * WARP,
           sizeof(tile_shared<Tokens>), job);
}

/* One block adds up all the splits of a tile, so larger tiles can afford fewer. */
dim3 choose_grid(const cuda_device *device, int warps, tiles_job *job) {
    const cuda_product &product = job->product;
    int bands = count_bands(product, warps * WARP_ROWS);
    int slices = pieces_in(product.parts[0].matrix.chunks, SLICE_CHUNKS);
    job->tile_size = product.visits.tile_size, job->split_slices = slices;
    if (product.visits.experts) return dim3(product.visits.tile_count, bands);
    int filling = device->multiprocessors * tuned_within(device, "tile_fill", 90, 0, 400) / 100;
    int split_tokens = tuned_within(device, "split_tokens", 256, 0, 4096);
    for (job->tile_size = tile_for(device, product.input.count);;
         job->tile_size = job->tile_size == LARGEST_TILE ? MIDDLE_TILE : GROUP) {
        int tiles = pieces_in(product.input.count, job->tile_size);
        int resident =
            tuned_within(device, "tile_resident", resident_warps(job->tile_size), warps, 64) /
            warps;
        int splits =
            lesser(resident * device->multiprocessors, job->split.blocks) / (bands * tiles);
        job->split_slices =
            pieces_in(slices, greater(1, lesser(splits, split_tokens / job->tile_size)));
        splits = pieces_in(slices, job->split_slices);
        /* Smaller tiles read the weights again, but are better than an idle GPU. */
        if (job->tile_size == GROUP || bands * tiles * splits >= filling)
            return dim3(tiles, bands, splits);
    }
}

} // namespace

int tile_for(const cuda_device *device, int tokens) {
    int most = cuda_tuned(device, "tile_tokens", LARGEST_TILE);
    if (tokens <= GROUP || most < MIDDLE_TILE) return GROUP;
    bool large = tokens > MIDDLE_TILE && most >= LARGEST_TILE && device->capability >= 80;
    return large ? LARGEST_TILE : MIDDLE_TILE;
}

void multiply_tiles(cuda_device *device, const cuda_product &product,
                    const cuda_product_space &space) {
    tiles_job job = {product, space.staged, space.split, 0, 0, 0};
    int warps = tuned_within(device, "tile_warps", 4, 1, MOST_WARPS);
    dim3 grid = choose_grid(device, warps, &job);
    job.prefetch_chunks = chunks_in_bytes(product.parts[0].matrix,
                                          tuned_within(device, "tile_prefetch", 2048, 0, 1 << 20));
    if (device->capability < 80) return launch_tiles<MIDDLE_TILE, true>(device, grid, warps, job);
    switch (job.tile_size) {
    case GROUP: return launch_tiles<GROUP>(device, grid, warps, job);
    case MIDDLE_TILE: return launch_tiles<MIDDLE_TILE>(device, grid, warps, job);
    default: return launch_tiles<LARGEST_TILE>(device, grid, warps, job);
    }
}
