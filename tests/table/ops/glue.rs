use candle_core::Tensor;
use candle_fused::{manual_seed, ops};

use super::super::Row;
use super::data;

pub fn add(dims: &[usize]) -> Row {
    Row::new("add", vec![data("x", dims), data("u", dims)], "x + u", |xs| ops::add(&xs[0], &xs[1]))
        .stock(|xs| &xs[0] + &xs[1])
}

pub fn split_heads(dims: [usize; 3], heads: usize) -> Row {
    let torch = format!("x.unflatten(2, ({heads}, -1)).transpose(1, 2).contiguous()");
    Row::new(format!("split_heads, {heads}"), vec![data("x", &dims)], torch, move |xs| {
        ops::split_heads(&xs[0], heads)
    })
    .stock(move |xs| xs[0].reshape((dims[0], dims[1], heads, ()))?.transpose(1, 2)?.contiguous())
}

pub fn merge_heads(dims: [usize; 4]) -> Row {
    Row::new("merge_heads", vec![data("x", &dims)], "x.transpose(1, 2).flatten(2)", |xs| {
        ops::merge_heads(&xs[0])
    })
    .stock(|xs| xs[0].transpose(1, 2)?.flatten_from(2))
}

/// Every call has the same mask, which the reference makes by itself.
pub fn dropout(dims: &[usize], share: f32) -> Row {
    const SEED: u64 = 0x1234_5678_9abc_def0;
    let call = move |xs: &[Tensor]| {
        manual_seed(SEED);
        ops::dropout(&xs[0], share)
    };
    let torch = format!("dropout(x, {:?}, {SEED})", f64::from(share));
    Row::new(format!("dropout, {share}"), vec![data("x", dims)], torch, call)
}
