/* GGUF's numbers for tensor types, which APR uses too. */
#pragma once

#include "quant/quant.h"

block_type gguf_type_of_number(uint32_t number); /* or TYPE_COUNT */
int gguf_number_of_type(block_type type);        /* or -1 */
/* The name of a type that lathe lacks, or NULL. */
const char *gguf_other_type_name(uint32_t number);
