/* A format cannot state everything that another can. Reading the output as a model shows whether
 * anything was lost, whatever the family. */
#include <math.h>
#include <string.h>

#include "convert/conversion.h"
#include "text/tokenizer/writers.h"

static bool are_near(float a, float b, float tolerance) {
    return fabsf(a - b) <= tolerance * fabsf(a);
}

static bool have_same_activation(activation a, activation b) {
    return a.kind == b.kind && a.limit == b.limit && a.slope == b.slope;
}

/* Gains may have been rounded to BF16, with or without the one that some families add. */
static bool have_same_norm(const norm_op *a, const norm_op *b) {
    if (a->group != b->group) return false;
    for (int32_t i = 0; i < a->group; i++)
        if (fabsf(a->gains[i] - b->gains[i]) > 0x1p-7F * (1 + fabsf(a->gains[i]))) return false;
    return a->epsilon == b->epsilon;
}

static bool have_same_rotation(const rotary_op *a, const rotary_op *b) {
    if (a->head_size != b->head_size || a->kept_columns != b->kept_columns) return false;
    if (a->original_context != b->original_context) return false;
    for (int32_t pair = 0; pair < (a->head_size - a->kept_columns) / 2; pair++)
        if (!are_near(a->frequencies[pair], b->frequencies[pair], 1e-5F) ||
            !are_near(rotary_frequencies(a, true)[pair], rotary_frequencies(b, true)[pair], 1e-5F))
            return false;
    return are_near(a->magnitude, b->magnitude, 1e-5F);
}

static bool have_same_routing(const experts_op *a, const experts_op *b) {
    return a->chosen == b->chosen && a->renormalise == b->renormalise &&
           a->sigmoid_scores == b->sigmoid_scores && !a->choice_biases == !b->choice_biases &&
           a->groups == b->groups && a->groups_chosen == b->groups_chosen &&
           are_near(a->factors ? *a->factors : 1, b->factors ? *b->factors : 1, 0x1p-7F);
}

/* What differs, or NULL. */
static const char *compare_ops(const op *a, const op *b) {
    if (!b || a->kind != b->kind || a->width != b->width) return "design";
    switch (a->kind) {
    case OP_NORM: return have_same_norm(&a->norm, &b->norm) ? NULL : "norm";
    case OP_ROTARY: return have_same_rotation(&a->rotary, &b->rotary) ? NULL : "rotary scaling";
    case OP_ATTENTION:
        if (a->attention.window != b->attention.window) return "window";
        if (a->attention.cap != b->attention.cap || a->attention.growth != b->attention.growth ||
            a->attention.growth_period != b->attention.growth_period)
            return "attention scores";
        return are_near(a->attention.scale, b->attention.scale, 1e-5F) ? NULL : "attention scale";
    case OP_LATENT_ATTENTION:
        return are_near(a->latent.scale, b->latent.scale, 1e-5F) ? NULL : "attention scale";
    case OP_SCALE: /* Gemma rounds its factor to the weights' type. */
        return are_near(a->scale.factor, b->scale.factor, 0x1p-7F) && a->scale.cap == b->scale.cap
                   ? NULL
                   : "scale";
    case OP_NGRAMS: return a->ngrams.separator == b->ngrams.separator ? NULL : "n-grams";
    case OP_EXPERTS:
        if (!have_same_routing(&a->experts, &b->experts)) return "routing";
        return have_same_activation(a->experts.experts->activation, b->experts.experts->activation)
                   ? NULL
                   : "activation";
    case OP_SCAN:
        return a->scan.norm_group == b->scan.norm_group && a->scan.epsilon == b->scan.epsilon
                   ? NULL
                   : "norm";
    case OP_LAYER_NORM: return a->layer_norm.epsilon == b->layer_norm.epsilon ? NULL : "norm";
    case OP_POSITIONS:
        return a->positions.position_count == b->positions.position_count ? NULL : "positions";
    case OP_SPAN_ATTENTION:
        if (a->span_attention.reach != b->span_attention.reach) return "window";
        return are_near(a->span_attention.scale, b->span_attention.scale, 1e-5F) &&
                       !a->span_attention.biases == !b->span_attention.biases
                   ? NULL
                   : "attention scores";
    case OP_POOL: return a->pool.takes_first == b->pool.takes_first ? NULL : "pooling";
    case OP_EMBED:
    case OP_LINEAR:
    case OP_GATED_FFN:
    case OP_ADD:
    case OP_SELECT:
    case OP_GATE:
    case OP_HEAD_LINEAR:
    case OP_SLICE:
    case OP_ROWS:
    case OP_CONCAT:
    case OP_STREAMS:
    case OP_CONVOLUTION:
    case OP_DELTA_RULE: break;
    }
    return NULL;
}

