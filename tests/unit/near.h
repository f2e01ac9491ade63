/* A comparison of floats that NaN and infinity fail. cmocka's own lets both pass. */
#pragma once

#include <math.h>

#define assert_near(actual, expected, bound)                     \
    do {                                                         \
        float near_actual = (float)(actual);                     \
        float near_expected = (float)(expected);                 \
        assert_true(isfinite(near_actual - near_expected));      \
        assert_float_equal(near_actual, near_expected, (bound)); \
    } while (0)
