// One step of an LSTM or a GRU, apart from its products. The formulas are in src/ops/recurrence/mod.rs.
// A step is too small to be bound by memory, so a thread has one unit of one sequence.
#include "span.cuh"

// CUDA's own are off by up to 2 ulp in f32, and a recurrence passes its errors on. These have the CPU's polynomials.
INLINE float exp_closely(float x) {
    x = x < -87 ? -87 : x > 88 ? 88 : x;
    float n = rintf(x * 1.44269504f), r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x)), series = 0.00139336410f;
    const float terms[] = {0.00836914849f, 0.0416664650f, 0.166665053f, 0.5f, 1.0f, 1.0f};
    for (float term : terms) series = fmaf(series, r, term);
    return series * __int_as_float((int(n) + 127) << 23);
}
INLINE float tanh_closely(float x) {
    if (fabsf(x) >= 0.625f) return copysignf(1 - 2 / (exp_closely(2 * fabsf(x)) + 1), x);
    float square = x * x, series = -0.00570498480f;
    const float terms[] = {0.0206390854f, -0.0537397146f, 0.133314422f, -0.333332819f};
    for (float term : terms) series = fmaf(series, square, term);
    return fmaf(series * square, x, x);
}
INLINE double exp_closely(double x) { return exp(x); }
INLINE double tanh_closely(double x) { return tanh(x); }

// A step of Newton's method undoes the rounding of the sum.
template <class A> INLINE A sigmoid(A x) {
    A power = exp_closely(-x), y = 1 / (1 + power);
    return power < A(1e30) ? fma(y, fma(-y, power, 1 - y), y) : y;
}

// The slopes where these functions are y, each with one rounding.
template <class A> INLINE A sigmoid_slope(A y) { return fma(-y, y, y); }
template <class A> INLINE A tanh_slope(A y) { return fma(-y, y, A(1)); }

template <class A> struct cell_forward {
    i64 is_lstm, hidden;
    // The product with h, the bias for that, and the c or the h before the step.
    const A *products, *bias, *previous;
    A *gates, *states, *seconds;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 unit = at % hidden, first = (at - unit) * (is_lstm ? 4 : 3) + unit;
            auto a = [&](int gate) -> A& { return gates[first + gate * hidden]; };
            auto b = [&](int gate) { return products[first + gate * hidden] + bias[unit + gate * hidden]; };
            if (is_lstm) {
                A i = sigmoid(a(0) + b(0)), f = sigmoid(a(1) + b(1)), g = tanh_closely(a(2) + b(2)), o = sigmoid(a(3) + b(3));
                A c = f * previous[at] + i * g;
                a(0) = i, a(1) = f, a(2) = g, a(3) = o;
                seconds[at] = c, states[at] = o * tanh_closely(c);
            } else {
                A r = sigmoid(a(0) + b(0)), z = sigmoid(a(1) + b(1)), kept = b(2), n = tanh_closely(a(2) + r * kept);
                a(0) = r, a(1) = z, a(2) = n;
                seconds[at] = kept, states[at] = n + z * (previous[at] - n);
            }
        });
    }
};
SPAN_KERNEL(cell_forward, f32, float)
SPAN_KERNEL(cell_forward, f64, double)

template <class A> struct cell_backward {
    i64 is_lstm, hidden;
    // Either of the given gradients of h and c may be null.
    const A *gates, *previous, *seconds, *given_h, *given_c;
    // The carried gradients, and those of the two parts of the gates. An LSTM has only the first of those.
    A *dhs, *dcs, *das, *dbs;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 unit = at % hidden, first = (at - unit) * (is_lstm ? 4 : 3) + unit;
            auto of = [&](auto* array, int gate) -> auto& { return array[first + gate * hidden]; };
            A dh = dhs[at] + (given_h ? given_h[at] : 0);
            if (is_lstm) {
                A i = of(gates, 0), f = of(gates, 1), g = of(gates, 2), o = of(gates, 3), squashed = tanh_closely(seconds[at]);
                A dc = dcs[at] + (given_c ? given_c[at] : 0) + dh * o * tanh_slope(squashed);
                of(das, 0) = dc * g * sigmoid_slope(i);
                of(das, 1) = dc * previous[at] * sigmoid_slope(f);
                of(das, 2) = dc * i * tanh_slope(g);
                of(das, 3) = dh * squashed * sigmoid_slope(o);
                dcs[at] = dc * f, dhs[at] = 0;
            } else {
                A r = of(gates, 0), z = of(gates, 1), n = of(gates, 2), dn = dh * (1 - z) * tanh_slope(n);
                of(das, 0) = of(dbs, 0) = dn * seconds[at] * sigmoid_slope(r);
                of(das, 1) = of(dbs, 1) = dh * (previous[at] - n) * sigmoid_slope(z);
                of(das, 2) = dn, of(dbs, 2) = dn * r;
                dhs[at] = dh * z;
            }
        });
    }
};
SPAN_KERNEL(cell_backward, f32, float)
SPAN_KERNEL(cell_backward, f64, double)
