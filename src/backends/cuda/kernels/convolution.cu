/* The short causal convolution. A thread slides along one column of one run of tokens. */
#include "backends/cuda/kernels/mma.cuh"

namespace {

constexpr int MOST_THREADS = 512, PAST = CUDA_MAX_TAPS - 1;
static_assert(PAST <= CUDA_RUN_TOKENS, "only a sequence's first run reaches back into its state");

/* One column of a sequence: its new rows and, at negative indexes, its state. */
struct sequence_column {
    const cuda_convolution &job;
    cuda_sequence sequence;
    int column;

    __device__ float *state(int id, int index) const {
        return job.recurrence.states + ((size_t)(id + 1) * (job.taps - 1) + index) * job.width +
               column;
    }
    __device__ size_t at(int index) const {
        return (size_t)(sequence.first_row + index) * job.width + column;
    }
    /* The last taps - 1 values before `end`, at the end of `out`. */
    __device__ __forceinline__ void read_before(int end, float (&out)[PAST]) const {
#pragma unroll
        for (int i = 0; i < PAST; i++) {
            int index = end - PAST + i;
            out[i] = 0.0F;
            if (PAST - i >= job.taps) continue;
            if (index >= 0)
                out[i] = job.values[at(index)];
            else if (sequence.state_from >= 0)
                out[i] = *state(sequence.state_from, index);
        }
    }
};

/* The one thread that reads a state's column also writes it. The usual kind has SiLU and no
 * bias. */
template <bool IsUsual>
__device__ __forceinline__ void convolve(const cuda_convolution &job, const cuda_tile run,
                                         int wanted) {
    int column = lesser(wanted, job.width - 1);
    const sequence_column mine = {job, job.recurrence.sequences[run.sequence], column};
    int first = run.first_row - mine.sequence.first_row, end = first + run.row_count;
    float filter[CUDA_MAX_TAPS], past[PAST];
#pragma unroll
    for (int i = 0; i < CUDA_MAX_TAPS; i++) {
        int tap = i - (CUDA_MAX_TAPS - job.taps);
        filter[i] = tap >= 0 ? job.filters[tap * job.width + column] : 0.0F;
    }
    float bias = !IsUsual && job.bias ? job.bias[column] : 0.0F;
    if (first == 0 && mine.sequence.state_from >= 0)
        for (int i = 1; i < job.taps; i++) prefetch_to_l2(mine.state(mine.sequence.state_from, -i));
    wait_for_earlier_kernels();
    if (wanted >= job.width) return;
    mine.read_before(first, past);
    if (first == 0) {
        float kept[PAST];
        mine.read_before(mine.sequence.row_count, kept);
#pragma unroll
        for (int i = 0; i < PAST; i++)
            if (PAST - i < job.taps) *mine.state(mine.sequence.state_to, i - PAST) = kept[i];
    }
    for (int start = first; start < end; start += LOADS_IN_FLIGHT) {
        float fresh[LOADS_IN_FLIGHT];
#pragma unroll
        for (int t = 0; t < LOADS_IN_FLIGHT; t++)
            fresh[t] = job.values[mine.at(lesser(start + t, end - 1))];
#pragma unroll
        for (int t = 0; t < LOADS_IN_FLIGHT; t++) {
            float sum = filter[PAST] * fresh[t];
#pragma unroll
            for (int i = 0; i < PAST; i++) {
                sum += filter[i] * past[i];
                past[i] = i + 1 < PAST ? past[i + 1] : fresh[t];
            }
            if (!IsUsual) sum += bias;
            if (start + t < end)
                job.out[mine.at(start + t)] = !IsUsual && job.is_linear ? sum : sum * sigmoid(sum);
        }
    }
}

/* The tasks are [run][columns]. */
template <bool IsUsual>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    convolution_kernel(const __grid_constant__ cuda_convolution job) {
    let_next_kernel_start();
    int spans = pieces_in(job.width, blockDim.x);
    for (int task = blockIdx.x; task < job.recurrence.run_count * spans; task += gridDim.x)
        convolve<IsUsual>(job, job.recurrence.runs[task / spans],
                          task % spans * blockDim.x + threadIdx.x);
    wait_for_earlier_kernels();
}

} // namespace

void cuda_convolve(cuda_device *device, const cuda_convolution *convolution) {
    const cuda_recurrence &recurrence = convolution->recurrence;
    int threads = threads_for(convolution->width, 1, MOST_THREADS);
    bool is_usual = !convolution->bias && !convolution->is_linear;
    auto kernel = is_usual ? convolution_kernel<true> : convolution_kernel<false>;
    launch_tasks(device, "convolving", kernel, recurrence.row_count,
                 recurrence.run_count * pieces_in(convolution->width, threads), threads, 0,
                 *convolution);
}
