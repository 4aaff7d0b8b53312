//! The table of ops. A row is one call: its inputs, the call itself, and the same in PyTorch.
//!
//! The unit tests have it as a module. The other tests, `check_grads` and the benchmark have it as the
//! crate `op-table`, which tools/table/Cargo.toml makes of these files.

mod methods;
pub mod ops;
mod random;
pub mod results;
mod rows;
mod values;

use candle_core::{DType, Device, Result, Tensor, Var};
pub use methods::{methods, methods_on};
pub use random::random_row;
pub use rows::rows;
pub use values::{Random, Values};

pub type Call = Box<dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync>;

pub const DTYPES: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Its first dimension is the batch.
    Data,
    /// Has the dtype of the data.
    Weight,
    /// May also be f32 beside half data.
    Parameter,
    /// Gets no gradient.
    Constant,
    /// Integers, whose first dimension is the batch.
    Index,
}

#[derive(Clone)]
pub struct Input {
    pub name: &'static str,
    pub role: Role,
    pub dims: Vec<usize>,
    pub values: Values,
}

impl Input {
    pub fn new(name: &'static str, role: Role, dims: &[usize]) -> Self {
        Self { name, role, dims: dims.to_vec(), values: Values::Between(-2.0, 2.0) }
    }

    pub fn with(self, values: Values) -> Self {
        Self { values, ..self }
    }

    /// Targets and tables of angles are constants in a usual model.
    pub fn is_usually_trained(&self) -> bool {
        self.has_gradient() && !["t", "cos", "sin"].contains(&self.name)
    }

    pub fn has_gradient(&self) -> bool {
        !matches!(self.role, Role::Constant | Role::Index)
    }
}

pub struct Row {
    pub op: String,
    pub inputs: Vec<Input>,
    /// A Python expression in the names of the inputs and of tools/pytorch/reference.py.
    pub torch: String,
    pub call: Call,
    /// What a user of stock Candle would call.
    pub stock: Option<Call>,
    /// Stock Candle's differentiable form, if `stock` is not.
    pub slow: Option<Call>,
    /// For a formula, the crate's hand-written op that computes the same.
    pub by_hand: Option<Call>,
    /// Whether the op multiplies matrices, whose last bits depend on their strides.
    pub multiplies: bool,
    /// Whether the gradient is meant to equal finite differences. Ties and kinks have none.
    pub has_slopes: bool,
}

impl Row {
    pub fn new(
        op: impl Into<String>,
        inputs: Vec<Input>,
        torch: impl Into<String>,
        call: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self {
            op: op.into(),
            inputs,
            torch: torch.into(),
            call: Box::new(call),
            stock: None,
            slow: None,
            by_hand: None,
            multiplies: false,
            has_slopes: true,
        }
    }

    pub fn stock(self, call: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { stock: Some(Box::new(call)), ..self }
    }

    pub fn slow(self, call: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { slow: Some(Box::new(call)), ..self }
    }

    pub fn beside(
        self,
        call: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { by_hand: Some(Box::new(call)), ..self }
    }

    /// The same call with other values in its first input.
    pub fn on(mut self, label: &str, values: Values) -> Self {
        self.inputs[0].values = values;
        Self {
            op: format!("{}, {label}", self.op),
            has_slopes: !matches!(values, Values::Ties | Values::Kinks | Values::Whole(..)),
            ..self
        }
    }

    pub fn shapes(&self) -> String {
        let shape = |input: &Input| format!("{}{:?}", input.name, input.dims).replace(' ', "");
        self.inputs.iter().map(shape).collect::<Vec<_>>().join(" ")
    }

    pub fn name(&self) -> String {
        format!("{}: {}", self.op, self.shapes())
    }

    /// Small enough to check element by element.
    pub fn is_small(&self) -> bool {
        self.inputs.iter().map(|input| input.dims.iter().product::<usize>()).sum::<usize>() <= 400
    }

    /// The inputs, rounded to `dtype`.
    pub fn tensors(&self, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
        let tensor = |(seed, input): (usize, &Input)| {
            let dtype = if input.role == Role::Index { DType::I64 } else { dtype };
            input.values.tensor(&input.dims, seed as u64, dtype, device)
        };
        self.inputs.iter().enumerate().map(tensor).collect()
    }

    /// The inputs that have a gradient as variables, and the others as they are.
    pub fn tracked(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        let track = |(input, tensor): (&Input, &Tensor)| {
            if input.has_gradient() { variable(tensor) } else { Ok(tensor.clone()) }
        };
        self.inputs.iter().zip(tensors).map(track).collect()
    }
}

pub fn variable(tensor: &Tensor) -> Result<Tensor> {
    match tensor.elem_count() {
        0 => Var::zeros(tensor.shape(), tensor.dtype(), tensor.device()),
        _ => Var::from_tensor(&tensor.detach()),
    }
    .map(Var::into_inner)
}

/// The gradient that flows into `output`: signed, uneven, and exact in every dtype.
pub fn upstream(output: &Tensor) -> Result<Tensor> {
    Values::Sixteenths.tensor(output.dims(), 99, output.dtype(), output.device())
}

/// The device under test: CUDA when that feature is on.
pub fn device() -> Device {
    if !candle_core::utils::cuda_is_available() {
        return Device::Cpu;
    }
    thread_local! {
        static GPU: Device = Device::new_cuda(0).unwrap_or_else(|error| {
            panic!("the feature `cuda` is on, but there is no CUDA device; without a GPU, run this under tools/with-cuda-sim ({error})")
        });
    }
    GPU.with(Device::clone)
}
