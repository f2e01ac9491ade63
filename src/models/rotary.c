#include "models/rotary.h"

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "base/json.h"
#include "models/notes.h"

typedef struct rotary_reader {
    loader *l;
    rotary_defaults family;
    bool is_sliding;            /* the settings wanted are those that only sliding layers have */
    const json_object *scaling; /* config.json's group of rotary settings, or NULL */
    int32_t pairs;
    double base;
    float *frequencies;      /* [pairs] */
    float *long_frequencies; /* as in rotary_op, like the next */
    int32_t original_context;
} rotary_reader;

/* A setting that config.json keeps in its rotary group. */
static setting grouped(const rotary_reader *r, names name) {
    if (r->l->is_gguf || !name.hugging_face) return loader_setting(r->l, name);
    return loader_member(r->scaling, name.hugging_face);
}

/* One that transformers 5 keeps in the group, and transformers 4 beside it. */
static setting grouped_or_outer(const rotary_reader *r, names name) {
    setting s = grouped(r, name);
    return s.value ? s : loader_setting(r->l, name);
}

static double original_context(const rotary_reader *r, int32_t context) {
    names name = {"original_max_position_embeddings", "rope.scaling.original_context_length"};
    setting outer = loader_setting(r->l, name);
    return loader_count(r->l, outer.value ? outer : grouped(r, name), context);
}

static double scaling_factor(const rotary_reader *r, double otherwise) {
    setting s = grouped(r, (names){"factor", "rope.scaling.factor"});
    if (r->l->is_gguf) {
        if (!s.value) s = grouped(r, (names){NULL, "rope.scale_linear"});
        if (json_object_get_double(s.value) == 0) return 1; /* GGUF's way to say "unscaled" */
    }
    return loader_positive(r->l, s, otherwise);
}

/* `share` runs from 0, which keeps the frequency, to 1, which divides it by the factor. */
static void slow_down(const rotary_reader *r, int32_t pair, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    r->frequencies[pair] = (float)(r->frequencies[pair] * (1 - share + share / factor));
}

static void scale_linearly(const rotary_reader *r) {
    double factor = scaling_factor(r, REQUIRED);
    for (int32_t pair = 0; pair < r->pairs; pair++) slow_down(r, pair, factor, 1);
}

/* Pairs that turn often within the original context are kept, and those that turn seldom slowed. */
static void scale_as_llama3(const rotary_reader *r, int32_t context) {
    double factor = scaling_factor(r, REQUIRED);
    double few = loader_positive(r->l, grouped(r, (names){"low_freq_factor", NULL}), REQUIRED);
    double many = loader_positive(r->l, grouped(r, (names){"high_freq_factor", NULL}), REQUIRED);
    double original = original_context(r, context);
    for (int32_t pair = 0; pair < r->pairs; pair++) {
        double turns = original * r->frequencies[pair] / (2 * M_PI);
        slow_down(r, pair, factor, many > few ? (many - turns) / (many - few) : turns < few);
    }
}

/* The pair, as a fraction, that turns this often within the original context. */
static double pair_with_turns(const rotary_reader *r, double turns, double original) {
    return r->pairs * log(original / (turns * 2 * M_PI)) / log(r->base);
}

