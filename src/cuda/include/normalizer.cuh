// The running max and sum of exponentials under softmax, cross-entropy and attention.
#pragma once
#include "fibers.cuh"

template <class A> struct Normalizer {
    A max = -infinity<A>();
    // The sum of exp(x - shift()).
    A sum = 0;

    // Minus infinity is no use as a shift: it would turn the values that equal it into NaN.
    INLINE A shift() const { return max == -infinity<A>() ? 0 : max; }

    // Takes in a tile that is padded with minus infinity. If it `replaces` it, that is by exp(x - shift()).
    template <int N> INLINE void absorb(Values<A, N>& x, bool replaces) {
        A old = max, added = 0;
        UNROLL for (int i = 0; i < N; i++) max = fmax(max, x[i]);
        UNROLL for (int i = 0; i < N; i++) {
            A e = exp(x[i] - shift());
            added += e;
            if (replaces) x[i] = e;
        }
        sum = sum * exp(old - shift()) + added;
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
