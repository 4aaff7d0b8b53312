// Cross-entropy of logits. The formulas are in src/ops/cross_entropy/mod.rs.
#include "normalizer.cuh"

template <class T> struct Targets {
    using A = Wide<T>;
    // One of these two is null.
    const i64* classes;
    const T* soft;
    Parameter<T> weights;
    double sharp, uniform;

    // Whether q can be nonzero in more than one class of a row.
    INLINE bool dense() const { return soft || uniform > 0; }

    // The row's class: -1 if the row is ignored, and 0 for soft targets.
    template <class F> INLINE i64 class_of(const F& row) const { return row.len == 0 ? -1 : classes ? classes[row.index] : 0; }

    // q without its one-hot part.
    template <class F> INLINE typename F::Tile spread(const F& row, int chunk, const typename F::Tile& w) const {
        auto t = soft ? row.load(soft, chunk) : typename F::Tile{};
        return generate<F::TILE>([&](int i) { return w[i] * (t[i] * A(sharp) + A(uniform)); });
    }

    INLINE A weight(i64 of_class) const { return weights.data ? weights.template load<1>(of_class)[0] : 1; }
};

template <class T> struct cross_entropy_forward {
    using A = Wide<T>;
    const T* xs;
    Targets<T> targets;
    // Each row's max, the log of its sum of exponentials, its sum of q over that sum, and a spare.
    A* saved;
    // One of these two is null.
    T* losses;
    double* totals;

    template <class F> INLINE void run(const Fibers& all, F row) const {
        double total = 0, total_weight = 0;
        row.each(all, [&] {
            i64 target = targets.class_of(row);
            if (target < 0 && row.leads() && losses) losses[row.index] = T(A(0));
            if (target < 0) row.len = 0;
            Normalizer<A> norm;
            // The sums of q and of q (shift - x), which moves with the shift.
            A mass = 0, gaps = 0;
            FOR_CHUNKS(chunk, row) {
                auto x = row.load(xs, chunk, -infinity<A>());
                A old = norm.shift();
                norm.absorb(x, false);
                if (!targets.dense()) continue;
                auto q = targets.spread(row, chunk, row.load(targets.weights, chunk, 1));
                gaps += weigh(mass, norm.shift() - old) + row.sum(chunk, [&](int i) { return weigh(q[i], norm.shift() - x[i]); });
                mass += row.sum(chunk, [&](int i) { return q[i]; });
            }
            A old = norm.shift();
            norm.share(row.team);
            if (targets.dense()) {
                auto sums = row.team.sums(mass, gaps + weigh(mass, norm.shift() - old));
                mass = sums[0], gaps = sums[1];
            }
            if (!row.leads()) return;
            if (targets.classes) {
                A weight = targets.weight(target), q = A(targets.sharp) * weight;
                gaps += weigh(q, norm.shift() - A(xs[row.start + target * row.step]));
                mass += q, total_weight += weight;
            }
            A log_sum = log(norm.sum), loss = gaps + weigh(mass, log_sum);
            if (saved) store(saved + 4 * row.index, Values<A, 4>{norm.max, log_sum, weigh(mass, 1 / norm.sum), 0});
            if (losses) losses[row.index] = T(loss);
            total += loss;
        });
        if (totals) store_block_totals(totals, total, total_weight);
    }
};
FIBER_KERNELS(cross_entropy_forward, 8)

template <class T> struct cross_entropy_backward {
    using A = Wide<T>;
    const T* xs;
    Targets<T> targets;
    const A* saved;
    Any upstream;
    // The factor of the reduction, or null if each row has an upstream gradient of its own.
    const double* scale;
    T *dxs, *dts;

    template <class F> INLINE void run(const Fibers& all, F row) const {
        row.each(all, [&] {
            int target = targets.class_of(row);
            if (target < 0) {
                if (dxs) FOR_CHUNKS(chunk, row) row.store(dxs, chunk, [](int) { return 0; });
                return;
            }
            auto norm = load<4>(saved + 4 * row.index);
            A g = scale ? upstream.get<A>(0) * A(*scale) : upstream.get<A>(row.index);
            // A loop of its own, since both gradients at once overflow the registers in f64.
            if (dts) FOR_CHUNKS(chunk, row) {
                auto x = row.load(xs, chunk);
                auto w = row.load(targets.weights, chunk, 1);
                row.store(dts, chunk, [&](int i) { return weigh(g * w[i] * A(targets.sharp), norm[0] - x[i] + norm[1]); });
            }
            if (dxs) FOR_CHUNKS(chunk, row) {
                auto x = row.load(xs, chunk);
                auto p = generate<F::TILE>([&](int i) { return weigh(norm[2], exp(x[i] - norm[0])); });
                typename F::Tile q{};
                if (targets.dense()) q = targets.spread(row, chunk, row.load(targets.weights, chunk, 1));
                A hit = targets.classes ? A(targets.sharp) * targets.weight(target) : 0;
                row.store(dxs, chunk, [&](int i) { return g * (p[i] - (q[i] + (row.place(chunk, i) == target ? hit : 0))); });
            }
        });
    }
};
FIBER_KERNELS(cross_entropy_backward, 8)
