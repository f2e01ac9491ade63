/* An APR file: a header, its metadata up to a form feed, then its index. The header is given the
 * right checksum, and the right offsets unless its last byte is set. Tensors are zeros. */
#include <string.h>

#include "base/common.h"
#include "formats/apr/apr.h"
#include "support/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_folder();
    apr_header header;
    if (size < sizeof header) {
        fuzz_try_model(fuzz_write("model.apr", data, size, 0));
        return 0;
    }
    memcpy(&header, data, sizeof header);
    const uint8_t *text = data + sizeof header, *end = memchr(text, '\f', size - sizeof header);
    bool is_as_given = header.reserved[sizeof header.reserved - 1] || !end;
    if (!is_as_given) {
        header.metadata_offset = sizeof header;
        header.metadata_bytes = (uint32_t)(end - text);
        header.index_offset = (uint64_t)(end + 1 - data);
        header.data_offset = (uint64_t)round_up((int64_t)size, APR_ALIGNMENT);
    }
    header.checksum = apr_header_checksum(&header);
    buffer file = {0};
    buffer_append(&file, &header, sizeof header);
    buffer_append(&file, text, size - sizeof header);
    REQUIRE(!file.failed);
    const char *path = fuzz_write("model.apr", file.data, size, is_as_given ? 0 : 1 << 20);
    fuzz_try_tokenizer(path, "a b<s>\xc3\xa9\n\n 12");
    fuzz_try_model(path);
    buffer_free(&file);
    return 0;
}
