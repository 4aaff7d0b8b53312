//! Notices when a tensor that backward reads has changed since forward.

use candle_core::{Error, Result, Tensor};

use crate::base::{Moment, has_changed_since};
use crate::cpu::Elementwise;

/// `Var::set` leaves no trace, but it replaces every value, so a few show it.
const SAMPLES: usize = 16;

pub(super) struct Seal {
    since: Moment,
    /// One for each tensor.
    digests: Vec<u64>,
}

impl Seal {
    /// For tensors that forward read at this moment.
    pub fn new<'a>(since: Moment, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self { since, digests: tensors.into_iter().map(digest).collect() }
    }

    /// Takes the same tensors, in the same order.
    pub fn require_intact<'a>(
        &self,
        op: &str,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<()> {
        for (tensor, &sealed) in tensors.into_iter().zip(&self.digests) {
            if has_changed_since(self.since, tensor) || digest(tensor) != sealed {
                return Err(changed(op, tensor.dims()));
            }
        }
        Ok(())
    }
}

pub(super) fn changed(op: &str, dims: &[usize]) -> Error {
    Error::msg(format!(
        "{op}: a tensor of shape {dims:?} that backward needs was changed in place after forward, by an optimizer's step, Var::set or VarMap::load, or as a running statistic; expected every backward before the change, or a new forward after it"
    ))
}

/// Mixes the bits of some values. It is 0 on a GPU, where reading them would wait for the device.
fn digest(tensor: &Tensor) -> u64 {
    let Some(values) = Elementwise::of(tensor) else { return 0 };
    let mix =
        |digest: u64, place| (digest.rotate_left(5) ^ values.at(place).to_bits()).wrapping_mul(31);
    spread_over(tensor.elem_count(), SAMPLES).fold(0, mix)
}

/// At most `count` places below `len`, which follow no row or column.
pub(super) fn spread_over(len: usize, count: usize) -> impl Iterator<Item = usize> {
    // 2⁶⁴ over the golden ratio.
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    (0..count.min(len)).map(move |sample| match len <= count {
        true => sample,
        false => ((u128::from(STEP.wrapping_mul(sample as u64)) * len as u128) >> 64) as usize,
    })
}
