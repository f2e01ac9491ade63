#include "formats/gguf/gguf_types.h"

#include "base/common.h"

static const struct {
    uint32_t id;
    block_type type;
} supported_types[] = {
    {0, TYPE_F32},     {1, TYPE_F16},      {2, TYPE_Q4_0},   {3, TYPE_Q4_1},     {6, TYPE_Q5_0},
    {7, TYPE_Q5_1},    {8, TYPE_Q8_0},     {12, TYPE_Q4_K},  {13, TYPE_Q5_K},    {14, TYPE_Q6_K},
    {30, TYPE_BF16},   {39, TYPE_MXFP4},   {10, TYPE_Q2_K},  {11, TYPE_Q3_K},    {20, TYPE_IQ4_NL},
    {23, TYPE_IQ4_XS}, {19, TYPE_IQ1_S},   {29, TYPE_IQ1_M}, {16, TYPE_IQ2_XXS}, {17, TYPE_IQ2_XS},
    {22, TYPE_IQ2_S},  {18, TYPE_IQ3_XXS}, {21, TYPE_IQ3_S}, {34, TYPE_TQ1_0},   {35, TYPE_TQ2_0},
    {41, TYPE_Q1_0},   {42, TYPE_Q2_0},
};

static const char *const other_type_names[] = {
    [9] = "Q8_1", [15] = "Q8_K", [24] = "I8",    [25] = "I16",     [26] = "I32",
    [27] = "I64", [28] = "F64",  [40] = "NVFP4", [43] = "F8_E4M3", /* which only GGUF files may
                                                                      have: see gguf_scales.c */
};

block_type gguf_type_of_number(uint32_t number) {
    for (size_t i = 0; i < COUNT_OF(supported_types); i++)
        if (supported_types[i].id == number) return supported_types[i].type;
    return TYPE_COUNT;
}

int gguf_number_of_type(block_type type) {
    for (size_t i = 0; i < COUNT_OF(supported_types); i++)
        if (supported_types[i].type == type) return (int)supported_types[i].id;
    return -1;
}

const char *gguf_other_type_name(uint32_t number) {
    return number < COUNT_OF(other_type_names) ? other_type_names[number] : NULL;
}
