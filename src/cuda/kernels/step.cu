// The optimizers' steps. The formulas are in src/primitives/step/mod.rs.
#include "compact.cuh"

// What both optimizers take first.
template <class T> struct Step {
    using A = Wide<T>;
    Variable<T> variable;
    Parameter<T> gradient;
    double factor;
    // If not null, the square of the norm of all gradients, before `factor`.
    const double* squares;
    double max_norm;

    // Calls `update(quad, p, g)`, which changes p. If the norm is not finite, it does nothing.
    template <class F> INLINE void each(Chunk chunk, F update) const {
        double norm = squares ? sqrt(*squares) * factor : 0;
        if (!isfinite(norm)) return;
        A scale = squares ? factor * fmin(max_norm / (norm + 1e-6), 1.0) : factor;
        chunk.each<4>([&](Quad quad) {
            auto p = variable.load(quad), g = quad.load(gradient);
            UNROLL for (int i = 0; i < 4; i++) g[i] *= scale;
            update(quad, p, g);
            variable.store(quad, p);
        });
    }
};

template <class T> struct adamw {
    using A = Wide<T>;
    Step<T> step;
    Moment<A, 0x80> first;
    Moment<A, 0> second;
    double blend1, blend2, decay, rate, unbias, eps;

    INLINE void run(Chunk chunk) const {
        step.each(chunk, [&](Quad quad, Four<A>& p, Four<A> g) {
            auto m = first.load(quad), v = second.load(quad);
            UNROLL for (int i = 0; i < 4; i++) {
                m[i] += (g[i] - m[i]) * A(blend1);
                v[i] = v[i] * A(1 - blend2) + g[i] * A(blend2) * g[i];
                p[i] = p[i] * A(decay) - A(rate) * (m[i] / (sqrt(v[i]) * A(unbias) + A(eps)));
            }
            first.store(quad, m), second.store(quad, v);
        });
    }
};
BATCH_KERNELS(adamw)

template <class T> struct sgd {
    using A = Wide<T>;
    Step<T> step;
    Moment<A, 0x80> velocity;
    double weight_decay, momentum, rate_of_g, rate_of_m;

    INLINE void run(Chunk chunk) const {
        step.each(chunk, [&](Quad quad, Four<A>& p, Four<A> g) {
            auto m = velocity.load(quad);
            UNROLL for (int i = 0; i < 4; i++) {
                g[i] += weigh(A(weight_decay), p[i]);
                m[i] = m[i] * A(momentum) + g[i];
                p[i] -= g[i] * A(rate_of_g) + weigh(A(rate_of_m), m[i]);
            }
            velocity.store(quad, m);
        });
    }
};
BATCH_KERNELS(sgd)
