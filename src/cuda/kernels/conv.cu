// Convolutions: the copies around cuBLAS's products, and direct kernels for depthwise layers. The
// formulas are in src/ops/conv/mod.rs.
#include "axis.cuh"
#include "span.cuh"

struct Window {
    Axis rows, columns;

    INLINE i64 taps() const { return rows.kernel * columns.kernel; }
    INLINE i64 image_plane() const { return rows.size * columns.size; }
    INLINE i64 feature_plane() const { return rows.outputs * columns.outputs; }

    // Calls `body(tap, position)` for each tap of a window. In the padding, the position is negative.
    template <class F> INLINE void each_position_under(i64 window, F body) const {
        i64 y = columns.over_outputs(window), x = window - y * columns.outputs;
        _Pragma("unroll 1") for (i64 row = 0; row < rows.kernel; row++) {
            _Pragma("unroll 1") for (i64 column = 0; column < columns.kernel; column++) {
                body(row * columns.kernel + column, position(y, x, row, column));
            }
        }
    }

    // Calls `body(tap, window)` for each window that covers a position.
    template <class F> INLINE void each_window_over(i64 position, F body) const {
        i64 y = columns.over_size(position), x = position - y * columns.size;
        rows.each_tap_over(y, [&](i64 window_row, i64 row) {
            columns.each_tap_over(x, [&](i64 window_column, i64 column) {
                body(row * columns.kernel + column, window_row * columns.outputs + window_column);
            });
        });
    }

    INLINE i64 position(i64 y, i64 x, i64 row, i64 column) const {
        i64 down = rows.position(y, row), across = columns.position(x, column);
        return rows.holds(down) && columns.holds(across) ? down * columns.size + across : -1;
    }
};

// Some samples of `[batch, groups, group_size, plane]`, and the same channels of each group. Its
// patches are `[groups, channels, taps, samples, windows]`.
struct Piece {
    Window window;
    i64 groups, group_size, first_channel, channels, first_sample, samples;

    // A plane's channel over all groups, its number in the tensor, and where its patches start.
    struct Plane { i64 channel, index, patches; };

    // Planes are counted as `[groups, channels, samples]`.
    INLINE Plane plane(i64 count) const {
        i64 row = count / samples, sample = count - row * samples, group = row / channels;
        i64 channel = group * (group_size - channels) + first_channel + row;
        i64 patches = (row * window.taps() * samples + sample) * window.feature_plane();
        return {channel, (first_sample + sample) * groups * group_size + channel, patches};
    }

    INLINE i64 tap_gap() const { return samples * window.feature_plane(); }
};

// A thread for each window of each plane.
template <class T> struct conv_unfold {
    Piece piece;
    const T* images;
    T* patches;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 count = at / piece.window.feature_plane(), window = at - count * piece.window.feature_plane();
            auto plane = piece.plane(count);
            const T* from = images + plane.index * piece.window.image_plane();
            T* to = patches + plane.patches + window;
            piece.window.each_position_under(window, [&](i64 tap, i64 position) {
                to[tap * piece.tap_gap()] = position < 0 ? T(0.f) : from[position];
            });
        });
    }
};
SPAN_KERNELS(conv_unfold)

// A thread for each position of each plane, which adds up what the patches hold for it.
template <class T> struct conv_fold {
    using A = Wide<T>;
    Piece piece;
    const A* patches;
    const T* bias;
    T* images;

    INLINE void run(Span span) const {
        span.each([&](i64 at) {
            i64 count = at / piece.window.image_plane(), position = at - count * piece.window.image_plane();
            auto plane = piece.plane(count);
            LongSum<A> sum;
            piece.window.each_window_over(position, [&](i64 tap, i64 window) {
                sum.add(patches[plane.patches + tap * piece.tap_gap() + window]);
            });
            images[plane.index * piece.window.image_plane() + position] = T(sum.value() + (bias ? A(bias[plane.channel]) : 0));
        });
    }
};
SPAN_KERNELS(conv_fold)

// Each channel of the images has `multiplier` channels of features to itself.
struct Depthwise {
    Window window;
    i64 channels, multiplier;
};

template <class T> struct conv_depthwise_gather {
    using A = Wide<T>;
    Depthwise layer;
    const T *images, *weights, *bias;
    T* features;

    INLINE void run(Span span) const {
        const Window& window = layer.window;
        span.each([&](i64 at) {
            i64 plane = at / window.feature_plane(), channel = plane % (layer.channels * layer.multiplier);
            const T *from = images + plane / layer.multiplier * window.image_plane(), *weight = weights + channel * window.taps();
            LongSum<A> sum;
            window.each_position_under(at - plane * window.feature_plane(), [&](i64 tap, i64 position) {
                if (position >= 0) sum.add(A(weight[tap]) * A(from[position]));
            });
            features[at] = T(sum.value() + (bias ? A(bias[channel]) : 0));
        });
    }
};
SPAN_KERNELS(conv_depthwise_gather)

template <class T> struct conv_depthwise_spread {
    using A = Wide<T>;
    Depthwise layer;
    const T *features, *weights, *bias;
    T* images;

    INLINE void run(Span span) const {
        const Window& window = layer.window;
        span.each([&](i64 at) {
            i64 plane = at / window.image_plane(), channel = plane % layer.channels;
            LongSum<A> sum;
            _Pragma("unroll 1") for (i64 copy = 0; copy < layer.multiplier; copy++) {
                const T* from = features + (plane * layer.multiplier + copy) * window.feature_plane();
                const T* weight = weights + (channel * layer.multiplier + copy) * window.taps();
                window.each_window_over(at - plane * window.image_plane(), [&](i64 tap, i64 place) {
                    sum.add(A(weight[tap]) * A(from[place]));
                });
            }
            images[at] = T(sum.value() + (bias ? A(bias[channel]) : 0));
        });
    }
};
SPAN_KERNELS(conv_depthwise_spread)

// A warp for each element of the weight and each part of the batch's windows.
template <class T> struct conv_depthwise_pair {
    using A = Wide<T>;
    Depthwise layer;
    i64 windows, part_len;
    const T *images, *features;
    // `[parts, weights]`
    A* partials;

    INLINE void run(Span span) const {
        const Window& window = layer.window;
        i64 channels = layer.channels * layer.multiplier;
        span.each([&](i64 thread) {
            i64 tap = thread / 32 % window.taps(), row = tap / window.columns.kernel, column = tap - row * window.columns.kernel;
            i64 filter = thread / 32 / window.taps(), part = filter / channels, channel = filter - part * channels;
            LongSum<A> sum;
            _Pragma("unroll 1") for (i64 at = part * part_len + thread % 32; at < min(windows, (part + 1) * part_len); at += 32) {
                i64 line = at / window.columns.outputs, x = at - line * window.columns.outputs;
                i64 sample = line / window.rows.outputs, y = line - sample * window.rows.outputs;
                i64 position = window.position(y, x, row, column);
                if (position < 0) continue;
                A image = images[(sample * layer.channels + channel / layer.multiplier) * window.image_plane() + position];
                sum.add(image * A(features[(sample * channels + channel) * window.feature_plane() + y * window.columns.outputs + x]));
            }
            A total = warp().sum(sum.value());
            if (thread % 32 == 0) partials[thread / 32] = total;
        });
    }
};
SPAN_KERNELS(conv_depthwise_pair)
