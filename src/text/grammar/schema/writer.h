/* What value.c and object.c share, as they turn shapes into rules. */
#pragma once

#include "text/grammar/schema/shape.h"

/* A value whose rule has been promised. */
typedef struct owed_value {
    rule_id promise;
    condition_list conditions;
    bool is_canonical;
} owed_value;

typedef struct writer {
    schema_reader reader;
    compiler *c;
    const grammar_style *style;
    /* Inside the items of a distinct list, each value has one spelling, so that bytes can be
     * compared. The next three follow from that, and from the style. */
    bool is_canonical;
    rule_id padding, space, comma; /* inside brackets; after a comma or colon; a comma with that */
    key_table canonical_order;     /* of members' names */
    const condition *distinct;     /* the latest that asked for such a list */
    key_table known;               /* lists of conditions, numbered as in `values` */
    LIST(owed_value) values;
} writer;

/* The rule for values that meet all the conditions. It is only promised here, so that schemas may
 * be recursive, and deep without a deep stack. */
rule_id write_value(writer *out, condition_list conditions);
/* The same for a tagged parameter's value. */
rule_id write_bare_value(writer *out, condition_list conditions);
/* `content`, which is not empty, between two brackets; or with `may_be_empty`, nothing. */
rule_id write_brackets(writer *out, const char *brackets, rule_id content, bool may_be_empty);
/* Adds each spelling of a string in quotes. */
void write_quoted_words(writer *out, span text, span_list *words);
/* Any string of that language and length, in quotes. */
rule_id write_quoted_text(writer *out, const automaton *language, count_range length);

/* `is_outer` for the arguments themselves, in a style that writes them unlike other objects. */
rule_id write_object(writer *out, const shape *s, bool is_outer);
