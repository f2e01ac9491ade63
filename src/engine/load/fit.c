/* Whether a model would fit, found by loads that only count. */
#include "base/common.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "engine/load/loaded_adapter.h"
#include "engine/speculation/drafter.h"
#include "text/tokenizer/tokenizer.h"

static lathe_status try_load(device *d, const model_spec *spec, const model_spec *draft,
                             account_kind kind, lathe_error *error) {
    lathe_status status = spec->options.draft ? device_try_with_draft(d, spec, draft, kind, error)
                                              : device_open_shared(d, spec, NULL, kind, error);
    device_close(d);
    return status;
}

static bool is_as_good(const device *d, const device *alone) {
    return d->backend == alone->backend &&
           d->info.host_weight_bytes <= alone->info.host_weight_bytes &&
           d->info.mapped_bytes <= alone->info.mapped_bytes &&
           d->context >= min64(alone->context, ASSURED_CONTEXT);
}

static lathe_status compare_loads(const model_spec *spec, const model_spec *draft, bool *has_room,
                                  lathe_error *error) {
    bool has_template;
    TRY(tokenizer_survey(spec->source, spec->options.chat_template, &has_template, error));
    device alone, beside;
    TRY(try_load(&alone, spec, draft, ACCOUNT_TRIAL_ALONE, error));
    *has_room = try_load(&beside, spec, draft, ACCOUNT_TRIAL, NULL) == LATHE_OK &&
                is_as_good(&beside, &alone);
    return LATHE_OK;
}

static lathe_status try_adapter(const model_spec *spec, lathe_error *error) {
    const char *path = model_file_parts(spec->source)->adapter;
    loaded_adapter *tried = NULL;
    if (path) TRY(loaded_adapter_read(path, spec, ACCOUNT_TRIAL_ALONE, &tried, error));
    loaded_adapter_release(tried);
    return LATHE_OK;
}

lathe_status lathe_model_fits(const lathe_model_files *files, const lathe_model_options *options,
                              bool *has_room, lathe_error *error) {
    if (!has_room) return FAIL(error, LATHE_ERROR_ARGUMENT, "has_room is NULL: pass its address");
    *has_room = false;
    lathe_model_options quiet = {0};
    if (options)
        TRY(sized_struct_read(&quiet, sizeof quiet, options, "lathe_model_options", error));
    quiet.size = sizeof quiet;
    quiet.log = NULL;
    model_spec spec, draft = {0};
    lathe_status status = model_spec_open(&spec, files, &quiet, error);
    if (status == LATHE_OK) status = model_spec_add_head(&spec, error);
    if (status == LATHE_OK && spec.options.draft) status = drafter_open_spec(&draft, &spec, error);
    if (status == LATHE_OK) status = try_adapter(&spec, error);
    if (status == LATHE_OK) status = compare_loads(&spec, &draft, has_room, error);
    model_spec_close(&draft);
    model_spec_close(&spec);
    return status;
}
