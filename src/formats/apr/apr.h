/* APR version 2, the container of the aprender project: what its reader and writer share.
 *
 *     header, JSON metadata, tensor index, tensors, and perhaps a CRC-32 of all that
 *
 * Each part and each tensor starts at a multiple of 64. Numbers are little-endian. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define APR_MAGIC "APR" /* with its zero byte */

enum { APR_VERSION = 2, APR_ALIGNMENT = 64, APR_FLAG_ROW_MAJOR = 0x0400 };

typedef struct __attribute__((packed)) apr_header {
    char magic[4];
    uint8_t major_version, minor_version;
    uint16_t flags;
    uint32_t tensor_count;
    uint64_t metadata_offset;
    uint32_t metadata_bytes;
    uint64_t index_offset, data_offset;
    uint32_t checksum;
    uint8_t reserved[20];
} apr_header;

_Static_assert(sizeof(apr_header) == APR_ALIGNMENT, "the header is read in place");

uint32_t apr_header_checksum(const apr_header *header);

/* The member of the metadata that holds every GGUF key of a model that lathe wrote, but for the
 * tokenizer's arrays. APR has no keys for rotary scaling, windows or recurrent layers. */
#define APR_GGUF_SETTINGS "lathe.gguf"

/* A value that APR and GGUF both have a key for. */
typedef struct apr_key {
    const char *apr, *gguf;
} apr_key;

enum { APR_VOCABULARY, APR_MERGES, APR_SCORES, APR_TOKEN_TYPES, APR_ARRAY_COUNT };
extern const apr_key APR_ARRAYS[APR_ARRAY_COUNT];
extern const apr_key APR_PLAIN_KEYS[]; /* ends with NULLs */

typedef struct apr_setting {
    const char *apr[4]; /* every spelling; the first is the one to write */
    const char *hugging_face;
    const char *gguf; /* without the architecture's prefix */
} apr_setting;

extern const apr_setting APR_SETTINGS[]; /* ends with NULLs */
