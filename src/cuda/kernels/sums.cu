// The second stages of sums over a grid.
#include "fibers.cuh"
#include "span.cuh"

template <class T> struct finish_totals {
    const double* totals;
    i64 blocks, divides_by_weight;
    double factor;
    Any result;
    double* used_factor;

    INLINE void run(Span) const {
        double sum = 0, weight = 0;
        for (i64 block = threadIdx.x; block < blocks; block += SPAN_THREADS) {
            auto pair = load<2>(totals + 2 * block);
            sum += pair[0], weight += pair[1];
        }
        auto all = whole_block().sums(sum, weight);
        if (threadIdx.x > 0) return;
        double used = !divides_by_weight ? factor : all[1] == 0 ? 0 : 1 / all[1];
        result.set(0, all[0] * used);
        *used_factor = used;
    }
};
SPAN_KERNEL(finish_totals, f64, double)

template <class T> struct sum_fibers {
    const T* partials;
    Any sums;

    template <class F> INLINE void run(const Fibers& all, F fiber) const {
        fiber.each(all, [&] {
            LongSum<Wide<T>> chunks;
            FOR_CHUNKS(chunk, fiber) {
                auto x = fiber.load(partials, chunk);
                chunks.add(fiber.sum(chunk, [&](int i) { return x[i]; }));
            }
            auto total = fiber.team.sum(chunks.value());
            if (fiber.leads()) sums.set(fiber.index, total);
        });
    }
};
FIBER_KERNELS(sum_fibers)
