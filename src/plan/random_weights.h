/* The numbers inside a random plan, which owns them. */
#pragma once

#include "plan/builder.h"
#include "plan/random_plan.h"

typedef struct random_maker {
    const random_shape *shape;
    plan_builder builder;
    uint64_t state;
    int32_t matrices; /* that have taken one of the shape's types */
} random_maker;

float random_between(random_maker *m, float low, float high);
/* NULL if the builder has failed. */
float *random_vector(random_maker *m, int64_t length, float low, float high);
/* Its rows follow one another, and a typical value is of this `size`. */
weight random_matrix(random_maker *m, block_type type, int64_t rows, int64_t columns, float size);
/* A copy of such a matrix in the layout that the shape asks for. */
weight random_laid_out(random_maker *m, weight w);
