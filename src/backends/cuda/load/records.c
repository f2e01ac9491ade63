#include "backends/cuda/load/records.h"

#include <string.h>

#include "base/common.h"
#include "quant/codebook.h"

static const block_type TYPES[] = {
    [FORM_IQ1_S] = TYPE_IQ1_S,   [FORM_IQ1_M] = TYPE_IQ1_M,   [FORM_IQ2_XXS] = TYPE_IQ2_XXS,
    [FORM_IQ2_XS] = TYPE_IQ2_XS, [FORM_IQ2_S] = TYPE_IQ2_S,   [FORM_IQ3_XXS] = TYPE_IQ3_XXS,
    [FORM_IQ3_S] = TYPE_IQ3_S,   [FORM_TERNARY] = TYPE_TQ1_0, [FORM_SIGNS] = TYPE_Q1_0};

static const int POWERS_OF_THREE[] = {1, 3, 9, 27};

bool records_describe(block_type type, cuda_codebook *book) {
    for (cuda_form form = 0; form < COUNT_OF(TYPES); form++) {
        if (TYPES[form] != type) continue;
        cuda_record r = cuda_record_of(form);
        *book = (cuda_codebook){NULL, r.indexes ? CUDA_CHUNK / r.indexes << r.index_bits : 0, form};
        return true;
    }
    return false;
}

/* IQ1's values go down to -9. Only a power of two times a scale is exact in f16. */
int records_zero(cuda_form form) { return cuda_record_of(form).shifts ? 16 : form == FORM_TERNARY; }

/* In IQ1, a set sign bit gives the lower of a level's two values, and so a shift of 0. */
void records_write_codebook(const block_info *info, const cuda_codebook *book, uint8_t *entries) {
    cuda_record r = cuda_record_of(book->form);
    for (int at = 0; at < book->bytes; at++) {
        int index = at / (CUDA_CHUNK / r.indexes), value = at % (CUDA_CHUNK / r.indexes);
        if (info->codebook) {
            int code = codebook_level(info->codebook, index, value) + !r.signs * CODEBOOK_SIGN;
            entries[at] = (uint8_t)(info->code_table[code] + records_zero(book->form));
        } else {
            entries[at] = (uint8_t)(index / POWERS_OF_THREE[value % 4] % 3);
        }
    }
}

/* TQ1_0 and Q1_0, as if their files had a codebook. */
static void index_codes(const block_info *info, const unpacked_block *block, codebook_block *out) {
    memset(out, 0, sizeof *out);
    for (int i = 0; info->code_bits == 1 && i < info->block_values; i++)
        out->signs[i / 8] |= (uint8_t)((info->code_table[block->codes[i]] < 0) << i % 8);
    for (int i = 0; info->code_bits > 1 && i < info->block_values; i++)
        out->indexes[i / 4] += (uint16_t)(block->codes[i] * POWERS_OF_THREE[i % 4]);
}

/* As cuda_record_sign_at has them. The product copies bit i of a nibble to the foot of byte i. */
static uint32_t sign_word(const uint8_t *signs) {
    uint32_t word = 0;
    for (int four = 0; four < CUDA_CHUNK / 4; four++) {
        uint32_t nibble = signs[four / 2] >> four % 2 * 4 & 15;
        word |= (nibble * 0x204081 & 0x01010101) << cuda_record_sign_at(4 * four);
    }
    return word;
}

/* Returns where the next field goes. */
static int put_field(record *out, int at, int bits, uint32_t value) {
    uint64_t field = (value & (((uint64_t)1 << bits) - 1)) << at % 32;
    out->words[at / 32] |= (uint32_t)field;
    if (at % 32 + bits > 32) out->words[at / 32 + 1] |= (uint32_t)(field >> 32);
    return at + bits;
}

void records_from_block(const block_info *info, cuda_form form, const uint8_t *block,
                        unpacked_block *scales, record *out) {
    codebook_block read;
    if (info->codebook) {
        info->codebook->read(block, &read);
        *scales = (unpacked_block){.scale = read.scale};
        memcpy(scales->group_scales, read.group_scales, BLOCK_MAX_VALUES / info->group_values);
    } else {
        block_unpack(info, block, scales);
        index_codes(info, scales, &read);
    }
    cuda_record r = cuda_record_of(form);
    for (int chunk = 0; chunk < info->block_values / CUDA_CHUNK; chunk++, out++) {
        const uint8_t *signs = &read.signs[chunk * CUDA_CHUNK / 8];
        *out = (record){0};
        int at = put_field(out, 0, r.signs, sign_word(signs));
        for (int i = 0; i < r.shifts; i++) at = put_field(out, at, 1, !signs[i]);
        for (int i = 0; i < r.indexes; i++)
            at = put_field(out, at, r.index_bits, read.indexes[chunk * r.indexes + i]);
        for (int i = 0; i < r.scales; i++)
            at = put_field(out, at, r.scale_bits, read.group_scales[chunk * r.scales + i] / 2);
    }
}
