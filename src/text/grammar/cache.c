#include "text/grammar/cache.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "text/grammar/builder.h"

struct grammar_cache {
    const lathe_tokenizer *tokenizer;
    int32_t token_count;
    lru *lru;
    workspace_gate gate;
    pthread_mutex_t index_lock;
    token_index *tokens; /* NULL until the first compilation */
};

lathe_status grammar_cache_create(const lathe_tokenizer *tokenizer, int32_t token_count,
                                  size_t max_bytes, grammar_cache **out, lathe_error *error) {
    *out = NULL;
    grammar_cache *cache = malloc(sizeof *cache);
    lru *objects = cache ? lru_create(max_bytes) : NULL;
    if (!objects) {
        free(cache);
        return FAIL_MEMORY(error);
    }
    *cache = (grammar_cache){.tokenizer = tokenizer,
                             .token_count = token_count,
                             .lru = objects,
                             .gate = WORKSPACE_GATE_INITIALIZER};
    cache->gate.max_held_bytes = GRAMMAR_HELD_CACHES * max_bytes;
    pthread_mutex_init(&cache->index_lock, NULL);
    *out = cache;
    return LATHE_OK;
}

void grammar_cache_free(grammar_cache *cache) {
    if (!cache) return;
    lru_free(cache->lru);
    token_index_free(cache->tokens);
    pthread_mutex_destroy(&cache->index_lock);
    pthread_mutex_destroy(&cache->gate.lock);
    pthread_cond_destroy(&cache->gate.opened);
    free(cache);
}

size_t grammar_cache_bytes(grammar_cache *cache) { return lru_bytes(cache->lru); }

static const token_index *index_tokens(grammar_cache *cache) {
    pthread_mutex_lock(&cache->index_lock);
    if (!cache->tokens) cache->tokens = token_index_create(cache->tokenizer, cache->token_count);
    const token_index *tokens = cache->tokens;
    pthread_mutex_unlock(&cache->index_lock);
    return tokens;
}

typedef struct compilation {
    compiler compiler;
    const grammar_builder *builder;
    grammar_part root;
    rule_set rules;
} compilation;

static void make_rules(void *argument) {
    compilation *job = argument;
    compiler *c = &job->compiler;
    compiler_start(c);
    rule_id root = builder_compile(c, job->builder, job->root);
    compiler_settle(c);
    if (!c->rules.items[root].is_possible) workspace_fail(c->w, "no text meets the constraint");
    const rule *rules = workspace_keep(c->w, c->rules.items, c->rules.count, sizeof *rules);
    job->rules = (rule_set){rules, c->rules.count, root, c->has_distinct_lists};
}

static void destroy_grammar(stored *object) {
    grammar *compiled = (grammar *)object;
    atomic_fetch_sub(&compiled->gate->held_bytes, compiled->memory.bytes);
    arena_free(&compiled->memory);
    free(compiled);
}

static lathe_status compile_new(grammar_cache *cache, const grammar_builder *builder,
                                grammar_part root, span key, grammar **out, lathe_error *error) {
    const token_index *tokens = index_tokens(cache);
    grammar *made = tokens ? malloc(sizeof *made) : NULL;
    if (!made) return FAIL_MEMORY(error);
    workspace w = {.gate = &cache->gate, .work_limit = WORK_FOR_GRAMMAR};
    compilation job = {.compiler = {.w = &w, .tokens = tokens}, .builder = builder, .root = root};
    bool is_made = workspace_try(&w, WORK_FOR_GRAMMAR, make_rules, &job);
    json_object_put(job.compiler.schema);
    workspace_finish(&w);
    *made = (grammar){.shared = {.bytes = sizeof *made + w.kept.bytes, .destroy = destroy_grammar},
                      .rules = job.rules,
                      .memory = w.kept,
                      .tokens = tokens,
                      .gate = &cache->gate,
                      .lru = cache->lru};
    atomic_fetch_add(&cache->gate.held_bytes, made->memory.bytes);
    if (!is_made) {
        destroy_grammar(&made->shared);
        return FAIL(error, w.failure.status, "%s", w.failure.message);
    }
    lru_add(cache->lru, key, &made->shared);
    *out = made;
    return LATHE_OK;
}

lathe_status grammar_compile(grammar_cache *cache, const grammar_builder *builder,
                             grammar_part root, grammar **out, lathe_error *error) {
    *out = NULL;
    if (!cache->tokenizer)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "a model with no tokenizer cannot be constrained");
    buffer key = {0};
    buffer_printf(&key, "grammar %d of %zu", root, builder->parts.length);
    buffer_append(&key, builder->parts.data, builder->parts.length);
    buffer_append(&key, builder->strings.data, builder->strings.length);
    lathe_status status = LATHE_OK;
    if (key.failed || builder->parts.failed || builder->strings.failed)
        status = FAIL_MEMORY(error);
    else
        *out = (grammar *)lru_find(cache->lru, (span){key.data, key.length});
    if (status == LATHE_OK && !*out)
        status = compile_new(cache, builder, root, (span){key.data, key.length}, out, error);
    buffer_free(&key);
    return status;
}

void grammar_release(grammar *compiled) { stored_release((stored *)compiled); }
