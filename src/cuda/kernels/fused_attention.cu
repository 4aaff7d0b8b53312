// Attention for half types on tensor cores. The formulas are in src/ops/attention/mod.rs.
//
// A block holds a tile of queries, and the keys and values stream past it, so the scores never leave its
// registers. Backward makes them twice more: beside the queries for dq, and beside the keys for dk and dv.
// Each gradient thus has one owner, and no sum depends on the order of the blocks.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#include "philox.cuh"
#include "signature.cuh"
#include "tensor_cores.cuh"

extern __shared__ __align__(128) char shared[];

// [batch, heads, length, dim], with dense and aligned rows.
template <class T> struct Heads {
    const T* data;
    i64 per_sample, per_head, per_row;
};

struct Head { int sample, index; };
struct Interval { int begin, end; };

// exp(x), as the hardware's 2^x.
INLINE float quick_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
    return x;
}

// The log-sum-exp of a query, in two parts: under a mask of -1e30, one float would lose the sum. p is
// exp(s - shift) inverse.
struct alignas(8) Normalizer {
    using Element = float;
    float shift, inverse;

    INLINE float probability(float score) const { return quick_exp(score - shift) * inverse; }
};

// With the query's sum of p dp, which is also that of y dy.
struct alignas(16) Statistics {
    using Element = float;
    Normalizer normalizer;
    float mean, unused;
};

struct Problem {
    i64 heads, group, queries, keys, dim;
    // A query sees the keys whose number less its own is from `least` to `most`.
    i64 least, most;
    const float* mask;
    i64 per_sample, per_head, per_query, per_key;
    DropMask dropout;
    double scale;

    // The number of a query among those of all heads.
    INLINE i64 row_of(Head head, int query) const { return (head.sample * heads + head.index) * queries + query; }
    INLINE Head shared_by(Head head) const { return {head.sample, head.index / int(group)}; }

    INLINE Interval keys_seen_by(int first, int count) const {
        return {max(first + int(least), 0), min(min(first + count, int(queries)) + int(most), int(keys))};
    }

    INLINE Interval queries_that_see(int first, int count) const {
        return {max(first - int(most), 0), min(min(first + count, int(keys)) - int(least), int(queries))};
    }

    template <class Tile, class T> INLINE void fetch(Tile tile, const Heads<T>& from, Head head, int first, int end) const {
        tile.fetch(from.data + head.sample * from.per_sample + head.index * from.per_head + first * from.per_row, from.per_row, end - first, dim);
    }
};

// A warp's part of the scores of one head. Its rows are queries, or keys if BY_KEYS.
template <bool BY_KEYS, int M, int N> struct Scores {
    using S = Sums<M, N>;
    const Problem& problem;
    Head head;
    int first_query, first_key;

    INLINE int query(int e) const { return first_query + (BY_KEYS ? S::column(e) : S::row(e)); }
    INLINE int key(int e) const { return first_key + (BY_KEYS ? S::row(e) : S::column(e)); }

    // Turns products into scores, with minus infinity for what is hidden.
    INLINE void finish(S& products) const {
        int queries = problem.queries, keys = problem.keys, least = problem.least, most = problem.most;
        int last_query = first_query + (BY_KEYS ? 8 * N : 16 * M) - 1, last_key = first_key + (BY_KEYS ? 16 * M : 8 * N) - 1;
        auto sees = [&](int query, int key) { return query < queries && key < keys && key - query >= least && key - query <= most; };
        float scale = problem.scale;
        products.each([&](int, float& s) { s *= scale; });
        if (!sees(last_query, first_key) || !sees(first_query, last_key)) {
            products.each([&](int e, float& s) { s = sees(query(e), key(e)) ? s : -infinity<float>(); });
        }
        if (!problem.mask) return;
        const float* mask = problem.mask + head.sample * problem.per_sample + head.index * problem.per_head;
        int per_query = problem.per_query, per_key = problem.per_key;
        products.each([&](int e, float& s) {
            if (sees(query(e), key(e))) s += mask[query(e) * per_query + key(e) * per_key];
        });
    }

    // Calls `body(e)` for each element that dropout removes.
    template <class F> INLINE void each_dropped(F body) const {
        if (problem.dropout.threshold == 0) return;
        u64 dropped = 0;
        i64 group = -1;
        Values<unsigned, 4> words;
        _Pragma("unroll 1") for (int e = 0; e < S::COUNT; e++) {
            i64 position = problem.row_of(head, query(e)) * problem.keys + key(e);
            if (position / 4 != group) group = position / 4, words = problem.dropout.draw.words(group);
            dropped |= u64(!problem.dropout.keeps(word_at(words, position))) << e;
        }
        UNROLL for (int e = 0; e < S::COUNT; e++) {
            if (dropped >> e & 1) body(e);
        }
    }
};

