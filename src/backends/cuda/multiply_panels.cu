/* Matrix products for long prompts, through cuBLASLt. It cannot read strips, so a panel of rows at
 * a time is expanded to f16 in scratch. A last pass undoes the scaling of both operands. */
#include "backends/cuda/multiply.cuh"

namespace {

constexpr int WARPS = 8, FINISH_THREADS = 256;
/* Keeps every panel's output aligned, and its last tile full. */
constexpr int PANEL_STEP = 128;

struct expand_job {
    cuda_matrix matrix;
    int first_row;
    uint4 *panel; /* [rows][chunks * CHUNK_PIECES] */
};

using expand_shared = uint4[WARPS][CUDA_STRIP][SLICE_PIECES];

template <cuda_layout Layout>
__device__ __forceinline__ void expand_chunk(const cuda_matrix &matrix, int row, int chunk,
                                             uint4 *line) {
    constexpr int SHARES = chunk_shares(Layout), PIECES = share_pieces(Layout);
    int g = row % CUDA_STRIP, first_piece = threadIdx.x % SLICE_CHUNKS * CHUNK_PIECES;
#pragma unroll
    for (int share = 0; share < SHARES; share++) {
        packed_share packed =
            load_share<Layout>(matrix, strip_of(matrix, 0, row), g, chunk * SHARES + share);
        half_scaling<Layout> scaling(matrix, g, packed, inverse_of(unit_of(matrix, 0, row)));
        auto pair = [&](int i) { return scaling.pair(matrix, packed, i); };
#pragma unroll
        for (int p = 0; p < PIECES; p++)
            line[swizzled(g, first_piece + share * PIECES + p)] =
                make_uint4(pair(4 * p), pair(4 * p + 1), pair(4 * p + 2), pair(4 * p + 3));
    }
}

/* A warp for each slice of a strip, which it turns in shared memory to write whole lines. The next
 * kernel is the library's, so it is not let in early. */
__global__ void __launch_bounds__(WARPS *WARP)
    expand_kernel(const __grid_constant__ expand_job job) {
    const cuda_matrix &matrix = job.matrix;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int slice = blockIdx.y * WARPS + warp, first = blockIdx.x * CUDA_STRIP;
    if (slice * SLICE_CHUNKS >= matrix.chunks) return;
    auto &lines = shared_memory<expand_shared>()[warp];
    int g = lane / SLICE_CHUNKS;
    int chunk = lesser(slice * SLICE_CHUNKS + lane % SLICE_CHUNKS, matrix.chunks - 1);
    with_layout(matrix.layout, [&](auto layout) {
        expand_chunk<decltype(layout)::value>(matrix, job.first_row + first + g, chunk, lines[g]);
    });
    __syncwarp();
    wait_for_earlier_kernels();
    int pieces = matrix.chunks * CHUNK_PIECES, piece = lane % SLICE_PIECES;
    if (slice * SLICE_PIECES + piece >= pieces) return;
#pragma unroll
    for (int row = lane / SLICE_PIECES; row < CUDA_STRIP; row += WARP / SLICE_PIECES)
        job.panel[(size_t)(first + row) * pieces + slice * SLICE_PIECES + piece] =
            lines[row][swizzled(row, piece)];
}

struct finish_job {
    cuda_product product;
    const float *factors;
};

/* The grid is [token][band of rows], and a thread takes four rows. */
__global__ void __launch_bounds__(FINISH_THREADS)
    finish_kernel(const __grid_constant__ finish_job job) {
    begin_kernel();
    int row;
    const cuda_part &part =
        job.product.parts[find_band(job.product, 4 * FINISH_THREADS, blockIdx.y, &row)];
    row += 4 * threadIdx.x;
    if (row >= part.matrix.rows) return;
    auto quad_of = [](const float *values, size_t at) {
        return values ? *reinterpret_cast<const float4 *>(values + at) : float4{};
    };
    size_t at = (size_t)blockIdx.x * part.matrix.rows + row;
    float4 sum = quad_of(part.out, at), bias = quad_of(part.bias, row);
    float4 addend = quad_of(job.product.addend, at);
    float factor = job.factors[blockIdx.x], unit = unit_of(part.matrix, 0, row);
    *reinterpret_cast<float4 *>(part.out + at) = make_float4(
        sum.x * factor * unit + bias.x + addend.x, sum.y * factor * unit + bias.y + addend.y,
        sum.z * factor * unit + bias.z + addend.z, sum.w * factor * unit + bias.w + addend.w);
}

size_t row_bytes(const cuda_matrix &matrix) {
    return (size_t)matrix.chunks * CUDA_CHUNK * sizeof(uint16_t);
}

/* As few panels as the setting allows, of about one size. */
int panel_rows(const cuda_device *device, const cuda_matrix &matrix) {
    size_t bytes = (size_t)tuned_within(device, "panel_mb", 128, 0, 1024) << 20;
    int steps = pieces_in(matrix.rows, PANEL_STEP);
    int panels = pieces_in(steps, greater(1, (int)(bytes / row_bytes(matrix) / PANEL_STEP)));
    return lesser(pieces_in(steps, panels) * PANEL_STEP, matrix.rows);
}

} // namespace

bool cuda_wants_blas(const cuda_device *device, int32_t tokens) {
    int least = cuda_tuned(device, "blas_tokens", 256);
    return least > 0 && tokens >= least;
}

size_t cuda_panel_bytes(const cuda_device *device, const cuda_matrix *matrix) {
    return panel_rows(device, *matrix) * row_bytes(*matrix);
}

bool multiply_panels(cuda_device *device, const cuda_product &product,
                     const cuda_product_space &space) {
    for (int i = 0; i < product.part_count; i++)
        if (product.parts[i].matrix.rows % CUDA_STRIP) return false;
    int tokens = product.input.count;
    uint64_t workspace_bytes = sizeof(float) * CUDA_SPLIT_FLOATS * space.split.blocks;
    for (const cuda_part *part = product.parts; part < product.parts + product.part_count; part++) {
        const cuda_matrix &matrix = part->matrix;
        int step = panel_rows(device, matrix);
        for (int first = 0; first < matrix.rows; first += step) {
            int rows = lesser(step, matrix.rows - first);
            launch(device, "expanding weights", expand_kernel,
                   dim3(rows / CUDA_STRIP, pieces_in(matrix.chunks, WARPS * SLICE_CHUNKS)),
                   WARPS * WARP, sizeof(expand_shared),
                   expand_job{matrix, first, reinterpret_cast<uint4 *>(space.panel)});
            cuda_blas_product panel = {space.panel, space.staged.halves,        part->out + first,
                                       rows,        matrix.chunks * CUDA_CHUNK, tokens,
                                       matrix.rows, space.split.partials,       workspace_bytes};
            if (!cuda_blas_multiply(device, space.blas, &panel)) return false;
        }
    }
    launch(device, "finishing a product", finish_kernel,
           dim3(tokens, count_bands(product, 4 * FINISH_THREADS)), FINISH_THREADS, 0,
           finish_job{product, space.staged.factors});
    return true;
}
