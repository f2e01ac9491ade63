#include "engine/load/model_spec.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#include "base/common.h"
#include "base/companions.h"
#include "base/error.h"
#include "base/message.h"
#include "base/sized_struct.h"
#include "models/draft_head.h"

static lathe_status check_counts(const lathe_model_options *options, lathe_error *error) {
    const struct {
        const char *name;
        int64_t value, highest;
    } fields[] = {
        {"threads", options->threads, 1024},
        {"context", options->context, 1 << 24},
        {"kv_tokens", options->kv_tokens, 1 << 28},
        {"max_running", options->max_running, 1024},
        {"max_waiting", options->max_waiting, INT32_MAX},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (fields[i].value < 0 || fields[i].value > fields[i].highest)
            return FAIL(error, LATHE_ERROR_ARGUMENT,
                        "%s is %" PRId64 ", but must be from 1 to %" PRId64
                        ", or 0 for the default",
                        fields[i].name, fields[i].value, fields[i].highest);
    if (options->kv_tokens > 0 && options->kv_tokens < options->context)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "kv_tokens is %" PRId64 ", too few for a context of %d: raise it, or lower the "
                    "context",
                    options->kv_tokens, options->context);
    return LATHE_OK;
}

static lathe_status read_options(model_spec *spec, const lathe_model_options *given,
                                 lathe_error *error) {
    lathe_model_options *options = &spec->options;
    if (given)
        TRY(sized_struct_read(options, sizeof *options, given, "lathe_model_options", error));
    if (!options->device) options->device = "auto";
    if (!options->kv_type) options->kv_type = "f16";
    spec->kv_type = strcmp(options->kv_type, "q8") == 0 ? KV_Q8 : KV_F16;
    if (spec->kv_type == KV_F16 && strcmp(options->kv_type, "f16") != 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "kv_type is \"%s\", but must be f16 or q8",
                    options->kv_type);
    return check_counts(options, error);
}

lathe_status model_spec_open(model_spec *spec, const lathe_model_files *files,
                             const lathe_model_options *options, lathe_error *error) {
    *spec = (model_spec){.step_clock = seconds_now};
    TRY(read_options(spec, options, error));
    double start = seconds_now();
    TRY(model_file_open_all(files, &spec->source, error));
    if (!spec->options.draft) spec->options.draft = model_file_parts(spec->source)->draft;
    const char *path = files->path;
    lathe_status status =
        family_build_plan(spec->source, spec->options.context, &spec->plan, &spec->traits, error);
    if (status != LATHE_OK) {
        if (error && !strstr(error->message, path)) error_prefix(error, "%s", path);
        return status;
    }
    /* It has no positions past its own, and a server's one context is meant for its chat models. */
    if (spec->traits.is_encoder && spec->options.context > spec->traits.context)
        spec->options.context = spec->traits.context;
    if (spec->traits.leftover_count)
        model_spec_log(
            spec, true, "ignoring tensors that are no part of a %s model: %s (%d in all)",
            spec->traits.family, spec->traits.first_leftover, spec->traits.leftover_count);
    model_spec_log(spec, false, "opened a %s model of %d layers in %.2f s", spec->traits.family,
                   spec->traits.layers, seconds_now() - start);
    return LATHE_OK;
}

static lathe_status join_head(model_spec *spec, lathe_error *error) {
    if (spec->head_source) TRY(model_file_verify(spec->head_source, spec->options.threads, error));
    plan *joined = NULL;
    TRY(draft_head_build_plan(spec->head_source ? spec->head_source : spec->source, spec->plan,
                              &spec->traits, spec->options.context, &joined, error));
    spec->headless_plan = spec->plan;
    spec->plan = joined;
    return LATHE_OK;
}

/* Whether the draft is a head, if perhaps one that lathe cannot use. If so, it is left open unless
 * `cause` says why not. Anything else is for the drafter. */
static bool open_head(model_spec *spec, const char *path, lathe_error *cause) {
    const char *slash = strrchr(path, '/');
    bool is_open = model_file_open(path, &spec->head_source, cause) == LATHE_OK;
    if (is_own_head_file(slash ? slash + 1 : path)) return true;
    if (is_open && draft_head_is_whole_file(spec->head_source)) return true;
    model_file_free(spec->head_source);
    spec->head_source = NULL;
    return false;
}

lathe_status model_spec_add_head(model_spec *spec, lathe_error *error) {
    const char *path = spec->options.draft;
    lathe_error cause = {0};
    if (path ? !open_head(spec, path, &cause) : !draft_head_is_in(spec->source)) return LATHE_OK;
    spec->options.draft = NULL;
    spec->head_was_named = path && path != model_file_parts(spec->source)->draft;
    if (spec->options.no_draft_head && !spec->head_was_named) return LATHE_OK;
    if ((!path || spec->head_source) && join_head(spec, &cause) == LATHE_OK) return LATHE_OK;
    if (spec->head_was_named)
        return FAIL(error, cause.status, "cannot use the draft head %s: %s", path, cause.message);
    model_spec_log(spec, true, "running without the model's draft head, so slower: %s",
                   cause.message);
    return LATHE_OK;
}

void model_spec_drop_head(model_spec *spec) {
    plan_free(spec->plan);
    spec->plan = spec->headless_plan;
    spec->headless_plan = NULL;
    model_file_free(spec->head_source);
    spec->head_source = NULL;
}

void model_spec_close(model_spec *spec) {
    plan_free(spec->headless_plan);
    model_file_free(spec->head_source);
    plan_free(spec->plan);
    model_file_free(spec->source);
}

uint64_t model_spec_weight_bytes(const model_spec *spec) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < model_file_tensor_count(spec->source); i++) {
        const tensor *t = model_file_tensor_at(spec->source, i);
        size_t row_bytes = block_row_bytes(t->type, tensor_matrix(t).columns);
        bytes += t->unsupported_type ? t->bytes : tensor_row_count(t) * row_bytes;
    }
    return bytes;
}

uint64_t model_spec_cache_bytes(const model_spec *spec, cache_kind kind) {
    uint64_t bytes = 0;
    for (const op *o = spec->plan->ops; o < spec->plan->ops + spec->plan->op_count; o++) {
        op_cache kept = op_cache_of(o);
        if (kept.kind != kind) continue;
        uint64_t values = (uint64_t)kept.head_size;
        values *= (uint64_t)op_cache_copies(kept);
        uint64_t head_bytes = spec->kv_type == KV_Q8 ? values + 2 * sizeof(float) : 2 * values;
        bytes += head_bytes * (uint64_t)kept.kv_heads * KV_BLOCK_TOKENS;
        bytes += (uint64_t)kept.index_values * sizeof(uint16_t);
        bytes += (uint64_t)kept.state_floats * sizeof(float);
    }
    return bytes;
}

uint64_t model_spec_kv_bytes_per_token(const model_spec *spec) {
    return model_spec_cache_bytes(spec, CACHE_FULL) / KV_BLOCK_TOKENS;
}

uint64_t model_spec_sequence_bytes(const model_spec *spec, int32_t tokens) {
    uint64_t window_blocks =
        (uint64_t)divide_up(min64(tokens, spec->plan->window), KV_BLOCK_TOKENS);
    return model_spec_kv_bytes_per_token(spec) * (uint64_t)tokens +
           model_spec_cache_bytes(spec, CACHE_WINDOW) * window_blocks +
           model_spec_cache_bytes(spec, CACHE_STATE);
}

void model_spec_log(const model_spec *spec, bool is_warning, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    message_log(spec->options.log, spec->options.log_context, is_warning, format, arguments);
    va_end(arguments);
}
