/* Compiles every kernel for the including file's vectors, into the table KERNEL_TABLE. */
#pragma once

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/quantised.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/rows.h"

#define KERNEL_ENTRY(kind, bits) [SCALING_##kind][bits] = multiply_##kind##_##bits,

const cpu_kernels KERNEL_TABLE = {
    .name = KERNEL_TABLE_NAME,
    .panel_rows = PANEL_ROWS,
    .multiply_quantised = {EACH_QUANTISED_KERNEL(KERNEL_ENTRY)},
    .multiply_floats[ELEMENT_F32] = multiply_f32,
    .multiply_floats[ELEMENT_F16] = multiply_f16,
    .multiply_floats[ELEMENT_BF16] = multiply_bf16,
    .multiply_floats[ELEMENT_INT8] = multiply_int8,
    .multiply_floats[ELEMENT_FP8] = multiply_fp8,
    .quantise[INPUT_CHUNKS] = quantise_chunks,
    .quantise[INPUT_PAIRS] = quantise_pairs,
    .quantise[INPUT_STRIPS] = quantise_strip,
    .normalise = normalise,
    .gate = gate,
    .scale = scale_row,
    .dot = dot,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .exponentiate = exponentiate,
    .blend = blend,
    .round_to_f16 = round_to_f16,
};
