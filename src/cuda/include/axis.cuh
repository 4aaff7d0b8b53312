// A window that slides along one axis, as `Axis` in src/base/window.rs.
#pragma once
#include "common.cuh"

// n / divisor by one multiplication, where both fit 32 bits. `reciprocal` is 2^64 / divisor, rounded up and wrapped.
INLINE i64 quotient(i64 n, i64 divisor, u64 reciprocal) {
    return (n | divisor) >> 32 ? n / divisor : reciprocal ? i64(__umul64hi(n, reciprocal)) : n;
}

struct Axis {
    i64 size, outputs, kernel, stride, padding, dilation;
    u64 per_size, per_outputs, per_stride;

    INLINE i64 over_size(i64 n) const { return quotient(n, size, per_size); }
    INLINE i64 over_outputs(i64 n) const { return quotient(n, outputs, per_outputs); }
    INLINE i64 over_stride(i64 n) const { return quotient(n, stride, per_stride); }

    INLINE i64 position(i64 output, i64 tap) const { return output * stride + tap * dilation - padding; }
    INLINE bool holds(i64 position) const { return position >= 0 && position < size; }

    // Calls `body(output, tap)` for each window that covers `position`, in the order of the outputs.
    template <class F> INLINE void each_window_over(i64 position, F body) const {
        i64 last = over_stride(position + padding), reach = position + padding - last * stride;
        i64 extra = min(last, over_stride((kernel - 1) * dilation - reach + stride) - 1);
        for (i64 output = last - extra; output <= min(last, outputs - 1); output++) {
            unsigned distance = position + padding - output * stride, step = dilation;
            if (step == 1) body(output, distance);
            else if (distance % step == 0) body(output, distance / step);
        }
    }

    // The same in the order of the taps, which takes fewer steps where the dilation is large.
    template <class F> INLINE void each_tap_over(i64 position, F body) const {
        _Pragma("unroll 1") for (i64 tap = 0, start = position + padding; tap < kernel && start >= 0; tap++, start -= dilation) {
            i64 output = over_stride(start);
            if (output * stride == start && output < outputs) body(output, tap);
        }
    }
};
