// Sums, scaling and the AdamW step. The formulas are in src/primitives/update/mod.rs.
#include "span.cuh"

template <class T> struct sum_elements {
    const T* xs;
    i64 squares;
    double* totals;

    INLINE void run(Span span) const {
        Wide<T> total = 0;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>(xs + at);
            Wide<T> run = 0;
            UNROLL for (int i = 0; i < N; i++) run += squares ? x[i] * x[i] : x[i];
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
    // The factor is the product of these, the second of which may be null.
    double constant;
    Any scalar;

    INLINE void run(Span span) const {
        A factor = A(constant) * scalar.get_or(0, A(1));
        if (factor == 1 && !xs && !addends) return;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>((xs ? xs : ys) + at), addend = addends ? load<N>(addends + at) : Values<A, N>{};
            store(ys + at, generate<N>([&](int i) { return x[i] * factor + addend[i]; }));
        });
    }
};
SPAN_KERNELS(scale_and_add)

template <class T> struct adamw {
    using A = Wide<T>;
    T* ps;
    A *ms, *vs;
    Parameter<T> gradient;
    double blend1, blend2, decay, rate, unbias, eps;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto p = load<N>(ps + at), m = load<N>(ms + at), v = load<N>(vs + at), g = gradient.template load<N>(at);
            UNROLL for (int i = 0; i < N; i++) {
                m[i] += (g[i] - m[i]) * A(blend1);
                v[i] = v[i] * A(1 - blend2) + g[i] * A(blend2) * g[i];
                p[i] = p[i] * A(decay) - A(rate) * (m[i] / (sqrt(v[i]) * A(unbias) + A(eps)));
            }
            store(ps + at, p), store(ms + at, m), store(vs + at, v);
        });
    }
};
SPAN_KERNELS(adamw)
