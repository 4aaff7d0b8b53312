// GroupNorm and BatchNorm. The formulas are in src/ops/channel_norm/mod.rs.
//
// Each direction has three stages: partial sums by fiber, a merge by set, and an elementwise pass.
#include "moments.cuh"
#include "span.cuh"

// The input is [N, channels, plane]. A set is `group` planes of a sample, or if that is 0, a channel.
// The partial sums are [slabs, channels, per_channel].
struct Sets {
    i64 channels, plane, group, size, slabs, per_channel;

    INLINE i64 set_of(i64 slab, i64 channel) const { return group ? (slab * channels + channel) / group : channel; }

    // Calls `body(partial)` for this lane's share of a channel's partial sums.
    template <class F> INLINE void each_of_channel(i64 channel, F body) const {
        for (i64 i = threadIdx.x % 32; i < slabs * per_channel; i += 32) {
            body((i / per_channel * channels + channel) * per_channel + i % per_channel);
        }
    }

    template <class F> INLINE void each_of_set(i64 set, F body) const {
        if (!group) return each_of_channel(set, body);
        for (i64 i = threadIdx.x % 32; i < group * per_channel; i += 32) body(set * group * per_channel + i);
    }

    INLINE i64 channel_of_partial(i64 partial) const { return partial / per_channel % channels; }
    INLINE i64 set_of_partial(i64 partial) const { return group ? partial / (group * per_channel) : channel_of_partial(partial); }

    // Calls `body(i, coefficients)` for N elements from `at` on, looking up each plane's only once.
    template <int N, class Lookup, class F> INLINE void walk(i64 at, Lookup lookup, F body) const {
        i64 planes = at / plane, sample = planes / channels, channel = planes - sample * channels;
        // A turn for each plane. Unrolled, the lookups would make the kernel ten times as long.
        _Pragma("unroll 1") for (i64 start = planes * plane - at; start < N; start += plane) {
            auto coefficients = lookup(set_of(sample, channel), channel);
            int first = max(start, 0ll), end = min(start + plane, i64(N));
            UNROLL for (int i = 0; i < N; i++) {
                if (i >= first && i < end) body(i, coefficients);
            }
            if (++channel == channels) channel = 0, sample++;
        }
    }
};

// y of one plane, before any ReLU. Backward must get the same bits as forward.
template <class A> struct Affine {
    Standardizer<A> standard;
    A gain, bias;

    INLINE A operator()(A x) const { return fma(standard.centre(x), gain, bias); }
};

template <class A> struct Layer {
    const Standardizer<A>* standards;
    // In backward the bias is null, unless a ReLU is fused.
    Any weight, bias;
    i64 rectifies;

    INLINE Affine<A> at(i64 set, i64 channel) const {
        auto standard = standards[set];
        return {standard, standard.scale * weight.get_or(channel, A(1)), bias.get_or(channel, A(0))};
    }

    // `value`, or 0 where a fused ReLU cuts off `y`.
    INLINE A unless_cut(A y, A value) const { return rectifies && y <= 0 ? 0 : value; }
};

template <class T> struct channel_moments {
    const T* xs;
    // Each fiber's count, mean and centred sum of squares.
    double* partials;

    template <class F> INLINE void run(const Fibers& all, F fiber) const {
        fiber.each(all, [&] {
            typename F::Tile x;
            auto moments = measure(fiber, xs, x, true);
            if (!fiber.leads()) return;
            double* partial = partials + 3 * fiber.index;
            partial[0] = fiber.len, partial[1] = double(moments.guess) + moments.correction, partial[2] = moments.squares;
        });
    }
};
FIBER_KERNELS(channel_moments, 16)

// The merges give each set a warp, so their span counts 32 for each.
template <class A> struct merge_moments {
    Sets sets;
    // Null if the running statistics stand in for those of the input.
    const double* partials;
    Standardizer<A>* standards;
    Any running_mean, running_variance, next_mean, next_variance;
    i64 centred;
    double momentum, eps;

    INLINE void run(Span span) const {
        span.each([&](i64 thread) {
            i64 set = thread / 32;
            double mean = running_mean.get_or(set, 0.0), variance = running_variance.get_or(set, 0.0);
            if (partials) {
                double old_mean = mean, old_variance = variance, total = 0, squares = 0;
                sets.each_of_set(set, [&](i64 at) { total += partials[3 * at] * partials[3 * at + 1]; });
                mean = centred ? warp().sum(total) / sets.size : 0;
                sets.each_of_set(set, [&](i64 at) {
                    double gap = partials[3 * at + 1] - mean;
                    squares += partials[3 * at + 2] + partials[3 * at] * gap * gap;
                });
                squares = warp().sum(squares), variance = squares / sets.size;
                if (thread % 32 == 0) {
                    next_mean.set(set, old_mean * (1 - momentum) + mean * momentum);
                    next_variance.set(set, old_variance * (1 - momentum) + squares / (sets.size - 1) * momentum);
                }
            }
            if (thread % 32 == 0) standards[set] = {A(mean), A(mean - A(mean)), A(1 / sqrt(variance + eps)), 0};
        });
    }
};
SPAN_KERNEL(merge_moments, f32, float)
SPAN_KERNEL(merge_moments, f64, double)

