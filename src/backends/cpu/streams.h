/* Work on rows that hold several residual streams. */
#pragma once

#include "backends/cpu/workspace.h"

/* Each of `inputs` is [rows][its width], or NULL if the op has no such input. */
void streams_run(const workspace *w, const streams_op *streams, const float *const inputs[3],
                 int rows, float *out);
