/* The public calls that belong to no object. */
#include <stdlib.h>

#include "lathe.h"

const char *lathe_version(void) { return "0.1.0"; }

void lathe_free(void *buffer) { free(buffer); }
