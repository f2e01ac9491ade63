/* Products of the low-bit types and int8 activations. backends/cpu/low_bit.h describes the bytes.
 *
 * A strip's entries are all looked up first. One token then multiplies weights as they are formed;
 * for more they are stored as bytes, and tiles that every type shares multiply those. */
#pragma once

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/quantised.h"
#include "backends/cpu/low_bit.h"

/* Weights are multiplied as codes of 8 bits, or of 5 where they fit and that is quicker. */
enum { NARROW_BITS = PAIRED_PARTIALS ? 5 : 8 };

INLINE int low_bit_width(low_bit_format f) { return f.is_wide ? 8 : NARROW_BITS; }

/* The steps that are summed in integers. */
INLINE int low_bit_run(low_bit_format f) { return f.group_values == 16 ? 4 : CHUNK_STEPS; }

typedef words chunk_codes[CHUNK_STEPS][2];

/* ---- Activations ---- */

static void quantise_interleaved(const float *x, int chunks, quantised_strip *out) {
    uint16_t pairs[STRIP_GROUPS][8] = {0};
    uint32_t halves[STRIP_GROUPS], steps[STRIP_GROUPS][4];
    out->interleaved_scale = chunks == STRIP_CHUNKS /* the usual length has straight code */
                                 ? quantise(x, STRIP_COLUMNS, (int8_t *)pairs)
                                 : quantise(x, chunks * CHUNK_COLUMNS, (int8_t *)pairs);
    for (int g = 0; g < STRIP_GROUPS; g++)
        for (int s = 0; s < 4; s++) steps[g][s] = pairs[g][s] | (uint32_t)pairs[g][4 + s] << 16;
    memcpy(out->codes, steps, sizeof steps);
    add_groups(out->codes, false, halves);
    uint32_t zero = 1 << (NARROW_BITS - 1);
    for (int g = 0; g < STRIP_GROUPS; g++) out->short_starts[g] = start_of(halves[g], 16, zero);
    for (int c = 0; c < STRIP_CHUNKS; c++)
        out->long_starts[c] = start_of(halves[2 * c] + halves[2 * c + 1], 32, zero);
}

/* ---- Entries ---- */

/* For one run and half of the panel: the entries of its even bytes, and those of its odd ones. */
typedef words run_entries[2];

enum { BATCH_RUNS = 4 }; /* that are looked up together, which hides the latency */

/* The indexes of a batch of runs, as [run][half]: their low bytes, and the bits above those. */
INLINE void load_indexes(low_bit_format f, const uint8_t *packed, int first, words *low,
                         words *tops) {
    int runs = planes_word(f);
    UNROLLED (int i = 0; i < 2 * BATCH_RUNS; i++) {
        low[i] = load_half(packed, first + i / 2, i % 2);
        tops[i] = (words){0};
        UNROLLED (int bit = 0; bit < f.bits - 8; bit++) {
            words plane = load_half(packed, runs + bit * runs / 8 + first / 8, i % 2) >> first % 8;
            tops[i] |= move_bits(plane, 1, i / 2, bit);
        }
    }
}

/* Replaces each 16-bit index by its entry. A gather instruction is slower than plain loads. */
static __attribute__((noinline)) void load_entries(const uint16_t *restrict table, int count,
                                                   uint8_t *restrict indexes) {
    for (const uint8_t *end = indexes + 2 * count; indexes < end;)
        UNROLLED (int i = 0; i < 16; i++, indexes += 4) {
            uint32_t two;
            memcpy(&two, indexes, sizeof two);
            two = table[two & 0xffff] | (uint32_t)table[two >> 16] << 16;
            __asm__("" : "+r"(two)); /* or the compiler builds vectors, lane by lane */
            memcpy(indexes, &two, sizeof two);
        }
}

