// The sum of a hash of each element, as in src/primitives/fingerprint.rs.
#include "span.cuh"

INLINE unsigned mix(unsigned bits, unsigned salt) {
    unsigned spread = (bits ^ salt * 0x9e3779b9u) * 0x85ebca6bu;
    return (spread ^ spread >> 15) * 0xc2b2ae35u;
}

INLINE unsigned hash(float value, unsigned position) { return mix(__float_as_uint(value), position); }

INLINE unsigned hash(double value, unsigned position) {
    u64 bits = __double_as_longlong(value);
    return mix(unsigned(bits), mix(unsigned(bits >> 32), position));
}

template <class T> struct sum_hashes {
    const T* xs;
    double* totals;

    INLINE void run(Span span) const {
        u64 total = 0;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>(xs + at);
            UNROLL for (int i = 0; i < N; i++) total += hash(x[i], unsigned(at + i));
        });
        store_block_totals(totals, double(total), 0);
    }
};
SPAN_KERNELS(sum_hashes)

template <class T> struct count_difference {
    const double *first, *second;
    u64* faults;

    INLINE void run(Span span) const {
        span.each([&](i64) { *faults += *first != *second; });
    }
};
SPAN_KERNEL(count_difference, f64, double)
