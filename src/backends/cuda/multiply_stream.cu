/* Products of a few rows, which wait on memory and on each other.
 *
 * A block takes its bands in rounds, one to each team of warps. Each warp streams its own piece of
 * them through its own ring in shared memory, which it fills before it waits for the kernel in
 * front. One tensor-core product serves eight tokens at the cost of one.
 *
 * The chosen experts act as one matrix: stacked on the way to them, and side by side on the way
 * back. Where a band is cut, and the order in which its pieces and a token's experts are added,
 * depend on the matrix and the GPU alone. So a token's bits do not depend on the other tokens.
 *
 * One kernel serves every product, as a step's code must fit in the instruction caches: while memory
 * is busy, each miss costs a microsecond. */
#include "backends/cuda/stream_ending.cuh"
#include "backends/cuda/stream_routing.cuh"

namespace {

/* A block's items are `first`, `first + job.item_step` and so on. */
struct block_task {
    const stream_job &job;
    const cuda_part &part;
    const part_cut &cut;
    const expert_choices &choices;
    int first, end, own_band;

    __device__ static int part_index(const stream_job &job) {
        int index = 0;
#pragma unroll
        for (int i = 1; i < CUDA_MAX_PARTS; i++) index += (int)blockIdx.x >= job.cuts[i].first_block;
        return index;
    }

    __device__ __forceinline__ block_task(const stream_job &job, const expert_choices &choices)
        : job(job), part(job.product.parts[part_index(job)]), cut(job.cuts[part_index(job)]),
          choices(choices), first((blockIdx.x - cut.first_block) * cut.bands_each),
          end(lesser(first + cut.bands_each, cut.bands)), own_band(mixes() ? blockIdx.x : 0) {}

