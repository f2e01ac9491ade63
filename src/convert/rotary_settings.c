/* Rotary settings in the other format's spelling. */
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "convert/conversion.h"

static const float STOPPED = 1e30F; /* GGUF's divisor for a pair that does not turn */

static const names YARN_BETAS[] = {{"beta_fast", "rope.scaling.yarn_beta_fast"},
                                   {"beta_slow", "rope.scaling.yarn_beta_slow"}};
static const names LONG_ROPE_FACTORS[] = {{"long_factor", "rope_factors_long.weight"},
                                          {"short_factor", "rope_factors_short.weight"}};
static const names ORIGINAL_CONTEXT = {"original_max_position_embeddings",
                                       "rope.scaling.original_context_length"};

static int32_t pairs_of(const noted_rotary *r) {
    return (r->op.head_size - r->op.kept_columns) / 2;
}

static double unscaled_frequency(const noted_rotary *r, int32_t pair) {
    return 1 / powf((float)r->base, (float)pair / (float)pairs_of(r));
}

static double divisor_of(const noted_rotary *r, int32_t pair) {
    float frequency = r->op.frequencies[pair];
    return frequency == 0 ? STOPPED : unscaled_frequency(r, pair) / frequency;
}

static bool has_type(const noted_rotary *r, const char *type) { return strcmp(r->type, type) == 0; }

static double yarn_gain(double factor) { return factor <= 1 ? 1 : 0.1 * log(factor) + 1; }

static int64_t stated_context(const conversion *c) {
    return json_get_integer(c->notes.gguf, "context_length", 1);
}

static int64_t original_context(const conversion *c, const noted_rotary *r) {
    const json_object *stated = conversion_stated(
        c, c->notes.is_gguf ? ORIGINAL_CONTEXT.gguf : ORIGINAL_CONTEXT.hugging_face);
    if (!stated) stated = json_get(r->scaling, ORIGINAL_CONTEXT.hugging_face);
    return stated ? json_object_get_int64(stated) : stated_context(c);
}

/* How attention's scores grow with position, which config.json keeps among the rotary settings. */
static float score_growth(const conversion *c) {
    for (const op *o = c->plan->ops; o < c->plan->ops + c->plan->op_count; o++)
        if (o->kind == OP_ATTENTION) return o->attention.growth;
    return 0;
}

/* ---- To GGUF ---- */

/* Returns the magnitude that readers will derive. */
static double set_gguf_yarn(conversion *c, const noted_rotary *r) {
    int64_t original = original_context(c, r);
    double factor =
        json_get_number(r->scaling, "factor", (double)stated_context(c) / (double)original);
    conversion_set(c, "rope.scaling.type", json_object_new_string("yarn"));
    conversion_set(c, "rope.scaling.factor", conversion_real(factor));
    conversion_set(c, ORIGINAL_CONTEXT.gguf, json_object_new_int64(original));
    for (int i = 0; i < 2; i++) {
        const json_object *beta = json_get(r->scaling, YARN_BETAS[i].hugging_face);
        if (beta)
            conversion_set(c, YARN_BETAS[i].gguf, conversion_real(json_object_get_double(beta)));
    }
    double strength = json_get_number(r->scaling, "mscale_all_dim", 0);
    if (c->notes.rotary_defaults.yarn_sharpens_scores && strength > 0) {
        conversion_set(c, "rope.scaling.yarn_log_multiplier", conversion_real(strength / 10));
        return 1;
    }
    if (!c->notes.rotary_defaults.has_yarn_multiplier || r->op.magnitude != 1)
        return yarn_gain(factor);
    conversion_set(c, "rope.scaling.yarn_log_multiplier", conversion_real(1));
    return 1;
}

static void set_gguf_long_rope(conversion *c, const noted_rotary *r) {
    conversion_set(c, ORIGINAL_CONTEXT.gguf, json_object_new_int64(original_context(c, r)));
    for (int i = 0; i < 2; i++) {
        const json_object *list = json_get(r->scaling, LONG_ROPE_FACTORS[i].hugging_face);
        size_t count = json_length(list);
        float *factors = conversion_add_floats(c, LONG_ROPE_FACTORS[i].gguf,
                                               (tensor_shape){1, {(int64_t)count}});
        for (size_t pair = 0; factors && pair < count; pair++)
            factors[pair] = (float)json_object_get_double(json_object_array_get_idx(list, pair));
    }
}

