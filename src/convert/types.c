/* The type that each tensor is stored in. The mixes are llama.cpp's, so that a name such as Q4_K_M
 * means the same size and quality from either program. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "base/half.h"
#include "base/json.h"
#include "convert/conversion.h"
#include "quant/encode.h"

typedef struct type_mix {
    const char *name;
    block_type usual;
    int file_type; /* GGUF's number for it */
} type_mix;

static const type_mix MIXES[] = {
    {"f32", TYPE_F32, 0},      {"f16", TYPE_F16, 1},    {"bf16", TYPE_BF16, 32},
    {"q8_0", TYPE_Q8_0, 7},    {"q6_k", TYPE_Q6_K, 18}, {"q5_k_m", TYPE_Q5_K, 17},
    {"q4_k_m", TYPE_Q4_K, 15}, {"q4_0", TYPE_Q4_0, 2},
};

static bool is_float(block_type type) { return block_info_of(type)->block_values == 1; }

lathe_status conversion_find_mix(conversion *c, lathe_error *error) {
    const char *name = c->options.type;
    if (!name) return LATHE_OK;
    for (size_t i = 0; i < COUNT_OF(MIXES); i++)
        if (strcasecmp(name, MIXES[i].name) == 0) c->mix = &MIXES[i];
    if (!c->mix)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "there is no type \"%.40s\"; choose f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m "
                    "or q4_0",
                    name);
    if (!c->target->has_gguf_names && !is_float(c->mix->usual))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "a safetensors folder cannot hold %s; choose f32, f16 or bf16, or end the "
                    "output's name with .gguf",
                    c->mix->name);
    return LATHE_OK;
}

/* ---- Under GGUF's names ---- */

typedef struct mixer {
    const conversion *c;
    bool is_tied;
    int64_t experts;
    int32_t value_count, values_seen; /* of the matrices that give attention its values */
} mixer;

static bool has_part(const output_tensor *t, const char *part) {
    return strstr(t->name, part) != NULL;
}

static bool is_values(const output_tensor *t) {
    return has_part(t, ".attn_v.weight") || has_part(t, ".attn_qkv.weight");
}

static bool is_table(const output_tensor *t) { return has_part(t, "token_embd.weight"); }

static bool is_head(const output_tensor *t) { return strcmp(t->name, "output.weight") == 0; }

