// Running sums along the middle of an [outer, len, inner] array.
#include "span.cuh"

template <class T> struct cumsum {
    const T* xs;
    T* sums;
    // A fiber has one thread, or a whole warp.
    i64 len, inner, lanes, from_the_end;

    INLINE void run(Span span) const {
        span.each([&](i64 thread) {
            i64 fiber = thread / lanes, start = fiber / inner * len * inner + fiber % inner;
            int lane = thread % lanes;
            double total = 0;
            for (i64 first = 0; first < len; first += lanes) {
                i64 place = first + lane, at = start + (from_the_end ? len - 1 - place : place) * inner;
                double sum = place < len ? double(Wide<T>(xs[at])) : 0;
                for (int reach = 1; reach < lanes; reach *= 2) {
                    double earlier = __shfl_up_sync(~0u, sum, reach);
                    if (lane >= reach) sum += earlier;
                }
                sum += total;
                if (place < len) sums[at] = T(Wide<T>(sum));
                total = lanes > 1 ? __shfl_sync(~0u, sum, 31) : sum;
            }
        });
    }
};
SPAN_KERNELS(cumsum)
