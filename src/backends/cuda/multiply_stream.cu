/* Products of a few rows, which wait on memory and on each other.
 *
 * A block takes some strips, and cuts them into runs. Each warp streams its runs through its own
 * ring in shared memory, with no barrier in the loop, and fills that ring before it waits for the
 * kernel in front. One tensor-core product serves eight tokens at the cost of one.
 *
 * Where a strip is cut, and the order in which its pieces and a token's experts are added, depend
 * on the matrix and the GPU alone. So a token's bits do not depend on the other tokens. */
#include "backends/cuda/stream_ending.cuh"
#include "backends/cuda/stream_routing.cuh"

namespace {

/* What a block works on. */
struct block_task {
    const cuda_part &part;
    const part_cut &cut;
    int first, strips; /* before the experts, counted over their turns */
    int runs;
    int lines; /* in a slot: tokens, or the visits that it mixes */

    __device__ static int part_index(const stream_job &job) {
        int index = 0;
        while (index + 1 < job.product.part_count &&
               (int)blockIdx.x >= job.cuts[index + 1].first_block)
            index++;
        return index;
    }

    __device__ __forceinline__ block_task(const stream_job &job, int index, int turns)
        : part(job.product.parts[index]), cut(job.cuts[index]) {
        const cuda_product &p = job.product;
        bool stacks = p.role == ROLE_TO_EXPERTS, mixes = p.role == ROLE_FROM_EXPERTS;
        int all = part.matrix.strip_count * (stacks ? turns : 1);
        int each = stacks ? pieces_in(all, job.blocks) : cut.strips_each;
        first = (blockIdx.x - cut.first_block) * each;
        strips = greater(lesser(each, all - first), 0);
        runs = strips * cut.pieces * (mixes ? turns : 1);
        lines = p.tokens * (mixes ? p.router.chosen : 1);
    }

    /* Neighbouring runs read the same part of the input, which they then find in the cache. */
    __device__ __forceinline__ run run_at(const cuda_product &p, const cuda_choices &choices,
                                          unsigned index) const {
        unsigned within = index % strips, rest = index / strips, strip = first + within;
        unsigned piece = rest % cut.pieces, turn = rest / cut.pieces;
        if (p.role == ROLE_TO_EXPERTS)
            turn = strip / part.matrix.strip_count, strip -= turn * part.matrix.strip_count;
        if (p.role != ROLE_DENSE) strip += choices.turn_experts[turn] * part.matrix.strip_count;
        unsigned slot = cut.is_deferred ? within * cut.pieces + piece : threadIdx.x / WARP;
        return {strip, (uint8_t)piece, (uint8_t)slot, (uint8_t)turn};
    }

