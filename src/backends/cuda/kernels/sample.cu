/* Sampling as plan/sampling.h defines it, in two kernels.
 *
 * The survey spreads the rows over the whole GPU, a warp to each stretch, and is the only pass that
 * must read every logit. One block for each row then chooses, and reads again only the stretches
 * whose best token is still in the running.
 *
 * Nothing is sorted. A cheap bound gathers the few tokens that can matter into shared memory, and
 * cutoffs are found among them. Sums are integers, so the order in which tokens were gathered
 * cannot change a result. */
#include "backends/cuda/kernels/ranks.cuh"

namespace {

constexpr int THREADS = 512, SHORTLIST = 4096, SURVEY_WARPS = 4;
constexpr int FEW = 128; /* tokens, which can be compared pair by pair */
constexpr int STRETCH = CUDA_STRETCH_TOKENS, LANE_TOKENS = STRETCH / WARP;
enum { RAW, SAMPLED }; /* the indexes of cuda_stretch */
/* The likeliest token's weight. Sums of 2^23 weights still fit. */
constexpr float WHOLE_WEIGHT = 1099511627776.0F;
/* Between the keys of scores that differ by about a sixteenth. */
constexpr unsigned COARSE_KEY_STEP = 1U << 19;

using amount = unsigned long long;

/* The device's twin of sampling_uniform, turned into Gumbel noise. */
__device__ __forceinline__ float noise_of(uint64_t draw, int token) {
    uint64_t bits = draw + 0x9e3779b97f4a7c15ULL * (uint64_t)(token + 1);
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
    return -logf(-logf(((float)((bits ^ bits >> 31) >> 41) + 0.5F) / 8388608.0F));
}

/* Probabilities relative to the likeliest token's. */
struct tempered {
    float largest, sharpness;

    __device__ float log_weight(rank r) const { return (score_in(r) - largest) * sharpness; }
    /* 0 for rank 0, which stands for no token. */
    __device__ float weight(rank r) const {
        float exponent = log_weight(r);
        return exponent > -30.0F ? expf(exponent) : 0.0F;
    }
    __device__ amount operator()(rank r) const { return (amount)(weight(r) * WHOLE_WEIGHT); }
    /* The least key whose weight reaches `share`; never above the likeliest's. */
    __device__ unsigned key_at(float share) const {
        return key_of(fminf(largest + logf(share) / sharpness, largest));
    }
    /* The token's rank in the draw. */
    __device__ rank luck(rank r, uint64_t draw) const {
        float exponent = log_weight(r);
        /* The noise lies between -3 and 17, so most tokens cannot win and need no hash. */
        if (!(exponent > -20.0F)) return 0;
        return rank_of(exponent + noise_of(draw, token_in(r)), token_in(r));
    }
};

/* A row of logits, of which a warp reads a stretch at a time. */
struct row_view {
    float *logits;
    const int32_t *allowed; /* or NULL */
    int vocabulary;

    /* The lane's tokens; 0 for those that are masked, or past the end. */
    __device__ __forceinline__ void read(int stretch, rank (&ranks)[LANE_TOKENS]) const {
        int first = stretch * STRETCH + threadIdx.x % WARP;
        float scores[LANE_TOKENS];
        int32_t masks[LANE_TOKENS];
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            int token = lesser(first + i * WARP, vocabulary - 1);
            scores[i] = logits[token];
            masks[i] = allowed ? allowed[token / 32] : -1;
        }
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            int token = first + i * WARP;
            bool counts = token < vocabulary && (masks[i] >> token % 32 & 1);
            ranks[i] = counts ? rank_of(scores[i], token) : 0;
        }
    }
};

/* What both kernels know of row blockIdx.x. */
struct row_task {
    cuda_request request;
    row_view views[2];
    cuda_adjustment *changes;
    cuda_stretch *stretches;
    int stretch_count;

    __device__ explicit row_task(const cuda_sampling &job) : request(job.requests[blockIdx.x]) {
        float *logits = job.logits + (size_t)blockIdx.x * job.vocabulary;
        views[RAW] = views[SAMPLED] = {logits, NULL, job.vocabulary};
        if (request.allowed_at >= 0) views[SAMPLED].allowed = job.lists + request.allowed_at;
        changes = reinterpret_cast<cuda_adjustment *>(job.lists + request.adjustments_at);
        stretch_count = pieces_in(job.vocabulary, STRETCH);
        stretches = job.stretches + (size_t)blockIdx.x * stretch_count;
    }

