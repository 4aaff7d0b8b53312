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
    let places = set_places(mask)?;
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

fn set_places(mask: &Tensor) -> Result<Vec<u32>> {
    let is_set = mask.flatten_all()?.to_dtype(DType::U8)?.to_vec1::<u8>()?;
    Ok((0..).zip(is_set).filter(|&(_, set)| set != 0).map(|(at, _)| at).collect())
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

/// Calls `forward` for each row of the first input. Another input may have one row for all.
pub fn row_by_row<const N: usize>(
    inputs: [&Tensor; N],
    forward: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let rows = inputs[0].dim(0)?;
    let output = |row| {
        let mut parts = inputs.map(Tensor::clone);
        for part in &mut parts {
            match part.dim(0)? {
                1 => {}
                len if len == rows => *part = part.narrow(0, row, 1)?,
                _ => bail!("an input has shape {:?}, expected a batch of {rows}", part.dims()),
            }
        }
        forward(&parts)
    };
    Tensor::cat(&(0..rows).map(output).collect::<Result<Vec<_>>>()?, 0)
}

/// The positions of `[1, positions, width]` where `mask` is set.
pub fn unpadded(row: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let (expected, places) = ([1, row.dim(1)?], set_places(mask)?);
    if mask.dims() != expected {
        bail!("the padding mask has shape {:?}, expected {expected:?}", mask.dims())
    }
    if places.is_empty() {
        bail!("the padding mask hides a whole row, expected one or more tokens")
    }
    row.contiguous()?.index_select(&Tensor::new(places, row.device())?, 1)
}

/// `[1, positions, width]`, followed by `token` until its length is a multiple of `multiple`.
pub fn filled_up(row: &Tensor, token: &Tensor, multiple: usize) -> Result<Tensor> {
    let (_, len, width) = row.dims3()?;
    match len.next_multiple_of(multiple) - len {
        0 => Ok(row.clone()),
        missing => {
            let tokens = token.to_dtype(row.dtype())?.broadcast_as((1, missing, width))?;
            Tensor::cat(&[row, &tokens.contiguous()?], 1)
        }
    }
}
