/* What a larger step does before its experts' products: it routes each token, groups the visits
 * into tiles, and gathers their inputs. The choices never leave the device, and no launch depends
 * on them. */
#include "backends/cuda/kernels/operand.cuh"
#include "backends/cuda/kernels/routing.cuh"

namespace {

constexpr int ROUTE_WARPS = 4, GROUP_THREADS = 1024, GATHER_THREADS = 256, GATHER_SLICES = 4;

/* A warp for each token. */
__global__ void route_kernel(const __grid_constant__ cuda_grouping job) {
    begin_kernel();
    int token = blockIdx.x * ROUTE_WARPS + threadIdx.x / WARP, at = token * job.router.chosen;
    if (token >= job.input.rows) return;
    choose_experts(job.router, token, job.experts + at);
    share_among(job.router, token, job.experts + at, job.shares + at);
}

/* Turns each expert's count of visits into its first slot, and names the tiles. By one warp. */
__device__ __forceinline__ void deal_tiles(const cuda_grouping &job, int *slots) {
    int lane = threadIdx.x, dealt = 0;
    for (int expert = lane; expert - lane < job.router.expert_count; expert += WARP) {
        bool is_real = expert < job.router.expert_count;
        int tiles = is_real ? pieces_in(slots[expert], job.gathered.tile) : 0, end = tiles;
        for (int distance = 1; distance < WARP; distance *= 2) {
            int before = __shfl_sync(WHOLE_WARP, end, (lane - distance) & (WARP - 1));
            if (lane >= distance) end += before;
        }
        int first = dealt + end - tiles;
        for (int i = 0; i < tiles; i++) job.groups.tile_experts[first + i] = expert;
        if (is_real) slots[expert] = first * job.gathered.tile;
        dealt += __shfl_sync(WHOLE_WARP, end, WARP - 1);
    }
    if (lane == 0) *job.groups.tile_count = dealt;
}

/* A counting sort, by one block. The order among an expert's visits varies from run to run, which
 * changes no sum: each row of a tile is multiplied on its own. */
__global__ void __launch_bounds__(GROUP_THREADS)
    group_kernel(const __grid_constant__ cuda_grouping job) {
    begin_kernel();
    int *slots = &shared_memory<int>(), visits = job.input.rows * job.router.chosen;
    for (int expert = threadIdx.x; expert < job.router.expert_count; expert += blockDim.x)
        slots[expert] = 0;
    for (int slot = threadIdx.x; slot < job.gathered.rows; slot += blockDim.x)
        job.groups.slot_visits[slot] = -1;
    __syncthreads();
#pragma unroll 4
    for (int visit = threadIdx.x; visit < visits; visit += blockDim.x)
        atomicAdd(&slots[job.experts[visit]], 1);
    __syncthreads();
    if (threadIdx.x < WARP) deal_tiles(job, slots);
    __syncthreads();
#pragma unroll 4
    for (int visit = threadIdx.x; visit < visits; visit += blockDim.x)
        job.groups.slot_visits[atomicAdd(&slots[job.experts[visit]], 1)] = visit;
}

/* The grid is [tile][some slices], and a thread keeps to one slot. */
__global__ void __launch_bounds__(GATHER_THREADS)
    gather_kernel(const __grid_constant__ cuda_grouping job) {
    constexpr int AT_ONCE = 4;
    begin_kernel();
    const cuda_operand &from = job.input, &to = job.gathered;
    int slot = blockIdx.x * to.tile + threadIdx.x % to.tile, visit = job.groups.slot_visits[slot];
    if (visit < 0) return;
    int token = visit / job.router.chosen, step = GATHER_THREADS / to.tile;
    int first = blockIdx.y * GATHER_SLICES * SLICE_LINES + threadIdx.x / to.tile;
    int end = lesser((blockIdx.y + 1) * GATHER_SLICES, slices_of(to)) * SLICE_LINES;
    if (first == 0) {
        to.factors[slot] = from.factors[token];
        *squares_of(to, slot) = *squares_of(from, token);
    }
    for (; first < end; first += AT_ONCE * step) {
        uint4 lines[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            lines[i] = reinterpret_cast<const uint4 *>(
                from.halves)[line_index(from, token, lesser(first + i * step, end - 1))];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * step < end)
                reinterpret_cast<uint4 *>(to.halves)[line_index(to, slot, first + i * step)] =
                    lines[i];
    }
}

} // namespace

void cuda_group_by_expert(cuda_device *device, const cuda_grouping *grouping) {
    const cuda_operand &gathered = grouping->gathered;
    int tokens = grouping->input.rows, visits = tokens * grouping->router.chosen;
    launch(device, "routing", route_kernel, dim3(pieces_in(tokens, ROUTE_WARPS)),
           ROUTE_WARPS * WARP, 0, *grouping);
    launch(device, "grouping tokens by expert", group_kernel, dim3(1),
           lesser(pieces_in(visits, WARP) * WARP, GROUP_THREADS),
           grouping->router.expert_count * sizeof(int), *grouping);
    launch(device, "gathering the experts' inputs", gather_kernel,
           dim3(gathered.rows / gathered.tile, pieces_in(slices_of(gathered), GATHER_SLICES)),
           GATHER_THREADS, 0, *grouping);
}
