/* A compiled grammar is an array of rules that name each other by index. */
#pragma once

#include "text/grammar/automata/text_rule.h"

typedef uint32_t rule_id;

typedef enum rule_kind {
    /* These read bytes. */
    RULE_WORDS, /* one of `words` */
    RULE_TEXT,
    /* These call other rules. RULE_MEMBERS cannot reach itself without reading a byte. */
    RULE_SEQUENCE,
    RULE_CHOICE,
    RULE_REPEAT,
    RULE_MEMBERS, /* one or more of `children`, each at most once, and any number of `extra` */
    /* One or more items, no two of the same bytes. Its children are a comma, the white space after
     * that, and an item, which is never empty and never starts with white space. */
    RULE_DISTINCT,
} rule_kind;

enum { DISTINCT_COMMA, DISTINCT_SPACE, DISTINCT_ITEM };

typedef enum member_order {
    ORDER_OF_REQUIRED, /* each waits for the required ones before it, and extras for all */
    ORDER_ANY,
    ORDER_FIXED, /* and one that is passed over cannot come later */
} member_order;

typedef struct members_rule {
    const bool *is_required; /* [count]; no member matches the empty text */
    rule_id separator, extra;
    member_order order;
} members_rule;

typedef struct rule {
    rule_kind kind;
    bool is_possible; /* it matches some text; no other rule is ever called */
    bool may_be_empty;
    uint32_t count;          /* of words or children */
    const span *words;       /* sorted, and none of them empty */
    const rule_id *children; /* one, for RULE_REPEAT */
    count_range times;       /* of RULE_REPEAT, RULE_MEMBERS and RULE_DISTINCT */
    union {
        text_rule text;
        members_rule members;
    };
} rule;

typedef struct rule_set {
    const rule *rules; /* [count] */
    uint32_t count;
    rule_id root;
    bool has_distinct_lists;
} rule_set;
