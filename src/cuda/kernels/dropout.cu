// Dropout, forward or backward. The formula is in src/ops/dropout/mod.rs.
#include "philox.cuh"
#include "span.cuh"

template <class T> struct dropout {
    using A = Wide<T>;
    const T* xs;
    T* ys;
    DropMask mask;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>(xs + at);
            auto words = mask.draw.words_at<N>(at);
            store(ys + at, generate<N>([&](int i) { return x[i] * (mask.keeps(words[i]) ? A(mask.scale) : A(0)); }));
        });
    }
};
SPAN_KERNELS(dropout)
