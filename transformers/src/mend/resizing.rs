//! Fits a grid of position embeddings to another size of image.

use candle::{Device, Module, Result, Tensor, bail};
use candle_nn::{Linear, Precision, with_precision};

use super::wide;

pub fn require_side(model: &str, images: &Tensor, side: usize) -> Result<()> {
    let (_, _, height, width) = images.dims4()?;
    if (height, width) != (side, side) {
        bail!("{model}: the images are {height} by {width}, expected {side} by {side}")
    }
    Ok(())
}

/// For each pair of positions in a square, the place in that square of the distances between them.
pub fn grid_offsets(side: usize, device: &Device) -> Result<Tensor> {
    let (side, positions) = (side as u32, (side * side) as u32);
    let offset =
        |a: u32, b: u32| (a / side).abs_diff(b / side) * side + (a % side).abs_diff(b % side);
    Tensor::from_iter(
        (0..positions.pow(2)).map(|pair| offset(pair / positions, pair % positions)),
        device,
    )
}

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
fn bicubic(grid: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    resized(grid, height, width, ratio, |centre, _, weights| {
        for offset in -1..=2 {
            let input = centre.floor() + f64::from(offset);
            weights[input.clamp(0.0, weights.len() as f64 - 1.0) as usize] +=
                cubic(-0.75, input - centre);
        }
    })
}

/// The same with `antialias`.
pub fn antialiased_bicubic(grid: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    resized(grid, height, width, ratio, antialiased)
}

/// With `align_corners` too. PyTorch then changes only the step, so the corners do not quite align.
pub fn aligned_antialiased_bicubic(grid: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    let step = |inputs: usize, outputs| match outputs {
        0 | 1 => 0.0,
        _ => ratio(inputs.saturating_sub(1), outputs - 1),
    };
    resized(grid, height, width, step, antialiased)
}

fn ratio(inputs: usize, outputs: usize) -> f64 {
    inputs as f64 / outputs as f64
}

/// This kernel widens by as much as a row shrinks, and is cut off at the edges.
fn antialiased(centre: f64, step: f64, weights: &mut [f64]) {
    for (input, weight) in weights.iter_mut().enumerate() {
        *weight = cubic(-0.5, (input as f64 - centre) / step.max(1.0));
    }
    let total: f64 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= total);
}

/// Each output is a weighted sum of inputs, so a matmul does it and has the backward. `weigh` gets an
/// output's place among the inputs, and the `step` between outputs.
fn resized(
    grid: &Tensor,
    height: usize,
    width: usize,
    step: fn(usize, usize) -> f64,
    weigh: fn(f64, f64, &mut [f64]),
) -> Result<Tensor> {
    let resize_rows = |x: &Tensor, outputs: usize| {
        let inputs = x.dim(candle::D::Minus1)?;
        let (mut weights, step) = (vec![0.0; outputs * inputs], step(inputs, outputs));
        for (output, row) in weights.chunks_mut(inputs.max(1)).enumerate() {
            weigh((output as f64 + 0.5) * step - 0.5, step, row);
        }
        let weights = Tensor::from_vec(weights, (outputs, inputs), &Device::Cpu)?;
        Linear::new(weights.to_dtype(x.dtype())?.to_device(x.device())?, None).forward(x)
    };
    let wide_grid = grid.to_dtype(wide(grid.dtype()))?;
    let resized = with_precision(Precision::Full, || {
        resize_rows(&resize_rows(&wide_grid, width)?.t()?, height)?.t()
    })?;
    resized.to_dtype(grid.dtype())
}

/// Keys' kernel, with the parameter `a`.
fn cubic(a: f64, offset: f64) -> f64 {
    match offset.abs() {
        near @ ..=1.0 => (a + 2.0) * near.powi(3) - (a + 3.0) * near.powi(2) + 1.0,
        far @ ..2.0 => a * (far.powi(3) - 5.0 * far.powi(2) + 8.0 * far - 4.0),
        _ => 0.0,
    }
}
