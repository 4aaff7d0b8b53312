//! The geometry of the two kernel skeletons, and the launch itself.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{DeviceRepr, LaunchConfig, PushKernelArg};
use candle_core::{DType, Result};

use super::args::Field;
use super::module::Kernel;
use super::{Args, Gpu};
use crate::base::Fibers;

// These agree with the headers.
const SPAN_THREADS: usize = 256;
const MAX_FIBER_THREADS: usize = 512;

/// Elements in 16 bytes.
pub(crate) fn pack_len(dtype: DType) -> usize {
    16 / dtype.size_in_bytes()
}

/// The work of a kernel that uses span.cuh.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    count: usize,
    /// Elements in a pack, or 0 if they go one by one.
    pack: usize,
    pub blocks: usize,
}

impl Span {
    /// Packs may not straddle two rows of this length.
    pub fn in_rows_of(self, len: usize) -> Self {
        if len.is_multiple_of(self.pack) { self } else { Self { pack: 0, ..self } }
    }
}

/// The work of a kernel that uses fibers.cuh.
#[derive(Clone, Copy)]
pub(crate) struct FiberPlan {
    fibers: Fibers,
    /// `outer * len`, or less if the last fibers are shorter.
    total_len: usize,
    /// Threads that share a fiber.
    lanes: usize,
    /// Fibers that share a block.
    slots: usize,
    packs: bool,
    pub blocks: usize,
}

impl FiberPlan {
    /// For kernels that keep sums per block: few blocks, each with enough fibers to pay for them.
    pub fn summing_columns(self, gpu: &Gpu) -> Self {
        let resident = gpu.multiprocessors * MAX_FIBER_THREADS / (self.lanes * self.slots);
        Self { blocks: resident.min(self.fibers.count().div_ceil(self.slots.max(16))), ..self }
    }

    pub fn ending_at(self, total_len: usize) -> Self {
        Self { total_len, ..self }
    }
}

#[repr(transparent)]
struct Words([u64; 48]);

// SAFETY: plain integers, laid out like a C array.
unsafe impl DeviceRepr for Words {}

impl Words {
    fn new(fields: &[Field]) -> Self {
        let mut all = [0; 48];
        for (at, field) in fields.iter().enumerate() {
            all[at] = field.word();
        }
        Self(all)
    }
}

impl Gpu {
    /// `count` elements, `pack` to a thread where they are aligned.
    pub fn span(&self, count: usize, pack: usize) -> Span {
        Span {
            count,
            pack,
            blocks: count.div_ceil(pack * SPAN_THREADS).clamp(1, 32 * self.multiprocessors),
        }
    }

    pub fn fibers(&self, fibers: Fibers, dtype: DType) -> FiberPlan {
        let pack = pack_len(dtype);
        let packs = fibers.inner == 1 && fibers.len.is_multiple_of(pack);
        let per_thread = if dtype == DType::F64 || !packs { 8 } else { 16 };
        let enough = fibers.len.div_ceil(per_thread).next_power_of_two();
        // Neighbouring threads must read neighbouring memory: along a row, or else across fibers.
        let lanes = match fibers.inner {
            1 if packs => {
                enough.max((fibers.len / pack).next_power_of_two().min(4)).min(MAX_FIBER_THREADS)
            }
            1 => enough.max(fibers.len.next_power_of_two().min(32)).min(MAX_FIBER_THREADS),
            inner => enough.min(MAX_FIBER_THREADS / inner.next_power_of_two().min(32)),
        };
        let slots = (256 / lanes).max(fibers.inner.next_power_of_two().min(32));
        let resident = self.multiprocessors * 2048 / (lanes * slots);
        FiberPlan {
            fibers,
            total_len: fibers.outer * fibers.len,
            lanes,
            slots,
            packs,
            blocks: fibers.count().div_ceil(slots).min(resident),
        }
    }

    pub fn over_span(&self, kernel: Kernel, span: Span, args: Args) -> Result<()> {
        let packs = if args.aligned { span.count.checked_div(span.pack).unwrap_or(0) } else { 0 };
        self.launch(kernel, "", [span.blocks, SPAN_THREADS], &[span.count, packs], args)
    }

    /// Runs a kernel over the elements of arrays of its dtype.
    pub fn over_elements(&self, kernel: Kernel, count: usize, args: Args) -> Result<()> {
        self.over_span(kernel, self.span(count, pack_len(kernel.dtype)), args)
    }

    pub fn over_fibers(&self, kernel: Kernel, plan: FiberPlan, args: Args) -> Result<()> {
        let FiberPlan { fibers, total_len, lanes, slots, packs, blocks } = plan;
        // The scalar form holds half as much in a thread, and a fiber that streams must have its
        // block to itself.
        let (lanes, slots) = if packs && !args.aligned && slots > 1 {
            (2 * lanes, slots / 2)
        } else {
            (lanes, slots)
        };
        let geometry = [
            fibers.count(),
            fibers.len,
            fibers.inner,
            total_len,
            lanes.ilog2() as usize,
            slots.ilog2() as usize,
        ];
        self.launch(
            kernel,
            if packs && args.aligned { "_pack" } else { "_scalar" },
            [blocks, lanes * slots],
            &geometry,
            args,
        )
    }

    pub(super) fn launch(
        &self,
        kernel: Kernel,
        form: &str,
        [blocks, threads]: [usize; 2],
        geometry: &[usize],
        args: Args,
    ) -> Result<()> {
        let name = kernel.entry(form);
        let function =
            self.device.get_or_load_custom_func(&name, kernel.module.name, kernel.module.ptx)?;
        let geometry: Vec<Field> =
            geometry.iter().map(|&size| Field::Integer(size as i64)).collect();
        kernel.module.check(&name, &[&geometry[..], &args.fields].concat())?;
        let (geometry, words) = (Words::new(&geometry), Words::new(&args.fields));
        let config = LaunchConfig {
            grid_dim: (blocks as u32, 1, 1),
            block_dim: (threads as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the driver copies no more than each struct's size, which is less than `Words`, and
        // each field has its type. The op has checked the sizes of the arrays, and `args` borrows
        // them until after the launch.
        unsafe { function.builder().arg(&geometry).arg(&words).launch(config) }.w()?;
        Ok(())
    }
}
