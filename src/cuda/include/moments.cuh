// Means and variances that survive a mean far larger than the spread.
#pragma once
#include "fibers.cuh"

// x -> (x - mean) * scale. One float cannot hold the mean closely enough to subtract, so it has two parts.
template <class A> struct alignas(4 * sizeof(A)) Standardizer {
    using Element = A;
    A mean_high, mean_low, scale, unused;

    INLINE A centre(A x) const { return x - mean_high - mean_low; }
    INLINE A operator()(A x) const { return centre(x) * scale; }
};

template <class A> struct Moments {
    A guess, correction;
    // The sum of (x - mean)^2, where the mean is guess + correction.
    A squares;
};

// Reads a fiber once, and leaves its last chunk in `x`. The first chunk's mean serves as the guess.
template <class T, class F> INLINE Moments<Wide<T>> measure(const F& fiber, const T* array, typename F::Tile& x, bool centred) {
    using A = Wide<T>;
    x = fiber.load(array, 0);
    A guess = 0, offsets = 0, squares = 0;
    if (centred) guess = fiber.team.sum(fiber.sum(0, [&](int i) { return x[i]; })) / A(min(fiber.len, F::TILE * fiber.lanes));
    FOR_CHUNKS(chunk, fiber) {
        if (chunk > 0) x = fiber.load(array, chunk);
        offsets += fiber.sum(chunk, [&](int i) { return x[i] - guess; });
        squares += fiber.sum(chunk, [&](int i) { return (x[i] - guess) * (x[i] - guess); });
    }
    auto sums = fiber.team.sums(offsets, squares);
    if (!centred) return {0, 0, sums[1]};
    A correction = sums[0] / A(fiber.len), centred_squares = sums[1] - sums[0] * correction;
    return {guess, correction, centred_squares < 0 ? 0 : centred_squares};
}
