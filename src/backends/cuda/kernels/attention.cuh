/* What the two attention kernels share. A line is one query head of one token.
 *
 * Both keep a running softmax, in powers of two. When there are few lines, they split the context
 * over blocks, and the last of those to finish merges their results. */
#pragma once

#include <float.h>

#include <type_traits>

#include "backends/cuda/kernels/cache.cuh"
#include "backends/cuda/kernels/mma.cuh"

struct attention_job {
    cuda_attention attention;
    cuda_split_space split;
    int fewest_split_keys;
    int splits;       /* the most parts of one context */
    int split_floats; /* that each part may leave */
    int sharing;      /* query heads to a KV head */
    int row_groups;   /* of blocks, among tokens: one for each KV head and eight query heads */
};

/* A context that nears its limit is split however short that is, so small checks meet the merge. */
inline attention_job job_for(const cuda_attention *attention, const cuda_split_space *split,
                             int fewest_split_keys) {
    return {*attention,
            *split,
            greater(lesser(fewest_split_keys, attention->context / 5 * 4), 1),
            1,
            CUDA_SPLIT_FLOATS,
            attention->heads / attention->kv_heads,
            0};
}

__device__ __forceinline__ int first_seen(const cuda_attention &job, int position) {
    return job.window ? greater(position + 1 - job.window, 0) : 0;
}

/* The twin of attention_scale_at, for scores in powers of two. */
__device__ __forceinline__ float scale_at(const cuda_attention &job, int position) {
    float scale = job.scale * LOG2_E;
    if (job.growth == 0.0F) return scale;
    return scale *
           (1.0F + job.growth * __logf((float)(1 + (unsigned)position / job.growth_period)));
}

/* Of a score in powers of two. It keeps NaN. */
__device__ __forceinline__ float capped(const cuda_attention &job, float score) {
    float cap = job.cap * LOG2_E;
    return cap -
           2.0F * cap * rough_inverse(1.0F + rough_exp2(2.0F * score * rough_inverse(job.cap)));
}

/* A block's part of the positions from `earliest` to before `positions`. */
struct context_part {
    int group, index; /* the blocks of a group share a context */
    int first, end;   /* `first` is a multiple of `step`, a power of two */
    int count;        /* of the parts; later blocks have no work */

    __device__ context_part(const attention_job &job, int group, int index, int earliest,
                            int positions, int step)
        : group(group), index(index) {
        int start = earliest & -step, length = positions - start, keys = job.fewest_split_keys;
        if (length > keys) keys = greater((unsigned)(length + job.splits - 1) / job.splits, keys);
        keys = (keys + step - 1) & -step;
        count = length > keys ? (unsigned)(length + keys - 1) / keys : 1;
        first = start + index * keys;
        end = lesser(first + keys, positions);
    }

    /* A line's sums in one of the group's parts, then its largest score and its total weight. */
    __device__ __forceinline__ float *partial_line(const attention_job &job, int part,
                                                   int line) const {
        return job.split.partials + ((size_t)group * job.splits + part) * job.split_floats +
               line * (job.attention.head_size + 4);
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
        float shrink = rough_exp2(before - largest);
        total *= shrink;
        return shrink;
    }

    /* Returns the two scores' weights, as f16. */
    __device__ __forceinline__ unsigned weigh(float first, float second) {
        first = rough_exp2(first - largest);
        second = rough_exp2(second - largest);
        total += first + second;
        return pack_halves(first, second);
    }
};

/* Four columns of a line, summed over some of the context. */
struct partial_sums {
    float4 sums = {};
    float largest = -FLT_MAX, total = 0.0F;

    template <int Count>
    __device__ static __forceinline__ partial_sums of(const partial_sums (&parts)[Count]) {
        partial_sums all;
#pragma unroll
        for (int i = 0; i < Count; i++) all.largest = fmaxf(all.largest, parts[i].largest);
#pragma unroll
        for (int i = 0; i < Count; i++) {
            float weight = rough_exp2(parts[i].largest - all.largest);
            const float4 &sums = parts[i].sums;
            all.total += parts[i].total * weight;
            all.sums = make_float4(all.sums.x + sums.x * weight, all.sums.y + sums.y * weight,
                                   all.sums.z + sums.z * weight, all.sums.w + sums.w * weight);
        }
        return all;
    }

    __device__ __forceinline__ float4 result() const {
        float factor = rough_inverse(total);
        return make_float4(sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor);
    }
};

/* The columns of a line that a warp merges at once, four to a lane. */
constexpr int MERGED_COLUMNS = 4 * WARP;

/* The whole block must call it, once it has written its partial lines. Whole warps then call
 * write(line, column, result), some lanes with columns past the head's end. */
template <class Write>
__device__ __forceinline__ void merge_parts(const attention_job &job, const context_part &part,
                                            int lines, Write write) {
    if (part.count == 1 || !arrived_last(job.split.arrivals + part.group, part.count)) return;
    int head_size = job.attention.head_size, spans = pieces_in(head_size, MERGED_COLUMNS);
#pragma unroll 1
    for (int at = threadIdx.x / WARP; at < lines * spans; at += blockDim.x / WARP) {
        int line = at / spans, column = at % spans * MERGED_COLUMNS + threadIdx.x % WARP * 4;
        partial_sums merged;
#pragma unroll 1
        for (int first = 0; first < part.count; first += LOADS_IN_FLIGHT) {
            partial_sums read[LOADS_IN_FLIGHT + 1];
            read[LOADS_IN_FLIGHT] = merged;
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
                const float *from = part.partial_line(job, lesser(first + i, part.count - 1), line);
                float2 softmax = __ldcg(reinterpret_cast<const float2 *>(from + head_size));
                read[i] = {
                    __ldcg(reinterpret_cast<const float4 *>(from + lesser(column, head_size - 4))),
                    first + i < part.count ? softmax.x : -INFINITY, softmax.y};
            }
            merged = partial_sums::of(read);
        }
        write(line, column, merged.result());
    }
}

/* Over how many blocks each of `groups` may split its context, to make about `blocks` in all. */
inline int count_splits(const cuda_device *device, int blocks, int groups) {
    return greater(lesser(blocks / groups, cuda_tuned(device, "attention_splits", 32)), 1);
}

inline int blocks_wanted(const cuda_device *device, const cuda_split_space *split) {
    return lesser(cuda_tuned(device, "attention_blocks", 2) * device->multiprocessors,
                  split->floats / CUDA_SPLIT_FLOATS);
}

/* Calls body(size) with the least of the kernels' head sizes that is enough, as a constant. */
template <class Body> void with_head_size(int head_size, Body body) {
    if (head_size <= 64) return body(std::integral_constant<int, 64>());
    if (head_size <= 128) return body(std::integral_constant<int, 128>());
    if (head_size <= CUDA_NARROW_HEAD) return body(std::integral_constant<int, CUDA_NARROW_HEAD>());
    body(std::integral_constant<int, CUDA_MAX_HEAD_SIZE>());
}
