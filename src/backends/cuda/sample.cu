/* Sampling as plan/sampling.h defines it, one block for each row of logits.
 *
 * Nothing is sorted. A cheap bound gathers the few tokens that can matter into shared memory, and
 * cutoffs are found among them by bisection. Sums are integers, so the order in which tokens were
 * gathered cannot change a result. */
#include "backends/cuda/ranks.cuh"

namespace {

constexpr int THREADS = 512, SHORTLIST = 4096;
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

struct sample_shared {
    reduce_space reduce;
    rank shortlist[SHORTLIST];
    int gathered;
};
static_assert(sizeof(sample_shared) <= SHARED_LIMIT, "");

/* The tokens of a row that are still in the running. The whole block must make every call. */
struct candidates {
    sample_shared &shared;
    const float *logits;
    const int32_t *allowed;
    int vocabulary;
    unsigned least_key;
    int listed; /* or -1 while the whole row has to be read */

    template <class Body> __device__ __forceinline__ void each(Body body) const {
        for (int i = threadIdx.x; i < listed; i += THREADS)
            if (key_in(shared.shortlist[i]) >= least_key) body(shared.shortlist[i]);
        if (listed >= 0) return;
        for (int first = threadIdx.x; first < vocabulary; first += LOADS_IN_FLIGHT * THREADS) {
            float scores[LOADS_IN_FLIGHT];
            int32_t masks[LOADS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
                int token = lesser(first + i * THREADS, vocabulary - 1);
                scores[i] = logits[token];
                masks[i] = allowed ? allowed[token / 32] : -1;
            }
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
                int token = first + i * THREADS;
                rank r = rank_of(scores[i], token);
                if (token < vocabulary && key_in(r) >= least_key && (masks[i] >> token % 32 & 1))
                    body(r);
            }
        }
    }

    /* The largest `measure` among this thread's candidates; 0 if it has none. */
    template <class Measure> __device__ __forceinline__ rank thread_best(Measure measure) const {
        rank best = 0;
        each([&](rank r) { best = keep_larger()(best, measure(r)); });
        return best;
    }
    __device__ __forceinline__ rank thread_best() const {
        return thread_best([](rank r) { return r; });
    }
    __device__ __forceinline__ rank block_best(rank mine) const {
        return block_reduce(mine, keep_larger(), shared.reduce);
    }

    template <class Weigh> __device__ __forceinline__ amount total(Weigh weigh) const {
        amount sum = 0;
        each([&](rank r) { sum += weigh(r); });
        return block_reduce(sum, add_values(), shared.reduce);
    }

    /* Drops keys under `key`, and lists the rest if they fit. */
    __device__ void narrow(unsigned key) {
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
    __device__ void narrow_roughly(int count, rank mine) {
        unsigned bound = 0;
        for (unsigned bit = 1U << 31; bit; bit /= 2)
            if (__syncthreads_count(key_in(mine) >= (bound | bit)) >= count) bound |= bit;
        narrow(bound);
    }

    /* Keeps the fewest best whose weights reach `goal`, and their ties. */
    template <class Weigh>
    __device__ __forceinline__ void keep_best(amount goal, float largest, Weigh weigh) {
        unsigned cutoff = 0;
#pragma unroll 1
        for (unsigned bit = 1U << 31; bit; bit /= 2) {
            unsigned trial = cutoff | bit;
            if (trial > key_of(largest)) continue;
            if (trial > least_key &&
                total([&](rank r) { return key_in(r) >= trial ? weigh(r) : 0; }) < goal)
                continue;
            cutoff = trial;
            /* Once the rest fit the shortlist, no later trial reads the whole row. */
            if (bit >= COARSE_KEY_STEP) narrow(cutoff);
        }
        narrow(cutoff);
    }
};

/* Probabilities relative to the likeliest token's. */
struct tempered {
    float largest, sharpness;

