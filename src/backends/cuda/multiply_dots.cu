/* Matrix products for one token, where the time goes on reading weights. Integer codes meet int8
 * activations in dp4a; floats meet floats.
 *
 * A warp reads a strip, four shares of each row at a step, and a team of warps divides the strip's
 * steps. The grid's second index is a token, or a visit to an expert. */
#include "backends/cuda/multiply.cuh"
#include "backends/cuda/stage.cuh"

namespace {

constexpr int MOST_WARPS = 16, RESIDENT_WARPS = 32 /* on a multiprocessor */;
constexpr int STEP_SHARES = WARP / CUDA_STRIP;
/* A gated band is the same chunk of rows from each of two parts. */
constexpr int GATED_STRIPS = CUDA_CHUNK / CUDA_STRIP;

typedef enum input_place {
    STAGED_IN_BLOCK, /* by each block for itself, which saves a launch */
    COPIED_TO_BLOCK,
    LEFT_IN_PLACE, /* being too large for shared memory */
} input_place;

struct dots_job {
    cuda_product product;
    cuda_staged staged; /* the forms that the parts need; without factors if they are all 1 */
    input_place place;
    int team_warps, bands, prefetch_chunks;
    /* If `is_gated`, the two parts go through this gate into the next product's input. */
    bool is_gated;
    cuda_activation activation;
    cuda_staged gated;
};

/* The staged row follows it. */
struct alignas(16) dots_shared {
    reduce_space reduce;
    float sums[MOST_WARPS][CUDA_STRIP];
};

constexpr int FLOAT_BYTES = CUDA_CHUNK * sizeof(float);

/* ---- The input ---- */

__device__ __forceinline__ void copy_to_block(void *to, const void *from, int bytes) {
#pragma unroll 4
    for (int i = threadIdx.x; to && i < bytes / (int)sizeof(uint4); i += blockDim.x)
        static_cast<uint4 *>(to)[i] = static_cast<const uint4 *>(from)[i];
}

/* Points `mine` to the row's forms, and returns its factor. */
__device__ __forceinline__ float fetch_input(const dots_job &job, int row, dots_shared &shared,
                                             cuda_staged &mine) {
    const cuda_staged &all = job.staged;
    int chunks = job.product.parts[0].matrix.chunks;
    size_t first = (size_t)row * chunks;
    cuda_staged in_place = {};
    unsigned char *next = block_memory + sizeof shared;
    mine = {};
    if (all.codes) {
        in_place.codes = all.codes + first * CUDA_CHUNK;
        in_place.code_scales = all.code_scales + first * 4;
        mine.codes = reinterpret_cast<int8_t *>(next);
        mine.code_scales = reinterpret_cast<float *>(next + chunks * CUDA_CHUNK);
        next += chunks * (CUDA_CHUNK + sizeof(float4));
    }
    if (all.floats) {
        in_place.floats = all.floats + first * CUDA_CHUNK;
        mine.floats = reinterpret_cast<float *>(next);
    }
    if (job.place == STAGED_IN_BLOCK)
        return stage_row(job.product.input, row, mine, 0, shared.reduce);
    if (job.place == LEFT_IN_PLACE) {
        mine = in_place;
    } else {
        copy_to_block(mine.codes, in_place.codes, chunks * CUDA_CHUNK);
        copy_to_block(mine.code_scales, in_place.code_scales, chunks * sizeof(float4));
        copy_to_block(mine.floats, in_place.floats, chunks * FLOAT_BYTES);
    }
    return all.factors ? all.factors[row] : 1.0F;
}

/* ---- Sums ---- */

template <cuda_layout Layout>
__device__ __forceinline__ float dot_codes(const cuda_matrix &matrix, const packed_share &packed,
                                           const chunk_scaling &scaling, const cuda_staged &input,
                                           int chunk) {
    float4 scales = reinterpret_cast<const float4 *>(input.code_scales)[chunk];
    int dots[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int4 four = reinterpret_cast<const int4 *>(input.codes)[2 * chunk + half];
        const int codes[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int w = 0; w < 4; w++)
            dots[half] =
                dot_bytes(code_word<Layout>(matrix, packed, 4 * half + w), codes[w], dots[half]);
    }
    auto weigh = [&](int half, int dot, float step, float inputs) {
        return scaling.scale[half] * (step * (float)dot - matrix.scaling.zero * inputs) -
               scaling.minimum[half] * inputs;
    };
    if (is_halved(Layout))
        return weigh(0, dots[0], scales.x, scales.y) + weigh(1, dots[1], scales.x, scales.z);
    constexpr int STEP = code_step(Layout, 1);
    return weigh(0, STEP * dots[0] + dots[1], scales.x * (1.0F / STEP), scales.y + scales.z);
}

template <cuda_layout Layout>
__device__ __forceinline__ float dot_floats(const cuda_matrix &matrix, const packed_share &packed,
                                            const cuda_staged &input, int share) {
    constexpr int QUADS = 2 * share_pieces(Layout);
    float sum = 0.0F;
#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
        float4 four = reinterpret_cast<const float4 *>(input.floats)[share * QUADS + quad];
        const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            sum += values[i] * value_in<Layout>(matrix, packed, {{1.0F, 1.0F}, {}}, 4 * quad + i);
    }
    return sum;
}

