// The skeleton of kernels that reduce along one dimension of an [outer, len, inner] array.
//
// A team of threads shares each fiber and takes it a chunk at a time, each thread holding a tile.
// A fiber of one chunk stays in registers between passes; a longer one is read again.
#pragma once
#include "signature.cuh"

// Each of the first three is below 2^31 by a margin, since 64-bit counters would take too many registers.
struct Fibers {
    i64 count, len, inner;
    // outer * len, or less if the last fibers are shorter.
    i64 total_len;
    i64 lane_bits, slot_bits, chunks;
};

// One thread's view of a fiber, which it reads N elements at a time.
template <class T, int N, int TILE_LEN> struct Fiber {
    using A = Wide<T>;
    static constexpr int TILE = TILE_LEN;
    using Tile = Values<A, TILE>;

    // The threads that share this fiber, and those that hold the same place in other fibers.
    Team team, across;
    int lane, slot, lanes, chunks, step;
    i64 index, start;
    // Zero past the last fiber. Such threads still take part in the reductions.
    int len;

    INLINE Fiber(const Fibers& all) : lanes(1 << all.lane_bits), chunks(all.chunks), step(N > 1 ? 1 : all.inner) {
        int lane_bits = all.lane_bits, slot_bits = all.slot_bits, bits = lane_bits + slot_bits;
        team = step == 1 ? Team{0, lane_bits} : Team{slot_bits, bits};
        across = step == 1 ? Team{lane_bits, bits} : Team{0, slot_bits};
        lane = (threadIdx.x >> team.low) & (lanes - 1);
        slot = (threadIdx.x >> across.low) & ((1 << slot_bits) - 1);
    }

    // Calls `body()` with this set to each of the thread's fibers in turn.
    template <class F> INLINE void each(const Fibers& all, F body) {
        for (unsigned first = blockIdx.x << all.slot_bits; first < unsigned(all.count); first += gridDim.x << all.slot_bits) {
            unsigned own = first + slot, outer = step == 1 ? own : own / step;
            index = own, start = outer * all.len * step + (own - outer * step);
            len = own < unsigned(all.count) ? min(all.len, all.total_len - outer * all.len) : 0;
            body();
        }
    }

    INLINE bool streams() const { return chunks > 1; }
    INLINE bool leads() const { return lane == 0 && len > 0; }

    // The place in the fiber of element i of this thread's tile, and whether the fiber has one.
    INLINE int place(int chunk, int i) const { return (chunk * (TILE / N) * lanes + i / N * lanes + lane) * N + i % N; }
    INLINE bool has(int chunk, int i) const { return place(chunk, i - i % N) < len; }

    // Calls `read(place)` for each run of N elements. Past the end, the tile holds `padding`.
    template <class F> INLINE Tile gather(int chunk, A padding, F read) const {
        Tile tile;
        UNROLL for (int i = 0; i < TILE; i += N) {
            auto run = generate<N>([&](int) { return padding; });
            if (has(chunk, i)) run = read(place(chunk, i));
            UNROLL for (int j = 0; j < N; j++) tile[i + j] = run[j];
        }
        return tile;
    }

    template <class U> INLINE Tile load(const U* array, int chunk, A padding = 0) const {
        return gather(chunk, padding, [&](i64 at) { return ::load<N>(array + start + at * step); });
    }

    // From an array with one value for each place, shared by all fibers.
    INLINE Tile load(const Parameter<T>& parameter, int chunk, A absent) const {
        if (!parameter.data) return generate<TILE>([&](int) { return absent; });
        return gather(chunk, absent, [&](i64 at) { return parameter.template load<N>(at); });
    }

    // Stores `value_at(i)` for each element of the tile.
    template <class U, class F> INLINE void store(U* array, int chunk, F value_at) const {
        UNROLL for (int i = 0; i < TILE; i += N) {
            if (has(chunk, i)) ::store(array + start + i64(place(chunk, i)) * step, generate<N>([&](int j) { return A(value_at(i + j)); }));
        }
    }

    // This thread's sum of `term(i)` over its tile.
    template <class F> INLINE A sum(int chunk, F term) const {
        A total = 0;
        UNROLL for (int i = 0; i < TILE; i += N) {
            if (!has(chunk, i)) continue;
            UNROLL for (int j = 0; j < N; j++) total += term(i + j);
        }
        return total;
    }
};

#define FOR_CHUNKS(chunk, fiber) _Pragma("unroll 1") for (int chunk = 0; chunk < fiber.chunks; chunk++)

// How many values of each array a thread holds. f64 needs its registers for arithmetic, and the scalar form for addresses.
template <class T, int LEN> constexpr int PACK_TILE = sizeof(T) == 8 ? LEN / 4 : LEN;
template <class T, int LEN> constexpr int SCALAR_TILE = sizeof(T) == 8 ? 2 : sizeof(T) == 2 ? 4 : LEN / 2;

// Defines `name_pack_suffix` and `name_scalar_suffix`, which call `run` of the struct `name<T>`. The bounds
// leave a thread 64 registers, so that half of an SM's threads are resident.
#define FIBER_FORM(entry, name, T, N, TILE) \
    SIGNATURE(entry, Fibers, name<T>) CONSTANT(entry, tile, TILE) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, 2) entry(Fibers all, name<T> args) { args.run(all, Fiber<T, N, TILE>(all)); }
#define FIBER_KERNEL(name, suffix, T, LEN) \
    FIBER_FORM(name##_pack_##suffix, name, T, PACK<T>, (PACK_TILE<T, LEN>)) FIBER_FORM(name##_scalar_##suffix, name, T, 1, (SCALAR_TILE<T, LEN>))
#define FIBER_KERNELS(name, LEN) \
    FIBER_KERNEL(name, f32, float, LEN) FIBER_KERNEL(name, f64, double, LEN) \
    FIBER_KERNEL(name, f16, __half, LEN) FIBER_KERNEL(name, bf16, __nv_bfloat16, LEN)
