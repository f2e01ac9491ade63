/* Finds which bytes of a GGUF or safetensors file the loader reads before it reads weights. It
 * judges nothing: where a header makes no sense, it stops, and the loader says why. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

typedef struct header_span {
    uint64_t start, end; /* within the file */
    /* If not 0, the span is not fetched: bytes of this value stand in for it. */
    uint8_t filler;
} header_span;

/* `start` is the first `length` bytes of a file of `size`. Returns how many bytes the header has at
 * least. If that is no more than `length`, appends to `spans` each tensor that holds settings. */
uint64_t header_survey(const uint8_t *start, size_t length, uint64_t size, buffer *spans);
