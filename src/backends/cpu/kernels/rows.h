/* Kernels that work along one row of activations. */
#pragma once

#include <math.h>

#include "backends/cpu/kernels/vector.h"
#include "base/half.h"

/* Lane i takes lane i ^ `distance`. */
INLINE floats swap_lanes(floats values, int distance) {
#ifdef __clang__
    floats swapped;
    UNROLLED (int i = 0; i < LANES; i++) swapped[i] = values[i ^ distance];
    return swapped;
#else
    ints lanes;
    UNROLLED (int i = 0; i < LANES; i++) lanes[i] = i ^ distance;
    return __builtin_shuffle(values, lanes);
#endif
}

INLINE float add_lanes(floats values) {
    UNROLLED (int i = 1; i <= __builtin_ctz(LANES); i++) values += swap_lanes(values, LANES >> i);
    return values[0];
}

INLINE float largest_lane(floats values) {
    UNROLLED (int i = 1; i <= __builtin_ctz(LANES); i++)
        values = larger(swap_lanes(values, LANES >> i), values);
    return values[0];
}

/* exp(x) within two units in the last place for x in [-87, 87], and exactly 0 below that. */
INLINE floats exponential(floats x) {
    ints in_range = ~(x < -87.0F);
    x = smaller(splat(87.0F), larger(splat(-87.0F), x));
    floats rounded = multiply_add(x, splat(1.44269504F), splat(ROUNDER));
    floats twos = rounded - ROUNDER;
    /* log 2 in two parts, so that the first product is exact. */
    floats rest = multiply_add(twos, splat(-0.693359375F), x);
    rest = multiply_add(twos, splat(2.12194440e-4F), rest);
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    floats series = splat(1.0F / 5040);
    UNROLLED (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(taylor[i]));
    floats power = (floats)(((words)rounded + 127) << 23);
    return (floats)((ints)(series * power) & in_range);
}

static float dot(const float *a, const float *b, int count) {
    int whole = count / LANES * LANES;
    floats products = {0};
    for (int i = 0; i < whole; i += LANES)
        products = multiply_add(load_floats(a + i), load_floats(b + i), products);
    float total = add_lanes(products);
    for (int i = whole; i < count; i++) total += a[i] * b[i];
    return total;
}

static void normalise(const float *x, const float *gains, int count, float epsilon, float *out) {
    int whole = count / LANES * LANES;
    float factor = 1 / sqrtf(dot(x, x, count) / (float)count + epsilon);
    for (int i = 0; i < whole; i += LANES)
        store_floats(out + i, load_floats(x + i) * factor * load_floats(gains + i));
    for (int i = whole; i < count; i++) out[i] = x[i] * factor * gains[i];
}

static void normalise_layer(const layer_norm_op *norm, const float *x, int count, float *out) {
    int whole = count / LANES * LANES;
    floats sums = whole < count ? load_some(x + whole, count - whole) : splat(0);
    for (int i = 0; i < whole; i += LANES) sums += load_floats(x + i);
    float mean = add_lanes(sums) / (float)count;
    for (int i = 0; i < count; i++) out[i] = x[i] - mean;
    normalise(out, norm->gains, count, norm->epsilon, out);
    const float *biases = norm->biases;
    for (int i = 0; biases && i < count; i++) out[i] += biases[i];
}

/* erfc(z) is a polynomial to the power -16, within 3e-7 (Abramowitz and Stegun, 7.1.28). */
INLINE floats exact_gelu(floats g) {
    static const float terms[] = {2.765672e-4F,   1.520143e-4F,   9.2705272e-3F,
                                  4.22820123e-2F, 7.05230784e-2F, 1};
    floats size = (floats)((words)g & 0x7fffffffU), z = size * (float)M_SQRT1_2;
    floats power = splat(4.30638e-5F);
    UNROLLED (int i = 0; i < 6; i++) power = multiply_add(power, z, splat(terms[i]));
    UNROLLED (int i = 0; i < 4; i++) power *= power;
    return multiply_add(size / power, splat(-0.5F), larger(splat(0), g));
}

INLINE floats times_sigmoid(floats x, floats of) { return x / (1.0F + exponential(-of)); }

INLINE floats activate(activation how, floats g, floats x) {
    switch (how.kind) {
    case ACTIVATION_SILU: return times_sigmoid(g, g) * x;
    /* (1 + tanh(y)) / 2 is sigmoid(2y). */
    case ACTIVATION_GELU: return times_sigmoid(g, 1.59576912F * (g + 0.044715F * g * g * g)) * x;
    case ACTIVATION_GELU_ERF: return exact_gelu(g) * x;
    case ACTIVATION_SIGMOID: return times_sigmoid(x, g);
    case ACTIVATION_IDENTITY: return g * x;
    case ACTIVATION_RELU_SQUARED: return larger(splat(0), g) * g * x;
    case ACTIVATION_CLAMPED:
    default:
        g = smaller(splat(how.limit), g);
        x = smaller(splat(how.limit), larger(splat(-how.limit), x));
        return times_sigmoid(g, g * how.slope) * (x + 1.0F);
    }
}

static void gate(activation how, const float *gates, const float *x, int64_t count, float *out) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store_floats(out + i,
                     activate(how, load_floats(gates + i), x ? load_floats(x + i) : splat(1)));
    int rest = (int)(count - i);
    if (rest)
        store_some(out + i,
                   activate(how, load_some(gates + i, rest), x ? load_some(x + i, rest) : splat(1)),
                   rest);
}

INLINE floats scaled(scale_op how, floats x) {
    x *= how.factor;
    if (how.cap == 0) return x;
    /* tanh(y) is 2 sigmoid(2y) - 1. */
    return times_sigmoid(splat(2 * how.cap), x * (2 / how.cap)) - how.cap;
}

static void scale_row(scale_op how, const float *x, int64_t count, float *out) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store_floats(out + i, scaled(how, load_floats(x + i)));
    int rest = (int)(count - i);
    if (rest) store_some(out + i, scaled(how, load_some(x + i, rest)), rest);
}

static float exponentiate(float *scores, int count, float *peak) {
    floats peaks = load_floats(scores);
    for (int i = LANES; i < count; i += LANES) peaks = larger(load_floats(scores + i), peaks);
    float largest = largest_lane(peaks);
    floats sums = {0};
    for (int i = 0; i < count; i += LANES) {
        floats weights = exponential(load_floats(scores + i) - largest);
        store_floats(scores + i, weights);
        sums += weights;
    }
    *peak = largest;
    return add_lanes(sums);
}

static void blend(float *out, float out_factor, const float *x, float x_factor, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store_floats(out + i, load_floats(out + i) * out_factor + load_floats(x + i) * x_factor);
    for (; i < count; i++) out[i] = out[i] * out_factor + x[i] * x_factor;
}

static void round_to_f16(const float *x, int count, uint16_t *out) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) store_f16(out + i, load_floats(x + i));
    for (; i < count; i++) out[i] = f16_from_float(x[i]);
}
