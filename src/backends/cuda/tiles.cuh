/* What the two kernels for larger steps share: their jobs, and their ending.
 *
 * A job multiplies a band of strips by a tile of tokens, over all of the slices or some. Each warp
 * turns its own strips into f16 in its registers, as the first operand. The tile is the second, and
 * lies in shared memory. */
#pragma once

#include "backends/cuda/multiply.cuh"

constexpr int TILE_WARPS = 8; /* that multiply */

struct tile_job {
    cuda_product product;
    cuda_split_space split;
    int first_bands[CUDA_MAX_PARTS], bands;
    int tiles; /* with experts, the most that there could be */
    int splits;
    int stages, stage_bytes; /* in a ring; a stage is a slice of the tile, then the band's windows */
    int window;              /* the widest */
};

inline tile_job job_for(const cuda_product &product, const cuda_split_space &split, int band) {
    tile_job job = {};
    job.product = product, job.split = split, job.splits = 1;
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

template <int Band> struct tile_task {
    int tile, split, group; /* the splits of one sum have the same group */
    int part, first_strip;
    int first_slice, end_slice;

    /* Jobs that run together share what is larger: a band, or an expert's tile. */
    __device__ __forceinline__ tile_task(const tile_job &job, unsigned index) {
        const cuda_product &p = job.product;
        split = index % job.splits, group = index / job.splits;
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

    __device__ const uint8_t *input_slice(const cuda_operand &input, int slice) const {
        size_t index = (size_t)tile * slices_of(input) + slice;
        return reinterpret_cast<const uint8_t *>(input.halves + index * input.tile * CUDA_SLICE);
    }
};

/* What the ending needs to know of one token of a tile. */
struct alignas(16) tile_token {
    token_scaling scaling;
    int row; /* of the output; negative if there is no token */
    int slot;
};

__device__ __forceinline__ tile_token read_token(const cuda_product &p, int slot) {
    bool is_dense = p.role == ROLE_DENSE;
    int held = is_dense ? lesser(slot, p.tokens - 1) : slot;
    int row = is_dense ? (slot == held ? slot : -1) : p.groups.slot_visits[slot];
    float2 squares = reinterpret_cast<const float2 *>(p.input.squares)[held];
    return {{p, p.input.factors[held], squares, 0.0F}, row, slot};
}

/* A warp's sums: [strip][4 (token / 8) + 2 side + token % 2], for tokens 2 t and 2 t + 1 of each
 * eight in lane 4 g + t. */
template <int Tile, int Strips> struct tile_sums {
    static constexpr int BAND = TILE_WARPS * Strips, TOKENS = Tile / 4; /* of a lane */
    float values[Strips][Tile / 2] = {};
    unsigned units[Strips];

    __device__ static int lane() { return threadIdx.x % WARP; }
    __device__ static int token_of(int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; }
    __device__ static constexpr int index_of(int i, int side) { return i / 2 * 4 + 2 * side + i % 2; }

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

    /* The lane's two outputs of one strip. */
    struct strip_view {
        int columns[2]; /* negative past the matrix's end */
        float units[2], biases[2];

        __device__ float value(int side, float sum, const tile_token &token) const {
            return sum * units[side] * token.scaling.factor + biases[side];
        }
    };

    __device__ __forceinline__ strip_view view_of(const cuda_part &part, int expert, int strip,
                                                  unsigned strip_units) const {
        strip_view view;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            int column = cuda_output_of(&part.matrix, strip, side, lane() / 4);
            bool is_inside = column < part.matrix.rows;
            view.columns[side] = is_inside ? column : -1;
            view.units[side] = unit_in(strip_units, side);
            view.biases[side] = is_inside && part.biases[side]
                                    ? __ldg(part.biases[side] + expert * part.matrix.rows + column)
                                    : 0.0F;
        }
        return view;
    }

    __device__ static __forceinline__ void write_floats(const cuda_product &p,
                                                        const cuda_part &part,
                                                        const strip_view &view,
                                                        const tile_token *tokens,
                                                        const float (&sums)[Tile / 2]) {
        constexpr int AT_ONCE = lesser(TOKENS, Strips > 1 ? 16 : 8);
        unsigned width = part.matrix.rows;
#pragma unroll
        for (int first = 0; first < TOKENS; first += AT_ONCE) {
            float addends[AT_ONCE][2] = {};
#pragma unroll
            for (int i = 0; i < 2 * AT_ONCE; i++) {
                int row = tokens[token_of(first + i / 2)].row, column = view.columns[i % 2];
                if (p.addend && (row | column) >= 0)
                    addends[i / 2][i % 2] = p.addend[(size_t)row * width + column];
            }
#pragma unroll
            for (int i = 0; i < 2 * AT_ONCE; i++) {
                const tile_token &token = tokens[token_of(first + i / 2)];
                int side = i % 2, column = view.columns[side];
                float value = view.value(side, sums[index_of(first + i / 2, side)], token);
                if ((token.row | column) >= 0)
                    part.out[(size_t)token.row * width + column] = value + addends[i / 2][side];
            }
        }
    }

    __device__ static __forceinline__ void write_gated(const cuda_product &p,
                                                       const strip_view &view,
                                                       const tile_token *tokens,
                                                       const float (&sums)[Tile / 2]) {
        if (view.columns[0] < 0) return;
        uint16_t *first = half_at(p.output, tokens[0].slot, view.columns[0]);
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            const token_scaling scaling = tokens[token_of(i)].scaling;
            auto value = [&](int side) {
                return view.value(side, sums[index_of(i, side)], {scaling, 0, 0});
            };
            first[token_of(i) * LINE] =
                half_bits(activate(p.activation, value(0), value(1)) * scaling.stretch);
        }
    }

    /* Few files have gates and ups of two types, so this is kept small and not quick. */
    __device__ static __forceinline__ void write_gated_apart(const cuda_product &p,
                                                             const strip_view &view,
                                                             const tile_token *tokens,
                                                             const float (&sums)[Tile / 2]) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float ups[TOKENS];
#pragma unroll
            for (int i = 0; i < TOKENS; i++) ups[i] = sums[index_of(i, side)];
#pragma unroll 1
            for (int i = 0; i < TOKENS; i++) {
                const tile_token &token = tokens[token_of(i)];
                int column = view.columns[side];
                if ((token.row | column) < 0) continue;
                float gate = p.gates[(size_t)token.row * p.output.width + column];
                float value = activate(p.activation, gate, view.value(side, ups[i], token));
                *half_at(p.output, token.slot, column) = half_bits(value * token.scaling.stretch);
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
#pragma unroll
        for (int s = 0; s < Strips; s++) {
            const strip_view view = view_of(part, expert, first_strip + s, units[s]);
            if (part.matrix.is_gated)
                write_gated(p, view, tokens, values[s]);
            else if (p.gates)
                write_gated_apart(p, view, tokens, values[s]);
            else
                write_floats(p, part, view, tokens, values[s]);
        }
        if (!cuda_has_gate(&p) || first_strip > 0) return;
        for (const tile_token *token = tokens + lane(); token < tokens + Tile; token += WARP) {
            if (token->row < 0) continue;
            p.output.factors[token->slot] = inverse_of(token->scaling.stretch);
            clear_padding(p.output, token->slot, 0, 1);
        }
    }
};
