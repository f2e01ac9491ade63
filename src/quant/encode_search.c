/* A group's values are rounded to a grid, step * code - min. The search has two stages:
 *
 * 1. Round to several grids that roughly span the group, fit the best grid to each set of codes by
 *    least squares, and keep the best of those.
 * 2. The block can only store steps and minimums that are multiples of its two scales. Try the
 *    multiples around that grid, each with the codes that suit it.
 *
 * Errors are weighted by their column's importance, and towards large values: a model suffers more
 * from shrunken outliers than plain squared error says. Eight groups are searched side by side, so
 * that compilers make vector code without reordering any sum. */
#include "quant/encode_search.h"

#include <math.h>

#include "base/common.h"
#include "base/half.h"

enum { LANES = 8, MAX_GROUP = 32 };

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

typedef struct groups {
    int length;
    float lowest_code, highest_code;
    float x[MAX_GROUP][LANES];
    float w[MAX_GROUP][LANES]; /* the weight of each value's error */
    float sum_w[LANES], sum_wx[LANES];
    float low[LANES], high[LANES]; /* the range of the values and zero */
} groups;

typedef struct grid {
    float step[LANES], min[LANES];
} grid;

/* Weighted sums over a group's codes q: all that fitting and scoring a grid need. */
typedef struct code_sums {
    float q[LANES], qq[LANES], qx[LANES];
} code_sums;

typedef struct choice {
    grid grid;
    float error[LANES];
} choice;

