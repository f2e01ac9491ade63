/* A tiny Llama with random weights, written to a temporary folder. Token t < 256 is the byte t. */
#pragma once

#include <stdint.h>

enum {
    BYTE_MODEL_STOP = 256,
    BYTE_MODEL_VOCABULARY = 288,
    BYTE_MODEL_WIDTH = 64,
    BYTE_MODEL_LAYERS = 2,
    BYTE_MODEL_CONTEXT = 4096,
};

/* `pooling` is "lasttoken", "mean" or "cls". Returns the folder's path. */
char *byte_model_write(const char *pooling);
/* Deletes the folder, and frees its path. */
void byte_model_remove(char *folder);

/* The same seed gives the same run of numbers on every machine. */
static inline uint32_t random_below(uint64_t *seed, uint32_t limit) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 33) % limit;
}
