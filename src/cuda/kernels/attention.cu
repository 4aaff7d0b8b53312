// The softmax of a block of attention scores, and its backward; cuBLAS does the products. The
// formulas are in src/kernels/attention/mod.rs.
#include "normalizer.cuh"

// The fibers are [batch, kv_heads, block_rows], padded to whole packs with keys that no query sees.
template <class T> struct attention_softmax {
    using A = Wide<T>;
    const A* products;
    T* ps;
    // Null in forward.
    const A* dps;
    T* dss;
    Any mask;
    i64 per_sample, per_head, per_query, per_key;
    // The head of q is kv_head * group + member.
    i64 kv_heads, group, member, first_query, block_rows;
    // Query i sees the keys below min(keys, i + reach).
    i64 keys, reach;
    double scale, cap;

    template <class F> INLINE void run(const Fibers& all, F row) const {
        row.each(all, [&] {
            i64 matrix = row.index / block_rows, query = first_query + row.index % block_rows;
            i64 visible = row.len > 0 ? min(keys, query + reach) : 0;
            const A* shifts = static_cast<const A*>(mask.data) + matrix / kv_heads * per_sample + (matrix % kv_heads * group + member) * per_head + query * per_query;
            typename F::Tile s, slope, dp;
            auto load = [&](i64 chunk) {
                s = row.load(products, chunk);
                if (dps) dp = row.load(dps, chunk);
                UNROLL for (int i = 0; i < F::TILE; i++) {
                    i64 key = row.place(chunk, i);
                    A score = s[i] * A(scale), bent = cap > 0 ? tanh(s[i] * A(scale / cap)) : 0;
                    slope[i] = key < visible ? A(scale) * (1 - bent * bent) : 0;
                    s[i] = key >= visible ? -infinity<A>() : (cap > 0 ? bent * A(cap) : score) + (mask.data ? shifts[key * per_key] : 0);
                    if (!dps || key >= visible) dp[i] = 0;
                }
            };
            Normalizer<A> norm;
            // The sum of exp(s - shift) dp.
            A weighted = 0;
            FOR_CHUNKS(chunk, row) {
                load(chunk);
                A old = norm.max;
                s = norm.absorb(s);
                weighted = weighted * exp(old - norm.shift()) + row.sum(chunk, [&](int i) { return s[i] * dp[i]; });
            }
            A factor = norm.share(row.team), inverse = norm.sum == 0 ? 0 : 1 / norm.sum;
            A mean = dps ? row.team.sum(weighted * factor) * inverse : 0;
            FOR_CHUNKS(chunk, row) {
                if (row.streams()) load(chunk);
                UNROLL for (int i = 0; i < F::TILE; i++) s[i] = (row.streams() ? exp(s[i] - norm.shift()) : s[i] * factor) * inverse;
                row.store(ps, chunk, [&](int i) { return s[i]; });
                if (dps) row.store(dss, chunk, [&](int i) { return s[i] * (dp[i] - mean) * slope[i]; });
            }
        });
    }
};
FIBER_KERNELS(attention_softmax)
