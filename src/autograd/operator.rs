//! What an op says of itself. Its kernels are in [`kernel`](super::kernel).

use candle_core::{DType, Result, Shape, Tensor};

use crate::base::Operand;

pub(crate) trait Operator: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// The inputs that can have a gradient. The first decides the device and the output's dtype.
    fn inputs(&self) -> Vec<&Operand>;

    /// Any other float tensors that backward reads, such as a mask.
    fn constants(&self) -> Vec<&Tensor> {
        Vec::new()
    }

    /// Runs after forward. It forgets each input that backward will not read, and may keep the output.
    fn save(&mut self, _output: &Tensor) {}

    /// Whether a backward may follow.
    fn is_recorded(&self) -> bool {
        self.inputs().iter().any(|input| input.is_wanted())
    }

    fn output_shape(&self) -> Shape {
        self.inputs()[0].shape().clone()
    }

    /// Only that of an empty output needs asking, since a kernel makes its own.
    fn output_dtype(&self) -> DType {
        self.inputs()[0].dtype()
    }

    /// What fills the output if it or an input is empty. Kernels never see that case.
    fn empty_value(&self) -> f64 {
        0.0
    }

    /// A bound on the bytes that a CPU kernel takes besides its results. It may leave out what does not
    /// grow with the inputs.
    fn working_memory(&self) -> usize {
        0
    }

    /// The op in plain Candle calls: for Metal, and for second derivatives.
    fn compose(&self) -> Result<Tensor>;

    /// The result of candle-nn's inference kernel, or `None` if it has none for these shapes and
    /// options. It serves Metal when nothing is recorded, and all inputs are f32, f16 or bf16 alike.
    fn stock(&self) -> Result<Option<Tensor>> {
        Ok(None)
    }
}
