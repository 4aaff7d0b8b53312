// One draw of the random stream, as in src/base/random.rs.
#pragma once
#include "common.cuh"

// A position's word among the four of its group. An index that is not constant would put those in local memory.
INLINE unsigned word_at(const Values<unsigned, 4>& group, i64 position) {
    int place = position & 3;
    return place == 0 ? group[0] : place == 1 ? group[1] : place == 2 ? group[2] : group[3];
}

struct Draw {
    u64 seed, number;

    // The words at the positions from 4 * group on.
    INLINE Values<unsigned, 4> words(u64 group) const {
        unsigned a = group, b = group >> 32, c = number, d = number >> 32;
        unsigned key_low = seed, key_high = seed >> 32;
        UNROLL for (int round = 0; round < 10; round++) {
            u64 from_a = u64(a) * 0xd2511f53u, from_c = u64(c) * 0xcd9e8d57u;
            a = unsigned(from_c >> 32) ^ b ^ key_low, b = unsigned(from_c);
            c = unsigned(from_a >> 32) ^ d ^ key_high, d = unsigned(from_a);
            key_low += 0x9e3779b9u, key_high += 0xbb67ae85u;
        }
        return {a, b, c, d};
    }

    // The words at the N positions from `at` on, which is a multiple of N.
    template <int N> INLINE Values<unsigned, N> words_at(i64 at) const {
        Values<unsigned, N> all;
        UNROLL for (int first = 0; first < N; first += 4) {
            auto group = words((at + first) / 4);
            UNROLL for (int i = 0; i < (N < 4 ? N : 4); i++) {
                all[first + i] = word_at(group, N < 4 ? at + i : i);
            }
        }
        return all;
    }
};

// A dropout mask: a position is kept, and scaled, unless its word is below the threshold.
struct DropMask {
    Draw draw;
    i64 threshold;
    double scale;

    INLINE bool keeps(unsigned word) const { return word >= unsigned(threshold); }
};
