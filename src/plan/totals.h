/* How much of a plan's matrices there is, as their file holds them. */
#pragma once

#include "plan/plan.h"

typedef struct weight_total {
    uint64_t values, bytes;
} weight_total;

typedef struct plan_totals {
    weight_total all; /* a tied table counts once */
    weight_total
        multiplied;    /* for one token, which looks tables up and reads only its own experts */
    weight_total idle; /* the experts that one token leaves unread */
} plan_totals;

plan_totals plan_totals_of(const plan *p);
