//! Drives the simulator through its C functions, on kernels that nvcc compiles from `kernels/`.

mod bugs;
mod driver;
mod gemm;
mod harness;
mod language;
mod numbers;
mod tensor_cores;
mod traffic;
