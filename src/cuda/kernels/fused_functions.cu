// The functions that the kernels of `fuse` call. Those are written at run time, by src/fuse/cuda/.
#include "common.cuh"

#define FUNCTION extern "C" __device__ __noinline__ __attribute__((used))
#define FOR_BOTH_TYPES(name, value) \
    FUNCTION float fused_##name##_f32(float x) { using A = float; return A(value); } \
    FUNCTION double fused_##name##_f64(double x) { using A = double; return A(value); }

// As on the CPU, it is never subnormal.
FOR_BOTH_TYPES(exp, x < A(sizeof(A) == 4 ? -87.0 : -708.0) ? A(0) : exp(x))
FOR_BOTH_TYPES(expm1, expm1(x))
FOR_BOTH_TYPES(log, log(x))
FOR_BOTH_TYPES(log1p, log1p(x))
FOR_BOTH_TYPES(sin, sin(x))
FOR_BOTH_TYPES(cos, cos(x))
FOR_BOTH_TYPES(tanh, tanh(x))
FOR_BOTH_TYPES(sigmoid, Sigmoids<A>(x).yes)
FOR_BOTH_TYPES(softplus, (x > 0 ? x : A(0)) + log1p(exp(-fabs(x))))
FOR_BOTH_TYPES(erf, erf(x))
FOR_BOTH_TYPES(floor, floor(x))
FOR_BOTH_TYPES(round, rint(x))

FUNCTION float fused_pow_f32(float base, float exponent) { return pow(base, exponent); }
FUNCTION double fused_pow_f64(double base, double exponent) { return pow(base, exponent); }

// Only sm_80 and later have an instruction for this.
FUNCTION unsigned fused_bf16_bits(float x) { return __bfloat16_as_ushort(__float2bfloat16(x)); }
