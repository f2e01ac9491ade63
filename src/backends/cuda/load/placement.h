/* Which ops stay on the host: any that the GPU lacks, and more if the model is larger than the GPU.
 *
 * Those leave the GPU in the order of what that costs a token: tables, of which it reads one row;
 * then experts, of which it reads a few; then whole layers. The output head always stays. */
#pragma once

#include "plan/backend.h"

/* Cuts the counts down to what the plan has. */
placement placement_within(const plan *p, placement wanted);
/* Moves a little more to the host. False, changing nothing, if that would leave no layer. */
bool placement_advance(const plan *p, placement *current);
void placement_mark(const plan *p, placement chosen, bool *on_host /* [op_count] */);
/* For steps in which the conveyor brings the host's matrices to the GPU: the last of them, up to
 * `bytes`. The host keeps its tables, the ops that remember and those that the GPU lacks. False if
 * it brings none. */
bool placement_mark_conveyed(const plan *p, const bool *usual, int64_t bytes, bool *on_host);

/* Of the matrices that it multiplies by. */
uint64_t placement_op_bytes(const op *o);
/* The linear op that multiplies by an embedding table; -1 if there is none. */
value_id placement_tied_head(const plan *p, const weight *table);
