// Types, conversions, 16-byte accesses and reductions for all kernels.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using i64 = long long;
using u64 = unsigned long long;

// The type that T is computed in.
template <class T> struct Compute { using type = float; };
template <> struct Compute<double> { using type = double; };
template <class T> using Wide = typename Compute<T>::type;

// Elements in 16 bytes.
template <class T> constexpr int PACK = 16 / sizeof(T);

#define FOR_EACH_DTYPE(DEFINE, name) \
    DEFINE(name, f32, float) DEFINE(name, f64, double) DEFINE(name, f16, __half) DEFINE(name, bf16, __nv_bfloat16)

template <class A> INLINE A infinity() { return A(__int_as_float(0x7f800000)); }

// weight * value, but zero where the weight is zero, even if the value is infinite or NaN.
template <class A> INLINE A weigh(A weight, A value) { return weight == 0 ? A(0) : weight * value; }

// sigmoid(x) and sigmoid(-x): neither is found by subtracting the other from 1.
template <class A> struct Sigmoids {
    A yes, no, small;
    INLINE Sigmoids(A x) : small(exp(-fabs(x))) {
        A upper = 1 / (1 + small), lower = small * upper;
        yes = x < 0 ? lower : upper;
        no = x < 0 ? upper : lower;
    }
};

// N values in registers.
template <class A, int N> struct Values {
    A at[N];
    INLINE A& operator[](int i) { return at[i]; }
    INLINE A operator[](int i) const { return at[i]; }
};

template <int N, class F> INLINE auto generate(F value_at) {
    Values<decltype(value_at(0)), N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = value_at(i);
    return values;
}

// The integer type through which N values of T move in as few instructions as can be.
template <int BYTES> struct Word { using type = uint4; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<2> { using type = unsigned short; };

template <class T, int N> struct Pack {
    using Unit = typename Word<sizeof(T) * N>::type;
    static constexpr int UNITS = sizeof(T) * N / sizeof(Unit);
    Unit units[UNITS];
    INLINE T& operator[](int i) { return reinterpret_cast<T*>(units)[i]; }
};

template <class T, int N> INLINE Values<Wide<T>, N> widen(Pack<T, N> pack) {
    return generate<N>([&](int i) { return Wide<T>(pack[i]); });
}

template <class T, class A, int N> INLINE Pack<T, N> narrow(const Values<A, N>& values) {
    Pack<T, N> pack;
    UNROLL for (int i = 0; i < N; i++) pack[i] = T(values[i]);
    return pack;
}

template <int N, class T> INLINE Pack<T, N> load_pack(const T* from) {
    Pack<T, N> pack;
    UNROLL for (int i = 0; i < pack.UNITS; i++) pack.units[i] = reinterpret_cast<const typename Pack<T, N>::Unit*>(from)[i];
    return pack;
}

template <int N, class T> INLINE Values<Wide<T>, N> load(const T* from) { return widen(load_pack<N>(from)); }

template <class Unit> INLINE void store_unit(Unit* to, Unit unit) { *to = unit; }

// nvcc may split an assignment of 16 bytes into four stores.
INLINE void store_unit(uint4* to, uint4 unit) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(unit.x), "r"(unit.y), "r"(unit.z), "r"(unit.w) : "memory");
}

template <class T, int N> INLINE void store_pack(T* to, Pack<T, N> pack) {
    UNROLL for (int i = 0; i < pack.UNITS; i++) store_unit(reinterpret_cast<typename Pack<T, N>::Unit*>(to) + i, pack.units[i]);
}

template <class T, class A, int N> INLINE void store(T* to, const Values<A, N>& values) { store_pack(to, narrow<T>(values)); }

// An array of T or of its compute type, or a null pointer.
template <class T> struct Parameter {
    const void* data;
    i64 is_wide;

    template <int N> INLINE Values<Wide<T>, N> load(i64 at) const {
        if (sizeof(T) > 2 || is_wide) return ::load<N>(static_cast<const Wide<T>*>(data) + at);
        return ::load<N>(static_cast<const T*>(data) + at);
    }
};

