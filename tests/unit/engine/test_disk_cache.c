/* Prefixes on disk, through the public API, on the fake back end. That aborts on any block, window
 * or state which is another prefix's. */
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/common.h"
#include "engine_rig.h"

enum { WINDOW = 100, REPLY = 20, LONGEST = 2000, BLOCK = KV_BLOCK_TOKENS };

static rig_design plain = {.runs_ahead = true};
static rig_design windowed = {.window = WINDOW};
static rig_design recurrent = {.is_recurrent = true};
static rig_design both = {.window = WINDOW, .is_recurrent = true};

static char folder[64];
static lathe_token tokens[LONGEST];

static int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static int remove_folder(void **state) {
    (void)state;
    return nftw(folder, remove_one, 4, FTW_DEPTH | FTW_PHYS);
}

static int make_folder(void **state) {
    (void)state;
    snprintf(folder, sizeof folder, "/tmp/lathe-disk-XXXXXX");
    rig_fill(tokens, LONGEST, 1);
    return mkdtemp(folder) ? 0 : -1;
}

static glob_t list_entries(void) {
    char pattern[128];
    snprintf(pattern, sizeof pattern, "%s/*/[0-9a-f]*", folder);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    return found;
}

static lathe_model *load(void **state, lathe_model_options options) {
    options.cache_dir = folder;
    options.context = options.context ? options.context : LONGEST + REPLY;
    return rig_load_design(*(rig_design *)*state, options);
}

/* Checks the reply to the first `count` tokens, which it puts after them. Returns the cached. */
static int64_t ask_as(lathe_model *model, int32_t count, int64_t owner) {
    lathe_request request = rig_request(model, tokens, (size_t)count, REPLY);
    request.cache_owner = owner;
    const rig_result *result = rig_run(model, &request);
    assert_true(rig_is_right(&request, &result->choices[0]));
    memcpy(tokens + count, result->choices[0].tokens, REPLY * sizeof *tokens);
    return result->end.cached_tokens;
}

static int64_t ask(lathe_model *model, int32_t count) { return ask_as(model, count, 0); }

static int64_t ask_afresh(void **state, lathe_model_options options, int32_t count) {
    lathe_model *model = load(state, options);
    int64_t cached = ask(model, count);
    rig_free(model);
    return cached;
}

/* Where a prefix of this length is resumed: a checkpoint is exact, and other blocks are whole. */
static int64_t resumed_at(void **state, int64_t count) {
    return *state == &plain ? count / BLOCK * BLOCK : count;
}

static void a_chat_goes_on_after_a_restart(void **state) {
    lathe_model_options options = {0};
    tokens[300] = BYTE_MODEL_STOP; /* the end of a system prompt */
    assert_int_equal(ask_afresh(state, options, 1000), 0);
    assert_int_equal(ask_afresh(state, options, 1000), resumed_at(state, 999));
    assert_int_equal(ask_afresh(state, options, 1100), resumed_at(state, 1000 + REPLY - 1));
    rig_fill(tokens + 301, 100, 2);
    assert_int_equal(ask_afresh(state, options, 400), resumed_at(state, 301));
}

static void an_evicted_prefix_comes_back(void **state) {
    lathe_model *model = load(state, (lathe_model_options){.context = 640, .kv_tokens = 640});
    for (int round = 0; round < 2; round++)
        for (uint64_t text = 1; text <= 4; text++) {
            rig_fill(tokens, 600, text);
            assert_int_equal(ask(model, 600), round ? resumed_at(state, 599) : 0);
        }
    rig_free(model);
}

static void owners_and_settings_are_kept_apart(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    ask_as(model, 500, 7);
    rig_free(model);
    model = load(state, (lathe_model_options){.kv_type = "q8"});
    assert_int_equal(ask_as(model, 500, 7), 0);
    rig_free(model);
    model = load(state, (lathe_model_options){0});
    assert_int_equal(ask_as(model, 500, 0), 0);
    assert_int_equal(ask_as(model, 500, 8), 0);
    assert_int_equal(ask_as(model, 500, 7), resumed_at(state, 499));
    rig_free(model);
}

static void a_request_without_reuse_leaves_nothing(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    lathe_request request = rig_request(model, tokens, 500, REPLY);
    request.no_prefix_reuse = true;
    rig_run(model, &request);
    rig_free(model);
    glob_t entries = list_entries();
    assert_int_equal(entries.gl_pathc, 0);
    globfree(&entries);
}

static void damage(const glob_t *entries, uint64_t *seed) {
    const char *path = entries->gl_pathv[random_below(seed, (uint32_t)entries->gl_pathc)];
    const char *other = entries->gl_pathv[random_below(seed, (uint32_t)entries->gl_pathc)];
    int file = open(path, O_WRONLY);
    if (file < 0) return;
    off_t at = random_below(seed, 250);
    switch (random_below(seed, 4)) {
    case 0: assert_int_equal(pwrite(file, "damage", 6, at), 6); break;
    case 1: assert_int_equal(ftruncate(file, at), 0); break;
    case 2: rename(other, path); break;
    default: unlink(path); break;
    }
    close(file);
}

