// The elementwise formulas of the rules for Candle's ops. They are in src/autograd/rules/slope/mod.rs.
#include "span.cuh"

enum Slope { SCALE, TIMES, OVER, DIVISOR, TANH, SIGN, POSITIVE, EXCEEDS, EQUAL, LARGER };

template <class T> struct slope {
    using A = Wide<T>;
    i64 kind;
    double factor;
    // Those that the formula does not read are null.
    const T *gs, *as, *bs;
    T* dxs;

    template <class F> INLINE void each(Span span, F formula) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto g = load<N>(gs + at);
            auto a = as ? load<N>(as + at) : Values<A, N>{}, b = bs ? load<N>(bs + at) : Values<A, N>{};
            store(dxs + at, generate<N>([&](int i) { return formula(g[i], a[i], b[i]); }));
        });
    }

    INLINE void run(Span span) const {
        A c = factor, zero = 0;
        switch (kind) {
        case SCALE: return each(span, [&](A g, A, A) { return g * c; });
        case TIMES: return each(span, [&](A g, A a, A) { return g * (a * c); });
        case OVER: return each(span, [&](A g, A a, A) { return g * c / a; });
        case DIVISOR: return each(span, [&](A g, A a, A b) { return -g * (a / b); });
        case TANH: return each(span, [&](A g, A a, A) { return g * (1 - a * a); });
        case SIGN: return each(span, [&](A g, A a, A) { return g * A((a > 0) - (a < 0)); });
        case POSITIVE: return each(span, [&](A g, A a, A) { return a <= 0 ? zero : g; });
        case EXCEEDS: return each(span, [&](A g, A a, A b) { return a > b ? g : zero; });
        case EQUAL: return each(span, [&](A g, A a, A b) { return a == b ? g : zero; });
        default: return each(span, [&](A g, A a, A b) { return a < b ? zero : a == b ? g * A(0.5) : g; });
        }
    }
};
ROOMY_SPAN_KERNELS(slope)
