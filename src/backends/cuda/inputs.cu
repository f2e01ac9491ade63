/* Kernels that make a product's input: the embedding, and staging. */
#include "backends/cuda/multiply.cuh"
#include "backends/cuda/stage.cuh"

namespace {

constexpr int EMBED_THREADS = 128, MOST_STAGE_THREADS = 1024;

template <cuda_layout Layout>
__device__ __forceinline__ void copy_row(const cuda_matrix &table, int token, float *out,
                                         int width) {
    constexpr int COLUMNS = share_pieces(Layout) * PIECE;
    int row = token % CUDA_STRIP;
    for (int share = threadIdx.x; share * COLUMNS < width; share += EMBED_THREADS) {
        packed_share packed = load_share<Layout>(table, strip_of(table, 0, token), row, share);
        chunk_scaling scaling = scaling_of<Layout>(table, row, packed);
#pragma unroll
        for (int i = 0; i < COLUMNS; i++)
            if (has_scales(Layout) || share * COLUMNS + i < width)
                out[share * COLUMNS + i] = value_in<Layout>(table, packed, scaling, i);
    }
}

/* A block for each row. */
__global__ void embed_kernel(const __grid_constant__ cuda_embedding job) {
    begin_kernel();
    int token = job.rows[blockIdx.x].token;
    if (token < 0) token = job.last_results[-1 - token].token;
    with_layout(job.table.layout, [&](auto layout) {
        copy_row<decltype(layout)::value>(job.table, token,
                                          job.out + (size_t)blockIdx.x * job.width, job.width);
    });
}

struct stage_job {
    cuda_input input;
    cuda_staged to;
};

/* A block for each row, as in the next. */
__global__ void __launch_bounds__(MOST_STAGE_THREADS)
    stage_codes_kernel(const __grid_constant__ stage_job job) {
    begin_kernel();
    float factor =
        stage_row(job.input, blockIdx.x, job.to, blockIdx.x, shared_memory<reduce_space>());
    if (threadIdx.x == 0) job.to.factors[blockIdx.x] = factor;
}

/* A row's largest f16 is this, which leaves room above and 24 binary places below. */
constexpr float HALF_LIMIT = 1024.0F;
/* That a thread keeps while the row's largest is found. It reads any others twice. */
constexpr int KEPT_QUADS = 4;

__global__ void __launch_bounds__(MOST_STAGE_THREADS)
    stage_halves_kernel(const __grid_constant__ stage_job job) {
    begin_kernel();
    const cuda_input &input = job.input;
    int row = blockIdx.x, quads = quads_of(input), threads = blockDim.x;
    input_quad kept[KEPT_QUADS];
#pragma unroll
    for (int i = 0; i < KEPT_QUADS; i++) kept[i] = {input, row, i * threads + (int)threadIdx.x};
    float squares = 0.0F;
    unsigned bits = 0;
    auto measure = [&](input_quad &quad) {
        squares += quad.finish(input);
        for (float value : quad.values) bits = keep_larger()(bits, magnitude_bits(value));
    };
#pragma unroll
    for (int i = 0; i < KEPT_QUADS; i++)
        if (i * threads < quads) measure(kept[i]);
    for (int at = KEPT_QUADS * threads + threadIdx.x; at < quads; at += threads) {
        input_quad other(input, row, at);
        measure(other);
    }
    reduce_space &space = shared_memory<reduce_space>();
    float largest = __uint_as_float(block_reduce(bits, keep_larger(), space));
    float stretch = stretch_factor(largest, HALF_LIMIT);
    auto write = [&](const float(&values)[4], int at) {
        if (at < quads)
            reinterpret_cast<uint2 *>(job.to.halves)[(size_t)row * quads + at] =
                make_uint2(pack_halves(values[0] * stretch, values[1] * stretch),
                           pack_halves(values[2] * stretch, values[3] * stretch));
    };
#pragma unroll
    for (int i = 0; i < KEPT_QUADS; i++) write(kept[i].values, i * threads + threadIdx.x);
    for (int at = KEPT_QUADS * threads + threadIdx.x; at < quads; at += threads) {
        input_quad other(input, row, at);
        other.finish(input);
        write(other.values, at);
    }
    float factor = norm_factor(input, squares, space);
    if (threadIdx.x == 0) job.to.factors[row] = largest / HALF_LIMIT * factor;
}

} // namespace

void cuda_embed(cuda_device *device, const cuda_embedding *embedding) {
    launch(device, "embedding", embed_kernel, dim3(embedding->count), EMBED_THREADS, 0, *embedding);
}

void stage_input(cuda_device *device, const cuda_input &input, const cuda_staged &to) {
    /* A few rows are done soonest by many threads; many rows fill the GPU anyway. */
    int quads_each = input.count > device->multiprocessors ? KEPT_QUADS : 1;
    int warps = lesser(pieces_in(quads_of(input), quads_each * WARP),
                       tuned_within(device, "stage_warps", 32, 1, MOST_STAGE_THREADS / WARP));
    launch(device, "staging an input", to.halves ? stage_halves_kernel : stage_codes_kernel,
           dim3(input.count), warps * WARP, sizeof(reduce_space), stage_job{input, to});
}