    __device__ int first_slice(const run &r) const { return r.piece * cut.piece_slices; }
    __device__ int end_slice(const run &r) const {
        return lesser(first_slice(r) + cut.piece_slices, part.matrix.slices);
    }
};

/* A warp's cells on their way: those of runs `warp`, `warp + warps` and so on. */
template <bool Bulk> struct ring {
    const block_task &task;
    stream_shared &shared;
    int warp, warps;
    uint8_t *stages;
    int stage_count, window;
    int stage = 0, phase = 0;
    /* The next cell to ask for. */
    const uint8_t *from = nullptr;
    int next_run, slice = 0, end = 0;

    __device__ __forceinline__ ring(const stream_job &job, const block_task &task,
                                    stream_shared &shared, int warp)
        : task(task), shared(shared), warp(warp), window(cuda_window_bytes(&task.part.matrix)),
          next_run(warp) {
        int windows = (unsigned)job.ring_bytes / window;
        warps = greater(lesser(lesser(STREAM_WARPS, task.runs), windows), 1);
        stage_count = lesser((unsigned)windows / warps, Bulk ? MOST_STAGES : MOST_COPY_GROUPS);
        stages = block_memory + job.rings_at + warp * stage_count * window;
    }

    __device__ bool has_runs() const { return warp < warps && warp < task.runs; }

    __device__ __forceinline__ void ask(int into) {
        const cuda_matrix &matrix = task.part.matrix;
        if (slice == end && next_run < task.runs) {
            const run next = shared.runs[next_run];
            next_run += warps;
            slice = task.first_slice(next), end = task.end_slice(next);
            from = matrix.strips + (size_t)next.strip * matrix.strip_bytes +
                   cuda_window_at(&matrix, slice);
        }
        if (slice < end) {
            uint8_t *to = stages + into * window;
            if constexpr (!Bulk) {
                for (int at = threadIdx.x % WARP * 16; at < window; at += WARP * 16)
                    copy_async(to + at, from + at);
            } else if (is_leader()) {
                expect_bytes(&shared.barriers[warp][into], window);
                copy_in_bulk(to, from, window, &shared.barriers[warp][into], cache_policy(true));
            }
            from += slice++ & 1 ? window : matrix.cell_bytes;
        }
        if (!Bulk) commit_copies();
    }

    __device__ __forceinline__ const uint8_t *take() {
        if constexpr (Bulk) {
            wait_for_phase(&shared.barriers[warp][stage], phase);
        } else {
            wait_for_all_copies_but(stage_count - 1);
            __syncwarp();
        }
        return stages + stage * window;
    }

    __device__ __forceinline__ void give_back() {
        __syncwarp();
        ask(stage);
        if (++stage == stage_count) stage = 0, phase ^= 1;
    }
};

/* A lane's part of one slice of the input. */
struct input_lines {
    const uint4 *from;
    uint4 words[4];

    /* Spare lanes take a row that another has, and spoil only their own sums. */
    __device__ __forceinline__ void start(const cuda_product &p, const cuda_choices &choices,
                                          int turn, int slice) {
        int row = lesser(threadIdx.x % WARP / 4, p.tokens - 1);
        if (p.role == ROLE_FROM_EXPERTS) row = greater(choices.visits[turn][row], 0);
        from = reinterpret_cast<const uint4 *>(p.input.halves) +
               line_index(p.input, row, slice * SLICE_LINES + threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < 4; i++) read(i);
    }

    __device__ __forceinline__ void read(int word) { words[word] = from[word * WORD_LINES]; }
};

template <cuda_codes Codes, bool Bulk>
__device__ __forceinline__ void add_run(const cuda_operand &operand, ring<Bulk> &cells,
                                        input_lines &input, int slice, int end, float (&sums)[4]) {
#pragma unroll 1
    do {
        cell<Codes> weights(cells.task.part.matrix, cells.take(), slice, threadIdx.x % WARP);
        bool goes_on = ++slice < end;
        input.from += lines_in_slice(operand);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            unsigned a[4];
            weights.operand(step, a);
            const uint4 &b = input.words[step / 2];
            mma_16x8x16(sums, a, step % 2 ? b.z : b.x, step % 2 ? b.w : b.y);
            if (step % 2 && goes_on) input.read(step / 2);
        }
        cells.give_back();
    } while (slice < end);
}

__device__ __forceinline__ void put_in_slot(const cuda_product &p, const block_task &task,
                                            stream_shared &shared, const run &r, unsigned units,
                                            const float (&sums)[4]) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int line = threadIdx.x % 4 * 2 + i;
        if (line >= p.tokens) continue;
        if (p.role == ROLE_FROM_EXPERTS) line = shared.choices.visits[r.turn][line];
        if (line < 0) continue;
        float *to = shared.slots() + (r.slot * task.lines + line) * CUDA_STRIP;
        to[threadIdx.x % WARP / 4] = sums[i] * unit_in(units, 0);
        to[threadIdx.x % WARP / 4 + CUDA_SIDE] = sums[2 + i] * unit_in(units, 1);
    }
}

