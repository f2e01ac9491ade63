#include "server/models/adapted_models.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/common.h"
#include "hub/disk.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

uint64_t adapted_version_of(const char *path) {
    static const char *const endings[] = {"", "/adapter_model.safetensors", "/adapter_config.json"};
    uint64_t version = XXH3_64bits(path, strlen(path));
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        struct stat file;
        if (stat(disk_format("%s%s", path, endings[i]).text, &file) || S_ISDIR(file.st_mode))
            continue;
        const int64_t facts[] = {(int64_t)file.st_ino, file.st_size, file.st_mtim.tv_sec,
                                 file.st_mtim.tv_nsec};
        version = XXH3_64bits_withSeed(facts, sizeof facts, version);
    }
    return version;
}

adapted_model *adapted_use(adapted_model **list, uint64_t version) {
    adapted_model **link = list;
    while (*link && (*link)->version != version) link = &(*link)->next;
    adapted_model *found = *link;
    if (!found) return NULL;
    *link = found->next;
    found->next = *list;
    return *list = found;
}

adapted_model *adapted_holding(adapted_model *list, const lathe_model *model) {
    while (list && list->model != model) list = list->next;
    return list;
}

adapted_model *adapted_take_idle(adapted_model **list, int kept) {
    adapted_model *taken = NULL;
    while (*list) {
        adapted_model *each = *list;
        if (each->users || kept-- > 0) {
            list = &each->next;
            continue;
        }
        *list = each->next;
        each->next = taken;
        taken = each;
    }
    return taken;
}

void adapted_free_all(adapted_model *list) {
    for (adapted_model *next; list; list = next) {
        next = list->next;
        lathe_model_free(list->model);
        free(list);
    }
}
