/* Starting on the next step while the host is still busy with this one's results.
 *
 * The next step is foreseen as the same sequences one position on, each fed its sample, which stays
 * on the device. Only its opening ops are started. They keep the GPU busy until the step is asked
 * for, and write only a position that nothing has filled, so there is never anything to undo. The
 * later layers must wait in any case: MLX copies a cache that a kernel in flight still reads.
 *
 * All are called inside mx_enter. */
#pragma once

#include "backends/mlx/runner.h"

/* In place of forward_release, once the running step's sampling has been started. */
void run_ahead_begin(runner *r, const mx_array *samples);
/* Whether `s` is the step that was begun. If not, that one is dropped. */
bool run_ahead_claim(runner *r, const step *s);
void run_ahead_drop(runner *r);
