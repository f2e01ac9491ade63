#include "text/grammar/matching/distinct.h"

#include <string.h>

/* How far an item may have to follow an earlier one before it can differ. */
enum { MAX_LOOK_AHEAD = 4096 };

/* White space before an item is optional or fixed, so more of it opens no new way. */
static byte_set without_needless_space(byte_set bytes) {
    const uint64_t spaces = 1ULL << ' ' | 1ULL << '\t' | 1ULL << '\n' | 1ULL << '\r';
    byte_set others = bytes;
    others.bits[0] &= ~spaces;
    return byte_set_count(&others) > 0 ? others : bytes;
}

static bool can_differ(chart *c, thread_set set, int depth) {
    if (set.may_end || !chart_may_repeat(c)) return thread_set_is_live(set);
    c->is_overwhelmed |= depth > MAX_LOOK_AHEAD;
    chart_spend(c, 16 * (int64_t)set.count);
    byte_set bytes = chart_next_bytes(c, set);
    if (chart_is_before_item(c)) bytes = without_needless_space(bytes);
    chart_mark mark = chart_here(c);
    bool is_found = false;
    for (int byte = byte_set_next(&bytes, 0); byte < 256 && !is_found && !c->is_overwhelmed;
         byte = byte_set_next(&bytes, byte + 1)) {
        is_found = can_differ(c, chart_take_byte(c, set, (uint8_t)byte), depth + 1);
        chart_go_back(c, mark);
    }
    return is_found;
}

bool distinct_can_go_on(chart *c, thread_set set) { return can_differ(c, set, 0); }

/* Marks the tokens beneath `node` that follow an earlier item to their end or its own. */
static void mark_followers(chart *c, const token_trie *trie, uint32_t node, thread_set set,
                           uint32_t *suspects) {
    const trie_node *nodes = trie->nodes;
    bool is_whole;
    byte_set bytes = chart_repeating_bytes(c, &is_whole);
    if (is_whole) {
        for (uint32_t i = nodes[node].first_token; i < nodes[nodes[node].end].first_token; i++)
            mask_allow(suspects, trie->tokens[i]);
        return;
    }
    chart_mark mark = chart_here(c);
    for (uint32_t child = node + 1; child < nodes[node].end; child = nodes[child].end) {
        if (!byte_set_has(&bytes, nodes[child].byte) || c->is_overwhelmed) continue;
        token_trie_allow(trie, child, suspects);
        thread_set next = chart_take_byte(c, set, nodes[child].byte);
        mark_followers(c, trie, child, next, suspects);
        chart_go_back(c, mark);
    }
}

void distinct_find_suspects(const token_index *tokens, chart *c, thread_set set,
                            uint32_t *suspects) {
    memcpy(suspects, tokens->with_commas, tokens->mask_words * sizeof *suspects);
    if (chart_may_repeat(c)) mark_followers(c, &tokens->all, 0, set, suspects);
}