// A small array whose dtype is known only at run time, or a null pointer.
struct Any {
    enum : i64 { F32, F64, F16, BF16, U8, U32, I32, I64 };
    void* data;
    i64 dtype;

    template <class T> INLINE T& as(i64 at) const { return static_cast<T*>(data)[at]; }

    template <class A> INLINE A get(i64 at) const {
        if (dtype == F32) return as<float>(at);
        if (dtype == F64) return as<double>(at);
        return dtype == F16 ? float(as<__half>(at)) : float(as<__nv_bfloat16>(at));
    }

    template <class A> INLINE A get_or(i64 at, A absent) const { return data ? get<A>(at) : absent; }

    INLINE i64 integer(i64 at) const {
        if (dtype == U8) return as<unsigned char>(at);
        if (dtype == U32) return as<unsigned>(at);
        return dtype == I32 ? as<int>(at) : as<i64>(at);
    }

    template <class A> INLINE void set(i64 at, A value) const {
        if (!data) return;
        if (dtype == F32) as<float>(at) = value;
        else if (dtype == F64) as<double>(at) = value;
        else if (dtype == F16) as<__half>(at) = float(value);
        else as<__nv_bfloat16>(at) = float(value);
    }
};

// Terms that may be added one after another before their sum must join a wider total.
constexpr int SHORT_SUM = 16;

// Keeps a sum of very many terms within a few roundings. A short one needs no f64.
template <class A> struct LongSum {
    A run = 0;
    double total = 0;
    int terms = 0;

    INLINE void add(A term) {
        if (terms > 0 && terms % SHORT_SUM == 0) total += run, run = 0, terms = SHORT_SUM;
        run += term, terms++;
    }

    INLINE A value() const { return terms > SHORT_SUM ? A(total + run) : run; }
};

struct Sum {
    template <class A> INLINE A operator()(A a, A b) const { return a + b; }
};

// Drops NaN, so callers must carry it along by another route.
struct Max {
    template <class A> INLINE A operator()(A a, A b) const { return fmax(a, b); }
};

constexpr int MAX_THREADS = 512;

// The threads of a block whose indices differ only in the bits from `low` up to `high`.
struct Team {
    int low, high;

    // Gives every member the same result. All threads of the block must call this together.
    template <class A, int N, class Op> INLINE void reduce(Values<A, N>& values, Op op) const {
        for (int bit = low; bit < min(high, 5); bit++) {
            UNROLL for (int i = 0; i < N; i++) values[i] = op(values[i], __shfl_xor_sync(~0u, values[i], 1 << bit));
        }
        int first_bit = max(low, 5);
        if (high <= first_bit) return;
        __shared__ A shared[N][MAX_THREADS];
        UNROLL for (int i = 0; i < N; i++) shared[i][threadIdx.x] = values[i];
        __syncthreads();
        int first = threadIdx.x & ~((1 << high) - (1 << first_bit));
        UNROLL for (int i = 0; i < N; i++) values[i] = shared[i][first];
        for (int warp = 1 << first_bit; warp < 1 << high; warp += 1 << first_bit) {
            UNROLL for (int i = 0; i < N; i++) values[i] = op(values[i], shared[i][first + warp]);
        }
        // The next reduction would overwrite values that a slower warp has yet to read.
        __syncthreads();
    }

    template <class A, class Op> INLINE A reduce_one(A value, Op op) const {
        Values<A, 1> values{value};
        reduce(values, op);
        return values[0];
    }

    template <class A> INLINE A sum(A value) const { return reduce_one(value, Sum{}); }
    template <class A> INLINE A largest(A value) const { return reduce_one(value, Max{}); }

    template <class A> INLINE Values<A, 2> sums(A a, A b) const {
        Values<A, 2> values{a, b};
        reduce(values, Sum{});
        return values;
    }
};

INLINE Team warp() { return {0, 5}; }
INLINE Team whole_block() { return {0, 31 - __clz(blockDim.x)}; }

// The first stage of a sum over the grid. `finish_totals` is the second.
INLINE void store_block_totals(double* totals, double sum, double weight) {
    auto block = whole_block().sums(sum, weight);
    if (threadIdx.x == 0) store(totals + 2 * i64(blockIdx.x), block);
}