// Blocks are counted as [batch, heads, tiles].
struct Blocks {
    i64 heads, tiles;

    INLINE Head head() const { return {int(blockIdx.x / unsigned(tiles * heads)), int(blockIdx.x / unsigned(tiles) % unsigned(heads))}; }
    INLINE int tile() const { return blockIdx.x % unsigned(tiles); }
    // Under a causal mask the last queries have the most work, so they start first.
    INLINE int tile_from_end() const { return tiles - 1 - tile(); }
};

// The shared memory of a block: HELD tiles of 64 M rows, then two stages of two tiles of STEP rows.
template <class T, int D, int M, int STEP_ROWS, int HELD> struct Layout {
    static constexpr int ROWS = 64 * M, STEP = STEP_ROWS;
    using Held = Tile<T, ROWS, D>;
    using Streamed = Tile<T, STEP, D>;
    static constexpr int BYTES = HELD * Held::BYTES + 4 * Streamed::BYTES;

    static INLINE Held held(int which) { return {shared + which * Held::BYTES}; }
    static INLINE Streamed streamed(int stage, int which) { return {shared + HELD * Held::BYTES + (2 * stage + which) * Streamed::BYTES}; }
    static INLINE int steps(Interval interval) { return (max(interval.end - interval.begin, 0) + STEP - 1) / STEP; }

    // Calls `body(scores, keys, values)` for each step through the keys that the queries from `first` on see.
    template <class F> static INLINE void each_key_tile(const Problem& problem, const Heads<T>& k, const Heads<T>& v, Head head, int first, F body) {
        Interval keys = problem.keys_seen_by(first, ROWS);
        auto fetch = [&](int stage, int step) {
            problem.fetch(streamed(stage, 0), k, problem.shared_by(head), keys.begin + step * STEP, keys.end);
            problem.fetch(streamed(stage, 1), v, problem.shared_by(head), keys.begin + step * STEP, keys.end);
        };
        pipeline(steps(keys), fetch, [&](int stage, int step) {
            body(Scores<false, M, STEP / 8>{problem, head, first + 16 * M * warp_id(), keys.begin + step * STEP}, streamed(stage, 0), streamed(stage, 1));
        });
    }
};

