//! Images of another size than a model's table of positions.

use candle::{D, Device, Module, Result, Tensor, bail};
use candle_nn::{Linear, Precision, with_precision};

use super::wide;

pub fn require_side(model: &str, images: &Tensor, side: usize) -> Result<()> {
    let (_, _, height, width) = images.dims4()?;
    if (height, width) != (side, side) {
        bail!("{model}: the images are {height} by {width}, expected {side} by {side}")
    }
    Ok(())
}

/// PyTorch's bicubic `interpolate` with `antialias`. Its kernel and its edges differ from those of
/// [`bicubic`](super::bicubic), even where the grid grows.
pub fn antialiased_bicubic(grid: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    let wide_grid = grid.to_dtype(wide(grid.dtype()))?;
    let resized = with_precision(Precision::Full, || {
        resize_rows(&resize_rows(&wide_grid, width)?.t()?, height)?.t()
    })?;
    resized.to_dtype(grid.dtype())
}

/// The kernel widens by as much as a row shrinks, and the weights that lie inside the row sum to 1.
fn resize_rows(x: &Tensor, outputs: usize) -> Result<Tensor> {
    let inputs = x.dim(D::Minus1)?;
    let step = inputs as f64 / outputs as f64;
    let weights = (0..outputs).flat_map(|output| {
        let centre = (output as f64 + 0.5) * step - 0.5;
        let weight = move |input: usize| catmull_rom((input as f64 - centre).abs() / step.max(1.0));
        let total: f64 = (0..inputs).map(weight).sum();
        (0..inputs).map(move |input| weight(input) / total)
    });
    let weights = Tensor::from_iter(weights, &Device::Cpu)?.reshape((outputs, inputs))?;
    Linear::new(weights.to_dtype(x.dtype())?.to_device(x.device())?, None).forward(x)
}

fn catmull_rom(distance: f64) -> f64 {
    match distance {
        ..1.0 => 1.5 * distance.powi(3) - 2.5 * distance.powi(2) + 1.0,
        ..2.0 => -0.5 * distance.powi(3) + 2.5 * distance.powi(2) - 4.0 * distance + 2.0,
        _ => 0.0,
    }
}
