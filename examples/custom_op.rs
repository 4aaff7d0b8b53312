//! Writes LayerNorm in three ways, and checks each: as a formula, as a `Function` whose backward is derived by hand,
//! and as a kernel. docs/custom-ops.md goes through them.

use anyhow::ensure;
use candle_core::{CpuStorage, CustomOp1, D, DType, Device, Layout, Result, Shape, Tensor, bail};
use candle_fused::gradcheck::{GradCheck, Report};
use candle_fused::{Function, FunctionContext, fuse, manual_seed, ops, randn};

const EPS: f64 = 1e-5;

/// The second level: a backward over tensors, for inputs of `[rows, columns]`.
#[derive(Clone, Copy, PartialEq)]
enum LayerNorm {
    /// dx = r g, which treats the mean and the variance as constants.
    FirstTry,
    /// They depend on x too: dx = r (g - mean(g) - n mean(g n)).
    Corrected,
}

impl Function for LayerNorm {
    type Input = [Tensor; 3];
    type Output = Tensor;

    fn forward(&mut self, context: &mut FunctionContext, [x, w, b]: [Tensor; 3]) -> Result<Tensor> {
        let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let r = (centred.sqr()?.mean_keepdim(D::Minus1)? + EPS)?.sqrt()?.recip()?;
        let n = centred.broadcast_mul(&r)?;
        context.save(&[&n, &r, &w]);
        n.broadcast_mul(&w)?.broadcast_add(&b)
    }

    fn backward(&self, context: &FunctionContext, dy: Tensor) -> Result<Vec<Option<Tensor>>> {
        let [n, r, w] = context.saved()?;
        let g = dy.broadcast_mul(&w)?;
        let dx = match self {
            Self::FirstTry => g.broadcast_mul(&r)?,
            Self::Corrected => through_the_norm(&g, &n)?.broadcast_mul(&r)?,
        };
        Ok(vec![Some(dx), Some((&dy * &n)?.sum(0)?), Some(dy.sum(0)?)])
    }
}

/// g - mean(g) - n mean(g n)
fn through_the_norm(g: &Tensor, n: &Tensor) -> Result<Tensor> {
    let along_n = n.broadcast_mul(&(g * n)?.mean_keepdim(D::Minus1)?)?;
    g.broadcast_sub(&g.mean_keepdim(D::Minus1)?)? - along_n
}

/// The third level: a loop of your own, which computes n from x.
struct Standardize;

impl CustomOp1 for Standardize {
    fn name(&self) -> &'static str {
        "standardize"
    }

    // The checker calls the op in f64. For an op without that, use `GradCheck::dtype`.
    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (Some((start, end)), Some(&len @ 1..)) =
            (layout.contiguous_offsets(), layout.dims().last())
        else {
            bail!("standardize: expected contiguous rows that are not empty")
        };
        let mut n = Vec::with_capacity(end - start);
        for row in storage.as_slice::<f64>()?[start..end].chunks(len) {
            let mean = row.iter().sum::<f64>() / len as f64;
            let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64;
            n.extend(row.iter().map(|x| (x - mean) / (variance + EPS).sqrt()));
        }
        Ok((CpuStorage::F64(n), layout.shape().clone()))
    }

    fn bwd(&self, x: &Tensor, n: &Tensor, g: &Tensor) -> Result<Option<Tensor>> {
        let variance =
            x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?.sqr()?.mean_keepdim(D::Minus1)?;
        through_the_norm(g, n)?.broadcast_div(&(variance + EPS)?.sqrt()?).map(Some)
    }
}

/// Checks the gradients of x, w and b, and that the values are those of the crate's own LayerNorm.
fn check(
    title: &str,
    op: impl Fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
) -> anyhow::Result<Report> {
    manual_seed(0);
    let random = |dims: &[usize]| randn(dims, DType::F64, &Device::Cpu);
    let (x, w, b) = (random(&[2, 4])?, random(&[4])?, random(&[4])?);
    let gap = (op(&x, &w, &b)? - ops::layer_norm(&x, &w, &b, EPS as f32)?)?.abs()?.max_all()?;
    ensure!(gap.to_scalar::<f64>()? < 1e-9, "{title} is not LayerNorm");
    let report = GradCheck::new().run(|xs| op(&xs[0], &xs[1], &xs[2]), &[x, w, b])?;
    println!("{title}\n\n{report}\n");
    Ok(report)
}

fn main() -> anyhow::Result<()> {
    // The first level: the backward is derived for you.
    let formula = fuse(|[x, w, b]| {
        let centred = x - x.row_mean();
        centred * (centred.sqr().row_mean() + EPS).rsqrt() * w + b
    })?;
    let fused =
        check(&format!("1. A formula. It runs\n\n{formula}"), |x, w, b| formula.apply([x, w, b]))?;

    let first = check("2. A Function. First try, dx = r g:", |x, w, b| {
        LayerNorm::FirstTry.apply(&[x, w, b])
    })?;
    println!(
        "The gradients of w and b are right. That of x is wrong, and by no one factor, so terms are missing:"
    );
    println!("the mean and the variance depend on x as well.\n");
    let corrected = check("Corrected, dx = r (g - mean(g) - n mean(g n)):", |x, w, b| {
        LayerNorm::Corrected.apply(&[x, w, b])
    })?;

    let kernel = check("3. A kernel.", |x, w, b| {
        x.apply_op1(Standardize)?.broadcast_mul(w)?.broadcast_add(b)
    })?;
    ensure!(
        !first.passed() && [fused, corrected, kernel].iter().all(Report::passed),
        "the checker did not tell the right ones from the wrong one"
    );
    Ok(())
}