static void set_gguf_scaling(conversion *c, const noted_rotary *r) {
    double derived_magnitude = 1;
    if (json_length(json_get(r->scaling, "long_factor"))) {
        set_gguf_long_rope(c, r);
    } else if (has_type(r, "yarn")) {
        derived_magnitude = set_gguf_yarn(c, r);
    } else if (has_type(r, "linear")) {
        conversion_set(c, "rope.scaling.type", json_object_new_string("linear"));
        conversion_set(c, "rope.scaling.factor",
                       conversion_real(json_get_number(r->scaling, "factor", 1)));
    } else if (has_type(r, "llama3") || has_type(r, "proportional")) {
        float *divisors =
            conversion_add_floats(c, "rope_freqs.weight", (tensor_shape){1, {pairs_of(r)}});
        for (int32_t pair = 0; divisors && pair < pairs_of(r); pair++)
            divisors[pair] = (float)divisor_of(r, pair);
    }
    if (r->op.magnitude != (float)derived_magnitude)
        conversion_set(c, "rope.scaling.attn_factor",
                       conversion_real(r->op.magnitude / derived_magnitude));
}

/* How the pairs are shared among the axes of an image. GGUF always lists four. */
static void set_gguf_sections(conversion *c, const noted_rotary *r) {
    const json_object *sections = json_get_array(r->scaling, "mrope_section");
    if (!sections) sections = json_get_array(c->notes.defaults, "mrope_section");
    if (!sections) return;
    json_object *list = conversion_set(c, "rope.dimension_sections", json_object_new_array());
    for (size_t i = 0; i < 4; i++)
        json_push(&c->failed, list,
                  json_object_new_int(json_object_get_int(json_object_array_get_idx(sections, i))));
}

static void set_for_gguf(conversion *c) {
    const noted_rotary *usual = &c->notes.rotaries[0], *sliding = &c->notes.rotaries[1];
    if (sliding->op.head_size) {
        conversion_set(c, "rope.freq_base_swa", conversion_real(sliding->base));
        conversion_set(c, "rope.dimension_count_swa", json_object_new_int(2 * pairs_of(sliding)));
    }
    if (!usual->op.head_size) return;
    conversion_set(c, "rope.freq_base", conversion_real(usual->base));
    conversion_set(c, "rope.dimension_count", json_object_new_int(2 * pairs_of(usual)));
    set_gguf_scaling(c, usual);
    set_gguf_sections(c, usual);
    if (score_growth(c))
        conversion_set(c, "attention.temperature_scale", conversion_real(score_growth(c)));
}

/* ---- To config.json ---- */

static void put_real(conversion *c, json_object *group, const char *key, double value) {
    json_put(&c->failed, group, key, conversion_real(value));
}

static double to_thousandths(double value) { return round(value * 1000) / 1000; }

/* GGUF keeps only the divisors. Between the pairs that are kept and those that are fully slowed,
 * the share of slowing is linear in the frequency, and that line gives the settings back. */
static void recover_llama3(conversion *c, const noted_rotary *r, json_object *group) {
    double factor = to_thousandths(divisor_of(r, pairs_of(r) - 1));
    double shares[2] = {0}, frequencies[2] = {0}; /* of the first such pair and the last */
    int blended = 0;
    for (int32_t pair = 0; pair < pairs_of(r); pair++) {
        double share = (1 - 1 / divisor_of(r, pair)) / (1 - 1 / factor);
        if (share < 1e-4 || share > 1 - 1e-4) continue;
        shares[blended > 0] = share;
        frequencies[blended > 0] = unscaled_frequency(r, pair);
        blended++;
    }
    double many = 4, original = 8192; /* Meta's */
    if (blended > 1) {
        double slope = (shares[1] - shares[0]) / (frequencies[0] - frequencies[1]);
        double at_rest = shares[0] + slope * frequencies[0];
        many = to_thousandths(at_rest / (at_rest - 1));
    }
    if (blended) original = 2 * M_PI * (many - shares[0] * (many - 1)) / frequencies[0];
    put_real(c, group, "factor", factor);
    put_real(c, group, "low_freq_factor", 1);
    put_real(c, group, "high_freq_factor", many);
    json_put(&c->failed, group, ORIGINAL_CONTEXT.hugging_face,
             json_object_new_int64(llround(original)));
}

static void put_yarn(conversion *c, const noted_rotary *r, json_object *group) {
    double factor = json_object_get_double(conversion_stated(c, "rope.scaling.factor"));
    put_real(c, group, "factor", factor ? factor : 1);
    json_put(&c->failed, group, ORIGINAL_CONTEXT.hugging_face,
             json_object_new_int64(original_context(c, r)));
    for (int i = 0; i < 2; i++) {
        const json_object *beta = conversion_stated(c, YARN_BETAS[i].gguf);
        if (beta) put_real(c, group, YARN_BETAS[i].hugging_face, json_object_get_double(beta));
    }
    double tenth = json_object_get_double(conversion_stated(c, "rope.scaling.yarn_log_multiplier"));
    if (c->notes.rotary_defaults.yarn_sharpens_scores && tenth > 0) {
        put_real(c, group, "mscale", 10 * tenth);
        put_real(c, group, "mscale_all_dim", 10 * tenth);
    }
    if (c->notes.rotary_defaults.has_unrounded_range)
        json_put(&c->failed, group, "truncate", json_object_new_boolean(false));
    if (r->op.magnitude != (float)yarn_gain(factor))
        put_real(c, group, "attention_factor", r->op.magnitude);
}

