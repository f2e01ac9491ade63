#include "engine/cache/sequence.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"

bool sequence_init(sequence *s, sequence_group *group, const lathe_token *tokens, int32_t count,
                   int32_t limit) {
    size_t table_size = (size_t)divide_up(limit, KV_BLOCK_TOKENS);
    *s = (sequence){.group = group,
                    .tokens = malloc((size_t)limit * sizeof *s->tokens),
                    .token_count = count,
                    .outputs_from = count - 1,
                    .blocks = malloc(table_size * sizeof *s->blocks),
                    .window_blocks = malloc(table_size * sizeof *s->window_blocks)};
    if (!s->tokens || !s->blocks || !s->window_blocks) return false;
    memcpy(s->tokens, tokens, (size_t)count * sizeof *tokens);
    return true;
}

void sequence_free(sequence *s) {
    free(s->tokens);
    free(s->blocks);
    free(s->window_blocks);
}

void sequence_add_branch_point(sequence *s, int32_t position) {
    for (int32_t i = 0; i < s->branch_point_count; i++)
        if (s->branch_points[i] == position) return;
    if (position > 0 && s->branch_point_count < MAX_BRANCH_POINTS)
        s->branch_points[s->branch_point_count++] = position;
}