/* The first and last eighths, and every third in between. */
static bool deserves_more_bits(int64_t index, int64_t count) {
    return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

static block_type mixed_type(mixer *m, const output_tensor *t) {
    const model_traits *traits = &m->c->traits;
    block_type usual = m->c->mix->usual;
    if (is_float(usual) || usual == TYPE_Q8_0) return usual;
    if (is_head(t) || (is_table(t) && m->is_tied)) return TYPE_Q6_K;
    bool is_medium = usual == TYPE_Q4_K || usual == TYPE_Q5_K;
    bool is_mixtral = m->experts == 8; /* its attention is a small part of its size */
    if (is_mixtral && (is_values(t) || has_part(t, ".attn_k.weight"))) return TYPE_Q8_0;
    if (is_mixtral && usual == TYPE_Q4_K && has_part(t, ".attn_output.weight")) return TYPE_Q5_K;
    if (is_values(t)) {
        if (deserves_more_bits(m->values_seen++, m->value_count) && is_medium) return TYPE_Q6_K;
        bool is_70b = traits->layers == 80 && traits->kv_heads < traits->heads;
        return is_70b && usual == TYPE_Q4_K ? TYPE_Q5_K : usual;
    }
    if (!is_medium || !has_part(t, ".ffn_down")) return usual;
    int64_t layer = strtol(t->name + strlen("blk."), NULL, 10);
    return deserves_more_bits(layer, traits->layers) ? TYPE_Q6_K : usual;
}

static block_type wanted_in_gguf(mixer *m, const output_tensor *t) {
    block_type stored = t->parts->type;
    bool is_copy = m->c->notes.is_gguf && !m->c->mix;
    /* llama.cpp's kernels take these only in F32. */
    if (t->is_vector || t->rank < 2 || has_part(t, "ffn_gate_inp") || has_part(t, "ssm_conv1d"))
        return is_copy && !t->is_vector ? stored : TYPE_F32;
    if (!m->c->mix) return stored;
    bool is_text = strncmp(t->name, "blk.", strlen("blk.")) == 0 || is_table(t) || is_head(t);
    if (is_float(m->c->mix->usual)) return m->c->mix->usual;
    if (has_part(t, ".indexer.")) return stored; /* it is small, and decides what is seen */
    /* MXFP4 is what gpt-oss was trained in, and smaller than any of the mixes. */
    return !is_text || stored == TYPE_MXFP4 ? stored : mixed_type(m, t);
}

/* ---- Under Hugging Face's ---- */

static bool holds_exactly(block_type type, const weight *w) {
    for (int64_t i = 0; i < w->rows * w->columns; i++) {
        float value = ((const float *)w->data)[i];
        if (type == TYPE_F16 ? float_from_f16(f16_from_float(value)) != value
                             : type == TYPE_BF16 && (float_bits(value) & 0xffff) != 0)
            return false;
    }
    return true;
}

/* The type that the model is to be run in. */
static block_type folder_type(const conversion *c) {
    if (c->mix) return c->mix->usual;
    return c->target->stored_type(output_tensor_at(&c->model, 0)->parts->type, 0, false);
}

static block_type wanted_in_folder(const conversion *c, const output_tensor *t) {
    if (t->holds_int64) return TYPE_F32;
    if (c->mix) return c->mix->usual;
    return t->is_vector && holds_exactly(folder_type(c), t->parts) ? folder_type(c) : t->type;
}

/* ---- The whole model ---- */

typedef enum reason { FOR_FORMAT, FOR_WIDTH, WITH_SAME_VALUES } reason;

typedef struct substitution {
    block_type wanted, stored;
    reason why;
    int count;
} substitution;

enum { MAX_SUBSTITUTIONS = 32 };

static void count_substitution(substitution *all, substitution added) {
    for (substitution *s = all; s < all + MAX_SUBSTITUTIONS; s++) {
        if (!s->count) *s = added;
        if (s->wanted != added.wanted || s->stored != added.stored || s->why != added.why) continue;
        s->count++;
        return;
    }
}

static void report_substitutions(const conversion *c, const substitution *all) {
    for (const substitution *s = all; s < all + MAX_SUBSTITUTIONS && s->count; s++) {
        const block_info *wanted = block_info_of(s->wanted), *stored = block_info_of(s->stored);
        const char *noun = s->count == 1 ? "tensor" : "tensors";
        if (s->why == WITH_SAME_VALUES)
            conversion_log(c, false, "stored %d %s as %s, which keeps the codes and scales of %s",
                           s->count, noun, stored->name, wanted->name);
        else if (s->why == FOR_WIDTH)
            conversion_log(c, true, "stored %d %s as %s, since %s needs rows of a multiple of %d",
                           s->count, noun, stored->name, wanted->name, wanted->block_values);
        else
            conversion_log(c, true, "stored %d %s as %s, since %s%s cannot hold %s", s->count, noun,
                           stored->name, c->model.is_portable ? "portable " : "", c->target->name,
                           wanted->name);
    }
}

static void name_type_in_gguf(conversion *c) {
    uint64_t bytes[TYPE_COUNT] = {0};
    block_type largest = TYPE_F32;
    bool has_changed = !c->notes.is_gguf || c->mix;
    for (size_t i = 0; i < output_tensor_count(&c->model); i++) {
        const output_tensor *t = output_tensor_at(&c->model, i);
        bytes[t->type] += output_tensor_bytes(t);
        if (bytes[t->type] > bytes[largest]) largest = t->type;
        has_changed |= t->type != t->parts->type && !t->is_vector;
    }
    if (!has_changed) return;
    json_object *settings = c->model.settings;
    const type_mix *mix = c->model.is_portable ? NULL : c->mix;
    for (size_t i = 0; !mix && i < COUNT_OF(MIXES); i++)
        if (MIXES[i].usual == largest) mix = &MIXES[i];
    json_object_object_del(settings, "general.file_type");
    if (mix)
        json_put(&c->failed, settings, "general.file_type", json_object_new_int(mix->file_type));
    json_put(&c->failed, settings, "general.quantization_version", json_object_new_int(2));
}

static void name_type_in_config(conversion *c) {
    static const char *const names_in_torch[] = {
        [TYPE_F32] = "float32", [TYPE_F16] = "float16", [TYPE_BF16] = "bfloat16"};
    const char *name = names_in_torch[folder_type(c)];
    conversion_set(c, "dtype", json_object_new_string(name));
    conversion_set(c, "torch_dtype", json_object_new_string(name));
    for (size_t i = 0; i < output_tensor_count(&c->model); i++) {
        if (output_tensor_at(&c->model, i)->arrangement != ARRANGE_MXFP4_CODES) continue;
        conversion_set(
            c, "quantization_config",
            json_tokener_parse("{'quant_method': 'mxfp4', 'modules_to_not_convert': "
                               "['model.layers.*.self_attn', 'model.layers.*.mlp.router',"
                               " 'model.embed_tokens', 'lm_head']}"));
        return;
    }
}

static mixer start_mixing(const conversion *c) {
    mixer m = {.c = c,
               .is_tied = output_model_tied_table(&c->model) != NULL,
               .experts = json_get_integer(c->notes.gguf, "expert_count", 0)};
    for (size_t i = 0; i < output_tensor_count(&c->model); i++)
        m.value_count += is_values(output_tensor_at(&c->model, i));
    return m;
}

/* APR can fill rows of Q4_K up to whole blocks. Rows that are so already are copied, but the
 * format's other readers expect that only of the matrices that they multiply. */
static block_type stored_type(const conversion *c, const output_tensor *t, block_type wanted) {
    int64_t columns = t->parts->columns;
    if (c->target == &apr_target && wanted == TYPE_Q4_K && columns % BLOCK_MAX_VALUES != 0) {
        if (c->model.is_portable && is_table(t)) return TYPE_F16;
        if (t->parts->type == wanted) return wanted;
    }
    return c->target->stored_type(wanted, columns, c->model.is_portable);
}

/* Not if their columns move, or if the matrices of a stack differ in type. */
static bool can_keep_blocks(const output_tensor *t) {
    for (const weight *part = t->parts; part < t->parts + t->part_count; part++)
        if (part->type != t->parts->type || part->packing.column_order) return false;
    return !t->column_order;
}

/* Or TYPE_COUNT. */
static block_type type_with_same_values(const output_tensor *t) {
    if (!can_keep_blocks(t)) return TYPE_COUNT;
    bool is_centred = true;
    for (int32_t i = 0; i < t->part_count && is_centred; i++)
        is_centred = weight_is_centred(&t->parts[i]);
    return block_type_with_same_values(t->parts->type, is_centred);
}

static void choose_type(const conversion *c, output_tensor *t, block_type wanted) {
    block_type same = type_with_same_values(t), possible = wanted;
    if (!is_float(wanted)) {
        bool is_f16_folder = !c->target->has_gguf_names && folder_type(c) == TYPE_F16;
        if (t->parts->columns % 32 != 0 || is_f16_folder)
            possible = TYPE_F16;
        else if (!c->mix && same != TYPE_COUNT && stored_type(c, t, same) == same)
            possible = same;
        else if (!can_keep_blocks(t) && !block_can_encode(wanted))
            possible = TYPE_Q8_0;
    }
    t->type = stored_type(c, t, possible);
    t->moves_codes = t->type == same;
}

static reason reason_for(const conversion *c, const output_tensor *t, block_type wanted) {
    if (t->moves_codes && !c->mix) return WITH_SAME_VALUES;
    int block_values = block_info_of(wanted)->block_values;
    bool is_held = c->target->stored_type(wanted, block_values, c->model.is_portable) == wanted;
    return is_held && t->parts->columns % block_values != 0 ? FOR_WIDTH : FOR_FORMAT;
}

void conversion_choose_types(conversion *c) {
    mixer m = start_mixing(c);
    substitution substitutions[MAX_SUBSTITUTIONS] = {0};
    int rounded_twice = 0, kept_mxfp4 = 0;
    for (size_t i = 0; i < output_tensor_count(&c->model); i++) {
        output_tensor *t = output_tensor_at(&c->model, i);
        if (t->arrangement == ARRANGE_MXFP4_CODES || t->arrangement == ARRANGE_MXFP4_EXPONENTS)
            continue;
        block_type wanted =
            c->target->has_gguf_names ? wanted_in_gguf(&m, t) : wanted_in_folder(c, t);
        choose_type(c, t, wanted);
        if (t->type != wanted)
            count_substitution(substitutions,
                               (substitution){wanted, t->type, reason_for(c, t, wanted), 0});
        rounded_twice += c->mix && t->type != t->parts->type && !t->moves_codes &&
                         !is_float(t->type) && !is_float(t->parts->type);
        kept_mxfp4 += c->mix && t->type == TYPE_MXFP4;
    }
    report_substitutions(c, substitutions);
    if (kept_mxfp4)
        conversion_log(c, true, "kept %d tensors in MXFP4, which is smaller", kept_mxfp4);
    if (rounded_twice)
        conversion_log(c, true,
                       "%d tensors were quantised already; starting from 16-bit weights loses less",
                       rounded_twice);
    if (c->target->has_gguf_names)
        name_type_in_gguf(c);
    else
        name_type_in_config(c);
}
