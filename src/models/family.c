#include "models/family.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/companions.h"
#include "base/error.h"
#include "base/json.h"
#include "models/decoder.h"
#include "models/draft_head.h"
#include "models/leftovers.h"
#include "models/ollama.h"
#include "models/usage.h"

typedef struct family {
    names architecture;
    family_function *build;
} family;

#define LIST_FAMILY(hugging_face, gguf, build) {{hugging_face, gguf}, build},
static const family families[] = {FAMILIES(LIST_FAMILY)};

/* A model that can have towers for images or sound adds "_text" to its type when it has none. */
static bool is_named(const char *architecture, const char *name) {
    if (strncmp(architecture, name, strlen(name)) != 0) return false;
    const char *rest = architecture + strlen(name);
    return !*rest || strcmp(rest, "_text") == 0;
}

static const family *find_family(loader *l) {
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const char *name = loader_name(l, families[i].architecture);
        if (name && is_named(l->architecture, name)) return &families[i];
    }
    loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                "lathe does not run the model family \"%.80s\"; choose a model of a family that "
                "docs/models.md lists, such as Llama, Qwen, Gemma or Mistral",
                l->architecture);
    return NULL;
}

/* Such matrices have their usual names and shapes, but expect an input that is rotated too. */
static lathe_status refuse_rotated_weights(json_object *config, lathe_error *error) {
    static const char prefix[] = "prism.hadamard.";
    if (!json_object_is_type(config, json_type_object)) return LATHE_OK;
    json_object_iter member;
    json_object_object_foreachC(config, member) {
        if (strncmp(member.key, prefix, strlen(prefix)) == 0)
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "%.80s says that the weights are stored under a Hadamard rotation, which "
                        "lathe does not apply; choose a file of the model that is not rotated",
                        member.key);
    }
    return LATHE_OK;
}

static lathe_status check_model_file(const loader *l, lathe_error *error) {
    json_object *config = model_file_config(l->source);
    TRY(model_file_require_weights(l->source, error));
    if (!config)
        return FAIL(
            error, LATHE_ERROR_NOT_FOUND,
            "there is no config.json beside the weights; download the model's whole folder");
    if (!l->architecture)
        return FAIL(error, LATHE_ERROR_FORMAT, "%s, so its family is unknown; download it again",
                    l->is_gguf ? "the GGUF file lacks general.architecture"
                               : "the model's config.json lacks model_type");
    if (strcmp(json_get_string(config, "general.type", ""), "adapter") == 0)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "this is an adapter, not a whole model; name its base model, and give this "
                    "with --lora");
    return refuse_rotated_weights(config, error);
}

/* Towers for images and sound, and layers that predict further tokens, play no part in text. */
bool family_is_other_part(const char *name) {
    static const char *const parts[] = {
        "model.visual.",
        "model.vision_tower.",
        "model.vision_embedder.",
        "model.vision_adapter.",
        "model.vision_projection.",
        "model.embed_vision.",
        "model.audio_tower.",
        "model.embed_audio.",
        "model.multi_modal_projector.",
        "model.mtp.",
        "model.v.", /* this and the next two are Ollama's */
        "model.a.",
        "model.mm.",
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        const char *part = parts[i] + (strncmp(name, "model.", 6) == 0 ? 0 : strlen("model."));
        if (strncmp(name, part, strlen(part)) == 0) return true;
    }
    return false;
}

static void skip_other_parts(loader *l) {
    for (size_t i = 0; i < model_file_tensor_count(l->source); i++)
        l->used[i] |= family_is_other_part(model_file_tensor_at(l->source, i)->name);
}

static void finish_notes(const decoder *d, const family *chosen) {
    model_notes *notes = d->loader->notes;
    while (!chosen->architecture.gguf) chosen--;
    notes->architecture.hugging_face = d->traits->family;
    if (!notes->architecture.gguf) notes->architecture.gguf = chosen->architecture.gguf;
    notes->stated = json_object_get(d->loader->settings);
    notes->defaults = json_object_get(d->loader->defaults);
    notes->gain_offset = d->gain_offset;
    notes->rotary_defaults = d->rotary_defaults;
}

