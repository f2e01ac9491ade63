/* The files of a cache on disk, overwritten in part or whole. An entry is read only as it was
 * written, and the store goes on working. The input: which damage, an offset, and the bytes. */
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <unistd.h>

#include "engine/cache/disk/store.h"
#include "support/fuzz.h"

enum { ENTRY_BYTES = 300, LIMIT = 4 * 4096 };
typedef enum damage { PATCH_ENTRY, REPLACE_ENTRY, PATCH_USAGE, DAMAGE_COUNT } damage;

static void spoil(const char *folder, fuzz_input input) {
    damage kind = fuzz_take_byte(&input) % DAMAGE_COUNT;
    off_t offset = (off_t)(fuzz_take_byte(&input) % 2) << 8;
    offset += fuzz_take_byte(&input);
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/*/%s", folder,
             kind == PATCH_USAGE ? "usage" : "[0-9a-f]*");
    glob_t found;
    REQUIRE(glob(pattern, 0, NULL, &found) == 0);
    int file = open(found.gl_pathv[0], O_WRONLY | (kind == REPLACE_ENTRY ? O_TRUNC : 0));
    REQUIRE(file >= 0 && pwrite(file, input.data, input.size, offset) == (ssize_t)input.size);
    close(file);
    globfree(&found);
}

static void remove_store(const char *folder) {
    char pattern[PATH_MAX];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/*/*", folder);
    REQUIRE(glob(pattern, 0, NULL, &found) == 0);
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    REQUIRE(glob(pattern, GLOB_APPEND, NULL, &found) == 0);
    for (size_t i = 0; i < found.gl_pathc; i++) REQUIRE(remove(found.gl_pathv[i]) == 0);
    globfree(&found);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *folder = fuzz_folder();
    disk_store store;
    REQUIRE(disk_store_open(&store, folder, LIMIT, NULL) == LATHE_OK);
    prefix_name name = {{1}};
    uint8_t written[ENTRY_BYTES], found[ENTRY_BYTES];
    for (size_t i = 0; i < ENTRY_BYTES; i++) written[i] = (uint8_t)i;
    REQUIRE(disk_store_write(&store, name, written, sizeof written, disk_store_now()));

    spoil(folder, (fuzz_input){data, size});
    if (disk_store_read(&store, name, found, sizeof found))
        REQUIRE(memcmp(found, written, sizeof found) == 0);
    else
        REQUIRE(!disk_store_has(&store, name) && store.errors == 1);
    REQUIRE(disk_store_write(&store, name, written, sizeof written, disk_store_now()));
    REQUIRE(disk_store_read(&store, name, found, sizeof found));
    disk_store_close(&store);
    remove_store(folder);
    return 0;
}
