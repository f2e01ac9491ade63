/* Finds the files that were built or installed with this code, wherever they have been moved. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Looks beside the program or library that holds this code, as in a build folder, and then in the
 * lib/lathe of its installation. */
bool installation_find_plugin(const char *file_name, char path[PATH_MAX]);
