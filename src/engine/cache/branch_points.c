#include "engine/cache/branch_points.h"

#include "text/tokenizer/tokenizer.h"

enum {
    LONGEST_MARKUP = 8, /* plain tokens between two control tokens of one seam, such as a role */
    NEAREST_RUNG = 256,
    RUNG_RATIO = 8,
};

/* Templates join messages with a run of control tokens, whose later part depends on what follows.
 * Returns the index at which the last such seam before `end` starts, or -1. */
static int32_t seam_before(const sequence *prompt, const lathe_tokenizer *tokenizer, int32_t end) {
    int32_t start = -1;
    for (int32_t i = end - 1; i >= 0 && (start < 0 || start - i <= LONGEST_MARKUP + 1); i--)
        if (tokenizer_is_control(tokenizer, prompt->tokens[i])) start = i;
    return start;
}

void branch_points_foresee(sequence *prompt, const lathe_tokenizer *tokenizer) {
    int32_t last = prompt->token_count - 1;
    sequence_add_branch_point(prompt, last); /* the same prompt again */

    /* Another ending to score, of one token or a few. Its first is scored by the row before it. */
    if (prompt->scoring) sequence_add_branch_point(prompt, last - 1);
    if (prompt->scoring) sequence_add_branch_point(prompt, last - 1 - KV_BLOCK_TOKENS);

    /* The next turn, if the template rewrites this reply; and an edit of the last message. */
    int32_t reply = seam_before(prompt, tokenizer, last);
    sequence_add_branch_point(prompt, reply + 1);
    sequence_add_branch_point(prompt, seam_before(prompt, tokenizer, reply) + 1);

    /* Another conversation with the same system prompt. */
    int32_t first_end = 1;
    while (first_end < last && !tokenizer_is_stop(tokenizer, prompt->tokens[first_end - 1]))
        first_end++;
    prompt->first_message_end = first_end < last ? first_end : 0;
    sequence_add_branch_point(prompt, prompt->first_message_end);

    /* An edit anywhere else then costs a bounded multiple of its distance from the end. */
    for (int64_t distance = NEAREST_RUNG; 2 * distance <= last; distance *= RUNG_RATIO)
        sequence_add_branch_point(prompt, last - (int32_t)distance);
}
