/* Kernels that make a product's input: the embedding, and staging. */
#include "backends/cuda/matrix.cuh"
#include "backends/cuda/stage.cuh"

namespace {

constexpr int EMBED_THREADS = 64, STAGE_THREADS = 256;

template <cuda_layout Layout>
__device__ __forceinline__ void copy_chunk(const cuda_matrix &table, size_t chunk, float *out,
                                           int columns_left) {
#pragma unroll
    for (int piece = 0; piece < CHUNK_PIECES; piece++) {
        float values[PIECE];
        if constexpr (holds_codes(Layout))
            expand_codes(unpack_chunk<Layout>(table, load_chunk<Layout>(table, chunk)), piece,
                         values);
        else
            load_floats<Layout>(table, chunk * CHUNK_PIECES + piece, values);
#pragma unroll
        for (int i = 0; i < PIECE; i++)
            if (piece * PIECE + i < columns_left) out[piece * PIECE + i] = values[i];
    }
}

/* A block for each row, a thread for each chunk. */
__global__ void embed_kernel(const __grid_constant__ cuda_embedding job) {
    begin_kernel();
    int token = job.rows[blockIdx.x].token;
    if (token < 0) token = job.last_results[-1 - token].token;
    float *out = job.out + (size_t)blockIdx.x * job.width;
    for (int chunk = threadIdx.x; chunk < job.table.chunks; chunk += EMBED_THREADS)
        with_layout(job.table.layout, [&](auto layout) {
            copy_chunk<decltype(layout)::value>(job.table, (size_t)token * job.table.chunks + chunk,
                                                out + chunk * CUDA_CHUNK,
                                                job.width - chunk * CUDA_CHUNK);
        });
}

struct stage_job {
    cuda_input input;
    cuda_staged to;
};

__global__ void stage_kernel(const __grid_constant__ stage_job job) {
    begin_kernel();
    stage_row(job.input, blockIdx.x, job.to, blockIdx.x, blockIdx.y, gridDim.y,
              shared_memory<reduce_space>());
}

} // namespace

void cuda_embed(cuda_device *device, const cuda_embedding *embedding) {
    launch(device, "embedding", embed_kernel, dim3(embedding->count), EMBED_THREADS, 0, *embedding);
}

void cuda_stage(cuda_device *device, const cuda_input *input, const cuda_staged *to) {
    /* Each slice would repeat a sum over the whole row, so only rows without one are sliced. */
    int slices = input->gains || to->halves ? 1 : pieces_in(input->width, 4 * STAGE_THREADS);
    launch(device, "staging an input", stage_kernel, dim3(input->count, slices), STAGE_THREADS,
           sizeof(reduce_space), stage_job{*input, *to});
}
