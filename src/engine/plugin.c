#include "engine/plugin.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef __APPLE__
#include <link.h>
#endif

#include "base/error.h"

/* The file that this code was loaded from. */
static bool find_own_file(char path[PATH_MAX]) {
    static const char marker = 0;
    Dl_info info;
#ifdef __APPLE__
    return dladdr(&marker, &info) && realpath(info.dli_fname, path);
#else
    /* Here dladdr names the main program as it was typed, and the loader's name for it is empty. */
    struct link_map *object = NULL;
    if (!dladdr1(&marker, &info, (void **)&object, RTLD_DL_LINKMAP)) return false;
    return realpath(object->l_name[0] ? object->l_name : "/proc/self/exe", path) != NULL;
#endif
}

static lathe_status open_plugin(const char *path, const backend **out, lathe_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return FAIL(error, LATHE_ERROR_DEVICE, "%s", dlerror());
    const backend *(*entry)(int) = (const backend *(*)(int))dlsym(library, "lathe_backend");
    *out = entry ? entry(BACKEND_VERSION) : NULL;
    if (*out) return LATHE_OK;
    dlclose(library);
    return FAIL(error, LATHE_ERROR_DEVICE,
                "%s is not a plug-in for this version of lathe: build the two together", path);
}

lathe_status plugin_load(const char *variable, const char *file_name, const backend **out,
                         lathe_error *error) {
    const char *named = getenv(variable);
    if (named && *named) return open_plugin(named, out, error);

    char own_file[PATH_MAX];
    char path[PATH_MAX + NAME_MAX + 1];
    if (find_own_file(own_file)) {
        snprintf(path, sizeof path, "%s/%s", dirname(own_file), file_name);
        if (access(path, F_OK) == 0) return open_plugin(path, out, error);
    }
    return FAIL(error, LATHE_ERROR_NOT_FOUND,
                "%s is not beside the program: build it with the device's toolkit installed, or "
                "set %s",
                file_name, variable);
}