static const tensor_alias folder_aliases[] = {
    /* mlx-lm stacks each of the experts' three matrices, in a module of its own. */
    {"experts.gate_proj.weight", "switch_mlp.gate_proj.weight"},
    {"experts.up_proj.weight", "switch_mlp.up_proj.weight"},
    {"experts.down_proj.weight", "switch_mlp.down_proj.weight"},
    {"experts.gate_proj.weight", "experts.switch_glu.gate_proj.weight"},
    {"experts.up_proj.weight", "experts.switch_glu.up_proj.weight"},
    {"experts.down_proj.weight", "experts.switch_glu.down_proj.weight"},
    {"experts.down_proj_bias", "experts.down_proj.bias"},
    /* transformers 5 renamed Granite's, and can save them under either name. */
    {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"},
    {"block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"},
    {"router.layer.weight", "router.weight"},
    /* Nemotron's experts, as transformers 5 and mlx-lm stack them. */
    {"mixer.experts.up_proj.weight", "mixer.experts.up_proj"},
    {"mixer.experts.down_proj.weight", "mixer.experts.down_proj"},
    {"mixer.experts.up_proj.weight", "mixer.switch_mlp.fc1.weight"},
    {"mixer.experts.down_proj.weight", "mixer.switch_mlp.fc2.weight"},
    /* mlx-lm renames the dense matrices of LFM2 with experts. */
    {"feed_forward.w1.weight", "feed_forward.gate_proj.weight"},
    {"feed_forward.w2.weight", "feed_forward.down_proj.weight"},
    {"feed_forward.w3.weight", "feed_forward.up_proj.weight"},
    {NULL, NULL},
};

static value_id build(loader *l, void *context) {
    model_traits *traits = context;
    if (draft_head_is_whole_file(l->source)) {
        loader_fail(l, LATHE_ERROR_UNSUPPORTED,
                    ONLY_A_DRAFT_HEAD
                    "; name the model that it was made for, and give this as its draft");
        return 0;
    }
    const family *chosen = find_family(l);
    if (!chosen) return 0;
    skip_other_parts(l);
    *traits = (model_traits){.family = chosen->architecture.hugging_face};
    decoder d = decoder_start(l, traits);
    chosen->build(&d);
    if (!l->builder.failed) leftovers_check(l, traits);
    usage_read_sampling(l, traits);
    if (!traits->output_width) usage_read_pooling(l, traits); /* its plan ends with logits */
    if (l->notes) finish_notes(&d, chosen);
    return d.hidden;
}

lathe_status family_write_plan(loader *l, plan_writer *write, void *context, plan **out) {
    const model_file *source = l->source;
    lathe_error *error = l->error;
    *out = NULL;
    l->is_gguf = model_file_format_of(source) == FORMAT_GGUF;
    json_object *config = model_file_config(source);
    const char *key = loader_name(l, (names){"model_type", "general.architecture"});
    l->architecture =
        json_get_string(config, key, json_get_string(config, "speculators_model_type", NULL));
    TRY(check_model_file(l, error));

    json_object *text_config = json_get_object(config, "text_config");
    if (!text_config) text_config = json_get_object(config, "transformer_layer_config");
    l->used = calloc(model_file_tensor_count(source) + 1, sizeof *l->used);
    if (!l->used || json_object_deep_copy(text_config ? text_config : config, &l->settings, NULL))
        loader_fail(l, LATHE_ERROR_MEMORY, "out of memory");
    notes_start(l);
    if (!l->is_gguf) l->aliases = folder_aliases;
    if (l->is_gguf && l->status == LATHE_OK) ollama_adapt(l);
    value_id hidden = l->status == LATHE_OK ? write(l, context) : 0;
    free(l->used);
    json_object_put(l->settings);
    json_object_put(l->defaults);
    if (l->status == LATHE_OK) return plan_finish(&l->builder, hidden, out, error);
    plan_abandon(&l->builder);
    return l->status;
}

lathe_status family_build_plan(const model_file *source, int32_t context, plan **out,
                               model_traits *traits, lathe_error *error) {
    return family_write_plan(&(loader){.source = source, .context = context, .error = error}, build,
                             traits, out);
}

lathe_status family_build_noted_plan(const model_file *source, plan **out, model_traits *traits,
                                     model_notes *notes, lathe_error *error) {
    return family_write_plan(&(loader){.source = source, .notes = notes, .error = error}, build,
                             traits, out);
}
