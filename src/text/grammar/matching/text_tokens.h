/* What each token does to a thread of a text rule. Finding that out means a walk over much of the
 * vocabulary, but the result does not depend on the rest of the grammar, so it is stored: every
 * string of every schema shares one. */
#pragma once

#include "text/grammar/cache.h"
#include "text/grammar/matching/chart.h"

typedef struct text_tokens {
    stored shared;
    /* Tokens that may end the text and go on into what follows it. Most are in `tails`, by their
     * bytes after the end; a large subtree of `trie` is only listed, by its root. */
    token_trie tails;
    const token_trie *trie;
    buffer branches;   /* uint32_t */
    uint32_t inside[]; /* [mask_words]: the tokens that the text takes whole */
} text_tokens;

/* `follow` has the bytes that may come after the text. A walk, if one is needed, is charged to
 * `payer`. The caller releases `shared`. NULL if out of memory. */
text_tokens *text_tokens_find(const grammar *compiled, const text_rule *text, text_cursor at,
                              const byte_set *follow, chart *payer);
