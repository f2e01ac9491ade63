/* An APR file's header, tensor index and checksums. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "formats/apr/apr_private.h"
#include "formats/gguf/gguf_types.h"

#define IMPORT_AGAIN "; make it again from the original model, with `lathe convert`"

enum { MAX_METADATA_BYTES = 1 << 28 }; /* far above any real file's */

/* ---- The header ---- */

uint32_t apr_header_checksum(const apr_header *header) {
    uLong before = crc32(0, (const Bytef *)header, offsetof(apr_header, checksum));
    return (uint32_t)crc32(before, header->reserved, sizeof header->reserved);
}

static lathe_status check_version(const mapped_file *file, const char *path, lathe_error *error) {
    const char *magic = file->size >= 4 ? (const char *)file->data : "none";
    if (memcmp(magic, "APRN", 4) == 0)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s is an APRN file, the old APR version 1 for classical models, and holds no "
                    "language model; lathe reads APR version 2",
                    path);
    if (memcmp(magic, "APR1", 4) == 0 || memcmp(magic, "APR2", 4) == 0)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s is in %.4s, a layout from before APR version 2" IMPORT_AGAIN, path, magic);
    if (memcmp(magic, APR_MAGIC, 4) != 0)
        return FAIL(error, LATHE_ERROR_FORMAT, "%s is corrupt, or not an APR file" DOWNLOAD_AGAIN,
                    path);
    if (file->size > 5 && file->data[4] != APR_VERSION)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s is APR version %d.%d; lathe reads version 2", path, file->data[4],
                    file->data[5]);
    if (file->size < sizeof(apr_header))
        return FAIL(error, LATHE_ERROR_FORMAT, "%s is truncated inside its header" DOWNLOAD_AGAIN,
                    path);
    return LATHE_OK;
}

static lathe_status check_flags(uint16_t flags, const char *path, lathe_error *error) {
    static const struct {
        uint16_t flag;
        const char *meaning, *remedy;
    } refused[] = {
        {0x0004, "encrypted", "use a copy that is not"},
        {0x0001, "compressed with LZ4", "use a copy that is not"},
        {0x0002, "compressed with Zstandard", "use a copy that is not"},
        {0x0010, "one shard of several", "use a copy in one file"},
        {0x0800, "column-major", "make it again from the original model"},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (flags & refused[i].flag)
            return FAIL(error, LATHE_ERROR_UNSUPPORTED, "%s is %s, which lathe does not read; %s",
                        path, refused[i].meaning, refused[i].remedy);
    return LATHE_OK;
}

static bool lies_within(uint64_t offset, uint64_t bytes, uint64_t size) {
    return offset <= size && bytes <= size - offset;
}

static lathe_status read_header(const mapped_file *file, const char *path, apr_header *h,
                                lathe_error *error) {
    TRY(check_version(file, path, error));
    memcpy(h, file->data, sizeof *h);
    TRY(check_flags(h->flags, path, error));
    if (h->checksum != apr_header_checksum(h))
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: its header's checksum is wrong" DOWNLOAD_AGAIN, path);
    const char *outside = !lies_within(h->metadata_offset, h->metadata_bytes, file->size)
                              ? "metadata"
                          : h->index_offset > file->size ? "tensor index"
                          : h->data_offset > file->size  ? "tensor data"
                                                         : NULL;
    if (outside)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is truncated: the offset or size of its %s leads past the end of the "
                    "file" DOWNLOAD_AGAIN,
                    path, outside);
    if (h->metadata_offset < sizeof *h || h->index_offset > h->data_offset ||
        h->metadata_offset + h->metadata_bytes > h->index_offset)
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: its header's offsets are out of order" DOWNLOAD_AGAIN, path);
    if (h->tensor_count > MAX_TENSORS || h->metadata_bytes > MAX_METADATA_BYTES)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "%s has over a million tensors or 256 MiB of metadata, which are the limits",
                    path);
    return LATHE_OK;
}

/* ---- Types ----
 * Codes are GGUF's, but for APR's own two. Some have a second meaning, which the size tells. */

enum { CODE_OLD_Q4 = 8, CODE_OLD_Q8 = 9, CODE_Q4 = 128, CODE_Q8 = 129 };

static bool has_bytes(const tensor *t, int64_t count, int64_t each) {
    int64_t bytes;
    return !__builtin_mul_overflow(count, each, &bytes) && t->bytes == (uint64_t)bytes;
}

/* The kernels need rows that end where a group of 32 does. */
static bool set_quantised(tensor *t, block_type type, matrix_packing packing) {
    if (tensor_matrix(t).columns % 32 != 0) {
        t->unsupported_type = "quantised in rows that are no multiple of 32";
        return true;
    }
    t->type = type;
    t->packing = packing;
    return true;
}

/* One f32 scale, then signed bytes. */
static bool set_apr_q8(tensor *t) {
    matrix_packing packing = {.kind = PACKING_STREAMS,
                              .group_rows = 1,
                              .group_columns = round_up(tensor_matrix(t).columns, 128),
                              .scales.data = t->data,
                              .codes_are_signed = true};
    t->data += sizeof(float);
    t->bytes -= sizeof(float);
    return set_quantised(t, block_type_zero_point(8, 128, SCALE_F32), packing);
}