    __device__ bool alters_logits() const {
        return request.adjustment_count > 0 || request.allowed_at >= 0;
    }
    __device__ bool is_random() const {
        return request.sample && request.temperature >= 1.17549435e-38F;
    }
    __device__ bool has_top_k() const {
        return request.top_k > 0 && request.top_k < views[RAW].vocabulary;
    }
    __device__ tempered for_cutoffs(float largest) const {
        return {largest, request.temperature_last ? 1.0F : 1.0F / request.temperature};
    }
    __device__ tempered for_draw(float largest) const {
        return {largest, 1.0F / request.temperature};
    }
    __device__ bool wants_logprobs() const { return request.want_logprob || request.top_count > 0; }
};

/* ---- The survey ---- */

__device__ __forceinline__ rank stretch_best(const rank (&ranks)[LANE_TOKENS]) {
    rank best = 0;
#pragma unroll
    for (rank r : ranks) best = keep_larger()(best, r);
    return warp_reduce(best, keep_larger());
}

__device__ __forceinline__ float stretch_total(const rank (&ranks)[LANE_TOKENS], tempered weigh) {
    float total = 0.0F;
#pragma unroll
    for (rank r : ranks) total += weigh.weight(r);
    return warp_reduce(total, add_values());
}

__device__ __forceinline__ rank stretch_luckiest(const rank (&ranks)[LANE_TOKENS], tempered weigh,
                                                 uint64_t draw) {
    rank mine = 0, luck = 0;
#pragma unroll
    for (rank r : ranks) {
        rank tried = weigh.luck(r, draw);
        if (tried > luck) mine = r;
        luck = keep_larger()(luck, tried);
    }
    return warp_reduce(luck == warp_reduce(luck, keep_larger()) ? mine : 0, keep_larger());
}

/* Those of this block's stretches, between two barriers. */
__device__ void adjust(const row_task &task) {
    float *logits = task.views[RAW].logits;
    __syncthreads();
    for (int i = threadIdx.x; i < task.request.adjustment_count; i += SURVEY_WARPS * WARP) {
        cuda_adjustment &change = task.changes[i];
        if (change.token / (SURVEY_WARPS * STRETCH) != (int)blockIdx.y) continue;
        float logit = change.raw_logit = logits[change.token];
        float score = (logit > 0 ? logit / change.penalty : logit * change.penalty) + change.bias;
        logits[change.token] = score != score ? -INFINITY : score;
    }
    __syncthreads();
}

/* The grid is [row][run of stretches]. */
__global__ void __launch_bounds__(SURVEY_WARPS *WARP)
    survey_kernel(const __grid_constant__ cuda_sampling job) {
    begin_kernel();
    int first = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (int i = first; i < job.next.words; i += gridDim.x * gridDim.y * blockDim.x)
        job.next.to[i] = job.next.from[i];
    const row_task task(job);
    int stretch = blockIdx.y * SURVEY_WARPS + threadIdx.x / WARP;
    cuda_stretch found = {};
    rank ranks[LANE_TOKENS];
    task.views[RAW].read(stretch, ranks);
    found.best[RAW] = found.best[SAMPLED] = stretch_best(ranks);
    if (task.wants_logprobs())
        found.total[RAW] = stretch_total(ranks, {score_in(found.best[RAW]), 1.0F});
    if (task.alters_logits()) {
        adjust(task);
        task.views[SAMPLED].read(stretch, ranks);
        found.best[SAMPLED] = stretch_best(ranks);
    }
    if (task.is_random() && !task.has_top_k()) {
        float largest = score_in(found.best[SAMPLED]);
        found.total[SAMPLED] = stretch_total(ranks, task.for_cutoffs(largest));
        found.luckiest = stretch_luckiest(ranks, task.for_draw(largest), task.request.draw);
    }
    if (threadIdx.x % WARP == 0 && stretch < task.stretch_count) task.stretches[stretch] = found;
}

/* ---- The choice ---- */

struct sample_shared {
    reduce_space reduce;
    rank shortlist[SHORTLIST];
    int gathered;
};
static_assert(sizeof(sample_shared) <= SHARED_LIMIT, "");

