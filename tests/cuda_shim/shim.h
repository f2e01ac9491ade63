/* What the shim's files share. */
#pragma once

#include <cuda_runtime.h>

#include <vector>

constexpr size_t SHIM_SHARED_UNASKED = 48 * 1024, SHIM_SHARED_LIMIT = 227 * 1024;
constexpr unsigned SHIM_MAX_THREADS = 1024;

extern const std::vector<float> FLOAT_OF_HALF; /* by its bits */

/* Runs every thread of a launch. */
void shim_run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread);

/* Notes that this lane made a call which its whole warp must make alike. The warp's notes are
 * compared when it next meets. */
void shim_note_warp_call(const void *address);
/* Faults if this thread has asynchronous copies under way. */
void shim_expect_no_copies();

bool shim_is_device(const void *address, size_t bytes);
bool shim_is_pinned(const void *address, size_t bytes);
/* Device memory is unreadable except between these calls, so host code that touches it crashes. */
void shim_open_device_memory(bool open);
/* Leaves a kernel that has not waited for earlier ones only what the host uploaded, to read. */
void shim_guard_device_memory();
void shim_note_upload(const void *address);
/* The caller holds the lock. */
cudaError_t shim_enqueue(cudaStream_t stream, std::function<void()> work);
/* What follows a call that synchronises the whole device. Faults if this thread is capturing. */
void shim_finish_all_streams(const char *call);

/* Holds the runtime's one lock, under which all kernels run. */
struct shim_lock {
    shim_lock();
    ~shim_lock();
};

/* An environment variable's number. */
long long shim_setting(const char *name, long long otherwise);
