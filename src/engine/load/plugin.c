#include "engine/load/plugin.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/installation.h"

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

    char path[PATH_MAX];
    if (installation_find_plugin(file_name, path)) return open_plugin(path, out, error);
    return FAIL(error, LATHE_ERROR_NOT_FOUND,
                "%s is not beside the program: build it with the device's toolkit installed, or "
                "set %s",
                file_name, variable);
}
