// Copies [batch, first, second, dim] to [batch, second, first, dim].
#include "span.cuh"

template <class T> struct exchange_axes {
    const T* xs;
    T* ys;
    i64 first, second, dim;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            i64 row = at / dim, line = row / first, sample = line / second;
            i64 from = (sample * first + row - line * first) * second + line - sample * second;
            store(ys + at, load<decltype(n)::value>(xs + from * dim + at - row * dim));
        });
    }
};
SPAN_KERNELS(exchange_axes)
