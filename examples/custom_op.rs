//! Writes a custom op whose backward is wrong at first, and finds the fault with the checker.
//!
//! The op scales each row to length 1: y = x / |x|.

use anyhow::{Result, ensure};
use candle_core::{CpuStorage, CustomOp1, D, Device, Layout, Shape, Tensor};
use candle_fused::gradcheck::gradient_check;

#[derive(Clone, Copy)]
enum Normalize {
    /// dx = dy / |x|, which treats the length as a constant.
    FirstTry,
    /// The length depends on x too: dx = (dy - y (dy · y)) / |x|.
    Corrected,
}

impl CustomOp1 for Normalize {
    fn name(&self) -> &'static str {
        "normalize"
    }

    // The checker calls the op in f64. For an op without that, use `GradCheck::dtype`.
    fn cpu_fwd(
        &self,
        storage: &CpuStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let (Some((start, end)), Some(&len @ 1..)) =
            (layout.contiguous_offsets(), layout.dims().last())
        else {
            candle_core::bail!("normalize: expected contiguous rows that are not empty")
        };
        let rows = storage.as_slice::<f64>()?[start..end].chunks(len).flat_map(|row| {
            let length = row.iter().map(|x| x * x).sum::<f64>().sqrt();
            row.iter().map(move |x| x / length)
        });
        Ok((CpuStorage::F64(rows.collect()), layout.shape().clone()))
    }

    fn bwd(&self, x: &Tensor, y: &Tensor, dy: &Tensor) -> candle_core::Result<Option<Tensor>> {
        let across = match self {
            Self::FirstTry => dy.clone(),
            Self::Corrected => (dy - y.broadcast_mul(&(dy * y)?.sum_keepdim(D::Minus1)?)?)?,
        };
        across.broadcast_div(&x.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?).map(Some)
    }
}

fn main() -> Result<()> {
    let x = Tensor::new(&[[3.0, 4.0, 0.0], [0.5, -1.0, 2.0]], &Device::Cpu)?;

    let first = gradient_check(|x| x.apply_op1(Normalize::FirstTry), &x)?;
    println!("First try, dx = dy / |x|:\n\n{first}\n");
    println!("Only the element where x is 0 is right, and no one factor explains the others.");
    println!("So a term is missing, and it grows with x: the length depends on x as well.\n");

    let second = gradient_check(|x| x.apply_op1(Normalize::Corrected), &x)?;
    println!("Corrected, dx = (dy - y (dy · y)) / |x|:\n\n{second}");
    ensure!(
        first.inputs[0].agreements == 1 && second.passed(),
        "the checker did not tell the two apart"
    );
    Ok(())
}