    __device__ bool mixes() const { return job.product.role == ROLE_FROM_EXPERTS; }
    __device__ int round_step() const { return cut.teams * job.item_step; }
    __device__ int turn_of(int item) const {
        return uniform((int)(((float)item + 0.5F) * job.turns_each_item));
    }
    /* The first of its band, among those of one expert; and among those of all. */
    __device__ int strip_of(int item, int turn) const {
        return (own_band + item - turn * job.turn_items) * job.strips;
    }
    __device__ unsigned stored_strip_of(int item, int turn) const {
        return uniform(choices.turn_experts[turn] * part.matrix.strip_count) + strip_of(item, turn);
    }
};

/* A warp's cells on their way: its piece of each of its team's items. */
template <bool Bulk> struct ring {
    const block_task &task;
    int team, piece, first_slice, end_slice;
    uint64_t *barriers;
    uint8_t *stages;
    int window, stage_bytes, stage = 0, phase = 0;
    /* The next cell to ask for. */
    const uint8_t *from = nullptr;
    int next_item, slice;

    __device__ __forceinline__ ring(const block_task &task, stream_shared &shared, int warp)
        : task(task), piece(uniform(quotient(warp, task.cut.teams))),
          first_slice(piece * task.cut.piece_slices),
          end_slice(lesser(first_slice + task.cut.piece_slices, task.part.matrix.slices)),
          barriers(shared.barriers[0] + warp * MOST_STAGES),
          window(cuda_window_bytes(&task.part.matrix)), stage_bytes(task.job.strips * window),
          slice(end_slice) {
        team = warp - piece * task.cut.teams;
        next_item = task.first + team * task.job.item_step;
        stages = block_memory + task.job.rings_at + warp * task.cut.stages * stage_bytes;
    }

    __device__ bool has_piece() const { return piece < task.cut.pieces; }

    __device__ __forceinline__ void ask(int into) {
        const cuda_matrix &matrix = task.part.matrix;
        if (slice == end_slice && next_item < task.end) {
            slice = first_slice;
            from = matrix.strips + cuda_window_at(&matrix, slice) +
                   (size_t)task.stored_strip_of(next_item, task.turn_of(next_item)) *
                       (unsigned)matrix.strip_bytes;
            next_item += task.round_step();
        }
        if (slice < end_slice) {
            uint8_t *to = stages + into * stage_bytes;
            bool is_pair = task.job.strips > 1;
            if constexpr (!Bulk) {
                for (int at = threadIdx.x % WARP * 16; at < window; at += WARP * 16) {
                    copy_async(to + at, from + at);
                    if (is_pair) copy_async(to + window + at, from + matrix.strip_bytes + at);
                }
            } else if (is_leader()) {
                expect_bytes(barriers + into, stage_bytes);
                copy_in_bulk(to, from, window, barriers + into, cache_policy(true));
                if (is_pair)
                    copy_in_bulk(to + window, from + matrix.strip_bytes, window, barriers + into,
                                 cache_policy(true));
            }
            from += slice++ & 1 ? window : matrix.cell_bytes;
        }
        if (!Bulk) commit_copies();
    }

    __device__ __forceinline__ const uint8_t *take() {
        if constexpr (Bulk) {
            wait_for_phase(barriers + stage, phase);
        } else {
            wait_for_all_copies_but(task.cut.stages - 1);
            __syncwarp();
        }
        return stages + stage * stage_bytes;
    }

    __device__ __forceinline__ void give_back() {
        __syncwarp();
        ask(stage);
        if (++stage == task.cut.stages) stage = 0, phase ^= 1;
    }
};

/* While memory is busy, a load from the second-level cache takes as long as several cells. So an
 * input that fits in what is left of the first level is asked for all at once. */
__device__ __forceinline__ void prefetch_input(const cuda_operand &input, stream_shared &shared) {
    constexpr int SECTOR = 2, MOST_LINES = 40 * 1024 / sizeof(uint4);
    int lines = slices_of(input) * input.rows * SLICE_LINES;
#pragma unroll 1
    for (int at = threadIdx.x * SECTOR; at < lines && lines <= MOST_LINES; at += STREAM_THREADS * SECTOR)
        prefetch_to_l1(input.halves + at * LINE, &shared.unread);
}

template <class Kind>
__device__ __forceinline__ void add_cell(const cuda_matrix &matrix, const uint8_t *window, int slice,
                                         const uint4 (&lines)[4], float (&sums)[4]) {
    const cell<Kind> weights(matrix, window, slice, threadIdx.x % WARP);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        unsigned a[4];
        weights.operand(step, a);
        const uint4 &line = lines[step / 2];
        mma_16x8x16(sums, a, step % 2 ? line.z : line.x, step % 2 ? line.w : line.y);
    }
}

template <class Kind, bool Bulk>
__device__ __forceinline__ void add_slices(ring<Bulk> &cells, const uint4 *from, float (&sums)[2][4]) {
    const stream_job &job = cells.task.job;
    const cuda_matrix &matrix = cells.task.part.matrix;
    int slice = cells.first_slice;
#pragma unroll 1
    do {
        uint4 lines[4];
#pragma unroll
        for (int word = 0; word < 4; word++) lines[word] = from[word * WORD_LINES];
        from += job.product.input.rows * SLICE_LINES;
        const uint8_t *windows = cells.take();
        add_cell<Kind>(matrix, windows, slice, lines, sums[0]);
        if (job.strips > 1) add_cell<Kind>(matrix, windows + cells.window, slice, lines, sums[1]);
        cells.give_back();
    } while (++slice < cells.end_slice);
}

