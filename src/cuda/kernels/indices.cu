// Checks and sorts the integer inputs that pick rows or classes.
#include "span.cuh"

template <class T> struct resolve_indices {
    Any raw;
    i64 bound, skipped_count, skipped[2];
    i64* resolved;
    // Counts the indices that are out of range. Those are skipped, since the host may hear of them late.
    u64* faults;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 index = raw.integer(at);
            bool skips = (skipped_count > 0 && index == skipped[0]) || (skipped_count > 1 && index == skipped[1]);
            bool is_bad = !skips && (index < 0 || index >= bound);
            if (is_bad) atomicAdd(faults, 1ull);
            resolved[at] = skips || is_bad ? -1 : index;
        });
    }
};
SPAN_KERNEL(resolve_indices, i64, i64)

// How many of the sorted keys lie below `key`.
INLINE i64 rank_among(const i64* keys, i64 count, i64 key) {
    i64 low = 0;
    while (low < count) {
        i64 middle = (low + count) / 2;
        if (keys[middle] < key) low = middle + 1;
        else count = middle;
    }
    return low;
}

// Makes the keys index * count + position, which are all distinct, and sorts each block's share.
template <class T> struct sort_runs {
    const i64* indices;
    i64* keys;

    INLINE void run(Span span) const {
        __shared__ i64 shared[SPAN_THREADS];
        for (i64 first = i64(blockIdx.x) * SPAN_THREADS; first < span.count; first += i64(gridDim.x) * SPAN_THREADS) {
            int len = min(span.count - first, i64(SPAN_THREADS));
            bool active = threadIdx.x < len;
            i64 key = active ? indices[first + threadIdx.x] * span.count + first + threadIdx.x : 0;
            shared[threadIdx.x] = key;
            __syncthreads();
            int rank = 0;
            for (int other = 0; active && other < len; other++) rank += shared[other] < key;
            if (active) keys[first + rank] = key;
            __syncthreads();
        }
    }
};
SPAN_KERNEL(sort_runs, i64, i64)

// Merges neighbouring sorted runs: a key's new place is the sum of its ranks in both.
template <class T> struct merge_runs {
    const i64* keys;
    i64* merged;
    i64 run_len;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 own = at & -run_len, other = own ^ run_len, key = keys[at];
            merged[min(own, other) + at - own + rank_among(keys + other, min(run_len, span.count - other), key)] = key;
        });
    }
};
SPAN_KERNEL(merge_runs, i64, i64)

// For each index, where its keys start.
template <class T> struct find_starts {
    const i64* keys;
    i64 key_count;
    i64* starts;

    INLINE void run(Span span) const {
        span.each([&](i64 index) { starts[index] = rank_among(keys, key_count, index * key_count); });
    }
};
SPAN_KERNEL(find_starts, i64, i64)