INLINE void look_up_entries(low_bit_format f, const low_bit_tables *tables, const uint8_t *packed,
                            run_entries *out) {
    int runs = planes_word(f);
    words low[2 * BATCH_RUNS], tops[2 * BATCH_RUNS];
#ifdef PERMUTES_ENTRIES
    if (can_permute_entries()) {
#pragma GCC unroll 1
        for (int first = 0; first < runs; first += BATCH_RUNS) {
            /* Or the compiler keeps the tables in registers from batch to batch, and spills. */
            __asm__ volatile("" : "+r"(tables));
            load_indexes(f, packed, first, low, tops);
            permute_entries(tables->entry_bytes[0], tables->entry_bytes[1], f.bits, 2 * BATCH_RUNS,
                            low, tops, out + 2 * first);
        }
        return;
    }
#endif
#pragma GCC unroll 1
    for (int first = 0; first < runs; first += BATCH_RUNS) {
        load_indexes(f, packed, first, low, tops);
        UNROLLED (int i = 0; i < 2 * BATCH_RUNS; i++)
            pair_bytes(low[i], tops[i], out[2 * first + i]);
    }
    load_entries(tables->entries, runs * 4 * PANEL_ROWS, (uint8_t *)out);
}

/* ---- Weights ---- */

typedef struct low_bit_strip {
    const uint8_t *packed; /* its words */
    int chunks;
    const uint8_t *ahead;              /* the first line to ask for... */
    size_t line_stride, chunk_stride;  /* ...and from it to a chunk's next, and the next chunk's */
    uint8_t weights[4][16];            /* as codes */
    floats factors[STRIP_GROUPS][2];   /* for each run of steps */
    run_entries entries[2 * MAX_RUNS]; /* [run][half] */
} low_bit_strip;

INLINE void decode_factors(low_bit_format f, const block_info *type, const uint8_t *scales,
                           low_bit_strip *s) {
    UNROLLED (int h = 0; h < 2; h++) {
        if (f.coding != CODING_ENTRIES) {
            for (int c = 0; c < s->chunks; c++)
                s->factors[c][h] = load_scales(
                    SCALE_F16, scales + c * CHUNK_COLUMNS / f.group_values * VECTOR_BYTES, h);
            continue;
        }
        floats scale = load_scales(SCALE_F16, scales, h) *
                       float_from_bits((uint32_t)(127 - type->scale_shift) << 23);
        uint32_t mask = f.sign_values == CHUNK_COLUMNS ? 7 : 15;
        UNROLLED (int g = 0; g < STRIP_COLUMNS / f.group_values; g++) {
            words halved = load_half(s->packed, groups_word(f) + g / 8, h) >> g % 8 * 4 & mask;
            s->factors[g][h] = multiply_add(to_floats((ints)halved), scale + scale, scale);
        }
    }
}

/* The top bit of each nibble is the sign for steps 2 * pair and 2 * pair + 1. */
INLINE words signs_of_pair(low_bit_format f, const low_bit_strip *s, int c, int pair, int half) {
    if (f.sign_values == 1) return load_half(s->packed, signs_word(f) + c, half) << (3 - pair);
    if (f.sign_values == CHUNK_COLUMNS)
        return (words)((ints)(load_half(s->packed, groups_word(f), half) << (28 - 4 * c)) >> 31);
    words plane = load_half(s->packed, signs_word(f), half) << (7 - c);
    return (words)((shorts)(pair < 2 ? plane << 8 : plane) >> 15);
}

/* Two steps, each with a sign above its level. */
INLINE words nibbles_of_pair(low_bit_format f, const low_bit_strip *s, int c, int pair, int half) {
    words levels = f.entry_values == 8 ? s->entries[2 * c + half][pair / 2] >> pair % 2 * 2
                                       : s->entries[4 * c + pair / 2 * 2 + half][pair % 2];
    return levels ^ ((levels ^ signs_of_pair(f, s, c, pair, half)) & each_byte(0x88));
}

/* Of a coding that is not ternary. */
INLINE words low_bit_codes(low_bit_format f, const low_bit_strip *s, int c, int step, int half) {
    int in_nibble = f.coding == CODING_BITS ? 4 / f.bits : 1, nibble = step / in_nibble;
    words nibbles = f.coding == CODING_BITS ? load_half(s->packed, c * f.bits + nibble / 2, half)
                                            : nibbles_of_pair(f, s, c, nibble / 2, half);
    return look_up(s->weights[step % in_nibble], move_bits(nibbles, 4, nibble % 2 * 4, 0));
}

