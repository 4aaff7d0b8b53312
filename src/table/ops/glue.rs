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

pub fn channels_last(dims: &[usize]) -> Row {
    let order: Vec<usize> = [0].into_iter().chain(2..dims.len()).chain([1]).collect();
    Row::new("channels_last", vec![data("x", dims)], "x.movedim(1, -1).contiguous()", |xs| {
        ops::channels_last(&xs[0])
    })
    .stock(move |xs| xs[0].permute(&order[..])?.contiguous())
}

pub fn channels_first(dims: &[usize]) -> Row {
    Row::new("channels_first", vec![data("x", dims)], "x.movedim(-1, 1).contiguous()", |xs| {
        ops::channels_first(&xs[0])
    })
}

pub const DROPOUT_SEED: u64 = 0x1234_5678_9abc_def0;

/// Every call has the same mask, which the reference makes by itself.
pub fn dropout(dims: &[usize], share: f32) -> Row {
    let call = move |xs: &[Tensor]| {
        manual_seed(DROPOUT_SEED);
        ops::dropout(&xs[0], share)
    };
    let torch = format!("dropout(x, {:?}, {DROPOUT_SEED})", f64::from(share));
    Row::new(format!("dropout, {share}"), vec![data("x", dims)], torch, call)
}
