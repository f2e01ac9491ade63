#include "convert/staging.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert/conversion.h"

static lathe_status fail_from_errno(const staging *s, lathe_error *error) {
    return FAIL(error, LATHE_ERROR_IO, "cannot write %s: %s", s->destination, strerror(errno));
}

static lathe_status join(char path[STAGING_PATH_BYTES], const char *folder, const char *name,
                         lathe_error *error) {
    if (snprintf(path, STAGING_PATH_BYTES, "%s/%s", folder, name) < STAGING_PATH_BYTES)
        return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT, "a path is longer than %d bytes: %s",
                STAGING_PATH_BYTES - 1, name);
}

/* ---- What may be replaced ---- */

static lathe_status refuse_source(const staging *s, const char *path, lathe_error *error) {
    if (!model_file_reads_file(s->source, path)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "%s is the model that is being converted; give the output another name",
                s->destination);
}

typedef struct folder_contents {
    int files, weights;
    char stranger[256]; /* the name of something that is no part of a model; or empty */
} folder_contents;

static lathe_status survey(const staging *s, const char *folder, bool is_top,
                           folder_contents *found, lathe_error *error);

static lathe_status survey_entry(const staging *s, const char *path, bool is_top,
                                 folder_contents *found, lathe_error *error) {
    const char *name = path + strlen(s->destination) + 1, *extension = strrchr(name, '.');
    struct stat facts;
    if (lstat(path, &facts) != 0) return fail_from_errno(s, error);
    found->files++;
    bool is_model_part = false;
    if (S_ISDIR(facts.st_mode)) {
        int files = found->files;
        if (is_top) TRY(survey(s, path, false, found, error));
        is_model_part = found->files > files; /* those have been judged */
    } else if (is_top && extension && strcmp(extension, ".safetensors") == 0) {
        TRY(refuse_source(s, path, error));
        is_model_part = strncmp(name, "model", strlen("model")) == 0;
        found->weights++;
    } else {
        is_model_part = conversion_is_model_file(name);
    }
    if (!is_model_part) snprintf(found->stranger, sizeof found->stranger, "%s", name);
    return LATHE_OK;
}

static lathe_status survey(const staging *s, const char *folder, bool is_top,
                           folder_contents *found, lathe_error *error) {
    DIR *listing = opendir(folder);
    if (!listing) return fail_from_errno(s, error);
    lathe_status status = LATHE_OK;
    for (const struct dirent *entry; status == LATHE_OK && (entry = readdir(listing));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
        char path[STAGING_PATH_BYTES];
        status = join(path, folder, entry->d_name, error);
        if (status == LATHE_OK) status = survey_entry(s, path, is_top, found, error);
    }
    closedir(listing);
    return status;
}

/* Sets `*is_taken` if something is there that would be lost. */
static lathe_status check_destination(const staging *s, bool *is_taken, lathe_error *error) {
    struct stat facts;
    *is_taken = lstat(s->destination, &facts) == 0;
    if (!*is_taken) return errno == ENOENT ? LATHE_OK : fail_from_errno(s, error);
    TRY(refuse_source(s, s->destination, error));
    if (s->is_folder ? !S_ISDIR(facts.st_mode) : !S_ISREG(facts.st_mode))
        return FAIL(error, LATHE_ERROR_IO, "%s exists, and is not a plain %s; choose another name",
                    s->destination, s->is_folder ? "folder" : "file");
    if (s->is_folder) {
        folder_contents found = {0};
        TRY(survey(s, s->destination, true, &found, error));
        *is_taken = found.files > 0;
        if (*is_taken && (*found.stranger || !found.weights))
            return FAIL(error, LATHE_ERROR_IO,
                        "%s holds %s%s, so it is not replaced; name a new or empty folder",
                        s->destination, *found.stranger ? found.stranger : "no model",
                        *found.stranger ? ", which a conversion does not write" : "");
    }
    if (!*is_taken || s->may_replace) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_IO, "%s exists; choose another name, or replace it with --force",
                s->destination);
}

/* ---- The hidden folder ---- */

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind;
    return place->level > 0 ? remove(path) : 0;
}

static int empty_hidden_folder(const staging *s) {
    return nftw(s->hidden, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static lathe_status name_paths(staging *s, const char *destination, lathe_error *error) {
    size_t length = strlen(destination);
    while (length > 1 && destination[length - 1] == '/') length--;
    if (length > STAGING_PATH_BYTES / 2)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the output's path is longer than %d bytes",
                    STAGING_PATH_BYTES / 2);
    memcpy(s->destination, destination, length);
    const char *slash = strrchr(s->destination, '/');
    int start = slash ? (int)(slash + 1 - s->destination) : 0;
    const char *name = s->destination + start;
    if (!*name || strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the output \"%s\" has no name of its own; name a new file or folder",
                    destination);
    snprintf(s->hidden, sizeof s->hidden, "%.*s.%.200s.lathe-partial", start, destination, name);
    const char *extension = s->is_folder ? NULL : strrchr(name, '.');
    char inner[32];
    snprintf(inner, sizeof inner, "new%.16s", extension ? extension : "");
    return join(s->path, s->hidden, inner, error);
}

lathe_status staging_begin(staging *s, const char *destination, lathe_error *error) {
    bool is_taken;
    TRY(name_paths(s, destination, error));
    TRY(check_destination(s, &is_taken, error));
    if (mkdir(s->hidden, 0777) != 0 && errno != EEXIST) return fail_from_errno(s, error);
    s->lock = open(s->hidden, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (s->lock < 0) return fail_from_errno(s, error);
    /* Some network file systems have no locks, which is no reason to stop. */
    if (flock(s->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        close(s->lock);
        return FAIL(error, LATHE_ERROR_BUSY, "another conversion is writing %s", s->destination);
    }
    s->is_locked = true;
    if (empty_hidden_folder(s) != 0 || (s->is_folder && mkdir(s->path, 0777) != 0))
        return fail_from_errno(s, error);
    return LATHE_OK;
}

lathe_status staging_publish(staging *s, lathe_error *error) {
    bool is_taken;
    char old[STAGING_PATH_BYTES];
    TRY(join(old, s->hidden, "old", error));
    TRY(check_destination(s, &is_taken, error)); /* again, since much time may have passed */
    bool moves_aside = is_taken && s->is_folder; /* rename replaces only an empty folder */
    if (moves_aside && rename(s->destination, old) != 0) return fail_from_errno(s, error);
    if (rename(s->path, s->destination) == 0) return LATHE_OK;
    lathe_status status = fail_from_errno(s, error);
    if (moves_aside) (void)rename(old, s->destination);
    return status;
}

void staging_end(staging *s) {
    if (!s->is_locked) return;
    if (empty_hidden_folder(s) == 0) rmdir(s->hidden);
    close(s->lock);
}