/* A warp's work in a band. */
struct warp_task {
    int part, first_row; /* of the band */
    const uint8_t *strip;
    int first, end; /* shares */

    __device__ __forceinline__ warp_task(const dots_job &job, int expert, int band) {
        int warp = threadIdx.x / WARP, team = warp / job.team_warps;
        if (job.is_gated) {
            part = team / GATED_STRIPS, first_row = band * CUDA_CHUNK;
            team %= GATED_STRIPS;
        } else {
            part = find_band(job.product, blockDim.x / WARP / job.team_warps * CUDA_STRIP, band,
                             &first_row);
        }
        const cuda_matrix &matrix = job.product.parts[part].matrix;
        int row = first_row + team * CUDA_STRIP;
        int shares = row < matrix.rows ? matrix.chunks * chunk_shares(matrix.layout) : 0;
        int each = pieces_in(shares, job.team_warps * STEP_SHARES) * STEP_SHARES;
        strip = strip_of(matrix, expert, row);
        first = warp % job.team_warps * each;
        end = lesser(first + each, shares);
    }

    __device__ __forceinline__ void prefetch(const dots_job &job) const {
        const cuda_matrix &matrix = job.product.parts[part].matrix;
        int shares = chunk_shares(matrix.layout);
        prefetch_chunks(matrix, strip, first / shares,
                        lesser(end / shares, first / shares + job.prefetch_chunks));
    }

    /* This lane's part of its row's sum. */
    template <cuda_layout Layout>
    __device__ __forceinline__ float sum(const cuda_matrix &matrix,
                                         const cuda_staged &input) const {
        constexpr int IN_FLIGHT = share_bytes(Layout) == 32 ? 2 : Layout == LAYOUT_CODES6 ? 3 : 4;
        int row = threadIdx.x % CUDA_STRIP;
        int lane_share = threadIdx.x % WARP / CUDA_STRIP;
        packed_share packed[IN_FLIGHT];
        auto load = [&](int at) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                packed[i] = load_share<Layout>(matrix, strip, row,
                                               lesser(at + i * STEP_SHARES + lane_share, end - 1));
        };
        float total = 0.0F;
        if (first >= end) return total;
        /* Loads end the loop's body. At its start, nvcc would move each down to its use. */
        load(first);
#pragma unroll 1
        for (int at = first;;) {
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++, at += STEP_SHARES) {
                int share = at + lane_share;
                if (share >= end) continue;
                chunk_scaling scaling = scaling_of<Layout>(matrix, row, packed[i]);
                if constexpr (holds_integers(Layout))
                    total += dot_codes<Layout>(matrix, packed[i], scaling, input, share);
                else
                    total += dot_floats<Layout>(matrix, packed[i], input, share) *
                             (has_scales(Layout) ? scaling.scale[0] : 1.0F);
            }
            if (at >= end) return total;
            load(at);
        }
    }
};

