/* Public structs that start with their own size, so that callers built against another release of
 * lathe.h keep working. */
#pragma once

#include "lathe.h"

/* Copies the caller's struct over `ours`; fields that it lacks keep their values. Fails if it sets
 * a field that this release lacks. `name` is the struct's, for messages. */
lathe_status sized_struct_read(void *ours, size_t our_size, const void *theirs, const char *name,
                               lathe_error *error);
/* Fills the caller's struct, size included, and zeroes the fields that this release lacks. */
void sized_struct_write(void *theirs, size_t their_size, const void *ours, size_t our_size);
