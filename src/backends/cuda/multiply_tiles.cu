/* Matrix products for many tokens, on tensor cores. A block expands a tile of weights to f16 in
 * shared memory, so no matrix is ever expanded whole; sums are 32-bit. When there are too few
 * tiles to fill the GPU, the columns are split over several blocks. With experts, a tile's tokens
 * are visits to one of them. */
#include <mma.h>

#include "backends/cuda/matrix.cuh"

namespace {

using namespace nvcuda;

constexpr int THREADS = 256, SIDE = CUDA_FRAGMENT;
constexpr int TILE_ROWS = CUDA_TILE_SIDE;
/* A slice is the columns in shared memory at one time: a chunk of weights for each thread. */
constexpr int SLICE_CHUNKS = THREADS / TILE_ROWS, SLICE_PIECES = SLICE_CHUNKS * CHUNK_PIECES;
/* One piece of padding puts neighbouring lines in different banks. */
constexpr int LINE_PIECES = SLICE_PIECES + 1;
/* The warps form a grid over the tile: four along its rows, two along its tokens. */
constexpr int ROW_WARPS = 4, TOKEN_WARPS = 2, ROW_FRAGMENTS = TILE_ROWS / ROW_WARPS / SIDE;
static_assert(TILE_ROWS * CUDA_TILE_SIDE <= CUDA_SPLIT_FLOATS, "a tile's sums fit a partial");

struct tiles_job {
    cuda_product product;
    cuda_staged staged;
    cuda_split_space split;
    int split_slices; /* that each block takes */
};

template <int Tokens> struct alignas(32) tile_shared {
    uint4 weights[TILE_ROWS][LINE_PIECES]; /* f16 */
    uint4 inputs[Tokens][LINE_PIECES];     /* f16 */
    float patches[THREADS / WARP][SIDE * SIDE];
};
static_assert(sizeof(tile_shared<CUDA_TILE_SIDE>) <= SHARED_LIMIT, "");

/* The tokens of a block's tile. */
struct tile_tokens {
    const cuda_visits &visits;
    cuda_expert_tile tile;