/* Sums the warp's piece of an item, and leaves that in its slots. */
template <bool Bulk>
__device__ __forceinline__ void add_item(const cuda_product &p, ring<Bulk> &cells,
                                         stream_shared &shared, int item) {
    const block_task &task = cells.task;
    const cuda_matrix &matrix = task.part.matrix;
    int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, turn = task.turn_of(item);
    const int8_t *visits = shared.choices.visits[turn];
    /* Spare lanes take the first row, and spoil only their own sums. */
    int row = visits[g] < 0 ? 0 : task.mixes() ? visits[g] : g;
    const uint4 *lines = reinterpret_cast<const uint4 *>(p.input.halves) +
                         line_index(p.input, row, cells.first_slice * SLICE_LINES + t);
    unsigned strip = task.stored_strip_of(item, turn);
    const unsigned units[2] = {units_of(matrix, strip), units_of(matrix, strip + task.job.strips - 1)};
    float sums[2][4] = {};
    with_kind(matrix, [&](auto kind) { add_slices<decltype(kind)>(cells, lines, sums); });

    int strip_slots = task.cut.terms * p.tokens * CUDA_SIDE;
    float2 *slots = shared.slots() + (task.mixes() ? 0 : cells.team * task.job.strips * strip_slots);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int token = 2 * t + i, visit = visits[token];
        float share = task.mixes() ? shared.choices.shares[greater(visit, 0)] : 1.0F;
        int rank = task.mixes() ? visit - token * p.router.chosen : 0;
        int at = ((rank * task.cut.pieces + cells.piece) * p.tokens + token) * CUDA_SIDE + g;
#pragma unroll
        for (int s = 0; s < 2; s++) {
            float2 both = make_float2(sums[s][i] * (unit_in(units[s], 0) * share),
                                      sums[s][2 + i] * (unit_in(units[s], 1) * share));
            if (visit >= 0 && s < task.job.strips) slots[at + s * strip_slots] = both;
        }
    }
}

/* What the two spare warps do once. */
__device__ __forceinline__ void do_chores(const cuda_product &p, stream_shared &shared, int which) {
    if (4 * which < p.tokens) measure_tokens(p, shared, 4 * which);
    if (which == 0 || p.output.width % CUDA_SLICE == 0) return;
#pragma unroll 1
    for (int row = blockIdx.x; row < p.output.rows; row += p.output.parts)
        clear_padding(p.output, row, threadIdx.x % WARP, WARP);
}

template <bool Bulk> __device__ __forceinline__ void stream(const stream_job &job) {
    const cuda_product &p = job.product;
    assume(p.input.tile == 0 && p.output.tile == 0);
    stream_shared &shared = shared_memory<stream_shared>();
    int warp = uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP, spare = warp - STREAM_WARPS;
    block_task task(job, shared.choices);
    ring<Bulk> cells(task, shared, warp);
    if constexpr (Bulk)
        if (cells.has_piece() && lane < MOST_STAGES) open_barrier(cells.barriers + lane, 1);
    int within = ALL_WARPS - 1 - warp; /* the strip of each round that this warp ends */
    if (lane < CUDA_FEW_ROWS) shared.squares[within][lane] = {};
    clear_choices(p, shared);
    auto prefetch = [&] {
        prefetch_input(p.input, shared);
        if (spare >= 0) prefetch_measures(p, shared, 4 * spare);
    };
    if (p.role != ROLE_DENSE) {
        wait_for_logits(p);
        if (p.role == ROLE_TO_EXPERTS) prefetch();
        task.end = route(p, shared) * job.turn_items;
    }
    int own_item = cells.has_piece() ? cells.next_item : task.end;
    if (own_item < task.end) {
        prefetch_to_l2(task.part.matrix.units + 2 * task.stored_strip_of(own_item, task.turn_of(own_item)));
#pragma unroll 1
        for (int stage = 0; stage < task.cut.stages; stage++) cells.ask(stage);
    }
    if (p.role != ROLE_TO_EXPERTS) wait_for_earlier_kernels(), prefetch();

    int ended_band = within >> (job.strips - 1);
    bool has_strip = ended_band < (task.mixes() ? 1 : task.cut.teams);
#pragma unroll 1
    for (int round = task.first;;) {
        int round_end = task.mixes() ? task.end : lesser(round + task.round_step(), task.end);
#pragma unroll 1
        for (; own_item < round_end; own_item += task.round_step()) add_item(p, cells, shared, own_item);
        int item = round + ended_band * job.item_step;
        bool ends = has_strip && item < task.end;
        strip_ending ending;
        if (ends) {
            int turn = task.turn_of(item);
            ending.prepare(p, task.part, shared, task.cut.terms, within,
                           task.strip_of(item, turn) + (within & (job.strips - 1)), turn);
        }
        if (spare >= 0 && round == task.first) do_chores(p, shared, spare);
        __syncthreads();
        if (ends) ending.finish(p, task.part, shared, task.cut.terms);
        if (round_end >= task.end && !p.output.halves) break;
        __syncthreads();
        if (round_end >= task.end) break;
        round = round_end;
    }
    if (p.output.halves && warp == 0) leave_squares(p, shared);
    wait_for_prefetches();
}

