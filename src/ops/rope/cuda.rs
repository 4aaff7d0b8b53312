use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::{Form, Rope};
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::cuda::{Any, Gpu, Module, Parameter, args, module, pack_len};

static KERNELS: Module = module!("rope");

impl CudaKernel for Rope {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        Ok((Storage::Cuda(self.launch_turn(gpu, &self.x, 1.0)?), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        let dx = self.x.is_wanted().then(|| self.launch_turn(gpu, grad, -1.0)).transpose()?;
        let [mut dcos, mut dsin] = [gpu.gradient_of(&self.cos)?, gpu.gradient_of(&self.sin)?];
        if self.trains_tables() {
            let (x, dy) = (gpu.input(&self.x)?, gpu.input(grad)?);
            let args = args![gpu; self.shape_fields(), self.batch, self.form == Form::Interleaved, &x, &dy, Any(dcos.as_mut()), Any(dsin.as_mut())];
            gpu.over_span(
                KERNELS.kernel("rope_table_gradients", self.x.dtype()),
                gpu.span(self.cos.elem_count(), 1),
                args,
            )?;
        }
        Ok(cuda_gradients([dx, dcos, dsin]))
    }
}

impl Rope {
    /// The fields of `Heads`.
    fn shape_fields(&self) -> [usize; 5] {
        [
            self.heads,
            self.time,
            self.dim / 2,
            self.rows_per_step(),
            usize::from(self.cos.rank() == 3),
        ]
    }

    fn launch_turn(&self, gpu: &Gpu, x: &Tensor, direction: f64) -> Result<CudaStorage> {
        let (name, pack) = match self.form {
            Form::Interleaved => ("rope_interleaved", pack_len(x.dtype()) / 2),
            _ => ("rope_halves", pack_len(x.dtype())),
        };
        let (input, cos, sin, mut y) =
            (gpu.input(x)?, gpu.input(&self.cos)?, gpu.input(&self.sin)?, gpu.like(x)?);
        let args = args![gpu; self.shape_fields(), &input, Parameter(&cos), Parameter(&sin), direction, &mut y];
        gpu.over_span(
            KERNELS.kernel(name, x.dtype()),
            gpu.span(x.elem_count() / 2, pack).in_rows_of(self.dim / 2),
            args,
        )?;
        Ok(y)
    }
}
