/* LoRA adapters on the GPU. A task that one of the step's adapters touches leaves its products as
 * floats, to which the adapters are added. Every other task keeps its usual kernels. */
#pragma once

#include "backends/cuda/resident.h"

/* As backend.upload_adapter. The first also makes the room that adapted steps work in. */
lathe_status adapters_upload(resident_plan *r, adapter *a, memory_source *memory,
                             lathe_error *error);
void adapters_release(adapter *a);

/* Whether the step has an adapter for one of the task's matrices. */
bool adapters_touch(const resident_plan *r, const step *s, const task *t);
/* After the task's product, which must not have written an operand. */
void adapters_add_to_linears(resident_plan *r, const step *s, const task *t);
/* In place of feed_forward_queue, with the same condition on `narrow`. */
void adapters_feed_forward(resident_plan *r, const step *s, const task *t, feed_forward *f,
                           cuda_operand input);
