// Uniform values from one draw of the random stream, as in src/ops/noise/uniform.rs.
#include "philox.cuh"
#include "span.cuh"

template <class T> struct uniform {
    T* values;
    Draw draw;
    i64 dropped_bits;
    double step;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto words = draw.words_at<N>(at);
            store(values + at, generate<N>([&](int i) { return Wide<T>(words[i] >> dropped_bits) * Wide<T>(step); }));
        });
    }
};
SPAN_KERNELS(uniform)
