//! Attention in one launch forward and two backward, on the kernels of fused_attention.cu.

use candle_core::{CudaStorage, DType, Result, Tensor};

use crate::autograd::{Operator, Storages, cuda_gradients};
use crate::cuda::{Args, Gpu, Grid, Input, Kernel, Module, args, module};
use crate::ops::attention::Attention;
use crate::ops::dropout::Mask;

static KERNELS: Module = module!("fused_attention");

const THREADS: usize = 128;
/// The kernels count positions, blocks and the elements of one head's mask in 32 bits.
const MAX_COUNT: usize = 1 << 29;

/// The fields of `Heads`: a tensor of rank 4, read where it is if its rows are dense and aligned.
struct Heads<'a> {
    input: Input<'a>,
    strides: [usize; 3],
}

impl<'a> Heads<'a> {
    fn new(gpu: &Gpu, tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        let (dims, start) = (tensor.dims(), layout.start_offset());
        let strides = [0, 1, 2].map(|dim| if dims[dim] == 1 { 0 } else { layout.stride()[dim] });
        if layout.stride()[3] == 1 && strides.iter().chain([&start]).all(|at| at.is_multiple_of(8))
        {
            return Ok(Self { input: Input::Borrowed(storage, start), strides });
        }
        drop(storage);
        let strides = [1, 2, 3].map(|dim| dims[dim..].iter().product());
        Ok(Self { input: Input::Copied(gpu.copy_of(tensor)?), strides })
    }
}

impl Attention {
    /// The form of the fused kernels that takes this call, if one does.
    pub(in crate::ops::attention) fn fused_form(&self) -> Option<&'static str> {
        self.fused_form_for(self.q.dtype())
    }

    /// The same if the inputs were of this dtype.
    pub(in crate::ops::attention) fn fused_form_for(&self, dtype: DType) -> Option<&'static str> {
        let Self { batch, heads, queries, keys, dim, v_dim, .. } = *self;
        let mask_len = self.mask.as_ref().map_or(0, |mask| mask.dims()[2] * mask.dims()[3]);
        let blocks = (batch * heads).saturating_mul(queries.max(keys).div_ceil(64));
        let fits = [queries.saturating_mul(self.group()), keys, mask_len, blocks]
            .iter()
            .all(|&n| n < MAX_COUNT);
        let is_plain = self.bias.is_none() && self.cap.is_none() && dim == v_dim;
        let form = if dim <= 64 { "_64" } else { "_128" };
        let suits =
            self.q.device().is_cuda() && fits && is_plain && dim <= 128 && dim.is_multiple_of(8);
        // They exist for half types, from sm_80 on.
        (suits && KERNELS.kernel("attention_forward", dtype).constant(form, "rows").is_some())
            .then_some(form)
    }

    pub(super) fn forward_fused(
        &self,
        gpu: &Gpu,
        form: &str,
    ) -> Result<(CudaStorage, Option<CudaStorage>)> {
        let inputs =
            [Heads::new(gpu, &self.q)?, Heads::new(gpu, &self.k)?, Heads::new(gpu, &self.v)?];
        let (mask, mut y) = (gpu.optional(self.mask.as_ref())?, gpu.like(&self.q)?);
        let mut normalizers =
            gpu.buffer_if(self.is_recorded(), DType::F32, 2 * self.query_count())?;
        let args = self.problem(gpu, &mask, &inputs).with(&mut y).with(normalizers.as_mut());
        self.launch(gpu, ("attention_forward", form), [self.heads, self.queries], args)?;
        Ok((y, normalizers))
    }

    pub(super) fn backward_fused(
        &self,
        gpu: &Gpu,
        form: &str,
        normalizers: &CudaStorage,
        [y, dy]: [&Tensor; 2],
    ) -> Result<Storages> {
        let inputs = [&*self.q, &self.k, &self.v, dy].map(|tensor| Heads::new(gpu, tensor));
        let inputs = inputs.into_iter().collect::<Result<Vec<_>>>()?;
        let (mask, y) = (gpu.optional(self.mask.as_ref())?, gpu.input(y)?);
        let [mut dq, mut dk, mut dv] =
            [gpu.gradient_of(&self.q)?, gpu.gradient_of(&self.k)?, gpu.gradient_of(&self.v)?];
        let mut statistics = gpu.buffer(DType::F32, 4 * self.query_count())?;
        let args = self.problem(gpu, &mask, &inputs).with(&y).with(normalizers);
        let args = args.with(&mut statistics).with(dq.as_mut());
        self.launch(gpu, ("attention_by_queries", form), [self.heads, self.queries], args)?;
        if dk.is_some() || dv.is_some() {
            let args = self
                .problem(gpu, &mask, &inputs)
                .with(&statistics)
                .with([dk.as_mut(), dv.as_mut()]);
            self.launch(gpu, ("attention_by_keys", form), [self.kv_heads, self.keys], args)?;
        }
        Ok(cuda_gradients([dq, dk, dv]))
    }

    fn query_count(&self) -> usize {
        self.batch * self.heads * self.queries
    }

    fn kernel(&self, name: &'static str) -> Kernel {
        KERNELS.kernel(name, self.q.dtype())
    }

    /// The fields of `Problem`, and then those of each input.
    fn problem<'a>(&self, gpu: &'a Gpu, mask: &'a Option<Input>, inputs: &'a [Heads]) -> Args<'a> {
        let lag = self.keys as i64 - self.queries as i64;
        let (words, kept_scale) = Mask::fields(self.dropout);
        let problem = args![gpu;
            self.heads, self.group(), self.queries, self.keys, self.dim,
            lag - self.before as i64, lag + self.after as i64,
            mask.as_ref(), self.mask_strides(), words, kept_scale, self.scale,
        ];
        inputs.iter().fold(problem, |args, heads| args.with(&heads.input).with(heads.strides))
    }

    /// A block for each tile of rows of each head.
    fn launch(
        &self,
        gpu: &Gpu,
        (name, form): (&'static str, &str),
        [heads, rows]: [usize; 2],
        args: Args,
    ) -> Result<()> {
        let kernel = self.kernel(name);
        let [tile_rows, shared_bytes] = ["rows", "shared_bytes"]
            .map(|constant| kernel.constant(form, constant).expect("every form has both"));
        let tiles = rows.div_ceil(tile_rows);
        let grid = Grid { blocks: self.batch * heads * tiles, threads: THREADS, shared_bytes };
        gpu.launch(kernel, form, grid, &[heads, tiles], args)
    }
}
