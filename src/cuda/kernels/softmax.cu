// Softmax and log-softmax. The formulas are in src/ops/softmax/mod.rs.
#include "normalizer.cuh"

template <class T> struct softmax_forward {
    using A = Wide<T>;
    const T* xs;
    T* ys;
    // Each fiber's max and sum.
    A* saved;
    i64 logarithmic;

    template <class F> INLINE void run(const Fibers& all, F fiber) const {
        fiber.each(all, [&] {
            // The last chunk of x, or for softmax its exponentials.
            typename F::Tile held;
            Normalizer<A> norm;
            FOR_CHUNKS(chunk, fiber) {
                held = fiber.load(xs, chunk, -infinity<A>());
                norm.absorb(held, !logarithmic);
            }
            A factor = norm.share(fiber.team), scale = 1 / norm.sum, log_sum = log(norm.sum);
            if (saved && fiber.leads()) store(saved + 2 * fiber.index, Values<A, 2>{norm.max, norm.sum});
            FOR_CHUNKS(chunk, fiber) {
                if (fiber.streams()) held = fiber.load(xs, chunk);
                if (logarithmic) fiber.store(ys, chunk, [&](int i) { return held[i] - norm.max - log_sum; });
                else if (fiber.streams()) fiber.store(ys, chunk, [&](int i) { return exp(held[i] - norm.max) * scale; });
                else fiber.store(ys, chunk, [&](int i) { return held[i] * (factor * scale); });
            }
        });
    }
};
FIBER_KERNELS(softmax_forward, 16)

template <class T> struct softmax_backward {
    using A = Wide<T>;
    const T *xs, *dys;
    // If null, `xs` is the output of forward, which is p.
    const A* saved;
    T* dxs;
    i64 logarithmic;

    template <class F> INLINE void run(const Fibers& all, F fiber) const {
        fiber.each(all, [&] {
            auto norm = saved && fiber.len > 0 ? load<2>(saved + 2 * fiber.index) : Values<A, 2>{0, 1};
            typename F::Tile p, dy;
            A scale = 1 / norm[1], total = 0;
            auto load_p = [&](int chunk) {
                auto x = fiber.load(xs, chunk);
                p = generate<F::TILE>([&](int i) { return saved ? exp(x[i] - norm[0]) * scale : x[i]; });
            };
            FOR_CHUNKS(chunk, fiber) {
                dy = fiber.load(dys, chunk);
                if (!logarithmic || !fiber.streams()) load_p(chunk);
                total += fiber.sum(chunk, [&](int i) { return logarithmic ? dy[i] : dy[i] * p[i]; });
            }
            total = fiber.team.sum(total);
            FOR_CHUNKS(chunk, fiber) {
                if (fiber.streams()) dy = fiber.load(dys, chunk), load_p(chunk);
                fiber.store(dxs, chunk, [&](int i) { return logarithmic ? dy[i] - p[i] * total : p[i] * (dy[i] - total); });
            }
        });
    }
};
FIBER_KERNELS(softmax_backward, 16)
