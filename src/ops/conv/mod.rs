//! Convolutions along one or two axes, plain or transposed. All are made of three products of images
//! u, features v and a weight w. With p the position under tap k of the window at q:
//!
//! ```text
//! gather:  v[f, q] = Σ w[f, c, k] u[c, p]  over c and k
//! spread:  u[c, p] = Σ w[f, c, k] v[f, q]  over f, and the q and k that meet at p
//! pair:    w[f, c, k] = Σ v[f, q] u[c, p]  over q and the batch
//! ```
//!
//! A plain convolution gathers, and its dx is dy spread. A transposed one spreads, and its dx is dy
//! gathered. In both, dw pairs x with dy, and db sums dy.

mod compose;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod geometry;

use candle_core::{Result, Shape, Tensor};
pub use geometry::Convolution;
use geometry::Geometry;

use crate::autograd::{self, Operator};
use crate::base::{Check, Operand, require};

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Gather,
    Spread,
}

impl Direction {
    fn reversed(self) -> Self {
        if self == Self::Gather { Self::Spread } else { Self::Gather }
    }
}

impl Geometry {
    fn target_dims(&self, direction: Direction) -> [usize; 4] {
        if direction == Direction::Gather { self.feature_dims() } else { self.image_dims() }
    }
}

struct Conv {
    name: &'static str,
    direction: Direction,
    geometry: Geometry,
    x: Operand,
    weight: Operand,
    bias: Option<Operand>,
}

impl Convolution {
    /// Convolves `[batch, in, length]` with a weight of `[out, in / groups, kernel]`.
    pub fn conv1d(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.apply(Check("conv1d"), Direction::Gather, 3, [x, weight], bias)
    }

    /// Convolves `[batch, in, height, width]` with a weight of `[out, in / groups, rows, columns]`.
    pub fn conv2d(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        self.apply(Check("conv2d"), Direction::Gather, 4, [x, weight], bias)
    }

    /// The transpose of [`conv1d`](Self::conv1d), with a weight of `[in, out / groups, kernel]`.
    pub fn conv_transpose1d(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.apply(Check("conv_transpose1d"), Direction::Spread, 3, [x, weight], bias)
    }

    /// The transpose of [`conv2d`](Self::conv2d), with a weight of `[in, out / groups, rows, columns]`.
    pub fn conv_transpose2d(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.apply(Check("conv_transpose2d"), Direction::Spread, 4, [x, weight], bias)
    }

    fn apply(
        self,
        check: Check,
        direction: Direction,
        rank: usize,
        [x, weight]: [&Tensor; 2],
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        check.float("input", x)?;
        check.batch_of_planes(x, rank)?;
        check.parameter("weight", weight, x)?;
        require!(
            check,
            weight.rank() == rank,
            "weight has shape {:?}, expected rank {rank}",
            weight.dims()
        );
        let geometry =
            Geometry::new(check, self, direction == Direction::Spread, x.dims(), weight.dims())?;
        let dims = geometry.target_dims(direction);
        check.size("the output", &dims)?;
        let per_channel = |bias: &Tensor| -> Result<Operand> {
            check.parameter("bias", bias, x)?;
            // As in candle-nn, one value may serve all channels.
            if bias.dims() == [1] && dims[1] > 1 {
                return Ok(Operand::new(&bias.broadcast_as(dims[1])?));
            }
            check.shape("bias", bias, &dims[1..2])?;
            Ok(Operand::new(bias))
        };
        autograd::apply(Conv {
            name: check.0,
            direction,
            geometry,
            x: Operand::new(x),
            weight: Operand::new(weight),
            bias: bias.map(per_channel).transpose()?,
        })
    }
}

impl Conv {
    /// Which of x and dy are the images, and which the features.
    fn images_and_features<T>(&self, x: T, dy: T) -> [T; 2] {
        if self.direction == Direction::Gather { [x, dy] } else { [dy, x] }
    }
}

impl Operator for Conv {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        [&self.x, &self.weight].into_iter().chain(&self.bias).collect()
    }

    fn save(&mut self, _: &Tensor) {
        self.x.save_if(self.weight.is_wanted());
        self.weight.save_if(self.x.is_wanted());
        self.bias.iter_mut().for_each(Operand::forget);
    }

    fn output_shape(&self) -> Shape {
        match self.geometry.target_dims(self.direction) {
            [batch, channels, _, length] if self.x.rank() == 3 => (batch, channels, length).into(),
            dims => dims.to_vec().into(),
        }
    }

    fn working_memory(&self) -> usize {
        cpu::working_memory(self)
    }

    fn compose(&self) -> Result<Tensor> {
        self.by_products()
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        self.by_candle()
    }
}