static bool set_gguf_type(tensor *t, block_type type, int64_t values) {
    const block_info *info = block_info_of(type);
    int64_t columns = tensor_matrix(t).columns;
    if (!info->code_bits) {
        t->type = type;
        return has_bytes(t, values, info->block_bytes);
    }
    /* Rows are whole blocks, though those of Q4_K may be filled up with zeros to be so. */
    int64_t blocks = columns ? values / columns * divide_up(columns, info->block_values) : 0;
    if ((columns % info->block_values == 0 || type == TYPE_Q4_K) &&
        has_bytes(t, blocks, info->block_bytes))
        return set_quantised(t, type, (matrix_packing){0});
    if (!has_bytes(t, divide_up(values, info->block_values), info->block_bytes) &&
        !has_bytes(t, blocks, info->block_bytes))
        return false;
    if (type == TYPE_Q4_K)
        return set_quantised(t, block_type_affine(4, 32, SCALE_F32),
                             (matrix_packing){.kind = PACKING_FLAT_Q4_K});
    t->unsupported_type = "quantised in rows that are not whole blocks";
    return true;
}

/* False if the size fits no meaning of the code. */
static bool set_type(tensor *t, uint8_t code, int64_t values) {
    static const struct {
        const char *name;
        int bytes;
    } numbers[] = {
        [3] = {"F64", 8}, [4] = {"I32", 4}, [5] = {"I64", 8}, [6] = {"I8", 1}, [7] = {"U8", 1}};
    if (code == CODE_Q8 || code == CODE_OLD_Q8)
        return has_bytes(t, values + (int64_t)sizeof(float), 1) && set_apr_q8(t);
    if ((code == CODE_Q4 || code == CODE_OLD_Q4) && has_bytes(t, divide_up(values, 32), 18))
        return set_quantised(t, TYPE_Q4_0, (matrix_packing){.kind = PACKING_NEIGHBOURS});
    bool may_be_numbers = code < COUNT_OF(numbers) && numbers[code].name;
    if (may_be_numbers && has_bytes(t, values, numbers[code].bytes)) {
        t->unsupported_type = numbers[code].name;
        return true;
    }
    block_type type = gguf_type_of_number(code);
    if (type != TYPE_COUNT) return set_gguf_type(t, type, values);
    t->unsupported_type = gguf_other_type_name(code);
    if (!t->unsupported_type) t->unsupported_type = "unknown to APR version 2";
    return code != CODE_Q4 && !may_be_numbers;
}

/* ---- The index ---- */

typedef struct index_cursor {
    const uint8_t *at, *end;
    bool overran; /* after which every read gives zeros */
} index_cursor;

static const uint8_t *take(index_cursor *c, size_t bytes) {
    c->overran |= bytes > (size_t)(c->end - c->at);
    if (c->overran) return NULL;
    c->at += bytes;
    return c->at - bytes;
}

static uint64_t take_number(index_cursor *c, size_t bytes) {
    uint64_t value = 0;
    const uint8_t *stored = take(c, bytes);
    if (stored) memcpy(&value, stored, bytes);
    return value;
}

static bool take_shape(index_cursor *c, tensor *t) {
    for (uint64_t rank = take_number(c, 1); rank > 0; rank--)
        if (!reader_add_size(t, take_number(c, 8))) return false;
    return true;
}

