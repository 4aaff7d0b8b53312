//! Random indices. They are drawn on the host, so one seed gives the same ones on every device.

use candle_core::{Device, Result, Tensor};

use crate::base::random::{RngState, with_next_draw};
use crate::base::{Check, require};
use crate::cpu::allocate;
use crate::primitives::to_host;

/// The 64 random bits at this position of a draw.
fn bits(draw: RngState, position: usize) -> u64 {
    let [low, high, ..] = draw.words(position as u64);
    u64::from(high) << 32 | u64::from(low)
}

/// A uniform number between 0 and 1, and neither of those.
fn share(draw: RngState, position: usize) -> f64 {
    ((bits(draw, position) >> 12) as f64 + 0.5) / (1u64 << 52) as f64
}

/// The numbers below `len` in a random order, as `torch.randperm`, but in u32. They come from the stream that
/// [`manual_seed`](crate::manual_seed) seeds.
pub fn randperm(len: usize, device: &Device) -> Result<Tensor> {
    require!(Check("randperm"), len <= u32::MAX as usize, "len is {len}, expected less than 2^32");
    with_next_draw(device, |draw| {
        let mut order = allocate(len)?;
        order.extend(0..len as u32);
        // Fisher and Yates's shuffle.
        for last in 1..len {
            order.swap(last, ((u128::from(bits(draw, last)) * (last as u128 + 1)) >> 64) as usize);
        }
        indices(order, &[len], device)
    })
}

/// Draws `count` indices from each row of `weights`, in proportion to them, as `torch.multinomial`. They come from
/// the stream that [`manual_seed`](crate::manual_seed) seeds.
///
/// The result is in u32, with `count` in place of the last dimension. The weights need not add up to 1. They must
/// be finite and not negative, and a row needs one that is positive, or `count` of them without `replacement`.
/// On a GPU this waits for the weights.
pub fn multinomial(weights: &Tensor, count: usize, replacement: bool) -> Result<Tensor> {
    let check = Check("multinomial");
    check.float("weights", weights)?;
    check.min_rank("weights", weights, 1)?;
    let (leading, classes) =
        (&weights.dims()[..weights.rank() - 1], weights.dims()[weights.rank() - 1]);
    require!(
        check,
        (1..=u32::MAX as usize).contains(&classes),
        "weights has shape {:?}, expected from 1 to 2^32 - 1 in the last dimension",
        weights.dims()
    );
    let dims = [leading, &[count]].concat();
    check.size("the output", &dims)?;
    with_next_draw(weights.device(), |draw| {
        let mut drawn = allocate(dims.iter().product())?;
        for (row, weights) in to_host(weights)?.chunks_mut(classes).enumerate() {
            require_weights(check, row, weights, if replacement { 1 } else { count.max(1) })?;
            match replacement {
                true => with_replacement(
                    weights,
                    (0..count).map(|at| share(draw, row * count + at)),
                    &mut drawn,
                ),
                false => {
                    let shares = (0..classes).map(|at| share(draw, row * classes + at));
                    drawn.extend(race(weights, shares, count));
                }
            }
        }
        indices(drawn, &dims, weights.device())
    })
}

fn require_weights(check: Check, row: usize, weights: &[f64], least_positive: usize) -> Result<()> {
    for weight in weights {
        require!(
            check,
            weight.is_finite() && *weight >= 0.0,
            "row {row} of the weights has {weight}, expected finite numbers, 0 or more"
        );
    }
    let positive = weights.iter().filter(|&&weight| weight > 0.0).count();
    require!(
        check,
        positive >= least_positive,
        "row {row} of the weights has {positive} that are positive, expected at least {least_positive}"
    );
    Ok(())
}

/// Finds each share of the total among the running sums, which replace the weights.
fn with_replacement(weights: &mut [f64], shares: impl Iterator<Item = f64>, drawn: &mut Vec<u32>) {
    let (largest, mut total) = (weights.iter().copied().fold(0.0, f64::max), 0.0);
    for weight in weights.iter_mut() {
        total += *weight / largest;
        *weight = total;
    }
    drawn.extend(shares.map(|share| weights.partition_point(|&sum| sum < share * total) as u32));
}

/// The first `count` classes to arrive, when each waits an exponential time at the rate of its weight.
fn race(weights: &[f64], shares: impl Iterator<Item = f64>, count: usize) -> Vec<u32> {
    let times: Vec<f64> =
        shares.zip(weights).map(|(share, weight)| (-share.ln()).ln() - weight.ln()).collect();
    let mut order: Vec<u32> = (0..weights.len() as u32).collect();
    let by_time = |&a: &u32, &b: &u32| times[a as usize].total_cmp(&times[b as usize]);
    if count < order.len() {
        order.select_nth_unstable_by(count, by_time);
        order.truncate(count);
    }
    order.sort_unstable_by(by_time);
    order
}

fn indices(values: Vec<u32>, dims: &[usize], device: &Device) -> Result<Tensor> {
    match values.is_empty() {
        true => Tensor::zeros(dims, candle_core::DType::U32, device),
        false => Tensor::from_vec(values, dims, device),
    }
}