/* The tokens of a row that are still in the running. The whole block must make every call. */
template <int Scores> struct candidates {
    sample_shared &shared;
    const row_task &task;
    unsigned least_key = 1; /* which leaves out rank 0 */
    int listed = -1;        /* while the row itself has to be read */

    /* Of those whose keys reach `key`. */
    template <class Body> __device__ __forceinline__ void each(Body body, unsigned key = 0) const {
        key = keep_larger()(key, least_key);
        for (int i = threadIdx.x; i < listed; i += THREADS)
            if (key_in(shared.shortlist[i]) >= key) body(shared.shortlist[i]);
        if (listed >= 0) return;
        for (int i = threadIdx.x / WARP; i < task.stretch_count; i += THREADS / WARP) {
            if (key_in(task.stretches[i].best[Scores]) < key) continue;
            rank ranks[LANE_TOKENS];
            task.views[Scores].read(i, ranks);
#pragma unroll
            for (rank r : ranks)
                if (key_in(r) >= key) body(r);
        }
    }

    /* The largest `measure` among this thread's share of the stretches; 0 if it has none. */
    template <class Measure> __device__ __forceinline__ rank surveyed(Measure measure) const {
        rank best = 0;
        for (int i = threadIdx.x; i < task.stretch_count; i += THREADS)
            best = keep_larger()(best, measure(task.stretches[i]));
        return best;
    }
    __device__ __forceinline__ rank surveyed_best() const {
        return surveyed([](const cuda_stretch &stretch) { return (rank)stretch.best[Scores]; });
    }

    /* Of the whole row's weights. */
    __device__ __forceinline__ float surveyed_total(tempered weigh) const {
        float sum = 0.0F;
        for (int i = threadIdx.x; i < task.stretch_count; i += THREADS)
            sum += task.stretches[i].total[Scores] * weigh.weight(task.stretches[i].best[Scores]);
        return block_reduce(sum, add_values(), shared.reduce);
    }

    /* The largest `measure` among this thread's candidates; 0 if it has none. */
    template <class Measure> __device__ __forceinline__ rank thread_best(Measure measure) const {
        rank best = 0;
        each([&](rank r) { best = keep_larger()(best, measure(r)); });
        return best;
    }
    __device__ __forceinline__ rank block_best(rank mine) const {
        return block_reduce(mine, keep_larger(), shared.reduce);
    }

    template <class Weigh>
    __device__ __forceinline__ amount total(Weigh weigh, unsigned key = 0) const {
        amount sum = 0;
        each([&](rank r) { sum += weigh(r); }, key);
        return block_reduce(sum, add_values(), shared.reduce);
    }

    /* Drops keys under `key`, and lists the rest if they fit. */
    __device__ __forceinline__ void narrow(unsigned key) {
        if (key <= least_key) return;
        least_key = key;
        if (listed >= 0) return;
        if (threadIdx.x == 0) shared.gathered = 0;
        __syncthreads();
        each([&](rank r) {
            int place = atomicAdd(&shared.gathered, 1);
            if (place < SHORTLIST) shared.shortlist[place] = r;
        });
        __syncthreads();
        listed = shared.gathered <= SHORTLIST ? shared.gathered : -1;
        __syncthreads();
    }

    /* Keeps at least the `count` best: that many threads have a best that reaches the bound. */
    __device__ __forceinline__ void narrow_roughly(int count) {
        rank mine = surveyed_best();
        unsigned bound = 0;
        for (unsigned bit = 1U << 31; bit; bit /= 2)
            if (__syncthreads_count(key_in(mine) >= (bound | bit)) >= count) bound |= bit;
        narrow(bound);
    }

    /* Each thread takes a token, and adds up those above it. */
    template <class Weigh>
    __device__ __forceinline__ void keep_best_of_few(amount goal, Weigh weigh) {
        unsigned key = (int)threadIdx.x < listed ? key_in(shared.shortlist[threadIdx.x]) : 0;
        amount above = 0;
        for (int i = 0; key >= least_key && i < listed; i++)
            if (key_in(shared.shortlist[i]) > key) above += weigh(shared.shortlist[i]);
        least_key = ~(unsigned)block_best(key >= least_key && above < goal ? ~key : 0);
    }

    /* Keeps the fewest best whose weights reach `goal`, and their ties. */
    template <class Weigh>
    __device__ __forceinline__ void keep_best(amount goal, float largest, Weigh weigh) {
        unsigned cutoff = 0;
#pragma unroll 1
        for (unsigned bit = 1U << 31; bit; bit /= 2) {
            if (listed >= 0 && listed <= FEW) return keep_best_of_few(goal, weigh);
            unsigned trial = cutoff | bit;
            if (trial > key_of(largest)) continue;
            if (trial > least_key && total(weigh, trial) < goal) continue;
            cutoff = trial;
            /* Once the rest fit the shortlist, no later trial reads the whole row. */
            if (bit >= COARSE_KEY_STEP) narrow(cutoff);
        }
        narrow(cutoff);
    }
};

/* What the weights of the tokens that top-p keeps must reach. */
__device__ __forceinline__ amount top_p_goal(const cuda_request &request, float total) {
    return (amount)(fmaxf(request.top_p, 0.0F) * total) + 1;
}

