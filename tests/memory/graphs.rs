//! What a graph holds, and what a pass leaves behind.

use candle_core::backprop::GradStore;
use candle_core::{Module, Result, Tensor, Var, bail};
use candle_fused::loss::CrossEntropy;
use candle_fused::{
    AdamW, BackwardHooked, Linear, Optimizer, Window, backward, checkpoint, no_grad, ops,
    rotary_emb,
};

use crate::allocator::bytes;
use crate::random;

pub const CHECKS: &[crate::Check] = &[
    only_what_backward_reads_is_held,
    plain_backward_fills_no_zeros_between_ops,
    no_grad_costs_what_plain_tensors_do,
    gradients_do_not_hold_their_graphs,
    accumulated_gradients_stay_flat,
    training_stays_flat,
    a_step_on_few_rows_never_holds_all_gradients,
    the_first_gradients_become_the_totals,
];

fn only_what_backward_reads_is_held() -> Result<()> {
    let (x, angles, frozen) =
        (random(&[4, 256, 128])?, random(&[256, 16])?.detach(), random(&[128, 128])?.detach());
    let block = |x: Tensor, _| {
        let heads = ops::split_heads(&Linear::new(frozen.clone(), None).forward(&x)?, 4)?;
        ops::add(
            &x,
            &ops::dropout(&ops::merge_heads(&rotary_emb::rope(&heads, &angles, &angles)?)?, 0.1)?,
        )
    };
    let (_, held) = bytes(|| {
        let y = (0..8).try_fold(x.as_tensor().clone(), block)?;
        ops::max_pool2d(&ops::split_heads(&y, 4)?, Window::new(8, 8))
    })?;
    assert!(held < 4 * x.elem_count() / 2, "{held} bytes");
    Ok(())
}

fn plain_backward_fills_no_zeros_between_ops() -> Result<()> {
    let (x, target) = (random(&[1 << 12, 4])?, random(&[1 << 12, 1])?.detach());
    let (up, down) = (random(&[256, 4])?.detach(), random(&[1, 256])?.detach());
    let wide = (0..4).try_fold(x.apply(&Linear::new(up, None))?, |x, _| ops::silu(&x))?;
    let loss = candle_fused::loss::mse(&wide.apply(&Linear::new(down, None))?, &target)?;
    // A gradient that comes in, and one that goes out. Candle's zeros and their sum would be two more.
    let (peak, _) = bytes(|| loss.backward())?;
    assert!(peak < 5 * 4 * wide.elem_count() / 2, "{peak} bytes");
    Ok(())
}

fn no_grad_costs_what_plain_tensors_do() -> Result<()> {
    let (x, weight, scale) = (random(&[2048, 64])?.detach(), random(&[64, 64])?, random(&[64])?);
    let classes = Tensor::zeros(2048, candle_core::DType::U32, x.device())?;
    let loss = |weight: &Tensor, scale: &Tensor| {
        let layer = Linear::new(weight.clone(), Some(scale.clone()));
        let block = |x: Tensor, _| &x + ops::silu(&ops::rms_norm(&x, scale, 1e-5)?.apply(&layer)?)?;
        CrossEntropy::new().forward_linear(
            &(0..12).try_fold(x.clone(), block)?,
            weight,
            None,
            &classes,
        )
    };
    let (recorded, _) = bytes(|| loss(&weight, &scale))?;
    let (plain, _) = bytes(|| loss(&weight.detach(), &scale.detach()))?;
    let (evaluated, _) = bytes(|| no_grad(|| loss(&weight, &scale)))?;
    assert!(
        evaluated < plain + plain / 20 && recorded > 5 * plain,
        "{evaluated}, {plain} and {recorded} bytes"
    );
    Ok(())
}

