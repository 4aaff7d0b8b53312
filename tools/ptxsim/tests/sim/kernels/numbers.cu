// One kernel for each expression. It maps operands a, b and c to a result.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define MAP(name, Operand, Result, ...) \
  extern "C" __global__ void name(const Operand* x, Result* y) { \
    const int i = blockIdx.x * blockDim.x + threadIdx.x; \
    [[maybe_unused]] const Operand a = x[3 * i], b = x[3 * i + 1], c = x[3 * i + 2]; \
    y[i] = __VA_ARGS__; \
  }

#define U64(name, ...) MAP(name, uint64_t, uint64_t, __VA_ARGS__)
#define ASM(text) [&] { \
    uint32_t d; \
    asm(text : "=r"(d) : "r"((uint32_t)a), "r"((uint32_t)b), "r"((uint32_t)c)); \
    return d; \
  }()

U64(divide, a / (b | 1) + a % (c | 1))
U64(divide_signed, (int64_t)a / (int64_t)(b | 2) ^ (int64_t)a % (int64_t)(c | 2))
U64(divide_by_constant, a / 1000003 + (int64_t)b / 7 + (uint32_t)c / 11)
U64(multiply_high, __umul64hi(a, b) ^ __mul64hi(a, c) ^ __umulhi(a, b) ^ (uint32_t)__mulhi(b, c))
U64(multiply_wide, (int64_t)(int)a * (int)b + (uint64_t)(uint32_t)b * (uint32_t)c + a * c)
U64(add_128, (((unsigned __int128)a << 64 | b) + c) >> 64)
U64(carry_chain, ASM("{ .reg .u32 t; sub.cc.u32 t, %1, %2; subc.u32 t, %3, 0;"
                     "mad.lo.cc.u32 t, %1, %2, t; madc.hi.u32 %0, %1, %2, 0; }"))
U64(count_bits, __clz(a) | __clzll(a) << 8 | __ffs(b) << 16 | __popcll(c) << 24)
U64(reverse_bits, __brevll(a) ^ __brev(b))
U64(shifts, a << b % 64 ^ a >> c % 64 ^ (int64_t)b >> c % 64 ^ (uint32_t)((int)a >> b % 32))
U64(funnel_shifts, __funnelshift_l(a, b, c) ^ __funnelshift_rc(a, b, c % 64))
U64(extremes, min(a, b) ^ max((int64_t)b, (int64_t)c) ^ (uint32_t)min((int)a, (int)c))
U64(narrow, (int8_t)a + (int16_t)b + (uint8_t)c)
U64(permute, __byte_perm(a, b, c))
U64(extract, ASM("bfe.u32 %0, %1, 5, 9;") ^ ASM("bfe.s32 %0, %2, 20, 16;"))
U64(insert, ASM("bfi.b32 %0, %1, %2, 4, 12;"))
U64(majority_and_select,
    ASM("lop3.b32 %0, %1, %2, %3, 0xE8;") ^ ASM("lop3.b32 %0, %1, %2, %3, 0xCA;"))
U64(integer_to_float, __float_as_uint((float)(int64_t)a) ^ __double_as_longlong((double)b))

#define REAL(name, ...) \
  MAP(name##_32, float, float, __VA_ARGS__) MAP(name##_64, double, double, __VA_ARGS__)

REAL(exp, exp(a))
REAL(expm1, expm1(a))
REAL(log, log(a))
REAL(log1p, log1p(a))
REAL(erf, erf(a))
REAL(erfc, erfc(a))
REAL(tanh, tanh(a))
REAL(sqrt, sqrt(a))
REAL(rsqrt, rsqrt(a))
REAL(sin, sin(a))
REAL(cos, cos(a))
REAL(pow, pow(a, b))
REAL(quotient, a / b)
REAL(clamp, fmin(fmax(a, b), c))
REAL(copysign, copysign(a, isnan(b) ? c : b))
REAL(classify, isnan(a) + 2 * isinf(a) + 4 * isfinite(a) + 8 * (a < b) + 16 * !(a <= c))
REAL(round, round(a) + 2 * floor(b) + 4 * rint(c))
REAL(truncate, isnan(a) ? 0 : (int)a)
MAP(fast_exp_32, float, float, __expf(a))
MAP(fast_quotient_32, float, float, __fdividef(a, b))

// Through single values, through pairs, from f64, and with arithmetic in the type itself.
MAP(f16_single, float, float, __half2float(__float2half(a)))
MAP(f16_pair, float, float, __half22float2(__floats2half2_rn(b, a)).y)
MAP(f16_double, float, float, (float)__double2half(a))
MAP(f16_product, float, float,
    __high2float(__hmul2(__floats2half2_rn(c, a), __floats2half2_rn(c, b))))
MAP(f16_maximum, float, float, (float)__hmax(__half(a), __hneg(__half(b))))
MAP(bf16_single, float, float, __bfloat162float(__float2bfloat16(a)))
MAP(bf16_pair, float, float, __bfloat1622float2(__floats2bfloat162_rn(b, a)).y)
MAP(bf16_double, float, float, (float)__double2bfloat16(a))
MAP(bf16_product, float, float,
    __high2float(__hmul2(__floats2bfloat162_rn(c, a), __floats2bfloat162_rn(c, b))))
MAP(bf16_maximum, float, float, (float)__hmax(__nv_bfloat16(a), __hneg(__nv_bfloat16(b))))
