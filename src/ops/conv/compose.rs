//! Convolutions in Candle's own calls.

use candle_core::{Result, Tensor};

use super::{Conv, Direction, Geometry};
use crate::autograd::Operator;
use crate::base::Axis;
use crate::cpu::allocate;
use crate::primitives::widened;

impl Conv {
    /// Without Candle's convolutions, whose rules call this op.
    pub(super) fn by_products(&self) -> Result<Tensor> {
        let Geometry { batch, groups, image_channels, feature_channels, .. } = self.geometry;
        let (x, plane) = (widened(&self.x)?, self.geometry.image_plane());
        let patch = image_channels * self.geometry.taps();
        let weight = widened(&self.weight)?.reshape((groups, feature_channels, patch))?;
        let positions = Tensor::new(self.geometry.positions()?, x.device())?;
        let planes = batch * groups * image_channels;
        let y = match self.direction {
            Direction::Gather => {
                let padded = x.reshape((planes, plane))?.pad_with_zeros(1, 0, 1)?.contiguous()?;
                let patches = padded.index_select(&positions, 1)?;
                weight.broadcast_matmul(&patches.reshape((batch, groups, patch, ()))?)?
            }
            Direction::Spread => {
                let features = x.reshape((batch, groups, feature_channels, ()))?;
                let patches = weight.t()?.broadcast_matmul(&features)?.reshape((planes, ()))?;
                let zeros = Tensor::zeros((planes, plane + 1), x.dtype(), x.device())?;
                zeros.index_add(&positions, &patches, 1)?.narrow(1, 0, plane)?
            }
        };
        let bias = self.bias.as_deref().map(widened).transpose()?;
        self.with_bias(y, bias.as_ref())?.to_dtype(self.x.dtype())
    }

    /// Candle's forward, which takes only the same settings for both axes.
    pub(super) fn by_candle(&self) -> Result<Option<Tensor>> {
        let Geometry { batch, groups, rows, columns, .. } = self.geometry;
        let (padding, stride, dilation) = (columns.padding, columns.stride, columns.dilation);
        let is_even = (rows.padding, rows.stride, rows.dilation) == (padding, stride, dilation);
        let extra = |axis: Axis| {
            axis.size + 2 * padding - (axis.outputs - 1) * stride - (axis.kernel - 1) * dilation - 1
        };
        let (x, weight) = (self.x.contiguous()?, self.weight.contiguous()?);
        let y = match (self.direction, x.rank()) {
            (Direction::Gather, 3) => x.conv1d(&weight, padding, stride, dilation, groups)?,
            (Direction::Gather, _) if is_even => {
                x.conv2d(&weight, padding, stride, dilation, groups)?
            }
            // On the CPU, Candle mixes up the samples.
            (Direction::Spread, 3) if batch == 1 || !x.device().is_cpu() => {
                x.conv_transpose1d(&weight, padding, extra(columns), stride, dilation, groups)?
            }
            (Direction::Spread, 4) if is_even && groups == 1 && extra(rows) == extra(columns) => {
                x.conv_transpose2d(&weight, padding, extra(columns), stride, dilation)?
            }
            _ => return Ok(None),
        };
        self.with_bias(y, self.bias.as_deref()).map(Some)
    }

    fn with_bias(&self, y: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let [batch, channels, ..] = self.geometry.target_dims(self.direction);
        let mut y = y.reshape((batch, channels, ()))?;
        if let Some(bias) = bias {
            y = y.broadcast_add(&bias.reshape((channels, 1))?)?;
        }
        y.reshape(self.output_shape())
    }
}

impl Geometry {
    /// For each tap and window, the position in a plane of the images. Padding lies just past its end.
    fn positions(&self) -> Result<Vec<i64>> {
        let (rows, columns) = (self.rows, self.columns);
        let mut positions = allocate(self.taps().saturating_mul(self.feature_plane()))?;
        for tap in 0..self.taps() {
            for window in 0..self.feature_plane() {
                let y = rows.position(window / columns.outputs, tap / columns.kernel);
                let x = columns.position(window % columns.outputs, tap % columns.kernel);
                let is_inside = y < rows.size && x < columns.size;
                positions
                    .push(if is_inside { y * columns.size + x } else { self.image_plane() } as i64);
            }
        }
        Ok(positions)
    }
}
