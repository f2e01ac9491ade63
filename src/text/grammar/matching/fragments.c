#include "text/grammar/matching/fragments.h"

#include <stdlib.h>
#include <string.h>

#include "text/tokenizer/private.h"

/* ---- Listing how the text may go on ---- */

/* Past the first of these, a vocabulary has few tokens. Past the second there are so many words
 * that most short tokens begin one. */
enum { MAX_LITERAL_BYTES = 48, MAX_LISTED_BYTES = 1 << 15 };

typedef struct listing {
    chart *chart;
    buffer *literals; /* each ends with a NUL */
    int bytes_left;
    char path[MAX_LITERAL_BYTES + 4];
} listing;

static bool is_in_word(char byte) {
    return (uint8_t)byte >= 0x80 || (byte >= '0' && byte <= '9') ||
           ((byte | 32) >= 'a' && (byte | 32) <= 'z');
}

/* Whether what follows is too far off to change the first token. Tokens seldom run from a word into
 * the next; one that does is longer than the literal, so is never judged. */
static bool is_far_enough(const char *path, size_t length, bool has_forked, bool forks) {
    if (length < 2 || (uint8_t)path[length - 1] >= 0xC0) return false;
    char last = path[length - 1], before = path[length - 2];
    if (last == ' ' && before != ' ') return true;
    if (is_in_word(last)) return false;
    return is_in_word(before) ? has_forked : forks;
}

/* Beside free text, punctuation is how a model ends that text, and all ways to do so must stay. */
static byte_set without_punctuation(byte_set bytes) {
    const uint64_t space_and_digits = 1ULL << ' ' | 0x3FFULL << '0', letters = 0x07FFFFFE07FFFFFE;
    bytes.bits[0] &= space_and_digits;
    bytes.bits[1] &= letters;
    return bytes;
}

static void list_from(listing *l, thread_set set, size_t length, bool has_forked) {
    literal_bytes next = chart_literal_bytes(l->chart, set);
    if (next.is_open) next.bytes = without_punctuation(next.bytes);
    bool may_stop = next.is_open || set.may_end, forks = may_stop + byte_set_count(&next.bytes) > 1;
    int first = byte_set_next(&next.bytes, 0);
    bool is_in_character = first >= 0x80 && first < 0xC0;
    bool is_over = length == sizeof l->path ||
                   (!is_in_character && (length >= MAX_LITERAL_BYTES ||
                                         is_far_enough(l->path, length, has_forked, forks)));
    if (length > 0 && (may_stop || is_over)) {
        buffer_append(l->literals, l->path, length);
        buffer_append(l->literals, "", 1);
    }
    if (is_over) return;
    chart_mark mark = chart_here(l->chart);
    for (int byte = first; byte < 256; byte = byte_set_next(&next.bytes, byte + 1)) {
        if (--l->bytes_left < 0 || l->chart->is_overwhelmed) return;
        l->path[length] = (char)byte;
        thread_set after = chart_take_byte(l->chart, set, (uint8_t)byte);
        if (thread_set_is_live(after)) list_from(l, after, length + 1, has_forked || forks);
        chart_go_back(l->chart, mark);
    }
}

/* ---- Judging the tokens that begin those literals ---- */

/* What the cache keeps for a list of literals. */
typedef struct verdict {
    stored shared;
    buffer firsts, fragments; /* lathe_token */
} verdict;

typedef struct trial {
    const token_index *tokens;
    uint32_t *cleared; /* [mask_words]: tokens that some literal's split has room for */
    buffer split, suspects, firsts;
} trial;

static size_t count_tokens(const buffer *list) { return list->length / sizeof(lathe_token); }
static lathe_token token_at(const buffer *list, size_t i) {
    return ((const lathe_token *)list->data)[i];
}

/* Marks where the tokenizer's own tokens end. False if they do not spell the literal: it has half a
 * character, say, or a normaliser rewrites it. */
static bool find_ends(trial *t, span literal, bool *is_end) {
    buffer_truncate(&t->split, 0);
    text_piece piece = {.text = literal.bytes, .length = literal.length};
    lathe_status status =
        tokenizer_encode(t->tokens->tokenizer, piece, TOKENIZE_CONTINUATION, &t->split, NULL);
    t->split.failed |= status == LATHE_ERROR_MEMORY;
    if (status != LATHE_OK || t->split.failed) return false;
    size_t at = 0;
    for (size_t i = 0; i < count_tokens(&t->split); i++) {
        char room[SPECIAL_BYTES];
        span text = token_index_bytes(t->tokens, token_at(&t->split, i), room);
        if (text.length == 0 || text.length > literal.length - at ||
            memcmp(text.bytes, literal.bytes + at, text.length) != 0)
            return false;
        at += text.length;
        is_end[at] = true;
    }
    return at == literal.length;
}

