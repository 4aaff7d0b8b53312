//! Compares one input's backpropagated gradient with its finite differences.

use std::collections::BTreeMap;

use candle_core::{DType, Result};

use super::probe::{Movable, Random};
use super::report::{Cause, Element, InputReport, SHOWN};

/// Random directions in a fast check. Each one that disagrees leads to one element.
const DIRECTIONS: usize = 6;

#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    pub step: f64,
    pub relative: f64,
    pub absolute: f64,
    /// Whether the rounding of the output is added to the tolerance.
    pub allows_noise: bool,
}

impl Tolerance {
    /// In f64, DeZero's values. Otherwise a step near the cube root of the dtype's epsilon.
    pub fn of(dtype: DType) -> Self {
        let (step, relative, absolute) = match dtype {
            DType::F32 => (1.0 / 256.0, 2e-3, 2e-4),
            DType::F16 => (1.0 / 16.0, 3e-2, 5e-3),
            DType::BF16 => (1.0 / 8.0, 8e-2, 2e-2),
            _ => (1e-4, 1e-4, 1e-5),
        };
        Self { step, relative, absolute, allows_noise: dtype != DType::F64 }
    }

    fn allowed(self, backprop: f64, noise: f64) -> f64 {
        let noise = if self.allows_noise { 2.0 * noise } else { 0.0 };
        self.absolute + self.relative * backprop.abs() + noise
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Agrees,
    Kink,
    Differs,
}

pub(super) struct Comparison<'a> {
    name: &'a str,
    input: Movable<'a>,
    is_cut: bool,
    backprop: Vec<f64>,
    tolerance: Tolerance,
    elements: BTreeMap<usize, (Element, Verdict)>,
    agreeing_directions: usize,
}

impl<'a> Comparison<'a> {
    pub fn new(
        name: &'a str,
        input: Movable<'a>,
        backprop: Option<Vec<f64>>,
        tolerance: Tolerance,
    ) -> Self {
        let is_cut = backprop.is_none();
        let backprop = backprop.unwrap_or_else(|| vec![0.0; input.var().elem_count()]);
        Self {
            name,
            input,
            is_cut,
            backprop,
            tolerance,
            elements: BTreeMap::new(),
            agreeing_directions: 0,
        }
    }

    pub fn elementwise(mut self) -> Result<InputReport> {
        for index in 0..self.backprop.len() {
            self.examine(index)?;
        }
        self.report()
    }

    pub fn directional(mut self, random: &mut Random) -> Result<InputReport> {
        let count = self.backprop.len();
        if count <= SHOWN {
            return self.elementwise();
        }
        // The gradient of a mean shrinks with size, and must not slip under the tolerance.
        if self.input.var().dtype() == DType::F64 {
            self.tolerance.absolute /= (count as f64).sqrt();
            self.tolerance.allows_noise = true;
        }
        // NaN sorts above every number, so this finds one if there is one.
        let largest =
            (0..count).max_by(|&a, &b| self.backprop[a].abs().total_cmp(&self.backprop[b].abs()));
        self.examine(largest.unwrap_or(0))?;
        let typical =
            (self.backprop.iter().map(|value| value * value).sum::<f64>() / count as f64).sqrt();
        for _ in 0..DIRECTIONS {
            if self.count(Verdict::Differs) > 0 {
                break;
            }
            let unseen = (0..count).filter(|index| !self.elements.contains_key(index));
            let direction: Vec<_> = unseen.map(|index| (index, random.signed())).collect();
            let (gap, noise) = self.gap(&direction)?;
            if gap <= self.tolerance.allowed(typical, noise) {
                self.agreeing_directions += 1;
                // In a narrow dtype the noise of a long direction hides much, so go on.
                if noise < self.tolerance.allowed(typical, 0.0) {
                    continue;
                }
            }
            let mut suspects = &direction[..];
            while suspects.len() > 1 {
                let (left, right) = suspects.split_at(suspects.len() / 2);
                suspects = if self.gap(left)?.0.total_cmp(&self.gap(right)?.0).is_ge() {
                    left
                } else {
                    right
                };
            }
            self.examine(suspects[0].0)?;
        }
        self.report()
    }

