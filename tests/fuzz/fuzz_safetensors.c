/* A Hugging Face folder, in fuzz_unpack's form: settings, weights and their index. */
#include "support/fuzz.h"

#include <string.h>

static const char TOKENIZER[] = "{\"model\": {\"vocab\": {\"a\": 0}, \"merges\": []}}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *folder = fuzz_unpack((fuzz_input){data, size});
    fuzz_write("tokenizer.json", TOKENIZER, strlen(TOKENIZER), 0);
    fuzz_try_model(folder);
    return 0;
}