fn gradients_do_not_hold_their_graphs() -> Result<()> {
    let x = random(&[2048, 32])?.detach();
    let weights = (0..24).map(|_| random(&[32, 32])).collect::<Result<Vec<_>>>()?;
    let block = |x: Tensor, weight: &Var| {
        let weight = weight.clone();
        checkpoint(move |xs| (0..4).try_fold(xs[0].clone(), |x, _| x.matmul(&weight)), &[x])
    };
    // Candle's product keeps a buffer in each thread that has run it, and segments have their own.
    backward(&weights.iter().try_fold(x.clone(), block)?)?;
    for pass in [Tensor::backward, backward] {
        let (peak, held) = bytes(|| pass(&weights.iter().try_fold(x.clone(), block)?))?;
        // The input of each segment, and the graph of one.
        let activation = 4 * x.elem_count();
        assert!(peak < (24 + 24) * activation && held < activation, "{peak} and {held} bytes");
    }
    Ok(())
}

fn accumulated_gradients_stay_flat() -> Result<()> {
    let (weight, mut total) = (random(&[64, 64])?, GradStore::default());
    let mut micro_batch = || {
        let (x, mask) = (random(&[256, 64])?.detach(), random(&[256, 64])?.detach());
        total.extend(backward(&ops::dropout(&(x.matmul(&weight)? * mask)?, 0.1)?)?)
    };
    micro_batch()?;
    let (_, grown) = bytes(|| (0..20).try_for_each(|_| micro_batch()))?;
    assert!(grown < 4 * weight.elem_count(), "{grown} bytes");
    Ok(())
}

fn a_step_on_few_rows_never_holds_all_gradients() -> Result<()> {
    let weights = (0..16).map(|_| random(&[256, 256])).collect::<Result<Vec<_>>>()?;
    let (x, mut optimizer) = (random(&[8, 256])?.detach(), AdamW::new_lr(weights.clone(), 1e-3)?);
    let layer = |x: Tensor, weight: &Var| x.apply(&Linear::new(weight.as_tensor().clone(), None));
    let mut step = || optimizer.backward_step(&weights.iter().try_fold(x.clone(), layer)?);
    step()?;
    let (peak, _) = bytes(step)?;
    assert!(peak < 4 * 4 * weights[0].elem_count(), "{peak} bytes");
    Ok(())
}

fn the_first_gradients_become_the_totals() -> Result<()> {
    let weights = (0..16).map(|_| random(&[128, 128])).collect::<Result<Vec<_>>>()?;
    let (x, mut optimizer) = (random(&[128, 128])?.detach(), AdamW::new_lr(weights.clone(), 1e-3)?);
    let layer = |x: Tensor, weight: &Var| x.apply(&Linear::new(weight.as_tensor().clone(), None));
    let loss = weights.iter().try_fold(x, layer)?;
    let ((peak, _), all) = (bytes(|| optimizer.accumulate(&loss, 128))?, 16 * 4 * 128 * 128);
    assert!(peak < all + all / 2, "{peak} bytes");
    Ok(())
}

fn training_stays_flat() -> Result<()> {
    let (weight, x) = (random(&[8, 8])?, random(&[2, 3, 8])?.detach());
    let (layer, mut optimizer) =
        (Linear::new(weight.as_tensor().clone(), None), AdamW::new_lr(vec![weight], 1e-3)?);
    let mut step = |number: usize| {
        let fails = number.is_multiple_of(7);
        let hooked =
            BackwardHooked::new(ops::gelu, move |_| if fails { bail!("planted") } else { Ok(()) });
        let skip = layer.forward(&x)?;
        let (captured, inner) = (skip.clone(), layer.clone());
        let segment = move |xs: &[Tensor]| ops::dropout(&inner.forward(&xs[0])?, 0.1)? * &captured;
        let y = checkpoint(segment, &[hooked.forward(&skip)?.tanh()?])?;
        // A forward that gets no backward.
        ops::silu(&y)?;
        let loss = ops::add(&y, &skip)?.sqr()?.mean_all()?;
        let outcome = match number % 2 {
            0 => optimizer.backward_step(&loss),
            _ => loss.backward().and_then(|grads| optimizer.step(&grads)),
        };
        assert_eq!(outcome.is_err(), fails);
        Ok(())
    };
    (0..100).try_for_each(&mut step)?;
    // A leak of even the smallest block in each step would be several times this.
    let (_, grown) = bytes(|| (0..2000).try_for_each(step))?;
    assert!(grown < 8000, "{grown} bytes");
    Ok(())
}
