/* Which matrix product suits a batch. */
#include "backends/cuda/multiply.cuh"

static bool suits_dots(const cuda_device *device, const cuda_product &product) {
    if (product.visits.experts) return product.visits.tile_size == 0;
    return product.input.count <= tuned_within(device, "dot_tokens", 1, 0, CUDA_DOT_TOKENS);
}

void cuda_multiply(cuda_device *device, const cuda_product *product,
                   const cuda_product_space *space) {
    if (suits_dots(device, *product)) return multiply_dots(device, *product, space->staged);
    stage_input(device, product->input,
                {NULL, NULL, NULL, space->staged.halves, space->staged.factors});
    if (space->blas && !product->visits.experts && cuda_wants_blas(device, product->input.count) &&
        multiply_panels(device, *product, *space))
        return;
    multiply_tiles(device, *product, *space);
}

void cuda_feed_forward(cuda_device *device, const cuda_product *widen, const cuda_product *narrow,
                       const cuda_product_space *space) {
    if (suits_dots(device, *widen))
        return feed_forward_dots(device, *widen, *narrow, space->staged);
    cuda_multiply(device, widen, space);
    cuda_multiply(device, narrow, space);
}
