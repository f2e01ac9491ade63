#include "models/draft_head.h"

#include <inttypes.h>
#include <string.h>

#include "base/json.h"
#include "models/heads/head.h"

static bool has_name_with(const model_file *source, const char *piece) {
    for (size_t i = 0; i < model_file_tensor_count(source); i++)
        if (strstr(model_file_tensor_at(source, i)->name, piece)) return true;
    return false;
}

static head_function *find_head(const model_file *source) {
    json_object *config = model_file_config(source);
    bool is_gguf = model_file_format_of(source) == FORMAT_GGUF;
    const char *name = json_get_string(config, is_gguf ? "general.architecture" : "model_type", "");
    if (strncmp(name, "gemma4", strlen("gemma4")) == 0 && strstr(name, "assistant"))
        return gemma4_assistant_build;
    /* Most of EAGLE-3's folders call themselves Llama. */
    if (strcmp(name, "eagle3") == 0 ||
        (json_get(config, "draft_vocab_size") && has_name_with(source, ".hidden_norm.")))
        return eagle3_build;
    bool is_qwen = strncmp(name, "qwen3", strlen("qwen3")) == 0;
    if (is_qwen && has_name_with(source, is_gguf ? ".nextn.eh_proj." : "mtp.fc."))
        return qwen3_5_head_build;
    return NULL;
}

bool draft_head_is_in(const model_file *source) { return find_head(source) != NULL; }

bool draft_head_is_whole_file(const model_file *source) {
    head_function *build = find_head(source);
    if (build != qwen3_5_head_build) return build != NULL;
    return !has_name_with(source, "blk.0.") && !has_name_with(source, "model.layers.0.");
}

void head_check_size(decoder *d, const char *what, int64_t expected, int64_t actual) {
    if (expected == actual) return;
    loader_fail(d->loader, LATHE_ERROR_ARGUMENT,
                "it is for a model whose %s is %" PRId64 ", and this one's is %" PRId64
                "; use the head that was made for this model",
                what, expected, actual);
}

value_id head_begin(decoder *d, const head_base *base, value_id features, int32_t width) {
    plan_begin_head(&d->loader->builder, base->plan, features);
    return plan_rows(&d->loader->builder, width);
}

static value_id write_plan(loader *l, void *context) {
    const head_base *base = context;
    model_traits own = {.family = base->traits->family};
    decoder d = decoder_start(l, &own);
    plan_copy_layers(&l->builder, base->plan);
    find_head(l->source)(&d, base);
    return d.hidden;
}

lathe_status draft_head_build_plan(const model_file *source, const plan *model,
                                   const model_traits *traits, int32_t context, plan **out,
                                   lathe_error *error) {
    loader l = {.source = source, .context = context, .error = error};
    if (!find_head(source))
        loader_fail(&l, LATHE_ERROR_UNSUPPORTED,
                    "it is not Qwen's multi-token prediction, Gemma 4's assistant or EAGLE-3");
    if (traits->lacks_head) loader_fail(&l, LATHE_ERROR_ARGUMENT, "the model can only embed");
    if (l.status != LATHE_OK) return l.status;
    const op *embedding = model->ops, *output = &model->ops[model->logits];
    while (embedding->kind != OP_EMBED) embedding++;
    while (output->kind != OP_LINEAR) output--;
    head_base base = {model, traits, embedding->embed.table, output->linear.matrix};
    lathe_status status = family_write_plan(&l, write_plan, &base, out);
    /* A head's own rotary scaling must not decide when the model's cache is outgrown. */
    if (status == LATHE_OK) (*out)->original_context = model->original_context;
    return status;
}
