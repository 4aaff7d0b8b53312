// An optimizer's state in the forms of docs/formats.md. src/cpu/buffer/compact.rs has the same code.
#pragma once
#include "batch.cuh"

// With four values to a thread, a warp holds one group of 128.
using Quad = Run<4>;
template <class A> using Four = Values<A, 4>;

// A variable. If it is of a half type, each value has a remainder, in 2^-16 of the type's spacing there.
template <class T> struct Variable {
    T* values;
    short* remainders;

    // The exponent field of a remainder's unit.
    static INLINE int unit(float rounded) {
        constexpr bool F16 = std::is_same_v<T, __half>;
        return max(__float_as_int(rounded) >> 23 & 0xff, 127 - (F16 ? 14 : 100)) - (F16 ? 10 : 7) - 16;
    }

    INLINE Four<Wide<T>> load(Quad quad) const {
        auto p = quad.load(values);
        if constexpr (sizeof(T) == 2) {
            auto units = quad.read(remainders);
            UNROLL for (int i = 0; i < 4; i++) p[i] += units[i] * __int_as_float(unit(p[i]) << 23);
        }
        return p;
    }

    INLINE void store(Quad quad, Four<Wide<T>> p) const {
        auto rounded = narrow<T>(p);
        quad.write(values, rounded);
        if constexpr (sizeof(T) == 2) {
            Pack<short, 4> left;
            UNROLL for (int i = 0; i < 4; i++) {
                float units = (p[i] - float(rounded[i])) * __int_as_float((254 - unit(rounded[i])) << 23);
                // Infinities and NaN keep a remainder of 0.
                left[i] = fabsf(units) <= 32768 ? min(__float2int_rn(units), 32767) : 0;
            }
            quad.write(remainders, left);
        }
    }
};

// A moment in the compute type or in bytes, or none. SIGN is the bit of a code that holds the sign, or 0.
template <class A, int SIGN> struct Moment {
    A* values;
    unsigned char* codes;
    short* tops;
    i64 seed;

    INLINE Four<A> load(Quad quad) const {
        if (values) return quad.load(values);
        if (sizeof(A) == 8 || !codes || quad.count <= 0) return {};
        auto code = quad.read(codes);
        int top = tops[quad.at / 128];
        return generate<4>([&](int i) {
            int depth = code[i] & ~SIGN, level = SIGN && depth == 127 ? 0 : max(top - depth, 0);
            return A(__uint_as_float(unsigned(code[i] & SIGN) << 24 | level << 20));
        });
    }

    // The whole warp must call this together.
    INLINE void store(Quad quad, Four<A> moment) const {
        if (values) return quad.store(values, moment);
        if (sizeof(A) == 8 || !codes) return;
        int top = 0;
        auto levels = generate<4>([&](int i) {
            unsigned bits = unsigned(seed) + unsigned(quad.at + i) * 0x9e3779b1u;
            bits = (bits ^ bits >> 16) * 0x85ebca6bu;
            bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
            int level = min(((__float_as_uint(moment[i]) & 0x7fffffffu) + (bits >> 12)) >> 20, 0x7ffu);
            if (i < quad.count) top = max(top, level);
            return level;
        });
        top = warp().reduce_one(top, [](int a, int b) { return max(a, b); });
        Pack<unsigned char, 4> code;
        UNROLL for (int i = 0; i < 4; i++) code[i] = (__float_as_uint(moment[i]) >> 24 & SIGN) | min(top - levels[i], 255 - SIGN);
        quad.write(codes, code);
        // Every lane has read the old top by now.
        __syncwarp();
        if (threadIdx.x % 32 == 0 && quad.count > 0) tops[quad.at / 128] = top;
    }
};
