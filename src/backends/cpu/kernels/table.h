/* Compiles every kernel for the including file's vectors, into the table KERNEL_TABLE. */
#pragma once

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/floats.h"
#include "backends/cpu/kernels/gathered.h"
#include "backends/cpu/kernels/low_bit.h"
#include "backends/cpu/kernels/low_rank.h"
#include "backends/cpu/kernels/quantised.h"
#include "backends/cpu/kernels/recurrent.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/scan.h"
#ifdef MULTIPLIES_SHORTS
#include "backends/cpu/kernels/shorts.h"
#endif

const cpu_kernels KERNEL_TABLE = {
    .name = KERNEL_TABLE_NAME,
    .panel_rows = PANEL_ROWS,
    .multiply_quantised[SCALING_CHUNK][4] = multiply_chunk_4,
    .multiply_quantised[SCALING_CHUNK][5] = multiply_chunk_5,
    .multiply_quantised[SCALING_CHUNK][8] = multiply_chunk_8,
    .multiply_quantised[SCALING_CHUNK_MINIMUM][2] = multiply_chunk_minimum_2,
    .multiply_quantised[SCALING_CHUNK_MINIMUM][3] = multiply_chunk_minimum_3,
    .multiply_quantised[SCALING_CHUNK_MINIMUM][4] = multiply_chunk_minimum_4,
    .multiply_quantised[SCALING_CHUNK_MINIMUM][5] = multiply_chunk_minimum_5,
    .multiply_quantised[SCALING_CHUNK_MINIMUM][6] = multiply_chunk_minimum_6,
    .multiply_quantised[SCALING_CHUNK_MINIMUM][8] = multiply_chunk_minimum_8,
    .multiply_quantised[SCALING_PAIR_MINIMUM][4] = multiply_pair_minimum_4,
    .multiply_quantised[SCALING_CHUNK_EXPONENT][4] = multiply_chunk_exponent_4,
    .multiply_quantised[SCALING_CHUNK_TABLE][4] = multiply_chunk_table_4,
    .multiply_quantised[SCALING_GROUP][3] = multiply_group_3,
    .multiply_quantised[SCALING_GROUP][6] = multiply_group_6,
    .multiply_quantised[SCALING_GROUP_MINIMUM][2] = multiply_group_minimum_2,
    .multiply_quantised[SCALING_GROUP_MINIMUM][4] = multiply_group_minimum_4,
    .multiply_quantised[SCALING_GROUP_MINIMUM][5] = multiply_group_minimum_5,
    .multiply_quantised[SCALING_GROUP_FLOAT][4] = multiply_group_float_4,
    .multiply_low_bit[TYPE_IQ1_S] = multiply_iq1_s,
    .multiply_low_bit[TYPE_IQ1_M] = multiply_iq1_m,
    .multiply_low_bit[TYPE_IQ2_XXS] = multiply_iq2_xxs,
    .multiply_low_bit[TYPE_IQ2_XS] = multiply_iq2_xs,
    .multiply_low_bit[TYPE_IQ2_S] = multiply_iq2_s,
    .multiply_low_bit[TYPE_IQ3_XXS] = multiply_iq3_xxs,
    .multiply_low_bit[TYPE_IQ3_S] = multiply_iq3_s,
    .multiply_low_bit[TYPE_TQ1_0] = multiply_tq1_0,
    .multiply_low_bit[TYPE_TQ2_0] = multiply_tq2_0,
    .multiply_low_bit[TYPE_Q1_0] = multiply_q1_0,
    .multiply_low_bit[TYPE_Q2_0] = multiply_q2_0,
    .multiply_floats[ELEMENT_F32] = multiply_f32,
    .multiply_floats[ELEMENT_F16] = multiply_f16,
    .multiply_floats[ELEMENT_BF16] = multiply_bf16,
    .multiply_floats[ELEMENT_INT8] = multiply_int8,
    .multiply_floats[ELEMENT_FP8] = multiply_fp8,
#ifdef MULTIPLIES_SHORTS
    .multiply_shorts = multiply_shorts,
    .round_to_shorts = round_to_shorts,
    .round_shares = round_shares,
#endif
    .quantise[INPUT_CHUNKS] = quantise_chunks,
    .quantise[INPUT_PAIRS] = quantise_pairs,
    .quantise[INPUT_STRIPS] = quantise_strip,
    .quantise[INPUT_INTERLEAVED] = quantise_interleaved,
    .normalise = normalise,
    .normalise_layer = normalise_layer,
    .gate = gate,
    .scale = scale_row,
    .dot = dot,
    .convolve = convolve,
    .shrink = shrink,
    .delta_rule = delta_rule,
    .scan = scan_slab,
    .exponentiate = exponentiate,
    .score_gathered = score_gathered,
    .weigh_gathered = weigh_gathered,
    .blend = blend,
    .round_to_f16 = round_to_f16,
};
