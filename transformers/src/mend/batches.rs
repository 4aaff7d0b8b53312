//! Batches, for the models that stock wrote for one row.

use candle::{DType, Result, Tensor, bail};

pub fn require_one_row(model: &str, input: &Tensor) -> Result<()> {
    if input.dim(0)? != 1 {
        bail!("{model}: the input has shape {:?}, expected a batch of one", input.dims())
    }
    Ok(())
}

/// `[batch, positions, width]`, with the rows of `features` in order where `mask` is set, and zeros elsewhere.
pub fn at_placeholders(features: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let ((rows, width), (batch, positions)) = (features.dims2()?, mask.dims2()?);
    let is_set = mask.flatten_all()?.to_dtype(DType::U8)?.to_vec1::<u8>()?;
    let places: Vec<u32> =
        (0..).zip(is_set).filter(|&(_, set)| set != 0).map(|(at, _)| at).collect();
    if places.len() != rows {
        bail!(
            "the input has {} placeholder tokens, expected {rows}, one for each feature",
            places.len()
        )
    }
    let zeros = Tensor::zeros((batch * positions, width), features.dtype(), features.device())?;
    let placed =
        zeros.index_add(&Tensor::new(places, features.device())?, &features.contiguous()?, 0)?;
    placed.reshape((batch, positions, width))
}

/// Each image of these batches as a batch of its own.
pub fn single_images(batches: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut images = Vec::new();
    for batch in batches {
        for row in 0..batch.dims4()?.0 {
            images.push(batch.narrow(0, row, 1)?);
        }
    }
    if images.is_empty() {
        bail!("the input has no images, expected one or more")
    }
    Ok(images)
}
