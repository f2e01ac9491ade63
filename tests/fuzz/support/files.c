#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sanitizer/asan_interface.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/mapped_file.h"
#include "fuzz.h"

enum { MOST_DATA_BYTES = 8 << 20 };

/* ---- Reading past a mapped file, which the sanitizer would miss within the last page ---- */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
__typeof__(mapped_file_open) __real_mapped_file_open, __wrap_mapped_file_open;
__typeof__(mapped_file_free) __real_mapped_file_free, __wrap_mapped_file_free;

static size_t tail_of(const mapped_file *file) { return -file->size % (size_t)getpagesize(); }

lathe_status __wrap_mapped_file_open(const char *path, mapped_file **out, lathe_error *error) {
    lathe_status status = __real_mapped_file_open(path, out, error);
    if (*out && (*out)->size)
        __asan_poison_memory_region((*out)->data + (*out)->size, tail_of(*out));
    return status;
}

void __wrap_mapped_file_free(mapped_file *file) {
    if (file && file->size) __asan_unpoison_memory_region(file->data + file->size, tail_of(file));
    __real_mapped_file_free(file);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* ---- Writing ---- */

static char folder[PATH_MAX];

static void remove_folder(void) { rmdir(fuzz_folder()); }

const char *fuzz_folder(void) {
    if (!*folder) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/lathe-fuzz-XXXXXX", parent ? parent : "/tmp");
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    }
    DIR *listing = opendir(folder);
    REQUIRE(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.') unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
    return folder;
}

const char *fuzz_write(const char *name, const void *data, size_t size, size_t zeros) {
    static char path[PATH_MAX + NAME_MAX + 1];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    REQUIRE(file >= 0 && (!size || write(file, data, size) == (ssize_t)size));
    REQUIRE(ftruncate(file, (off_t)(size + zeros)) == 0 && close(file) == 0);
    return path;
}

/* The end of the last tensor, as far as a look at the text can tell. */
static size_t data_bytes_of(const char *header) {
    uint64_t most = 0;
    for (const char *at = header; (at = strstr(at, "data_offsets")) && (at = strchr(at, ','));) {
        uint64_t end = strtoull(++at, NULL, 10);
        if (end > most && end <= MOST_DATA_BYTES) most = end;
    }
    return most;
}

static void write_safetensors(const char *name, const char *text) {
    uint64_t header_bytes = strcspn(text, "\n");
    const char *pattern = text + header_bytes + (text[header_bytes] != '\0');
    size_t left = data_bytes_of(text), pattern_bytes = strlen(pattern);
    buffer file = {0};
    buffer_append(&file, &header_bytes, sizeof header_bytes);
    buffer_append(&file, text, header_bytes);
    if (pattern_bytes) {
        char *data = buffer_extend(&file, left);
        REQUIRE(data);
        for (size_t i = 0; i < left; i++) data[i] = (char)(pattern[i % pattern_bytes] ^ '0');
        left = 0;
    }
    fuzz_write(name, file.data, file.length, left);
    buffer_free(&file);
}

const char *fuzz_unpack(fuzz_input input) {
    fuzz_folder();
    while (input.size) {
        char *name = fuzz_take_text(&input);
        /* No other name is written, so nothing lands outside the folder. */
        size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_-.");
        if (length > 0 && length < 64 && name[length] == '\n' && name[0] != '.') {
            name[length] = '\0';
            const char *text = name + length + 1, *extension = strrchr(name, '.');
            if (extension && strcmp(extension, ".safetensors") == 0 && *text == '{')
                write_safetensors(name, text);
            else
                fuzz_write(name, text, strlen(text), 0);
        }
        free(name);
    }
    return folder;
}
