// For kernels whose neighbouring threads read overlapping or scattered values: a block takes a run
// of elements, and first copies what those need into shared memory, in whole sectors.
#pragma once
#include "span.cuh"

// Elements of a run for each thread.
constexpr int RUN_SHARE = 4;

struct Range {
    i64 begin, end;

    // Shares the elements among the threads of the block.
    template <class F> INLINE void each(F body) const {
        _Pragma("unroll 1") for (i64 at = begin + threadIdx.x; at < end; at += SPAN_THREADS) body(at);
    }
};

template <class F> INLINE void each_run(Span span, F body) {
    constexpr i64 RUN = RUN_SHARE * SPAN_THREADS;
    for (i64 begin = blockIdx.x * RUN; begin < span.count; begin += gridDim.x * RUN) body(Range{begin, min(begin + RUN, span.count)});
}

// A function that equals `read` within `range`, and reads from shared memory if the range fits.
// All threads of the block must call this together.
template <int CAPACITY, class F> INLINE auto staged(Range range, F read) {
    __shared__ decltype(read(0)) copy[CAPACITY];
    i64 first = range.begin & ~i64(31);
    bool fits = range.end - first <= CAPACITY;
    // A slower warp may still be reading the copy of the last run.
    __syncthreads();
    int count = fits ? range.end - first : 0;
    _Pragma("unroll 4") for (int at = threadIdx.x; at < count; at += SPAN_THREADS) copy[at] = read(first + at);
    __syncthreads();
    return [=](i64 at) { return fits ? copy[int(at - first)] : read(at); };
}