/* Tripling a fraction brings up its next digit. The 128 that was added stays as it is. */
INLINE words ternary_codes(const uint8_t *packed, int strip_step, int half) {
    unsigned_bytes fraction = (unsigned_bytes)load_half(packed, strip_step / TERNARY_DIGITS, half);
    UNROLLED (int digit = 0; digit < strip_step % TERNARY_DIGITS; digit++)
        fraction += fraction + fraction;
    signed_bytes centred = (signed_bytes)fraction;
    unsigned_bytes zero = (unsigned_bytes)each_byte(1 << (NARROW_BITS - 1));
    return (words)(zero + (unsigned_bytes)(centred < -42) - (unsigned_bytes)(centred > 42));
}

INLINE words codes_at(low_bit_format f, const low_bit_strip *s, int c, int step, int half) {
    if (f.coding == CODING_TERNARY) return ternary_codes(s->packed, c * CHUNK_STEPS + step, half);
    return low_bit_codes(f, s, c, step, half);
}

INLINE int low_bit_chunk_lines(low_bit_format f) {
    return (int)divide_up(PANEL_ROWS * (int64_t)low_bit_row_bytes(f, STRIP_CHUNKS),
                          STRIP_CHUNKS * CACHE_LINE);
}

/* A strip's indexes are all needed at once, so it asks one strip further ahead than it is told. */
INLINE void aim_ahead(low_bit_format f, const read_ahead *ahead, low_bit_strip *s) {
    size_t bytes = PANEL_ROWS * low_bit_row_bytes(f, STRIP_CHUNKS), lines = low_bit_chunk_lines(f);
    s->ahead = address_ahead(ahead->from, ahead->window ? ahead->done / lines : bytes);
    s->line_stride = ahead->window ? ahead->window / lines : CACHE_LINE;
    s->chunk_stride = ahead->window ? CACHE_LINE : bytes / STRIP_CHUNKS;
}

/* ---- Products ---- */

INLINE void dot_steps(const words (*steps)[2], int bits, const quantised_strip *x, int c, int first,
                      int count, int tokens, ints partial[][2]) {
#ifdef MULTIPLIES_MATRICES
    if (tokens > 1) {
        matrix_run((const uint8_t *)steps, x, c * CHUNK_COLUMNS, first, count, tokens, partial);
        return;
    }
#endif
    if (tokens == 1 && count == CHUNK_STEPS && !PAIRED_PARTIALS) {
        /* Each dot product waits for the last, so two sums would leave the processor idle. */
        const int8_t *codes = x->codes + c * CHUNK_COLUMNS;
        ints sums[4] = {partial[0][0], partial[0][1]};
        UNROLLED (int i = 0; i < 2 * CHUNK_STEPS; i++)
            sums[i % 4] = dot_step(sums[i % 4], steps[i / 2][i % 2], codes, i / 2, bits);
        UNROLLED (int h = 0; h < 2; h++) partial[0][h] = sums[h] + sums[2 + h];
        return;
    }
    UNROLLED (int step = first; step < first + count; step++) {
        if (tokens == QUANTISED_TILE) prefetch_next_tile(x, tokens, c, step);
        UNROLLED (int i = 0; i < 2 * tokens; i++)
            partial[i / 2][i % 2] = dot_step(partial[i / 2][i % 2], steps[step][i % 2],
                                             x[i / 2].codes + c * CHUNK_COLUMNS, step, bits);
    }
}

