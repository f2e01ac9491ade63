/* A vocabulary arranged for masks: its tokens in tries, by their bytes. */
#pragma once

#include "text/grammar/automata/automaton.h"

enum {
    /* To a grammar, a control or stop token is this byte, which UTF-8 never has, and its id. */
    SPECIAL_MARK = 0xFF,
    SPECIAL_BYTES = 4,
    /* A plain token has only plain characters, and at most so many. */
    PLAIN_MAX_CHARACTERS = 24,
};

/* Nodes are in depth-first order, the root first, so a node's first child is the next node. */
typedef struct trie_node {
    uint32_t end;              /* the first node that is not beneath this one */
    uint32_t first_token : 24; /* those that end here run up to the next node's */
    uint32_t byte : 8;
} trie_node;

typedef struct token_trie {
    trie_node *nodes;    /* [nodes[0].end + 1] */
    lathe_token *tokens; /* in the order of their bytes */
} token_trie;

static inline void mask_allow(uint32_t *mask, lathe_token token) {
    mask[(uint32_t)token / 32] |= 1U << (uint32_t)token % 32;
}

static inline void mask_forbid(uint32_t *mask, lathe_token token) {
    mask[(uint32_t)token / 32] &= ~(1U << (uint32_t)token % 32);
}

static inline bool mask_has(const uint32_t *mask, lathe_token token) {
    return mask[token / 32] >> token % 32 & 1;
}

typedef struct spelled_token {
    uint64_t head; /* the first eight bytes, which settle most comparisons */
    span text;
    lathe_token token;
} spelled_token;

spelled_token token_spelled(span text, lathe_token token);

/* Sorts the list, in which no text is empty. False if out of memory; free the trie either way. */
bool token_trie_build(token_trie *trie, spelled_token *list, size_t count);
void token_trie_free(token_trie *trie);
size_t token_trie_bytes(const token_trie *trie);

/* Allows the tokens that end at `node`. */
static inline void token_trie_allow(const token_trie *trie, uint32_t node, uint32_t *mask) {
    for (uint32_t i = trie->nodes[node].first_token; i < trie->nodes[node + 1].first_token; i++)
        mask_allow(mask, trie->tokens[i]);
}

/* 0 if there is none. */
uint32_t token_trie_child(const token_trie *trie, uint32_t node, uint8_t byte);

typedef struct token_index {
    const lathe_tokenizer *tokenizer;
    int32_t token_count;
    size_t mask_words;
    int32_t longest; /* bytes in a token */
    token_trie all, not_plain;
    token_trie spellings; /* the special tokens, by how markup spells them */
    uint32_t *plain;      /* [PLAIN_MAX_CHARACTERS + 1][mask_words]: those no longer than the row */
    uint32_t *stops;      /* [mask_words] */
    uint32_t *with_commas; /* [mask_words] */
} token_index;

/* NULL if out of memory. */
token_index *token_index_create(const lathe_tokenizer *tokenizer, int32_t token_count);
void token_index_free(token_index *index);

/* The token that is spelled so, a control token if there is one; or -1. */
lathe_token token_index_find(const token_index *index, span spelling);
span token_index_text(const token_index *index, lathe_token token);
/* What a grammar reads for the token, which may be put in `room`. Empty if no text can have it. */
span token_index_bytes(const token_index *index, lathe_token token, char room[SPECIAL_BYTES]);
/* The same for the first special token or byte of `markup`, which moves past it. */
span token_index_read_markup(const token_index *index, span *markup, char room[SPECIAL_BYTES]);
