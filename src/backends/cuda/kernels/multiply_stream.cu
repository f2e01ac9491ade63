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
 * One kernel serves every product, as a step's code must fit in the instruction caches: while
 * memory is busy, each miss costs a microsecond. Types with codebooks have a second. */
#include "backends/cuda/kernels/stream_ending.cuh"
#include "backends/cuda/kernels/stream_routing.cuh"

namespace {

/* Wider cells need the registers, and read less of the input for each byte anyway. Records are
 * as wide once they have been looked up. */
__host__ __device__ constexpr bool may_pair(cuda_codes codes) {
    return codes != CODES_BOOK && cuda_code_bits(codes) < 8;
}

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
        for (int i = 1; i < CUDA_MAX_PARTS; i++)
            index += (int)blockIdx.x >= job.cuts[i].first_block;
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
    int window, stage_bytes;
    /* The stage whose turn it is. A warp uses the last of its barriers, which spares a counter. */
    unsigned barrier_at;
    uint8_t *stage;
    int phase = 0;
    /* The next cell to ask for. There is none once `slice` is at the end. */
    const uint8_t *from = nullptr;
    int asked_item, slice;

    __device__ __forceinline__ ring(const block_task &task, int warp)
        : task(task), piece(uniform(quotient(warp, task.cut.teams))),
          first_slice(piece * task.cut.piece_slices),
          end_slice(lesser(first_slice + task.cut.piece_slices, task.part.matrix.slices)),
          window(cuda_window_bytes(&task.part.matrix)), stage_bytes(task.job.strips * window),
          barrier_at(offsetof(stream_shared, barriers) +
                     ((warp + 1) * MOST_STAGES - task.cut.stages) * sizeof(uint64_t)),
          stage(block_memory + task.job.rings_at + warp * task.cut.stages * stage_bytes),
          slice(end_slice) {
        team = warp - piece * task.cut.teams;
        asked_item = task.first + team * task.job.item_step;
    }

    __device__ uint64_t *barrier() const {
        return reinterpret_cast<uint64_t *>(block_memory + barrier_at);
    }
    __device__ bool has_piece() const { return piece < task.cut.pieces; }

    __device__ __forceinline__ void begin_item() {
        const cuda_matrix &matrix = task.part.matrix;
        if (asked_item >= task.end) return;
        slice = first_slice;
        from = matrix.strips + cuda_window_at(&matrix, slice) +
               (size_t)task.stored_strip_of(asked_item, task.turn_of(asked_item)) *
                   (unsigned)matrix.strip_bytes;
    }

    /* Fills the stage whose turn it is, and goes on to the next. */
    __device__ __forceinline__ void refill(int strips) {
        const cuda_matrix &matrix = task.part.matrix;
        if (slice < end_slice) {
            const uint8_t *second = from + (unsigned)matrix.strip_bytes;
            __syncwarp();
            if constexpr (!Bulk) {
                for (int at = threadIdx.x % WARP * 16; at < window; at += WARP * 16) {
                    copy_async(stage + at, from + at);
                    if (strips > 1) copy_async(stage + window + at, second + at);
                }
            } else if (is_leader()) {
                expect_bytes(barrier(), stage_bytes);
                copy_in_bulk(stage, from, window, barrier(), cache_policy(true));
                if (strips > 1)
                    copy_in_bulk(stage + window, second, window, barrier(), cache_policy(true));
            }
            from += (unsigned)(slice & 1 ? window : matrix.cell_bytes);
            if (++slice == end_slice) asked_item += task.round_step(), begin_item();
        }
        if (!Bulk) commit_copies();
        barrier_at += sizeof(uint64_t), stage += stage_bytes;
        if (barrier_at % (MOST_STAGES * sizeof(uint64_t))) return;
        phase ^= 1;
        barrier_at -= task.cut.stages * sizeof(uint64_t), stage -= task.cut.stages * stage_bytes;
    }

