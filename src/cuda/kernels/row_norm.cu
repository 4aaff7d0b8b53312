// LayerNorm and RmsNorm. The formulas are in src/ops/row_norm/mod.rs.
#include "moments.cuh"

template <class T> struct row_norm_forward {
    using A = Wide<T>;
    const T* xs;
    Parameter<T> weight, bias;
    T* ys;
    Standardizer<A>* saved;
    i64 centred;
    double eps;

    template <class F> INLINE void run(const Fibers& all, F row) const {
        row.each(all, [&] {
            typename F::Tile x;
            auto moments = measure(row, xs, x, centred);
            Standardizer<A> standard{moments.guess, moments.correction, 1 / sqrt(moments.squares / A(all.len) + A(eps)), 0};
            if (saved && row.leads()) saved[row.index] = standard;
            FOR_CHUNKS(chunk, row) {
                if (row.streams()) x = row.load(xs, chunk);
                auto w = row.load(weight, chunk, 1);
                UNROLL for (int i = 0; i < F::TILE; i++) x[i] = standard(x[i]) * w[i];
                auto b = row.load(bias, chunk, 0);
                row.store(ys, chunk, [&](int i) { return x[i] + b[i]; });
            }
        });
    }
};
FIBER_KERNELS(row_norm_forward, 16)

// A thread keeps its columns from row to row, so dw and db build up in its registers. Rows that
// stream have a block each, and build them up in the block's row of the partial sums.
template <class T> struct row_norm_backward {
    using A = Wide<T>;
    const T *xs, *dys;
    Parameter<T> weight;
    const Standardizer<A>* saved;
    T* dxs;
    A *dw_partials, *db_partials;
    i64 centred;

    template <class F> INLINE void run(const Fibers& all, F row) const {
        // g is dy, and then dy w.
        typename F::Tile x, g, dw{}, db{};
        bool started = false;
        // The row of the partial sums, seen with the same places as a row of x.
        auto partial_row = [&] {
            F partial = row;
            partial.start = blockIdx.x * all.len, partial.len = all.len;
            return partial;
        };
        row.each(all, [&] {
            auto standard = row.len > 0 ? saved[row.index] : Standardizer<A>{};
            auto load = [&](int chunk) {
                x = row.load(xs, chunk), g = row.load(dys, chunk);
                UNROLL for (int i = 0; i < F::TILE; i++) x[i] = standard(x[i]);
            };
            // The weight stays in the L1 cache, and would take too many registers.
            auto weigh_g = [&](int chunk) {
                auto w = row.load(weight, chunk, 1);
                UNROLL for (int i = 0; i < F::TILE; i++) g[i] *= w[i];
            };
            A g_sum = 0, gx_sum = 0;
            FOR_CHUNKS(chunk, row) {
                load(chunk);
                auto add = [&](A* partials, typename F::Tile& total, auto term) {
                    if (!partials) return;
                    if (row.streams()) total = started ? partial_row().load(partials, chunk) : typename F::Tile{};
                    UNROLL for (int i = 0; i < F::TILE; i++) total[i] += term(i);
                    if (row.streams()) partial_row().store(partials, chunk, [&](int i) { return total[i]; });
                };
                add(dw_partials, dw, [&](int i) { return g[i] * x[i]; });
                add(db_partials, db, [&](int i) { return g[i]; });
                weigh_g(chunk);
                g_sum += row.sum(chunk, [&](int i) { return g[i]; });
                gx_sum += row.sum(chunk, [&](int i) { return g[i] * x[i]; });
            }
            started = true;
            if (!dxs) return;
            auto sums = row.team.sums(g_sum, gx_sum);
            A g_mean = centred ? sums[0] / A(all.len) : 0, slope = sums[1] / A(all.len);
            FOR_CHUNKS(chunk, row) {
                if (row.streams()) load(chunk), weigh_g(chunk);
                row.store(dxs, chunk, [&](int i) { return (g[i] - g_mean - x[i] * slope) * standard.scale; });
            }
        });
        auto finish = [&](A* partials, typename F::Tile& total) {
            if (!partials || row.streams()) return;
            UNROLL for (int i = 0; i < F::TILE; i += 2) {
                auto pair = row.across.sums(total[i], total[i + 1]);
                total[i] = pair[0], total[i + 1] = pair[1];
            }
            if (row.slot == 0) partial_row().store(partials, 0, [&](int i) { return total[i]; });
        };
        finish(dw_partials, dw);
        finish(db_partials, db);
    }
};
FIBER_KERNELS(row_norm_backward, 8)
