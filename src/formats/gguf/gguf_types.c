#include "formats/gguf/gguf_types.h"

#include "base/common.h"

static const struct {
    uint32_t id;
    block_type type;
} supported_types[] = {
    {0, TYPE_F32},   {1, TYPE_F16},   {2, TYPE_Q4_0},    {3, TYPE_Q4_1},
    {6, TYPE_Q5_0},  {7, TYPE_Q5_1},  {8, TYPE_Q8_0},    {12, TYPE_Q4_K},
    {13, TYPE_Q5_K}, {14, TYPE_Q6_K}, {30, TYPE_BF16},   {39, TYPE_MXFP4},
    {10, TYPE_Q2_K}, {11, TYPE_Q3_K}, {20, TYPE_IQ4_NL}, {23, TYPE_IQ4_XS},
};

static const char *const other_type_names[] = {
    [9] = "Q8_1",   [15] = "Q8_K",  [16] = "IQ2_XXS", [17] = "IQ2_XS", [18] = "IQ3_XXS",
    [19] = "IQ1_S", [21] = "IQ3_S", [22] = "IQ2_S",   [24] = "I8",     [25] = "I16",
    [26] = "I32",   [27] = "I64",   [28] = "F64",     [29] = "IQ1_M",  [34] = "TQ1_0",
    [35] = "TQ2_0", [40] = "NVFP4", [41] = "Q1_0",    [42] = "Q2_0",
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