    __device__ tile_tokens(const cuda_product &product, int size) : visits(product.visits) {
        int first = blockIdx.y * size;
        if (visits.experts)
            tile = visits.tiles[blockIdx.y];
        else
            tile = {0, first, lesser(size, product.input.count - first)};
    }
    __device__ int output_row(int token) const {
        return visits.experts ? visits.order[tile.first + token] : tile.first + token;
    }
    __device__ int input_row(int output_row) const {
        return visits.experts ? output_row / visits.per_input : output_row;
    }
};

/* A thread's share of a slice, held in registers while the slice before it is multiplied. */
template <int Tokens> struct slice_share {
    static constexpr int INPUT_PIECES = Tokens * SLICE_PIECES / THREADS;
    uint4 weights[CHUNK_PIECES]; /* 16-bit floats, or the fields of a packed_chunk */
    uint4 inputs[INPUT_PIECES];
    int input_rows[INPUT_PIECES]; /* -1 past the tile's last token */
    size_t first_chunk;

    __device__ __forceinline__ void aim(const tile_tokens &tokens, const cuda_matrix &matrix,
                                        int first_row) {
        first_chunk = row_start(matrix, tokens.tile.expert, first_row + threadIdx.x / SLICE_CHUNKS);
#pragma unroll
        for (int i = 0; i < INPUT_PIECES; i++) {
            int token = (i * THREADS + threadIdx.x) / SLICE_PIECES;
            input_rows[i] =
                token < tokens.tile.count ? tokens.input_row(tokens.output_row(token)) : -1;
        }
    }

    template <cuda_layout Layout>
    __device__ __forceinline__ void load_weights(const cuda_matrix &matrix, size_t chunk) {
        if constexpr (holds_codes(Layout)) {
            packed_chunk packed = load_chunk<Layout>(matrix, chunk);
            weights[0] = packed.low;
            weights[1] = packed.high;
            weights[2] = make_uint4(packed.scales, packed.groups, 0, 0);
        } else {
#pragma unroll
            for (int i = 0; i < CHUNK_PIECES; i++) {
                if constexpr (Layout == LAYOUT_F32) {
                    float values[PIECE];
                    load_floats<Layout>(matrix, chunk * CHUNK_PIECES + i, values);
                    weights[i] = pack_halves(values);
                } else {
                    weights[i] = read_plane<uint4>(matrix.values, chunk * CHUNK_PIECES + i);
                }
            }
        }
    }

    template <cuda_layout Layout>
    __device__ __forceinline__ void store_weights(const cuda_matrix &matrix, uint4 *to) const {
#pragma unroll
        for (int i = 0; i < CHUNK_PIECES; i++) {
            float values[PIECE];
            if constexpr (holds_codes(Layout)) {
                packed_chunk packed = {weights[0], weights[1], weights[2].x, weights[2].y};
                expand_codes(unpack_chunk<Layout>(matrix, packed), i, values);
                to[i] = pack_halves(values);
            } else if constexpr (Layout == LAYOUT_BF16) {
                expand_16_bits<Layout>(weights[i], values);
                to[i] = pack_halves(values);
            } else {
                to[i] = weights[i];
            }
        }
    }

    /* Past an edge, weights repeat the last row or chunk, and inputs are zero. */
    __device__ __forceinline__ void load(const tiles_job &job, const cuda_matrix &matrix,
                                         int slice) {
        int chunk = lesser(slice * SLICE_CHUNKS + threadIdx.x % SLICE_CHUNKS, matrix.chunks - 1);
        with_layout(matrix.layout, [&](auto layout) {
            load_weights<decltype(layout)::value>(matrix, first_chunk + chunk);
        });
        const uint4 *halves = reinterpret_cast<const uint4 *>(job.staged.halves);
        int pieces = matrix.chunks * CHUNK_PIECES;
        int piece = slice * SLICE_PIECES + threadIdx.x % SLICE_PIECES;
#pragma unroll
        for (int i = 0; i < INPUT_PIECES; i++) {
            inputs[i] = make_uint4(0, 0, 0, 0);
            if (input_rows[i] >= 0 && piece < pieces)
                inputs[i] = halves[(size_t)input_rows[i] * pieces + piece];
        }
    }

    __device__ __forceinline__ void store(const cuda_matrix &matrix,
                                          tile_shared<Tokens> &shared) const {
        uint4 *line = shared.weights[threadIdx.x / SLICE_CHUNKS];
        with_layout(matrix.layout, [&](auto layout) {
            store_weights<decltype(layout)::value>(matrix, line + threadIdx.x % SLICE_CHUNKS *
                                                                      CHUNK_PIECES);
        });
#pragma unroll
        for (int i = 0; i < INPUT_PIECES; i++)
            shared.inputs[(i * THREADS + threadIdx.x) / SLICE_PIECES][threadIdx.x % SLICE_PIECES] =
                inputs[i];
    }
};

/* A warp's part of the tile's sums, as [token][row]. */
template <int Tokens> struct warp_sums {
    static constexpr int TOKEN_FRAGMENTS = Tokens / TOKEN_WARPS / SIDE;
    wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float> sums[TOKEN_FRAGMENTS][ROW_FRAGMENTS];

    __device__ static int token_of(int fragment) {
        return (threadIdx.x / WARP / ROW_WARPS * TOKEN_FRAGMENTS + fragment) * SIDE;
    }
    __device__ static int row_of(int fragment) {
        return (threadIdx.x / WARP % ROW_WARPS * ROW_FRAGMENTS + fragment) * SIDE;
    }

    __device__ __forceinline__ void clear() {
#pragma unroll
        for (int i = 0; i < TOKEN_FRAGMENTS * ROW_FRAGMENTS; i++)
            wmma::fill_fragment(sums[i / ROW_FRAGMENTS][i % ROW_FRAGMENTS], 0.0F);
    }

    __device__ __forceinline__ void add_slice(const tile_shared<Tokens> &shared) {
        wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major> inputs;
        wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major>
            weights[ROW_FRAGMENTS];
#pragma unroll
        for (int piece = 0; piece < SLICE_PIECES; piece += SIDE / PIECE) {
#pragma unroll
            for (int r = 0; r < ROW_FRAGMENTS; r++)
                wmma::load_matrix_sync(
                    weights[r], reinterpret_cast<const __half *>(&shared.weights[row_of(r)][piece]),
                    LINE_PIECES * PIECE);
#pragma unroll
            for (int t = 0; t < TOKEN_FRAGMENTS; t++) {
                wmma::load_matrix_sync(
                    inputs, reinterpret_cast<const __half *>(&shared.inputs[token_of(t)][piece]),
                    LINE_PIECES * PIECE);
#pragma unroll
                for (int r = 0; r < ROW_FRAGMENTS; r++)
                    wmma::mma_sync(sums[t][r], inputs, weights[r], sums[t][r]);
            }
        }
    }

    /* Calls take(token, row, sum), with indexes inside the tile. Which lane holds which sum is not
     * defined, so they pass through shared memory. */
    template <class Take>
    __device__ __forceinline__ void hand_out(tile_shared<Tokens> &shared, Take take) const {
        float *patch = shared.patches[threadIdx.x / WARP];
#pragma unroll
        for (int i = 0; i < TOKEN_FRAGMENTS * ROW_FRAGMENTS; i++) {
            int t = i / ROW_FRAGMENTS, r = i % ROW_FRAGMENTS;
            wmma::store_matrix_sync(patch, sums[t][r], SIDE, wmma::mem_row_major);
            __syncwarp();
#pragma unroll 1
            for (int at = threadIdx.x % WARP; at < SIDE * SIDE; at += WARP)
                take(token_of(t) + at / SIDE, row_of(r) + at % SIDE, patch[at]);
            __syncwarp();
        }
    }
};

template <int Tokens>
__device__ __forceinline__ void
finish_tile(const tiles_job &job, const cuda_part &part, const tile_tokens &tokens, int first_row,
            const warp_sums<Tokens> &sums, tile_shared<Tokens> &shared) {
    auto write = [&](int token, int row, float sum) {
        if (token >= tokens.tile.count) return;
        int to = tokens.output_row(token);
        write_output(job.product, part, tokens.tile.expert, to, first_row + row,
                     sum * job.staged.half_scales[tokens.input_row(to)]);
    };
    if (gridDim.z == 1) return sums.hand_out(shared, write);
    constexpr int TILE = Tokens * TILE_ROWS;
    int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float *partials = job.split.partials + (size_t)tile * gridDim.z * TILE;
    sums.hand_out(shared, [&](int token, int row, float sum) {
        partials[blockIdx.z * TILE + token * TILE_ROWS + row] = sum;
    });
    if (!arrived_last(job.split.arrivals + tile, gridDim.z)) return;
    for (int at = threadIdx.x; at < TILE; at += THREADS) {
        float sum = 0.0F;
        for (unsigned split = 0; split < gridDim.z; split++)
            sum += __ldcg(partials + split * TILE + at);
        write(at / TILE_ROWS, at % TILE_ROWS, sum);
    }
}

/* The grid is [band of rows][tile of tokens][split of the columns]. */
template <int Tokens>
__global__ void __launch_bounds__(THREADS) tiles_kernel(const __grid_constant__ tiles_job job) {
    begin_kernel();
    const tile_tokens tokens(job.product, Tokens);
    if (tokens.tile.count == 0) return;
    tile_shared<Tokens> &shared = shared_memory<tile_shared<Tokens>>();
    int first_row;
    const cuda_part &part = find_band(job.product, TILE_ROWS, blockIdx.x, &first_row);
    int first = blockIdx.z * job.split_slices;
    int end = lesser(first + job.split_slices, pieces_in(part.matrix.chunks, SLICE_CHUNKS));
    warp_sums<Tokens> sums;
    sums.clear();
    slice_share<Tokens> share = {};
    share.aim(tokens, part.matrix, first_row);
    share.load(job, part.matrix, first);
    for (int slice = first; slice < end; slice++) {
        share.store(part.matrix, shared);
        __syncthreads();
        if (slice + 1 < end) share.load(job, part.matrix, slice + 1);
        sums.add_slice(shared);
        __syncthreads();
    }
    finish_tile(job, part, tokens, first_row, sums, shared);
}

constexpr int MAX_SPLITS = 16, MIN_SPLIT_SLICES = 2;

template <int Tokens> void launch_tiles(cuda_device *device, tiles_job job) {
    int bands = count_bands(job.product, TILE_ROWS);
    const cuda_visits &visits = job.product.visits;
    int token_tiles =
        visits.experts ? visits.tile_count : pieces_in(job.product.input.count, Tokens);
    int slices = pieces_in(job.product.parts[0].matrix.chunks, SLICE_CHUNKS);
    int blocks = lesser(job.split.blocks, 2 * device->multiprocessors);
    int splits = greater(1, lesser(blocks / (bands * token_tiles), MAX_SPLITS));
    job.split_slices = greater(pieces_in(slices, splits), MIN_SPLIT_SLICES);
    launch(device, "multiplying on tensor cores", tiles_kernel<Tokens>,
           dim3(bands, token_tiles, pieces_in(slices, job.split_slices)), THREADS,
           sizeof(tile_shared<Tokens>), job);
}

} // namespace

void cuda_multiply_tiles(cuda_device *device, const cuda_product *product, const cuda_staged *space,
                         const cuda_split_space *split) {
    tiles_job job = {*product, {NULL, NULL, NULL, space->halves, space->half_scales}, *split, 0};
    cuda_stage(device, &product->input, &job.staged);
    int tokens = product->visits.experts ? product->visits.tile_size : product->input.count;
    if (tokens <= CUDA_SMALLEST_TILE) return launch_tiles<CUDA_SMALLEST_TILE>(device, job);
    if (tokens <= 64) return launch_tiles<64>(device, job);
    launch_tiles<CUDA_TILE_SIDE>(device, job);
}
