/* Routed experts. The choices never leave the device, and no launch depends on them: the products
 * look up their experts as they run. */
#include "backends/cuda/multiply.cuh"
#include "backends/cuda/ranks.cuh"

namespace {

constexpr int ROUTE_WARPS = 4, GROUP_THREADS = 512;

struct route_job {
    const float *logits, *factors;
    float *shares;
    int32_t *experts;
    int expert_count, chosen, count;
    bool renormalise;
};

/* A warp for each token, whose lane j keeps the j-th choice. NaN ranks first, so every choice is a
 * real expert and the shares pass the NaN on. */
__global__ void route_kernel(const __grid_constant__ route_job job) {
    begin_kernel();
    int token = blockIdx.x * ROUTE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (token >= job.count) return;
    const float *logits = job.logits + (size_t)token * job.expert_count;
    rank mine = 0, last = 0;
    float largest = 0.0F;
    for (int choice = 0; choice < job.chosen; choice++) {
        rank best = 0;
        for (int expert = lane; expert < job.expert_count; expert += WARP) {
            rank r = rank_of(logits[expert], expert);
            if (choice == 0 || r < last) best = keep_larger()(best, r);
        }
        last = warp_reduce(best, keep_larger());
        if (choice == 0) largest = score_in(last);
        if (choice == lane) mine = last;
    }
    float weight = lane < job.chosen ? expf(score_in(mine) - largest) : 0.0F;
    float total = job.renormalise ? weight : 0.0F;
    for (int expert = lane; !job.renormalise && expert < job.expert_count; expert += WARP)
        total += expf(logits[expert] - largest);
    total = warp_reduce(total, add_values());
    if (lane >= job.chosen) return;
    int visit = token * job.chosen + lane, expert = token_in(mine);
    job.experts[visit] = expert;
    job.shares[visit] = weight / total * (job.factors ? job.factors[expert] : 1.0F);
}

struct group_job {
    cuda_visits visits;
    int expert_count;
};

/* A counting sort, by one block. The order among an expert's visits varies from run to run, which
 * changes no sum: each row of a tile is multiplied on its own. */
__global__ void __launch_bounds__(GROUP_THREADS)
    group_kernel(const __grid_constant__ group_job job) {
    begin_kernel();
    const cuda_visits &visits = job.visits;
    int *counts = &shared_memory<int>(), *next = counts + job.expert_count;
    for (int expert = threadIdx.x; expert < job.expert_count; expert += GROUP_THREADS)
        counts[expert] = 0;
    for (int tile = threadIdx.x; tile < visits.tile_count; tile += GROUP_THREADS)
        visits.tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (int visit = threadIdx.x; visit < visits.count; visit += GROUP_THREADS)
        atomicAdd(&counts[visits.experts[visit]], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < job.expert_count; expert += GROUP_THREADS) {
        int first = 0, tile = 0;
        for (int earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            tile += pieces_in(counts[earlier], visits.tile_size);
        }
        next[expert] = first;
        for (int left = counts[expert]; left > 0; left -= visits.tile_size) {
            visits.tiles[tile++] = {expert, first, lesser(left, visits.tile_size)};
            first += visits.tile_size;
        }
    }
    __syncthreads();
    for (int visit = threadIdx.x; visit < visits.count; visit += GROUP_THREADS)
        visits.order[atomicAdd(&next[visits.experts[visit]], 1)] = visit;
}
static_assert(2 * CUDA_MAX_EXPERTS * sizeof(int) <= SHARED_LIMIT, "");

/* Into tiles that are a third larger than an expert's usual visits, so that most need only one. */
void group_visits(cuda_device *device, cuda_visits *visits, int expert_count) {
    visits->tile_size = tile_for(device, pieces_in(4 * visits->count, 3 * expert_count));
    visits->tile_count = cuda_most_expert_tiles(visits->count, expert_count, visits->tile_size);
    launch(device, "grouping tokens by expert", group_kernel, dim3(1), GROUP_THREADS,
           2 * expert_count * sizeof(int), group_job{*visits, expert_count});
}

} // namespace

void cuda_run_experts(cuda_device *device, const cuda_experts *experts,
                      const cuda_product_space *space) {
    int count = experts->count;
    cuda_visits visits = experts->visits;
    visits.count = count * experts->chosen;
    launch(device, "routing", route_kernel, dim3(pieces_in(count, ROUTE_WARPS)), ROUTE_WARPS * WARP,
           0,
           route_job{experts->logits, experts->factors, experts->shares, visits.experts,
                     experts->expert_count, experts->chosen, count, experts->renormalise});
    /* Grouping pays once tokens are likely to share experts. */
    if (count > tuned_within(device, "visit_tokens", CUDA_DOT_TOKENS, 0, CUDA_DOT_TOKENS) ||
        visits.count > experts->expert_count)
        group_visits(device, &visits, experts->expert_count);
    auto visiting = [&](cuda_product product, int per_input) {
        product.visits = visits;
        product.visits.per_input = per_input;
        product.input.count = visits.count / per_input;
        return product;
    };
    cuda_product widen = visiting(experts->widen, experts->chosen);
    cuda_product narrow = visiting(experts->narrow, 1);
    cuda_feed_forward(device, &widen, &narrow, space);
}
