// One kernel for each feature of CUDA C++ that leads to its own kind of PTX.
#include <stdint.h>

#define KERNEL extern "C" __global__ void
#define T threadIdx.x

struct Layout {
  uint8_t rank;
  int64_t sizes[16], strides[16];
  int16_t shift;
  const int* data;
};

__device__ __forceinline__ int element(const Layout& layout, int64_t index) {
  int64_t offset = layout.shift;
  for (int axis = layout.rank - 1; axis >= 0; axis--) {
    offset += index % layout.sizes[axis] * layout.strides[axis];
    index /= layout.sizes[axis];
  }
  return layout.data[offset];
}

__device__ __noinline__ int element_by_reference(const Layout& layout, int index) {
  return element(layout, index);
}

__device__ __noinline__ int element_by_value(Layout layout, int index) {
  return element(layout, index);
}

KERNEL struct_in_place(int* y, Layout layout) { y[T] = element(layout, T); }
KERNEL struct_copied(int* y, Layout layout) { y[T] = element_by_reference(layout, T); }
KERNEL struct_passed_on(int* y, Layout layout) { y[T] = element_by_value(layout, T); }
KERNEL struct_grid_constant(int* y, const __grid_constant__ Layout layout) {
  y[T] = element_by_reference(layout, T);
}

KERNEL local_array(const uint32_t* x, uint32_t* y) {
  uint32_t counts[8] = {};
  for (int i = 0; i <= T; i++) counts[x[i] % 8]++;
  y[T] = counts[T % 8];
}

template <class E, int N> struct alignas(sizeof(E) * N) Pack { E values[N]; };

template <class E, int N>
__device__ void increment(const void* __restrict__ x, void* y, int bytes) {
  for (int i = T; i < bytes / sizeof(Pack<E, N>); i += blockDim.x) {
    Pack<E, N> pack = ((const Pack<E, N>*)x)[i];
    for (int k = 0; k < N; k++) pack.values[k] += 1;
    ((Pack<E, N>*)y)[i] = pack;
  }
}

#define VECTORS(bits, N) \
  KERNEL u##bits##x##N(const void* __restrict__ x, void* __restrict__ y, int bytes) { \
    increment<uint##bits##_t, N>(x, y, bytes); \
  }
VECTORS(8, 1) VECTORS(8, 2) VECTORS(8, 4) VECTORS(8, 8) VECTORS(8, 16)
VECTORS(16, 2) VECTORS(16, 4) VECTORS(16, 8) VECTORS(32, 2) VECTORS(32, 4) VECTORS(64, 2)

__device__ __noinline__ uint32_t sum_of_pair(const uint2* pair) { return pair->x + pair->y; }

// The lanes of one request point into global, shared and local memory.
KERNEL generic_addresses(const uint32_t* x, uint32_t* y) {
  __shared__ uint2 shared[64];
  uint2 local = {x[T], 2};
  shared[T] = {x[T], 1};
  y[T] = sum_of_pair(T % 3 == 0 ? (const uint2*)x + T / 2 : T % 3 == 1 ? shared + T : &local);
}

KERNEL dynamic_shared(const uint32_t* x, uint32_t* y) {
  extern __shared__ uint32_t written[];
  extern __shared__ uint32_t aliased[];
  written[T] = x[T];
  __syncthreads();
  y[T] = aliased[63 - T];
}

struct Division { uint32_t quotient, remainder; };

__device__ __noinline__ Division divide(uint32_t a, uint32_t b) {
  if (b == 0) return {0, a};
  return {a / b, a % b};
}

__device__ __noinline__ uint32_t digit_sum(uint32_t value, uint32_t base) {
  uint32_t sum = 0;
  while (value) {
    const Division division = divide(value, base);
    sum += division.remainder, value = division.quotient;
  }
  return sum;
}

KERNEL nested_calls(const uint32_t* x, uint32_t* y) {
  y[T] = digit_sum(x[T], 10) + (T % 2 ? digit_sum(x[T], 2) : divide(x[T], 0).remainder % 5);
}

__constant__ uint16_t primes[4] = {2, 3, 5, 7};
__device__ uint32_t squares[4] = {0, 1, 4};

KERNEL tables(const uint32_t* x, uint32_t* y) { y[T] = primes[x[T] % 4] + squares[T % 4]; }

// Assembly, because whether a `switch` becomes a table is up to the compiler.
KERNEL branch_table(const uint32_t* x, uint32_t* y) {
  asm("{ targets: .branchtargets first, second, third;\n"
      "brx.idx %1, targets;\n"
      "first: mov.u32 %0, 10; bra done;\n"
      "second: mov.u32 %0, 20; bra done;\n"
      "third: mov.u32 %0, 30;\n"
      "done: }"
      : "=r"(y[T])
      : "r"(x[T] % 3));
}

KERNEL switch_statement(const uint32_t* x, uint32_t* y) {
  switch (T % 10) {
#define CASE(n) case n: y[T] = x[n * n] >> n; break;
    CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
    default: y[T] = 0;
  }
}

template <class E> __device__ E warp_sum(E value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

KERNEL warp_sums(const uint32_t* x, uint32_t* y) {
  const uint32_t small = x[T] % 1000;
  y[T] = warp_sum<float>(small) + warp_sum<double>(small) +
         (warp_sum((long long)small << 29) >> 29) + __reduce_add_sync(~0u, small);
}

KERNEL segmented_shuffles(const uint32_t* x, uint32_t* y) {
  y[T] = __shfl_up_sync(~0u, x[T], 1, 8) ^ __shfl_down_sync(~0u, x[T], 2, 16) ^
         __shfl_sync(~0u, x[T], 3, 4);
}

KERNEL half_warps(const uint32_t* x, uint32_t* y) {
  if (T % 32 < 16) y[T] = __shfl_xor_sync(0xffff, x[T], 1);
  else y[T] = __popc(__ballot_sync(0xffff0000, x[T] & 1));
}

KERNEL votes(const uint32_t* x, uint32_t* y) {
  y[T] = __any_sync(~0u, T == 3) + 2 * __all_sync(~0u, T != 3) + 4 * __syncthreads_or(T == 3) +
         8 * __syncthreads_and(T != 3) + 16 * __syncthreads_count(T < 40);
}

struct Totals { uint64_t sum, least; int64_t least_signed; uint32_t sum32; int least32; };

KERNEL atomics(const uint64_t* x, Totals* totals) {
  const unsigned long long value = x[blockIdx.x * blockDim.x + T];
  atomicAdd((unsigned long long*)&totals->sum, value);
  atomicMin((unsigned long long*)&totals->least, value);
  atomicMin((long long*)&totals->least_signed, (long long)value);
  atomicAdd(&totals->sum32, (uint32_t)value);
  atomicMin(&totals->least32, (int)value);
}

KERNEL coordinates(uint32_t* y) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int index = block * blockDim.x * blockDim.y * blockDim.z + thread;
  // Warps are cut from the threads with x varying fastest.
  const int lane = thread % 32;
  y[index] = index - lane + __popc(__ballot_sync(__activemask(), 1) & ((1u << lane) - 1));
}
