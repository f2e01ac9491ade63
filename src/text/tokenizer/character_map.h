/* SentencePiece's precompiled character map: the size of a double-array trie, the trie, and the
 * zero-ended replacements to which its leaves point. */
#pragma once

#include "base/buffer.h"
#include "lathe.h"

lathe_status character_map_check(const buffer *map, lathe_error *error);
/* Appends the mapped `text`, which is valid UTF-8. Gives up once `out` is past `most_bytes`. */
void character_map_apply(const buffer *map, const char *text, size_t length, size_t most_bytes,
                         buffer *out);
