/* The kernels for ARM64 with the dot-product extension. */
#ifdef __ARM_FEATURE_DOTPROD
#include "backends/cpu/kernels/arm_128.h"

#define KERNEL_TABLE cpu_kernels_neon
#define KERNEL_TABLE_NAME "neon"
#include "backends/cpu/kernels/table.h"
#endif
