/* Where vLLM has the same measure, it goes by vLLM's name: routers and dashboards look for that. */
#include "server/metrics.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/common.h"
#include "server/json_writer.h"
#include "server/models/model_pool.h"

static const double BUCKET_SECONDS[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                        1,     2.5,    5,     10,   30,    60,   120, 300};
enum { BUCKET_COUNT = COUNT_OF(BUCKET_SECONDS), STATUS_COUNT = 600 };

typedef struct description {
    const char *name, *type, *help;
} description;

static const description TIMINGS[TIMING_COUNT] = {
    {"vllm:time_to_first_token_seconds", "histogram",
     "From a request's arrival to its first token."},
    {"vllm:inter_token_latency_seconds", "histogram", "Between the tokens of one reply."},
    {"vllm:request_queue_time_seconds", "histogram", "Spent waiting for the engine."},
    {"vllm:e2e_request_latency_seconds", "histogram", "From a request's arrival to its end."},
};

/* In the order of the values in write_load. */
static const description LOADS[] = {
    {"vllm:num_requests_running", "gauge", "Sequences being computed."},
    {"vllm:num_requests_waiting", "gauge", "Sequences in the queue."},
    {"vllm:kv_cache_usage_perc", "gauge", "Share of the cache held by sequences, from 0 to 1."},
    {"vllm:num_preemptions_total", "counter", "Sequences set aside for want of cache."},
    {"lathe:kv_blocks_in_use", "gauge", "Cache blocks held by sequences."},
    {"lathe:model_requests", "gauge", "Requests that hold the model."},
    {"lathe:window_blocks_in_use", "gauge", "Blocks of sliding layers held by sequences."},
    {"lathe:checkpoint_bytes", "gauge", "Memory of the windows and states kept for prefix reuse."},
    {"vllm:spec_decode_num_draft_tokens_total", "counter", "Tokens guessed."},
    {"vllm:spec_decode_num_accepted_tokens_total", "counter", "Guessed tokens that were right."},
    {"lathe:disk_cache_read_bytes_total", "counter", "Bytes restored from the cache on disk."},
    {"lathe:disk_cache_written_bytes_total", "counter", "Bytes saved to the cache on disk."},
    {"lathe:disk_cache_errors_total", "counter", "Damaged entries found there, and failed writes."},
};

typedef struct histogram {
    long long up_to[BUCKET_COUNT]; /* cumulative */
    long long count;
    double sum;
} histogram;

struct metrics {
    pthread_mutex_t lock;
    histogram timings[TIMING_COUNT];
    long long replies[STATUS_COUNT];
    long long prompt_tokens, cached_tokens, generated_tokens;
};

metrics *metrics_new(void) {
    metrics *m = malloc(sizeof *m);
    if (m) *m = (metrics){.lock = PTHREAD_MUTEX_INITIALIZER};
    return m;
}

void metrics_free(metrics *m) {
    if (m) pthread_mutex_destroy(&m->lock);
    free(m);
}

void metrics_count_reply(metrics *m, int status) {
    pthread_mutex_lock(&m->lock);
    m->replies[status]++;
    pthread_mutex_unlock(&m->lock);
}

void metrics_count_tokens(metrics *m, int64_t prompt, int64_t cached, int64_t generated) {
    pthread_mutex_lock(&m->lock);
    m->prompt_tokens += prompt;
    m->cached_tokens += cached;
    m->generated_tokens += generated;
    pthread_mutex_unlock(&m->lock);
}

void metrics_observe(metrics *m, metrics_timing timing, double seconds) {
    histogram *h = &m->timings[timing];
    pthread_mutex_lock(&m->lock);
    for (int i = 0; i < BUCKET_COUNT; i++) h->up_to[i] += seconds <= BUCKET_SECONDS[i];
    h->count++;
    h->sum += seconds;
    pthread_mutex_unlock(&m->lock);
}

static void describe(buffer *out, description d) {
    buffer_printf(out, "# HELP %s %s\n# TYPE %s %s\n", d.name, d.help, d.name, d.type);
}

static void write_counter(buffer *out, const char *name, const char *help, long long value) {
    describe(out, (description){name, "counter", help});
    buffer_printf(out, "%s %lld\n", name, value);
}

static void write_histogram(buffer *out, description d, const histogram *h) {
    describe(out, d);
    for (int i = 0; i < BUCKET_COUNT; i++)
        buffer_printf(out, "%s_bucket{le=\"%g\"} %lld\n", d.name, BUCKET_SECONDS[i], h->up_to[i]);
    buffer_printf(out, "%s_bucket{le=\"+Inf\"} %lld\n", d.name, h->count);
    buffer_printf(out, "%s_sum %.9g\n%s_count %lld\n", d.name, h->sum, d.name, h->count);
}

/* Leaves the labels open. They are quoted as JSON's strings are. */
static void start_sample(buffer *out, const char *name, const model_status *model) {
    buffer_append_string(out, name);
    json_write(out, "{model_name=%s", model->name);
}

static void write_load(buffer *out, size_t which, const model_status *model) {
    const lathe_activity *load = &model->load;
    double values[COUNT_OF(LOADS)] = {
        (double)load->running,
        (double)load->waiting,
        (double)load->blocks_in_use / (double)max64(load->blocks, 1),
        (double)load->preemptions,
        (double)load->blocks_in_use,
        model->users,
        (double)load->window_blocks_in_use,
        (double)load->checkpoint_bytes,
        (double)load->drafted_tokens,
        (double)load->accepted_tokens,
        (double)load->disk_read_bytes,
        (double)load->disk_written_bytes,
        (double)load->disk_errors,
    };
    start_sample(out, LOADS[which].name, model);
    buffer_printf(out, "} %.15g\n", values[which]);
}

static void write_models(buffer *out, const model_status *models, size_t count) {
    for (size_t which = 0; which < COUNT_OF(LOADS); which++) {
        describe(out, LOADS[which]);
        for (size_t i = 0; i < count; i++) write_load(out, which, &models[i]);
    }
    description cache = {"vllm:cache_config_info", "gauge", "The cache's shape, in the labels."};
    describe(out, cache);
    for (size_t i = 0; i < count; i++) {
        start_sample(out, cache.name, &models[i]);
        buffer_printf(out, ",block_size=\"%d\",num_gpu_blocks=\"%lld\"} 1\n",
                      models[i].block_tokens, (long long)models[i].load.blocks);
    }
}

void metrics_write(metrics *m, struct model_pool *pool, buffer *out) {
    model_status models[MODEL_POOL_LIMIT];
    write_models(out, models, model_pool_list(pool, models));

    pthread_mutex_lock(&m->lock);
    write_counter(out, "vllm:prompt_tokens_total", "Prompt tokens, cached ones included.",
                  m->prompt_tokens);
    write_counter(out, "vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.",
                  m->cached_tokens);
    write_counter(out, "vllm:generation_tokens_total", "Tokens generated.", m->generated_tokens);
    for (int i = 0; i < TIMING_COUNT; i++) write_histogram(out, TIMINGS[i], &m->timings[i]);
    describe(out, (description){"lathe:http_replies_total", "counter",
                                "Replies by status; 499 means that the client left."});
    for (int status = 0; status < STATUS_COUNT; status++)
        if (m->replies[status])
            buffer_printf(out, "lathe:http_replies_total{status=\"%d\"} %lld\n", status,
                          m->replies[status]);
    pthread_mutex_unlock(&m->lock);
}
