#include "base/system_files.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return NULL;
    return fopen(path, "re");
}

int64_t system_file_number(const char *folder, const char *name, const char *label, int index) {
    FILE *file = open_in(folder, name);
    if (!file) return -1;
    char line[256], *at = NULL;
    while (!at && fgets(line, sizeof line, file))
        if (strncmp(line, label, strlen(label)) == 0) at = line + strlen(label);
    fclose(file);
    for (char *end; at; at = end, index--) {
        int64_t number = strtoll(at, &end, 10);
        if (end == at) break;
        if (index == 0) return number;
    }
    return -1;
}

static bool lists(char *controllers, const char *controller) {
    while (controllers)
        if (strcmp(strsep(&controllers, ","), controller) == 0) return true;
    return false;
}

/* A container may see its own group as the top one. `mount` is "" for version 2. */
static int64_t least_from(const char *root, const char *mount, char *group, group_limit *limit) {
    for (int64_t least = INT64_MAX;;) {
        char folder[PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, group) < PATH_MAX)
            least = min64(least, limit(folder, !*mount));
        char *slash = strrchr(group, '/');
        if (!slash) return least;
        *slash = '\0';
    }
}

int64_t control_groups_least(const char *root, const char *controller, group_limit *limit) {
    int64_t least = INT64_MAX;
    FILE *list = open_in(root, "proc/self/cgroup");
    if (!list) return least;
    for (char line[PATH_MAX]; fgets(line, sizeof line, list);) { /* number:controllers:group */
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        bool is_version_2 = !*controllers;
        if (is_version_2 || lists(controllers, controller))
            least = min64(least, least_from(root, is_version_2 ? "" : controller, group, limit));
    }
    fclose(list);
    return least;
}
