#include "backends/cpu/strips.h"

#include <string.h>

#include "backends/cpu/prefetch.h"
#include "base/common.h"

/* Many tokens pause on each strip, so must ask for the next meanwhile. */
enum { DISTANCE_FOR_MANY = 12288 };

static int64_t distance_for(const packed_matrix *m, int tokens) {
    int most = m->form < INPUT_CHUNKS ? STREAMED_FLOAT_TOKENS : EXPAND_TOKENS - 1;
    if (!m->data || tokens > most) return DISTANCE_FOR_MANY;
    return tokens == 1 ? m->reading.one_token : m->reading.few_tokens;
}

/* What to ask for while the strip at `weights` is multiplied. Past the end of the run's span, that
 * is what the thread reads next. */
static read_ahead ahead_of(const packed_matrix *m, panel_run run, const uint8_t *weights,
                           int64_t distance) {
    if (!m->data) return (read_ahead){.from = address_ahead(weights, distance)};
    const uint8_t *span = m->data + run.span_first * m->panel_bytes;
    int64_t bytes = (run.span_count ? run.span_count : m->panels) * (int64_t)m->panel_bytes;
    const uint8_t *after = run.next ? run.next : span + bytes;
    if (distance != IN_STREAMS) {
        /* In whole strips, so that none straddles the end. */
        distance = round_up(distance, distance < (int64_t)m->strip_bytes ? 1 : m->strip_bytes);
        int64_t at = weights - span + distance;
        return (read_ahead){.from = at < bytes ? span + at : address_ahead(after, at - bytes)};
    }
    /* These sizes make each stream a page long. */
    int64_t window = m->form == INPUT_FLOATS   ? 32 << 10
                     : m->form == INPUT_SHORTS ? 2 * (int64_t)m->strip_bytes
                                               : 8 * (int64_t)m->strip_bytes;
    if (bytes < 2 * window) window = bytes;
    int64_t done = (weights - span) % window, end = weights - span - done + window;
    return (read_ahead){end < bytes ? span + end : after, (size_t)window, (size_t)done};
}

static bool includes(form_set forms, input_form form) { return forms >> form & 1; }

size_t strips_bytes(int64_t tokens, int64_t columns, form_set forms) {
    size_t bytes = includes(forms, INPUT_FLOATS) * sizeof(float_strip) +
                   includes(forms, INPUT_SHORTS) * sizeof(short_strip) +
                   __builtin_popcount(forms >> INPUT_CHUNKS) * sizeof(quantised_strip);
    return bytes * tokens * divide_up(columns, STRIP_COLUMNS);
}

input_strips strips_lay_out(void *memory, int tokens, int64_t columns, form_set forms) {
    input_strips x = {.tokens = tokens, .columns = columns};
    int64_t count = tokens * divide_up(columns, STRIP_COLUMNS);
    quantised_strip *next = memory;
    for (input_form form = INPUT_CHUNKS; form < INPUT_FORM_COUNT; form++)
        if (includes(forms, form)) x.quantised[form] = next, next += count;
    short_strip *rest = (short_strip *)next;
    if (includes(forms, INPUT_SHORTS)) x.shorts = rest, rest += count;
    if (includes(forms, INPUT_FLOATS)) x.floats = (float_strip *)rest;
    return x;
}

void strips_write(const input_strips *to, int token, const float *x, const cpu_kernels *kernels) {
    for (int64_t first = 0, at = token; first < to->columns; first += STRIP_COLUMNS) {
        int columns = (int)min64(STRIP_COLUMNS, to->columns - first);
        if (to->floats) memcpy(to->floats[at].values, x + first, columns * sizeof *x);
        if (to->shorts)
            to->shorts[at].scale =
                kernels->round_to_shorts(INPUT_LIMITS, x + first, columns, to->shorts[at].codes);
        for (input_form form = INPUT_CHUNKS; form < INPUT_FORM_COUNT; form++)
            if (to->quantised[form])
                kernels->quantise[form](x + first, columns / CHUNK_COLUMNS,
                                        &to->quantised[form][at]);
        at += to->tokens;
    }
}

void strips_copy(const input_strips *to, int token, const input_strips *from, int from_token) {
    for (int64_t strip = 0; strip * STRIP_COLUMNS < to->columns; strip++) {
        int64_t at = strip * to->tokens + token, source = strip * from->tokens + from_token;
        if (to->floats) to->floats[at] = from->floats[source];
        if (to->shorts) to->shorts[at] = from->shorts[source];
        for (input_form form = INPUT_CHUNKS; form < INPUT_FORM_COUNT; form++)
            if (to->quantised[form]) to->quantised[form][at] = from->quantised[form][source];
    }
}

static void multiply_strip(const input_strips *x, const packed_matrix *m, int64_t strip,
                           const uint8_t *weights, const read_ahead *ahead, float *sums) {
    const cpu_kernels *kernels = m->kernels;
    int columns = (int)min64(STRIP_COLUMNS, m->columns - strip * STRIP_COLUMNS);
    int64_t at = strip * x->tokens;
    if (m->form == INPUT_SHORTS) {
        kernels->multiply_shorts(&(short_product){
            .pieces = &(short_piece){weights + kernels->panel_rows * sizeof(float), *ahead},
            .piece_count = 1,
            .pairs = (int)divide_up(columns, 2),
            .row_scales = (const float *)weights,
            .x = x->shorts + at,
            .tokens = x->tokens,
            .sums = sums,
            .sums_stride = (size_t)kernels->panel_rows,
            .adds = true,
        });
        return;
    }
    if (m->form != INPUT_FLOATS) {
        m->multiply(m->type, weights, ahead, columns / CHUNK_COLUMNS, x->quantised[m->form] + at,
                    x->tokens, sums);
        return;
    }
    kernels->multiply_floats[m->element](&(float_product){
        .weights = weights,
        .column_stride = kernels->panel_rows * element_bytes(m->element),
        .columns = columns,
        .ahead = *ahead,
        .x = x->floats[at].values,
        .tokens = x->tokens,
        .sums = sums,
        .sums_stride = (size_t)kernels->panel_rows,
    });
}

void strips_multiply(const input_strips *x, const packed_matrix *m, panel_run run,
                     const float *bias, uint8_t *scratch, float *sums) {
    const cpu_kernels *kernels = m->kernels;
    int64_t rows = kernels->panel_rows, panel_sums = x->tokens * rows;
    int64_t distance = run.count > 1 ? (int64_t)m->strip_bytes : distance_for(m, x->tokens);
    const uint8_t *panels = matrix_panel(m, run.first, scratch);
    memset(sums, 0, sizeof *sums * run.count * panel_sums);
    for (int64_t strip = 0; strip * STRIP_COLUMNS < x->columns; strip++)
        for (int i = 0; i < run.count; i++) {
            const uint8_t *weights = panels + i * m->panel_bytes + strip * m->strip_bytes;
            read_ahead ahead = {0};
            if (run.count > 1 && (strip + 1) * STRIP_COLUMNS >= x->columns)
                ahead.from = address_ahead(panels, (run.count + i) * m->panel_bytes); /* next run */
            else
                ahead = ahead_of(m, run, weights, distance);
            multiply_strip(x, m, strip, weights, &ahead, sums + i * panel_sums);
        }
    for (int64_t panel = run.first; bias && panel < run.first + run.count; panel++)
        for (int t = 0; t < x->tokens; t++, sums += rows)
            kernels->blend(sums, 1, bias + panel * rows, 1, matrix_rows_in_panel(m, panel));
}