/* ---- The output ---- */

__device__ __forceinline__ float team_sum(const dots_job &job, const dots_shared &shared, int row) {
    float sum = 0.0F;
    for (int warp = 0; warp < job.team_warps; warp++)
        sum += shared.sums[row / CUDA_STRIP * job.team_warps + warp][row % CUDA_STRIP];
    return sum;
}

/* By the first warp, with a row in each lane. */
__device__ __forceinline__ void write_gated(const dots_job &job, const dots_shared &shared,
                                            int expert, int band, float factor) {
    const cuda_part *parts = job.product.parts;
    int lane = threadIdx.x, row = band * CUDA_CHUNK + lane, rows = parts[0].matrix.rows;
    float gate = team_sum(job, shared, lane) * factor + bias_of(parts[0], expert, row);
    float up = team_sum(job, shared, CUDA_CHUNK + lane) * factor + bias_of(parts[1], expert, row);
    float mine = row < rows ? activate(job.activation, gate, up) : 0.0F, values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = __shfl_sync(WHOLE_WARP, mine, 4 * lane % WARP + i);
    stage_quad(values, job.gated, ((size_t)blockIdx.y * job.bands + band) * CHUNK_QUADS + lane,
               lane < CHUNK_QUADS);
}

__global__ void __launch_bounds__(MOST_WARPS *WARP, RESIDENT_WARPS / MOST_WARPS)
    dots_kernel(const __grid_constant__ dots_job job) {
    let_next_kernel_start();
    const cuda_visits &visits = job.product.visits;
    int expert = 0, input_row = blockIdx.y;
    if (visits.experts) {
        wait_for_earlier_kernels();
        expert = visits.experts[blockIdx.y];
        input_row /= visits.per_input;
    }
    warp_task(job, expert, blockIdx.x).prefetch(job);
    wait_for_earlier_kernels();
    dots_shared &shared = shared_memory<dots_shared>();
    cuda_staged input;
    float factor = fetch_input(job, input_row, shared, input);
    for (int band = blockIdx.x; band < job.bands; band += gridDim.x) {
        __syncthreads();
        const warp_task task(job, expert, band);
        const cuda_part &part = job.product.parts[task.part];
        int row = task.first_row + threadIdx.x;
        bool writes =
            !job.is_gated && threadIdx.x < blockDim.x / WARP / job.team_warps * CUDA_STRIP;
        /* Asked for now, these have come by the time that they are needed. */
        float bias = writes ? bias_of(part, expert, row) : 0.0F;
        float addend = writes ? addend_of(job.product, blockIdx.y, row) : 0.0F;
        float sum = 0.0F;
        with_layout(part.matrix.layout, [&](auto layout) {
            sum = task.sum<decltype(layout)::value>(part.matrix, input);
        });
        sum += __shfl_xor_sync(WHOLE_WARP, sum, CUDA_STRIP);
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 2 * CUDA_STRIP);
        if (threadIdx.x % WARP < CUDA_STRIP)
            shared.sums[threadIdx.x / WARP][threadIdx.x % WARP] = sum;
        __syncthreads();
        if (writes)
            write_output(part, blockIdx.y, row,
                         team_sum(job, shared, threadIdx.x) * factor + bias + addend);
        if (job.is_gated && threadIdx.x < WARP) write_gated(job, shared, expert, band, factor);
    }
}

/* ---- Launching ---- */

cuda_staged forms_for(const cuda_product &product, const cuda_staged &space) {
    cuda_staged forms = {NULL, space.code_scales, NULL, NULL, NULL};
    for (int i = 0; i < product.part_count; i++) {
        if (holds_integers(product.parts[i].matrix.layout))
            forms.codes = space.codes;
        else
            forms.floats = space.floats;
    }
    return forms;
}

size_t shared_bytes_for(const cuda_product &product, const cuda_staged &space) {
    cuda_staged forms = forms_for(product, space);
    size_t each =
        (forms.codes ? CUDA_CHUNK + sizeof(float4) : 0) + (forms.floats ? FLOAT_BYTES : 0);
    return sizeof(dots_shared) + product.parts[0].matrix.chunks * each;
}

