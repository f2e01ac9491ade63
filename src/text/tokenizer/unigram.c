#include "text/tokenizer/unigram.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "text/utf8.h"

enum { UNKNOWN_PENALTY = 10 }; /* below the lowest score, as in SentencePiece */

lathe_status unigram_init(unigram_model *model, const vocabulary *words, lathe_error *error) {
    *model = (unigram_model){words, calloc((size_t)words->count, sizeof(double)), INFINITY};
    return model->scores ? LATHE_OK : FAIL_MEMORY(error);
}

lathe_status unigram_set_score(unigram_model *model, lathe_token token, double score,
                               lathe_error *error) {
    if (!isfinite(score))
        return FAIL(error, LATHE_ERROR_FORMAT, "the score of token %d is not a number", token);
    model->scores[token] = score;
    model->lowest_score = fmin(model->lowest_score, score);
    return LATHE_OK;
}

void unigram_free(unigram_model *model) { free(model->scores); }

/* The best split of the word up to some byte, by its last piece. */
typedef struct best_path {
    double score;
    uint32_t length; /* of that piece; 0 until a split is found */
    lathe_token token;
} best_path;

/* Of equal sums the first stays, which is that with the longest last piece. */
static void offer(best_path *from, size_t length, lathe_token token, double score) {
    best_path *to = from + length;
    if (to->length == 0 || from->score + score > to->score)
        *to = (best_path){from->score + score, (uint32_t)length, token};
}

static void find_paths(const unigram_model *model, const char *word, size_t length,
                       best_path *paths) {
    for (size_t at = 0; at < length; at += utf8_length(word[at])) {
        size_t first = utf8_length(word[at]);
        size_t most = (size_t)min64((int64_t)(length - at), model->words->longest_spelling);
        bool is_known = false;
        for (size_t size = first; size <= most; size += utf8_length(word[at + size])) {
            lathe_token token = vocabulary_find_text(model->words, word + at, size);
            if (token != NO_TOKEN) offer(paths + at, size, token, model->scores[token]);
            is_known |= token != NO_TOKEN && size == first;
            if (size == most) break;
        }
        if (!is_known) offer(paths + at, first, NO_TOKEN, model->lowest_score - UNKNOWN_PENALTY);
    }
}

static void reverse(lathe_token *tokens, size_t count) {
    for (size_t i = 0; i < count / 2; i++) {
        lathe_token token = tokens[i];
        tokens[i] = tokens[count - 1 - i];
        tokens[count - 1 - i] = token;
    }
}

lathe_status unigram_encode(const unigram_model *model, lathe_token unknown, const char *word,
                            size_t length, buffer *scratch, buffer *tokens, lathe_error *error) {
    if (length == 0) return LATHE_OK;
    buffer_truncate(scratch, 0);
    best_path *paths = buffer_extend(scratch, (length + 1) * sizeof *paths); /* [length + 1] */
    if (!paths) return FAIL_MEMORY(error);
    memset(paths, 0, (length + 1) * sizeof *paths);
    find_paths(model, word, length, paths);

    size_t before = tokens->length;
    bool was_unknown = false;
    for (size_t end = length; end > 0; end -= paths[end].length) {
        bool is_unknown = paths[end].token == NO_TOKEN;
        if (!is_unknown || !was_unknown)
            buffer_append(tokens, is_unknown ? &unknown : &paths[end].token, sizeof unknown);
        was_unknown = is_unknown;
    }
    if (tokens->failed) return FAIL_MEMORY(error);
    reverse((lathe_token *)(tokens->data + before), (tokens->length - before) / sizeof unknown);
    return LATHE_OK;
}
