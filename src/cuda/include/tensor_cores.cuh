// Products of half matrices on the tensor cores of sm_80, from tiles in shared memory.
#pragma once
#include <type_traits>

#include "common.cuh"

constexpr int TILE_THREADS = 128;

INLINE int lane_id() { return threadIdx.x % 32; }
INLINE int warp_id() { return threadIdx.x / 32; }

// Starts to copy 16 bytes into shared memory, or zeros unless `exists`.
INLINE void start_copy(unsigned to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(__cvta_generic_to_global(from)), "r"(exists ? 16 : 0) : "memory");
}

// Makes every thread's copies visible to the block.
INLINE void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Calls `body(stage, step)` for each step, while `fetch(stage, step)` copies the next into the other of two stages.
// Copies that were started earlier have arrived by the first step, and no thread reads a tile after the last.
template <class Fetch, class Body> INLINE void pipeline(int steps, Fetch fetch, Body body) {
    if (steps > 0) fetch(0, 0);
    _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
        finish_copies();
        if (step + 1 < steps) fetch(~step & 1, step + 1);
        body(step & 1, step);
    }
    finish_copies();
}

// A warp's f32 matrix of 16 M rows and 8 N columns. In each block of 16 x 8, a thread has two neighbours in
// row lane / 4, and the same two in the row 8 below. So it has parts of 2 M rows.
template <int M, int N> struct Sums {
    static constexpr int COUNT = 4 * M * N;
    float at[COUNT];

    // Which of the thread's rows holds element e, and where that element is in the matrix.
    static INLINE int own_row(int e) { return e / (4 * N) * 2 + e / 2 % 2; }
    static INLINE int row_at(int own_row) { return 8 * own_row + lane_id() / 4; }
    static INLINE int row(int e) { return row_at(own_row(e)); }
    static INLINE int column(int e) { return e / 4 % N * 8 + lane_id() % 4 * 2 + e % 2; }

    INLINE float* block(int m, int n) { return at + 4 * (m * N + n); }
    template <class F> INLINE void each(F body) { UNROLL for (int e = 0; e < COUNT; e++) body(e, at[e]); }
};

// The four threads that share a row.
INLINE Team row_team() { return {0, 2}; }

template <class T> INLINE unsigned pair_of(const float* values) {
    unsigned pair;
    if constexpr (std::is_same_v<T, __half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[1]), "f"(values[0]));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[1]), "f"(values[0]));
    return pair;
}

// A block of 16 x 16, as four of 8 x 8 with two values in each thread.
struct Square { unsigned at[4]; };

// c += a b, for b of 16 x 8.
template <class T> INLINE void multiply_block(float* c, const Square& a, unsigned b_upper, unsigned b_lower) {
#define MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_upper), "r"(b_lower))
    if constexpr (std::is_same_v<T, __half>) MMA("f16");
    else MMA("bf16");
#undef MMA
}

// ROWS x D values in shared memory. The 16-byte packs of a row are permuted by its number, so that the eight
// rows of an 8 x 8 block lie in different banks.
template <class T, int ROWS, int D> struct Tile {
    static constexpr int PACKS = D / 8, BYTES = ROWS * D * 2;
    char* data;

    INLINE int offset(int row, int pack) const { return (row * PACKS + (pack ^ row % 8)) * 16; }
    INLINE unsigned address(int row, int pack) const { return unsigned(__cvta_generic_to_shared(data)) + offset(row, pack); }

    // Starts to copy so many rows and columns, with zeros after them.
    INLINE void fetch(const T* from, i64 stride, int rows, int columns) const {
        constexpr int STEP = TILE_THREADS / PACKS;
        int first = threadIdx.x / PACKS, pack = threadIdx.x % PACKS;
        const T* source = from + first * stride + 8 * pack;
        UNROLL for (int row = 0; row < ROWS; row += STEP, source += STEP * stride) {
            bool exists = first + row < rows && 8 * pack < columns;
            start_copy(address(first, pack) + row * PACKS * 16, exists ? source : from, exists);
        }
    }

    // The 16 x 16 values at a row that is a multiple of 16: top left, bottom left, top right and bottom right.
    template <bool TRANSPOSES> INLINE Square square(int row, int column) const {
        Square s;
        unsigned from = address(lane_id() % 16, column / 8 + lane_id() / 16) + row * PACKS * 16;
#define LOAD(form) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(s.at[0]), "=r"(s.at[1]), "=r"(s.at[2]), "=r"(s.at[3]) : "r"(from) : "memory")
        if constexpr (TRANSPOSES) LOAD(".trans");
        else LOAD("");
#undef LOAD
        return s;
    }

    // The product of this warp's 16 M rows with the transpose of `other`.
    template <int M, int COLUMNS> INLINE Sums<M, COLUMNS / 8> times_transposed(Tile<T, COLUMNS, D> other) const {
        Sums<M, COLUMNS / 8> sums{};
        UNROLL for (int depth = 0; depth < D; depth += 16) {
            Square a[M];
            UNROLL for (int m = 0; m < M; m++) a[m] = square<false>(16 * (M * warp_id() + m), depth);
            UNROLL for (int n = 0; n < COLUMNS / 8; n += 2) {
                Square b = other.template square<false>(8 * n, depth);
                UNROLL for (int m = 0; m < M; m++) {
                    multiply_block<T>(sums.block(m, n), a[m], b.at[0], b.at[2]);
                    multiply_block<T>(sums.block(m, n + 1), a[m], b.at[1], b.at[3]);
                }
            }
        }
        return sums;
    }

    // Adds the product of `weights`, rounded to T, with this tile.
    template <int M> INLINE void add_weighted(Sums<M, ROWS / 8>& weights, Sums<M, D / 8>& sums) const {
        UNROLL for (int row = 0; row < ROWS; row += 16) {
            Square a[M];
            UNROLL for (int m = 0; m < M; m++) {
                UNROLL for (int i = 0; i < 4; i++) a[m].at[i] = pair_of<T>(weights.block(m, row / 8) + 2 * i);
            }
            UNROLL for (int n = 0; n < D / 8; n += 2) {
                Square b = square<true>(row, 8 * n);
                UNROLL for (int m = 0; m < M; m++) {
                    multiply_block<T>(sums.block(m, n), a[m], b.at[0], b.at[1]);
                    multiply_block<T>(sums.block(m, n + 1), a[m], b.at[2], b.at[3]);
                }
            }
        }
    }

    // Writes the block's sums as `rows` dense rows of `columns`. They pass through this tile, to leave in whole packs.
    template <int M> INLINE void store(Sums<M, D / 8>& sums, T* to, int rows, int columns) const {
        int first = 16 * M * warp_id();
        UNROLL for (int e = 0; e < sums.COUNT; e += 2) {
            int column = sums.column(e);
            *reinterpret_cast<unsigned*>(data + offset(first + sums.row(e), column / 8) + column % 8 * 2) = pair_of<T>(sums.at + e);
        }
        __syncwarp();
        UNROLL for (int at = lane_id(); at < 16 * M * PACKS; at += 32) {
            int row = first + at / PACKS, pack = at % PACKS;
            if (row < rows && 8 * pack < columns) store_unit(reinterpret_cast<uint4*>(to + row * columns) + pack, *reinterpret_cast<uint4*>(data + offset(row, pack)));
        }
    }
};
