/* A model as read from disk, with the caller's options: all that precedes the choice of a device.
 */
#pragma once

#include "base/model_files.h"
#include "models/family.h"
#include "plan/backend.h"

typedef struct blueprint {
    lathe_model_options options; /* checked; its strings last only as long as the public call */
    kv_type kv_type;
    checkpoint *source;
    plan *plan;
    model_traits traits;
    double (*step_clock)(void); /* seconds_now, unless the device is a simulated one */
} blueprint;

/* `options` may be NULL. Call blueprint_close even if this fails. */
lathe_status blueprint_open(blueprint *b, const lathe_model_files *files,
                            const lathe_model_options *options, lathe_error *error);
void blueprint_close(blueprint *b);

/* The context that is wanted, before memory has its say. */
static inline int32_t blueprint_context(const blueprint *b) {
    return b->options.context ? b->options.context : b->traits.context;
}

uint64_t blueprint_weight_bytes(const blueprint *b);
/* Of one block or state. */
uint64_t blueprint_cache_bytes(const blueprint *b, cache_kind kind);
/* In the layers that see the whole context. */
uint64_t blueprint_kv_bytes_per_token(const blueprint *b);
/* All that one sequence of this length caches. */
uint64_t blueprint_sequence_bytes(const blueprint *b, int32_t tokens);

/* One line to the caller's log, if there is one. */
void blueprint_log(const blueprint *b, bool is_warning, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
