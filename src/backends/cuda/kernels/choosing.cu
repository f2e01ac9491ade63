/* A router with sigmoid scores, biases or groups, as plan/routing.h defines it. It leaves logits
 * from which the products' own softmax gets the same experts and shares: the logarithm of each
 * chosen score, and minus infinity for the rest. */
#include "backends/cuda/kernels/routing.cuh"

namespace {

/* Lane g ranks group g. */
__device__ __forceinline__ void keep_best_groups(const cuda_choosing &job, float *merits) {
    int lane = threadIdx.x, size = job.router.expert_count / job.groups;
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; lane < job.groups && i < size; i++) {
        float merit = merits[lane * size + (i + lane) % size]; /* lanes differ in their banks */
        second = fmaxf(second, fminf(best, merit));
        best = fmaxf(best, merit);
    }
    float total = job.sigmoid_scores ? best + second : best;
    int ahead = 0;
    for (int other = 0; other < job.groups; other++) {
        float theirs = __shfl_sync(WHOLE_WARP, total, other);
        ahead += other < lane ? theirs >= total : theirs > total;
    }
    unsigned kept = __ballot_sync(WHOLE_WARP, ahead < job.groups_chosen);
    __syncwarp();
    for (int expert = lane; expert < job.router.expert_count; expert += WARP)
        if (!(kept >> expert / size & 1)) merits[expert] = -INFINITY;
    __syncwarp();
}

/* A block is one warp, and takes a token. */
__global__ void choosing_kernel(const __grid_constant__ cuda_choosing job) {
    begin_kernel();
    float *merits = &shared_memory<float>();
    int lane = threadIdx.x, count = job.router.expert_count;
    for (int token = blockIdx.x; token < job.tokens; token += gridDim.x) {
        const float *logits = job.router.logits + (size_t)token * count;
        float *out = job.out + (size_t)token * count;
        for (int expert = lane; expert < count; expert += WARP) {
            float score =
                job.sigmoid_scores ? 1.0F / (1.0F + expf(-logits[expert])) : logits[expert];
            merits[expert] = job.biases ? score + job.biases[expert] : score;
            out[expert] = -INFINITY;
        }
        __syncwarp();
        if (job.groups) keep_best_groups(job, merits);
        int expert = choose_one_by_one(job.router, merits);
        __syncwarp();
        if (lane >= job.router.chosen) continue;
        float logit = logits[expert];
        out[expert] = job.sigmoid_scores ? fminf(logit, 0.0F) - log1pf(expf(-fabsf(logit))) : logit;
    }
}

} // namespace

void cuda_choose_experts(cuda_device *device, const cuda_choosing *choosing) {
    launch_tasks(device, "choosing experts", choosing_kernel, choosing->tokens, choosing->tokens,
                 WARP, sizeof(float) * choosing->router.expert_count, *choosing);
}
