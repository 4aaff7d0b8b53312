// The skeleton of elementwise kernels: 16 bytes a thread, then the ragged end an element at a time.
#pragma once
#include "signature.cuh"

constexpr int SPAN_THREADS = 256;

template <int N> struct Count { static constexpr int value = N; };

struct Span {
    i64 count;
    // Zero if an array is misaligned, which sends every element down the scalar loop.
    i64 packs;

    // Calls `body(at)` for each element.
    template <class F> INLINE void each(F body, i64 first = 0) const {
        i64 threads = i64(gridDim.x) * SPAN_THREADS;
        _Pragma("unroll 1") for (i64 at = first + thread(); at < count; at += threads) body(at);
    }

    // Calls `body(at, Count<n>)` for runs of n elements, where n is N or 1.
    template <int N, class F> INLINE void each_pack(F body) const {
        Span{packs, 0}.each([&](i64 pack) { body(pack * N, Count<N>{}); });
        each([&](i64 at) { body(at, Count<1>{}); }, packs * N);
    }

    static INLINE i64 thread() { return i64(blockIdx.x) * SPAN_THREADS + threadIdx.x; }
};

// Defines `name_suffix`, which calls `run` of the struct `name<T>`. Without a count of blocks, ptxas
// would spill to fit more of them.
#define SPAN_KERNEL_IN_BLOCKS(BLOCKS, name, suffix, T) \
    SIGNATURE(name##_##suffix, Span, name<T>) \
    extern "C" __global__ void __launch_bounds__(SPAN_THREADS, BLOCKS) name##_##suffix(Span span, name<T> args) { args.run(span); }
#define SPAN_KERNEL(name, suffix, T) SPAN_KERNEL_IN_BLOCKS(sizeof(T) == 8 ? 3 : 4, name, suffix, T)
#define SPAN_KERNELS(name) FOR_EACH_DTYPE(SPAN_KERNEL, name)

// For a kernel whose half forms, with eight values to a thread, need more than 64 registers.
#define ROOMY_SPAN_KERNEL(name, suffix, T) SPAN_KERNEL_IN_BLOCKS(sizeof(T) == 4 ? 4 : 3, name, suffix, T)
#define ROOMY_SPAN_KERNELS(name) FOR_EACH_DTYPE(ROOMY_SPAN_KERNEL, name)
