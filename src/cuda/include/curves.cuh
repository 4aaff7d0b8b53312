// Each activation's value and slope, as in src/ops/activation/curves.rs.
#pragma once
#include "common.cuh"

enum Function : i64 { SILU, GELU_TANH, GELU_ERF, SIGMOID, MISH, RELU, RELU6, RELU_SQUARED, HARD_SIGMOID, HARD_SWISH, LEAKY_RELU, ELU, FUNCTIONS };

// Whichever of the two a caller does not use is optimised away.
template <class A> struct Point {
    A value, slope;
    // Whether a slope of zero stops even a gradient that is infinite.
    bool is_clamped = false;

    INLINE A chain(A gradient) const { return is_clamped ? weigh(slope, gradient) : slope * gradient; }
};

// `below` and `above` scale the two sides of zero, in the functions that have settings.
template <Function FUNCTION, class A> INLINE Point<A> curve(A x, A below = 0, A above = 0) {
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
    } else if constexpr (FUNCTION == MISH) {
        A small = exp(-fabs(x)), n = x < 0 ? small * (small + 2) : 2 * small + 1;
        A inverse = 1 / (n + (x < 0 ? 2 : 2 * small * small));
        A rise = (x < 0 ? small : small * small) * (4 * small + 4) * inverse * inverse;
        return {x * (n * inverse), n * inverse + weigh(rise, x)};
    } else if constexpr (FUNCTION == RELU) {
        return {x <= 0 ? 0 : x, A(x <= 0 ? 0 : 1), true};
    } else if constexpr (FUNCTION == RELU6) {
        return {x <= 0 ? 0 : x >= 6 ? 6 : x, A(x <= 0 || x >= 6 ? 0 : 1), true};
    } else if constexpr (FUNCTION == RELU_SQUARED) {
        A positive = curve<RELU>(x).value;
        return {positive * positive, 2 * positive, true};
    } else if constexpr (FUNCTION == HARD_SIGMOID) {
        const A sixth = 1.0 / 6;
        return {x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) * sixth, x <= -3 || x >= 3 ? 0 : sixth, true};
    } else if constexpr (FUNCTION == HARD_SWISH) {
        auto share = curve<HARD_SIGMOID>(x);
        return {x * share.value, share.value + weigh(share.slope, x), true};
    } else if constexpr (FUNCTION == LEAKY_RELU) {
        A factor = x > 0 ? 1 : below;
        return {x * factor, factor};
    } else {
        return {x > 0 ? x * above : expm1(x) * below, x > 0 ? above : exp(x) * below};
    }
}
