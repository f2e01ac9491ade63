/* What the two attention kernels share. A line is one query head of one token.
 *
 * Both keep a running softmax, in powers of two. When there are few lines, they split the context
 * over blocks, and the last of those to finish merges their results. */
#pragma once

#include <float.h>

#include <type_traits>

#include "backends/cuda/cache.cuh"
#include "backends/cuda/mma.cuh"

constexpr float LOG2_E = 1.44269504F;

struct attention_job {
    cuda_attention attention;
    cuda_split_space split;
    int fewest_split_keys;
};

/* A context that nears its limit is split however short that is, so small checks meet the merge. */
inline attention_job job_for(const cuda_attention *attention, const cuda_split_space *split,
                             int fewest_split_keys) {
    return {*attention, *split, lesser(fewest_split_keys, attention->context / 5 * 4)};
}

__device__ __forceinline__ int first_seen(const cuda_attention &job, int position) {
    return job.window ? greater(position + 1 - job.window, 0) : 0;
}

/* A block's part of the positions from `earliest` to before `positions`. Its number is blockIdx.z.
 */
struct context_part {
    int first, end; /* `first` is a multiple of `step`, so may lie before `earliest` */
    int count;      /* of the parts; later blocks have no work */

    __device__ context_part(const attention_job &job, int earliest, int positions, int step) {
        int start = earliest / step * step;
        int keys = greater(pieces_in(positions - start, gridDim.z), job.fewest_split_keys);
        keys = pieces_in(keys, step) * step;
        count = pieces_in(positions - start, keys);
        first = start + blockIdx.z * keys;
        end = lesser(first + keys, positions);
    }
};

/* Of one line, as each of the four lanes that share it keeps it. */
struct running_softmax {
    float largest = -FLT_MAX; /* score so far */
    float total = 0.0F;       /* of this lane's weights, relative to `largest` */

    /* A sink is a score without a value. It counts once, so only one warp may add it. */
    __device__ __forceinline__ void add_sink(float sink) {
        largest = fmaxf(sink * LOG2_E, -FLT_MAX);
        total = threadIdx.x % 4 == 0 ? 1.0F : 0.0F;
    }

    /* Takes the largest of the lane's new scores. Returns the factor by which earlier sums shrink.
     */
    __device__ __forceinline__ float raise(float score) {
        float before = largest;
        largest = warp_reduce<4>(fmaxf(largest, score), keep_larger());
        float shrink = exp2f(before - largest);
        total *= shrink;
        return shrink;
    }

    /* Returns the two scores' weights, as f16. */
    __device__ __forceinline__ unsigned weigh(float first, float second) {
        first = exp2f(first - largest);
        second = exp2f(second - largest);
        total += first + second;
        return pack_halves(first, second);
    }
};

/* Four columns of a line, summed over some of the context. */
struct partial_sums {
    float4 sums;
    float largest, total;

    __device__ __forceinline__ void take_in(const partial_sums &other) {
        float before = largest;
        largest = fmaxf(largest, other.largest);
        float mine = exp2f(before - largest), theirs = exp2f(other.largest - largest);
        total = total * mine + other.total * theirs;
        sums = make_float4(
            sums.x * mine + other.sums.x * theirs, sums.y * mine + other.sums.y * theirs,
            sums.z * mine + other.sums.z * theirs, sums.w * mine + other.sums.w * theirs);
    }

    __device__ __forceinline__ void finish(float *out) const {
        float factor = 1.0F / total;
        *reinterpret_cast<float4 *>(out) =
            make_float4(sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor);
    }
};

__device__ __forceinline__ int split_group() { return blockIdx.x * gridDim.y + blockIdx.y; }

/* A line's sums, then its largest score and its total weight. */
__device__ __forceinline__ float *partial_line(const attention_job &job, int part, int line) {
    size_t block = (size_t)split_group() * gridDim.z + part;
    return job.split.partials + block * CUDA_SPLIT_FLOATS + line * (job.attention.head_size + 4);
}

/* The whole block must call it, once it has written its partial lines. */
template <class Output>
__device__ __forceinline__ void merge_parts(const attention_job &job, int parts, int lines,
                                            Output output_of) {
    if (parts == 1 || !arrived_last(job.split.arrivals + split_group(), parts)) return;
    int head_size = job.attention.head_size, quads = head_size / 4;
    for (int at = threadIdx.x; at < lines * quads; at += blockDim.x) {
        int line = at / quads, column = at % quads * 4;
        partial_sums merged = {{}, -FLT_MAX, 0.0F};
        for (int first = 0; first < parts; first += LOADS_IN_FLIGHT) {
            partial_sums read[LOADS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
                const float *from = partial_line(job, lesser(first + i, parts - 1), line);
                read[i] = {__ldcg(reinterpret_cast<const float4 *>(from + column)),
                           __ldcg(from + head_size), __ldcg(from + head_size + 1)};
            }
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++)
                if (first + i < parts) merged.take_in(read[i]);
        }
        merged.finish(output_of(line) + column);
    }
}

/* Over how many blocks each of `groups` may split its context. */
inline int count_splits(const cuda_device *device, const cuda_split_space *split, int groups) {
    int blocks = cuda_tuned(device, "attention_blocks", 2) * device->multiprocessors;
    int splits =
        lesser(lesser(blocks, split->blocks) / groups, cuda_tuned(device, "attention_splits", 32));
    return greater(splits, 1);
}

/* Calls body(size) with the least of the kernels' head sizes that is enough, as a constant. */
template <class Body> void with_head_size(int head_size, Body body) {
    if (head_size <= 64) return body(std::integral_constant<int, 64>());
    if (head_size <= 128) return body(std::integral_constant<int, 128>());
    if (head_size <= CUDA_NARROW_HEAD) return body(std::integral_constant<int, CUDA_NARROW_HEAD>());
    body(std::integral_constant<int, CUDA_MAX_HEAD_SIZE>());
}
