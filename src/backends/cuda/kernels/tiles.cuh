/* What the two kernels for larger steps share: their jobs, and their ending.
 *
 * A job multiplies a band of strips by a tile of tokens, over all of the slices or some. Each warp
 * turns its own strips into f16 in its registers, as the first operand. The tile is the second, and
 * lies in shared memory. */
#pragma once

#include "backends/cuda/kernels/multiply.cuh"

constexpr int TILE_WARPS = 8; /* that multiply */

struct tile_job {
    cuda_product product;
    cuda_split_space split;
    int first_bands[CUDA_MAX_PARTS], bands;
    int tiles; /* with experts, the most that there could be */
    int splits;
    int cluster; /* 2 if neighbouring blocks share their weights, or else 1 */
    int stages,
        stage_bytes; /* in a ring; a stage is a slice of the tile, then the band's windows */
    int window;      /* the widest */
};

inline tile_job job_for(const cuda_product &product, const cuda_split_space &split, int band) {
    tile_job job = {};
    job.product = product, job.split = split, job.splits = job.cluster = 1;
    for (int i = 0; i < product.part_count; i++) {
        job.first_bands[i] = job.bands;
        job.bands += pieces_in(product.parts[i].matrix.strip_count, band);
    }
    job.tiles = pieces_in(product.input.rows, product.input.tile);
    job.window = widest_window(product);
    job.stage_bytes = pieces_in(product.input.tile * CUDA_SLICE * 2 + band * job.window, 128) * 128;
    return job;
}

/* Splits the slices of a small product, so that it fills `places` blocks. Adding up a split costs
 * about as much as `split_cost` slices. Returns the time that the product will take, in slices. */
inline float choose_splits(tile_job &job, int band, int places, float split_cost) {
    int jobs = job.tiles * job.bands, slices = slices_of(job.product.input);
    int floats = jobs * band * CUDA_STRIP * job.product.input.tile;
    float best = (float)(pieces_in(jobs, places) * (slices + 2));
    if (job.product.role != ROLE_DENSE || jobs * TILE_WARPS > job.split.counters) return best;
    for (int splits = 2; splits * jobs <= places && splits * floats <= job.split.floats; splits++) {
        float time = (float)(pieces_in(slices, splits) + 2) + (float)(splits + 4) * split_cost;
        if (time < best && splits <= slices) best = time, job.splits = splits;
    }
    return best;
}

/* With experts, this may be called only after the wait for earlier kernels. */
__device__ __forceinline__ int count_jobs(const tile_job &job) {
    const cuda_product &p = job.product;
    return (p.role == ROLE_DENSE ? job.tiles * job.splits : *p.groups.tile_count) * job.bands;
}

/* What the ending needs to know of one token of a tile. */
struct alignas(16) tile_token {
    token_scaling scaling;
    int at; /* of its row in the output; negative if there is no token */
};

template <int Band> struct tile_task {
    int tile, split, group; /* the splits of one sum have the same group */
    int part, first_strip;
    int first_slice, end_slice;

    /* Jobs that run together share what is larger: a band, or an expert's tile. */
    __device__ __forceinline__ tile_task(const tile_job &job, unsigned index) {
        const cuda_product &p = job.product;
        unsigned rank = index & (job.cluster - 1), of_cluster = index >> (job.cluster - 1);
        split = of_cluster % job.splits, group = of_cluster / job.splits * job.cluster + rank;
        unsigned period = p.role == ROLE_DENSE ? job.tiles : job.bands;
        int slow = (unsigned)group / period, fast = group - slow * period;
        int band = p.role == ROLE_DENSE ? slow : fast;
        tile = p.role == ROLE_DENSE ? fast : slow;
        for (part = 0; part + 1 < p.part_count && band >= job.first_bands[part + 1];) part++;
        first_strip = (band - job.first_bands[part]) * Band;
        unsigned slices = slices_of(p.input);
        first_slice = split * slices / job.splits, end_slice = (split + 1) * slices / job.splits;
    }

    __device__ int expert(const cuda_product &p) const {
        return p.role == ROLE_DENSE ? 0 : p.groups.tile_experts[tile];
    }

    /* Counted over all experts. Past the matrix's end, its last stands in. */
    __device__ unsigned strip_at(const cuda_matrix &matrix, int expert, int within) const {
        return expert * matrix.strip_count + lesser(first_strip + within, matrix.strip_count - 1);
    }

    __device__ __forceinline__ tile_token read_token(const cuda_product &p, int within) const {
        int slot = tile * p.input.tile + within, row = slot < p.tokens ? slot : -1;
        if (p.role == ROLE_DENSE)
            slot = lesser(slot, p.tokens - 1);
        else
            row = p.groups.slot_visits[slot];
        float2 squares = reinterpret_cast<const float2 *>(p.input.squares)[slot];
        return {{p, p.input.factors[slot], squares, 0.0F}, row * p.parts[part].matrix.rows};
    }

    __device__ const uint8_t *input_slice(const cuda_operand &input, int slice) const {
        size_t index = (size_t)tile * slices_of(input) + slice;
        return reinterpret_cast<const uint8_t *>(input.halves + index * input.tile * CUDA_SLICE);
    }
};

