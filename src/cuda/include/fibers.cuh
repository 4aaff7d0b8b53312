// The skeleton of kernels that reduce along one dimension of an [outer, len, inner] array.
//
// A team of threads shares each fiber and takes it a chunk at a time, each thread holding a tile.
// A fiber of one chunk stays in registers between passes; a longer one is read again.
#pragma once
#include "signature.cuh"

struct Fibers {
    i64 count, len, inner;
    // outer * len, or less if the last fibers are shorter.
    i64 total_len;
    i64 lane_bits, slot_bits;
};

// One thread's view of a fiber, which it reads N elements at a time.
template <class T, int N> struct Fiber {
    using A = Wide<T>;
    // What fits in registers. The scalar form also holds an address for each element.
    static constexpr int TILE = sizeof(T) == 8 || N == 1 ? 8 : 16;
    using Tile = Values<A, TILE>;

    // The threads that share this fiber, and those that hold the same place in other fibers.
    Team team, across;
    int lane, slot, lanes;
    i64 chunks, step;
    i64 index, start;
    // Zero past the last fiber. Such threads still take part in the reductions.
    i64 len;

    INLINE Fiber(const Fibers& all) : lanes(1 << all.lane_bits), step(N > 1 ? 1 : all.inner) {
        int lane_bits = all.lane_bits, slot_bits = all.slot_bits, bits = lane_bits + slot_bits;
        team = step == 1 ? Team{0, lane_bits} : Team{slot_bits, bits};
        across = step == 1 ? Team{lane_bits, bits} : Team{0, slot_bits};
        lane = (threadIdx.x >> team.low) & (lanes - 1);
        slot = (threadIdx.x >> across.low) & ((1 << slot_bits) - 1);
        chunks = ((all.len + TILE - 1) / TILE + lanes - 1) >> lane_bits;
    }

    // Calls `body()` with this set to each of the thread's fibers in turn.
    template <class F> INLINE void each(const Fibers& all, F body) {
        for (i64 first = i64(blockIdx.x) << all.slot_bits; first < all.count; first += i64(gridDim.x) << all.slot_bits) {
            index = first + slot;
            i64 outer = step == 1 ? index : index / step;
            start = outer * all.len * step + (index - outer * step);
            len = index < all.count ? min(all.len, all.total_len - outer * all.len) : 0;
            body();
        }
    }

    INLINE bool streams() const { return chunks > 1; }
    INLINE bool leads() const { return lane == 0 && len > 0; }

    // The place in the fiber of element i of this thread's tile, and whether the fiber has one.
    INLINE i64 place(i64 chunk, int i) const { return chunk * TILE * lanes + within(i); }
    INLINE bool has(i64 chunk, int i) const { return within(i - i % N) < left(chunk); }

    // Calls `read(place)` for each run of N elements. Past the end, the tile holds `padding`.
    template <class F> INLINE Tile gather(i64 chunk, A padding, F read) const {
        Tile tile;
        UNROLL for (int i = 0; i < TILE; i += N) {
            auto run = generate<N>([&](int) { return padding; });
            if (has(chunk, i)) run = read(place(chunk, i));
            UNROLL for (int j = 0; j < N; j++) tile[i + j] = run[j];
        }
        return tile;
    }

    template <class U> INLINE Tile load(const U* array, i64 chunk, A padding = 0) const {
        return gather(chunk, padding, [&](i64 at) { return ::load<N>(array + start + at * step); });
    }

    // From an array with one value for each place, shared by all fibers.
    INLINE Tile load(const Parameter<T>& parameter, i64 chunk, A absent) const {
        if (!parameter.data) return generate<TILE>([&](int) { return absent; });
        return gather(chunk, absent, [&](i64 at) { return parameter.template load<N>(at); });
    }

    // Stores `value_at(i)` for each element of the tile.
    template <class U, class F> INLINE void store(U* array, i64 chunk, F value_at) const {
        UNROLL for (int i = 0; i < TILE; i += N) {
            if (has(chunk, i)) ::store(array + start + place(chunk, i) * step, generate<N>([&](int j) { return A(value_at(i + j)); }));
        }
    }

    // This thread's sum of `term(i)` over its tile.
    template <class F> INLINE A sum(i64 chunk, F term) const {
        A total = 0;
        UNROLL for (int i = 0; i < TILE; i += N) {
            if (!has(chunk, i)) continue;
            UNROLL for (int j = 0; j < N; j++) total += term(i + j);
        }
        return total;
    }

  private:
    INLINE int within(int i) const { return (i / N * lanes + lane) * N + i % N; }
    INLINE int left(i64 chunk) const { return max(min(len - chunk * TILE * lanes, i64(TILE * MAX_THREADS)), 0ll); }
};

#define FOR_CHUNKS(chunk, fiber) _Pragma("unroll 1") for (i64 chunk = 0; chunk < fiber.chunks; chunk++)

// Defines `name_pack_suffix` and `name_scalar_suffix`, which call `run` of the struct `name<T>`.
#define FIBER_FORM(entry, name, T, N) \
    SIGNATURE(entry, Fibers, name<T>) \
    extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) entry(Fibers all, name<T> args) { args.run(all, Fiber<T, N>(all)); }
#define FIBER_KERNEL(name, suffix, T) FIBER_FORM(name##_pack_##suffix, name, T, PACK<T>) FIBER_FORM(name##_scalar_##suffix, name, T, 1)
#define FIBER_KERNELS(name) FOR_EACH_DTYPE(FIBER_KERNEL, name)
