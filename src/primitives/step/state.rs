//! What an optimizer keeps for one variable.

use candle_core::{DType, Result, Tensor};

use crate::base::compute_dtype;
use crate::cpu::GROUP;
use crate::primitives::{home, zeros};

/// Smaller variables, such as norms and biases, would save little and are the most sensitive.
const LEAST_IN_BYTES: usize = 4096;

/// Clones share their storages.
#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    /// The first has signs, and the second has none.
    pub moments: Vec<Moment>,
    /// For a half variable, what rounding took from each value, as i16.
    pub remainders: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub(crate) enum Moment {
    /// In the compute type.
    Wide(Tensor),
    /// A u8 for each value, and an i16 for each group of them.
    Bytes { codes: Tensor, tops: Tensor },
}

impl State {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.moments.iter().flat_map(Moment::parts).flatten().chain(&self.remainders)
    }

    /// This state, with zeros for whatever a step of `var` needs and it lacks.
    pub fn completed(&self, var: &Tensor, moment_count: usize, in_bytes: bool) -> Result<Self> {
        let (mut state, wide) = (self.clone(), compute_dtype(var.dtype()));
        let new = |dims: &[usize], dtype| zeros(dims, dtype, home(var.device()));
        while state.moments.len() < moment_count {
            let fits_bytes = wide == DType::F32 && var.elem_count() >= LEAST_IN_BYTES;
            state.moments.push(match in_bytes && fits_bytes {
                true => Moment::Bytes {
                    codes: new(var.dims(), DType::U8)?,
                    tops: new(&[Moment::group_count(var)], DType::I16)?,
                },
                false => Moment::Wide(new(var.dims(), wide)?),
            });
        }
        if wide != var.dtype() && state.remainders.is_none() {
            state.remainders = Some(new(var.dims(), DType::I16)?);
        }
        Ok(state)
    }
}

impl Moment {
    pub fn group_count(var: &Tensor) -> usize {
        var.elem_count().div_ceil(GROUP)
    }

    /// The values, the codes and the tops, where it has them.
    pub(super) fn parts(&self) -> [Option<&Tensor>; 3] {
        match self {
            Self::Wide(values) => [Some(values), None, None],
            Self::Bytes { codes, tops } => [None, Some(codes), Some(tops)],
        }
    }
}
