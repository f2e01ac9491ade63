/* Holding literal text to the tokenizer's own split.
 *
 * A model knows "negative" as one token. Offered "n" too, it may take that as the start of some
 * other word, and must then finish this one. So a token is a fragment, and is not offered, if it
 * stops inside one of the tokenizer's tokens in every text that can follow. No text is lost by
 * that: the first token of its own split is never a fragment. */
#pragma once

#include "text/grammar/cache.h"
#include "text/grammar/matching/chart.h"

/* Clears the fragments in `allowed`, and leaves the chart as it was. `scratch` is kept from call to
 * call. False if out of memory. */
bool fragments_drop(const grammar *compiled, chart *c, thread_set set, bool drops_space,
                    buffer *scratch, uint32_t *allowed);
