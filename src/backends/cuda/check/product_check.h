/* The part of the self-check that is for matrix products. A small model would reach few of their
 * kernels, so each kernel is run by itself, on each type of weight that the real model has. */
#pragma once

#include <stdatomic.h>

#include "lathe.h"
#include "plan/plan.h"

/* A type that has passed is not checked again. */
lathe_status product_check_run(const plan *p, atomic_bool passed[TYPE_COUNT], lathe_error *error);
