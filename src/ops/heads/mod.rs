//! Splitting into heads, merging them, and moving the channels. Each sees its input in rank four, and
//! exchanges the middle axes:
//!
//! ```text
//! y[b, j, i, :] = x[b, i, j, :]        dx[b, i, j, :] = dy[b, j, i, :]
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Shape, Tensor};

use crate::autograd::{self, Operator};
use crate::base::{Check, Fibers, Operand, require};
use crate::cpu::Walk;

struct Exchange {
    name: &'static str,
    x: Operand,
    /// The shape in which x is seen.
    axes: [usize; 4],
    output: Shape,
}

pub(crate) fn split_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let check = Check("split_heads");
    check.float("input", x)?;
    require!(
        check,
        x.rank() == 3,
        "input has shape {:?}, expected [batch, time, features]",
        x.dims()
    );
    let (batch, time, features) = x.dims3()?;
    require!(
        check,
        heads > 0 && features.is_multiple_of(heads),
        "heads is {heads}, expected a divisor of the {features} features"
    );
    let (axes, output) =
        ([batch, time, heads, features / heads], [batch, heads, time, features / heads]);
    check.size("the output", &output)?;
    autograd::apply(Exchange {
        name: check.0,
        x: Operand::new(x),
        axes,
        output: Shape::from(&output),
    })
}

pub(crate) fn merge_heads(x: &Tensor) -> Result<Tensor> {
    let check = Check("merge_heads");
    check.float("input", x)?;
    require!(
        check,
        x.rank() == 4,
        "input has shape {:?}, expected [batch, heads, time, dim]",
        x.dims()
    );
    let (batch, heads, time, dim) = x.dims4()?;
    let (axes, output) = ([batch, heads, time, dim], (batch, time, heads * dim).into());
    autograd::apply(Exchange { name: check.0, x: Operand::new(x), axes, output })
}

pub(crate) fn channels_last(x: &Tensor) -> Result<Tensor> {
    transposed(Check("channels_last"), x, 2)
}

pub(crate) fn channels_first(x: &Tensor) -> Result<Tensor> {
    transposed(Check("channels_first"), x, x.rank().saturating_sub(1))
}

/// Within each sample, moves the dimensions from `split` on to the front.
fn transposed(check: Check, x: &Tensor, split: usize) -> Result<Tensor> {
    check.float("input", x)?;
    check.min_rank("input", x, 2)?;
    let (batch, front, back) = (x.dims()[0], &x.dims()[1..split], &x.dims()[split..]);
    let axes = [batch, front.iter().product(), back.iter().product(), 1];
    let output = [&[batch], back, front].concat().into();
    autograd::apply(Exchange { name: check.0, x: Operand::new(x), axes, output })
}

impl Exchange {
    /// The shape in which y is seen.
    fn exchanged_axes(&self) -> [usize; 4] {
        let [batch, first, second, dim] = self.axes;
        [batch, second, first, dim]
    }
}

impl Operator for Exchange {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.forget();
    }

    fn output_shape(&self) -> Shape {
        self.output.clone()
    }

    fn working_memory(&self) -> usize {
        let rows = Fibers::rows(self.x.elem_count() / self.axes[3], self.axes[3]);
        2 * Walk::new(rows).copy_memory(self.x.dtype())
    }

    fn compose(&self) -> Result<Tensor> {
        self.x.reshape(&self.axes)?.transpose(1, 2)?.reshape(&self.output)
    }
}
