/* Makes allocations fail, one in each run of a task. The linker sends lathe's calls here (see
 * mk/fuzz.mk): those of malloc and its kin, and those of other libraries' functions that allocate.
 * What such a function allocates inside itself is not reached. */
#pragma once

#include <stdbool.h>

/* Allocations are known by their call stack, and their rank among a run's from that stack. Only the
 * first `most_ranks` are failed. Forgets which have been. */
void failures_reset(int most_ranks);
/* The next allocation that has not yet been failed will fail, on whichever thread. */
void failures_arm(void);
/* Whether one did. */
bool failures_disarm(void);
/* Its call stack, to standard error. */
void failures_print_last(void);
