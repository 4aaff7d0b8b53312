//! A launch or a product that does not fit is refused before it reaches the device.

use candle_core::{DType, Device, Result};

use super::{Gpu, Matrices, Module, args, module};

static KERNELS: Module = module!("update");

fn gpu() -> Result<Gpu> {
    Gpu::new(Device::new_cuda(0)?.as_cuda_device()?)
}

#[track_caller]
fn assert_refused(result: Result<()>, cause: &str) {
    let message = result.expect_err(cause).to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_launch_checks_the_number_and_the_types_of_its_arguments() -> Result<()> {
    let gpu = &gpu()?;
    let (x, mut totals) = (gpu.zeros(DType::F32, 8)?, gpu.block_totals(1)?);
    let kernel = KERNELS.kernel("sum_elements", DType::F32);
    gpu.over_elements(kernel, 8, args![gpu; &x, &mut totals])?;
    assert_refused(gpu.over_elements(kernel, 8, args![gpu; &x]), "got 3 arguments, expected 4");
    assert_refused(gpu.over_elements(kernel, 8, args![gpu; &x, 1.0]), "argument 3 of");
    // The kernel writes the totals.
    assert_refused(gpu.over_elements(kernel, 8, args![gpu; &x, &totals]), "argument 3 of");
    let for_f64 = KERNELS.kernel("sum_elements", DType::F64);
    assert_refused(gpu.over_elements(for_f64, 8, args![gpu; &x, &mut totals]), "argument 2 of");
    Ok(())
}

#[test]
fn a_product_checks_its_extents() -> Result<()> {
    let gpu = gpu()?;
    let (square, x, mut c) =
        (Matrices::new(2, 2), gpu.zeros(DType::F32, 8)?, gpu.buffer(DType::F32, 8)?);
    let mut multiply = |batch, start, at| {
        gpu.multiply(batch, ((&x, start), square), ((&x, 0), square), (&mut c, at), false)
    };
    multiply(2, 0, square)?;
    assert_refused(multiply(3, 0, square), "reaches element 12");
    assert_refused(multiply(2, 1, square), "reaches element 9");
    assert_refused(multiply(2, 0, Matrices::new(4, 2).rows(1, 2)), "reaches element 14");
    assert_refused(multiply(1, 0, Matrices::new(2, 3)), "expected matrices that fit");
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn keep_freed_memory_reaches_the_devices_pool() {
    use candle_core::cuda::cudarc::driver::sys;
    super::keep_freed_memory().unwrap();
    let (mut pool, mut kept) = (std::ptr::null_mut(), 0u64);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are to locals, and this attribute is a u64.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result().unwrap();
        sys::cuMemPoolGetAttribute(pool, threshold, (&raw mut kept).cast()).result().unwrap();
    }
    assert_eq!(kept, u64::MAX);
}