/* By the warp that has just summed a whole strip. */
__device__ __forceinline__ void finish_strip(const cuda_product &p, const block_task &task,
                                             stream_shared &shared, const run &r) {
    const cuda_matrix &matrix = task.part.matrix;
    bool is_routed = p.role == ROLE_TO_EXPERTS;
    int strip = r.strip - (is_routed ? shared.choices.turn_experts[r.turn] * matrix.strip_count : 0);
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < p.tokens; first += 2) {
        int wanted = first + threadIdx.x % WARP / CUDA_STRIP, token = lesser(wanted, p.tokens - 1);
        int row = is_routed ? shared.choices.visits[r.turn][token] : token;
        const element e(matrix, strip, token, wanted == token ? row : -1);
        if (!__ballot_sync(WHOLE_WARP, e.row >= 0)) continue;
        element_terms terms;
        terms.read_weights(p, task.part, shared.choices, e);
        terms.read_addend(p, task.part, e);
        float sum = shared.slots()[(r.slot * p.tokens + token) * CUDA_STRIP + threadIdx.x % 16];
        finish_element(p, task.part, shared.scalings[token], e, terms, sum, shared.squares[r.slot]);
    }
    __syncwarp();
}

/* The deferred sums, of which a thread takes one in each round. */
struct deferred_sum {
    int within; /* which of the block's strips */
    element e;

    __device__ static deferred_sum at(const cuda_product &p, const block_task &task, int round) {
        unsigned line = (round * STREAM_THREADS + threadIdx.x) / CUDA_STRIP;
        int within = line / p.tokens, token = line - within * p.tokens;
        bool is_real = task.cut.is_deferred && within < task.strips;
        return {is_real ? within : 0,
                {task.part.matrix, task.first + within, token, is_real ? token : -1}};
    }

    __device__ __forceinline__ float total(const cuda_product &p, const block_task &task,
                                           stream_shared &shared) const {
        auto of_line = [&](int line) {
            const float *from = shared.slots() + threadIdx.x % CUDA_STRIP +
                                (within * task.cut.pieces * task.lines + line) * CUDA_STRIP;
            float sum = 0.0F;
#pragma unroll 4
            for (int i = 0; i < task.cut.pieces; i++) sum += from[i * task.lines * CUDA_STRIP];
            return sum;
        };
        if (p.role == ROLE_DENSE) return of_line(e.token);
        float sum = 0.0F;
#pragma unroll 1
        for (int visit = e.token * p.router.chosen; visit < (e.token + 1) * p.router.chosen; visit++)
            sum += shared.choices.shares[visit] * of_line(visit);
        return sum;
    }
};

__device__ __forceinline__ void finish_deferred(const cuda_product &p, const block_task &task,
                                                stream_shared &shared, element_terms terms) {
    int first = threadIdx.x / WARP * WARP, count = task.strips * p.tokens * CUDA_STRIP;
#pragma unroll 1
    for (int round = 0; first < count; round++, first += STREAM_THREADS) {
        const deferred_sum mine = deferred_sum::at(p, task, round);
        if (round > 0) {
            terms = {};
            terms.read_weights(p, task.part, shared.choices, mine.e);
            terms.read_addend(p, task.part, mine.e);
        }
        finish_element(p, task.part, shared.scalings[mine.e.token], mine.e, terms,
                       mine.total(p, task, shared), shared.squares[mine.within]);
    }
}

