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

// Adds up the runs of a split product. `partials` is [matrices, runs, rows, columns].
template <class T> struct join_products {
    const T* partials;
    i64 runs, rows, columns;
    T* products;
    i64 offset, row_stride, matrix_stride, adds;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            int len = rows * columns, matrix = int(at) / len, place = int(at) % len;
            T* product = products + offset + matrix * matrix_stride + place / int(columns) * row_stride + place % int(columns);
            double total = adds ? *product : 0;
            for (int run = 0; run < runs; run++) total += partials[(matrix * runs + run) * len + place];
            *product = total;
        });
    }
};
SPAN_KERNEL(join_products, f32, float)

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
FIBER_KERNELS(sum_fibers, 16)
