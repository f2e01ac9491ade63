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

static cuda_product parts_of(const cuda_product &product, bool with_codebooks) {
    cuda_product some = product;
    some.part_count = 0;
    for (int i = 0; i < product.part_count; i++)
        if ((product.parts[i].matrix.codes == CODES_BOOK) == with_codebooks)
            some.parts[some.part_count++] = product.parts[i];
    return some;
}

void cuda_multiply(cuda_device *device, cuda_product *product, const cuda_split_space *split) {
    if (cuda_product books = parts_of(*product, true);
        books.part_count > 0 && books.part_count < product->part_count) {
        cuda_product others = parts_of(*product, false);
        cuda_multiply(device, &books, split);
        return cuda_multiply(device, &others, split);
    }
    if (!product->input.tile) {
        product->output.has_peaks = cuda_has_gate(product);
        product->output.parts = stream_product(device, *product);
        return;
    }
    product->output.parts = cuda_has_gate(product);
    (device->is_hopper ? multiply_on_hopper : multiply_portably)(device, *product, *split);
}
