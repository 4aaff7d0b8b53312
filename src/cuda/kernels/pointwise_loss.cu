// Losses that are a sum of terms. The formulas are in src/ops/pointwise_loss/mod.rs.
#include "fibers.cuh"
#include "span.cuh"

enum Formula : i64 { SQUARED_ERROR, BINARY, CATEGORICAL, LOGITS, HUBER };

// A term and its derivatives. Whatever a caller does not use is optimised away.
template <class A> struct Term { A loss, by_prediction, by_target; };

template <Formula FORMULA, class A> INLINE Term<A> term(A p, A t, A w) {
    const A least = 1e-7;
    // Comparisons let NaN through, which fmax and fmin would not.
    A q = 1 - p, log_p = log(p < least ? least : p > 1 ? 1 : p);
    bool clamped = p < least || q < least;
    if constexpr (FORMULA == SQUARED_ERROR) {
        return {(p - t) * (p - t), 2 * (p - t), 2 * (t - p)};
    } else if constexpr (FORMULA == BINARY) {
        A log_q = q < least ? log(least) : log1p(p < 0 ? 0 : -p);
        return {(t - 1) * log_q - t * log_p, clamped ? 0 : (p - t) / (p * q), log_q - log_p};
    } else if constexpr (FORMULA == CATEGORICAL) {
        return {-t * log_p, clamped ? 0 : -t / p, -log_p};
    } else if constexpr (FORMULA == HUBER) {
        A error = p - t, limited = error > w ? w : error < -w ? -w : error;
        return {limited * (error - limited / 2), limited, -limited};
    } else {
        Sigmoids<A> sigmoid(p);
        A rest = log1p(sigmoid.small), if_negative = fmax(p, A(0)) + rest, if_positive = fmax(-p, A(0)) + rest;
        return {weigh(w * t, if_positive) + weigh(1 - t, if_negative), (1 - t) * sigmoid.yes - w * t * sigmoid.no, w * if_positive - if_negative};
    }
}

template <class T> struct Operands {
    using A = Wide<T>;
    i64 formula;
    // The w of each term, unless there are weights.
    double setting;
    const T *predictions, *targets;
    // Null, or a pattern that repeats along the elements.
    Any weights;
    i64 period;

    // Calls `body(at, terms)` for each run of elements.
    template <class F> INLINE void each(Span span, F body) const {
        if (formula == SQUARED_ERROR) each_with<SQUARED_ERROR>(span, body);
        else if (formula == BINARY) each_with<BINARY>(span, body);
        else if (formula == CATEGORICAL) each_with<CATEGORICAL>(span, body);
        else if (formula == HUBER) each_with<HUBER>(span, body);
        else each_with<LOGITS>(span, body);
    }

    template <Formula FORMULA, class F> INLINE void each_with(Span span, F body) const {
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto p = load<N>(predictions + at), t = load<N>(targets + at);
            bool weighted = FORMULA == LOGITS && weights.data;
            i64 place = weighted ? at % period : 0;
            body(at, n, generate<N>([&](int i) {
                A w = weighted ? static_cast<const A*>(weights.data)[place] : A(setting);
                place = place + 1 == period ? 0 : place + 1;
                return term<FORMULA>(p[i], t[i], w);
            }));
        });
    }
};

template <class T> struct pointwise_loss_forward {
    Operands<T> operands;
    // One of these two is null.
    T* losses;
    double* totals;

    INLINE void run(Span span) const {
        Wide<T> total = 0;
        operands.each(span, [&](i64 at, auto n, auto terms) {
            constexpr int N = decltype(n)::value;
            if (losses) store(losses + at, generate<N>([&](int i) { return terms[i].loss; }));
            Wide<T> run = 0;
            UNROLL for (int i = 0; i < N; i++) run += terms[i].loss;
            total += run;
        });
        if (totals) store_block_totals(totals, total, 0);
    }
};
SPAN_KERNELS(pointwise_loss_forward)

template <class T> struct categorical_loss_rows {
    using A = Wide<T>;
    const T *predictions, *targets;
    T* losses;

    template <class F> INLINE void run(const Fibers& all, F row) const {
        row.each(all, [&] {
            A total = 0;
            FOR_CHUNKS(chunk, row) {
                auto p = row.load(predictions, chunk), t = row.load(targets, chunk);
                total += row.sum(chunk, [&](int i) { return term<CATEGORICAL>(p[i], t[i], A(1)).loss; });
            }
            total = row.team.sum(total);
            if (row.leads()) losses[row.index] = T(total);
        });
    }
};
FIBER_KERNELS(categorical_loss_rows, 8)

template <class T> struct pointwise_loss_backward {
    using A = Wide<T>;
    Operands<T> operands;
    const T* upstream;
    // How many neighbouring elements share one upstream value, or 0 if all do.
    i64 row_len;
    double scale;
    T *dps, *dts;

    INLINE void run(Span span) const {
        A shared = row_len == 0 ? A(upstream[0]) * A(scale) : 0;
        operands.each(span, [&](i64 at, auto n, auto terms) {
            constexpr int N = decltype(n)::value;
            A of_row = row_len > 1 ? A(upstream[at / row_len]) : shared;
            auto g = row_len == 1 ? load<N>(upstream + at) : generate<N>([&](int) { return of_row; });
            if (dps) store(dps + at, generate<N>([&](int i) { return terms[i].by_prediction * g[i]; }));
            if (dts) store(dts + at, generate<N>([&](int i) { return terms[i].by_target * g[i]; }));
        });
    }
};
SPAN_KERNELS(pointwise_loss_backward)