    __device__ __forceinline__ void fill() {
        const stream_job &job = task.job;
        const cuda_matrix &matrix = task.part.matrix;
        begin_item();
        int pause = job.pace * uniform(threadIdx.x / WARP);
#pragma unroll 1
        for (int i = -task.cut.stages; i < job.slices_ahead; i++) {
            if (pause && slice + greater(i, 0) < end_slice) __nanosleep(pause);
            pause = job.pace * STREAM_WARPS;
            if (i < 0) {
                refill(job.strips);
            } else if constexpr (Bulk) {
                int lane = threadIdx.x % WARP;
                if (slice + i < end_slice && lane < job.strips)
                    prefetch_in_bulk(from + cuda_window_at(&matrix, slice + i) -
                                         cuda_window_at(&matrix, slice) + lane * matrix.strip_bytes,
                                     window);
            }
        }
        phase = 0;
    }

    __device__ __forceinline__ const uint8_t *take() const {
        if constexpr (Bulk) {
            wait_for_phase(barrier(), phase);
        } else {
            wait_for_all_copies_but(task.cut.stages - 1);
            __syncwarp();
        }
        return stage;
    }
};

/* While memory is busy, a load from the second-level cache takes as long as several cells. So an
 * input that fits in what is left of the first level is asked for all at once. */
template <class Ring>
__device__ __forceinline__ void wait_and_prefetch_input(const Ring &cells, stream_shared &shared) {
    constexpr int SECTOR = 32 / sizeof(uint16_t);
    const stream_job &job = cells.task.job;
    int each = job.prefetches ? job.product.input.rows * CUDA_SLICE : 0;
    int at = cells.first_slice * each + (cells.team * WARP + threadIdx.x % WARP) * SECTOR;
    int end = cells.end_slice * each, step = cells.task.cut.teams * WARP * SECTOR;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (; at < end; at += step) prefetch_to_l1(job.product.input.halves + at, &shared.unread);
}

/* A lone strip's steps alternate between the two sums, so that they do not all wait for each other.
 */
template <class Kind, int Strips, bool Bulk>
__device__ __forceinline__ void add_slices(ring<Bulk> &cells, const uint4 *from,
                                           float (&sums)[2][4]) {
    int slice = cells.first_slice;
#pragma unroll 1
    do {
        uint4 lines[4];
#pragma unroll
        for (int word = 0; word < 4; word++) lines[word] = from[word * WORD_LINES];
        from += cells.task.job.product.input.rows * SLICE_LINES;
        const uint8_t *windows = cells.take();
#pragma unroll
        for (int s = 0; s < Strips; s++) {
            const cell<Kind> weights(cells.task.part.matrix, windows + s * cells.window, slice,
                                     threadIdx.x % WARP, block_memory + cells.task.job.codebook_at);
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                unsigned a[4];
                operand_of(weights, step, a);
                const uint4 &line = lines[step / 2];
                mma_16x8x16(sums[Strips > 1 ? s : step % 2], a, step % 2 ? line.z : line.x,
                            step % 2 ? line.w : line.y);
            }
        }
        cells.refill(Strips);
    } while (++slice < cells.end_slice);
#pragma unroll
    for (int i = 0; Strips == 1 && i < 4; i++) sums[0][i] += sums[1][i];
}

/* The whole warp must call it. */
template <class Note> __device__ __forceinline__ void leave_note(Note &note, const Note &made) {
    __syncwarp();
    if (threadIdx.x % WARP < 4) note = made;
    __syncwarp();
}

/* A lane's part in its warp's piece of an item. */
struct item_work {
    sums_note &note;
    int line;           /* its first, of the input */
    const uint4 *units; /* the line that has the band's */

