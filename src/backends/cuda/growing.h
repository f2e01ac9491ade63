/* GPU memory that grows and shrinks at its end, while its address stays the same. So kernels'
 * arguments, and the graphs that hold them, outlast any change of size. */
#pragma once

#include "backends/cuda/device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sizes and offsets are multiples of this. 0 if the GPU or its driver has no such memory. */
size_t cuda_page_bytes(void);

/* Addresses with no memory behind them. NULL on failure. */
uint8_t *cuda_reserve_addresses(cuda_device *device, size_t bytes);
/* Once all their memory has been unmapped. */
void cuda_release_addresses(uint8_t *addresses, size_t bytes);

/* Puts memory, not cleared, behind some of them. A refusal is no failure of the device. */
bool cuda_map(uint8_t *at, size_t bytes);
/* Frees what one call of cuda_map gave. No queued work may still use it. */
void cuda_unmap(uint8_t *at, size_t bytes);

#ifdef __cplusplus
}
#endif
