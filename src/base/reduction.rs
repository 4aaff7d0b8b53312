//! How the terms of a loss become its result.

use candle_core::{Result, Shape, Tensor};

/// How a loss combines its terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// One value per element, or per row for the losses over classes.
    None,
    /// The mean of the terms, as a scalar.
    #[default]
    Mean,
    /// The sum of the terms, as a scalar.
    Sum,
}

impl Reduction {
    pub(crate) fn output_shape(self, terms: &[usize]) -> Shape {
        if self == Self::None { terms.into() } else { ().into() }
    }

    /// What each term is multiplied by, when the terms weigh `weight` in all.
    pub(crate) fn scale(self, weight: f64) -> f64 {
        match self {
            Self::Mean if weight == 0.0 => 0.0,
            Self::Mean => 1.0 / weight,
            Self::None | Self::Sum => 1.0,
        }
    }

    pub(crate) fn compose(self, terms: Tensor, weight: f64) -> Result<Tensor> {
        if self == Self::None { Ok(terms) } else { terms.sum_all()? * self.scale(weight) }
    }
}
