/* Normalisers and pre-tokenizers, both as lists of a few simple steps. */
#pragma once

#include "base/buffer.h"
#include "text/tokenizer/pattern.h"

enum { TEXT_MAX_STEPS = 24, TEXT_MAX_BYTES = 1 << 30 };

/* A stretch of valid UTF-8. */
typedef struct text_piece {
    const char *text;
    size_t length;
    const char *from_user; /* [length]: not zero where a user wrote the byte; NULL for nowhere */
    bool is_first;         /* it starts where the whole text starts */
} text_piece;

static inline text_piece text_slice(text_piece piece, size_t start, size_t end) {
    return (text_piece){piece.text + start, end - start,
                        piece.from_user ? piece.from_user + start : NULL,
                        piece.is_first && start == 0};
}
bool text_touches_user(text_piece piece);
/* Whether any of it came from a tool's result, which counts as the user's too. */
bool text_touches_result(text_piece piece);

typedef enum text_step_kind {
    TEXT_STEP_UNICODE,     /* to a normal form */
    TEXT_STEP_PREPEND,     /* `text` goes in front */
    TEXT_STEP_REPLACE,     /* each match becomes `text` */
    TEXT_STEP_SPELL_BYTES, /* to the byte-level alphabet */
    TEXT_STEP_BERT,        /* each of the `changes` */
    TEXT_STEP_MAP,         /* through SentencePiece's character map */
    /* Only these make several pieces of one. */
    TEXT_STEP_SPLIT,       /* at each match */
    TEXT_STEP_SPLIT_WORDS, /* at white space, which is dropped, and around punctuation */
} text_step_kind;

/* In the order in which they are made. */
enum { BERT_CLEANS = 1, BERT_SPACES_CHINESE = 2, BERT_STRIPS_ACCENTS = 4, BERT_LOWERS_CASE = 8 };

/* What becomes of the matches. */
typedef enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_behavior;

typedef struct text_step {
    text_step_kind kind;
    pattern *matcher;
    char *text;
    bool compose, compatibility;      /* UNICODE: the C and the K of NFKC */
    bool only_first, only_if_missing; /* PREPEND */
    split_behavior behavior;          /* SPLIT */
    bool invert;                      /* SPLIT: what lies between the matches counts as matched */
    unsigned changes;                 /* BERT */
    buffer map;                       /* MAP */
} text_step;

/* Starts as {0}. */
typedef struct text_steps {
    text_step steps[TEXT_MAX_STEPS];
    int count;
} text_steps;

/* Takes over step.matcher and step.map, even on failure. `text` is copied; it may be NULL. */
lathe_status text_steps_add(text_steps *list, text_step step, const char *text, lathe_error *error);
lathe_status text_steps_add_split(text_steps *list, const char *regex, split_behavior behavior,
                                  lathe_error *error);
/* Spaces become `replacement`. */
lathe_status text_steps_add_spaces(text_steps *list, const char *replacement, lathe_error *error);
/* Spaces become U+2581. `scheme` says where one is put in front: "always", "first" or "never". */
lathe_status text_steps_add_metaspace(text_steps *list, const char *scheme, bool splits,
                                      lathe_error *error);
lathe_status text_steps_add_replacement(text_steps *list, const char *regex,
                                        const char *replacement, lathe_error *error);
/* Takes over `map`, and checks it. */
lathe_status text_steps_add_map(text_steps *list, buffer map, lathe_error *error);
/* The first step of this kind, or NULL. */
const text_step *text_steps_find(const text_steps *list, text_step_kind kind);
void text_steps_free(text_steps *list);

/* Holds a rewritten piece. Starts as {0}. */
typedef struct text_store {
    buffer text, from_user;
} text_store;
void text_store_free(text_store *store);

/* The bytes that all steps together may add to a text. Steps come from the model's file, and each
 * could multiply the last one's work. Real ones add at most 22 bytes for one. */
static inline size_t text_allowed_growth(size_t length) { return 64 * length + 1024; }

/* Applies any step but a split. The piece may then point into `store`. What it adds is taken from
 * `growth_left`. */
lathe_status text_step_rewrite(const text_step *step, text_piece *piece, text_store *store,
                               pattern_scratch *scratch, size_t *growth_left, lathe_error *error);

#define GPT2_PATTERN \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
