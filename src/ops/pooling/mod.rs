//! Selection pooling: each window passes on its position with the highest score.
//!
//! Forward saves each winner's place in its window. Backward adds each output's gradient there.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Device, Result, Shape, Tensor};

use crate::autograd::{self, Operator};
use crate::base::{Axis, Check, Operand, Window};
use crate::cpu::pool;
use crate::primitives::{to_host, widened};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Score {
    /// x
    Value,
    /// -|x - target|
    Closeness(f64),
    /// -Σ x over the channels, added in their order. All channels share the winner.
    LowChannelSum,
}

struct Selection {
    name: &'static str,
    x: Operand,
    score: Score,
    batch: usize,
    channels: usize,
    rows: Axis,
    columns: Axis,
}

pub(crate) fn select(x: &Tensor, window: Window, score: Score) -> Result<Tensor> {
    let check = Check(match score {
        Score::Value => "max_pool2d",
        Score::Closeness(_) => "closest_to_target_pool2d",
        Score::LowChannelSum => "min_channel_energy_conv2d",
    });
    check.float("input", x)?;
    check.batch_of_planes(x, 4)?;
    if let Score::Closeness(target) = score {
        check.finite("target", target)?;
    }
    let (batch, channels, height, width) = x.dims4()?;
    let [rows, columns] = window.axes(check, height, width)?;
    check.size("the output", &[batch, channels, rows.outputs, columns.outputs])?;
    autograd::apply(Selection {
        name: check.0,
        x: Operand::new(x),
        score,
        batch,
        channels,
        rows,
        columns,
    })
}

impl Selection {
    fn input_plane(&self) -> usize {
        self.rows.size * self.columns.size
    }

    fn output_plane(&self) -> usize {
        self.rows.outputs * self.columns.outputs
    }

    /// How many consecutive planes have the same winners.
    fn sharing(&self) -> usize {
        if self.score == Score::LowChannelSum { self.channels } else { 1 }
    }

    fn has_byte_winners(&self) -> bool {
        self.rows.kernel * self.columns.kernel <= 256
    }
}

impl Operator for Selection {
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
        (self.batch, self.channels, self.rows.outputs, self.columns.outputs).into()
    }

    fn working_memory(&self) -> usize {
        let (rows, columns, planes) =
            (self.rows, self.columns, self.batch * self.channels / self.sharing());
        let winners = planes * self.output_plane() * if self.has_byte_winners() { 1 } else { 4 };
        let tables = 16 * (rows.outputs + columns.outputs)
            + 8 * rows.kernel * columns.kernel
            + 96 * columns.kernel;
        // A thread holds a few copies of up to four planes.
        let copies = (3 * self.sharing().min(4) + 2) * self.input_plane().max(self.output_plane());
        winners
            + tables
            + pool::threads_for(planes, 4 * self.x.elem_count()) * copies * self.x.wide_size()
    }

    /// The winners are found on the host. Candle cannot backpropagate through this as a `gather`.
    fn compose(&self) -> Result<Tensor> {
        let x = widened(&self.x)?.reshape(((), self.input_plane()))?.contiguous()?;
        let host = x.detach().to_device(&Device::Cpu)?;
        let scores = match self.score {
            Score::Value => host,
            Score::Closeness(target) => (host - target)?.abs()?.neg()?,
            Score::LowChannelSum => host.reshape((self.batch, self.channels, ()))?.sum(1)?.neg()?,
        };
        let mut winners = Vec::new();
        for plane in to_host(&scores)?.chunks(self.input_plane()) {
            let best = (0..self.output_plane()).map(|output| {
                let (y, x) = (output / self.columns.outputs, output % self.columns.outputs);
                let starts =
                    self.rows.taps(y).map(|tap| self.rows.position(y, tap) * self.columns.size);
                let window = starts.flat_map(|start| {
                    self.columns.taps(x).map(move |tap| start + self.columns.position(x, tap))
                });
                let beats = |new: f64, old: f64| new > old || new.is_nan() && !old.is_nan();
                window
                    .reduce(|best, next| if beats(plane[next], plane[best]) { next } else { best })
                    .unwrap_or(0) as i64
            });
            let best: Vec<i64> = best.collect();
            for _ in 0..self.sharing() {
                let start = (winners.len() / self.output_plane() * self.input_plane()) as i64;
                winners.extend(best.iter().map(|position| start + position));
            }
        }
        x.flatten_all()?
            .index_select(&Tensor::new(winners, x.device())?, 0)?
            .reshape(self.output_shape())?
            .to_dtype(self.x.dtype())
    }
}
