//! Fits a grid of position embeddings to another size of image.

use candle::{Module, Result, Tensor};
use candle_nn::{Linear, Precision, with_precision};

use super::wide;

/// `table` is `[1, tokens + side², width]`: some tokens, and then a square of patches, which is resized.
pub fn fitted_positions(
    table: &Tensor,
    tokens: usize,
    [rows, columns]: [usize; 2],
) -> Result<Tensor> {
    let (_, len, width) = table.dims3()?;
    let side = (len - tokens).isqrt();
    if [rows, columns] == [side, side] {
        return Ok(table.clone());
    }
    let grid = table.narrow(1, tokens, len - tokens)?.t()?.reshape((1, width, side, side))?;
    let patches = bicubic(&grid, rows, columns)?.flatten_from(2)?.t()?;
    match tokens {
        0 => patches.contiguous(),
        _ => Tensor::cat(&[table.narrow(1, 0, tokens)?, patches], 1),
    }
}

/// PyTorch's bicubic `interpolate` of `[batch, channels, rows, columns]`, without `align_corners`.
pub fn bicubic(grid: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    let wide_grid = grid.to_dtype(wide(grid.dtype()))?;
    let resized = with_precision(Precision::Full, || {
        resize_rows(&resize_rows(&wide_grid, width)?.t()?, height)?.t()
    })?;
    resized.to_dtype(grid.dtype())
}

/// Each output is a weighted sum of four inputs, so a matmul does it and has the backward.
fn resize_rows(x: &Tensor, outputs: usize) -> Result<Tensor> {
    let inputs = x.dim(candle::D::Minus1)?;
    let mut weights = vec![0.0; outputs * inputs];
    for (output, row) in weights.chunks_mut(inputs.max(1)).enumerate() {
        let centre = (output as f64 + 0.5) * inputs as f64 / outputs as f64 - 0.5;
        for offset in -1..=2 {
            let input = centre.floor() + f64::from(offset);
            row[input.clamp(0.0, inputs as f64 - 1.0) as usize] += keys((input - centre).abs());
        }
    }
    let weights = Tensor::from_vec(weights, (outputs, inputs), &candle::Device::Cpu)?;
    Linear::new(weights.to_dtype(x.dtype())?.to_device(x.device())?, None).forward(x)
}

/// Keys' cubic kernel, with PyTorch's parameter.
fn keys(distance: f64) -> f64 {
    const A: f64 = -0.75;
    match distance <= 1.0 {
        true => (A + 2.0) * distance.powi(3) - (A + 3.0) * distance.powi(2) + 1.0,
        false => A * (distance.powi(3) - 5.0 * distance.powi(2) + 8.0 * distance - 4.0),
    }
}
