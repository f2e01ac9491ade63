/* A LoRA adapter for byte_model.h's model: a GGUF file, or PEFT's folder in fuzz_unpack's form. */
#include "support/fuzz.h"

#include <string.h>

static lathe_model *base;

static void free_base(void) { lathe_model_free(base); }

static void load_base(void) {
    setenv("LATHE_CPU", "plain", 0);
    lathe_model_options options = {
        .size = sizeof options, .device = "cpu", .threads = 1, .context = 32};
    REQUIRE(lathe_model_load(fuzz_chat_model(), &options, &base, NULL) == LATHE_OK);
    REQUIRE(atexit(free_base) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!base) load_base();
    fuzz_folder();
    bool is_gguf = size >= 4 && memcmp(data, "GGUF", 4) == 0;
    const char *path = is_gguf ? fuzz_write("adapter.gguf", data, size, 1 << 16)
                               : fuzz_unpack((fuzz_input){data, size});
    lathe_error error;
    lathe_model *adapted;
    if (!fuzz_succeeded(lathe_model_adapt(base, path, &adapted, &error), &error)) return 0;
    float logits[32 * FUZZ_MASK_WORDS];
    fuzz_succeeded(lathe_logits(adapted, (lathe_token[]){1, 2}, 2, 1, logits, &error), &error);
    lathe_model_free(adapted);
    return 0;
}