    /// The distance between the two directional derivatives, and the noise in it.
    fn gap(&mut self, direction: &[(usize, f64)]) -> Result<(f64, f64)> {
        // A step of fixed length crosses few kinks, but only f64 can take so small a one.
        let spread = if self.input.var().dtype() == DType::F64 {
            (direction.len() as f64).sqrt()
        } else {
            1.0
        };
        let slopes = self.input.along(direction, self.tolerance.step / spread)?;
        let backprop: f64 = direction
            .iter()
            .zip(slopes.taken)
            .map(|(&(index, _), taken)| self.backprop[index] * taken)
            .sum();
        Ok(((slopes.central - backprop).abs(), slopes.noise))
    }

    fn examine(&mut self, index: usize) -> Result<()> {
        if self.elements.contains_key(&index) {
            return Ok(());
        }
        let (step, backprop) = (self.tolerance.step, self.backprop[index]);
        let wide = self.input.along(&[(index, 1.0)], step)?;
        let allowed = self.tolerance.allowed(backprop, wide.noise);
        let error = (wide.central - backprop).abs();
        let mut verdict =
            if error <= allowed && error.is_finite() { Verdict::Agrees } else { Verdict::Differs };
        // Where f is smooth, halving the step halves the bend and barely moves the central slope.
        let noticeable = self.tolerance.allowed(wide.central, 0.0) + 8.0 * wide.noise;
        if wide.bend.abs() > noticeable && backprop.is_finite() {
            let narrow = self.input.along(&[(index, 1.0)], step / 2.0)?;
            let surprise =
                (wide.bend - 2.0 * narrow.bend).abs().max((wide.central - narrow.central).abs());
            if surprise > 0.1 * wide.bend.abs() && surprise > 8.0 * wide.noise {
                verdict = Verdict::Kink;
            }
        }
        let element = Element {
            index: self.coordinates(index),
            numerical: wide.central,
            backprop,
            error,
            allowed,
        };
        self.elements.insert(index, (element, verdict));
        Ok(())
    }

    fn coordinates(&self, mut index: usize) -> Vec<usize> {
        let mut coordinates = self.input.var().dims().to_vec();
        for coordinate in coordinates.iter_mut().rev() {
            (*coordinate, index) = (index % *coordinate, index / *coordinate);
        }
        coordinates
    }

    fn with(&self, verdict: Verdict) -> impl Iterator<Item = &Element> {
        self.elements.values().filter(move |(_, its)| *its == verdict).map(|(element, _)| element)
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.with(verdict).count()
    }

    fn report(mut self) -> Result<InputReport> {
        let fails = self.count(Verdict::Differs) > 0;
        let shown = if fails { self.backprop.len().min(SHOWN) } else { 0 };
        (0..shown).try_for_each(|index| self.examine(index))?;
        let candidates = self.with(if fails { Verdict::Differs } else { Verdict::Agrees });
        Ok(InputReport {
            name: self.name.to_string(),
            shape: self.input.var().dims().to_vec(),
            agreements: self.count(Verdict::Agrees) + self.agreeing_directions,
            failures: self.count(Verdict::Differs),
            kinks: self.with(Verdict::Kink).map(|element| element.index.clone()).collect(),
            worst: candidates.max_by(|a, b| a.error.total_cmp(&b.error)).cloned(),
            cause: fails.then(|| self.cause()),
            numerical: self
                .elements
                .values()
                .take(shown)
                .map(|(element, _)| element.numerical)
                .collect(),
            backprop: self.backprop[..shown].to_vec(),
        })
    }

    fn cause(&self) -> Cause {
        let smooth = || self.with(Verdict::Agrees).chain(self.with(Verdict::Differs));
        let norm: f64 = smooth().map(|element| element.numerical * element.numerical).sum();
        let factor =
            smooth().map(|element| element.numerical * element.backprop).sum::<f64>() / norm;
        let explains = |factor: f64| {
            smooth().all(|element| {
                (element.numerical * factor - element.backprop).abs() <= element.allowed
            })
        };
        if self.backprop.iter().any(|value| !value.is_finite()) {
            Cause::NotFinite
        } else if !norm.is_finite() {
            Cause::OutputNotFinite
        } else if self.is_cut {
            Cause::GraphCut
        } else if self.backprop.iter().all(|&value| value == 0.0) {
            Cause::AllZero
        } else if explains(-1.0) {
            Cause::Sign
        } else if explains(factor) {
            Cause::Factor(factor)
        } else {
            Cause::Unknown
        }
    }
}