__device__ __forceinline__ int draw_token(candidates<SAMPLED> &row, float largest) {
    const cuda_request &request = row.task.request;
    const row_view &view = row.task.views[SAMPLED];
    tempered weigh = row.task.for_cutoffs(largest), drawn = row.task.for_draw(largest);
    unsigned min_p_key = request.min_p > 0.0F ? weigh.key_at(request.min_p) : 0;
    float total;
    if (row.task.has_top_k()) {
        row.narrow_roughly(request.top_k);
        row.keep_best(request.top_k, largest, [](rank) { return (amount)1; });
        total = (float)row.total(weigh);
    } else {
        /* If the cutoffs keep the luckiest token of all, there is no need to find them. */
        int token = token_in(row.block_best(row.surveyed([&](const cuda_stretch &stretch) {
            return drawn.luck(stretch.luckiest, request.draw);
        })));
        unsigned key = key_of(view.logits[token]);
        total = row.surveyed_total(weigh) * WHOLE_WEIGHT;
        if (key >= min_p_key &&
            (request.top_p >= 1.0F || row.total(weigh, key + 1) < top_p_goal(request, total)))
            return token;
    }
    if (request.top_p < 1.0F) {
        /* Weights under this bound together hold less than the share that is left out. */
        float left_out = 1.0F - fmaxf(request.top_p, 0.0F);
        float bound = 0.99F * left_out * total / WHOLE_WEIGHT / (float)view.vocabulary;
        row.narrow(keep_larger()(weigh.key_at(bound), min_p_key));
        row.keep_best(top_p_goal(request, total), largest, weigh);
    }
    row.least_key = keep_larger()(row.least_key, min_p_key);
    return token_in(
        row.block_best(row.thread_best([&](rank r) { return drawn.luck(r, request.draw); })));
}

/* Returns -1 if no token is left. `best` is that of the raw logits. */
__device__ __forceinline__ int choose(candidates<SAMPLED> row, rank best) {
    if (row.task.alters_logits()) best = row.block_best(row.surveyed_best());
    if (key_in(best) <= key_of(-INFINITY)) return -1;
    if (!row.task.is_random() || score_in(best) == INFINITY) return token_in(best);
    return draw_token(row, score_in(best));
}

__device__ void undo_adjustments(const row_task &task) {
    __syncthreads();
    for (int i = threadIdx.x; i < task.request.adjustment_count; i += THREADS)
        task.views[RAW].logits[task.changes[i].token] = task.changes[i].raw_logit;
    __syncthreads();
}

__device__ __forceinline__ void report_logprobs(candidates<RAW> &row, float largest, int token,
                                                cuda_result &result) {
    const cuda_request &request = row.task.request;
    float log_total = logf(row.surveyed_total({largest, 1.0F}));
    if (threadIdx.x == 0 && request.want_logprob)
        result.logprob = row.task.views[RAW].logits[token] - largest - log_total;
    if (request.top_count > 0) row.narrow_roughly(request.top_count);
    rank last = ~(rank)0;
    for (int i = 0; i < request.top_count; i++) {
        last = row.block_best(row.thread_best([&](rank r) { return r < last ? r : 0; }));
        if (threadIdx.x != 0) continue;
        result.top_tokens[i] = token_in(last);
        result.top_logprobs[i] = last ? score_in(last) - largest - log_total : -INFINITY;
    }
}

__global__ void __launch_bounds__(THREADS)
    choose_kernel(const __grid_constant__ cuda_sampling job) {
    begin_kernel();
    const row_task task(job);
    cuda_result &result = job.results[blockIdx.x];
    candidates<RAW> raw = {shared_memory<sample_shared>(), task};
    rank best = raw.block_best(raw.surveyed_best());
    bool usable = magnitude_bits(score_in(best)) < magnitude_bits(INFINITY);
    int token = task.request.target;
    if (usable && task.request.sample) {
        token = choose({raw.shared, task}, best);
        usable = token >= 0;
    }
    if (task.request.adjustment_count > 0) undo_adjustments(task);
    if (threadIdx.x == 0) {
        result.not_finite = !usable;
        /* Token 0 stands in after a failure, as the next step may already name this result. */
        job.samples[blockIdx.x] = result.token = usable ? token : 0;
        result.logprob = 0.0F;
    }
    if (usable && task.wants_logprobs()) report_logprobs(raw, score_in(best), token, result);
}

} // namespace

void cuda_sample(cuda_device *device, const cuda_sampling *sampling) {
    dim3 grid(sampling->count, pieces_in(sampling->vocabulary, SURVEY_WARPS * STRETCH));
    launch(device, "surveying the logits", survey_kernel, grid, SURVEY_WARPS * WARP, 0, *sampling);
    launch(device, "sampling", choose_kernel, dim3(sampling->count), THREADS, sizeof(sample_shared),
           *sampling);
}