static bool may_be_in_feed_forward(const op *o) {
    return o->kind == OP_GATE && o->gate.activation.kind != ACTIVATION_SIGMOID;
}

/* The next op that has settings, or NULL. Products may be grouped otherwise by how they are stored.
 */
static const op *next_op(const plan *p, const op *o) {
    for (o = o ? o + 1 : p->ops; o < p->ops + p->op_count; o++)
        if (o->kind != OP_LINEAR && o->kind != OP_GATED_FFN && !may_be_in_feed_forward(o) &&
            o->kind != OP_SLICE)
            return o;
    return NULL;
}

static lathe_status compare_plans(const conversion *c, const plan *written, lathe_error *error) {
    for (const op *o = NULL, *copy = NULL; (o = next_op(c->plan, o));) {
        copy = next_op(written, copy);
        const char *lost = compare_ops(o, copy);
        if (lost)
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "%s has no way to state this model's %s (at layer %d), so the copy would "
                        "answer differently; run the model as it is",
                        c->target->name, lost, o->layer < 0 ? c->traits.layers : o->layer);
    }
    return LATHE_OK;
}

static lathe_status compare_tokens(const conversion *c, const lathe_tokenizer *written,
                                   lathe_error *error) {
    lathe_token *ids[2] = {NULL, NULL};
    size_t counts[2] = {0, 0};
    lathe_status status = LATHE_OK;
    for (int i = 0; i < 2 && status == LATHE_OK; i++)
        status =
            lathe_tokenize(i ? written : c->tokenizer, TOKENIZER_PROBE, strlen(TOKENIZER_PROBE),
                           LATHE_TOKENIZE_FRAME, &ids[i], &counts[i], error);
    if (status == LATHE_OK &&
        (counts[0] != counts[1] ||
         (counts[0] && memcmp(ids[0], ids[1], counts[0] * sizeof **ids) != 0)))
        conversion_log(c, true, "%s cannot state this tokenizer exactly: some texts get other ids",
                       c->target->name);
    lathe_free(ids[0]);
    lathe_free(ids[1]);
    return status;
}

lathe_status conversion_check(const conversion *c, const char *path, lathe_error *error) {
    model_file *written = NULL;
    plan *written_plan = NULL;
    lathe_tokenizer *tokenizer = NULL;
    model_traits traits;
    lathe_status status = model_file_open(path, &written, error);
    if (status == LATHE_OK) status = family_build_plan(written, 0, &written_plan, &traits, error);
    if (status == LATHE_OK && c->tokenizer)
        status = tokenizer_load(written, NULL, &tokenizer, error);
    if (status != LATHE_OK && status != LATHE_ERROR_MEMORY) {
        error_prefix(error, "%s cannot hold this model, since the copy would not load",
                     c->target->name);
        status = LATHE_ERROR_UNSUPPORTED;
        if (error) error->status = status;
    }
    if (status == LATHE_OK) status = compare_plans(c, written_plan, error);
    if (status == LATHE_OK && tokenizer) status = compare_tokens(c, tokenizer, error);
    lathe_tokenizer_free(tokenizer);
    plan_free(written_plan);
    model_file_free(written);
    return status;
}
