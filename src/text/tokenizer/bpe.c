#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "text/utf8.h"

/* ---- The table of merges ---- */

/* A token that text may be encoded as. */
static lathe_token find_plain(const vocabulary *words, const char *spelling, size_t length) {
    lathe_token token = vocabulary_find(words, spelling, length);
    if (token == NO_TOKEN) return NO_TOKEN;
    token_kind kind = words->entries[token].kind;
    return kind == TOKEN_NORMAL || kind == TOKEN_ADDED ? token : NO_TOKEN;
}

lathe_status bpe_add_merge(bpe_model *model, const char *left, size_t left_length,
                           const char *right, size_t right_length, lathe_error *error) {
    const vocabulary *words = model->words;
    bpe_merge merge = {.left = vocabulary_find(words, left, left_length),
                       .right = vocabulary_find(words, right, right_length),
                       .result = NO_TOKEN,
                       .rank = (uint32_t)(model->merges.length / sizeof merge)};
    if (merge.left != NO_TOKEN && merge.right != NO_TOKEN) {
        char joined[2 * VOCABULARY_MAX_TOKEN_BYTES];
        memcpy(joined, left, left_length);
        memcpy(joined + left_length, right, right_length);
        merge.result = vocabulary_find(words, joined, left_length + right_length);
    }
    if (merge.result == NO_TOKEN)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "the merge \"%.*s %.*s\" needs a token that the vocabulary lacks",
                    (int)min64(left_length, 60), left, (int)min64(right_length, 60), right);
    if (words->entries[merge.result].kind != TOKEN_CONTROL)
        buffer_append(&model->merges, &merge, sizeof merge);
    return LATHE_OK;
}

lathe_status bpe_add_merge_line(bpe_model *model, const char *line, size_t length,
                                lathe_error *error) {
    const char *space = length > 1 ? memchr(line + 1, ' ', length - 1) : NULL;
    if (!space)
        return FAIL(error, LATHE_ERROR_FORMAT, "the merge \"%.*s\" is not two tokens",
                    (int)min64(length, 60), line);
    size_t left_length = (size_t)(space - line);
    return bpe_add_merge(model, line, left_length, space + 1, length - left_length - 1, error);
}