template <class T, int D> struct attention_forward {
    static constexpr int M = 2;
    using L = Layout<T, D, M, D == 64 ? 64 : 32, 1>;
    static constexpr int SHARED_BYTES = L::BYTES;
    Problem problem;
    Heads<T> q, k, v;
    T* ys;
    // Null if no backward will follow.
    Normalizer* normalizers;

    INLINE void run(Blocks blocks) const {
        Head head = blocks.head();
        int first = blocks.tile_from_end() * L::ROWS, count = problem.queries - first;
        problem.fetch(L::held(0), q, head, first, problem.queries);
        Sums<M, D / 8> y{};
        auto most = generate<2 * M>([](int) { return -infinity<float>(); });
        // This thread's part of each row's sum of exp(s - shift).
        Values<float, 2 * M> total{};
        // Minus infinity is no use as a shift: it would turn the scores that equal it into NaN.
        auto shift = [&](int row) { return most[row] == -infinity<float>() ? 0 : most[row]; };
        L::each_key_tile(problem, k, v, head, first, [&](auto scores, auto keys, auto values) {
            auto s = L::held(0).template times_transposed<M>(keys);
            scores.finish(s);
            auto old = most;
            s.each([&](int e, float score) { most[s.own_row(e)] = fmaxf(most[s.own_row(e)], score); });
            row_team().reduce(most, Max{});
            auto factors = generate<2 * M>([&](int row) { return quick_exp(old[row] - shift(row)); });
            UNROLL for (int row = 0; row < 2 * M; row++) total[row] *= factors[row];
            y.each([&](int e, float& sum) { sum *= factors[y.own_row(e)]; });
            s.each([&](int e, float& score) { score = quick_exp(score - shift(s.own_row(e))), total[s.own_row(e)] += score; });
            scores.each_dropped([&](int e) { s.at[e] = 0; });
            values.add_weighted(s, y);
        });
        row_team().reduce(total, Sum{});
        auto inverses = generate<2 * M>([&](int row) { return total[row] == 0 ? 0 : 1 / total[row]; });
        y.each([&](int e, float& sum) { sum *= inverses[y.own_row(e)] * float(problem.dropout.scale); });
        i64 first_row = problem.row_of(head, first);
        L::held(0).store(y, ys + first_row * problem.dim, count, problem.dim);
        UNROLL for (int own = 0; own < 2 * M; own++) {
            int row = 16 * M * warp_id() + y.row_at(own);
            if (normalizers && row < count && lane_id() % 4 == 0) normalizers[first_row + row] = {shift(own), inverses[own]};
        }
    }
};

// Also writes the statistics, for the next kernel.
template <class T, int D> struct attention_by_queries {
    static constexpr int M = D == 64 ? 2 : 1;
    using L = Layout<T, D, M, 32, 2>;
    static constexpr int SHARED_BYTES = L::BYTES;
    Problem problem;
    Heads<T> q, k, v, dy;
    const T* ys;
    const Normalizer* normalizers;
    Statistics* statistics;
    // Null if it is not wanted.
    T* dqs;

    // The four threads of a row must call this together.
    INLINE Statistics statistics_of(Head head, int query) const {
        bool exists = query < problem.queries;
        i64 row = problem.row_of(head, query);
        const T* dy_row = dy.data + head.sample * dy.per_sample + head.index * dy.per_head + query * dy.per_row;
        float mean = 0;
        for (int at = lane_id() % 4 * 8; exists && at < problem.dim; at += 32) {
            auto y = load<8>(ys + row * problem.dim + at), slope = load<8>(dy_row + at);
            UNROLL for (int i = 0; i < 8; i++) mean += y[i] * slope[i];
        }
        Statistics found{exists ? normalizers[row] : Normalizer{}, row_team().sum(mean), 0};
        if (exists && lane_id() % 4 == 0) statistics[row] = found;
        return found;
    }

    INLINE void run(Blocks blocks) const {
        Head head = blocks.head();
        int first = blocks.tile_from_end() * L::ROWS;
        Sums<M, D / 8> dq{};
        if (dqs) problem.fetch(L::held(0), q, head, first, problem.queries), problem.fetch(L::held(1), dy, head, first, problem.queries);
        Statistics rows[2 * M];
        UNROLL for (int own = 0; own < 2 * M; own++) rows[own] = statistics_of(head, first + 16 * M * warp_id() + dq.row_at(own));
        if (!dqs) return;
        L::each_key_tile(problem, k, v, head, first, [&](auto scores, auto keys, auto values) {
            auto s = L::held(0).template times_transposed<M>(keys);
            scores.finish(s);
            auto dp = L::held(1).template times_transposed<M>(values);
            scores.each_dropped([&](int e) { dp.at[e] = 0; });
            s.each([&](int e, float& score) {
                const Statistics& row = rows[s.own_row(e)];
                score = row.normalizer.probability(score) * (dp.at[e] * float(problem.dropout.scale) - row.mean);
            });
            keys.add_weighted(s, dq);
        });
        dq.each([&](int, float& sum) { sum *= float(problem.scale); });
        L::held(0).store(dq, dqs + problem.row_of(head, first) * problem.dim, problem.queries - first, problem.dim);
    }
};

