//! The launch of a kernel, and how many of its blocks the device holds at once.

use std::ffi::c_void;

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaFunction, sys};

use super::args::Field;
use super::module::Kernel;
use super::{Args, Gpu};

/// The sizes of a launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub(super) fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }
}

impl Gpu {
    fn function(&self, kernel: Kernel, form: &str) -> Result<CudaFunction> {
        let (name, module) = (kernel.entry(form), kernel.module);
        Ok(self
            .device
            .get_or_load_custom_func(&name, module.name, module.ptx)?
            .into_cuda_function())
    }

    /// How many blocks run at once on the whole device, by the kernel's registers and shared memory.
    pub(super) fn resident_blocks(
        &self,
        kernel: Kernel,
        form: &str,
        threads: usize,
    ) -> Result<usize> {
        self.stream.context().bind_to_thread().w()?;
        let function = self.function(kernel, form)?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(threads as u32, 0, None);
        Ok(self.multiprocessors * each.w()?.max(1) as usize)
    }

    /// Launches one form of `kernel`, whose parameters are the structs `geometry` and `args`.
    pub fn launch(
        &self,
        kernel: Kernel,
        form: &str,
        grid: Grid,
        geometry: &[usize],
        args: Args,
    ) -> Result<()> {
        let geometry = geometry.iter().map(|&size| Field::Integer(size as i64));
        let fields: Vec<Field> = geometry.chain(args.fields.iter().copied()).collect();
        kernel.module.check(&kernel.entry(form), &fields)?;
        self.stream.context().bind_to_thread().w()?;
        self.start(&self.function(kernel, form)?, grid, fields, args)
    }

    /// Launches the `entry` of PTX that was written at run time, together with the list of its `args`.
    pub fn launch_text(
        &self,
        [entry, module, ptx]: [&str; 3],
        grid: Grid,
        args: Args,
    ) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let function =
            self.device.get_or_load_custom_func(entry, module, ptx)?.into_cuda_function();
        self.start(&function, grid, args.fields.clone(), args)
    }

    fn start(
        &self,
        function: &CudaFunction,
        grid: Grid,
        fields: Vec<Field>,
        _borrows: Args,
    ) -> Result<()> {
        let Grid { blocks, threads, shared_bytes } = grid;
        if shared_bytes > 0 {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(limit, shared_bytes as i32).w()?;
        }
        let mut words: Vec<u64> = fields.into_iter().map(Field::word).collect();
        let mut bytes = size_of_val(&words[..]);
        // CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END. In this form the driver knows the size.
        let [buffer, size, end] = [1, 2, 0].map(std::ptr::without_provenance_mut::<c_void>);
        let mut extra = [buffer, words.as_mut_ptr().cast(), size, (&raw mut bytes).cast(), end];
        // SAFETY: the words are the kernel's fields, each of its type. The op has checked the sizes of
        // the arrays, and the `Args` borrow them until after the launch.
        #[rustfmt::skip]
        let status = unsafe {
            sys::cuLaunchKernel(
                function.cu_function(), blocks as u32, 1, 1, threads as u32, 1, 1, shared_bytes as u32,
                self.stream.cu_stream(), std::ptr::null_mut(), extra.as_mut_ptr(),
            )
        };
        status.result().w()
    }
}
