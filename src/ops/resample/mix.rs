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

    pub fn mix(self) -> Result<Mix> {
        let mut mix = Mix {
            sums: allocate(self.outputs)?,
            weights: allocate(2 * self.outputs)?,
            step: if let Rule::Window(axis) = self.rule { axis.dilation } else { 1 },
            weight_step: usize::from(matches!(self.rule, Rule::Linear { .. })),
        };
        for output in 0..self.outputs {
            let first_weight = mix.weights.len();
            let (first, count) = self.terms(output, &mut mix.weights);
            mix.sums.push(Sum { first, count, first_weight });
        }
        Ok(mix)
    }

    /// An output's first input and their number. It pushes the weight of each, or one that they share.
    fn terms(self, output: usize, weights: &mut Vec<f64>) -> (usize, usize) {
        let Self { rule, inputs, outputs } = self;
        let scaled = |place: usize| place as u128 * inputs as u128;
        let floor = || (scaled(output) / outputs as u128) as usize;
        match rule {
            Rule::Window(axis) => {
                // Padding counts, but not what a last window in ceil mode has beyond it.
                let padded = Axis { size: axis.size + 2 * axis.padding, padding: 0, ..axis };
                weights.push(1.0 / padded.taps(output).len() as f64);
                let taps = axis.taps(output);
                (axis.position(output, taps.start), taps.len())
            }
            Rule::Adaptive => {
                let count = scaled(output + 1).div_ceil(outputs as u128) as usize - floor();
                weights.push(1.0 / count as f64);
                (floor(), count)
            }
            Rule::Nearest => {
                weights.push(1.0);
                if inputs.max(outputs) > 1 << f32::MANTISSA_DIGITS {
                    return (floor(), 1);
                }
                // PyTorch finds the input in f32, which now and then is not the exact answer.
                let input = output as f32 * (inputs as f32 / outputs as f32);
                ((input as usize).min(inputs - 1), 1)
            }
            Rule::Linear { align_corners } => {
                let place = match align_corners {
                    true => output as f64 * ((inputs - 1) as f64 / (outputs - 1).max(1) as f64),
                    false => (output as f64 + 0.5) * (inputs as f64 / outputs as f64) - 0.5,
                };
                let place = place.clamp(0.0, (inputs - 1) as f64);
                let (first, beyond) = (place as usize, place - place as usize as f64);
                weights.extend([1.0 - beyond, beyond]);
                (first, if beyond > 0.0 { 2 } else { 1 })
            }
        }
    }

    /// The mix that takes gradients back to the inputs.
    pub fn transposed_mix(self) -> Result<Mix> {
        let (forward, mut sums) = (self.mix()?, allocate(self.inputs)?);
        sums.resize(self.inputs, Sum::default());
        for output in (0..self.outputs).rev() {
            for (input, _) in forward.of(output) {
                sums[input] =
                    Sum { first: output, count: sums[input].count + 1, first_weight: output };
            }
        }
        if forward.weight_step == 0 {
            // Each output has one weight, which stays where it is.
            let step = match self.rule {
                Rule::Window(axis) => axis.tap_period() * axis.dilation / axis.stride,
                _ => 1,
            };
            return Ok(Mix { sums, weights: forward.weights, step, weight_step: step });
        }
        let mut weights = allocate(forward.weights.len())?;
        for (input, sum) in sums.iter_mut().enumerate() {
            sum.first_weight = weights.len();
            let uses = forward.sums[sum.first..][..sum.count].iter();
            weights
                .extend(uses.map(|used| forward.weights[used.first_weight + input - used.first]));
        }
        Ok(Mix { sums, weights, step: 1, weight_step: 1 })
    }
}

/// A sparse matrix with a sum for each output.
pub(super) struct Mix {
    pub sums: Vec<Sum>,
    pub weights: Vec<f64>,
    /// From one term of a sum to the next: in the inputs, and in the weights.
    pub step: usize,
    pub weight_step: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    pub first: usize,
    pub count: usize,
    pub first_weight: usize,
}

impl Mix {
    pub fn outputs(&self) -> usize {
        self.sums.len()
    }

    /// The input and the weight of a sum's term.
    #[inline(always)]
    pub fn term(&self, sum: Sum, term: usize) -> (usize, f64) {
        (sum.first + term * self.step, self.weights[sum.first_weight + term * self.weight_step])
    }

    pub fn of(&self, output: usize) -> impl Iterator<Item = (usize, f64)> {
        let sum = self.sums[output];
        (0..sum.count).map(move |term| self.term(sum, term))
    }
}
