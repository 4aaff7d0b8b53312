// The softmax of a block of attention scores, and its backward; cuBLAS does the products. The
// formulas are in src/ops/attention/mod.rs.
#include "normalizer.cuh"
#include "philox.cuh"
#include "span.cuh"

// Where a block lies among the scores. Its rows are [batch, kv_heads, rows].
struct Place {
    // The head of q is kv_head * group + member.
    i64 kv_heads, group, member;
    i64 first_query, rows, first_key;
    i64 queries, keys;

    INLINE i64 sample(i64 row) const { return row / rows / kv_heads; }
    INLINE i64 head(i64 row) const { return row / rows % kv_heads * group + member; }
    INLINE i64 query(i64 row) const { return first_query + row % rows; }

    // The position of a row's first score in [batch, heads, queries, keys], if it were of this sample.
    INLINE i64 position(i64 sample, i64 row) const {
        return ((sample * kv_heads * group + head(row)) * queries + query(row)) * keys + first_key;
    }
};

// The fibers are the block's rows, padded to whole packs with keys that no query sees.
template <class T> struct attention_softmax {
    using A = Wide<T>;
    const A* products;
    T* ps;
    // Null in forward. With a bias, its gradient is left here.
    A* dps;
    T* dss;
    Place block;
    i64 before, after;
    Any mask;
    i64 per_sample, per_head, per_query, per_key;
    Any bias;
    i64 shares_bias;
    DropMask dropout;
    double scale, cap;

    // Adds a row of a mask or a bias to `s`, in packs where it allows that.
    template <class F> INLINE void add(const F& row, int chunk, const A* addends, i64 step, typename F::Tile& s) const {
        i64 len = block.keys - block.first_key;
        bool is_aligned = step == 1 && reinterpret_cast<u64>(addends) % 16 == 0;
        auto tile = row.gather(chunk, 0, [&](i64 key) {
            if (is_aligned && key + PACK<T> <= len) return load<PACK<T>>(addends + key);
            return generate<PACK<T>>([&](int i) { return key + i < len ? addends[(key + i) * step] : 0; });
        });
        UNROLL for (int i = 0; i < F::TILE; i++) s[i] += tile[i];
    }

    INLINE A bent(A product) const { return tanh(product * A(scale / cap)); }

    template <class F> INLINE void run(const Fibers& all, F row) const {
        row.each(all, [&] {
            typename F::Tile s, dp;
            // A bit for each element of the tile.
            unsigned kept = ~0u;
            auto factor_of = [&](int i) { return kept >> i & 1 ? A(dropout.scale) : A(0); };
            auto load = [&](int chunk) {
                i64 sample = block.sample(row.index), query = block.query(row.index);
                if (dropout.threshold > 0) kept = kept_bits(row, chunk, block.position(sample, row.index));
                s = row.load(products, chunk);
                UNROLL for (int i = 0; i < F::TILE; i++) s[i] = cap > 0 ? bent(s[i]) * A(cap) : s[i] * A(scale);
                i64 in_mask = sample * per_sample + block.head(row.index) * per_head + query * per_query + block.first_key * per_key;
                if (mask.data) add(row, chunk, static_cast<const A*>(mask.data) + in_mask, per_key, s);
                if (bias.data) add(row, chunk, static_cast<const A*>(bias.data) + block.position(shares_bias ? 0 : sample, row.index), 1, s);
                dp = dps ? row.load(dps, chunk) : typename F::Tile{};
                // Keys count from the block's first.
                i64 own = query + block.keys - block.queries - block.first_key;
                i64 first = own - before, end = row.len > 0 ? min(block.keys - block.first_key, own + after + 1) : 0;
                UNROLL for (int i = 0; i < F::TILE; i++) {
                    bool seen = row.place(chunk, i) >= first && row.place(chunk, i) < end;
                    s[i] = seen ? s[i] : -infinity<A>();
                    dp[i] = seen ? dp[i] * factor_of(i) : 0;
                }
            };
            Normalizer<A> norm;
            // The sum of exp(s - shift) dp.
            A weighted = 0;
            FOR_CHUNKS(chunk, row) {
                load(chunk);
                A old = norm.max;
                norm.absorb(s, true);
                weighted = weighted * exp(old - norm.shift()) + row.sum(chunk, [&](int i) { return s[i] * dp[i]; });
            }
            A factor = norm.share(row.team), inverse = norm.sum == 0 ? 0 : 1 / norm.sum;
            A mean = dps ? row.team.sum(weighted * factor) * inverse : 0;
            FOR_CHUNKS(chunk, row) {
                if (row.streams()) load(chunk);
                UNROLL for (int i = 0; i < F::TILE; i++) s[i] = (row.streams() ? exp(s[i] - norm.shift()) : s[i] * factor) * inverse;
                row.store(ps, chunk, [&](int i) { return s[i] * factor_of(i); });
                if (!dps) continue;
                UNROLL for (int i = 0; i < F::TILE; i++) dp[i] -= mean;
                // Where one key has most of the weight, its dp - mean is little but the mean's rounding. The mean
                // of what is left takes that away, unless the row is so long that it would be read again.
                A rest = row.streams() ? 0 : row.team.sum(row.sum(chunk, [&](int i) { return s[i] * dp[i]; }));
                UNROLL for (int i = 0; i < F::TILE; i++) dp[i] = s[i] * (dp[i] - rest);
                if (bias.data) row.store(dps, chunk, [&](int i) { return dp[i]; });
                if (cap > 0) {
                    auto again = row.load(products, chunk);
                    UNROLL for (int i = 0; i < F::TILE; i++) dp[i] = weigh(dp[i], 1 - bent(again[i]) * bent(again[i]));
                }
                row.store(dss, chunk, [&](int i) { return dp[i] * A(scale); });
            }
        });
    }

    template <class F> INLINE unsigned kept_bits(const F& row, int chunk, i64 start) const {
        unsigned bits = 0;
        _Pragma("unroll 1") for (int i = 0; i < F::TILE; i++) {
            bits |= unsigned(dropout.keeps(dropout.draw.words_at<1>(start + row.place(chunk, i))[0])) << i;
        }
        return bits;
    }
};
// The scores are always aligned, so there is no scalar form.
#define PACK_FORM(name, suffix, T) FIBER_FORM(name##_pack_##suffix, name, T, PACK<T>, (PACK_TILE<T, 8>))
FOR_EACH_DTYPE(PACK_FORM, attention_softmax)

// Writes a block of the bias's gradient: the sum over `samples` of rows of `width`, `pitch` apart.
template <class T> struct attention_bias_sum {
    const T* terms;
    T* totals;
    Place block;
    i64 width, pitch, samples;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 row = at / width, key = at % width;
            LongSum<T> total;
            for (i64 sample = 0; sample < samples; sample++) total.add(terms[(sample * block.kv_heads * block.rows + row) * pitch + key]);
            totals[block.position(block.sample(row), row) + key] = total.value();
        });
    }
};
SPAN_KERNEL(attention_bias_sum, f32, float)
SPAN_KERNEL(attention_bias_sum, f64, double)
