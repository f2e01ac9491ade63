/* Finding where a model went on past a tagged value without writing the value's closing tag. The
 * grammar cannot see that, since a string may hold any other text. */
#pragma once

#include "text/reply/rules.h"

typedef struct unclosed_value {
    match_kind kind; /* MATCH_PARTIAL also for the end of the calls, as more may yet follow it */
    size_t end;      /* of the value */
    size_t resume;   /* where the markup starts that would follow the closing tag */
    size_t
        calls_end; /* if that markup ends this call and opens another, the end of the first part */
    bool may_stop; /* it may be the end of the calls, whole */
} unclosed_value;

/* The first such place from `from` on and before any closing tag, in text that starts in a value.
 */
unclosed_value unclosed_find(const reply_rules *rules, const call_form *form, span text,
                             size_t from);
/* Whether any value in the text is left so, and the grammar may have to be told. */
bool unclosed_is_in(const reply_rules *rules, const call_form *form, span text, bool in_value);
