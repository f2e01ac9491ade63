/* Matrix products for a few tokens, where the time goes on reading weights: each is read once, and
 * multiplied with every token. Codes meet int8 activations in dp4a; floats meet floats.
 *
 * A team of threads shares a few rows and takes their chunks in turn. With experts, the grid's
 * second index is a visit, which is a product of one token. */
#include "backends/cuda/matrix.cuh"
#include "backends/cuda/stage.cuh"

namespace {

constexpr int THREADS = 256;
/* The smallest team. Its lanes are summed by shuffles, and a team's segments in shared memory. */
constexpr int SEGMENT = 16;
/* More tokens make activations the costlier read, so more rows share each one. */
__host__ __device__ constexpr int team_rows(int tokens) { return tokens <= 2 ? 2 : 4; }

struct dots_job {
    cuda_product product;
    cuda_staged staged;
    int team_size, bands;
    int tokens; /* that a block multiplies */
    /* A lone token is staged by each block for itself, in shared memory, which saves a launch. */
    bool stages_codes, stages_floats;
};

struct alignas(16) dots_shared {
    reduce_space reduce;
    float sums[THREADS / SEGMENT][team_rows(CUDA_DOT_TOKENS) * CUDA_DOT_TOKENS];
};

constexpr int CODE_BYTES = CUDA_CHUNK + sizeof(float4), FLOAT_BYTES = CUDA_CHUNK * sizeof(float);

/* The staged row follows dots_shared. */
__device__ __forceinline__ cuda_staged stage_in_block(const dots_job &job, int row,
                                                      dots_shared &shared) {
    int chunks = job.product.parts[0].matrix.chunks;
    unsigned char *next = block_memory + sizeof shared;
    cuda_staged staged = {};
    if (job.stages_codes) {
        staged.codes = reinterpret_cast<int8_t *>(next);
        staged.code_scales = reinterpret_cast<float *>(next + chunks * CUDA_CHUNK);
        next += chunks * CODE_BYTES;
    }
    if (job.stages_floats) staged.floats = reinterpret_cast<float *>(next);
    stage_row(job.product.input, row, staged, 0, 0, 1, shared.reduce);
    __syncthreads();
    return staged;
}

__device__ __forceinline__ int dot_16(const int *words, int4 codes) {
    int sum = __dp4a(words[0], codes.x, 0);
    sum = __dp4a(words[1], codes.y, sum);
    sum = __dp4a(words[2], codes.z, sum);
    return __dp4a(words[3], codes.w, sum);
}

template <cuda_layout Layout>
__device__ __forceinline__ float dot_chunk(const open_chunk &weights, int4 first, int4 second,
                                           float4 scales) {
    int low = dot_16(weights.words, first), high = dot_16(weights.words + 4, second);
    if (Layout == LAYOUT_TABLE4) return weights.scale[0] * scales.x * (float)(low + high);
    if (Layout != LAYOUT_CODES6)
        return weights.scale[0] * scales.x * (float)(low + high) -
               weights.offset[0] * (scales.y + scales.z);
    return scales.x * (weights.scale[0] * (float)low + weights.scale[1] * (float)high) -
           weights.offset[0] * scales.y - weights.offset[1] * scales.z;
}

/* One thread's share of a team's rows. Rows and tokens past the edge repeat the last one. */
template <int Tokens> struct dot_sums {
    static constexpr int ROWS = team_rows(Tokens);
    const cuda_matrix &matrix;
    int expert, first_row, first_token, token_count;
    float sums[ROWS][Tokens];

    __device__ __forceinline__ size_t start_of(int row) const {
        return row_start(matrix, expert, first_row + row);
    }
    __device__ __forceinline__ int token_start(int token) const {
        return (first_token + lesser(token, token_count - 1)) * matrix.chunks;
    }

    template <cuda_layout Layout>
    __device__ __forceinline__ void add_chunk(const cuda_staged &staged, int chunk) {
        packed_chunk packed[ROWS];
        open_chunk weights[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) packed[r] = load_chunk<Layout>(matrix, start_of(r) + chunk);
#pragma unroll
        for (int r = 0; r < ROWS; r++) weights[r] = unpack_chunk<Layout>(matrix, packed[r]);
#pragma unroll
        for (int t = 0; t < Tokens; t++) {
            int at = token_start(t) + chunk;
            int4 first = reinterpret_cast<const int4 *>(staged.codes)[2 * at];
            int4 second = reinterpret_cast<const int4 *>(staged.codes)[2 * at + 1];
            float4 scales = reinterpret_cast<const float4 *>(staged.code_scales)[at];
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                sums[r][t] += dot_chunk<Layout>(weights[r], first, second, scales);
        }
    }

    template <cuda_layout Layout>
    __device__ __forceinline__ void add_piece(const cuda_staged &staged, int piece) {
        float weights[ROWS][PIECE], inputs[PIECE];
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            load_floats<Layout>(matrix, start_of(r) * CHUNK_PIECES + piece, weights[r]);
#pragma unroll
        for (int t = 0; t < Tokens; t++) {
            const float4 *from = reinterpret_cast<const float4 *>(staged.floats) +
                                 2 * (token_start(t) * CHUNK_PIECES + piece);
            join_floats(from[0], from[1], inputs);
#pragma unroll
            for (int i = 0; i < ROWS * PIECE; i++)
                sums[i / PIECE][t] += weights[i / PIECE][i % PIECE] * inputs[i % PIECE];
        }
    }

    template <cuda_layout Layout>
    __device__ __forceinline__ void add_rows(const cuda_staged &staged, int team_size) {
        constexpr int UNROLL = Tokens == 1 ? 2 : 1;
        int steps = holds_codes(Layout) ? matrix.chunks : matrix.chunks * CHUNK_PIECES;
#pragma unroll UNROLL
        for (int step = threadIdx.x % team_size; step < steps; step += team_size) {
            if constexpr (holds_codes(Layout))
                add_chunk<Layout>(staged, step);
            else
                add_piece<Layout>(staged, step);
        }
        (void)UNROLL;
    }
};

template <int Tokens>
__device__ __forceinline__ void multiply_band(const dots_job &job, const cuda_staged &staged,
                                              int expert, int first_token, int band,
                                              dots_shared &shared) {
    constexpr int ROWS = team_rows(Tokens);
    int band_rows = THREADS / job.team_size * ROWS, first_row;
    const cuda_part &part = find_band(job.product, band_rows, band, &first_row);
    dot_sums<Tokens> mine = {
        part.matrix, expert,     first_row + (int)threadIdx.x / job.team_size * ROWS,
        first_token, job.tokens, {}};
    with_layout(part.matrix.layout, [&](auto layout) {
        mine.template add_rows<decltype(layout)::value>(staged, job.team_size);
    });
#pragma unroll
    for (int i = 0; i < ROWS * Tokens; i++) {
        float sum = warp_reduce<SEGMENT>(mine.sums[i % ROWS][i / ROWS], add_values());
        if (threadIdx.x % SEGMENT == 0) shared.sums[threadIdx.x / SEGMENT][i] = sum;
    }
    __syncthreads();
    int segments = job.team_size / SEGMENT;
    for (int i = threadIdx.x; i < band_rows * job.tokens; i += THREADS) {
        int row = i % band_rows, token = i / band_rows;
        float sum = 0.0F;
        for (int segment = 0; segment < segments; segment++)
            sum += shared.sums[row / ROWS * segments + segment][token * ROWS + row % ROWS];
        write_output(job.product, part, expert, blockIdx.y + token, first_row + row, sum);
    }
    __syncthreads();
}

template <int Tokens>
__global__ void __launch_bounds__(THREADS) dots_kernel(const __grid_constant__ dots_job job) {
    begin_kernel();
    dots_shared &shared = shared_memory<dots_shared>();
    cuda_staged staged = job.staged;
    const cuda_visits &visits = job.product.visits;
    int expert = 0, first_token = 0;
    if (Tokens == 1 && visits.experts) {
        expert = visits.experts[blockIdx.y];
        first_token = blockIdx.y / visits.per_input;
    }
    if (Tokens == 1 && (job.stages_codes || job.stages_floats)) {
        staged = stage_in_block(job, first_token, shared);
        first_token = 0;
    }
    for (int band = blockIdx.x; band < job.bands; band += gridDim.x)
        multiply_band<Tokens>(job, staged, expert, first_token, band, shared);
}

/* Blocks on each multiprocessor that keep its memory requests flowing. */
constexpr int BLOCKS_WANTED = 4;
/* A wider gate is too much work for every block to repeat. */
constexpr int WIDEST_REPEATED_GATE = 4 * THREADS;

/* Teams grow until the GPU is full, or until they would have idle threads. */
void choose_teams(int blocks_wanted, dots_job *job) {
    const cuda_matrix &matrix = job->product.parts[0].matrix;
    int steps = holds_codes(matrix.layout) ? matrix.chunks : matrix.chunks * CHUNK_PIECES;
    int rows = team_rows(job->tokens);
    for (job->team_size = SEGMENT;; job->team_size *= 2) {
        job->bands = count_bands(job->product, THREADS / job->team_size * rows);
        if (job->team_size == THREADS || 2 * job->team_size > steps || job->bands >= blocks_wanted)
            return;
    }
}

} // namespace

