// One step of an LSTM or a GRU, apart from its products. The formulas are in src/ops/recurrence/mod.rs.
// A step is too small to be bound by memory, so a thread has one unit of one sequence.
#include "span.cuh"

template <class A> INLINE A sigmoid(A x) { return Sigmoids<A>(x).yes; }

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
                A i = sigmoid(a(0) + b(0)), f = sigmoid(a(1) + b(1)), g = tanh(a(2) + b(2)), o = sigmoid(a(3) + b(3));
                A c = f * previous[at] + i * g;
                a(0) = i, a(1) = f, a(2) = g, a(3) = o;
                seconds[at] = c, states[at] = o * tanh(c);
            } else {
                A r = sigmoid(a(0) + b(0)), z = sigmoid(a(1) + b(1)), kept = b(2), n = tanh(a(2) + r * kept);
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
                A i = of(gates, 0), f = of(gates, 1), g = of(gates, 2), o = of(gates, 3), squashed = tanh(seconds[at]);
                A dc = dcs[at] + (given_c ? given_c[at] : 0) + dh * o * (1 - squashed * squashed);
                of(das, 0) = dc * g * (i * (1 - i));
                of(das, 1) = dc * previous[at] * (f * (1 - f));
                of(das, 2) = dc * i * (1 - g * g);
                of(das, 3) = dh * squashed * (o * (1 - o));
                dcs[at] = dc * f, dhs[at] = 0;
            } else {
                A r = of(gates, 0), z = of(gates, 1), n = of(gates, 2), dn = dh * (1 - z) * (1 - n * n);
                of(das, 0) = of(dbs, 0) = dn * seconds[at] * (r * (1 - r));
                of(das, 1) = of(dbs, 1) = dh * (previous[at] - n) * (z * (1 - z));
                of(das, 2) = dn, of(dbs, 2) = dn * r;
                dhs[at] = dh * z;
            }
        });
    }
};
SPAN_KERNEL(cell_backward, f32, float)
SPAN_KERNEL(cell_backward, f64, double)
