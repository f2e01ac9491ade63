/* Counts and timings, in Prometheus's text format. Any thread may call these. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

struct model_pool;
typedef struct metrics metrics;

typedef enum metrics_timing {
    TIMING_FIRST_TOKEN,
    TIMING_BETWEEN_TOKENS,
    TIMING_QUEUE,
    TIMING_REQUEST,
    TIMING_COUNT,
} metrics_timing;

metrics *metrics_new(void);
void metrics_free(metrics *m);

void metrics_count_reply(metrics *m, int status);
void metrics_count_tokens(metrics *m, int64_t prompt, int64_t cached, int64_t generated);
void metrics_observe(metrics *m, metrics_timing timing, double seconds);

void metrics_write(metrics *m, struct model_pool *pool, buffer *out);
