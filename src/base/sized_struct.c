#include "base/sized_struct.h"

#include <string.h>

#include "base/error.h"

enum { LARGEST_STRUCT = 4096 };

lathe_status sized_struct_read(void *ours, size_t our_size, const void *theirs, const char *name,
                               lathe_error *error) {
    size_t their_size = *(const size_t *)theirs;
    if (their_size < sizeof(size_t) || their_size > LARGEST_STRUCT)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "size is %zu: set it to sizeof(%s)", their_size,
                    name);
    for (size_t i = our_size; i < their_size; i++)
        if (((const char *)theirs)[i] != 0)
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "%s sets a field that lathe %s lacks: use a newer library", name,
                        lathe_version());
    memcpy(ours, theirs, their_size < our_size ? their_size : our_size);
    return LATHE_OK;
}

void sized_struct_write(void *theirs, size_t their_size, const void *ours, size_t our_size) {
    if (their_size < sizeof(size_t)) return;
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, their_size < our_size ? their_size : our_size);
    *(size_t *)theirs = their_size;
}