/* A float's bits, rearranged so that a higher score is a lower number. */
static uint32_t rank_of_score(float score) {
    float cost = 0.0f - score; /* also turns both zeros into the same one */
    uint32_t bits;
    memcpy(&bits, &cost, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

void bpe_add_scored_merges(bpe_model *model, const float *scores) {
    const vocabulary *words = model->words;
    for (lathe_token token = 0; token < words->count; token++) {
        if (words->entries[token].kind != TOKEN_NORMAL) continue;
        const char *spelling = vocabulary_spelling(words, token);
        size_t length = words->entries[token].spelling_length;
        bpe_merge merge = {.result = token, .rank = rank_of_score(scores[token])};
        for (size_t cut = 1; cut < length; cut++) {
            if (utf8_is_continuation(spelling[cut])) continue;
            merge.left = find_plain(words, spelling, cut);
            if (merge.left == NO_TOKEN) continue;
            merge.right = find_plain(words, spelling + cut, length - cut);
            if (merge.right != NO_TOKEN) buffer_append(&model->merges, &merge, sizeof merge);
        }
    }
}

static int compare_ranks(const void *a, const void *b) {
    const bpe_merge *first = a, *second = b;
    if (first->rank != second->rank) return first->rank < second->rank ? -1 : 1;
    if (first->result != second->result) return first->result < second->result ? -1 : 1;
    return (first->left > second->left) - (first->left < second->left);
}

bpe_merge *bpe_sorted_merges(const bpe_model *model, size_t *count) {
    const buffer *merges = &model->merges;
    bpe_merge *sorted = malloc(merges->length + sizeof *sorted);
    *count = sorted ? merges->length / sizeof *sorted : 0;
    if (!*count) return sorted;
    memcpy(sorted, merges->data, merges->length);
    qsort(sorted, *count, sizeof *sorted, compare_ranks);
    return sorted;
}

static const bpe_merge *merge_in_slot(const bpe_model *model, size_t slot) {
    uint32_t number = model->slots[slot];
    return number ? (const bpe_merge *)model->merges.data + (number - 1) : NULL;
}

/* The slot that holds the pair, or else the empty one where it belongs. */
static size_t find_slot(const bpe_model *model, lathe_token left, lathe_token right) {
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15u;
    uint64_t pair = (uint64_t)left * VOCABULARY_MAX_TOKENS + (uint64_t)right;
    size_t slot = (pair * golden_ratio >> 32) & model->slot_mask;
    for (;; slot = (slot + 1) & model->slot_mask) {
        const bpe_merge *merge = merge_in_slot(model, slot);
        if (!merge || (merge->left == left && merge->right == right)) return slot;
    }
}

static void index_single_symbols(bpe_model *model) {
    const vocabulary *words = model->words;
    char spelling[8];
    for (int character = 0; character < BPE_DIRECT_CHARACTERS; character++) {
        size_t length = (size_t)utf8proc_encode_char(character, (uint8_t *)spelling);
        model->character_tokens[character] = find_plain(words, spelling, length);
    }
    for (int byte = 0; byte < 256; byte++) {
        snprintf(spelling, sizeof spelling, "<0x%02X>", (unsigned)byte);
        lathe_token token = vocabulary_find_string(words, spelling);
        bool is_byte = token != NO_TOKEN && words->entries[token].kind == TOKEN_BYTE;
        model->byte_tokens[byte] = is_byte ? token : NO_TOKEN;
    }
}

lathe_status bpe_finish(bpe_model *model, lathe_error *error) {
    const bpe_merge *merges = (const bpe_merge *)model->merges.data;
    size_t count = model->merges.length / sizeof *merges;
    if (model->merges.failed || count > INT32_MAX) return FAIL_MEMORY(error);
    size_t slot_count = 4;
    while (slot_count < 2 * count) slot_count *= 2;
    model->slots = calloc(slot_count, sizeof *model->slots);
    if (!model->slots) return FAIL_MEMORY(error);
    model->slot_mask = slot_count - 1;
    for (size_t i = 0; i < count; i++)
        model->slots[find_slot(model, merges[i].left, merges[i].right)] = (uint32_t)i + 1;
    index_single_symbols(model);
    return LATHE_OK;
}

void bpe_free(bpe_model *model) {
    buffer_free(&model->merges);
    free(model->slots);
}

/* ---- Encoding a word ---- */

enum { BPE_WINDOW = 1024 }; /* letters that are merged at a time, if that gives the same */

/* The word is a linked list of these. One that has merged into its left neighbour has NO_TOKEN. */
typedef struct symbol {
    lathe_token token;
    int32_t previous, next; /* -1 at the ends */
    const bpe_merge *merge; /* with the next symbol, or NULL */
} symbol;

/* A binary min-heap of rank << 32 | position. An entry goes stale when its symbol changes. */
typedef struct candidate_heap {
    uint64_t *entries;
    size_t count;
} candidate_heap;

static void heap_push(candidate_heap *heap, uint64_t entry) {
    size_t at = heap->count++;
    for (; at > 0 && heap->entries[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap->entries[at] = heap->entries[(at - 1) / 2];
    heap->entries[at] = entry;
}

static uint64_t heap_pop(candidate_heap *heap) {
    uint64_t *entries = heap->entries;
    uint64_t best = entries[0], last = entries[--heap->count];
    size_t at = 0;
    for (size_t child = 1; child < heap->count; child = 2 * at + 1) {
        child += child + 1 < heap->count && entries[child + 1] < entries[child];
        if (last <= entries[child]) break;
        entries[at] = entries[child];
        at = child;
    }
    entries[at] = last;
    return best;
}

static void propose_merge(const bpe_model *model, symbol *symbols, int32_t at,
                          candidate_heap *heap) {
    symbol *left = &symbols[at];
    left->merge = NULL;
    if (left->next < 0) return;
    left->merge = merge_in_slot(model, find_slot(model, left->token, symbols[left->next].token));
    if (left->merge) heap_push(heap, (uint64_t)left->merge->rank << 32 | (uint32_t)at);
}

static void merge_symbols(const bpe_model *model, const lathe_token *letters, int32_t count,
                          symbol *symbols, candidate_heap *heap) {
    for (int32_t at = 0; at < count; at++)
        symbols[at] = (symbol){letters[at], at - 1, at + 1 < count ? at + 1 : -1, NULL};
    for (int32_t at = 0; at < count; at++) propose_merge(model, symbols, at, heap);
    while (heap->count > 0) {
        uint64_t best = heap_pop(heap);
        int32_t at = (int32_t)(best & INT32_MAX);
        symbol *left = &symbols[at];
        if (!left->merge || left->merge->rank != best >> 32) continue;
        symbol *right = &symbols[left->next];
        left->token = left->merge->result;
        left->next = right->next;
        *right = (symbol){.token = NO_TOKEN};
        if (left->next >= 0) symbols[left->next].previous = at;
        if (left->previous >= 0) propose_merge(model, symbols, left->previous, heap);
        propose_merge(model, symbols, at, heap);
    }
}

static bool has_byte_tokens(const bpe_model *model, const char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (model->byte_tokens[(uint8_t)bytes[i]] == NO_TOKEN) return false;
    return true;
}

/* Gives each character a token, or each of its bytes, and returns their number. */
static int32_t first_letters(const bpe_model *model, const char *word, size_t length,
                             lathe_token *letters) {
    int32_t count = 0;
    for (const char *at = word; at < word + length; at += utf8_length(*at)) {
        size_t size = utf8_length(*at);
        int32_t character = utf8_character(at);
        lathe_token token = character < BPE_DIRECT_CHARACTERS ? model->character_tokens[character]
                                                              : find_plain(model->words, at, size);
        if (token != NO_TOKEN) {
            letters[count++] = token;
        } else if (has_byte_tokens(model, at, size)) {
            for (size_t i = 0; i < size; i++) letters[count++] = model->byte_tokens[(uint8_t)at[i]];
        } else if (model->unknown != NO_TOKEN) {
            if (!model->fuse_unknown || count == 0 || letters[count - 1] != model->unknown)
                letters[count++] = model->unknown;
        }
    }
    return count;
}

static void *reserve(buffer *scratch, size_t bytes) {
    if (scratch->length < bytes) buffer_extend(scratch, bytes - scratch->length);
    return scratch->failed ? NULL : scratch->data;
}

/* A long word is merged in overlapping windows, so that the heap stays in the cache. Each window
 * starts on the last token that the one before gave for certain, which is clear of its end.
 *
 * Tokens are the word's if no merge would join two neighbours left to themselves. So the result
 * is exact when each window finds that first token again. Otherwise this returns false. */
static bool merge_in_windows(const bpe_model *model, const lathe_token *letters, int32_t count,
                             int32_t window, symbol *symbols, candidate_heap *heap,
                             buffer *tokens) {
    for (int32_t start = 0, first_end = 0;;) {
        int32_t size = (int32_t)min64(window, count - start), at = 0;
        merge_symbols(model, letters + start, size, symbols, heap);
        if (start > 0 && symbols->next != first_end) return false;
        bool is_last = start + size == count;
        int32_t certain = size - size / 8;
        for (; at >= 0; at = symbols[at].next) {
            int32_t next = symbols[at].next;
            if (!is_last && (next < 0 || symbols[next].next < 0 || symbols[next].next > certain))
                break;
            buffer_append(tokens, &symbols[at].token, sizeof(lathe_token));
        }
        if (is_last) return true;
        if (at == 0) return false;
        start += at;
        first_end = symbols[at].next - at;
    }
}

lathe_status bpe_encode(const bpe_model *model, const char *word, size_t length,
                        bpe_scratch *scratch, buffer *tokens, lathe_error *error) {
    lathe_token whole = model->ignore_merges ? find_plain(model->words, word, length) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        buffer_append(tokens, &whole, sizeof whole);
        return LATHE_OK;
    }
    if (length == 0) return LATHE_OK;
    if (length > INT32_MAX) return FAIL_MEMORY(error);
    lathe_token *letters = reserve(&scratch->letters, length * sizeof *letters);
    if (!letters) return FAIL_MEMORY(error);
    int32_t count = first_letters(model, word, length, letters);
    size_t tokens_before = tokens->length;
    for (int64_t window = BPE_WINDOW; count > 0; window *= 8) {
        size_t size = (size_t)min64(window, count);
        symbol *symbols = reserve(&scratch->symbols, size * sizeof *symbols);
        /* Each merge takes one candidate and proposes at most two. */
        candidate_heap heap = {reserve(&scratch->candidates, 2 * size * sizeof *heap.entries), 0};
        if (!symbols || !heap.entries) return FAIL_MEMORY(error);
        if (merge_in_windows(model, letters, count, (int32_t)size, symbols, &heap, tokens)) break;
        buffer_truncate(tokens, tokens_before);
    }
    return LATHE_OK;
}

void bpe_scratch_free(bpe_scratch *scratch) {
    buffer_free(&scratch->letters);
    buffer_free(&scratch->symbols);
    buffer_free(&scratch->candidates);
}
