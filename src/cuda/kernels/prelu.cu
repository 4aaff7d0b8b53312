// A leaky ReLU whose slopes are trained. The formulas are in src/ops/prelu/mod.rs.
#include "curves.cuh"
#include "fibers.cuh"
#include "span.cuh"

template <class T> struct prelu_forward {
    const T* xs;
    Any weights;
    i64 channels, plane;
    T* ys;

    INLINE void run(Span span) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto x = load<N>(xs + at);
            auto weight = weights.get<Wide<T>>(at / plane % channels);
            store(ys + at, generate<N>([&](int i) { return curve<LEAKY_RELU>(x[i], weight).value; }));
        });
    }
};
SPAN_KERNELS(prelu_forward)

// The fibers take the channels in turn.
template <class T> struct prelu_backward {
    using A = Wide<T>;
    const T *xs, *dys;
    Any weights;
    i64 channels;
    T* dxs;
    A* partials;

    template <class F> INLINE void run(const Fibers& all, F fiber) const {
        fiber.each(all, [&] {
            A weight = weights.get<A>(fiber.index % channels);
            LongSum<A> chunks;
            FOR_CHUNKS(chunk, fiber) {
                auto x = fiber.load(xs, chunk), dy = fiber.load(dys, chunk);
                chunks.add(fiber.sum(chunk, [&](int i) { return x[i] > 0 ? 0 : x[i] * dy[i]; }));
                if (dxs) fiber.store(dxs, chunk, [&](int i) { return curve<LEAKY_RELU>(x[i], weight).chain(dy[i]); });
            }
            if (!partials) return;
            A total = fiber.team.sum(chunks.value());
            if (fiber.leads()) partials[fiber.index] = total;
        });
    }
};
FIBER_KERNELS(prelu_backward, 8)
