// A window that slides along one axis, as `Axis` in src/base/window.rs.
#pragma once
#include "common.cuh"

struct Axis {
    i64 size, outputs, kernel, stride, padding, dilation;

    INLINE i64 position(i64 output, i64 tap) const { return output * stride + tap * dilation - padding; }
    INLINE bool holds(i64 position) const { return position >= 0 && position < size; }

    // Calls `body(output, tap)` for each window that covers `position`, in the order of the outputs.
    template <class F> INLINE void each_window_over(i64 position, F body) const {
        i64 last = (position + padding) / stride, reach = position + padding - last * stride;
        i64 extra = min(last, ((kernel - 1) * dilation - reach + stride) / stride - 1);
        for (i64 output = last - extra; output <= min(last, outputs - 1); output++) {
            unsigned distance = position + padding - output * stride, step = dilation;
            if (step == 1) body(output, distance);
            else if (distance % step == 0) body(output, distance / step);
        }
    }

    // The same in the order of the taps, which takes fewer steps where the dilation is large.
    template <class F> INLINE void each_tap_over(i64 position, F body) const {
        _Pragma("unroll 1") for (i64 tap = 0, start = position + padding; tap < kernel && start >= 0; tap++, start -= dilation) {
            i64 output = stride == 1 ? start : start / stride;
            if (output * stride == start && output < outputs) body(output, tap);
        }
    }
};
