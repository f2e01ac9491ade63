/* The cache of grammars and masks: its bound, and its use from several threads. What the grammars
 * match is tested in tests/reference/text/test_grammar.py. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "base/common.h"
#include "byte_model.h"
#include "text/grammar/grammar.h"
#include "text/grammar/workspace.h"

enum { MASK_WORDS = BYTE_MODEL_VOCABULARY / 32, SMALL_CACHE = 256 << 10, THREADS = 4 };

static lathe_tokenizer *tokenizer;

static int open_tokenizer(void **state) {
    (void)state;
    char *folder = byte_model_write("mean");
    lathe_status status = lathe_tokenizer_open(folder, &tokenizer, NULL);
    byte_model_remove(folder);
    return status;
}

static int close_tokenizer(void **state) {
    (void)state;
    lathe_tokenizer_free(tokenizer);
    return 0;
}

static grammar_cache *new_cache(size_t max_bytes) {
    grammar_cache *cache;
    assert_int_equal(
        grammar_cache_create(tokenizer, BYTE_MODEL_VOCABULARY, max_bytes, &cache, NULL), LATHE_OK);
    return cache;
}

/* NULL if the text is not JSON, or is refused. */
static grammar *compile(grammar_cache *cache, const char *text, const grammar_style *style) {
    json_object *schema;
    if (json_parse_text(text, strlen(text), &schema, NULL) != LATHE_OK) return NULL;
    grammar_builder builder = {0};
    grammar *compiled;
    grammar_compile(cache, &builder, grammar_value(&builder, schema, style), &compiled, NULL);
    grammar_builder_free(&builder);
    json_object_put(schema);
    return compiled;
}

static grammar *compile_numbered(grammar_cache *cache, int number) {
    char text[128];
    snprintf(text, sizeof text, "{\"type\": \"string\", \"pattern\": \"^%d[a-z]+$\"}", number);
    return compile(cache, text, NULL);
}

/* Writes a random reply, or its start. False if a mask differs from its twin or leads nowhere. */
static bool wanders_well(grammar *compiled, uint64_t seed) {
    grammar_matcher *matcher = grammar_matcher_create(compiled, false);
    bool is_well = matcher != NULL;
    for (int step = 0; step < 20 && is_well; step++) {
        uint32_t fast[MASK_WORDS], plain[MASK_WORDS];
        is_well = grammar_matcher_mask(matcher, fast, NULL) == LATHE_OK &&
                  grammar_matcher_mask_plain(matcher, plain, NULL) == LATHE_OK &&
                  memcmp(fast, plain, sizeof fast) == 0;
        uint32_t token = random_below(&seed, BYTE_MODEL_VOCABULARY);
        while (is_well && !(fast[token / 32] >> token % 32 & 1))
            token = (token + 1) % BYTE_MODEL_VOCABULARY;
        is_well = is_well && grammar_matcher_accept(matcher, (lathe_token)token);
    }
    grammar_matcher_free(matcher);
    return is_well;
}

static void the_least_recently_used_goes_first(void **state) {
    (void)state;
    grammar_cache *cache = new_cache(SMALL_CACHE);
    grammar *used = compile_numbered(cache, 0), *idle = compile_numbered(cache, 1);
    for (int i = 2; i < 200; i++) {
        grammar_release(compile_numbered(cache, i));
        grammar *again = compile_numbered(cache, 0);
        assert_ptr_equal(again, used);
        grammar_release(again);
        assert_in_range(grammar_cache_bytes(cache), 1, SMALL_CACHE);
    }
    grammar *remade = compile_numbered(cache, 1);
    assert_ptr_not_equal(remade, idle);
    assert_true(wanders_well(idle, 1)); /* it is still held */
    grammar_release(remade);
    grammar_release(idle);
    grammar_release(used);
    grammar_cache_free(cache);
}

static void *use_cache(void *cache) {
    for (int i = 0; i < 60; i++) {
        grammar *compiled = compile_numbered(cache, i % 20);
        bool is_well = compiled && wanders_well(compiled, (uint64_t)i);
        grammar_release(compiled);
        if (!is_well) return NULL;
    }
    return cache;
}

static void threads_share_a_cache_of_any_size(void **state) {
    (void)state;
    const size_t sizes[] = {0, SMALL_CACHE};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        grammar_cache *cache = new_cache(sizes[i]);
        pthread_t threads[THREADS];
        void *results[THREADS];
        for (int t = 0; t < THREADS; t++)
            assert_int_equal(pthread_create(&threads[t], NULL, use_cache, cache), 0);
        for (int t = 0; t < THREADS; t++) pthread_join(threads[t], &results[t]);
        for (int t = 0; t < THREADS; t++) assert_non_null(results[t]);
        assert_in_range(grammar_cache_bytes(cache), 0, sizes[i]);
        grammar_cache_free(cache);
    }
}

