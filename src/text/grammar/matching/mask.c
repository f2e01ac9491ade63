#include "text/grammar/matching/mask.h"

#include <string.h>

#include "text/grammar/matching/text_tokens.h"

/* Beneath a node this large, listing the bytes that may come beats trying each child. */
enum { NODES_WORTH_A_LIST = 256 };

typedef struct trie_walk {
    chart *chart;
    const token_trie *trie;
    uint32_t *allowed;
} trie_walk;

/* Each thread of text has to try every byte. */
static byte_set next_bytes(chart *c, thread_set set) {
    enum { WORK_FOR_TEXT = 64 };
    for (uint32_t i = 0; i < set.count; i++)
        if (c->grammar->rules[chart_threads(c, set)[i].rule].kind == RULE_TEXT)
            chart_spend(c, WORK_FOR_TEXT);
    return chart_next_bytes(c, set);
}

static void walk_beneath(const trie_walk *walk, uint32_t node, thread_set set);

/* Takes the node's own byte first. */
static void walk_into(const trie_walk *walk, uint32_t node, thread_set set) {
    if (walk->chart->is_overwhelmed) return;
    chart_mark mark = chart_here(walk->chart);
    thread_set next = chart_take_byte(walk->chart, set, walk->trie->nodes[node].byte);
    if (thread_set_is_live(next)) token_trie_allow(walk->trie, node, walk->allowed);
    walk_beneath(walk, node, next);
    chart_go_back(walk->chart, mark);
}

static void walk_beneath(const trie_walk *walk, uint32_t node, thread_set set) {
    if (set.count == 0 || walk->chart->is_overwhelmed) return;
    const trie_node *nodes = walk->trie->nodes;
    uint32_t end = nodes[node].end;
    byte_set bytes = {{UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}};
    if (end - node >= NODES_WORTH_A_LIST) bytes = next_bytes(walk->chart, set);
    for (uint32_t child = node + 1; child < end; child = nodes[child].end)
        if (byte_set_has(&bytes, nodes[child].byte)) walk_into(walk, child, set);
}

static void add_mask(uint32_t *restrict sum, const uint32_t *restrict added, size_t words) {
    size_t i = 0;
    for (; i + 4 <= words; i += 4) /* in fours, which compilers vectorise even at -O2 */
        for (size_t j = 0; j < 4; j++) sum[i + j] |= added[i + j];
    for (; i < words; i++) sum[i] |= added[i];
}

static bool add_text_thread(const grammar *compiled, chart *c, item thread, uint32_t *allowed) {
    thread_set after = chart_after_call(c, thread.call);
    byte_set follow = next_bytes(c, after);
    text_tokens *found = text_tokens_find(compiled, &compiled->rules.rules[thread.rule].text,
                                          thread.text, &follow, c);
    if (!found) return false;
    add_mask(allowed, found->inside, compiled->tokens->mask_words);
    walk_beneath(&(trie_walk){c, &found->tails, allowed}, 0, after);
    const uint32_t *branches = (const uint32_t *)found->branches.data;
    for (size_t i = 0; i < found->branches.length / sizeof *branches; i++)
        walk_into(&(trie_walk){c, found->trie, allowed}, branches[i], after);
    stored_release(&found->shared);
    return true;
}

/* Judges the tokens that open with a space again, by the rest of their bytes. */
static void drop_leading_space(const trie_walk *walk, thread_set set) {
    const token_trie *trie = walk->trie;
    uint32_t space = token_trie_child(trie, 0, ' ');
    if (space == 0) return;
    uint32_t end = trie->nodes[trie->nodes[space].end].first_token;
    for (uint32_t i = trie->nodes[space].first_token; i < end; i++)
        mask_forbid(walk->allowed, trie->tokens[i]);
    token_trie_allow(trie, space, walk->allowed);
    walk_beneath(walk, space, set);
}

bool mask_fill(const grammar *compiled, chart *c, thread_set set, bool drops_space,
               uint32_t *allowed) {
    const token_index *tokens = compiled->tokens;
    if (set.may_end)
        memcpy(allowed, tokens->stops, tokens->mask_words * sizeof *allowed);
    else
        memset(allowed, 0, tokens->mask_words * sizeof *allowed);

    chart_mark mark = chart_here(c);
    bool has_memory = true;
    c->checks_repeats = false; /* a thread of text skips over bytes */
    for (uint32_t i = 0; i < set.count && has_memory && !c->is_overwhelmed; i++) {
        item thread = chart_threads(c, set)[i];
        if (compiled->rules.rules[thread.rule].kind != RULE_TEXT) continue;
        chart_spend(c, (int64_t)tokens->mask_words);
        has_memory = add_text_thread(compiled, c, thread, allowed);
        chart_go_back(c, mark);
    }
    trie_walk walk = {c, &tokens->all, allowed};
    walk_beneath(&walk, 0, chart_word_threads(c, set));
    if (drops_space) drop_leading_space(&walk, set);
    chart_go_back(c, mark);
    c->checks_repeats = compiled->rules.has_distinct_lists;
    return has_memory && !chart_is_out_of_memory(c);
}
