/* Numbers from Linux's status files, and the limits of a process's control groups. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The number at `index` after `label`, on the first line of folder/name that starts with it.
 * -1 if there is none, as for "max". */
int64_t system_file_number(const char *folder, const char *name, const char *label, int index);

/* What the group in `folder` allows, or INT64_MAX. */
typedef int64_t group_limit(const char *folder, bool is_version_2);

/* The least that this process's group, or any above it, allows. `root` is "" outside tests. */
int64_t control_groups_least(const char *root, const char *controller, group_limit *limit);
