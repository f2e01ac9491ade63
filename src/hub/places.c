#include "hub/places.h"

#include <string.h>

#include "base/error.h"
#include "hub/store.h"

typedef struct copy_search {
    const manifest_file *wanted;
    fetch_places *places;
} copy_search;

static lathe_status search_model(void *context, const stored_model *model, lathe_error *error) {
    (void)error;
    copy_search *search = context;
    for (size_t i = 0; i < manifest_file_count(&model->contents); i++) {
        const manifest_file *file = manifest_file_at(&model->contents, i);
        if (strcmp(file->digest, search->wanted->digest) != 0) continue;
        disk_path path = disk_format("%s/%s", model->folder.text, file->name);
        if (strcmp(path.text, search->places->target.text) != 0) search->places->local_copy = path;
    }
    return LATHE_OK;
}

lathe_status places_find(const pull_job *job, const hub_source *source, const manifest *model,
                         const manifest_file *file, fetch_places *places, lathe_error *error) {
    disk_path home, folder;
    TRY(store_home_of(&model->name, &home, error));
    TRY(store_folder_of(model, &folder, error));
    places->target = disk_format("%s/%s", folder.text, file->name);
    places->partial = disk_format("%s/%s.partial", home.text, file->digest);
    places->local_copy = source->cached_copy(model, file);
    if (*job->snapshot.text && !disk_has_file(places->local_copy.text, file->size))
        places->local_copy = disk_format("%s/%s", job->snapshot.text, file->remote);
    if (disk_has_file(places->local_copy.text, file->size)) return LATHE_OK;
    return store_each(search_model, &(copy_search){file, places}, error);
}
