/* Files that are published beside a model, in its format, but are not the model. */
#pragma once

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"

/* In the error from loading one by itself. `pull` knows by this that it is still worth having. */
#define ONLY_A_DRAFT_HEAD "this is a draft head, not a whole model"

/* The head that a model's makers trained with it, by a name without its folder. */
static inline bool is_own_head_file(const char *name) {
    return strncasecmp(name, "mtp-", strlen("mtp-")) == 0;
}

/* A projector for images, an importance matrix or a draft head, by a name without its folder. Real
 * models have "mtp-" later in their names. */
__attribute__((nonnull)) static inline bool is_companion_file(const char *name) {
    static const char *const draft_heads[] = {"mtp-", "eagle3-", "dflash-", "dspark-"};
    for (size_t i = 0; i < COUNT_OF(draft_heads); i++)
        if (strncasecmp(name, draft_heads[i], strlen(draft_heads[i])) == 0) return true;
    return strcasestr(name, "mmproj") || strcasestr(name, "imatrix.gguf");
}
