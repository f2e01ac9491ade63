#include "backend_suite.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels.h"
#include "base/common.h"

typedef struct listed_case {
    char name[96];
    backend_case body;
    const void *state;
    bool spares_mlx;
} listed_case;

static listed_case listed[256];
static size_t listed_count;

static const backend *tested; /* NULL if this machine lacks the target */
static void *plugin;
static char absence[sizeof(lathe_error)];

/* AddressSanitizer takes one form shorter than was asked for, as it is several times slower. */
#ifdef __SANITIZE_ADDRESS__
bool suite_is_full(void) { return false; }
bool suite_is_short(void) { return getenv("LATHE_TEST_FULL") == NULL; }
#else
bool suite_is_full(void) { return getenv("LATHE_TEST_FULL") != NULL; }
bool suite_is_short(void) { return getenv("LATHE_TEST_SHORT") != NULL; }
#endif

bool suite_is_mlx(void) { return strcmp(tested->name, "mlx") == 0; }
bool suite_is_cuda(void) { return strcmp(tested->name, "cuda") == 0; }
void *suite_plugin(void) { return plugin; }

bool suite_tries_type(block_type type) {
    const block_type grouped[] = {
        block_type_affine(2, 128, SCALE_F16),     block_type_affine(3, 64, SCALE_BF16),
        block_type_affine(4, 64, SCALE_BF16),     block_type_affine(5, 32, SCALE_F32),
        block_type_affine(6, 64, SCALE_F16),      block_type_affine(8, 32, SCALE_BF16),
        block_type_zero_point(4, 128, SCALE_F16), block_type_zero_point(8, 128, SCALE_F32)};
    for (size_t i = 0; i < COUNT_OF(grouped); i++)
        if (type == grouped[i]) return true;
    return type < TYPE_FIRST_AFFINE || suite_is_full();
}

void suite_replace_plan(plan *p, plan_builder *builder, value_id hidden) {
    plan *made = NULL, old = *p;
    assert_int_equal(plan_finish(builder, hidden, &made, NULL), LATHE_OK);
    *p = *made;
    *made = old;
    plan_free(made);
}

trial *suite_open(trial_options options) { return trial_open(tested, &options); }

void suite_add(const char *group, const backend_case *cases, size_t count, const void *state) {
    const char *only = getenv("LATHE_TEST_ONLY");
    for (size_t i = 0; i < count; i++) {
        if (cases[i].is_long && suite_is_short()) continue;
        if (listed_count == COUNT_OF(listed)) abort();
        listed_case *next = &listed[listed_count];
        *next = (listed_case){.body = cases[i], .state = state};
        snprintf(next->name, sizeof next->name, "%s/%s", group, cases[i].name);
        listed_count += !only || strstr(next->name, only);
    }
}

void suite_add_but_for_mlx(const char *group, const backend_case *cases, size_t count,
                           const void *state) {
    size_t first = listed_count;
    suite_add(group, cases, count, state);
    while (first < listed_count) listed[first++].spares_mlx = true;
}

/* ---- Targets ---- */

/* Sets `tested` if the back end runs here, on a device whose name starts with `device`. */
static void try_backend(const backend *b, const char *device) {
    plan *p = NULL;
    runner *r = NULL;
    runner_info info;
    lathe_error error;
    random_shape shape = {32, 32, 32, 1, 1, 1, 32, {TYPE_F32}, .type_count = 1};
    if (random_plan_build(&shape, &p, &error) != LATHE_OK) abort();
    lathe_status status = b->prepare(p,
                                     &(runner_options){.threads = 1,
                                                       .kv_type = KV_F16,
                                                       .max_tokens = 1,
                                                       .max_sequences = 1,
                                                       .max_outputs = 1,
                                                       .context = 1,
                                                       .blocks = 1},
                                     &r, &info, &error);
    if (status == LATHE_ERROR_NOT_FOUND)
        snprintf(absence, sizeof absence, "%s", error.message);
    else if (status == LATHE_OK && strncmp(info.device, device, strlen(device)) != 0)
        snprintf(absence, sizeof absence, "this machine gives only %s", info.device);
    else
        tested = b; /* any other failure is for the tests to report */
    if (status == LATHE_OK) b->free(r);
    plan_free(p);
}

static void try_cpu(const char *level) {
    char device[32];
    snprintf(device, sizeof device, "cpu (%s", level);
    setenv("LATHE_CPU", level, 1);
    try_backend(&cpu_backend, device);
}

static void try_plugin(const char *folder, const char *file, const char *device) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/../%s", folder, file);
    plugin = dlopen(path, RTLD_NOW);
    if (!plugin) {
        snprintf(absence, sizeof absence, "%s", dlerror());
        return;
    }
    const backend *(*entry)(int) = (const backend *(*)(int))dlsym(plugin, "lathe_backend");
    if (!entry || entry(BACKEND_VERSION + 1)) abort();
    try_backend(entry(BACKEND_VERSION), device);
}

static void the_target_runs_here(void **state) {
    (void)state;
    print_message("%s\n", absence);
    skip();
}

static int run_cases(const char *target, bool is_cpu) {
    struct CMUnitTest tests[COUNT_OF(listed)] = {cmocka_unit_test(the_target_runs_here)};
    size_t count = !tested;
    for (const listed_case *c = listed; tested && c < listed + listed_count; c++)
        if ((is_cpu || !c->body.cpu_only) && !(suite_is_mlx() ? c->spares_mlx : c->body.mlx_only))
            tests[count++] = (struct CMUnitTest){
                .name = c->name, .test_func = c->body.run, .initial_state = (void *)c->state};
    return _cmocka_run_group_tests(target, tests, count, NULL, NULL);
}

static int run_target(const char *name, const char *folder, bool required) {
    tested = NULL;
    if (strcmp(name, "shim") == 0)
        try_plugin(folder, "liblathe-cuda-shim.so", "cuda");
    else if (strcmp(name, "gpu") == 0)
        try_plugin(folder, "liblathe-cuda.so", "cuda");
    else if (strcmp(name, "mlx") == 0)
        try_plugin(folder, "liblathe-mlx.so", "mlx");
    else
        try_cpu(name);
    print_message("Target: %s\n", name);
    if (tested || !required) return run_cases(name, tested == &cpu_backend);
    print_error("%s\n", absence);
    return 1;
}

static int run_instruction_sets(void) {
    int failures = 0;
    for (int i = 0; cpu_level_name(i); i++) failures += run_target(cpu_level_name(i), NULL, false);
    return failures;
}

int suite_run(int count, char **arguments) {
    if (listed_count == 0) {
        print_error("no case has LATHE_TEST_ONLY in its name\n");
        return EXIT_FAILURE;
    }
    const char *folder = dirname(arguments[0]);
    int failures = 0;
    for (int i = 1; i < count; i++)
        failures += strcmp(arguments[i], "cpu") == 0 ? run_instruction_sets()
                                                     : run_target(arguments[i], folder, true);
    if (count == 1) {
        failures += run_instruction_sets();
#ifndef __APPLE__ /* which has neither CUDA nor its shim */
        failures += run_target("shim", folder, true);
        failures += run_target("gpu", folder, false);
#endif
    }
    return failures > 0;
}