static double yarn_gain(double factor, double strength) {
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

static double yarn_magnitude(const rotary_reader *r, double factor) {
    double strength = json_get_number(r->scaling, "mscale", 0);
    double overall = json_get_number(r->scaling, "mscale_all_dim", 0);
    double usual = strength > 0 && overall > 0
                       ? yarn_gain(factor, strength) / yarn_gain(factor, overall)
                       : yarn_gain(factor, 1);
    setting multiplier = grouped(r, (names){NULL, "rope.scaling.yarn_log_multiplier"});
    if (json_object_get_double(multiplier.value) != 0 && r->family.yarn_sharpens_scores) {
        usual = 1;
    } else if (json_object_get_double(multiplier.value) != 0) {
        if (!r->family.has_yarn_multiplier) loader_refuse(r->l, multiplier, "this form of YaRN");
        usual /= yarn_gain(factor, loader_positive(r->l, multiplier, REQUIRED));
    }
    return loader_positive(r->l, grouped(r, (names){"attention_factor", NULL}), usual);
}

/* As Llama 3, but blended by pair instead of by turns. Returns the magnitude. */
static double scale_as_yarn(const rotary_reader *r, int32_t *context) {
    double original = original_context(r, *context);
    double factor = scaling_factor(r, *context / original);
    setting fast = grouped(r, (names){"beta_fast", "rope.scaling.yarn_beta_fast"});
    setting slow = grouped(r, (names){"beta_slow", "rope.scaling.yarn_beta_slow"});
    double first = pair_with_turns(r, loader_positive(r->l, fast, 32), original);
    double last = pair_with_turns(r, loader_positive(r->l, slow, 1), original);
    bool rounds = !(r->l->is_gguf && r->family.has_unrounded_range);
    if (loader_flag(r->l, grouped(r, (names){"truncate", NULL}), rounds)) {
        first = floor(first);
        last = ceil(last);
    }
    first = fmax(first, 0);
    last = fmin(last, 2 * r->pairs - 1);
    double span = last == first ? 0.001 : last - first;
    for (int32_t pair = 0; pair < r->pairs; pair++)
        slow_down(r, pair, factor, (pair - first) / span);
    *context = (int32_t)fmin(fmax(*context, original * factor), INT32_MAX);
    return yarn_magnitude(r, factor);
}

static double turned_share(const rotary_reader *r, setting *s) {
    *s = grouped_or_outer(r, (names){"partial_rotary_factor", NULL});
    double share = loader_positive(r->l, *s, 1);
    if (share > 1) loader_reject(r->l, *s, "at most 1");
    return fmin(share, 1);
}

/* Unlike partial rotation, this pairs the columns of the whole head, and stops the slower pairs. */
static void scale_proportionally(const rotary_reader *r) {
    setting share;
    int32_t turning = (int32_t)(turned_share(r, &share) * r->pairs);
    double factor = scaling_factor(r, 1);
    for (int32_t pair = 0; pair < r->pairs; pair++)
        r->frequencies[pair] = pair < turning ? (float)(r->frequencies[pair] / factor) : 0;
}

/* `divisors` is NULL after a failure. GGUF stops a pair with a huge one. */
static void divide_frequencies(const rotary_reader *r, float *frequencies, const float *divisors,
                               const char *name) {
    for (int32_t pair = 0; divisors && pair < r->pairs; pair++) {
        if (divisors[pair] <= 0)
            loader_fail(r->l, LATHE_ERROR_FORMAT,
                        "tensor %s holds a number that is not positive; download the model again",
                        name);
        frequencies[pair] = divisors[pair] > 1e20F ? 0 : frequencies[pair] / divisors[pair];
    }
}

static void read_long_rope_list(const rotary_reader *r, const char *key, float *divisors) {
    setting list = loader_member(r->scaling, key);
    if (json_length(list.value) != (size_t)r->pairs)
        loader_reject(r->l, list, "a list with a number for each pair of turned columns");
    for (int32_t pair = 0; pair < r->pairs && r->l->status == LATHE_OK; pair++) {
        setting item = loader_for_layer(r->l, list, pair);
        divisors[pair] = (float)loader_positive(r->l, item, REQUIRED);
    }
}

/* A divisor for each pair; NULL after a failure. */
static const float *long_rope_divisors(const rotary_reader *r, names name) {
    if (r->l->is_gguf) return loader_vector(r->l, name.gguf, r->pairs);
    float *divisors = plan_new_floats(&r->l->builder, r->pairs);
    if (divisors) read_long_rope_list(r, name.hugging_face, divisors);
    return r->l->status == LATHE_OK ? divisors : NULL;
}

/* LongRoPE has one set of divisors for the original context, and another for longer sequences.
 * Returns the magnitude, which GGUF states apart. */
static double scale_as_long_rope(rotary_reader *r, int32_t context) {
    loader *l = r->l;
    names long_name = {"long_factor", "rope_factors_long.weight"};
    names short_name = {"short_factor", "rope_factors_short.weight"};
    const float *longer = long_rope_divisors(r, long_name);
    const float *shorter = long_rope_divisors(r, short_name);
    double original = original_context(r, context);
    r->long_frequencies = plan_new_floats(&l->builder, r->pairs);
    if (!r->long_frequencies) return 1;
    r->original_context = (int32_t)original;
    memcpy(r->long_frequencies, r->frequencies, (size_t)r->pairs * sizeof *r->frequencies);
    divide_frequencies(r, r->long_frequencies, longer, long_name.gguf);
    divide_frequencies(r, r->frequencies, shorter, short_name.gguf);
    if (l->is_gguf) return 1;
    double factor = scaling_factor(r, context / original);
    double usual = factor > 1 && original > 1 ? sqrt(1 + log(factor) / log(original)) : 1;
    return loader_positive(l, grouped(r, (names){"attention_factor", NULL}), usual);
}

static setting scaling_type(const rotary_reader *r) {
    setting type = grouped(r, (names){"rope_type", "rope.scaling.type"});
    return type.value ? type : grouped(r, (names){"type", NULL});
}

/* Dynamic NTK scaling changes nothing within the stated context. Past it, the frequencies change
 * with every token, so a cached key would depend on how its text had been cut into steps. */
static void refuse_dynamic_growth(const rotary_reader *r, int32_t context) {
    if (r->l->context <= context) return;
    loader_fail(r->l, LATHE_ERROR_UNSUPPORTED,
                "the model has dynamic rotary scaling, which lathe does not implement past the "
                "model's own %d tokens; ask for a context of at most that",
                context);
}

static void refuse_other_scalings(const rotary_reader *r) {
    static const names known[] = {
        {"default", "default"}, {"none", "none"},         {"dynamic", "dynamic"},
        {"linear", "linear"},   {"yarn", "yarn"},         {"proportional", NULL},
        {"llama3", NULL},       {"longrope", "longrope"}, {"su", NULL}};
    setting type = scaling_type(r);
    const char *name = loader_text(r->l, type, "default");
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (loader_name(r->l, known[i]) && strcmp(name, known[i].hugging_face) == 0) return;
    loader_refuse(r->l, type, "that rotary scaling");
}

/* Returns the magnitude. */
static double apply_scaling(rotary_reader *r, int32_t *context) {
    const char *name = loader_text(r->l, scaling_type(r), r->l->is_gguf ? "linear" : "default");
    /* Phi-3's first files called LongRoPE "su" or "yarn", and GGUF's give it no name. */
    if (strcmp(name, "longrope") == 0 || strcmp(name, "su") == 0 ||
        (strcmp(name, "yarn") == 0 && json_get(r->scaling, "long_factor")) ||
        loader_has(r->l, "rope_factors_long.weight"))
        return scale_as_long_rope(r, *context);
    if (strcmp(name, "yarn") == 0) return scale_as_yarn(r, context);
    if (strcmp(name, "dynamic") == 0) refuse_dynamic_growth(r, *context);
    if (strcmp(name, "linear") == 0) scale_linearly(r);
    if (strcmp(name, "proportional") == 0) scale_proportionally(r);
    if (strcmp(name, "llama3") == 0) scale_as_llama3(r, *context);
    return 1;
}

/* GGUF carries Llama 3's scaling as a divisor for each pair. */
static void apply_divisors(const rotary_reader *r) {
    static const char name[] = "rope_freqs.weight";
    if (!loader_has(r->l, name)) return;
    const float *divisors = loader_vector(r->l, name, r->pairs);
    divide_frequencies(r, r->frequencies, divisors, name);
    if (r->long_frequencies) divide_frequencies(r, r->long_frequencies, divisors, name);
}

static int32_t turned_columns(const rotary_reader *r, int32_t head_size) {
    if (strcmp(loader_text(r->l, scaling_type(r), ""), "proportional") == 0) return head_size;
    const char *key = r->is_sliding ? "rope.dimension_count_swa" : "rope.dimension_count";
    setting s = loader_setting(r->l, (names){NULL, key});
    int32_t columns = r->l->is_gguf ? loader_count(r->l, s, head_size)
                                    : (int32_t)(turned_share(r, &s) * head_size);
    if (columns != head_size && !r->family.may_be_partial)
        loader_refuse(r->l, s, "partial rotation in this family");
    if (columns < 2 || columns > head_size || columns % 2 != 0)
        loader_reject(r->l, s, "such that whole pairs of a head's columns turn");
    return r->l->status == LATHE_OK ? columns : head_size;
}

/* Sets r->scaling and r->base. transformers 4 has one group, for the full layers; transformers 5
 * has one for the model or for each kind of layer, and keeps the base in it. */
static void find_settings(rotary_reader *r) {
    loader *l = r->l;
    setting old = loader_setting(l, (names){r->is_sliding ? NULL : "rope_scaling", NULL});
    setting group = loader_setting(l, (names){"rope_parameters", NULL});
    if (!group.value && !l->is_gguf) group.value = json_get(l->defaults, group.key);
    bool by_layer =
        json_get(group.value, "full_attention") || json_get(group.value, "sliding_attention");
    if (group.value && by_layer != r->family.differs_by_layer)
        loader_refuse(l, group, "rotary settings of that form");
    if (by_layer)
        group.value = json_get(group.value, r->is_sliding ? "sliding_attention" : "full_attention");
    setting chosen = old.value ? old : group;
    if (chosen.value && (!json_object_is_type(chosen.value, json_type_object) ||
                         json_get(chosen.value, "full_attention")))
        loader_refuse(l, chosen, "rotary settings of that form");
    r->scaling = chosen.value;

    setting base = loader_member(r->scaling, "rope_theta");
    if (!base.value && by_layer) base = loader_member(group.value, "rope_theta");
    if (!base.value)
        base =
            loader_setting(l, r->is_sliding ? (names){"rope_local_base_freq", "rope.freq_base_swa"}
                                            : (names){"rope_theta", "rope.freq_base"});
    r->base = loader_positive(l, base, 1e4);
}

rotary_op rotary_read(loader *l, rotary_defaults family, bool is_sliding, int32_t head_size,
                      int32_t *context) {
    rotary_reader r = {.l = l, .family = family, .is_sliding = is_sliding};
    find_settings(&r);
    refuse_other_scalings(&r);
    r.pairs = turned_columns(&r, head_size) / 2;
    rotary_op rotary = {.head_size = head_size,
                        .kept_columns = head_size - 2 * r.pairs,
                        .adjacent_pairs = family.adjacent_pairs && l->is_gguf,
                        .magnitude = 1};
    rotary.frequencies = r.frequencies = plan_new_floats(&l->builder, r.pairs);
    if (!r.frequencies) return rotary;
    /* Rounded to float where transformers rounds: far positions multiply any difference. */
    for (int32_t pair = 0; pair < r.pairs; pair++)
        r.frequencies[pair] = 1 / powf((float)r.base, (float)pair / (float)r.pairs);
    bool is_scaled = !(l->is_gguf && is_sliding); /* GGUF's scaling is for the full layers */
    if (is_scaled) {
        double magnitude = apply_scaling(&r, context);
        apply_divisors(&r);
        magnitude *= loader_positive(l, grouped(&r, (names){NULL, "rope.scaling.attn_factor"}), 1);
        rotary.magnitude = (float)magnitude;
        rotary.long_frequencies = r.long_frequencies;
        rotary.original_context = r.original_context;
    }
    const char *type = is_scaled ? loader_text(l, scaling_type(&r), "default") : "default";
    if (l->notes) l->notes->rotaries[is_sliding] = (noted_rotary){r.scaling, type, r.base, rotary};
    return rotary;
}

double rotary_score_gain(loader *l, rotary_defaults family) {
    rotary_reader r = {.l = l, .family = family};
    find_settings(&r);
    setting stated = grouped(&r, (names){"mscale_all_dim", "rope.scaling.yarn_log_multiplier"});
    if (json_object_get_double(stated.value) == 0 ||
        strcmp(loader_text(l, scaling_type(&r), "default"), "default") == 0)
        return 1;
    double strength = loader_positive(l, stated, REQUIRED) * (l->is_gguf ? 10 : 1);
    double gain = yarn_gain(scaling_factor(&r, REQUIRED), strength);
    return gain * gain;
}
