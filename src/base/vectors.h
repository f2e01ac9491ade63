/* What the command and the server do to an embedding that they have cut short. */
#pragma once

#include <math.h>

/* To unit length. A vector of zeros stays as it is. */
static inline void vector_normalise(float *values, int count) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (double)values[i] * values[i];
    double scale = squares > 0 ? 1 / sqrt(squares) : 0;
    for (int i = 0; i < count; i++) values[i] = (float)(values[i] * scale);
}
