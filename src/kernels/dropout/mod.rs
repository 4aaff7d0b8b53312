//! Dropout. With the random word u of each position, which backward makes again:
//!
//! ```text
//! m = 0 if u < p 2³², else 1 / (1 - p)        y = x m        dx = dy m
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use crate::base::random::{self, RngState};
use crate::base::{Check, Operand, is_real, require};
use crate::cpu::allocate;
use crate::op::{self, Operator};
use crate::primitives::widened;

const CHECK: Check = Check("dropout");

struct Dropout {
    x: Operand,
    share: f64,
    draw: RngState,
}

pub(crate) fn dropout(x: &Tensor, drop_p: f32) -> Result<Tensor> {
    require!(
        CHECK,
        (0.0..1.0).contains(&drop_p),
        "drop_p is {drop_p}, expected 0 or more, and less than 1"
    );
    CHECK.size("input", x.dims())?;
    if drop_p == 0.0 || x.elem_count() == 0 {
        return Ok(op::as_recorded(x));
    }
    let draw = random::stream_for(x.device());
    let op = Dropout { x: Operand::new(x), share: drop_p.into(), draw };
    // candle-nn's dropout takes every dtype.
    let y = if is_real(x.dtype()) { op::apply(op)? } else { op::as_recorded(&op.compose()?) };
    random::set_rng_state(draw.next());
    Ok(y)
}

impl Dropout {
    /// A position is dropped if its word is below this.
    fn threshold(&self) -> u32 {
        (self.share * 2f64.powi(32)).round() as u32
    }

    fn scale(&self) -> f64 {
        1.0 / (1.0 - self.share)
    }
}

impl Operator for Dropout {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.forget();
    }

    fn compose(&self) -> Result<Tensor> {
        let (len, threshold) = (self.x.elem_count(), self.threshold());
        let (words, mut kept) = ((0..).flat_map(|group| self.draw.words(group)), allocate(len)?);
        kept.extend(words.take(len).map(|word| u8::from(word >= threshold)));
        // A factor rounded to a half type would bias every value the same way.
        let x = widened(&self.x)?;
        let kept = Tensor::from_vec(kept, x.shape(), x.device())?.to_dtype(x.dtype())?;
        (x * (kept * self.scale())?)?.to_dtype(self.x.dtype())
    }
}
