/* lathe_convert. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/model_files.h"
#include "base/sized_struct.h"
#include "convert/conversion.h"
#include "convert/output.h"
#include "text/tokenizer/tokenizer.h"
#include "text/utf8.h"

static const target *const TARGETS[] = {&gguf_target, &apr_target, NULL};

static lathe_status read_options(conversion *c, const char *output_path,
                                 const lathe_convert_options *given, lathe_error *error) {
    if (given)
        TRY(sized_struct_read(&c->options, sizeof c->options, given, "lathe_convert_options",
                              error));
    if (c->options.threads < 0 || c->options.threads > 1024)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "threads is %d, but must be from 1 to 1024, or 0 for the default",
                    c->options.threads);
    const char *extension = strrchr(output_path, '.');
    if (extension && strcasecmp(extension, ".safetensors") == 0)
        return FAIL(
            error, LATHE_ERROR_ARGUMENT,
            "safetensors need their settings and tokenizer beside them; name a folder, such "
            "as %.*s",
            (int)(extension - output_path), output_path);
    c->target = &safetensors_target;
    for (const target *const *each = TARGETS; extension && *each; each++)
        if (strcasecmp(extension, (*each)->extension) == 0) c->target = *each;
    c->model.is_portable = c->options.portable;
    if (c->options.portable && c->target != &apr_target)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "only an .apr file has a portable form");
    return conversion_find_mix(c, error);
}

static lathe_status read_model(conversion *c, const lathe_model_files *files, lathe_error *error) {
    TRY(model_file_open_all(files, &c->source, error));
    if (model_file_parts(c->source)->adapter)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the model has a LoRA adapter, which lathe does not merge; convert its base "
                    "model, which takes the same adapter in any format");
    const char *path = files->path;
    lathe_status status =
        family_build_noted_plan(c->source, &c->plan, &c->traits, &c->notes, error);
    if (status == LATHE_OK) status = tokenizer_load_own(c->source, &c->tokenizer, error);
    if (c->plan && status == LATHE_ERROR_NOT_FOUND) {
        conversion_log(c, true,
                       "the model has no tokenizer that lathe reads, so it takes only ids");
        return LATHE_OK;
    }
    if (status != LATHE_OK && error && !strstr(error->message, path))
        error_prefix(error, "%s", path);
    return status;
}

/* GGUF names a model, and a folder does not. */
static void name_after_output(conversion *c, const char *output_path) {
    if (!c->target->has_gguf_names || json_get(c->model.settings, "general.name")) return;
    const char *slash = strrchr(output_path, '/'), *name = slash ? slash + 1 : output_path;
    int length = (int)(strlen(name) - strlen(c->target->extension));
    if (utf8_valid_length(name, (size_t)length) == (size_t)length)
        json_put(&c->failed, c->model.settings, "general.name",
                 json_object_new_string_len(name, length));
}

static lathe_status build_model(conversion *c, const char *output_path, lathe_error *error) {
    if (conversion_is_for_retrieval(c) && c->target != &gguf_target)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "an encoder or a reranker can be written only as GGUF; end the output's name "
                    "with .gguf");
    conversion_build_tensors(c);
    if (!c->failed) conversion_build_settings(c);
    if (!c->failed) name_after_output(c, output_path);
    if (!c->failed) conversion_choose_types(c);
    if (!c->failed) TRY(conversion_build_usage(c, error));
    if (!c->failed) conversion_finish_ngram_settings(c);
    if (!c->failed) conversion_nest(c);
    return c->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status write_model(conversion *c, const char *output_path, lathe_error *error) {
    staging place = {
        .source = c->source, .is_folder = !c->target->extension, .may_replace = c->options.replace};
    lathe_status status = staging_begin(&place, output_path, error);
    if (status == LATHE_OK) status = model_file_verify(c->source, c->options.threads, error);
    if (status == LATHE_OK) status = build_model(c, output_path, error);
    if (status == LATHE_OK)
        status = output_write_model(c->target, &c->model, &place, &c->options, error);
    output_model_free(&c->model); /* before the check takes memory for the same vocabulary */
    if (status == LATHE_OK) status = model_file_require_unchanged(c->source, error);
    if (status == LATHE_OK) status = conversion_check(c, place.path, error);
    if (status == LATHE_OK) status = staging_publish(&place, error);
    staging_end(&place);
    return status;
}

lathe_status lathe_convert(const char *input_path, const char *output_path,
                           const lathe_convert_options *options, lathe_error *error) {
    return lathe_convert_files(MODEL_FILES_AT(input_path), output_path, options, error);
}

lathe_status lathe_convert_files(const lathe_model_files *input, const char *output_path,
                                 const lathe_convert_options *options, lathe_error *error) {
    if (!input || !input->path || !output_path)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_convert was given a NULL path");
    conversion c = {0};
    lathe_status status = read_options(&c, output_path, options, error);
    if (status == LATHE_OK) status = read_model(&c, input, error);
    if (status == LATHE_OK) status = write_model(&c, output_path, error);
    lathe_tokenizer_free(c.tokenizer);
    notes_free(&c.notes);
    plan_free(c.plan);
    model_file_free(c.source);
    return status;
}