    /* The whole warp must call it. */
    template <class Ring>
    __device__ __forceinline__ item_work(const cuda_product &p, const Ring &cells, sums_note &note,
                                         int item)
        : note(note) {
        const block_task &task = cells.task;
        int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, turn = task.turn_of(item);
        const int8_t *visits = task.choices.visits[turn];
        /* Spare lanes take the first row, and spoil only their own sums. */
        int row = visits[g] < 0 ? 0 : task.mixes() ? visits[g] : g;
        line = line_among_few(p.input, row, cells.first_slice * SLICE_LINES + t);
        unsigned unit = 2 * task.stored_strip_of(item, turn);
        units = reinterpret_cast<const uint4 *>(task.part.matrix.units) + unit / sizeof(uint4);
        int strip_slots = task.cut.terms * term_slots_for(p.tokens);
        sums_note made;
        made.units_at = unit % sizeof(uint4);
        made.strip_gap = 2 * (task.job.strips - 1) * strip_slots;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int visit = visits[2 * t + i];
            int rank = task.mixes() ? visit - (2 * t + i) * p.router.chosen : 0;
            int slot = (task.mixes() ? 0 : cells.team * task.job.strips * strip_slots) +
                       (rank * task.cut.pieces + cells.piece) * term_slots_for(p.tokens);
            made.slots[i] = visit < 0 ? -1 : 2 * (slot + t * CUDA_SIDE) + i;
            made.shares[i] = task.mixes() ? task.choices.shares[greater(visit, 0)] : 1.0F;
        }
        leave_note(note, made);
    }

    /* Hopper's kernel has no register to hold them. Elsewhere a copy would join the ring's. */
    template <bool Bulk> __device__ __forceinline__ uint4 ask_for_units(uint4 &kept) const {
        if (!Bulk) return __ldg(units);
        if (threadIdx.x % WARP == 0) copy_async(&kept, units);
        commit_copies();
        return {};
    }

    template <bool Books, bool Bulk>
    __device__ __forceinline__ void add_up(const cuda_product &p, ring<Bulk> &cells,
                                           stream_shared &shared, uint4 &kept, uint4 asked) const {
        const block_task &task = cells.task;
        const uint4 *lines = reinterpret_cast<const uint4 *>(p.input.halves) + line;
        float sums[2][4] = {};
        with_kind<Books>(task.part.matrix, [&](auto kind) {
            if constexpr (may_pair(kind.CODES))
                if (task.job.strips > 1) return add_slices<decltype(kind), 2>(cells, lines, sums);
            add_slices<decltype(kind), 1>(cells, lines, sums);
        });
        if (Bulk) wait_for_copies<0>();
        if (!Bulk && threadIdx.x % WARP == 0) kept = asked;
        __syncwarp();
        const sums_note n = note;
        float2 *to = reinterpret_cast<float2 *>(shared.slots() + threadIdx.x % WARP / 4);
        unsigned exponents = (&kept.x)[n.units_at / 4] >> n.units_at % 4 * 8;
        /* A lone strip's sums replace the second's. */
#pragma unroll
        for (int i = 0; i < 2; i++)
#pragma unroll
            for (int s = 1; s >= 0 && n.slots[i] >= 0; s--)
                to[n.slots[i] + s * n.strip_gap] =
                    make_float2(sums[s][i] * unit_in(exponents >> 16 * s, 0) * n.shares[i],
                                sums[s][2 + i] * unit_in(exponents >> 16 * s, 1) * n.shares[i]);
    }
};

/* Has a warp note which strip it ends in a round, if any. Returns the strip's turn, or -1. */
__device__ __forceinline__ int note_ending(const block_task &task, int warp, int round,
                                           ending_note &note) {
    const stream_job &job = task.job;
    int within = ALL_WARPS - 1 - warp, band = within >> (job.strips - 1);
    int item = round + band * job.item_step, turn = -1;
    ending_note made = {};
    if (band < (task.mixes() ? 1 : task.cut.teams) && item < task.end) {
        turn = task.turn_of(item);
        made = strip_ending::locate(job.product, task.part, task.choices, task.cut.terms, within,
                                    task.strip_of(item, turn) + (within & (job.strips - 1)), turn);
    }
    leave_note(note, made);
    return turn;
}

