// Activations, alone or as gates. The formulas are in src/ops/activation/mod.rs.
#include "curves.cuh"
#include "span.cuh"

template <class T> struct Gate {
    i64 function;
    const T *xs, *ups;
    // If not 0, each row of x holds this many gates and then as many values of u.
    i64 half;

    // Calls `body(at, from, n, point_at, u)` for each run of outputs, whose gates start at `from`.
    template <i64 FIRST = 0, class F> INLINE void each(Span span, F body) const {
        if (function == FIRST) each_with<Function(FIRST)>(span, body);
        else if constexpr (FIRST + 1 < FUNCTIONS) each<FIRST + 1>(span, body);
    }

    template <Function FUNCTION, class F> INLINE void each_with(Span span, F body) const {
        const T* us = half ? xs + half : ups;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 from = half ? at + at / half * half : at;
            auto x = load<N>(xs + from);
            auto u = us ? load<N>(us + from) : generate<N>([](int) { return Wide<T>(1); });
            body(at, from, n, [&](int i) { return curve<FUNCTION, Wide<T>>(x[i]); }, u);
        });
    }
};

template <class T> struct activation_forward {
    Gate<T> gate;
    T* ys;

    INLINE void run(Span span) const {
        gate.each(span, [&](i64 at, i64, auto n, auto f, auto u) {
            store(ys + at, generate<decltype(n)::value>([&](int i) { return f(i).value * u[i]; }));
        });
    }
};
SPAN_KERNELS(activation_forward)

template <class T> struct activation_backward {
    Gate<T> gate;
    const T* dys;
    T *dxs, *dups;

    INLINE void run(Span span) const {
        T* dus = gate.half ? dxs + gate.half : dups;
        gate.each(span, [&](i64 at, i64 from, auto n, auto f, auto u) {
            constexpr int N = decltype(n)::value;
            auto dy = load<N>(dys + at);
            // The results take the inputs' registers, or half types would spill.
            UNROLL for (int i = 0; i < N; i++) {
                auto point = f(i);
                u[i] = point.chain(dy[i] * u[i]), dy[i] *= point.value;
            }
            if (dxs) store(dxs + from, u);
            if (dus) store(dus + from, dy);
        });
    }
};
SPAN_KERNELS(activation_backward)
