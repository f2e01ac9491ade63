/* A text, then a tokenizer's files in fuzz_unpack's form. GGUF's tokenizers are fuzz_gguf.c's. */
#include "support/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_input input = {data, size};
    char *text = fuzz_take_text(&input);
    fuzz_try_tokenizer(fuzz_unpack(input), text);
    free(text);
    return 0;
}