template <bool Bulk, bool Books> __device__ __forceinline__ void stream(const stream_job &job) {
    const cuda_product &p = job.product;
    stream_shared &shared = shared_memory<stream_shared>();
    int warp = uniform(threadIdx.x / WARP), lane = threadIdx.x % WARP, spare = warp - STREAM_WARPS;
    block_task task(job, shared.choices);
    ring<Bulk> cells(task, warp);
    if constexpr (Bulk)
        if (cells.has_piece() && lane < task.cut.stages) open_barrier(cells.barrier() + lane, 1);
    if constexpr (Books)
        copy_codebook<STREAM_THREADS>(block_memory + job.codebook_at, task.part.matrix);
    clear_choices(p, shared);
    if (p.role != ROLE_DENSE) {
        wait_for_logits(p);
        task.end = route(p, shared) * job.turn_items;
    }
    int own_item = cells.has_piece() ? cells.asked_item : task.end;
    if (own_item < task.end) cells.fill();
    if constexpr (Books) {
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
    }

#pragma unroll 1
    for (int round = task.first;;) {
        int round_end = task.mixes() ? task.end : lesser(round + task.round_step(), task.end);
        ending_note &note = shared.ending_notes[warp][lane % 4];
        int turn = note_ending(task, warp, round, note);
        bool has_waited = round > task.first || own_item < round_end;
        bool has_terms = job.has_terms && turn >= 0;
#pragma unroll 1
        for (; own_item < round_end; own_item += task.round_step()) {
            const item_work work(p, cells, shared.sums_notes[warp][lane % 4], own_item);
            uint4 units = work.ask_for_units<Bulk>(shared.unit_lines[warp]);
            /* Doing it again costs little, and nvcc 13.0 crashes on this branch for Blackwell. */
            if (!Bulk || own_item < task.first + task.round_step())
                wait_and_prefetch_input(cells, shared);
            work.add_up<Books>(p, cells, shared, shared.unit_lines[warp], units);
        }
        strip_ending ending = {note};
        if (has_terms) ending.read_weights(p, task.part, shared.choices, turn);
        if (!has_waited) wait_for_earlier_kernels();
        if (has_terms) ending.read_others(job);
        if (round == task.first && spare >= 0 && 4 * spare < p.tokens)
            token_measurer(p, 4 * spare).measure(job, shared);
        ending.finish(job, shared);
        if (round_end >= task.end && job.ending < ENDS_IN_GATE) break;
        __syncthreads();
        if (round_end >= task.end) break;
        round = round_end;
    }

    store_if(job.ending >= ENDS_IN_GATE && (int)threadIdx.x < p.tokens,
             squares_of(p.output, threadIdx.x) + blockIdx.x,
             make_float2(0.0F, __uint_as_float(shared.peaks[threadIdx.x % CUDA_FEW_ROWS])));
    if (p.output.width % CUDA_SLICE != 0)
        for (int row = blockIdx.x; row < p.output.rows; row += job.blocks)
            clear_padding(p.output, row, threadIdx.x, STREAM_THREADS);
    wait_for_prefetches();
}

template <bool Bulk, bool Books>
__global__ void __launch_bounds__(STREAM_THREADS, Bulk ? 2 : 1)
    stream_kernel(const __grid_constant__ stream_job job) {
    let_next_kernel_start();
    if ((int)blockIdx.x >= job.blocks) return wait_for_earlier_kernels();
    if constexpr (!Bulk || BUILT_FOR_HOPPER) stream<Bulk, Books>(job);
}

template <bool Books> auto kernel_for(const cuda_device *device) {
    return device->is_hopper ? stream_kernel<true, Books> : stream_kernel<false, Books>;
}

/* ---- Cutting ---- */

/* Of slots, in bytes. A token that is not there reads past the last, into the rings. */
constexpr int slot_bytes(int count, int tokens) {
    return count * term_slots_for(tokens) * (int)sizeof(float4);
}
constexpr int MOST_SLOTS = 2 * ALL_WARPS;

/* A way to run a product. Its cost is in the time that a scheduler takes to issue a cell. */
struct stream_plan {
    stream_job job = {};
    int strips, ring_room, most_warps;
    float cost = 0.0F;

    int warps_for(const cuda_matrix &matrix) const {
        return lesser(most_warps, ring_room / (strips * cuda_window_bytes(&matrix)));
    }