/* For magnitudes below 2^22: the sum has no bits left for a fraction. */
static inline float nearest(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

static inline float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

/* The small term keeps an empty group's quotients at zero, with no branch. */
static inline float quotient(float a, float b) { return a / (b + copysignf(0x1p-80F, b)); }

static void load_groups(const block_info *info, const float *restrict x,
                        const float *restrict importance, groups *restrict g) {
    int length = info->group_values;
    float squares[LANES] = {0}, total_importance[LANES] = {0};
    g->length = length;
    g->lowest_code = (float)-info->code_zero;
    g->highest_code = (float)((1 << info->code_bits) - 1 - info->code_zero);
    EACH_LANE g->sum_w[lane] = g->sum_wx[lane] = g->low[lane] = g->high[lane] = 0;
    for (int i = 0; i < length; i++) EACH_LANE g->x[i][lane] = x[lane * length + i];
    for (int i = 0; i < length; i++) EACH_LANE g->w[i][lane] = importance[lane * length + i];
    for (int i = 0; i < length; i++) {
        EACH_LANE {
            float value = g->x[i][lane];
            squares[lane] += value * value;
            total_importance[lane] += g->w[i][lane];
            g->low[lane] = value < g->low[lane] ? value : g->low[lane];
            g->high[lane] = value > g->high[lane] ? value : g->high[lane];
        }
    }
    float per_typical[LANES], per_usual[LANES];
    EACH_LANE per_usual[lane] = (float)length / total_importance[lane];
    EACH_LANE per_typical[lane] = 1 / (sqrtf(squares[lane] / (float)length) + 0x1p-40F);
    for (int i = 0; i < length; i++) {
        EACH_LANE {
            g->w[i][lane] *= per_usual[lane] * (1 + fabsf(g->x[i][lane]) * per_typical[lane]);
            g->sum_w[lane] += g->w[i][lane];
            g->sum_wx[lane] += g->w[i][lane] * g->x[i][lane];
        }
    }
}

static void round_to(const groups *restrict g, const grid *restrict to,
                     float codes[restrict MAX_GROUP][LANES]) {
    float inverse[LANES], lowest = g->lowest_code, highest = g->highest_code;
    EACH_LANE inverse[lane] = quotient(1, to->step[lane]);
    for (int i = 0; i < g->length; i++)
        EACH_LANE codes[i][lane] =
            nearest(clamp((g->x[i][lane] + to->min[lane]) * inverse[lane], lowest, highest));
}

static code_sums sum_codes(const groups *restrict g, const grid *restrict to) {
    float codes[MAX_GROUP][LANES];
    round_to(g, to, codes);
    code_sums sums = {0};
    for (int i = 0; i < g->length; i++) {
        EACH_LANE {
            float weighted = g->w[i][lane] * codes[i][lane];
            sums.q[lane] += weighted;
            sums.qq[lane] += weighted * codes[i][lane];
            sums.qx[lane] += weighted * g->x[i][lane];
        }
    }
    return sums;
}

/* The error leaves out the sum of w * x * x, which is the same for every grid. */
static void keep_better(const groups *restrict g, const code_sums *restrict sums,
                        const grid *restrict tried, choice *restrict best) {
    EACH_LANE {
        float step = tried->step[lane], min = tried->min[lane];
        float error = step * (step * sums->qq[lane] - 2 * (min * sums->q[lane] + sums->qx[lane])) +
                      min * (min * g->sum_w[lane] + 2 * g->sum_wx[lane]);
        bool better = error < best->error[lane];
        best->grid.step[lane] = better ? step : best->grid.step[lane];
        best->grid.min[lane] = better ? min : best->grid.min[lane];
        best->error[lane] = better ? error : best->error[lane];
    }
}

static choice no_choice(void) {
    choice none = {0};
    EACH_LANE none.error[lane] = INFINITY;
    return none;
}

static void try_as_it_is(const groups *g, const grid *tried, choice *best) {
    code_sums sums = sum_codes(g, tried);
    keep_better(g, &sums, tried, best);
}

static void try_fitted(const groups *g, const grid *start, choice *best) {
    code_sums s = sum_codes(g, start);
    grid fitted = {0};
    if (g->lowest_code == 0) {
        EACH_LANE {
            float spread = g->sum_w[lane] * s.qq[lane] - s.q[lane] * s.q[lane];
            float min = (s.q[lane] * s.qx[lane] - s.qq[lane] * g->sum_wx[lane]) / (spread + 0.01F);
            /* Equal codes fit any minimum, and a stored one cannot be negative. */
            fitted.min[lane] = spread > 16 ? clamp(min, 0, INFINITY) : start->min[lane];
        }
    }
    EACH_LANE fitted.step[lane] = quotient(s.qx[lane] + fitted.min[lane] * s.q[lane], s.qq[lane]);
    keep_better(g, &s, &fitted, best);
}

/* The f16 next away from zero, so that no group needs a larger multiple than can be stored. */
static uint16_t f16_covering(float scale) {
    uint16_t bits = f16_from_float(clamp(scale, -65504, 65504));
    bool falls_short = fabsf(float_from_f16(bits)) < fabsf(scale) * (1 - 0x1p-9F);
    return (uint16_t)(bits + (falls_short && (bits & 0x7fff) < 0x7bff));
}

static void store_codes(const groups *g, const grid *chosen, uint8_t *out) {
    float codes[MAX_GROUP][LANES];
    round_to(g, chosen, codes);
    for (int i = 0; i < g->length; i++)
        EACH_LANE out[lane * g->length + i] = (uint8_t)(int)(codes[i][lane] - g->lowest_code);
}

/* ---- Q4_K and Q5_K ---- */

static grid fit_with_mins(const groups *g) {
    /* How far the lowest and the highest value lie outside the grid, in steps. */
    static const float overhangs[][2] = {
        {0, 0},     {0.4F, 0.4F},  {0.4F, 0},     {0, 0.4F},      {-0.3F, 0},
        {0, -0.3F}, {0.4F, -0.3F}, {-0.3F, 0.4F}, {-0.3F, -0.3F},
    };
    choice best = no_choice();
    grid start;
    for (size_t i = 0; i < COUNT_OF(overhangs); i++) {
        float steps = g->highest_code + overhangs[i][0] + overhangs[i][1];
        EACH_LANE {
            start.step[lane] = (g->high[lane] - g->low[lane]) / steps;
            start.min[lane] = -g->low[lane] - overhangs[i][0] * start.step[lane];
        }
        try_fitted(g, &start, &best);
    }
    start = best.grid;
    try_fitted(g, &start, &best);
    return best.grid;
}

void search_block_with_mins(const block_info *info, const float *x, const float *importance,
                            unpacked_block *out) {
    enum { MOST = 63 };
    groups g;
    load_groups(info, x, importance, &g);
    grid ideal = fit_with_mins(&g), tried;
    float widest = 0, deepest = 0;
    EACH_LANE {
        widest = clamp(ideal.step[lane], widest, INFINITY);
        deepest = clamp(ideal.min[lane], deepest, INFINITY);
    }
    out->scale = f16_covering(widest / MOST);
    out->min_scale = f16_covering(deepest / MOST);
    float scale = float_from_f16(out->scale), min_scale = float_from_f16(out->min_scale);

    choice best = no_choice();
    for (int corner = 0; corner < 4; corner++) {
        float step_side = corner & 1 ? 0.5F : -0.5F, min_side = corner & 2 ? 0.5F : -0.5F;
        EACH_LANE {
            float step =
                scale * nearest(clamp(quotient(ideal.step[lane], scale) + step_side, 0, MOST));
            /* The grid widens or narrows about its middle. */
            float min = ideal.min[lane] + (step - ideal.step[lane]) * g.highest_code / 2;
            tried.step[lane] = step;
            tried.min[lane] =
                min_scale * nearest(clamp(quotient(min, min_scale) + min_side, 0, MOST));
        }
        try_as_it_is(&g, &tried, &best);
    }
    EACH_LANE {
        out->group_scales[lane] = (int8_t)nearest(quotient(best.grid.step[lane], scale));
        out->group_mins[lane] = (uint8_t)nearest(quotient(best.grid.min[lane], min_scale));
    }
    store_codes(&g, &best.grid, out->codes);
}

/* ---- Q6_K ---- */

/* Negative codes reach one step farther, so a step's sign gives that side to the extreme value. */
static grid fit_centred(const groups *g) {
    choice best = no_choice();
    grid start = {0};
    for (int i = 0; i < 10; i++) {
        float extreme_code = g->lowest_code - 0.4F + 0.4F * (float)i;
        EACH_LANE start.step[lane] =
            (g->high[lane] > -g->low[lane] ? g->high[lane] : g->low[lane]) / extreme_code;
        try_fitted(g, &start, &best);
    }
    return best.grid;
}

void search_centred_block(const block_info *info, const float *x, const float *importance,
                          unpacked_block *out) {
    enum { LEAST = -128, MOST = 127, HALF = BLOCK_MAX_VALUES / 2 };
    groups g[2];
    grid ideal[2], tried = {0};
    float widest = 0;
    for (int half = 0; half < 2; half++) {
        load_groups(info, x + half * HALF, importance + half * HALF, &g[half]);
        ideal[half] = fit_centred(&g[half]);
        EACH_LANE if (fabsf(ideal[half].step[lane]) > fabsf(widest)) widest =
            ideal[half].step[lane];
    }
    out->scale = f16_covering(widest / LEAST);
    float scale = float_from_f16(out->scale);
    for (int half = 0; half < 2; half++) {
        choice best = no_choice();
        for (int side = 0; side < 2; side++) {
            EACH_LANE {
                float multiple = quotient(ideal[half].step[lane], scale) + (float)side - 0.5F;
                tried.step[lane] = scale * nearest(clamp(multiple, LEAST, MOST));
            }
            try_as_it_is(&g[half], &tried, &best);
        }
        EACH_LANE out->group_scales[half * LANES + lane] =
            (int8_t)nearest(quotient(best.grid.step[lane], scale));
        store_codes(&g[half], &best.grid, out->codes + half * HALF);
    }
}