template <bool Bulk, cuda_role Role> __device__ __forceinline__ void stream(const stream_job &job) {
    const cuda_product &p = job.product;
    assume(p.role == Role && p.input.tile == 0 && p.output.tile == 0);
    stream_shared &shared = shared_memory<stream_shared>();
    int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
    if (Bulk && lane < MOST_STAGES) open_barrier(&shared.barriers[warp][lane], 1);
    if (threadIdx.x < MOST_SLOTS * CUDA_FEW_ROWS)
        shared.squares[threadIdx.x / CUDA_FEW_ROWS][threadIdx.x % CUDA_FEW_ROWS] = {};
    int turns = Role == ROLE_TO_EXPERTS     ? route(p, shared)
                : Role == ROLE_FROM_EXPERTS ? receive_choices(p, shared)
                                            : 1;
    const block_task task(job, Role == ROLE_DENSE ? block_task::part_index(job) : 0, turns);
    if (Role != ROLE_DENSE) assume(task.cut.is_deferred == (Role == ROLE_FROM_EXPERTS));
    const cuda_matrix &matrix = task.part.matrix;
    ring<Bulk> cells(job, task, shared, warp);
    if (int mine = warp + lane * cells.warps; cells.has_runs() && mine < task.runs)
        shared.runs[mine] = task.run_at(p, shared.choices, mine);
    __syncwarp();
    unsigned units = 0;
    if (cells.has_runs()) {
#pragma unroll 1
        for (int stage = 0; stage < cells.stage_count; stage++) cells.ask(stage);
        units = units_of(matrix, shared.runs[warp].strip);
    }
    if (Role == ROLE_TO_EXPERTS && p.turn_count && (int)blockIdx.x == job.blocks - 1 &&
        warp == STREAM_WARPS / 2 - 1)
        send_choices(p, shared);
    element_terms terms;
    const element first = deferred_sum::at(p, task, 0).e;
    terms.read_weights(p, task.part, shared.choices, first);

    wait_for_earlier_kernels();
    input_lines input;
    auto start_input = [&](const run &r) {
        input.start(p, shared.choices, r.turn, task.first_slice(r));
    };
    if (cells.has_runs()) start_input(shared.runs[warp]);
    terms.read_addend(p, task.part, first);
    if (int token = STREAM_WARPS - 1 - warp; token < p.tokens) { /* these have the least to do */
        token_scaling scaling = measure_token(p, token);
        if (lane == 0) shared.scalings[token] = scaling;
    }
    if (!task.cut.is_deferred) __syncthreads();
#pragma unroll 1
    for (int index = cells.has_runs() ? warp : task.runs; index < task.runs;) {
        float sums[4] = {};
        int slice = task.first_slice(shared.runs[index]), end = task.end_slice(shared.runs[index]);
        with_codes(matrix.codes, [&](auto codes) {
            add_run<decltype(codes)::value>(p.input, cells, input, slice, end, sums);
        });
        const run done = shared.runs[index];
        put_in_slot(p, task, shared, done, units, sums);
        if (!task.cut.is_deferred) finish_strip(p, task, shared, done);
        if ((index += cells.warps) >= task.runs) break;
        start_input(shared.runs[index]);
        units = units_of(matrix, shared.runs[index].strip);
    }
    if (task.cut.is_deferred) {
        __syncthreads();
        finish_deferred(p, task, shared, terms);
    }
    if (!p.output.halves) return;
    __syncthreads();
    finish_operand(p, shared, task.cut.is_deferred ? task.strips : STREAM_WARPS);
}

template <bool Bulk, cuda_role Role>
__global__ void __launch_bounds__(STREAM_THREADS, Bulk ? 2 : 1)
    stream_kernel(const __grid_constant__ stream_job job) {
    let_next_kernel_start();
    if ((int)blockIdx.x >= job.blocks) return wait_for_earlier_kernels();
    if constexpr (!Bulk || BUILT_FOR_HOPPER) stream<Bulk, Role>(job);
}

/* ---- Cutting ---- */

void cut_in_pieces(part_cut &cut, int slices, int pieces) {
    cut.piece_slices = pieces_in(slices, pieces);
    cut.pieces = pieces_in(slices, cut.piece_slices);
}

/* Runs go round four schedulers, each of which needs nearly three warps to stay busy. Starting and
 * ending a run costs about half a cell. */
int cost_of(const part_cut &cut) {
    int runs = cut.strips_each * cut.pieces;
    return greater(2 * pieces_in(runs, 4), 5 * pieces_in(runs, STREAM_WARPS)) *
           (2 * cut.piece_slices + 1);
}

void choose_pieces(part_cut &cut, int slices) {
    cut.is_deferred = cut.strips_each <= MOST_SLOTS;
    cut_in_pieces(cut, slices, 1);
    part_cut tried = cut;
    for (int pieces = 2; pieces * cut.strips_each <= MOST_SLOTS; pieces++) {
        cut_in_pieces(tried, slices, pieces);
        if (cost_of(tried) < cost_of(cut)) cut = tried;
    }
}

int in_whole_waves(const cuda_device *device, int blocks) {
    return pieces_in(blocks, device->multiprocessors) * device->multiprocessors;
}

