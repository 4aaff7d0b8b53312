//! Average pooling and resizing. Each treats the two axes apart, so with a sparse matrix for each:
//!
//! ```text
//! y = R x Cᵀ        dx = Rᵀ dy C
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod mix;

use candle_core::{Result, Shape, Tensor};
use mix::{Mix, Rule, Scale};

use crate::autograd::{self, Operator};
use crate::base::{Check, Operand, Window, require};
use crate::primitives::{converted, widened};

struct Resample {
    name: &'static str,
    x: Operand,
    /// Of the rows, and of the columns. An input of rank 3 has one row.
    scales: [Scale; 2],
}

pub(crate) fn average(x: &Tensor, window: Window) -> Result<Tensor> {
    let check = Check("avg_pool2d");
    check.float("input", x)?;
    check.batch_of_planes(x, 4)?;
    let axes = window.axes(check, x.dims()[2], x.dims()[3])?;
    let scale = |axis| Scale { rule: Rule::Window(axis), inputs: axis.size, outputs: axis.outputs };
    resample(check, x, axes.map(scale))
}

pub(crate) fn adaptive_average(x: &Tensor, size: [usize; 2]) -> Result<Tensor> {
    resize(Check("adaptive_avg_pool2d"), x, Rule::Adaptive, &size)
}

/// `size` has one length or two.
pub(crate) fn nearest(x: &Tensor, size: &[usize]) -> Result<Tensor> {
    let check = Check(if size.len() == 1 { "upsample_nearest1d" } else { "upsample_nearest2d" });
    resize(check, x, Rule::Nearest, size)
}

pub(crate) fn bilinear(x: &Tensor, size: [usize; 2], align_corners: bool) -> Result<Tensor> {
    resize(Check("upsample_bilinear2d"), x, Rule::Linear { align_corners }, &size)
}

fn resize(check: Check, x: &Tensor, rule: Rule, size: &[usize]) -> Result<Tensor> {
    check.float("input", x)?;
    check.batch_of_planes(x, 2 + size.len())?;
    require!(check, !size.contains(&0), "the size is {size:?}, expected 1 or more");
    require!(
        check,
        !x.dims()[2..].contains(&0),
        "input has shape {:?}, expected spatial dimensions that are not empty",
        x.dims()
    );
    let scale = |axis: usize| Scale { rule, inputs: x.dims()[2 + axis], outputs: size[axis] };
    resample(
        check,
        x,
        if size.len() == 1 { [Scale::unchanged(1), scale(0)] } else { [scale(0), scale(1)] },
    )
}

fn resample(check: Check, x: &Tensor, scales @ [rows, columns]: [Scale; 2]) -> Result<Tensor> {
    check.size("the output", &[x.dims()[0], x.dims()[1], rows.outputs, columns.outputs])?;
    let apply = |x: &Tensor, scales| {
        autograd::apply(Resample { name: check.0, x: Operand::new(x), scales })
    };
    let planes = rows.inputs * columns.inputs + rows.outputs * columns.outputs;
    let crossed = |a: Scale, b: Scale| a.outputs.saturating_mul(b.inputs) > 16 * planes;
    // Where one axis grows as the other shrinks, a single step would cost far more than both planes.
    let steps = if crossed(rows, columns) {
        [[Scale::unchanged(rows.inputs), columns], [rows, Scale::unchanged(columns.outputs)]]
    } else if crossed(columns, rows) {
        [[rows, Scale::unchanged(columns.inputs)], [Scale::unchanged(rows.outputs), columns]]
    } else {
        return apply(x, scales);
    };
    converted(&steps.into_iter().try_fold(widened(x)?, |x, scales| apply(&x, scales))?, x.dtype())
}

impl Resample {
    fn planes(&self) -> usize {
        self.x.dims()[0] * self.x.dims()[1]
    }

    fn mixes(&self) -> Result<[Mix; 2]> {
        Ok([self.scales[0].mix()?, self.scales[1].mix()?])
    }

    fn transposed_mixes(&self) -> Result<[Mix; 2]> {
        Ok([self.scales[0].transposed_mix()?, self.scales[1].transposed_mix()?])
    }
}

impl Operator for Resample {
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
        let size = self.scales.map(|scale| scale.outputs);
        Shape::from(&self.x.dims()[..2]).extend(&size[4 - self.x.rank()..])
    }

    fn working_memory(&self) -> usize {
        cpu::working_memory(self)
    }

    fn compose(&self) -> Result<Tensor> {
        let [rows, columns] = self.scales;
        let mut x = widened(&self.x)?.reshape((self.planes(), rows.inputs, columns.inputs))?;
        for (dim, mix) in [1, 2].into_iter().zip(self.mixes()?) {
            let (mut inputs, mut outputs, mut weights) = (Vec::new(), Vec::new(), Vec::new());
            for output in 0..mix.outputs() {
                for (input, weight) in mix.of(output) {
                    inputs.push(input as i64);
                    outputs.push(output as i64);
                    weights.push(weight);
                }
            }
            let weights = Tensor::new(weights, &candle_core::Device::Cpu)?.to_dtype(x.dtype())?;
            let weights = weights.to_device(x.device())?.unsqueeze(2 - dim)?;
            let picked = x.contiguous()?.index_select(&Tensor::new(inputs, x.device())?, dim)?;
            let mut dims = x.dims().to_vec();
            dims[dim] = mix.outputs();
            x = Tensor::zeros(dims, x.dtype(), x.device())?.index_add(
                &Tensor::new(outputs, x.device())?,
                &picked.broadcast_mul(&weights)?,
                dim,
            )?;
        }
        x.reshape(self.output_shape())?.to_dtype(self.x.dtype())
    }
}
