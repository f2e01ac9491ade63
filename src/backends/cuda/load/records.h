/* The types that are stored as the records of matrix.h, because plain codes would be much larger
 * than their files. */
#pragma once

#include "backends/cuda/matrix.h"
#include "quant/quant.h"

enum { RECORD_WORDS = 4 };
typedef struct record {
    uint32_t words[RECORD_WORDS];
} record;

/* False for any other type. Leaves out the pointer. */
bool records_describe(block_type type, cuda_codebook *book);
/* The byte of an entry that stands for 0. */
int records_zero(cuda_form form);
/* Writes book->bytes bytes. */
void records_write_codebook(const block_info *info, const cuda_codebook *book, uint8_t *entries);
/* Makes a record of each chunk of a block. Of `scales`, it may leave out the codes. */
void records_from_block(const block_info *info, cuda_form form, const uint8_t *block,
                        unpacked_block *scales, record *out);
