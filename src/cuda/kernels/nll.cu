// The negative log-likelihood. The formulas are in src/ops/cross_entropy/nll/mod.rs.
#include "span.cuh"

template <class T> struct nll_forward {
    const T* xs;
    // Negative for a row that is ignored.
    const i64* classes;
    i64 width;
    double* totals;

    INLINE void run(Span span) const {
        double total = 0, rows = 0;
        span.each([&](i64 row) {
            if (classes[row] >= 0) total -= Wide<T>(xs[row * width + classes[row]]), rows += 1;
        });
        store_block_totals(totals, total, rows);
    }
};
SPAN_KERNELS(nll_forward)

template <class T> struct nll_backward {
    using A = Wide<T>;
    const i64* classes;
    i64 width;
    Any upstream;
    const double* scale;
    T* dxs;

    INLINE void run(Span span) const {
        A hit = -upstream.get<A>(0) * A(*scale);
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            i64 row = at / width, place = row * width + classes[row] - at;
            store(dxs + at, generate<decltype(n)::value>([&](int i) { return i == place ? hit : 0; }));
        });
    }
};
SPAN_KERNELS(nll_backward)
