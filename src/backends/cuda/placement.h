/* Which ops stay on the host when a model is larger than the GPU.
 *
 * They leave the GPU in the order of what that costs a token: tables, of which it reads one row;
 * then experts, of which it reads a few; then whole layers. The output head always stays. */
#pragma once

#include "plan/backend.h"

/* Cuts the counts down to what the plan has. */
placement placement_within(const plan *p, placement wanted);
/* Moves a little more to the host. False, changing nothing, if that would leave no layer. */
bool placement_advance(const plan *p, placement *current);
void placement_mark(const plan *p, placement chosen, bool *on_host /* [op_count] */);

/* The linear op that multiplies by an embedding table; -1 if there is none. */
value_id placement_tied_head(const plan *p, const weight *table);
