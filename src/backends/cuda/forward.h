/* Running a step's tasks. */
#pragma once

#include "backends/cuda/resident.h"

/* Moves to the cut that the step will use, and puts the rows that it brings in place. This comes
 * before any graph, as they may lie anywhere. */
void forward_bring_rows(resident_plan *r, const step *s, plan_cut *cut);
/* Queues a run of the GPU's tasks, for the step in r->packet. If `s` has a trace, this waits for
 * the device at each value, and so cannot be recorded. */
lathe_status forward_queue(resident_plan *r, const step *s, int32_t first, int32_t end,
                           lathe_error *error);

/* Fetches the task's inputs, runs it, and queues the upload of what the GPU reads of it. */
lathe_status forward_run_on_host(resident_plan *r, const step *s, const task *t,
                                 lathe_error *error);

/* Queues sampling as the packet's requests say, and the download of all that the step asked for.
 * `results` is pinned. */
void forward_queue_outputs(resident_plan *r, const step *s, cuda_result *results);