template <bool Bulk>
__global__ void __launch_bounds__(STREAM_THREADS, Bulk ? 2 : 1)
    stream_kernel(const __grid_constant__ stream_job job) {
    let_next_kernel_start();
    if ((int)blockIdx.x >= job.blocks) return wait_for_earlier_kernels();
    if constexpr (!Bulk || BUILT_FOR_HOPPER) stream<Bulk>(job);
}

/* ---- Cutting ---- */

/* Of slots, in bytes. A token that is not there reads past the last, into the rings. */
constexpr int slot_bytes(int count, int tokens) {
    return count * tokens * CUDA_SIDE * (int)sizeof(float2);
}
constexpr int MOST_SLOTS = 2 * ALL_WARPS;

/* A way to run a product. Its cost is in the time that a scheduler takes to issue a cell. */
struct stream_plan {
    stream_job job = {};
    int strips, ring_room;
    float cost = 0.0F;

    int warps_for(const cuda_matrix &matrix) const {
        return lesser(STREAM_WARPS, ring_room / (strips * cuda_window_bytes(&matrix)));
    }

    /* Each of four schedulers needs nearly three warps to stay busy. */
    float cut_in_pieces(part_cut &cut, const cuda_matrix &matrix, int items, int most_pieces) const {
        constexpr float ROUND = 6.0F, BUSY_WARPS = 2.5F;
        float best = INFINITY, each_slice = strips == 1 ? 1.25F : 2.0F;
        for (int wanted = 1; wanted <= lesser(most_pieces, warps_for(matrix)); wanted++) {
            int slices = pieces_in(matrix.slices, wanted), pieces = pieces_in(matrix.slices, slices);
            int teams = lesser(warps_for(matrix) / pieces, ALL_WARPS / strips);
            if (job.product.role == ROLE_DENSE) teams = lesser(teams, items);
            float warps = (float)pieces_in(lesser(items, teams) * pieces, 4);
            float time = (float)pieces_in(items, teams) *
                         (fmaxf(warps, BUSY_WARPS) * (float)slices * each_slice + ROUND);
            if (time >= best) continue;
            best = time, cut.pieces = pieces, cut.piece_slices = slices, cut.teams = teams;
        }
        return best;
    }

    /* Each block takes bands of one part, and as few bytes as lets one wave take them all. */
    void cut_dense(int places) {
        const cuda_product &p = job.product;
        int step = INT32_MAX;
        int64_t bytes = 0;
        for (int i = 0; i < p.part_count; i++) {
            bytes += (int64_t)job.cuts[i].bands * p.parts[i].matrix.strip_bytes;
            step = lesser(step, p.parts[i].matrix.strip_bytes);
        }
        job.blocks = INT32_MAX;
        for (int64_t each = bytes / places / step * step; job.blocks > greater(places, p.part_count);
             each += step) {
            job.blocks = 0;
            for (int i = 0; i < p.part_count; i++) {
                part_cut &cut = job.cuts[i];
                cut.first_block = job.blocks;
                cut.bands_each = lesser(greater(each / p.parts[i].matrix.strip_bytes, 1), cut.bands);
                job.blocks += pieces_in(cut.bands, cut.bands_each);
            }
        }
        for (int i = 0; i < p.part_count; i++)
            cost = fmaxf(cost, cut_in_pieces(job.cuts[i], p.parts[i].matrix, job.cuts[i].bands_each,
                                             STREAM_WARPS));
    }

