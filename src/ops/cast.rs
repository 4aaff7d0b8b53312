//! A change of float dtype. Its gradient is the output's, in the input's dtype.

use candle_core::{DType, Result, Storage, Tensor};

use crate::autograd::{self, Gradient, Gradients, Kernels, Operator, Upstream};
use crate::base::quantized::require_floats;
use crate::base::{Check, Operand, compute_dtype, is_real, require};
use crate::primitives::cast;

const CHECK: Check = Check("to_dtype");

struct Cast {
    x: Operand,
    dtype: DType,
}

pub(crate) fn to_dtype(x: &Tensor, dtype: DType) -> Result<Tensor> {
    CHECK.float("input", x)?;
    require_floats(x)?;
    require!(CHECK, is_real(dtype), "dtype is {}, expected f16, bf16, f32 or f64", dtype.as_str());
    if dtype == x.dtype() {
        return Ok(autograd::as_recorded(x));
    }
    autograd::apply(Cast { x: Operand::new(x), dtype })
}

/// `x` in its compute type.
pub(crate) fn cast_up(x: &Tensor) -> Result<Tensor> {
    to_dtype(x, compute_dtype(x.dtype()))
}

impl Operator for Cast {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn output_dtype(&self) -> DType {
        self.dtype
    }

    fn save(&mut self, _: &Tensor) {
        self.x.forget();
    }

    fn compose(&self) -> Result<Tensor> {
        self.x.to_dtype(self.dtype)
    }
}

impl Kernels for Cast {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((cast(&self.x, self.dtype)?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Gradients> {
        Ok(vec![Some(Gradient::new(cast(grad, self.x.dtype())?, self.x.shape()))])
    }
}
