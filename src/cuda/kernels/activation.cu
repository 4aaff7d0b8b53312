// SiLU and the two GELUs, alone or as gates. The formulas are in src/kernels/activation/mod.rs.
#include "span.cuh"

enum Function : i64 { SILU, GELU_TANH, GELU_ERF };

// f(x) and its slope. Whichever a caller does not use is optimised away.
template <class A> struct Point { A value, slope; };

template <Function FUNCTION, class A> INLINE Point<A> curve(A x) {
    constexpr double SQRT_8_OVER_PI = 1.5957691216057308, SQRT_HALF = 0.7071067811865476;
    if constexpr (FUNCTION == SILU) {
        Sigmoids<A> sigmoid(x);
        return {x * sigmoid.yes, sigmoid.yes + x * sigmoid.yes * sigmoid.no};
    } else if constexpr (FUNCTION == GELU_TANH) {
        const A linear = SQRT_8_OVER_PI, cubic = SQRT_8_OVER_PI * 0.044715;
        Sigmoids<A> sigmoid(x * (linear + cubic * x * x));
        return {x * sigmoid.yes, sigmoid.yes + weigh(sigmoid.yes * sigmoid.no, x * (linear + 3 * cubic * x * x))};
    } else {
        A below = erfc(-x * A(SQRT_HALF)) / 2;
        return {x * below, below + x * exp(-x * x / 2) * A(SQRT_8_OVER_PI / 4)};
    }
}

template <class T> struct Gate {
    i64 function;
    const T *xs, *ups;
    // If not 0, each row of x holds this many gates and then as many values of u.
    i64 half;

    // Calls `body(at, from, n, points, u)` for each run of outputs, whose gates start at `from`.
    template <class F> INLINE void each(Span span, F body) const {
        if (function == SILU) each_with<SILU>(span, body);
        else if (function == GELU_TANH) each_with<GELU_TANH>(span, body);
        else each_with<GELU_ERF>(span, body);
    }

    template <Function FUNCTION, class F> INLINE void each_with(Span span, F body) const {
        const T* us = half ? xs + half : ups;
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 from = half ? at + at / half * half : at;
            auto x = load<N>(xs + from);
            auto u = us ? load<N>(us + from) : generate<N>([](int) { return Wide<T>(1); });
            body(at, from, n, generate<N>([&](int i) { return curve<FUNCTION>(x[i]); }), u);
        });
    }
};

template <class T> struct activation_forward {
    Gate<T> gate;
    T* ys;

    INLINE void run(Span span) const {
        gate.each(span, [&](i64 at, i64, auto n, auto f, auto u) {
            store(ys + at, generate<decltype(n)::value>([&](int i) { return f[i].value * u[i]; }));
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
            if (dxs) store(dxs + from, generate<N>([&](int i) { return dy[i] * u[i] * f[i].slope; }));
            if (dus) store(dus + from, generate<N>([&](int i) { return dy[i] * f[i].value; }));
        });
    }
};
SPAN_KERNELS(activation_backward)
