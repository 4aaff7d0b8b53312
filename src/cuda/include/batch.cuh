// The skeleton of kernels that take many tensors in one launch. A table in global memory has a row of
// arguments for each tensor, and a block works on one chunk of one tensor at a time.
#pragma once
#include "signature.cuh"

constexpr int BATCH_THREADS = 256;
constexpr int CHUNK = 8192;

// A thread's N neighbouring elements, of which the tensor has the first `count`.
template <int N> struct Run {
    i64 at;
    int count;
    // Whether all N exist, and are aligned.
    bool whole;

    // Missing elements read as zero.
    template <class T> INLINE Pack<T, N> read(const T* array) const {
        // The compiler cannot tell that of a pointer from the table.
        __builtin_assume(__isGlobal(array));
        Pack<T, N> pack{};
        if (whole) return load_pack<N>(array + at);
        UNROLL for (int i = 0; i < N; i++) if (i < count) pack[i] = array[at + i];
        return pack;
    }

    template <class T> INLINE void write(T* array, Pack<T, N> pack) const {
        if (whole) return store_pack(array + at, pack);
        UNROLL for (int i = 0; i < N; i++) if (i < count) array[at + i] = pack[i];
    }

    template <class T> INLINE Values<Wide<T>, N> load(const T* array) const { return widen(read(array)); }
    template <class T, class A> INLINE void store(T* array, const Values<A, N>& values) const { write(array, narrow<T>(values)); }

    template <class T> INLINE Values<Wide<T>, N> load(Parameter<T> array) const {
        if (sizeof(T) > 2 || array.is_wide) return load(static_cast<const Wide<T>*>(array.data));
        return load(static_cast<const T*>(array.data));
    }
};

struct Chunk {
    // Counted within the tensor.
    i64 index;
    int len;
    bool aligned;

    // Calls `body(Run<N>)`. All threads of the block make as many calls, so they may work together.
    template <int N, class F> INLINE void each(F body) const {
        _Pragma("unroll 1") for (int first = 0; first < len; first += N * BATCH_THREADS) {
            int at = first + N * threadIdx.x;
            body(Run<N>{index * CHUNK + at, len - at, aligned && at + N <= len});
        }
    }
};

struct Batch { i64 rows, chunks; };
struct Table { const i64* words; };
struct RowHeader { i64 first_chunk, len, aligned; };

template <class Args> INLINE void run_batch(Batch batch, Table table) {
    struct Row { RowHeader header; Args args; };
    const Row* rows = reinterpret_cast<const Row*>(table.words);
    for (i64 chunk = blockIdx.x; chunk < batch.chunks; chunk += gridDim.x) {
        int low = 0, high = batch.rows;
        while (high - low > 1) {
            int middle = (low + high) / 2;
            if (rows[middle].header.first_chunk <= chunk) low = middle;
            else high = middle;
        }
        Row row = rows[low];
        i64 index = chunk - row.header.first_chunk;
        row.args.run(Chunk{index, int(min(row.header.len - index * CHUNK, i64(CHUNK))), row.header.aligned != 0});
    }
}

// Defines `name_suffix`, which calls `run` of the struct `name<T>` in each row.
#define BATCH_KERNEL(name, suffix, T) \
    SIGNATURE(name##_##suffix, Batch, Table) SIGNATURE(name##_row_##suffix, RowHeader, name<T>) \
    extern "C" __global__ void __launch_bounds__(BATCH_THREADS, sizeof(T) == 8 ? 2 : 3) name##_##suffix(Batch batch, Table table) { \
        run_batch<name<T>>(batch, table); \
    }
#define BATCH_KERNELS(name) FOR_EACH_DTYPE(BATCH_KERNEL, name)