bool fits_in_block(const cuda_device *device, const cuda_product &product,
                   const cuda_staged &space) {
    return shared_bytes_for(product, space) <=
           1024U * tuned_within(device, "dot_shared_kb", 48, 0, SHARED_LIMIT / 1024);
}

int outputs_of(const cuda_product &product) {
    return product.visits.experts ? product.visits.count : product.input.count;
}

/* Teams grow until the GPU is full, or until they would have idle warps. Returns a block's warps.
 */
int choose_teams(const cuda_device *device, dots_job *job) {
    const cuda_matrix &matrix = job->product.parts[0].matrix;
    if (job->is_gated) {
        job->team_warps = tuned_within(device, "gate_team", 1, 1, MOST_WARPS / GATED_STRIPS / 2);
        job->bands = pieces_in(matrix.rows, CUDA_CHUNK);
        return 2 * GATED_STRIPS * job->team_warps;
    }
    int warps = tuned_within(device, "dot_warps", MOST_WARPS, 1, MOST_WARPS);
    int wanted = device->multiprocessors * tuned_within(device, "dot_fill", 90, 0, 10000) / 100;
    int steps = pieces_in(matrix.chunks * chunk_shares(matrix.layout), STEP_SHARES);
    for (job->team_warps = 1;; job->team_warps *= 2) {
        job->bands = count_bands(job->product, warps / job->team_warps * CUDA_STRIP);
        if (warps % (2 * job->team_warps) || 2 * job->team_warps > steps ||
            job->bands * outputs_of(job->product) >= wanted)
            return warps;
    }
}

dots_job job_for(const cuda_product &product, const cuda_staged &space, input_place place) {
    dots_job job = {};
    job.product = product;
    job.staged = forms_for(product, space);
    job.place = place;
    return job;
}

void launch_dots(cuda_device *device, dots_job job) {
    int warps = choose_teams(device, &job), outputs = outputs_of(job.product);
    int resident = tuned_within(device, "dot_resident", RESIDENT_WARPS, warps, 1024) / warps;
    int blocks = lesser(job.bands, pieces_in(resident * device->multiprocessors, outputs));
    job.prefetch_chunks = chunks_in_bytes(job.product.parts[0].matrix,
                                          tuned_within(device, "dot_prefetch", 4096, 0, 1 << 20));
    if (job.place == COPIED_TO_BLOCK && !fits_in_block(device, job.product, job.staged))
        job.place = LEFT_IN_PLACE;
    launch(device, "multiplying", dots_kernel, dim3(blocks, outputs), warps * WARP,
           job.place == LEFT_IN_PLACE ? sizeof(dots_shared)
                                      : shared_bytes_for(job.product, job.staged),
           job);
}

} // namespace

void multiply_dots(cuda_device *device, const cuda_product &product, const cuda_staged &space) {
    dots_job job = job_for(product, space, STAGED_IN_BLOCK);
    /* A gate is too much work for every block to repeat. */
    if (product.input.up || !fits_in_block(device, product, space)) {
        job.place = COPIED_TO_BLOCK;
        job.staged.factors = space.factors;
        stage_input(device, product.input, job.staged);
    }
    launch_dots(device, job);
}

void feed_forward_dots(cuda_device *device, const cuda_product &widen, const cuda_product &narrow,
                       const cuda_staged &space) {
    /* The gate's output takes the room where `widen` would otherwise have its input. */
    if (!fits_in_block(device, widen, space) || !cuda_tuned(device, "fused_gate", 1)) {
        multiply_dots(device, widen, space);
        return multiply_dots(device, narrow, space);
    }
    dots_job job = job_for(widen, space, STAGED_IN_BLOCK);
    job.is_gated = true;
    job.activation = narrow.input.activation;
    job.gated = forms_for(narrow, space);
    launch_dots(device, job);
    launch_dots(device, job_for(narrow, space, COPIED_TO_BLOCK));
}
