// Rotary embeddings. The formulas are in src/ops/rope/mod.rs.
#include "span.cuh"

struct Heads {
    i64 heads, time, pairs;
    // How many consecutive rows of x share one time step.
    i64 rows_per_step;
    i64 has_table_per_sample;

    INLINE i64 table_row(i64 row) const {
        return row / rows_per_step % time + (has_table_per_sample ? row / (heads * time) * time : 0);
    }
};

// Spans the pairs. Value i pairs with value i + pairs, or with its neighbour.
template <class T, bool INTERLEAVED> struct Turn {
    using A = Wide<T>;
    Heads shape;
    const T* xs;
    Parameter<T> cos, sin;
    double direction;
    T* ys;

    INLINE void run(Span span) const {
        span.each_pack<INTERLEAVED ? PACK<T> / 2 : PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            i64 row = at / shape.pairs, entry = at + (shape.table_row(row) - row) * shape.pairs;
            auto c = cos.template load<N>(entry), s = sin.template load<N>(entry);
            auto first = [&](int i, A a, A b) { return a * c[i] - b * s[i] * A(direction); };
            auto second = [&](int i, A a, A b) { return b * c[i] + a * s[i] * A(direction); };
            if constexpr (INTERLEAVED && N > 1) {
                auto x = load<2 * N>(xs + 2 * at);
                store(ys + 2 * at, generate<2 * N>([&](int i) { return i % 2 ? second(i / 2, x[i & ~1], x[i | 1]) : first(i / 2, x[i & ~1], x[i | 1]); }));
            } else {
                i64 left = INTERLEAVED ? 2 * at : at + row * shape.pairs, right = left + (INTERLEAVED ? 1 : shape.pairs);
                auto a = load<N>(xs + left), b = load<N>(xs + right);
                store(ys + left, generate<N>([&](int i) { return first(i, a[i], b[i]); }));
                store(ys + right, generate<N>([&](int i) { return second(i, a[i], b[i]); }));
            }
        });
    }
};
template <class T> using rope_halves = Turn<T, false>;
template <class T> using rope_interleaved = Turn<T, true>;
SPAN_KERNELS(rope_halves)
SPAN_KERNELS(rope_interleaved)

// Spans the entries of the tables.
template <class T> struct rope_table_gradients {
    using A = Wide<T>;
    Heads shape;
    i64 batch, interleaved;
    const T *xs, *dys;
    Any dcos, dsin;

    INLINE void run(Span span) const {
        span.each([&](i64 entry) {
            i64 pair = entry % shape.pairs, step = entry / shape.pairs % shape.time, first = entry / (shape.pairs * shape.time);
            double by_cos = 0, by_sin = 0;
            for (i64 sample = first; sample < (shape.has_table_per_sample ? first + 1 : batch); sample++) {
                for (i64 head = 0; head < shape.heads; head++) {
                    i64 row = sample * shape.heads * shape.time + (shape.rows_per_step > 1 ? step * shape.heads + head : head * shape.time + step);
                    i64 a = 2 * row * shape.pairs + (interleaved ? 2 * pair : pair), b = a + (interleaved ? 1 : shape.pairs);
                    A x_a = xs[a], x_b = xs[b], dy_a = dys[a], dy_b = dys[b];
                    by_cos += dy_a * x_a + dy_b * x_b;
                    by_sin += dy_b * x_a - dy_a * x_b;
                }
            }
            dcos.set(entry, by_cos), dsin.set(entry, by_sin);
        });
    }
};
SPAN_KERNELS(rope_table_gradients)