template <class T> struct channel_norm_forward {
    using A = Wide<T>;
    Sets sets;
    const T* xs;
    Layer<A> layer;
    T* ys;

    INLINE void run(Span span) const {
        auto lookup = [&](i64 set, i64 channel) { return layer.at(set, channel); };
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            auto x = load<decltype(n)::value>(xs + at);
            sets.walk<decltype(n)::value>(at, lookup, [&](int i, const Affine<A>& y) { x[i] = y(x[i]); });
            store(ys + at, generate<decltype(n)::value>([&](int i) { return layer.unless_cut(x[i], x[i]); }));
        });
    }
};
ROOMY_SPAN_KERNELS(channel_norm_forward)

template <class T> struct channel_gradient_sums {
    using A = Wide<T>;
    Sets sets;
    const T *xs, *dys;
    Layer<A> layer;
    // Each fiber's sums of dy and of dy (x - mean).
    A* partials;

    template <class F> INLINE void run(const Fibers& all, F fiber) const {
        fiber.each(all, [&] {
            auto y = fiber.len > 0 ? layer.at(sets.set_of_partial(fiber.index), sets.channel_of_partial(fiber.index)) : Affine<A>{};
            A plain = 0, centred = 0;
            FOR_CHUNKS(chunk, fiber) {
                auto x = fiber.load(xs, chunk), dy = fiber.load(dys, chunk);
                UNROLL for (int i = 0; i < F::TILE; i++) dy[i] = layer.unless_cut(y(x[i]), dy[i]);
                plain += fiber.sum(chunk, [&](int i) { return dy[i]; });
                centred += fiber.sum(chunk, [&](int i) { return dy[i] * y.standard.centre(x[i]); });
            }
            auto sums = fiber.team.sums(plain, centred);
            if (fiber.leads()) store(partials + 2 * fiber.index, sums);
        });
    }
};
FIBER_KERNELS(channel_gradient_sums, 8)

// The first warps take a channel each, for dw and db. The others take a set each.
template <class A> struct merge_gradient_sums {
    Sets sets;
    const A* partials;
    const Standardizer<A>* standards;
    Any weight, dw, db;
    // Each set's slope and offset in dx = r w dy + slope (x - mean) + offset.
    A* corrections;
    i64 centred;

    INLINE void run(Span span) const {
        span.each([&](i64 thread) {
            i64 channel = thread / 32, set = channel - sets.channels;
            double plain = 0, weighted = 0;
            auto add = [&](i64 at, double plain_factor, double centred_factor) {
                auto sums = load<2>(partials + 2 * at);
                plain += sums[0] * plain_factor, weighted += sums[1] * centred_factor;
            };
            if (set < 0) {
                sets.each_of_channel(channel, [&](i64 at) { add(at, 1, standards[sets.set_of_partial(at)].scale); });
            } else {
                sets.each_of_set(set, [&](i64 at) {
                    double w = weight.get_or(sets.channel_of_partial(at), 1.0);
                    add(at, w, w);
                });
            }
            auto sums = warp().sums(plain, weighted);
            if (thread % 32 > 0) return;
            if (set < 0) return db.set(channel, sums[0]), dw.set(channel, sums[1]);
            double scale = standards[set].scale, factor = -scale / sets.size;
            store(corrections + 2 * set, Values<A, 2>{A(factor * scale * scale * sums[1]), A(centred ? factor * sums[0] : 0)});
        });
    }
};
SPAN_KERNEL(merge_gradient_sums, f32, float)
SPAN_KERNEL(merge_gradient_sums, f64, double)

template <class T> struct channel_norm_backward {
    using A = Wide<T>;
    Sets sets;
    const T *xs, *dys;
    Layer<A> layer;
    // Null if the statistics are constants.
    const A* corrections;
    T* dxs;

    struct Coefficients { Affine<A> y; Values<A, 2> correction; };

    INLINE void run(Span span) const {
        auto lookup = [&](i64 set, i64 channel) {
            return Coefficients{layer.at(set, channel), corrections ? load<2>(corrections + 2 * set) : Values<A, 2>{}};
        };
        span.each_pack<PACK<T>>([&](i64 at, auto n) {
            constexpr int N = decltype(n)::value;
            auto dy = load<N>(dys + at), x = corrections || layer.rectifies ? load<N>(xs + at) : Values<A, N>{};
            sets.walk<N>(at, lookup, [&](int i, const Coefficients& c) {
                dy[i] = layer.unless_cut(c.y(x[i]), dy[i]) * c.y.gain + (corrections ? c.y.standard.centre(x[i]) * c.correction[0] + c.correction[1] : 0);
            });
            store(dxs + at, dy);
        });
    }
};
SPAN_KERNELS(channel_norm_backward)
