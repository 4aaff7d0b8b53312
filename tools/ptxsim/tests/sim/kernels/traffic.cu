extern "C" __global__ void gather(const float* x, float* y, int stride) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i * stride];
}

// Reads the same bytes again at another width, and stages them in shared memory.
extern "C" __global__ void reread(const float* x, float* y) {
  __shared__ float4 tile[32];
  tile[threadIdx.x] = ((const float4*)x)[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = ((float*)tile)[threadIdx.x] + x[127 - threadIdx.x];
}
