/* lathe_verify on random plans of each design: it passes sound back ends, and names a faulty op. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "backends/cpu/cpu.h"
#include "base/common.h"
#include "base/json.h"
#include "byte_model.h"
#include "diagnose/rounding.h"
#include "diagnose/verify.h"
#include "near.h"
#include "plan/random_plan.h"
#include "plan/reference.h"

enum { LAYERS = 3, TOKENS = 48, FIRST_SINGLE_STEP = 42, SLIDING = 20 };

static char *folder;

static random_shape shape_of(random_design design, block_type type) {
    bool slides = design == DESIGN_BESIDE || design == DESIGN_CLAMPED;
    return (random_shape){32,
                          32,
                          BYTE_MODEL_VOCABULARY,
                          LAYERS,
                          2,
                          1,
                          16,
                          {type},
                          .type_count = 1,
                          .design = design,
                          .experts = design == DESIGN_DENSE ? 0 : 24,
                          .chosen = 2,
                          .expert_width = 32,
                          .window = slides ? SLIDING : 0,
                          .full_head_size = 32,
                          .taps = 4,
                          .key_heads = 2,
                          .value_heads = 4,
                          .key_size = 16,
                          .value_size = 16};
}

/* The byte model, with a random plan in place of its own. */
static json_object *verify_shape(random_shape shape, const backend *tested, size_t count) {
    lathe_token tokens[4 * TOKENS];
    uint64_t seed = 1;
    for (size_t i = 0; i < count; i++)
        tokens[i] = (lathe_token)random_below(&seed, BYTE_MODEL_VOCABULARY);
    model_spec spec;
    lathe_model_options options = {.size = sizeof options, .threads = 1};
    assert_int_equal(model_spec_open(&spec, MODEL_FILES_AT(folder), &options, NULL), LATHE_OK);
    plan_free(spec.plan);
    assert_int_equal(random_plan_build(&shape, &spec.plan, NULL), LATHE_OK);
    char *text = NULL;
    json_object *report = NULL;
    assert_int_equal(verify_tokens(&spec, tested, tokens, count, &text, NULL), LATHE_OK);
    assert_int_equal(json_parse_text(text, strlen(text), &report, NULL), LATHE_OK);
    lathe_free(text);
    model_spec_close(&spec);
    return report;
}

/* The text is long enough for window blocks to be used again, and for routers to meet near-ties. */
static void the_cpu_passes_although_rounding_changes_routes(void **state) {
    (void)state;
    for (random_design design = DESIGN_ROUTED; design <= DESIGN_CLAMPED; design++) {
        json_object *report = verify_shape(shape_of(design, TYPE_Q8_0), &cpu_backend, 4 * TOKENS);
        assert_true(json_get_bool(report, "agree", false));
        int64_t routes = json_get_integer(report, "routes", 0);
        assert_int_equal(routes, 4 * TOKENS * LAYERS);
        assert_in_range(json_get_integer(report, "same_routes", 0), routes * 3 / 4, routes - 1);
        json_object_put(report);
    }
}

/* Each of its layers magnifies the errors of those before it. */
static void a_sensitive_model_neither_passes_nor_raises_an_alarm(void **state) {
    (void)state;
    random_shape shape = shape_of(DESIGN_BESIDE, TYPE_Q8_0);
    shape.layers = 8;
    shape.experts = 0;
    json_object *report = verify_shape(shape, &cpu_backend, 2 * TOKENS);
    assert_true(json_get_number(report, "largest_logit_error", 0) > 0.25);
    assert_near(json_get_number(report, "logit_tolerance", 0), 0.25, 1e-9);
    assert_string_equal(json_get_string(report, "verdict", ""), "inconclusive");
    assert_false(json_get_bool(report, "agree", true));
    assert_null(json_get(report, "first_difference"));
    json_object_put(report);
}

/* ---- A faulty back end: the reference, with one op of the last layer wrong in some steps ---- */

typedef enum occasion { NEVER, ALWAYS, IN_SINGLE_STEPS, IN_UNTRACED_SINGLE_STEPS } occasion;

typedef struct fault {
    random_design design;
    op_kind kind;
    void (*damage)(op *o);
    occasion when;
    int64_t position; /* the first that it changes */
} fault;

static struct {
    fault fault;
    plan plan;
    op ops[128];
    op sound;
    value_id target;
} faulty;

static lathe_status prepare_faulty(const plan *p, const runner_options *options, runner **out,
                                   runner_info *info, lathe_error *error) {
    assert_true((size_t)p->op_count <= COUNT_OF(faulty.ops));
    faulty.plan = *p;
    faulty.plan.ops = memcpy(faulty.ops, p->ops, (size_t)p->op_count * sizeof *p->ops);
    for (value_id i = 0; i < p->op_count; i++)
        if (p->ops[i].kind == faulty.fault.kind && p->ops[i].layer >= 0) faulty.target = i;
    faulty.sound = p->ops[faulty.target];
    return reference_backend.prepare(&faulty.plan, options, out, info, error);
}

static lathe_status submit_faulty(runner *r, const step *s, lathe_error *error) {
    faulty.ops[faulty.target] = faulty.sound;
    occasion when = faulty.fault.when;
    bool is_single = s->token_count == 1;
    if (when == ALWAYS || (when == IN_SINGLE_STEPS && is_single) ||
        (when == IN_UNTRACED_SINGLE_STEPS && is_single && !s->trace))
        faulty.fault.damage(&faulty.ops[faulty.target]);
    return reference_backend.submit(r, s, error);
}

