// Sums and products of single tensors.
#include "span.cuh"

template <class T> struct sum_elements {
    const T* xs;
    double* totals;

    INLINE void run(Span span) const {
        Wide<T> total = 0;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>(xs + at);
            Wide<T> run = 0;
            UNROLL for (int i = 0; i < N; i++) run += x[i];
            total += run;
        });
        store_block_totals(totals, total, 0);
    }
};
SPAN_KERNELS(sum_elements)

// y = x * factor + addend, where a null x stands for y itself.
template <class T> struct scale_and_add {
    using A = Wide<T>;
    T* ys;
    const T *xs, *addends;
    // The factor, or null for 1.
    Any scalar;

    INLINE void run(Span span) const {
        A factor = scalar.get_or(0, A(1));
        if (factor == 1 && !xs && !addends) return;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>((xs ? xs : ys) + at), addend = addends ? load<N>(addends + at) : Values<A, N>{};
            store(ys + at, generate<N>([&](int i) { return x[i] * factor + addend[i]; }));
        });
    }
};
SPAN_KERNELS(scale_and_add)