/* Adds the products of one chunk to totals[token][half]. */
INLINE void add_chunk(const words (*steps)[2], const low_bit_strip *s, int bits, int run, int c,
                      const quantised_strip *x, int tokens, floats totals[][2]) {
    ints partial[QUANTISED_TILE][2];
    UNROLLED (int step = 0; step < CHUNK_STEPS; step += run) {
        int at = c * (CHUNK_STEPS / run) + step / run;
        UNROLLED (int t = 0; t < tokens; t++) {
            const int32_t *starts = run == CHUNK_STEPS ? x[t].long_starts : x[t].short_starts;
            partial[t][0] = partial[t][1] =
                bits == 8 && CENTRES_BYTES ? (ints){0} : splat_word(starts + at);
        }
        dot_steps(steps, bits, x, c, step, run, tokens, partial);
        UNROLLED (int i = 0; i < 2 * tokens; i++)
            totals[i / 2][i % 2] = multiply_add(finish_partial(partial[i / 2][i % 2], bits),
                                                s->factors[at][i % 2], totals[i / 2][i % 2]);
    }
}

INLINE void add_totals(floats totals[][2], const quantised_strip *x, int tokens, float *sums) {
    UNROLLED (int i = 0; i < 2 * tokens; i++, sums += LANES)
        store_floats(sums, multiply_add(totals[i / 2][i % 2], splat(x[i / 2].interleaved_scale),
                                        load_floats(sums)));
}

/* Runs tiles of `tile` tokens from `done` for as long as they fit; returns how many are done. */
INLINE int multiply_byte_tiles(chunk_codes *codes, const low_bit_strip *s, int bits, int run,
                               const quantised_strip *x, int done, int tokens, int tile,
                               float *sums) {
    for (; tile <= QUANTISED_TILE && done + tile <= tokens; done += tile) {
        floats totals[QUANTISED_TILE][2] = {0};
        for (int c = 0; c < s->chunks; c++)
            add_chunk((const words(*)[2])codes[c], s, bits, run, c, x + done, tile, totals);
        add_totals(totals, x + done, tile, sums + (size_t)done * PANEL_ROWS);
    }
    return done;
}

/* An odd token goes first, as the rest may want the codes arranged for pairs of tokens. */
INLINE void multiply_bytes(chunk_codes *codes, const low_bit_strip *s, int bits, int run,
                           const quantised_strip *x, int tokens, float *sums) {
    int done = multiply_byte_tiles(codes, s, bits, run, x, 0, tokens % 2, 1, sums);
#ifdef MULTIPLIES_MATRICES
    for (int c = 0; c < s->chunks; c++) arrange_as_matrices(codes[c], bits);
#endif
    UNROLLED (int tile = QUANTISED_TILE; tile > 0; tile -= 2)
        done = multiply_byte_tiles(codes, s, bits, run, x, done, tokens, tile, sums);
}

#define BYTES_KERNEL(name, bits, run)                                                      \
    static __attribute__((noinline)) void name(chunk_codes *codes, const low_bit_strip *s, \
                                               const quantised_strip *x, int tokens,       \
                                               float *sums) {                              \
        multiply_bytes(codes, s, bits, run, x, tokens, sums);                              \
    }
BYTES_KERNEL(multiply_short_runs, 8, 4)
BYTES_KERNEL(multiply_long_runs, 8, CHUNK_STEPS)
BYTES_KERNEL(multiply_short_narrow_runs, NARROW_BITS, 4)
BYTES_KERNEL(multiply_long_narrow_runs, NARROW_BITS, CHUNK_STEPS)

INLINE void form_chunk(low_bit_format f, const low_bit_strip *s, int c, chunk_codes out) {
    UNROLLED (int line = 0; line < low_bit_chunk_lines(f); line++)
        prefetch_near(s->ahead, c * s->chunk_stride + line * s->line_stride);
    UNROLLED (int i = 0; i < 2 * CHUNK_STEPS; i++)
        out[i / 2][i % 2] = codes_at(f, s, c, i / 2, i % 2);
}

INLINE void form_and_add_chunk(low_bit_format f, const low_bit_strip *s, int c,
                               const quantised_strip *x, floats totals[1][2]) {
    chunk_codes codes; /* in registers */
    form_chunk(f, s, c, codes);
    add_chunk((const words(*)[2])codes, s, low_bit_width(f), low_bit_run(f), c, x, 1, totals);
}

