/* Runs the conformance suite's cases on each target.
 *
 * The program's arguments name targets: an instruction set of the CPU, "cpu" for all that it has,
 * "shim", "gpu" or "mlx", which runs only if named. One that is named may not be skipped. Plug-ins
 * are looked for in the build folder that holds the program. LATHE_TEST_ONLY keeps the cases whose
 * names contain it, as in
 *
 *     LATHE_TEST_ONLY=hybrid/ build/tests/test_backends avx2
 *
 * LATHE_TEST_FULL asks for a longer form. LATHE_TEST_SHORT asks for a shorter one, for emulators,
 * which is also what a build under AddressSanitizer runs by default. */
#pragma once

#include "backend_trial.h"
#include "plan/builder.h"

typedef struct backend_case {
    const char *name;
    void (*run)(void **state);
    bool cpu_only, mlx_only;
    bool is_long; /* the short form leaves it out */
} backend_case;

#define BACKEND_CASE(function) \
    { .name = #function, .run = (function) }
#define CPU_CASE(function) \
    { .name = #function, .run = (function), .cpu_only = true }
#define LONG_CASE(function) \
    { .name = #function, .run = (function), .is_long = true }

/* Names them "group/name". Each gets `state` as *state. */
void suite_add(const char *group, const backend_case *cases, size_t count, const void *state);
/* For a design that MLX refuses. */
void suite_add_but_for_mlx(const char *group, const backend_case *cases, size_t count,
                           const void *state);
void suite_add_designs(void);
void suite_add_mlx(void);
void suite_add_products(void);
/* Takes main's arguments, and returns its status. */
int suite_run(int count, char **arguments);

bool suite_is_full(void);
bool suite_is_short(void);
bool suite_is_mlx(void);
bool suite_is_cuda(void);
/* Of the many grouped types, the usual form takes enough for every width, group and scale format.
 */
bool suite_tries_type(block_type type);
/* For trial_options.alter: finishes the builder's plan, and puts it in the place of `p`. */
void suite_replace_plan(plan *p, plan_builder *builder, value_id hidden);
void *suite_plugin(void); /* for dlsym */
/* On the target that is running. */
trial *suite_open(trial_options options);

/* ---- Scripts ---- */

enum { SUITE_VOCABULARY = 67 }; /* of the shapes whose bits are compared */

/* Sizes on both sides of where back ends change kernels. */
void suite_run_step_sizes(trial *t);
/* A few sequences of any lengths, with outputs from some of their rows. */
void suite_run_ragged_step(trial *t);
/* Without a trace, as in service: a GPU records these steps and replays them. */
void suite_decode_own_samples(random_shape shape);
void suite_expect_repeatable(random_shape shape);
/* Whatever the batch, the chunks and the threads. */
void suite_expect_invariant_bits(random_shape shape, kv_type cache);
/* Whatever shares a step of up to eight tokens: other sequences, or its own drafted tokens. */
void suite_expect_invariant_bits_in_small_steps(random_shape shape, kv_type cache);
void suite_expect_fusion(random_shape shape);
