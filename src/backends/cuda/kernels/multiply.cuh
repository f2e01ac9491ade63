/* The kernels that cuda_multiply chooses among. It gives them products of which either every part
 * has a codebook, or none. */
#pragma once

#include "backends/cuda/kernels/codebook_cell.cuh"
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/operand.cuh"

/* For few rows. Returns how many parts of its output's squares it leaves. */
int stream_product(cuda_device *device, const cuda_product &product);

/* For more: with wgmma, or on any GPU. */
void multiply_on_hopper(cuda_device *device, const cuda_product &product,
                        const cuda_split_space &split);
void multiply_portably(cuda_device *device, const cuda_product &product,
                       const cuda_split_space &split);

inline bool has_codebooks(const cuda_product &product) {
    return product.parts[0].matrix.codes == CODES_BOOK;
}

inline int largest_codebook(const cuda_product &product) {
    int bytes = 0;
    for (int i = 0; has_codebooks(product) && i < product.part_count; i++)
        bytes = greater(bytes, product.parts[i].matrix.book.bytes);
    return bytes;
}

inline int widest_window(const cuda_product &product) {
    int bytes = 0;
    for (int i = 0; i < product.part_count; i++)
        bytes = greater(bytes, cuda_window_bytes(&product.parts[i].matrix));
    return bytes;
}