static void put_long_rope(conversion *c, const noted_rotary *r, json_object *group) {
    for (int i = 0; i < 2; i++) {
        const tensor *stored = model_file_find_tensor(c->source, LONG_ROPE_FACTORS[i].gguf);
        json_object *list =
            json_put(&c->failed, group, LONG_ROPE_FACTORS[i].hugging_face, json_object_new_array());
        if (!stored || stored->rank != 1 || stored->shape[0] != pairs_of(r)) continue;
        float *factors = output_model_allocate(&c->model, (size_t)pairs_of(r) * sizeof *factors);
        if (factors) block_decode(stored->type, stored->data, factors, pairs_of(r));
        for (int32_t pair = 0; pair < pairs_of(r); pair++)
            json_push(&c->failed, list, factors ? conversion_real(factors[pair]) : NULL);
    }
    put_real(c, group, "attention_factor", r->op.magnitude);
    conversion_set(c, ORIGINAL_CONTEXT.hugging_face, json_object_new_int64(original_context(c, r)));
}

/* Returns its type. */
static const char *put_scaling(conversion *c, const noted_rotary *r, json_object *group) {
    int32_t turning = 0;
    while (turning < pairs_of(r) && r->op.frequencies[turning] != 0) turning++;
    double first = divisor_of(r, 0), last = divisor_of(r, pairs_of(r) - 1);
    if (model_file_find_tensor(c->source, LONG_ROPE_FACTORS[0].gguf)) {
        put_long_rope(c, r, group);
        return "longrope";
    }
    if (has_type(r, "yarn")) {
        put_yarn(c, r, group);
        return "yarn";
    }
    if (turning < pairs_of(r)) {
        put_real(c, group, "partial_rotary_factor", (double)turning / pairs_of(r));
        if (first != 1) put_real(c, group, "factor", first);
        return "proportional";
    }
    if (fabs(last / first - 1) > 1e-5) {
        recover_llama3(c, r, group);
        return "llama3";
    }
    if (first == 1) return "default";
    put_real(c, group, "factor", first);
    return "linear";
}

static void put_sections(conversion *c, json_object *group) {
    const json_object *sections = conversion_stated(c, "rope.dimension_sections");
    /* The text parts of Qwen's VL models become plain models, which have one axis. */
    if (json_length(sections) < 3 || !c->plan->is_recurrent) return;
    json_object *list = json_put(&c->failed, group, "mrope_section", json_object_new_array());
    for (size_t i = 0; i < 3; i++)
        json_push(&c->failed, list, json_object_get(json_object_array_get_idx(sections, i)));
    json_put(&c->failed, group, "mrope_interleaved", json_object_new_boolean(true));
}

static json_object *new_group(conversion *c, const noted_rotary *r) {
    json_object *group = json_object_new_object();
    const char *type = r->op.head_size ? put_scaling(c, r, group) : "default";
    json_put(&c->failed, group, "rope_type", json_object_new_string(type));
    put_real(c, group, "rope_theta", r->op.head_size ? r->base : 1e4);
    if (c->notes.rotary_defaults.may_be_partial && r->op.head_size) {
        double share = 2.0 * pairs_of(r) / r->op.head_size;
        json_put(&c->failed, group, "partial_rotary_factor", json_object_new_double(share));
        conversion_set(c, "partial_rotary_factor", json_object_new_double(share));
    }
    put_sections(c, group);
    if (score_growth(c)) put_real(c, group, "llama_4_scaling_beta", score_growth(c));
    return group;
}

/* In the spellings of both transformers 4 and 5, since the older would quietly assume defaults. */
static void set_for_hugging_face(conversion *c) {
    if (!c->notes.rotaries[0].op.head_size && !c->notes.rotaries[1].op.head_size) return;
    json_object *usual = new_group(c, &c->notes.rotaries[0]);
    const char *type = json_get_string(usual, "rope_type", "default");
    if (strcmp(type, "default") != 0 && strcmp(type, "proportional") != 0)
        conversion_set(c, "rope_scaling", json_object_get(usual));
    conversion_set(c, "rope_theta", json_object_get(json_get(usual, "rope_theta")));
    if (!c->notes.rotary_defaults.differs_by_layer) {
        conversion_set(c, "rope_parameters", usual);
        return;
    }
    json_object *sliding = new_group(c, &c->notes.rotaries[1]);
    conversion_set(c, "rope_local_base_freq", json_object_get(json_get(sliding, "rope_theta")));
    json_object *both = conversion_set(c, "rope_parameters", json_object_new_object());
    json_put(&c->failed, both, "full_attention", usual);
    json_put(&c->failed, both, "sliding_attention", sliding);
}

void conversion_build_rotary(conversion *c) {
    if (c->target->has_gguf_names)
        set_for_gguf(c);
    else
        set_for_hugging_face(c);
}