/* `data` is the file from its first tensor on. Moves `*data_end` past this tensor. */
static lathe_status read_entry(apr_reader *r, index_cursor *c, mapped_file data,
                               uint64_t *data_end) {
    size_t name_length = take_number(c, 2);
    const char *name = (const char *)take(c, name_length);
    uint8_t code = (uint8_t)take_number(c, 1);
    tensor t = {0};
    bool has_shape = take_shape(c, &t);
    uint64_t offset = take_number(c, 8);
    t.bytes = take_number(c, 8);
    if (c->overran || !has_shape || name_length == 0 || memchr(name, 0, name_length))
        return FAIL(r->error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: its tensor index is malformed" DOWNLOAD_AGAIN, r->path);
    t.name = reader_copy_string(r->source, name, name_length);
    if (!t.name) return FAIL_MEMORY(r->error);
    if (!lies_within(offset, t.bytes, data.size))
        return FAIL(r->error, LATHE_ERROR_FORMAT,
                    "%s is truncated: the offset or size of tensor %s leads past the end of the "
                    "file" DOWNLOAD_AGAIN,
                    r->path, t.name);
    if (offset % APR_ALIGNMENT != 0)
        return FAIL(r->error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: tensor %s is not aligned" DOWNLOAD_AGAIN, r->path, t.name);
    if (offset + t.bytes > *data_end) *data_end = offset + t.bytes;
    /* A tied head may be listed with its shape and no bytes. */
    if (t.bytes == 0 && (!strcmp(t.name, "lm_head.weight") || !strcmp(t.name, "output.weight")))
        return LATHE_OK;
    t.data = data.data + offset;
    if (!set_type(&t, code, reader_value_count(&t)))
        return FAIL(r->error, LATHE_ERROR_FORMAT,
                    "%s is corrupt: the size of tensor %s does not fit its shape and its type, "
                    "number %d" DOWNLOAD_AGAIN,
                    r->path, t.name, code);
    return reader_add_tensor(r->source, &t, r->error);
}

static lathe_status read_index(apr_reader *r, const mapped_file *file, const apr_header *h) {
    index_cursor c = {file->data + h->index_offset, file->data + h->data_offset, false};
    if (c.end - c.at >= 3 && memcmp(c.at, "[{\"", 3) == 0)
        return FAIL(r->error, LATHE_ERROR_UNSUPPORTED,
                    "%s is realizar's dump of floats, with JSON for a tensor index" IMPORT_AGAIN,
                    r->path);
    mapped_file data = {.data = c.end, .size = file->size - h->data_offset};
    uint64_t data_end = 0;
    for (uint32_t i = 0; i < h->tensor_count; i++) TRY(read_entry(r, &c, data, &data_end));
    /* Nothing but the length says that there is a footer. */
    if (data.size == (uint64_t)round_up((int64_t)data_end, APR_ALIGNMENT) + sizeof(uint32_t))
        r->source->checksummed = file;
    return reader_index_tensors(r->source, r->path, r->error);
}

/* ---- The file ---- */

/* The format's own tools look for tokenizer.json beside NAME.apr, and for NAME.tokenizer.json. */
static lathe_status set_folder(model_file *source, const char *path, lathe_error *error) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    size_t length = strlen(name) - (reader_ends_with(name, ".apr") ? strlen(".apr") : 0);
    source->folder = slash ? reader_copy_string(source, path, (size_t)(name - path)) : ".";
    source->stem = reader_copy_string(source, name, length);
    return source->folder && source->stem ? LATHE_OK : FAIL_MEMORY(error);
}

static lathe_status read_parts(apr_reader *r) {
    const mapped_file *file;
    apr_header h;
    TRY(reader_map(r->source, r->path, &file, r->error));
    TRY(read_header(file, r->path, &h, r->error));
    TRY(read_index(r, file, &h));
    const char *text = (const char *)file->data + h.metadata_offset;
    TRY(apr_parse_metadata(r, (string_view){text, h.metadata_bytes}));
    TRY(set_folder(r->source, r->path, r->error));
    TRY(apr_adapt_model(r));
    TRY(apr_adapt_tokenizer(r));
    /* A file that is complete must not take settings from whatever else lies in its folder. */
    if (!r->needs_folder) r->source->folder = NULL;
    return LATHE_OK;
}

lathe_status apr_read(model_file *source, const char *path, lathe_error *error) {
    source->apr_path = reader_copy_string(source, path, strlen(path));
    if (!source->apr_path) return FAIL_MEMORY(error);
    apr_reader r = {.source = source, .path = path, .error = error};
    lathe_status status = read_parts(&r);
    json_object_put(r.metadata);
    return status;
}

/* ---- The footer ---- */

enum { PIECE_BYTES = 1 << 24 };

typedef struct summing {
    const uint8_t *data;
    int64_t bytes;
    uLong *sums; /* [pieces] */
} summing;

static int64_t piece_bytes(const summing *s, int64_t piece) {
    return min64(PIECE_BYTES, s->bytes - piece * PIECE_BYTES);
}

static void sum_piece(void *context, int64_t piece, int thread) {
    (void)thread;
    const summing *s = context;
    const uint8_t *start = s->data + piece * PIECE_BYTES;
    s->sums[piece] = crc32(0, start, (uInt)piece_bytes(s, piece));
    region_release_file_pages(start, (size_t)piece_bytes(s, piece));
}

lathe_status model_file_verify(const model_file *source, int threads, lathe_error *error) {
    const mapped_file *file = source->checksummed;
    if (!file) return LATHE_OK;
    uint32_t stated;
    summing s = {file->data, (int64_t)(file->size - sizeof stated), NULL};
    memcpy(&stated, s.data + s.bytes, sizeof stated);
    int64_t pieces = divide_up(s.bytes, PIECE_BYTES);
    thread_pool *pool;
    TRY(thread_pool_create((int)min64(threads ? threads : thread_count_default(), pieces), &pool,
                           error));
    s.sums = malloc((size_t)pieces * sizeof *s.sums);
    if (s.sums) thread_pool_run(pool, pieces, sum_piece, &s);
    thread_pool_free(pool);
    if (!s.sums) return FAIL_MEMORY(error);
    uLong sum = 0;
    for (int64_t i = 0; i < pieces; i++) sum = crc32_combine(sum, s.sums[i], piece_bytes(&s, i));
    free(s.sums);
    if (sum == stated) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_FORMAT,
                "%s is corrupt: its checksum is %08" PRIx32
                ", but its bytes give %08lx" DOWNLOAD_AGAIN,
                source->apr_path, stated, sum);
}
