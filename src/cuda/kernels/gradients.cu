// The norm, scaling and accumulation of all gradients at once.
#include "batch.cuh"
#include "span.cuh"

template <class T> struct sum_squares {
    const T* xs;
    // One for each chunk of this tensor.
    Any sums;

    INLINE void run(Chunk chunk) const {
        Wide<T> total = 0;
        chunk.each<PACK<T>>([&](auto run) {
            auto x = run.load(xs);
            UNROLL for (int i = 0; i < PACK<T>; i++) total += x[i] * x[i];
        });
        double sum = whole_block().sum(double(total));
        if (threadIdx.x == 0) sums.as<double>(chunk.index) = sum;
    }
};
BATCH_KERNELS(sum_squares)

// Cuts each term into two whole numbers of 28 bits, on the scale of the largest. Sums of those are
// exact, so the order of the tensors changes no bit. One block runs this.
template <class T> struct sum_in_any_order {
    const double* terms;
    i64 count;
    // Null, or the count of failed checks. Any of those makes the total NaN.
    const i64* faults;
    double* total;

    INLINE void run(Span) const {
        constexpr double LIMB = 1 << 28;
        double largest = 0, high = 0, low = 0;
        for (i64 at = threadIdx.x; at < count; at += SPAN_THREADS) largest = fmax(largest, terms[at]);
        largest = whole_block().largest(largest);
        bool scales = largest > 0 && isfinite(largest);
        for (i64 at = threadIdx.x; at < count; at += SPAN_THREADS) {
            double units = scales ? terms[at] / largest * LIMB : terms[at];
            high += floor(units);
            if (scales) low += rint((units - floor(units)) * LIMB);
        }
        auto sums = whole_block().sums(high, low);
        if (threadIdx.x == 0) *total = faults && *faults ? __longlong_as_double(~0ull >> 1) : (sums[0] + sums[1] / LIMB) / LIMB * largest;
    }
};
SPAN_KERNEL(sum_in_any_order, f64, double)

template <class T> struct scaled_copy {
    const T* xs;
    double factor;
    T* ys;

    INLINE void run(Chunk chunk) const {
        chunk.each<PACK<T>>([&](auto run) {
            auto x = run.load(xs);
            run.store(ys, generate<PACK<T>>([&](int i) { return x[i] * Wide<T>(factor); }));
        });
    }
};
BATCH_KERNELS(scaled_copy)

template <class T> struct accumulate {
    // Null where the totals are the first gradient itself.
    const T* xs;
    double factor;
    Wide<T>* totals;

    INLINE void run(Chunk chunk) const {
        chunk.each<4>([&](Run<4> run) {
            auto total = run.load(totals);
            if (!xs) return run.store(totals, generate<4>([&](int i) { return total[i] * Wide<T>(factor); }));
            auto x = run.load(xs);
            run.store(totals, generate<4>([&](int i) { return x[i] * Wide<T>(factor) + total[i]; }));
        });
    }
};
BATCH_KERNELS(accumulate)
