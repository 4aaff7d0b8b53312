// Each activation's value and slope, as in src/ops/activation/curves.rs.
#pragma once
#include "common.cuh"

enum Function : i64 { SILU, GELU_TANH, GELU_ERF, SIGMOID, RELU, FUNCTIONS };

// Whichever of the two a caller does not use is optimised away.
template <class A> struct Point {
    A value, slope;
    // Whether a slope of zero stops even a gradient that is infinite.
    bool is_clamped = false;

    INLINE A chain(A gradient) const { return is_clamped ? weigh(slope, gradient) : slope * gradient; }
};

template <Function FUNCTION, class A> INLINE Point<A> curve(A x) {
    constexpr double SQRT_8_OVER_PI = 1.5957691216057308, SQRT_HALF = 0.7071067811865476;
    if constexpr (FUNCTION == SILU) {
        Sigmoids<A> sigmoid(x);
        return {x * sigmoid.yes, sigmoid.yes + x * sigmoid.yes * sigmoid.no};
    } else if constexpr (FUNCTION == GELU_TANH) {
        const A linear = SQRT_8_OVER_PI, cubic = SQRT_8_OVER_PI * 0.044715;
        Sigmoids<A> sigmoid(x * (linear + cubic * x * x));
        return {x * sigmoid.yes, sigmoid.yes + weigh(sigmoid.yes * sigmoid.no, x * (linear + 3 * cubic * x * x))};
    } else if constexpr (FUNCTION == GELU_ERF) {
        A share = erfc(-x * A(SQRT_HALF)) / 2;
        return {x * share, share + x * exp(-x * x / 2) * A(SQRT_8_OVER_PI / 4)};
    } else if constexpr (FUNCTION == SIGMOID) {
        Sigmoids<A> sigmoid(x);
        return {sigmoid.yes, sigmoid.yes * sigmoid.no};
    } else {
        return {x <= 0 ? 0 : x, A(x <= 0 ? 0 : 1), true};
    }
}