/* A warp's sums: [strip][4 (token / 8) + 2 side + token % 2], for tokens 2 t and 2 t + 1 of each
 * eight in lane 4 g + t. */
template <int Tile, int Strips> struct tile_sums {
    static constexpr int BAND = TILE_WARPS * Strips, TOKENS = Tile / 4; /* of a lane */
    float values[Strips][Tile / 2] = {};
    unsigned units[Strips];

    __device__ static int lane() { return threadIdx.x % WARP; }
    __device__ static int token_of(int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; }
    __device__ static constexpr int index_of(int i, int side) {
        return i / 2 * 4 + 2 * side + i % 2;
    }

    /* True in the last warp to add its split, which then has the whole sums. */
    __device__ __forceinline__ bool join_splits(const tile_job &job, const tile_task<BAND> &task,
                                                int warp) {
        constexpr int QUADS = Strips * Tile / 8;
        int counter = task.group * TILE_WARPS + warp;
        float4 *all = reinterpret_cast<float4 *>(job.split.partials) +
                      (size_t)counter * job.splits * QUADS * WARP + lane();
        auto quad = [&](int i) { return &values[i / (Tile / 8)][i % (Tile / 8) * 4]; };
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            all[(task.split * QUADS + i) * WARP] =
                make_float4(quad(i)[0], quad(i)[1], quad(i)[2], quad(i)[3]);
        if (!warp_arrived_last(job.split.arrivals + counter, job.splits)) return false;
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++) quad(i / 4)[i % 4] = 0.0F;
#pragma unroll(QUADS <= 4 ? 3 : 1)
        for (int split = 0; split < job.splits; split++)
#pragma unroll
            for (int i = 0; i < QUADS; i++) {
                float4 part = __ldcg(all + (split * QUADS + i) * WARP);
                quad(i)[0] += part.x, quad(i)[1] += part.y, quad(i)[2] += part.z;
                quad(i)[3] += part.w;
            }
        return true;
    }

    /* The lane's two outputs of each strip. */
    struct lane_outputs {
        int columns[Strips]; /* of side 0 */
        bool has[Strips][2];
        float units[Strips][2], biases[Strips][2];
    };

    __device__ __forceinline__ lane_outputs outputs_of(const cuda_part &part, int expert,
                                                       int first_strip) const {
        const cuda_matrix &matrix = part.matrix;
        lane_outputs o;
#pragma unroll
        for (int i = 0; i < 2 * Strips; i++) {
            int s = i / 2, side = i % 2;
            int column = cuda_output_of(&matrix, first_strip + s, side, lane() / 4);
            if (side == 0) o.columns[s] = column;
            o.has[s][side] = column < matrix.rows;
            o.units[s][side] = unit_in(units[s], side);
            o.biases[s][side] = load_if(o.has[s][side] && part.biases[side],
                                        part.biases[side] + expert * matrix.rows + column);
        }
        return o;
    }

    __device__ __forceinline__ float value_of(const lane_outputs &o, int s, int side, int i,
                                              float factor) const {
        return values[s][index_of(i, side)] * o.units[s][side] * factor + o.biases[s][side];
    }

    /* A lane's sides are eight columns apart, and so are its strips. */
    template <bool Adds>
    __device__ __forceinline__ void write_floats(const float *addend, float *out,
                                                 const lane_outputs &o,
                                                 const tile_token *tokens) const {
        constexpr int SIDES = 2 * Strips, AT_ONCE = lesser(TOKENS, Tile > 64 ? 16 / Strips : 8);
        addend += o.columns[0], out += o.columns[0];
#pragma unroll
        for (int first = 0; first < TOKENS; first += AT_ONCE) {
            float addends[AT_ONCE][SIDES] = {};
#pragma unroll
            for (int i = 0; Adds && i < AT_ONCE; i++) {
                int at = tokens[token_of(first + i)].at;
#pragma unroll
                for (int k = 0; k < SIDES; k++)
                    addends[i][k] =
                        load_if(at >= 0 && o.has[k / 2][k % 2], addend + at + k * CUDA_SIDE);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const tile_token token = tokens[token_of(first + i)];
#pragma unroll
                for (int k = 0; k < SIDES; k++) {
                    float value = value_of(o, k / 2, k % 2, first + i, token.scaling.factor);
                    store_if(token.at >= 0 && o.has[k / 2][k % 2], out + token.at + k * CUDA_SIDE,
                             Adds ? value + addends[i][k] : value);
                }
            }
        }
    }

    /* Slots without a token are written too, and never read into another's sums. */
    __device__ __forceinline__ void write_gated(const cuda_product &p, const lane_outputs &o,
                                                int first_slot, const tile_token *tokens) const {
#pragma unroll
        for (int s = 0; s < Strips; s++) {
            uint16_t *first = p.output.halves + half_index(p.output, first_slot, o.columns[s]);
#pragma unroll
            for (int i = 0; i < TOKENS; i++) {
                const token_scaling scaling = tokens[token_of(i)].scaling;
                float value = activate(p.activation, value_of(o, s, 0, i, scaling.factor),
                                       value_of(o, s, 1, i, scaling.factor));
                store_if(o.has[s][0], first + token_of(i) * LINE,
                         half_bits(value * scaling.stretch));
            }
        }
    }

    /* Few files have gates and ups of two types, so this is kept small and not quick. */
    __device__ __forceinline__ void write_gated_apart(const cuda_product &p, const lane_outputs &o,
                                                      int first_slot,
                                                      const tile_token *tokens) const {
#pragma unroll
        for (int k = 0; k < 2 * Strips; k++) {
            int s = k / 2, side = k % 2, column = o.columns[0] + k * CUDA_SIDE;
            float sums[TOKENS];
#pragma unroll
            for (int i = 0; i < TOKENS; i++) sums[i] = values[s][index_of(i, side)];
#pragma unroll 1
            for (int i = 0; i < TOKENS; i++) {
                const tile_token &token = tokens[token_of(i)];
                if (token.at < 0 || !o.has[s][side]) continue;
                float up = sums[i] * o.units[s][side] * token.scaling.factor + o.biases[s][side];
                float value = activate(p.activation, p.gates[token.at + column], up);
                p.output.halves[half_index(p.output, first_slot + token_of(i), column)] =
                    half_bits(value * token.scaling.stretch);
            }
        }
    }

    __device__ __forceinline__ void read_units(const cuda_matrix &matrix,
                                               const tile_task<BAND> &task, int expert, int warp) {
#pragma unroll
        for (int s = 0; s < Strips; s++)
            units[s] = units_of(matrix, task.strip_at(matrix, expert, warp * Strips + s));
    }

    __device__ __forceinline__ void finish(const tile_job &job, const tile_task<BAND> &task,
                                           int expert, int warp, const tile_token *tokens) {
        const cuda_product &p = job.product;
        const cuda_part &part = p.parts[task.part];
        int first_strip = task.first_strip + warp * Strips;
        if (first_strip >= part.matrix.strip_count) return;
        if (job.splits > 1 && !join_splits(job, task, warp)) return;
        const lane_outputs outputs = outputs_of(part, expert, first_strip);
        int first_slot = task.tile * Tile;
        if (part.matrix.is_gated)
            write_gated(p, outputs, first_slot, tokens);
        else if (p.gates)
            write_gated_apart(p, outputs, first_slot, tokens);
        else if (p.addend)
            write_floats<true>(p.addend, part.out, outputs, tokens);
        else
            write_floats<false>(part.out, part.out, outputs, tokens);
        if (!cuda_has_gate(&p) || first_strip > 0) return;
#pragma unroll 1
        for (int i = lane(); i < Tile; i += WARP) {
            if (tokens[i].at < 0) continue;
            p.output.factors[first_slot + i] = inverse_of(tokens[i].scaling.stretch);
            clear_padding(p.output, first_slot + i, 0, 1);
        }
    }
};