static void try_literal(trial *t, span literal) {
    bool is_end[sizeof(listing){0}.path + 1] = {0};
    bool is_split = find_ends(t, literal, is_end), is_past_first = false;
    lathe_token first = is_split ? token_at(&t->split, 0) : NO_TOKEN;
    if (is_split && !mask_has(t->cleared, first)) buffer_append(&t->firsts, &first, sizeof first);
    const token_trie *trie = &t->tokens->all;
    uint32_t node = 0;
    for (size_t length = 1; length <= literal.length; length++) {
        node = token_trie_child(trie, node, (uint8_t)literal.bytes[length - 1]);
        if (node == 0) return;
        for (uint32_t i = trie->nodes[node].first_token; i < trie->nodes[node + 1].first_token;
             i++) {
            lathe_token token = trie->tokens[i];
            if (!is_split || token == first || (is_past_first && is_end[length]))
                mask_allow(t->cleared, token);
            else
                buffer_append(&t->suspects, &token, sizeof token);
        }
        is_past_first |= is_end[length];
    }
}

static void destroy_verdict(stored *object) {
    verdict *v = (verdict *)object;
    buffer_free(&v->firsts);
    buffer_free(&v->fragments);
    free(v);
}

/* NULL if out of memory. */
static verdict *judge(const token_index *tokens, span literals) {
    verdict *v = calloc(1, sizeof *v);
    trial t = {.tokens = tokens, .cleared = calloc(tokens->mask_words, sizeof *t.cleared)};
    if (!v || !t.cleared) {
        free(v);
        free(t.cleared);
        return NULL;
    }
    for (const char *at = literals.bytes; at < literals.bytes + literals.length;
         at += strlen(at) + 1)
        try_literal(&t, span_of(at));
    for (size_t i = 0; i < count_tokens(&t.suspects); i++) {
        lathe_token token = token_at(&t.suspects, i);
        if (!mask_has(t.cleared, token)) buffer_append(&v->fragments, &token, sizeof token);
        mask_allow(t.cleared, token); /* so that it is listed once */
    }
    v->firsts = t.firsts;
    v->shared.destroy = destroy_verdict;
    v->shared.bytes = sizeof *v + v->firsts.capacity + v->fragments.capacity;
    bool failed = t.split.failed || t.suspects.failed || v->firsts.failed || v->fragments.failed;
    free(t.cleared);
    buffer_free(&t.split);
    buffer_free(&t.suspects);
    if (!failed) return v;
    destroy_verdict(&v->shared);
    return NULL;
}

static void apply(const verdict *v, uint32_t *allowed) {
    /* Where the caller has banned a literal's own token, its fragments are the only way left. */
    for (size_t i = 0; i < count_tokens(&v->firsts); i++)
        if (!mask_has(allowed, token_at(&v->firsts, i))) return;
    for (size_t i = 0; i < count_tokens(&v->fragments); i++)
        mask_forbid(allowed, token_at(&v->fragments, i));
}

bool fragments_drop(const grammar *compiled, chart *c, thread_set set, bool drops_space,
                    buffer *scratch, uint32_t *allowed) {
    static const char TAG[] = "literals";
    buffer_truncate(scratch, 0);
    buffer_append(scratch, TAG, sizeof TAG);
    listing l = {c, scratch, MAX_LISTED_BYTES, " "};
    if (drops_space) list_from(&l, set, 1, false);
    /* A token that opens with a space has just been judged by the rest of its bytes. */
    literal_bytes next = drops_space ? chart_literal_bytes(c, set) : (literal_bytes){0};
    if (!byte_set_has(&next.bytes, ' ')) list_from(&l, set, 0, false);
    if (scratch->failed || chart_is_out_of_memory(c)) return false;
    if (scratch->length == sizeof TAG || l.bytes_left < 0 || c->is_overwhelmed) return true;

    span key = {scratch->data, scratch->length};
    verdict *v = (verdict *)lru_find(compiled->lru, key);
    if (!v) {
        v = judge(compiled->tokens, (span){key.bytes + sizeof TAG, key.length - sizeof TAG});
        if (!v) return false;
        lru_add(compiled->lru, key, &v->shared);
    }
    apply(v, allowed);
    stored_release(&v->shared);
    return true;
}