    __device__ float log_weight(rank r) const { return (score_in(r) - largest) * sharpness; }
    __device__ amount operator()(rank r) const {
        float exponent = log_weight(r);
        return exponent > -30.0F ? (amount)(expf(exponent) * WHOLE_WEIGHT) : 0;
    }
    /* The least key whose weight reaches `share`; never above the likeliest's. */
    __device__ unsigned key_at(float share) const {
        return key_of(fminf(largest + logf(share) / sharpness, largest));
    }
};

__device__ int draw_token(const cuda_request &request, candidates &row, rank mine, float largest) {
    tempered weigh = {largest, 1.0F / request.temperature};
    if (request.top_k > 0 && request.top_k < row.vocabulary) {
        row.narrow_roughly(request.top_k, mine);
        row.keep_best(request.top_k, largest, [](rank) { return (amount)1; });
    }
    unsigned min_p_key = request.min_p > 0.0F ? weigh.key_at(request.min_p) : 0;
    if (request.top_p < 1.0F) {
        float total = (float)row.total(weigh), share = fmaxf(request.top_p, 0.0F);
        /* Weights under this bound together hold less than the share that is left out. */
        float bound = 0.99F * (1.0F - share) * total / WHOLE_WEIGHT / (float)row.vocabulary;
        row.narrow(keep_larger()(weigh.key_at(bound), min_p_key));
        row.keep_best((amount)(share * total) + 1, largest, weigh);
    }
    row.least_key = keep_larger()(row.least_key, min_p_key);
    return token_in(row.block_best(row.thread_best([&](rank r) {
        float exponent = weigh.log_weight(r);
        /* The noise lies between -3 and 17, so most tokens cannot win and need no hash. */
        if (!(exponent > -20.0F)) return (rank)0;
        return rank_of(exponent + noise_of(request.draw, token_in(r)), token_in(r));
    })));
}

__device__ void adjust(cuda_adjustment *changes, int count, float *logits) {
    for (int i = threadIdx.x; i < count; i += THREADS) {
        cuda_adjustment &change = changes[i];
        float logit = change.raw_logit = logits[change.token];
        float score = (logit > 0 ? logit / change.penalty : logit * change.penalty) + change.bias;
        logits[change.token] = score != score ? -INFINITY : score;
    }
    __syncthreads();
}

__device__ void undo_adjustments(const cuda_adjustment *changes, int count, float *logits) {
    for (int i = threadIdx.x; i < count; i += THREADS)
        logits[changes[i].token] = changes[i].raw_logit;
    __syncthreads();
}

/* `mine` and `best` are those of the raw logits. Returns -1 if no token is left. */
__device__ int choose(const cuda_sampling &job, const cuda_request &request, candidates row,
                      float *logits, rank mine, rank best) {
    auto *changes = reinterpret_cast<cuda_adjustment *>(job.lists + request.adjustments_at);
    if (request.adjustment_count > 0 || request.allowed_at >= 0) {
        adjust(changes, request.adjustment_count, logits);
        if (request.allowed_at >= 0) row.allowed = job.lists + request.allowed_at;
        best = row.block_best(mine = row.thread_best());
    }
    int token = key_in(best) > key_of(-INFINITY) ? token_in(best) : -1;
    if (token >= 0 && request.temperature >= 1.17549435e-38F && score_in(best) < INFINITY)
        token = draw_token(request, row, mine, score_in(best));
    undo_adjustments(changes, request.adjustment_count, logits);
    return token;
}

__device__ void report_logprobs(const cuda_request &request, candidates row, rank mine,
                                float largest, int token, cuda_result &result) {
    float log_total = logf((float)row.total(tempered{largest, 1.0F}) / WHOLE_WEIGHT);
    if (threadIdx.x == 0 && request.want_logprob)
        result.logprob = row.logits[token] - largest - log_total;
    if (request.top_count > 0) row.narrow_roughly(request.top_count, mine);
    rank last = ~(rank)0;
    for (int i = 0; i < request.top_count; i++) {
        last = row.block_best(row.thread_best([&](rank r) { return r < last ? r : 0; }));
        if (threadIdx.x != 0) continue;
        result.top_tokens[i] = token_in(last);
        result.top_logprobs[i] = last ? score_in(last) - largest - log_total : -INFINITY;
    }
}

__global__ void __launch_bounds__(THREADS)
    sample_kernel(const __grid_constant__ cuda_sampling job) {
    begin_kernel();
    const cuda_request request = job.requests[blockIdx.x];
    cuda_result &result = job.results[blockIdx.x];
    float *logits = job.logits + (size_t)blockIdx.x * job.vocabulary;
    candidates row = {shared_memory<sample_shared>(), logits, NULL, job.vocabulary, 0, -1};
    rank mine = row.thread_best(), best = row.block_best(mine);
    bool usable = magnitude_bits(score_in(best)) < magnitude_bits(INFINITY);
    int token = request.target;
    if (usable && request.sample) {
        token = choose(job, request, row, logits, mine, best);
        usable = token >= 0;
    }
    if (threadIdx.x == 0) {
        result.not_finite = !usable;
        /* Token 0 stands in after a failure, as the next step may already name this result. */
        result.token = usable ? token : 0;
        result.logprob = 0.0F;
    }
    if (usable && (request.want_logprob || request.top_count > 0))
        report_logprobs(request, row, mine, score_in(best), token, result);
}

} // namespace

void cuda_sample(cuda_device *device, const cuda_sampling *sampling) {
    launch(device, "sampling", sample_kernel, dim3(sampling->count), THREADS, sizeof(sample_shared),
           *sampling);
}
