/* GGUF's numbers for types. APR uses those of tensors too. */
#pragma once

#include "quant/quant.h"

block_type gguf_type_of_number(uint32_t number); /* or TYPE_COUNT */
int gguf_number_of_type(block_type type);        /* or -1 */
/* The name of a type that lathe lacks, or NULL. */
const char *gguf_other_type_name(uint32_t number);

/* The types of settings. */
typedef enum value_type {
    VALUE_U8,
    VALUE_I8,
    VALUE_U16,
    VALUE_I16,
    VALUE_U32,
    VALUE_I32,
    VALUE_F32,
    VALUE_BOOL,
    VALUE_STRING,
    VALUE_ARRAY,
    VALUE_U64,
    VALUE_I64,
    VALUE_F64,
    VALUE_TYPE_COUNT,
} value_type;