    /* As suits one token. */
    void cut_experts(int places) {
        const cuda_matrix &matrix = job.product.parts[0].matrix;
        part_cut &cut = job.cuts[0];
        int chosen = job.product.router.chosen;
        if (job.product.role == ROLE_TO_EXPERTS) {
            job.blocks = job.item_step = places, job.turn_items = cut.bands, cut.bands_each = 1;
            cost = cut_in_pieces(cut, matrix, pieces_in(chosen * cut.bands, places), STREAM_WARPS);
            return;
        }
        job.blocks = cut.bands, job.turn_items = 1;
        cost = (float)pieces_in(cut.bands, places) *
               cut_in_pieces(cut, matrix, chosen, MOST_SLOTS / strips / chosen);
    }

    stream_plan(const cuda_device *device, const cuda_product &product, int strips)
        : strips(strips), ring_room(least_paired_bytes(device) - (int)sizeof(stream_shared) -
                                    slot_bytes(MOST_SLOTS, CUDA_FEW_ROWS)) {
        job.product = product, job.strips = strips, job.item_step = 1;
        for (int i = product.part_count; i < CUDA_MAX_PARTS; i++) job.cuts[i].first_block = INT32_MAX;
        for (int i = 0; i < product.part_count; i++) {
            job.cuts[i].bands = product.parts[i].matrix.strip_count / strips;
            if (product.parts[i].matrix.strip_count % strips) cost = INFINITY;
        }
        if (cost > 0.0F) return;
        if (product.role == ROLE_DENSE)
            cut_dense(device->multiprocessors);
        else
            cut_experts(device->multiprocessors);
        job.product.output.parts = job.blocks;
        if (job.turn_items) job.turns_each_item = 1.0F / (float)job.turn_items;
        for (part_cut &cut : job.cuts)
            cut.terms = cut.pieces * (product.role == ROLE_FROM_EXPERTS ? product.router.chosen : 1);
    }

    void lay_out(int shared_bytes) {
        const cuda_product &p = job.product;
        int slots = 0;
        for (const part_cut *cut = job.cuts; cut < job.cuts + p.part_count; cut++)
            slots = greater(slots, (p.role == ROLE_FROM_EXPERTS ? 1 : cut->teams) * strips *
                                       cut->terms);
        job.rings_at = (int)sizeof(stream_shared) + slot_bytes(slots, p.tokens);
        for (int i = 0; i < p.part_count; i++) {
            part_cut &cut = job.cuts[i];
            int all = cut.teams * cut.pieces * strips * cuda_window_bytes(&p.parts[i].matrix);
            cut.stages = (shared_bytes - job.rings_at) / all;
        }
    }
};

} // namespace

int stream_product(cuda_device *device, const cuda_product &product) {
    stream_plan single(device, product, 1), paired(device, product, 2);
    /* Two strips read the input once. */
    float favour = (float)cuda_tuned(device, "pair_favour", 110) / 100;
    stream_plan &best = paired.cost <= single.cost * favour ? paired : single;
    int shared_bytes = next_paired_bytes(device), blocks = best.job.blocks;
    best.lay_out(shared_bytes);
    int most_stages = device->is_hopper ? cuda_tuned(device, "stages", MOST_STAGES) : MOST_COPY_GROUPS;
    for (part_cut &cut : best.job.cuts) cut.stages = lesser(cut.stages, most_stages);
    if (device->pairs_kernels)
        blocks = pieces_in(blocks, device->multiprocessors) * device->multiprocessors;
    launch(device, "multiplying a few rows",
           device->is_hopper ? stream_kernel<true> : stream_kernel<false>,
           dim3(blocks), STREAM_THREADS, shared_bytes, best.job);
    return best.job.blocks;
}
