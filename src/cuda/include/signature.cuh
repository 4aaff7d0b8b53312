// Puts the type of each field of a kernel's arguments into the PTX, where every launch checks it.
#pragma once
#include <utility>

#include "common.cuh"

// The codes of `Field` in src/cuda/args.rs. A pointer that the kernel may write through is a capital.
template <class T> struct Code { static constexpr char array = Code<typename T::Element>::array; };
template <> struct Code<__half> { static constexpr char array = 'h'; };
template <> struct Code<__nv_bfloat16> { static constexpr char array = 'b'; };
template <> struct Code<float> { static constexpr char array = 's'; };
template <> struct Code<double> { static constexpr char array = 'd', scalar = '.'; };
template <> struct Code<i64> { static constexpr char array = 'l', scalar = '#'; };
template <> struct Code<u64> : Code<i64> {};
template <> struct Code<short> { static constexpr char array = 'i'; };
template <> struct Code<unsigned char> { static constexpr char array = 'c'; };
template <> struct Code<void> { static constexpr char array = 'v'; };

// Initialises one field, and notes its type. It converts to no struct or array, so those take one
// for each of their own fields.
struct FieldProbe {
    char* code;

    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0> constexpr operator T() const {
        *code = Code<T>::scalar;
        return 0;
    }

    template <class T> constexpr operator T*() const {
        constexpr char letter = Code<std::remove_const_t<T>>::array;
        *code = std::is_const_v<T> || std::is_void_v<T> ? letter : letter - 'a' + 'A';
        return nullptr;
    }
};

template <class Geometry, class Args> struct Signature {
    static constexpr int COUNT = (sizeof(Geometry) + sizeof(Args)) / 8;
    char codes[COUNT];

    constexpr Signature() : Signature(std::make_integer_sequence<int, COUNT>{}) {}

    template <int... AT> constexpr Signature(std::integer_sequence<int, AT...>) : codes{} {
        struct Both { Geometry geometry; Args args; };
        [[maybe_unused]] Both both{FieldProbe{codes + AT}...};
    }
};

#define SIGNATURE(entry, Geometry, Args) \
    constexpr Signature<Geometry, Args> entry##_codes; \
    extern "C" { __device__ auto entry##_signature = entry##_codes; }

// A number that the host reads from the PTX, so that it is written down once.
#define CONSTANT(entry, name, value) extern "C" { __device__ unsigned entry##_##name = value; }