static json_object *verify_faulty(fault f) {
    backend tested = reference_backend;
    tested.prepare = prepare_faulty;
    tested.submit = submit_faulty;
    faulty.fault = f;
    json_object *report = verify_shape(shape_of(f.design, TYPE_F32), &tested, TOKENS);
    assert_int_equal(json_get_bool(report, "agree", false), f.when == NEVER);
    assert_string_equal(json_get_string(report, "verdict", ""),
                        f.when == NEVER ? "agree" : "differ");
    return report;
}

static void raise_epsilon(op *o) { o->norm.epsilon = 1; }
static void pair_otherwise(op *o) { o->rotary.adjacent_pairs = !o->rotary.adjacent_pairs; }
static void sharpen(op *o) { o->attention.scale *= 1.5F; }
static void forget_early(op *o) { o->attention.window--; }
static void drop_sinks(op *o) { o->attention.sinks = NULL; }
static void gate_by_up(op *o) { o->gated_ffn.gate = o->gated_ffn.up; }
static void drop_an_expert(op *o) { o->experts.chosen--; }
static void drop_factors(op *o) { o->experts.factors = NULL; }
static void share_over_all(op *o) { o->experts.renormalise = false; }
static void drop_a_tap(op *o) { o->convolution.taps--; }
static void tile_heads(op *o) { o->delta_rule.tiled_heads = true; }
static void bias_the_router(op *o) { o->linear.bias = (const float *)o->linear.matrix.data; }

static void the_op_at_fault_is_named(void **state) {
    (void)state;
    static const fault faults[] = {
        {DESIGN_DENSE, OP_NORM, raise_epsilon, ALWAYS, 0},
        {DESIGN_DENSE, OP_GATED_FFN, gate_by_up, ALWAYS, 0},
        /* Position 0 is not turned, and attends only to itself. */
        {DESIGN_DENSE, OP_ROTARY, pair_otherwise, ALWAYS, 1},
        {DESIGN_DENSE, OP_ATTENTION, sharpen, ALWAYS, 1},
        {DESIGN_DENSE, OP_ROTARY, pair_otherwise, IN_SINGLE_STEPS, FIRST_SINGLE_STEP},
        {DESIGN_ROUTED, OP_LINEAR, bias_the_router, ALWAYS, 0},
        {DESIGN_ROUTED, OP_EXPERTS, drop_an_expert, ALWAYS, 0},
        {DESIGN_ROUTED, OP_EXPERTS, share_over_all, IN_SINGLE_STEPS, FIRST_SINGLE_STEP},
        {DESIGN_BESIDE, OP_EXPERTS, drop_factors, ALWAYS, 0},
        {DESIGN_BESIDE, OP_ATTENTION, forget_early, ALWAYS, SLIDING - 1}, /* of a borrowed cache */
        {DESIGN_CLAMPED, OP_ATTENTION, drop_sinks, ALWAYS, 0},
        {DESIGN_HYBRID, OP_CONVOLUTION, drop_a_tap, ALWAYS, 0},
        {DESIGN_HYBRID, OP_DELTA_RULE, tile_heads, IN_SINGLE_STEPS, FIRST_SINGLE_STEP},
    };
    json_object_put(verify_faulty((fault){DESIGN_HYBRID, OP_NORM, .when = NEVER}));
    for (const fault *f = faults; f < faults + COUNT_OF(faults); f++) {
        json_object *report = verify_faulty(*f);
        json_object *first = json_get(report, "first_difference");
        assert_string_equal(json_get_string(first, "op", ""), op_kind_name(f->kind));
        assert_int_equal(json_get_integer(first, "op_index", -1), faulty.target);
        assert_int_equal(json_get_integer(first, "layer", -1), LAYERS - 1);
        assert_int_equal(json_get_integer(first, "position", -1), f->position);
        json_object_put(report);
    }
}

/* The reference follows the traced run's routing, so the plain run's cannot lead it astray. */
static void a_fault_that_tracing_hides_is_caught(void **state) {
    (void)state;
    static const fault faults[] = {
        {DESIGN_DENSE, OP_GATED_FFN, gate_by_up, .when = IN_UNTRACED_SINGLE_STEPS},
        {DESIGN_ROUTED, OP_LINEAR, bias_the_router, .when = IN_UNTRACED_SINGLE_STEPS},
        {DESIGN_HYBRID, OP_DELTA_RULE, tile_heads, .when = IN_UNTRACED_SINGLE_STEPS},
    };
    for (const fault *f = faults; f < faults + COUNT_OF(faults); f++) {
        json_object *report = verify_faulty(*f);
        assert_string_equal(json_get_string(json_get(report, "first_difference"), "phase", ""),
                            "decode");
        json_object_put(report);
    }
}

static void a_short_row_is_judged_against_the_usual_length(void **state) {
    (void)state;
    const float truth[][2] = {{3, 4}, {0, 0.1F}, {5000, 0}};
    double usual = rounding_usual_length(truth[0], 3, 2, (double[3]){0});
    assert_near(rounding_error((float[]){0.05F, 0.1F}, truth[1], 2, usual), 0.01, 1e-6);
    assert_near(rounding_error((float[]){0, 0}, truth[0], 2, usual), 1, 1e-6);
    assert_true(isinf(rounding_error((float[]){NAN, 4}, truth[0], 2, usual)));
}

int main(void) {
    folder = byte_model_write("lasttoken");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cpu_passes_although_rounding_changes_routes),
        cmocka_unit_test(a_sensitive_model_neither_passes_nor_raises_an_alarm),
        cmocka_unit_test(the_op_at_fault_is_named),
        cmocka_unit_test(a_fault_that_tracing_hides_is_caught),
        cmocka_unit_test(a_short_row_is_judged_against_the_usual_length),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    byte_model_remove(folder);
    return failures;
}
