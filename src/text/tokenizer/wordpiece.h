/* WordPiece: one word in, tokens out, by taking the longest piece that the rest starts with. */
#pragma once

#include "text/tokenizer/vocabulary.h"

enum { WORDPIECE_USUAL_LONGEST_WORD = 100 };

/* `word` is valid UTF-8. It all becomes `unknown` if any part of it has no token, or if it has more
 * characters than `longest_word`. */
void wordpiece_encode(const vocabulary *words, int64_t longest_word, lathe_token unknown,
                      const char *word, size_t length, buffer *tokens);