/* For the sanitizers: every keyword, with a value of every wrong kind. */
static void any_value_of_any_keyword_is_safe(void **state) {
    (void)state;
    char keywords[] =
        "type const enum $ref $id allOf anyOf oneOf not if minimum exclusiveMaximum multipleOf "
        "minLength maxLength pattern format prefixItems items unevaluatedItems minItems "
        "uniqueItems "
        "properties required patternProperties additionalProperties propertyNames maxProperties "
        "minProperties dependencies nullable";
    static const char *const VALUES[] = {
        "null",
        "true",
        "0",
        "-1",
        "2",
        "1e999",
        "5e-324",
        "\"\"",
        "\"#\"",
        "\"#/then/%\"",
        "\"(\\\\p{\"",
        "[]",
        "[null, \"a\", {}, [1]]",
        "{}",
        "{\"\": null, \"(\": [], \"a\": false}",
    };
    const grammar_style tagged = {
        .is_arguments = true, .before_key = "<", .after_key = ">", .after_value = "</>"};
    grammar_cache *cache = new_cache(SMALL_CACHE);
    for (char *rest = keywords, *keyword; (keyword = strsep(&rest, " "));)
        for (size_t i = 0; i < COUNT_OF(VALUES); i++) {
            char text[256];
            snprintf(text, sizeof text, "{\"%s\": %s, \"then\": {}}", keyword, VALUES[i]);
            grammar *strict = compile(cache, text, NULL), *lenient = compile(cache, text, &tagged);
            if (!lenient || !wanders_well(lenient, i) || (strict && !wanders_well(strict, i)))
                fail_msg("%s", text);
            grammar_release(strict);
            grammar_release(lenient);
        }
    grammar_cache_free(cache);
}

static void take_much(void *w) { workspace_allocate(w, GATE_SMALL_BYTES + 1, 1); }
static void take_little(void *w) { workspace_allocate(w, GATE_SMALL_BYTES / 2, 1); }

static void *compile_large(void *w) {
    return workspace_try(w, GATE_SMALL_BYTES, take_much, w) ? w : NULL;
}

static int waiting_at(workspace_gate *gate) {
    pthread_mutex_lock(&gate->lock);
    int count = gate->waiting;
    pthread_mutex_unlock(&gate->lock);
    return count;
}

static void large_compilations_take_turns(void **state) {
    (void)state;
    workspace_gate gate = WORKSPACE_GATE_INITIALIZER;
    workspace all[GATE_PLACES + 2], *late = &all[GATE_PLACES], *small = late + 1;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        all[i] = (workspace){.gate = &gate, .work_limit = GATE_SMALL_BYTES};
    for (int i = 0; i < GATE_PLACES; i++) assert_non_null(compile_large(&all[i]));
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, compile_large, late), 0);
    while (waiting_at(&gate) == 0) sched_yield();
    assert_int_equal(late->scratch.bytes, 0);
    assert_true(workspace_try(small, GATE_SMALL_BYTES, take_little, small));
    workspace_finish(&all[0]);
    void *finished;
    pthread_join(thread, &finished);
    assert_non_null(finished);
    for (size_t i = 1; i < COUNT_OF(all); i++) workspace_finish(&all[i]);
    assert_int_equal(gate.inside, 0);
}

static lathe_status compile_enum(grammar_cache *cache, int first, int count, grammar **compiled) {
    json_object *schema = json_object_new_object(), *values = json_object_new_array();
    json_object_object_add(schema, "enum", values);
    for (int i = 0; i < count; i++) json_object_array_add(values, json_object_new_int(first + i));
    grammar_builder builder = {0};
    lathe_status status =
        grammar_compile(cache, &builder, grammar_value(&builder, schema, NULL), compiled, NULL);
    grammar_builder_free(&builder);
    json_object_put(schema);
    return status;
}

static void large_grammars_in_use_are_bounded(void **state) {
    (void)state;
    enum { LARGE = 10000, MOST = 32 };
    grammar_cache *cache = new_cache(256 << 10);
    grammar *held[MOST], *other;
    int count = 0;
    while (count < MOST && compile_enum(cache, count, LARGE, &held[count]) == LATHE_OK) count++;
    assert_in_range(count, 2, MOST - 1);
    assert_int_equal(compile_enum(cache, MOST, LARGE, &other), LATHE_ERROR_BUSY);
    assert_int_equal(compile_enum(cache, 0, 10, &other), LATHE_OK);
    grammar_release(other);
    while (count > 0) grammar_release(held[--count]);
    assert_int_equal(compile_enum(cache, MOST, LARGE, &other), LATHE_OK);
    grammar_release(other);
    grammar_cache_free(cache);
}

/* How many letters of an endless string it takes, up to `most`. */
static int take_letters(grammar_matcher *matcher, int most) {
    int count = 0;
    while (count < most && grammar_matcher_accept_markup(matcher, count ? "a" : "\"", 1)) count++;
    return count;
}

static void the_matchers_of_all_replies_share_a_bound(void **state) {
    (void)state;
    enum { LONG = 100000, SHORT = 10000, MOST = 16 };
    grammar_cache *cache = new_cache(5 << 20);
    grammar *compiled = compile(cache, "{\"type\": \"string\"}", NULL);
    for (int round = 0; round < 2; round++) {
        grammar_matcher *held[MOST];
        int count = 0;
        do held[count] = grammar_matcher_create(compiled, false);
        while (take_letters(held[count++], LONG) == LONG && count < MOST);
        assert_in_range(count, 2, MOST - 1);
        assert_true(grammar_matcher_is_out_of_memory(held[count - 1]));
        grammar_matcher *small = grammar_matcher_create(compiled, false);
        assert_int_equal(take_letters(small, SHORT), SHORT);
        grammar_matcher_free(small);
        while (count > 0) grammar_matcher_free(held[--count]);
    }
    grammar_release(compiled);
    grammar_cache_free(cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_least_recently_used_goes_first),
        cmocka_unit_test(threads_share_a_cache_of_any_size),
        cmocka_unit_test(large_compilations_take_turns),
        cmocka_unit_test(large_grammars_in_use_are_bounded),
        cmocka_unit_test(the_matchers_of_all_replies_share_a_bound),
        cmocka_unit_test(any_value_of_any_keyword_is_safe),
    };
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