/* Ternary words run on from chunk to chunk, so each chunk of theirs has its own code. */
INLINE void multiply_one_token(low_bit_format f, const low_bit_strip *s, const quantised_strip *x,
                               float *sums) {
    floats totals[1][2] = {0};
    if (f.coding == CODING_TERNARY) {
        UNROLLED (int c = 0; c < STRIP_CHUNKS; c++) form_and_add_chunk(f, s, c, x, totals);
    } else {
        for (int c = 0; c < s->chunks; c++) form_and_add_chunk(f, s, c, x, totals);
    }
    add_totals(totals, x, 1, sums);
}

INLINE void multiply_many_tokens(low_bit_format f, const low_bit_strip *s, const quantised_strip *x,
                                 int tokens, float *sums) {
    chunk_codes codes[STRIP_CHUNKS];
    if (f.coding == CODING_TERNARY) {
        UNROLLED (int c = 0; c < STRIP_CHUNKS; c++) form_chunk(f, s, c, codes[c]);
    } else {
        for (int c = 0; c < s->chunks; c++) form_chunk(f, s, c, codes[c]);
    }
    bool is_short = low_bit_run(f) < CHUNK_STEPS;
    if (low_bit_width(f) == 8)
        (is_short ? multiply_short_runs : multiply_long_runs)(codes, s, x, tokens, sums);
    else
        (is_short ? multiply_short_narrow_runs : multiply_long_narrow_runs)(codes, s, x, tokens,
                                                                            sums);
}

FOR_EACH_TYPE void multiply_low_bit(block_type id, const block_info *type, const uint8_t *bytes,
                                    const read_ahead *ahead, int chunks, const quantised_strip *x,
                                    int tokens, float *sums) {
    low_bit_format f = low_bit_format_of(id);
    const low_bit_tables *tables = &low_bit_tables_by_type[id - TYPE_IQ1_S];
    low_bit_strip s;
    s.packed = bytes + (size_t)low_bit_blocks(f, chunks) * VECTOR_BYTES;
    s.chunks = chunks;
    aim_ahead(f, ahead, &s);
    for (int t = 0; t < (f.coding == CODING_BITS ? 4 / f.bits : 1); t++)
        for (int i = 0; i < 16; i++)
            s.weights[t][i] = (uint8_t)(tables->weights[t][i] + (1 << (low_bit_width(f) - 1)));
    if (f.coding == CODING_ENTRIES) look_up_entries(f, tables, s.packed, s.entries);
    decode_factors(f, type, bytes, &s);
    if (tokens == 1)
        multiply_one_token(f, &s, x, sums);
    else
        multiply_many_tokens(f, &s, x, tokens, sums);
}

#define LOW_BIT_KERNEL(name, id)                                                            \
    static void name(const block_info *type, const uint8_t *strip, const read_ahead *ahead, \
                     int chunks, const quantised_strip *x, int tokens, float *sums) {       \
        multiply_low_bit(id, type, strip, ahead, chunks, x, tokens, sums);                  \
    }
LOW_BIT_KERNEL(multiply_iq1_s, TYPE_IQ1_S)
LOW_BIT_KERNEL(multiply_iq1_m, TYPE_IQ1_M)
LOW_BIT_KERNEL(multiply_iq2_xxs, TYPE_IQ2_XXS)
LOW_BIT_KERNEL(multiply_iq2_xs, TYPE_IQ2_XS)
LOW_BIT_KERNEL(multiply_iq2_s, TYPE_IQ2_S)
LOW_BIT_KERNEL(multiply_iq3_xxs, TYPE_IQ3_XXS)
LOW_BIT_KERNEL(multiply_iq3_s, TYPE_IQ3_S)
LOW_BIT_KERNEL(multiply_tq1_0, TYPE_TQ1_0)
LOW_BIT_KERNEL(multiply_tq2_0, TYPE_TQ2_0)
LOW_BIT_KERNEL(multiply_q1_0, TYPE_Q1_0)
LOW_BIT_KERNEL(multiply_q2_0, TYPE_Q2_0)