/* Each block takes strips of one part, and as few bytes as lets one wave take them all. */
void cut_dense(const cuda_device *device, stream_job &job) {
    const cuda_product &p = job.product;
    int least_blocks = 0, step = INT32_MAX;
    int64_t bytes = 0;
    for (const cuda_part *part = p.parts; part < p.parts + p.part_count; part++) {
        least_blocks += pieces_in(part->matrix.strip_count, MOST_RUNS);
        bytes += (int64_t)part->matrix.strip_count * part->matrix.strip_bytes;
        step = lesser(step, part->matrix.strip_bytes);
    }
    int places = in_whole_waves(device, least_blocks);
    job.blocks = INT32_MAX;
    for (int64_t each = bytes / places / step * step; job.blocks > places; each += step) {
        job.blocks = 0;
        for (int i = 0; i < p.part_count; i++) {
            const cuda_matrix &matrix = p.parts[i].matrix;
            job.cuts[i].first_block = job.blocks;
            job.cuts[i].strips_each = lesser(greater(each / matrix.strip_bytes, 1), MOST_RUNS);
            job.blocks += pieces_in(matrix.strip_count, job.cuts[i].strips_each);
        }
    }
    for (int i = 0; i < p.part_count; i++) choose_pieces(job.cuts[i], p.parts[i].matrix.slices);
}

/* The chosen experts act as one matrix: stacked on the way to them, and side by side from them. */
void cut_experts(const cuda_device *device, stream_job &job) {
    const cuda_router &router = job.product.router;
    const cuda_matrix &matrix = job.product.parts[0].matrix;
    part_cut &cut = job.cuts[0];
    if (job.product.role == ROLE_TO_EXPERTS) {
        int turns = lesser(job.product.tokens * router.chosen, router.expert_count);
        job.blocks = in_whole_waves(device, pieces_in(turns * matrix.strip_count, MOST_RUNS));
        return cut_in_pieces(cut, matrix.slices, 1);
    }
    cut.is_deferred = true;
    cut.strips_each =
        lesser(pieces_in(matrix.strip_count, device->multiprocessors), MOST_SLOTS / router.chosen);
    cut_in_pieces(cut, matrix.slices, greater(STREAM_WARPS / cut.strips_each / router.chosen, 1));
    job.blocks = pieces_in(matrix.strip_count, cut.strips_each);
}

int slot_bytes(const stream_job &job) {
    const cuda_product &p = job.product;
    int lines = 0, each = p.tokens * (p.role == ROLE_FROM_EXPERTS ? p.router.chosen : 1);
    for (const part_cut *cut = job.cuts; cut < job.cuts + p.part_count; cut++)
        lines = greater(lines, cut->is_deferred ? cut->strips_each * cut->pieces * each
                                                : STREAM_WARPS * CUDA_FEW_ROWS);
    return lines * CUDA_STRIP * sizeof(float);
}

template <bool Bulk> auto kernel_for(cuda_role role) {
    return role == ROLE_DENSE        ? stream_kernel<Bulk, ROLE_DENSE>
           : role == ROLE_TO_EXPERTS ? stream_kernel<Bulk, ROLE_TO_EXPERTS>
                                     : stream_kernel<Bulk, ROLE_FROM_EXPERTS>;
}

} // namespace

int stream_product(cuda_device *device, const cuda_product &product) {
    stream_job job = {};
    job.product = product;
    (product.role == ROLE_DENSE ? cut_dense : cut_experts)(device, job);
    job.product.output.parts = job.blocks;
    int shared_bytes = lesser(device->shared_limit, PAIRED_SHARED_BYTES);
    job.rings_at = sizeof(stream_shared) + slot_bytes(job);
    job.ring_bytes = shared_bytes - job.rings_at;
    launch(device, "multiplying a few rows",
           device->is_hopper ? kernel_for<true>(product.role) : kernel_for<false>(product.role),
           dim3(device->pairs_kernels ? in_whole_waves(device, job.blocks) : job.blocks),
           STREAM_THREADS, shared_bytes, job);
    return job.blocks;
}
