/* A model as read from disk, with the caller's options: all that precedes the choice of a device.
 */
#pragma once

#include "base/model_files.h"
#include "models/family.h"
#include "plan/backend.h"

typedef struct model_spec {
    lathe_model_options options; /* checked; its strings last only as long as the public call */
    kv_type kv_type;
    model_file *source;
    plan *plan;
    /* With a draft head, `plan` has that too, and this is the model's own. Otherwise NULL. */
    plan *headless_plan;
    model_file *head_source; /* NULL if the head is in `source` */
    bool head_was_named;     /* as the draft, so it is not to be done without */
    model_traits traits;
    double (*step_clock)(void); /* seconds_now, unless the device is a simulated one */
} model_spec;

/* `options` may be NULL. Call model_spec_close even if this fails. */
lathe_status model_spec_open(model_spec *spec, const lathe_model_files *files,
                             const lathe_model_options *options, lathe_error *error);
/* Adds the head that options.draft names, and then clears that; or, with no draft, the one in the
 * model's file. A head that came with the model and cannot be used only draws a warning. */
lathe_status model_spec_add_head(model_spec *spec, lathe_error *error);
/* For a device that has done without the head. */
void model_spec_drop_head(model_spec *spec);
void model_spec_close(model_spec *spec);

/* The context that is wanted, before memory has its say. */
static inline int32_t model_spec_context(const model_spec *spec) {
    return spec->options.context ? spec->options.context : spec->traits.context;
}

uint64_t model_spec_weight_bytes(const model_spec *spec);
/* Of one block or state. */
uint64_t model_spec_cache_bytes(const model_spec *spec, cache_kind kind);
/* In the layers that see the whole context. */
uint64_t model_spec_kv_bytes_per_token(const model_spec *spec);
/* All that one sequence of this length caches. */
uint64_t model_spec_sequence_bytes(const model_spec *spec, int32_t tokens);

/* One line to the caller's log, if there is one. */
void model_spec_log(const model_spec *spec, bool is_warning, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
