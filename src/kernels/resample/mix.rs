//! What resampling does along one axis: each output is a weighted sum of a few inputs.

use candle_core::Result;

use crate::base::Axis;
use crate::cpu::allocate;

/// How the outputs along an axis come from its inputs.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Window(Axis),
    Adaptive,
    Nearest,
    Linear { align_corners: bool },
}

#[derive(Clone, Copy)]
pub(super) struct Scale {
    pub rule: Rule,
    pub inputs: usize,
    pub outputs: usize,
}

impl Scale {
    pub fn unchanged(len: usize) -> Self {
        Self { rule: Rule::Nearest, inputs: len, outputs: len }
    }

    /// A bound on the terms of all outputs.
    pub fn terms(self) -> usize {
        match self.rule {
            Rule::Window(axis) => self.outputs.saturating_mul(axis.kernel.min(axis.size)),
            Rule::Adaptive => self.inputs + self.outputs,
            Rule::Nearest => self.outputs,
            Rule::Linear { .. } => 2 * self.outputs,
        }
    }

    pub fn mix(self) -> Result<Mix> {
        let mut mix = Mix { starts: allocate(self.outputs + 1)?, terms: allocate(self.terms())? };
        mix.starts.push(0);
        for output in 0..self.outputs {
            self.push_terms(output, &mut mix.terms);
            mix.starts.push(mix.terms.len());
        }
        Ok(mix)
    }

    fn push_terms(self, output: usize, terms: &mut Vec<(usize, f64)>) {
        let Self { rule, inputs, outputs } = self;
        match rule {
            Rule::Window(axis) => {
                // Padding counts, but not what a last window in ceil mode has beyond it.
                let padded = Axis { size: axis.size + 2 * axis.padding, padding: 0, ..axis };
                let weight = 1.0 / padded.taps(output).len() as f64;
                terms.extend(axis.taps(output).map(|tap| (axis.position(output, tap), weight)));
            }
            Rule::Adaptive => {
                let [start, end] = [output, output + 1].map(|edge| edge as u128 * inputs as u128);
                let window =
                    (start / outputs as u128) as usize..end.div_ceil(outputs as u128) as usize;
                let weight = 1.0 / window.len() as f64;
                terms.extend(window.map(|input| (input, weight)));
            }
            // PyTorch finds the input in f32, which now and then is the one before the exact answer.
            Rule::Nearest if inputs.max(outputs) <= 1 << f32::MANTISSA_DIGITS => {
                let input = output as f32 * (inputs as f32 / outputs as f32);
                terms.push(((input as usize).min(inputs - 1), 1.0));
            }
            Rule::Nearest => {
                terms.push(((output as u128 * inputs as u128 / outputs as u128) as usize, 1.0));
            }
            Rule::Linear { align_corners } => {
                let place = match align_corners {
                    true => output as f64 * ((inputs - 1) as f64 / (outputs - 1).max(1) as f64),
                    false => (output as f64 + 0.5) * (inputs as f64 / outputs as f64) - 0.5,
                };
                let place = place.clamp(0.0, (inputs - 1) as f64);
                terms.push((place as usize, 1.0 - place.fract()));
                if place.fract() > 0.0 {
                    terms.push((place as usize + 1, place.fract()));
                }
            }
        }
    }
}

/// A sparse matrix with a row for each output.
pub(super) struct Mix {
    /// The terms of output i lie between `starts[i]` and `starts[i + 1]`.
    pub starts: Vec<usize>,
    /// An input and its weight. Those of one output are in order.
    pub terms: Vec<(usize, f64)>,
}

impl Mix {
    pub fn outputs(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub fn of(&self, output: usize) -> &[(usize, f64)] {
        &self.terms[self.starts[output]..self.starts[output + 1]]
    }

    /// The mix that takes gradients back to so many inputs, by a counting sort.
    pub fn transposed(&self, inputs: usize) -> Result<Self> {
        let (mut starts, mut terms) = (allocate(inputs + 1)?, allocate(self.terms.len())?);
        starts.resize(inputs + 1, 0);
        terms.resize(self.terms.len(), (0, 0.0));
        self.terms.iter().for_each(|&(input, _)| starts[input] += 1);
        for input in 0..inputs {
            starts[input + 1] += starts[input];
        }
        for output in (0..self.outputs()).rev() {
            for &(input, weight) in self.of(output) {
                starts[input] -= 1;
                terms[starts[input]] = (output, weight);
            }
        }
        Ok(Self { starts, terms })
    }
}
