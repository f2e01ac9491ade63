#include "engine/cache/disk/fingerprint.h"

#include <math.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/memory.h"

enum { STRETCH_BYTES = 16 << 20 };

/* SHA-256 alone would take several times as long over the weights. */
static void add_bytes(prefix_name *digest, const void *bytes, size_t length) {
    XXH128_hash_t hash = XXH3_128bits(bytes, length);
    *digest = prefix_name_add(*digest, &hash, sizeof hash);
}

/* ---- Code: as it lies in memory, since an upgrade may have replaced its file ---- */

#ifdef __APPLE__
#include <dlfcn.h>
#include <mach-o/getsect.h>

static bool add_code_around(prefix_name *digest, uintptr_t address) {
    Dl_info info;
    unsigned long size = 0;
    const uint8_t *text = dladdr((const void *)address, &info)
                              ? getsegmentdata(info.dli_fbase, "__TEXT", &size)
                              : NULL;
    if (text) add_bytes(digest, text, size);
    return text != NULL;
}
#else
#include <link.h>

typedef struct code_search {
    prefix_name *digest;
    uintptr_t address;
} code_search;

static int add_if_holder(struct dl_phdr_info *object, size_t size, void *context) {
    (void)size;
    const code_search *search = context;
    const ElfW(Phdr) *first = object->dlpi_phdr, *end = first + object->dlpi_phnum;
    bool holds = false;
    for (const ElfW(Phdr) *part = first; part < end; part++)
        holds |= part->p_type == PT_LOAD &&
                 search->address - object->dlpi_addr - part->p_vaddr < part->p_memsz;
    for (const ElfW(Phdr) *part = first; holds && part < end; part++)
        if (part->p_type == PT_LOAD && (part->p_flags & (PF_R | PF_W)) == PF_R)
            // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers
            add_bytes(search->digest, (const void *)(object->dlpi_addr + part->p_vaddr),
                      part->p_filesz);
    return holds;
}

static bool add_code_around(prefix_name *digest, uintptr_t address) {
    return dl_iterate_phdr(add_if_holder, &(code_search){digest, address}) != 0;
}
#endif

/* ---- Files ---- */

static prefix_name digest_file(const mapped_file *file, disk_store *store) {
    prefix_name digest = {0};
    int64_t version[MAPPED_FILE_VERSION_SIZE];
    bool has_version = mapped_file_version(file, version);
    prefix_name note = prefix_name_add(digest, version, sizeof version);
    if (has_version && disk_store_read(store, note, &digest, sizeof digest)) {
        disk_store_restamp(store, note, disk_store_now());
        return digest;
    }
    digest = (prefix_name){0};
    for (size_t at = 0; at < file->size; at += STRETCH_BYTES) {
        size_t length = (size_t)min64(STRETCH_BYTES, (int64_t)(file->size - at));
        add_bytes(&digest, file->data + at, length);
        region_release_file_pages(file->data + at, length);
    }
    if (has_version && !mapped_file_has_changed(file))
        disk_store_write(store, note, &digest, sizeof digest, disk_store_now());
    return digest;
}

static lathe_status add_model_file(prefix_name *digest, const model_file *source, disk_store *store,
                                   lathe_error *error) {
    const char *config = json_object_to_json_string(model_file_config(source));
    if (!config) return FAIL_MEMORY(error);
    add_bytes(digest, config, strlen(config));
    for (size_t i = 0; i < model_file_mapping_count(source); i++) {
        const mapped_file *file = model_file_mapping_at(source, i);
        if (!file) continue;
        prefix_name contents = digest_file(file, store);
        add_bytes(digest, &contents, sizeof contents);
    }
    return LATHE_OK;
}

lathe_status fingerprint_model(const model_spec *spec, const device *d, disk_store *store,
                               prefix_name *fingerprint, lathe_error *error) {
    const runner_info *info = &d->info;
    const int64_t settings[] = {
        spec->kv_type,
        spec->options.context, /* which may choose the rotary frequencies */
        d->plan->op_count,     /* with a draft head or without */
        (int64_t)info->block_bytes,
        (int64_t)info->window_block_bytes,
        (int64_t)info->state_bytes,
        info->placement.tables,
        info->placement.expert_layers,
        info->placement.layers,
    };
    *fingerprint = (prefix_name){0};
    add_bytes(fingerprint, settings, sizeof settings);
    add_bytes(fingerprint, info->device, strlen(info->device)); /* names the instruction set */
    const uintptr_t code[] = {(uintptr_t)fingerprint_model, (uintptr_t)d->backend->submit,
                              (uintptr_t)expf};
    for (size_t i = 0; i < COUNT_OF(code); i++)
        if (!add_code_around(fingerprint, code[i]))
            return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                        "cannot keep a cache on disk, as this build cannot find its own code");
    TRY(add_model_file(fingerprint, spec->source, store, error));
    return spec->head_source ? add_model_file(fingerprint, spec->head_source, store, error)
                             : LATHE_OK;
}
