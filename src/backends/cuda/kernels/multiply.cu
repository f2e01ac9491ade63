#include "backends/cuda/kernels/multiply.cuh"

static int tile_holding(const cuda_device *device, int rows) {
    int tile = CUDA_SMALLEST_TILE;
    while (tile < rows && tile < (device->is_hopper ? CUDA_LARGEST_TILE : 64)) tile *= 2;
    return tile;
}

int32_t cuda_tile_for(const cuda_device *device, int32_t rows) {
    return rows <= CUDA_FEW_ROWS ? 0 : tile_holding(device, rows);
}

int32_t cuda_expert_tile_for(const cuda_device *device, int32_t visits, int32_t experts) {
    return tile_holding(device, pieces_in(4 * visits, 3 * experts));
}

void cuda_multiply(cuda_device *device, cuda_product *product, const cuda_split_space *split) {
    if (!product->input.tile) {
        product->output.has_peaks = cuda_has_gate(product);
        product->output.parts = stream_product(device, *product);
        return;
    }
    product->output.parts = cuda_has_gate(product);
    (device->is_hopper ? multiply_on_hopper : multiply_portably)(device, *product, *split);
}