    /* Each of four schedulers needs nearly three warps to stay busy. */
    float cut_in_pieces(part_cut &cut, const cuda_matrix &matrix, int items,
                        int most_pieces) const {
        constexpr float ROUND = 6.0F, BUSY_WARPS = 2.5F;
        float best = INFINITY, each_slice = strips == 1 ? 1.25F : 2.0F;
        for (int wanted = 1; wanted <= lesser(most_pieces, warps_for(matrix)); wanted++) {
            int slices = pieces_in(matrix.slices, wanted),
                pieces = pieces_in(matrix.slices, slices);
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
        for (int64_t each = bytes / places / step * step;
             job.blocks > greater(places, p.part_count); each += step) {
            job.blocks = 0;
            for (int i = 0; i < p.part_count; i++) {
                part_cut &cut = job.cuts[i];
                cut.first_block = job.blocks;
                cut.bands_each =
                    lesser(greater(each / p.parts[i].matrix.strip_bytes, 1), cut.bands);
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
        : strips(strips),
          ring_room(least_paired_bytes(device) - (int)sizeof(stream_shared) -
                    slot_bytes(MOST_SLOTS, CUDA_FEW_ROWS) - largest_codebook(product)) {
        most_warps = product.role == ROLE_FROM_EXPERTS ? ALL_WARPS : STREAM_WARPS;
        job.product = product, job.strips = strips, job.item_step = 1;
        for (int i = product.part_count; i < CUDA_MAX_PARTS; i++)
            job.cuts[i].first_block = INT32_MAX;
        for (int i = 0; i < product.part_count; i++) {
            job.cuts[i].bands = product.parts[i].matrix.strip_count / strips;
            const cuda_matrix &matrix = product.parts[i].matrix;
            if (strips > 1 && (matrix.strip_count % 2 || !may_pair(matrix.codes))) cost = INFINITY;
        }
        if (cost > 0.0F) return;
        if (product.role == ROLE_DENSE)
            cut_dense(device->multiprocessors);
        else
            cut_experts(device->multiprocessors);
        job.product.output.parts =
            cuda_has_gate(&product) ? job.blocks : product.parts[0].matrix.strip_count;
        job.ending = product.gates             ? ENDS_IN_GATE_APART
                     : cuda_has_gate(&product) ? ENDS_IN_GATE
                     : product.output.halves   ? ENDS_IN_OPERAND
                                               : ENDS_PLAINLY;
        job.has_others = product.gates || product.addend;
        if (product.addend) job.others_at = product.addend - product.parts[0].out;
        job.has_terms = job.has_others || product.output.gains;
        for (const cuda_part &part : product.parts)
            job.has_terms |= part.biases[0] || part.biases[1];
        int halves = product.input.rows * slices_of(product.input) * CUDA_SLICE;
        job.prefetch_room = cuda_tuned(device, "prefetch_kb", 40) * 1024;
        job.prefetches = halves * (int)sizeof(uint16_t) <= job.prefetch_room;
        if (job.turn_items) job.turns_each_item = 1.0F / (float)job.turn_items;
        for (part_cut &cut : job.cuts)
            cut.terms =
                cut.pieces * (product.role == ROLE_FROM_EXPERTS ? product.router.chosen : 1);
    }

    /* A dense gate starts beside attention, which leaves memory idle. Figures are from an H100. */
    void set_pace() {
        constexpr int PACE = 60, WIDE_SLICES = 24, SLICES_AHEAD = 4;
        const cuda_matrix &matrix = job.product.parts[0].matrix;
        if (job.product.role != ROLE_DENSE || !matrix.is_gated) return;
        job.pace = PACE;
        job.slices_ahead = matrix.slices >= WIDE_SLICES ? SLICES_AHEAD : 0;
    }

    void lay_out(int shared_bytes) {
        const cuda_product &p = job.product;
        int slots = 0;
        for (const part_cut *cut = job.cuts; cut < job.cuts + p.part_count; cut++)
            slots = greater(slots,
                            (p.role == ROLE_FROM_EXPERTS ? 1 : cut->teams) * strips * cut->terms);
        job.codebook_at = (int)sizeof(stream_shared) + slot_bytes(slots, p.tokens);
        job.rings_at = job.codebook_at + largest_codebook(p);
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
    /* Two strips read the input once. On the way to the experts, smaller items count for more. */
    bool pairs = product.role != ROLE_TO_EXPERTS && paired.cost <= single.cost * 1.1F;
    stream_plan &best = pairs ? paired : single;
    int shared_bytes = next_paired_bytes(device), blocks = best.job.blocks;
    best.lay_out(shared_bytes);
    if (device->pairs_kernels) best.set_pace();
    int most_stages = device->is_hopper ? MOST_STAGES : MOST_COPY_GROUPS;
    for (part_cut &cut : best.job.cuts) cut.stages = lesser(cut.stages, most_stages);
    if (device->pairs_kernels)
        blocks = pieces_in(blocks, device->multiprocessors) * device->multiprocessors;
    auto kernel = has_codebooks(product) ? kernel_for<true>(device) : kernel_for<false>(device);
    launch(device, "multiplying a few rows", kernel, dim3(blocks), STREAM_THREADS, shared_bytes,
           best.job);
    return best.job.product.output.parts;
}
