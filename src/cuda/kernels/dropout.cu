// Dropout, forward or backward. The formula is in src/kernels/dropout/mod.rs.
#include "philox.cuh"
#include "span.cuh"

template <class T> struct dropout {
    using A = Wide<T>;
    const T* xs;
    T* ys;
    Draw draw;
    i64 threshold;
    double scale;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>(xs + at);
            auto words = draw.words_at<N>(at);
            store(ys + at, generate<N>([&](int i) { return x[i] * (words[i] < unsigned(threshold) ? A(0) : A(scale)); }));
        });
    }
};
SPAN_KERNELS(dropout)
