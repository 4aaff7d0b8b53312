// The running max and sum of exponentials under softmax, cross-entropy and attention.
#pragma once
#include "fibers.cuh"

template <class A> struct Normalizer {
    A max = -infinity<A>();
    // The sum of exp(x - shift()).
    A sum = 0;

    // Minus infinity is no use as a shift: it would turn the values that equal it into NaN.
    INLINE A shift() const { return max == -infinity<A>() ? 0 : max; }

    // Takes in a tile that is padded with minus infinity, and returns its exp(x - shift()).
    template <int N> INLINE Values<A, N> absorb(const Values<A, N>& x) {
        A old = max;
        UNROLL for (int i = 0; i < N; i++) max = fmax(max, x[i]);
        auto e = generate<N>([&](int i) { return exp(x[i] - shift()); });
        A added = 0;
        UNROLL for (int i = 0; i < N; i++) added += e[i];
        sum = sum * exp(old - shift()) + added;
        return e;
    }

    // Becomes the whole team's, and returns the factor that moves this thread's terms to the new shift.
    INLINE A share(const Team& team) {
        A own = max;
        max = team.largest(max);
        A factor = exp(own - shift());
        sum = team.sum(sum * factor);
        return factor;
    }
};