static void damaged_entries_are_never_used_and_are_replaced(void **state) {
    lathe_model_options options = {0};
    uint64_t seed = 1;
    int shortened = 0;
    ask_afresh(state, options, 200);
    for (int round = 0; round < 10; round++) {
        glob_t entries = list_entries();
        for (int i = 0; i < 2; i++) damage(&entries, &seed);
        globfree(&entries);
        shortened += ask_afresh(state, options, 200) < resumed_at(state, 199);
    }
    assert_true(shortened > 2);
    /* No state is saved within this many tokens of the one resumed from, so that one may stay. */
    enum { CLOSEST_SAVES = 32 };
    int64_t healed = *state == &plain ? resumed_at(state, 199) : 199 - CLOSEST_SAVES + 1;
    int tries = 0;
    while (ask_afresh(state, options, 200) < healed) assert_true(++tries < 10);
}

static void the_oldest_entries_make_room(void **state) {
    enum { LIMIT = 100 * 4096 };
    lathe_model_options options = {.cache_dir_bytes = LIMIT};
    for (uint64_t text = 1; text <= 12; text++) {
        rig_fill(tokens, 400, text);
        ask_afresh(state, options, 400);
        glob_t entries = list_entries();
        int64_t total = 0;
        for (size_t i = 0; i < entries.gl_pathc; i++) {
            struct stat facts;
            assert_int_equal(stat(entries.gl_pathv[i], &facts), 0);
            assert_int_equal(facts.st_mode & 077, 0);
            total += round_up(facts.st_size, 4096);
        }
        globfree(&entries);
        assert_in_range(total, 1, LIMIT);
    }
    assert_int_equal(ask_afresh(state, options, 400), resumed_at(state, 399));
    rig_fill(tokens, 400, 1);
    assert_int_equal(ask_afresh(state, options, 400), 0);
}

static void a_prefix_larger_than_the_folder_keeps_its_start(void **state) {
    lathe_model_options options = {.cache_dir_bytes = (int64_t)16 * 4096};
    ask_afresh(state, options, 1500);
    assert_int_equal(ask_afresh(state, options, 1500), 14 * BLOCK);
}

static void failed_writes_and_imports_cost_only_time(void **state) {
    lathe_model *model = load(state, (lathe_model_options){0});
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, usual.rlim_max});
    ask(model, 500);
    while (rig_activity(model).disk_errors == 0) usleep(1000);
    rig_free(model);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(ask_afresh(state, (lathe_model_options){0}, 500), 0);

    model = load(state, (lathe_model_options){0});
    ask(model, 100);
    fake.fail_imports = true;
    rig_fill(tokens, LONGEST, 1);
    assert_in_range(ask(model, 500), 0, 100 + REPLY);
    rig_free(model);
}

/* In a cache so small that restores are preempted, and some are cancelled. */
static void a_crowd_gets_the_right_replies(void **state) {
    enum { CROWD = 12, TEXT = 400 };
    static lathe_token texts[3][TEXT];
    static rig_result result;
    for (size_t i = 0; i < COUNT_OF(texts); i++) rig_fill(texts[i], TEXT, i + 1);
    uint64_t seed = 1;
    int64_t read_bytes = 0;
    for (int round = 0; round < 12; round++) {
        lathe_model *model = load(state, (lathe_model_options){.context = 512, .kv_tokens = 1024});
        lathe_request requests[CROWD];
        lathe_stream *streams[CROWD];
        for (int i = 0; i < CROWD; i++) {
            requests[i] = rig_request(model, texts[random_below(&seed, COUNT_OF(texts))],
                                      1 + random_below(&seed, TEXT), 100);
            requests[i].choices = 1 + (int32_t)random_below(&seed, 2);
            streams[i] = rig_start(model, &requests[i]);
        }
        for (int i = 0; i < CROWD; i += 4) lathe_stream_free(streams[i]);
        for (int i = 0; i < CROWD; i++) {
            if (i % 4 == 0) continue;
            rig_drain(streams[i], &result);
            for (int32_t c = 0; c < requests[i].choices; c++)
                assert_true(rig_is_right(&requests[i], &result.choices[c]));
        }
        read_bytes += rig_activity(model).disk_read_bytes;
        rig_free(model);
    }
    assert_true(read_bytes > 0);
}

#define IN_FOLDER(design, test)                                                         \
    {                                                                                   \
        .name = #test " (" #design ")", .test_func = (test), .setup_func = make_folder, \
        .teardown_func = remove_folder, .initial_state = &(design)                      \
    }
#define ON_ALL(test)                                                               \
    IN_FOLDER(plain, test), IN_FOLDER(windowed, test), IN_FOLDER(recurrent, test), \
        IN_FOLDER(both, test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_ALL(a_chat_goes_on_after_a_restart),
        ON_ALL(an_evicted_prefix_comes_back),
        IN_FOLDER(both, owners_and_settings_are_kept_apart),
        IN_FOLDER(both, a_request_without_reuse_leaves_nothing),
        IN_FOLDER(plain, damaged_entries_are_never_used_and_are_replaced),
        IN_FOLDER(both, damaged_entries_are_never_used_and_are_replaced),
        IN_FOLDER(plain, the_oldest_entries_make_room),
        IN_FOLDER(both, the_oldest_entries_make_room),
        IN_FOLDER(plain, a_prefix_larger_than_the_folder_keeps_its_start),
        IN_FOLDER(plain, failed_writes_and_imports_cost_only_time),
        IN_FOLDER(both, failed_writes_and_imports_cost_only_time),
        ON_ALL(a_crowd_gets_the_right_replies),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