// A block's head is one of k and v. The queries of every head that shares it stream past.
template <class T, int D> struct attention_by_keys {
    static constexpr int M = 1;
    using L = Layout<T, D, M, D == 64 ? 64 : 32, 2>;
    static constexpr int SHARED_BYTES = L::BYTES + 2 * L::STEP * sizeof(Statistics);
    Problem problem;
    Heads<T> q, k, v, dy;
    const Statistics* statistics;
    // Either may be null.
    T *dks, *dvs;

    INLINE void run(Blocks blocks) const {
        Head own = blocks.head();
        int first = blocks.tile() * L::ROWS;
        problem.fetch(L::held(0), k, own, first, problem.keys);
        problem.fetch(L::held(1), v, own, first, problem.keys);
        Interval queries = problem.queries_that_see(first, L::ROWS);
        int per_head = L::steps(queries);
        auto head_at = [&](int step) { return Head{own.sample, own.index * int(problem.group) + step / per_head}; };
        auto query_at = [&](int step) { return queries.begin + step % per_head * L::STEP; };
        auto columns = [&](int stage) { return reinterpret_cast<Statistics*>(shared + L::BYTES) + stage * L::STEP; };
        auto fetch = [&](int stage, int step) {
            Head head = head_at(step);
            int query = query_at(step);
            problem.fetch(L::streamed(stage, 0), q, head, query, queries.end);
            problem.fetch(L::streamed(stage, 1), dy, head, query, queries.end);
            bool exists = query + int(threadIdx.x) < queries.end;
            const Statistics* from = statistics + problem.row_of(head, query) + (exists ? threadIdx.x : 0);
            if (threadIdx.x < L::STEP) start_copy(__cvta_generic_to_shared(columns(stage) + threadIdx.x), from, exists);
        };
        Sums<M, D / 8> dk{}, dv{};
        pipeline(per_head * problem.group, fetch, [&](int stage, int step) {
            Scores<true, M, L::STEP / 8> scores{problem, head_at(step), query_at(step), first + 16 * M * warp_id()};
            auto p = L::held(0).template times_transposed<M>(L::streamed(stage, 0));
            scores.finish(p);
            p.each([&](int e, float& score) { score = columns(stage)[p.column(e)].normalizer.probability(score); });
            auto ds = L::held(1).template times_transposed<M>(L::streamed(stage, 1));
            auto mean = [&](int e) { return columns(stage)[p.column(e)].mean; };
            ds.each([&](int e, float& dp) { dp = p.at[e] * (dp * float(problem.dropout.scale) - mean(e)); });
            scores.each_dropped([&](int e) { ds.at[e] = -p.at[e] * mean(e), p.at[e] = 0; });
            L::streamed(stage, 1).add_weighted(p, dv);
            L::streamed(stage, 0).add_weighted(ds, dk);
        });
        dk.each([&](int, float& sum) { sum *= float(problem.scale); });
        dv.each([&](int, float& sum) { sum *= float(problem.dropout.scale); });
        i64 start = ((own.sample * blocks.heads + own.index) * problem.keys + first) * problem.dim;
        if (dks) L::held(0).store(dk, dks + start, problem.keys - first, problem.dim);
        if (dvs) L::held(1).store(dv, dvs + start, problem.keys - first, problem.dim);
    }
};

// Defines `name_D_suffix`, for heads of up to D.
#define FORM(entry, name, T, D) \
    using entry##_args = name<T, D>; \
    SIGNATURE(entry, Blocks, entry##_args) CONSTANT(entry, rows, entry##_args::L::ROWS) CONSTANT(entry, shared_bytes, entry##_args::SHARED_BYTES) \
    extern "C" __global__ void __launch_bounds__(TILE_THREADS, 2) entry(Blocks blocks, entry##_args args) { args.run(blocks); }
#define FORMS(name, suffix, T) FORM(name##_64_##suffix, name, T, 64) FORM(name##_128_##suffix, name, T, 128)
#define KERNELS(name) FORMS(name, f16, __half) FORMS(name, bf16, __nv_bfloat16)
KERNELS(attention_forward)
KERNELS(attention_by_queries)
KERNELS(attention_by_keys)
#endif
