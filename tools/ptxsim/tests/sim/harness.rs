//! A small safe wrapper around the driver calls.

use ptxsim::api::{self, launch::*, memory::*};
use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::process::Command;
use std::ptr::{self, null};
use std::sync::OnceLock;

pub type Outcome<T = ()> = Result<T, String>;

/// Turns a failing status into the text `status: message`.
pub fn outcome(status: u32) -> Outcome {
    if status == 0 {
        return Ok(());
    }
    let mut text = null();
    let message = unsafe {
        api::cuGetErrorString(status, &mut text);
        CStr::from_ptr(text)
    };
    Err(format!("{status}: {}", message.to_string_lossy()))
}

#[track_caller]
pub fn assert_fails<T>(outcome: Outcome<T>, expected: &str) {
    let Err(message) = outcome else { panic!("expected `{expected}`, but the call succeeded") };
    assert!(message.contains(expected), "expected `{expected}` in `{message}`");
}

/// Can be passed to a kernel as the pointer that it wraps.
#[repr(transparent)]
pub struct Buffer<T> {
    pub address: u64,
    element: PhantomData<T>,
}

impl<T: Copy + Default> Buffer<T> {
    pub fn unwritten(count: usize) -> Self {
        let mut address = 0;
        outcome(unsafe { cuMemAllocAsync(&mut address, count * size_of::<T>()) }).unwrap();
        Self { address, element: PhantomData }
    }

    pub fn new(values: &[T]) -> Self {
        let (buffer, bytes) = (Self::unwritten(values.len()), size_of_val(values));
        outcome(unsafe { cuMemcpyHtoDAsync_v2(buffer.address, values.as_ptr().cast(), bytes) })
            .unwrap();
        buffer
    }

    pub fn read(&self, count: usize) -> Outcome<Vec<T>> {
        let (mut values, bytes) = (vec![T::default(); count], count * size_of::<T>());
        outcome(unsafe { cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), self.address, bytes) })?;
        Ok(values)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        unsafe { cuMemFreeAsync(self.address) };
    }
}

/// A file in `kernels/`, compiled on first use.
pub struct Source(&'static str, OnceLock<CString>);

impl Source {
    pub const fn new(name: &'static str) -> Self {
        Self(name, OnceLock::new())
    }

    pub fn ptx(&self) -> &CStr {
        self.1.get_or_init(|| {
            let source = format!("{}/tests/sim/kernels/{}", env!("CARGO_MANIFEST_DIR"), self.0);
            let target = format!("{}/{}.ptx", env!("CARGO_TARGET_TMPDIR"), self.0);
            let status = Command::new("nvcc")
                .args(["--ptx", "-O3", "-arch=sm_80", "-std=c++17", "-lineinfo"])
                .args([&source, "-o", &target])
                .status()
                .expect("nvcc must be on PATH");
            assert!(status.success(), "nvcc failed on {source}");
            CString::new(std::fs::read(target).unwrap()).unwrap()
        })
    }

    pub fn kernel(&self, name: &str) -> Kernel {
        Kernel::load(self.ptx(), name)
    }

    pub fn assert_fully_supported(&self) {
        assert_eq!(ptxsim::unsupported_instructions(self.ptx().to_str().unwrap()), [""; 0]);
    }
}

pub trait Argument {}
impl<T> Argument for T {}

pub struct Kernel {
    pub function: *const std::ffi::c_void,
    pub shared_bytes: u32,
}

impl Kernel {
    pub fn load(ptx: &CStr, name: &str) -> Self {
        let (mut module, mut function, name) = (null(), null(), CString::new(name).unwrap());
        outcome(unsafe { cuModuleLoadData(&mut module, ptx.as_ptr()) }).unwrap();
        outcome(unsafe { cuModuleGetFunction(&mut function, module, name.as_ptr()) }).unwrap();
        Self { function, shared_bytes: 0 }
    }

    pub fn run(&self, blocks: u32, threads: u32, arguments: &[&dyn Argument]) -> Outcome {
        self.run_3d([blocks, 1, 1], [threads, 1, 1], arguments)
    }

    pub fn run_3d(&self, grid: [u32; 3], block: [u32; 3], arguments: &[&dyn Argument]) -> Outcome {
        let mut pointers: Vec<_> = arguments.iter().map(|a| ptr::from_ref(*a).cast()).collect();
        pointers.push(null());
        let ([gx, gy, gz], [bx, by, bz], shared) = (grid, block, self.shared_bytes);
        outcome(unsafe {
            cuLaunchKernel(
                self.function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                shared,
                0,
                pointers.as_ptr(),
                null(),
            )
        })
    }
}

/// Repeatable, well-mixed numbers (SplitMix64).
pub fn random(count: usize, seed: u64) -> Vec<u64> {
    let mix = |z: u64, shift: u32, factor: u64| (z ^ z >> shift).wrapping_mul(factor);
    let states = (1..=count as u64).map(|i| (seed << 32 | i).wrapping_mul(0x9e3779b97f4a7c15));
    states
        .map(|z| mix(mix(mix(z, 30, 0xbf58476d1ce4e5b9), 27, 0x94d049bb133111eb), 31, 1))
        .collect()
}
