//! One run of a program, as each back end gets it.

use candle_core::{DType, Device, Result, Tensor};

use super::graph::Op;
use super::program::Program;
use super::space::{Destination, Space};
use crate::primitives::{converted, update};

pub(super) struct Launch<'a> {
    pub program: &'a Program,
    pub space: &'a Space,
    /// One for each of the program's sources.
    pub sources: Vec<Source>,
    /// One for each of its results.
    pub targets: Vec<Target>,
    pub settings: &'a [f64],
    /// The type that it computes in.
    pub dtype: DType,
    pub device: &'a Device,
}

pub(super) struct Source {
    pub tensor: Tensor,
    /// Its shape in the axes of the space.
    pub view: Vec<usize>,
    /// Whether nothing else refers to its storage, so that a result may take that over.
    pub is_own: bool,
}

/// A result is summed over the axes that its view lacks.
#[derive(Clone)]
pub(super) struct Target {
    pub dims: Vec<usize>,
    pub view: Vec<usize>,
    pub dtype: DType,
}

impl Launch<'_> {
    pub fn views(&self) -> Vec<&[usize]> {
        self.targets.iter().map(|target| &target.view[..]).collect()
    }

    /// The value of a step that is the same for all elements.
    pub fn number(&self, op: Op) -> Option<f64> {
        match op {
            Op::Constant(bits) => Some(f64::from_bits(bits)),
            Op::Setting(position) => Some(self.settings[position]),
            Op::RowLength => Some(self.space.row_len() as f64),
            _ => None,
        }
    }

    /// The dtype in which a kernel writes a result. One that is summed is rounded only afterwards.
    pub fn written_dtype(&self, target: &Target, destination: &Destination) -> DType {
        if destination.adds || destination.dims != target.view { self.dtype } else { target.dtype }
    }
}

impl Target {
    /// The result, from what a kernel wrote.
    pub fn finish(&self, written: &Tensor) -> Result<Tensor> {
        if written.elem_count() == 0 {
            return self.zeros(written.device());
        }
        let sums = match self.view.iter().all(|&len| len == 1) && written.elem_count() > 1 {
            true => update::sum(written)?,
            false => update::sum_to(written, &self.view, true)?,
        };
        converted(&sums, self.dtype)?.reshape(&self.dims[..])
    }

    pub fn zeros(&self, device: &Device) -> Result<Tensor> {
        crate::primitives::zeros(&self.dims, self.dtype, device)
    }
}
