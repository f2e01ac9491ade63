/* The first bytes of a GGUF or safetensors file, as a pull reads them. */
#include "hub/headers.h"
#include "support/fuzz.h"

static uint64_t survey(const uint8_t *data, size_t length, uint64_t file_size) {
    buffer found = {0};
    uint64_t needed = header_survey(data, length, file_size, &found);
    REQUIRE(needed <= file_size);
    REQUIRE(needed <= length || found.length == 0);
    const header_span *spans = (const header_span *)found.data;
    for (size_t i = 0; i < found.length / sizeof *spans; i++)
        REQUIRE(needed <= spans[i].start && spans[i].start < spans[i].end &&
                spans[i].end <= file_size);
    buffer_free(&found);
    return needed;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint64_t file_size = size + (1 << 20), needed = survey(data, size, file_size);
    /* A shorter start, if it shows the format, never asks for more than the header. */
    if (size >= 8) REQUIRE(survey(data, size / 2, file_size) <= needed);
    return 0;
}
