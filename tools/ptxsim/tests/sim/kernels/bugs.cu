// Each kernel is correct when `bug` is 0, and has one planted bug otherwise.
#include <assert.h>

#define KERNEL(name) extern "C" __global__ void name(const int* x, int* y, int bug)
#define T threadIdx.x

KERNEL(write_past_end) { y[T + bug] = x[T]; }
KERNEL(read_before_start) { y[T] = x[(int)T - bug]; }
KERNEL(misaligned) {
  if (T < 8) ((int4*)y)[T] = ((const int4*)(x + bug))[T];
}
KERNEL(unwritten_global) { y[T] = (bug ? y : x)[T] + 1; }

KERNEL(unwritten_shared) {
  __shared__ int tile[64];
  // Only the second block skips a write, which the first block's must not cover up.
  if (T >= bug * blockIdx.x) tile[T] = x[T];
  __syncthreads();
  if (blockIdx.x == 1) y[T] = tile[63 - T];
}

KERNEL(shared_overrun) {
  __shared__ int tile[64];
  tile[T + bug] = x[T];
  __syncthreads();
  y[T] = tile[63 - T];
}

KERNEL(local_overrun) {
  int values[16];
  for (int i = 0; i < 16; i++) values[i] = x[i];
  y[T] = values[T % 16 + bug];
}

KERNEL(shared_race) {
  __shared__ int winner;
  if (T == 0 || (bug && T == 40)) winner = x[T];
  __syncthreads();
  y[T] = winner;
}

KERNEL(missing_barrier) {
  __shared__ volatile int tile[64];
  tile[T] = x[T];
  __syncthreads();
  const int mirrored = tile[63 - T];
  if (!bug) __syncthreads();
  tile[T] = mirrored;
  y[T] = tile[T];
}

KERNEL(missing_warp_barrier) {
  __shared__ volatile int tile[64];
  tile[T] = x[T];
  if (!bug) __syncwarp();
  y[T] = tile[T ^ 1];
}

KERNEL(global_race) {
  if (T == 0) y[bug ? 0 : blockIdx.x] = x[blockIdx.x];
}

KERNEL(lost_update) {
  if (T == 0) y[0] = 0;
  __syncthreads();
  if (bug) y[0] += x[T];
  else atomicAdd(y, x[T]);
}

// The byte store makes the simulator split its record of the wide stores before it.
KERNEL(mixed_width_race) {
  if (T < 16) ((int4*)y)[T] = make_int4(1, 2, 3, 4);
  if (!bug) __syncthreads();
  if (T == 40) ((char*)y)[37] = 1;
}

KERNEL(exited_lane) {
  if (bug && T == 5) return;
  y[T] = __shfl_xor_sync(~0u, x[T], 1);
}

KERNEL(divergent_barrier) {
  if (bug && T < 32) {
    y[T] = __syncthreads_count(x[T]);
  } else {
    __syncthreads();
  }
}

KERNEL(failed_assertion) { assert(x[T] >= bug); }

KERNEL(fence) {
  if (bug) __threadfence();
}

extern "C" __global__ void __launch_bounds__(128) bounded(int* y) {
  __shared__ int tile[12 << 10];
  tile[T] = 1;
  __syncthreads();
  if (T + blockIdx.x == 0) *y = tile[blockDim.x - 1];
}
