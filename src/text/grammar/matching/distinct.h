/* Lists of distinct items. The chart refuses a repeated item at its end, which may be too late: so
 * a token is allowed only if the item can still turn out unlike the earlier ones. */
#pragma once

#include "text/grammar/matching/chart.h"
#include "text/grammar/token_index.h"

/* `set` is the chart's latest, here and below. */
bool distinct_can_go_on(chart *c, thread_set set);
/* Writes a mask of the tokens that a repetition could rule out. */
void distinct_find_suspects(const token_index *tokens, chart *c, thread_set set,
                            uint32_t *suspects);
