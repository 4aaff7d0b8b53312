//! The factor that keeps f16 gradients from underflowing.

/// A power of two, so that scaling rounds nothing.
#[derive(Clone, Copy, Debug)]
pub(super) struct LossScale {
    pub factor: f64,
    /// Steps since the factor last changed.
    pub calm_steps: u64,
}

impl LossScale {
    /// The largest that the gradient of an f16 loss can be.
    pub const START: Self = Self { factor: 32768.0, calm_steps: 0 };
    /// These bounds keep the factor from running off while gradients are all NaN, or all zero.
    pub const RANGE: std::ops::RangeInclusive<f64> = 1.0 / 1024.0..=(1u64 << 32) as f64;
    const GROWTH_INTERVAL: u64 = 2000;

    /// As PyTorch's `GradScaler`: half after an overflow, and twice after a long time without one.
    pub fn after_step(self, overflowed: bool) -> Self {
        let factor = match self.calm_steps + 1 {
            _ if overflowed => self.factor / 2.0,
            Self::GROWTH_INTERVAL.. => self.factor * 2.0,
            calm_steps => return Self { calm_steps, ..self },
        };
        Self { factor: factor.clamp(*Self::RANGE.start(), *Self::RANGE.end()), calm_steps: 0 }
    }
}
