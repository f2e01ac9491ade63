/* A GGUF file: as it is, and then with room for its tensors. */
#include "support/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_folder();
    fuzz_try_tokenizer(fuzz_write("model.gguf", data, size, 0), "a b<s>\xc3\xa9\n\n 12");
    fuzz_try_model(fuzz_write("model.gguf", data, size, 4 << 20));
    return 0;
}
