#include "text/grammar/matching/text_tokens.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"

enum { MAX_NODES_IN_TAILS = 64, MIXED_FATES = -1 };

typedef struct survey {
    const token_index *tokens;
    const text_rule *text;
    const byte_set *follow;
    text_tokens *found;
    buffer tails; /* spelled_token */
    int64_t nodes_tried;
} survey;

/* The text may end just before `node`, after `depth` bytes. */
static void note_exit(survey *s, uint32_t node, size_t depth) {
    const token_trie *trie = s->found->trie;
    uint32_t end = trie->nodes[node].end;
    if (end - node > MAX_NODES_IN_TAILS) {
        buffer_append(&s->found->branches, &node, sizeof node);
        return;
    }
    for (uint32_t i = trie->nodes[node].first_token; i < trie->nodes[end].first_token; i++) {
        span whole = token_index_text(s->tokens, trie->tokens[i]);
        spelled_token tail =
            token_spelled((span){whole.bytes + depth, whole.length - depth}, trie->tokens[i]);
        buffer_append(&s->tails, &tail, sizeof tail);
    }
}

static void walk(survey *s, uint32_t node, text_cursor at, size_t depth) {
    const token_trie *trie = s->found->trie;
    const trie_node *nodes = trie->nodes;
    /* An end before the first byte is not ours to note: the chart has threads for what follows. */
    bool may_end = depth > 0 && text_is_complete(s->text, at);
    for (uint32_t child = node + 1, end = nodes[node].end; child < end; child = nodes[child].end) {
        uint8_t byte = nodes[child].byte;
        s->nodes_tried++;
        if (may_end && byte_set_has(s->follow, byte)) note_exit(s, child, depth);
        text_cursor next = at;
        if (!text_take_byte(s->text, &next, byte)) continue;
        token_trie_allow(trie, child, s->found->inside);
        if (nodes[child].end > child + 1) walk(s, child, next, depth + 1);
    }
}

static bool has_plain_byte(const byte_set *bytes) {
    for (int byte = 0; byte < SPECIAL_MARK; byte++)
        if (character_is_plain(byte) && byte_set_has(bytes, (uint8_t)byte)) return true;
    return false;
}

/* The length up to which every plain token is taken, if no longer one is; or else MIXED_FATES. */
static int plain_characters_taken(const text_rule *text, text_cursor at) {
    const automaton *language = text->language;
    if (at.phase != 0) return MIXED_FATES;
    if (language->takes_any_plain[at.state] && text_has_room(text, at, PLAIN_MAX_CHARACTERS))
        return PLAIN_MAX_CHARACTERS;
    for (int taken = 0; taken < PLAIN_MAX_CHARACTERS; taken++) {
        if (language->after_plain[at.state] == STATE_MIXED) return MIXED_FATES;
        if (!text_take_character(text, &at, ' ')) return taken;
    }
    return PLAIN_MAX_CHARACTERS;
}

static void destroy(stored *object) {
    text_tokens *found = (text_tokens *)object;
    token_trie_free(&found->tails);
    buffer_free(&found->branches);
    free(found);
}

/* Where a bound on length only cuts off the longer plain tokens, they are those of the same text
 * with no bound. False if that is not so, or if out of memory. */
static bool cut_from_unbounded(const grammar *compiled, const text_rule *text, text_cursor at,
                               const byte_set *follow, chart *payer, uint32_t *inside) {
    if (at.phase != 0 || text_has_room(text, at, compiled->tokens->longest)) return false;
    if (text->language->farthest > 0 && !text_has_room(text, at, PLAIN_MAX_CHARACTERS))
        return false;
    text_rule unbounded = *text;
    unbounded.length.max = UNLIMITED;
    text_cursor same = {.state = at.state, .count = (int32_t)min64(at.count, text->length.min)};
    text_tokens *whole = text_tokens_find(compiled, &unbounded, same, follow, payer);
    if (!whole) return false;
    size_t words = compiled->tokens->mask_words;
    const uint32_t *fitting =
        compiled->tokens->plain + min64(text->length.max - at.count, PLAIN_MAX_CHARACTERS) * words;
    for (size_t i = 0; i < words; i++) inside[i] = whole->inside[i] & fitting[i];
    stored_release(&whole->shared);
    return true;
}

/* Fills in the plain tokens, which are most of them, if that needs no walk. */
static bool settle_plain_tokens(const grammar *compiled, const text_rule *text, text_cursor at,
                                const byte_set *follow, chart *payer, uint32_t *inside) {
    if (has_plain_byte(follow)) return false;
    int taken = plain_characters_taken(text, at);
    if (taken == MIXED_FATES) return cut_from_unbounded(compiled, text, at, follow, payer, inside);
    size_t words = compiled->tokens->mask_words;
    memcpy(inside, compiled->tokens->plain + taken * words, words * sizeof *inside);
    return true;
}

static text_tokens *make(const grammar *compiled, const text_rule *text, text_cursor at,
                         const byte_set *follow, chart *payer) {
    const token_index *tokens = compiled->tokens;
    size_t mask_bytes = tokens->mask_words * sizeof(uint32_t);
    text_tokens *found = calloc(1, sizeof *found + mask_bytes);
    if (!found) return NULL;
    bool is_plain_settled = settle_plain_tokens(compiled, text, at, follow, payer, found->inside);
    found->trie = is_plain_settled ? &tokens->not_plain : &tokens->all;

    survey s = {.tokens = tokens, .text = text, .follow = follow, .found = found};
    walk(&s, 0, at, 0);
    /* At a discount, since later masks share the result. */
    chart_spend(payer, s.nodes_tried / 4 + 4 * (int64_t)(s.tails.length / sizeof(spelled_token)));
    bool is_whole = !s.tails.failed && !found->branches.failed &&
                    token_trie_build(&found->tails, (spelled_token *)s.tails.data,
                                     s.tails.length / sizeof(spelled_token));
    buffer_free(&s.tails);
    if (!is_whole) {
        destroy(&found->shared);
        return NULL;
    }
    found->shared.destroy = destroy;
    found->shared.bytes =
        sizeof *found + mask_bytes + found->branches.capacity + token_trie_bytes(&found->tails);
    return found;
}

/* All that a token's fate depends on. It has no padding. */
typedef struct text_key {
    char tag[8];
    uint64_t language[2];
    byte_set follow;
    text_cursor at;     /* with no count */
    int32_t owed, room; /* the characters that must still come, and that may */
    uint32_t escaping;
} text_key;

text_tokens *text_tokens_find(const grammar *compiled, const text_rule *text, text_cursor at,
                              const byte_set *follow, chart *payer) {
    const automaton *language = text->language;
    int32_t longest = compiled->tokens->longest;
    text_key key = {
        .tag = "text",
        .language = {language->digest[0], language->digest[1]},
        .follow = *follow,
        .at = {.state = at.state, .phase = at.phase, .left = at.left, .partial = at.partial},
        .owed = (int32_t)max64(text->length.min - at.count, 0),
        .room = text_has_room(text, at, longest) ? UNLIMITED : text->length.max - at.count,
        .escaping = text->escaping,
    };
    /* With one live state, a debt that no token can pay is like any other. */
    if (language->state_count == STATE_START + 1 && key.owed > longest) key.owed = longest;

    span bytes = {(const char *)&key, sizeof key};
    text_tokens *found = (text_tokens *)lru_find(compiled->lru, bytes);
    if (found) return found;
    found = make(compiled, text, at, follow, payer);
    if (found) lru_add(compiled->lru, bytes, &found->shared);
    return found;
}
