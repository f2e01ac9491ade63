/* The GPU as the C side sees it: memory, one stream of work, and recorded graphs.
 *
 * The first failure sticks: later calls do nothing, and cuda_wait or cuda_status reports it. So a
 * caller queues a whole step and checks once. */
#pragma once

#include "lathe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For uploads that run beside the device's work. */
typedef struct cuda_transfer {
    struct CUstream_st *stream;
    struct CUevent_st *event;
} cuda_transfer;

typedef struct cuda_device {
    char name[64];
    int32_t multiprocessors;
    /* Such as 86: the least of the GPU's, that of the code built for it, and the one asked for. */
    int32_t capability;
    int32_t shared_limit;       /* bytes that a block may have */
    bool overlaps;              /* a kernel may start before the one before it ends */
    bool pairs_kernels;         /* and there is room for both: see launch_tasks */
    bool is_hopper;             /* it has bulk copies and wgmma, and may use them */
    bool prefers_half_sums;     /* its tensor cores are twice as fast with sums in f16 */
    bool was_paired, took_more; /* the last kernel: see next_paired_bytes */
    bool follows_kernel;        /* the last work queued was one */
    const char *tuning;         /* or NULL */
    struct CUstream_st *stream;
    struct CUevent_st *mark;
    cuda_transfer aside;
    int failure;             /* a cudaError_t */
    const char *failed_task; /* completes "while ..." */
} cuda_device;

typedef struct CUgraphExec_st cuda_graph;

/* LATHE_ERROR_NOT_FOUND means that the machine has no driver or no GPU. */
lathe_status cuda_find_gpu(lathe_error *error);
/* The same as cuda_free_bytes, before a device is open. 0 if there is no GPU to ask. */
uint64_t cuda_spare_memory(void);
/* Keeps the devices that are opened from now on to what every GPU has. */
void cuda_avoid_hopper(void);
lathe_status cuda_open(cuda_device *device, lathe_error *error);
void cuda_close(cuda_device *device);
lathe_status cuda_status(const cuda_device *device, lathe_error *error);
/* Returns once all queued work is done. */
lathe_status cuda_wait(cuda_device *device, lathe_error *error);

/* Marks the work queued so far, and waits for that alone. */
void cuda_mark(cuda_device *device);
lathe_status cuda_wait_for_mark(cuda_device *device, lathe_error *error);

/* Whether the environment variable is 0. */
bool cuda_is_switched_off(const char *variable);
/* The value that LATHE_CUDA_TUNE=name=value,name=value gives to a choice between kernels. */
int32_t cuda_tuned(const cuda_device *device, const char *name, int32_t otherwise);

uint64_t cuda_free_bytes(cuda_device *device);
/* Aligned to 256 bytes and not cleared. NULL on failure. */
void *cuda_allocate(cuda_device *device, size_t bytes);
void cuda_release(void *memory);
/* Host memory that the device can copy while the host goes on. */
void *cuda_allocate_pinned(cuda_device *device, size_t bytes);
/* The same, but a refusal is no failure. */
void *cuda_try_pinning(cuda_device *device, size_t bytes);
void cuda_release_pinned(void *memory);

/* These are queued. Pinned memory must be left alone until cuda_wait. */
void cuda_upload(cuda_device *device, void *to, const void *from, size_t bytes);
/* Starts at once, so nothing that is queued may use `to`. Work queued from now on waits for it. */
void cuda_upload_aside(cuda_device *device, void *to, const void *from, size_t bytes);
void cuda_download(cuda_device *device, void *to, const void *from, size_t bytes);
void cuda_copy(cuda_device *device, void *to, const void *from, size_t bytes);
void cuda_clear(cuda_device *device, void *memory, size_t bytes);

void cuda_transfer_open(cuda_device *device, cuda_transfer *transfer);
void cuda_transfer_close(cuda_transfer *transfer);
/* It starts once the work queued so far is done. `from` is pinned. */
void cuda_transfer_start(cuda_device *device, cuda_transfer *transfer, void *to, const void *from,
                         size_t bytes);
/* Work queued from now on waits for it. */
void cuda_transfer_await(cuda_device *device, cuda_transfer *transfer);

/* Kernels queued between these two calls are recorded instead of run. */
void cuda_record_begin(cuda_device *device);
/* NULL, which is no failure, if the recording was spoilt or the GPU has no memory for it. */
cuda_graph *cuda_record_end(cuda_device *device);
void cuda_replay(cuda_device *device, cuda_graph *graph);
void cuda_graph_free(cuda_graph *graph);

#ifdef __cplusplus
}
#endif