void cuda_multiply_dots(cuda_device *device, const cuda_product *product,
                        const cuda_staged *space) {
    int visits = product->visits.experts ? product->visits.count : 1;
    int count = product->visits.experts ? 1 : product->input.count;
    int blocks_wanted = pieces_in(BLOCKS_WANTED * device->multiprocessors, visits);
    dots_job job = {*product, {}, 0, 0, count, false, false};
    choose_teams(blocks_wanted, &job);
    bool codes = false, floats = false;
    for (int i = 0; i < product->part_count; i++)
        (holds_codes(product->parts[i].matrix.layout) ? codes : floats) = true;
    int blocks = job.bands;
    size_t shared_bytes = sizeof(dots_shared) + (size_t)product->parts[0].matrix.chunks *
                                                    (codes * CODE_BYTES + floats * FLOAT_BYTES);
    bool is_cheap = !product->input.up || product->input.width <= WIDEST_REPEATED_GATE;
    if (count == 1 && is_cheap && shared_bytes <= SHARED_LIMIT) {
        job.stages_codes = codes;
        job.stages_floats = floats;
        blocks = lesser(blocks, blocks_wanted);
    } else {
        shared_bytes = sizeof(dots_shared);
        job.staged = {codes ? space->codes : NULL, space->code_scales,
                      floats ? space->floats : NULL, NULL, NULL};
        cuda_stage(device, &product->input, &job.staged);
    }
    auto kernel = count == 1   ? dots_kernel<1>
                  : count == 2 ? dots_kernel<2>
                  : count <= 4 ? dots_kernel<4>
                               : dots_kernel<CUDA_DOT_TOKENS>;
    launch(device, "multiplying", kernel, dim3(blocks, visits), THREADS, shared_bytes, job);
}
