#include "base/installation.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char marker = 0; /* its address tells the loader which file is meant */

#ifdef __APPLE__
static const char *own_file_name(void) {
    Dl_info info;
    return dladdr(&marker, &info) ? info.dli_fname : NULL;
}
#else
#include <link.h>

/* The loader's name for the main program is empty. */
static const char *own_file_name(void) {
    Dl_info info;
    struct link_map *object = NULL;
    if (!dladdr1(&marker, &info, (void **)&object, RTLD_DL_LINKMAP)) return NULL;
    return object->l_name[0] ? object->l_name : "/proc/self/exe";
}
#endif

static bool exists_in(const char *folder, const char *below, const char *name, char *path) {
    return snprintf(path, PATH_MAX, "%s/%s%s", folder, below, name) < PATH_MAX &&
           access(path, F_OK) == 0;
}

bool installation_find_plugin(const char *file_name, char path[PATH_MAX]) {
    char folder[PATH_MAX];
    const char *own_file = own_file_name();
    if (!own_file || !realpath(own_file, folder)) return false;
    *strrchr(folder, '/') = '\0';
    if (exists_in(folder, "", file_name, path)) return true;
    /* Above any other folder, what lies in lib/ may be a stranger's. */
    const char *last = strrchr(folder, '/');
    bool is_installed = last && (strcmp(last, "/bin") == 0 || strcmp(last, "/lib") == 0);
    return is_installed && exists_in(folder, "../lib/lathe/", file_name, path);
}
