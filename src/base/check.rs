//! Argument checks. Every message names the op, the argument, what came and what was expected.

use candle_core::{Result, Tensor};

use super::{Operand, compute_dtype, is_real};

/// Checks the arguments of the op with this name.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub &'static str);

/// `require!(check, condition, "message {}", ..)`
macro_rules! require {
    ($check:expr, $condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            candle_core::bail!("{}: {}", $check.0, format_args!($($message)+))
        }
    };
}
pub(crate) use require;

impl Check {
    pub fn float(self, name: &str, tensor: &Tensor) -> Result<()> {
        let dtype = tensor.dtype();
        require!(
            self,
            is_real(dtype),
            "{name} has dtype {}, expected f16, bf16, f32 or f64",
            dtype.as_str()
        );
        self.size(name, tensor.dims())
    }

    /// Broadcasting can make shapes whose element count overflows.
    pub fn size(self, name: &str, dims: &[usize]) -> Result<()> {
        const MAX_BITS: u32 = if usize::BITS == 64 { 48 } else { 30 };
        let count = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1)));
        require!(
            self,
            count.is_some_and(|count| count <= 1 << MAX_BITS),
            "{name} has shape {dims:?}, expected at most 2^{MAX_BITS} elements"
        );
        Ok(())
    }

    pub fn device(self, name: &str, tensor: &Tensor, input: &Tensor) -> Result<()> {
        require!(
            self,
            tensor.device().same_device(input.device()),
            "{name} is on {:?}, expected the device of the input, {:?}",
            tensor.device(),
            input.device()
        );
        Ok(())
    }

    /// A second operand, with the dtype and device of `input`.
    pub fn operand(self, name: &str, tensor: &Tensor, input: &Tensor) -> Result<()> {
        require!(
            self,
            tensor.dtype() == input.dtype(),
            "{name} has dtype {}, expected {}",
            tensor.dtype().as_str(),
            input.dtype().as_str()
        );
        self.size(name, tensor.dims())?;
        self.device(name, tensor, input)
    }

    /// An operand that may also be f32 beside a half input.
    pub fn parameter(self, name: &str, tensor: &Tensor, input: &Tensor) -> Result<()> {
        let (dtype, wide) = (input.dtype(), compute_dtype(input.dtype()));
        require!(
            self,
            tensor.dtype() == dtype || tensor.dtype() == wide,
            "{name} has dtype {}, expected {}{} for an input of dtype {1}",
            tensor.dtype().as_str(),
            dtype.as_str(),
            if wide == dtype { "" } else { " or f32" }
        );
        self.size(name, tensor.dims())?;
        self.device(name, tensor, input)
    }

    /// A float argument for which the op offers no gradient.
    pub fn constant(self, name: &str, tensor: &Tensor, input: &Tensor) -> Result<()> {
        self.float(name, tensor)?;
        require!(
            self,
            !Operand::new(tensor).is_wanted(),
            "{name} requires a gradient, but this op gives it none; expected a constant, such as `{name}.detach()`"
        );
        self.device(name, tensor, input)
    }

    pub fn shape(self, name: &str, tensor: &Tensor, expected: &[usize]) -> Result<()> {
        self.dims(name, tensor.dims(), expected)
    }

    /// The same for a tensor that is not loaded yet.
    pub fn dims(self, name: &str, dims: &[usize], expected: &[usize]) -> Result<()> {
        require!(self, dims == expected, "{name} has shape {dims:?}, expected {expected:?}");
        Ok(())
    }

    pub fn min_rank(self, name: &str, tensor: &Tensor, rank: usize) -> Result<()> {
        require!(
            self,
            tensor.rank() >= rank,
            "{name} has shape {:?}, expected rank {rank} or more",
            tensor.dims()
        );
        Ok(())
    }

    /// An input of rank 3 or 4, with one or two axes after the batch and the channels.
    pub fn batch_of_planes(self, input: &Tensor, rank: usize) -> Result<()> {
        require!(
            self,
            input.rank() == rank,
            "input has shape {:?}, expected [batch, channels, {}]",
            input.dims(),
            if rank == 3 { "length" } else { "height, width" }
        );
        Ok(())
    }

    pub fn finite(self, name: &str, value: f64) -> Result<()> {
        require!(self, value.is_finite(), "{name} is {value}, expected a finite number");
        Ok(())
    }

    pub fn nonnegative(self, name: &str, value: f64) -> Result<()> {
        require!(
            self,
            value >= 0.0 && value.is_finite(),
            "{name} is {value}, expected a finite number, 0 or more"
        );
        Ok(())
    }

    pub fn fraction(self, name: &str, value: f64) -> Result<()> {
        require!(
            self,
            (0.0..=1.0).contains(&value),
            "{name} is {value}, expected a number from 0 to 1"
        );
        Ok(())
    }
}
