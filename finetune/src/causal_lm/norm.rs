//! RMSNorm in its two forms.

use candle_core::{DType, Module, Result, Tensor};
use candle_fused::{Init, RmsNorm, VarBuilder};

use super::Config;

pub(super) struct Norm {
    weight: Tensor,
    eps: f64,
    /// Gemma's scale is 1 + weight.
    adds_one: bool,
}

impl Norm {
    pub fn new(config: &Config, size: usize, vb: VarBuilder) -> Result<Self> {
        let adds_one = config.family.is_gemma();
        let start = Init::Const(if adds_one { 0.0 } else { 1.0 });
        Ok(Self {
            weight: vb.get_with_hints(size, "weight", start)?,
            eps: config.norm_eps,
            adds_one,
        })
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let scale = match (self.adds_one, self.weight.dtype()) {
            (false, _) => self.weight.clone(),
            // A half type would round most of the sum away.
            (true, DType::F16 | DType::BF16) => (self.weight.to_dtype(DType::F32)? + 1.0)?,
            (true, _) => (&self.weight + 1.0)?,
        };
        RmsNorm::new(scale, self.eps).forward(x)
    }
}
