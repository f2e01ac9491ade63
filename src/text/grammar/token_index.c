#include "text/grammar/token_index.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "text/tokenizer/private.h"
#include "text/utf8.h"

static bool is_special(const token_index *index, lathe_token token) {
    const token_entry *entry = &index->tokenizer->words.entries[token];
    return entry->kind == TOKEN_CONTROL || entry->is_stop;
}

span token_index_text(const token_index *index, lathe_token token) {
    span text;
    text.bytes = lathe_token_bytes(index->tokenizer, token, &text.length);
    return text;
}

span token_index_bytes(const token_index *index, lathe_token token, char room[SPECIAL_BYTES]) {
    if (token >= index->token_count || !vocabulary_has(&index->tokenizer->words, token))
        return (span){"", 0};
    if (is_special(index, token)) {
        room[0] = (char)SPECIAL_MARK;
        for (int i = 1; i < SPECIAL_BYTES; i++)
            room[i] = (char)(token >> 8 * (SPECIAL_BYTES - 1 - i));
        return (span){room, SPECIAL_BYTES};
    }
    span text = token_index_text(index, token);
    bool is_unused = index->tokenizer->words.entries[token].kind == TOKEN_UNUSED;
    return is_unused || memchr(text.bytes, SPECIAL_MARK, text.length) ? (span){"", 0} : text;
}

uint32_t token_trie_child(const token_trie *trie, uint32_t node, uint8_t byte) {
    for (uint32_t child = node + 1; child < trie->nodes[node].end; child = trie->nodes[child].end)
        if (trie->nodes[child].byte == byte) return child;
    return 0;
}

static lathe_token find_in(const token_trie *trie, span text) {
    uint32_t node = 0;
    for (size_t i = 0; i < text.length; i++)
        if (!(node = token_trie_child(trie, node, (uint8_t)text.bytes[i]))) return -1;
    uint32_t first = trie->nodes[node].first_token;
    return first < trie->nodes[node + 1].first_token ? trie->tokens[first] : -1;
}

lathe_token token_index_find(const token_index *index, span spelling) {
    lathe_token control = find_in(&index->spellings, spelling);
    return control >= 0 ? control : find_in(&index->all, spelling);
}

span token_index_read_markup(const token_index *index, span *markup, char room[SPECIAL_BYTES]) {
    const token_trie *trie = &index->spellings;
    span read = {markup->bytes, 1};
    size_t used = 1;
    uint32_t node = 0;
    for (size_t i = 0; i < markup->length; i++) {
        node = token_trie_child(trie, node, (uint8_t)markup->bytes[i]);
        if (node == 0) break;
        if (trie->nodes[node].first_token == trie->nodes[node + 1].first_token) continue;
        read = token_index_bytes(index, trie->tokens[trie->nodes[node].first_token], room);
        used = i + 1;
    }
    *markup = (span){markup->bytes + used, markup->length - used};
    return read;
}

/* ---- Building ---- */

spelled_token token_spelled(span text, lathe_token token) {
    uint64_t head = 0;
    for (size_t i = 0; i < 8; i++)
        head = head << 8 | (i < text.length ? (uint8_t)text.bytes[i] : 0);
    return (spelled_token){head, text, token};
}

static int compare_spelled(const void *left, const void *right) {
    const spelled_token *a = left, *b = right;
    if (a->head != b->head) return a->head < b->head ? -1 : 1;
    int order = memcmp(a->text.bytes, b->text.bytes, min64(a->text.length, b->text.length));
    if (order == 0) order = (int)a->text.length - (int)b->text.length;
    return order ? order : a->token - b->token;
}

static size_t shared_with_previous(const spelled_token *sorted, size_t i) {
    size_t shared = 0;
    while (i > 0 && shared < sorted[i - 1].text.length &&
           sorted[i - 1].text.bytes[shared] == sorted[i].text.bytes[shared])
        shared++;
    return shared;
}

static bool build_trie(token_trie *trie, const spelled_token *sorted, size_t count) {
    size_t node_count = 1;
    for (size_t i = 0; i < count; i++)
        node_count += sorted[i].text.length - shared_with_previous(sorted, i);
    trie->nodes = calloc(node_count + 1, sizeof *trie->nodes);
    trie->tokens = calloc(count + 1, sizeof *trie->tokens);
    if (!trie->nodes || !trie->tokens) return false;

    uint32_t path[VOCABULARY_MAX_TOKEN_BYTES + 1] = {0}, next = 1;
    size_t depth = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t shared = shared_with_previous(sorted, i); depth > shared; depth--)
            trie->nodes[path[depth]].end = next;
        for (; depth < sorted[i].text.length; depth++) {
            trie->nodes[next] = (trie_node){0, (uint32_t)i, (uint8_t)sorted[i].text.bytes[depth]};
            path[depth + 1] = next++;
        }
        trie->tokens[i] = sorted[i].token;
    }
    for (size_t i = 0; i <= depth; i++) trie->nodes[path[i]].end = next;
    trie->nodes[next].first_token = (uint32_t)count;
    return true;
}

bool token_trie_build(token_trie *trie, spelled_token *list, size_t count) {
    if (count >= 1 << 24) return false; /* more than a node's `first_token` can count */
    if (count > 1) qsort(list, count, sizeof *list, compare_spelled);
    return build_trie(trie, list, count);
}

size_t token_trie_bytes(const token_trie *trie) {
    uint32_t nodes = trie->nodes[0].end;
    return nodes * sizeof *trie->nodes + trie->nodes[nodes].first_token * sizeof *trie->tokens;
}

/* 0 if the token is not plain. */
static size_t plain_characters(span text) {
    if (utf8_valid_length(text.bytes, text.length) != text.length) return 0;
    size_t characters = 0;
    for (size_t at = 0; at < text.length; at += utf8_length(text.bytes[at]), characters++)
        if (!character_is_plain(utf8_character(text.bytes + at))) return 0;
    return characters <= PLAIN_MAX_CHARACTERS ? characters : 0;
}

/* `list` and `rooms` have a place for each token. */
static bool fill(token_index *index, spelled_token *list, char (*rooms)[SPECIAL_BYTES]) {
    size_t count = 0, words = index->mask_words;
    for (lathe_token token = 0; token < index->token_count; token++) {
        span text = token_index_bytes(index, token, rooms[token]);
        if (text.length > 0) list[count++] = token_spelled(text, token);
        if (tokenizer_is_stop(index->tokenizer, token)) mask_allow(index->stops, token);
        if (memchr(text.bytes, ',', text.length)) mask_allow(index->with_commas, token);
        index->longest = (int32_t)max64(index->longest, (int64_t)text.length);
    }
    if (!token_trie_build(&index->all, list, count)) return false;

    size_t others = 0;
    for (size_t i = 0; i < count; i++) {
        size_t characters = plain_characters(list[i].text);
        if (characters > 0)
            mask_allow(index->plain + characters * words, list[i].token);
        else
            list[others++] = list[i];
    }
    for (size_t i = words; i < (PLAIN_MAX_CHARACTERS + 1) * words; i++)
        index->plain[i] |= index->plain[i - words];
    if (!build_trie(&index->not_plain, list, others)) return false;

    size_t specials = 0;
    for (size_t i = 0; i < others; i++) {
        lathe_token token = list[i].token;
        if (is_special(index, token) && token_index_text(index, token).length > 0)
            list[specials++] = token_spelled(token_index_text(index, token), token);
    }
    return token_trie_build(&index->spellings, list, specials);
}

token_index *token_index_create(const lathe_tokenizer *tokenizer, int32_t token_count) {
    token_index *index = malloc(sizeof *index);
    if (!index) return NULL;
    size_t words = (size_t)divide_up(token_count, 32);
    *index = (token_index){
        .tokenizer = tokenizer,
        .token_count = token_count,
        .mask_words = words,
        .plain = calloc((PLAIN_MAX_CHARACTERS + 1) * words, sizeof *index->plain),
        .stops = calloc(words, sizeof *index->stops),
        .with_commas = calloc(words, sizeof *index->with_commas),
    };
    spelled_token *list = malloc((size_t)token_count * sizeof *list);
    char(*rooms)[SPECIAL_BYTES] = malloc((size_t)token_count * sizeof *rooms);
    bool is_built = index->plain && index->stops && index->with_commas && list && rooms &&
                    fill(index, list, rooms);
    free(list);
    free(rooms);
    if (is_built) return index;
    token_index_free(index);
    return NULL;
}

void token_trie_free(token_trie *trie) {
    free(trie->nodes);
    free(trie->tokens);
}

void token_index_free(token_index *index) {
    if (!index) return;
    token_trie_free(&index->all);
    token_trie_free(&index->not_plain);
    token_trie_free(&index->spellings);
    free(index->plain);
    free(index->stops);
    free(index->with_commas);
    free(index);
}
