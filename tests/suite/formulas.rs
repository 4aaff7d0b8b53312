//! What `fuse` promises beyond the right values on ordinary inputs.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64, U8};
use candle_core::Tensor;
use candle_fused::loss::{Focal, KlDiv, Loss, Reduction, SmoothL1};
use candle_fused::{Expr, Fused, backward, checkpoint, fuse, ops};

use crate::support::{
    assert_close, assert_error, filled, gradient, random, tensor, tracked, values,
};
use crate::table::device;

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

/// The values of a formula of one input, and the gradient of their sum.
fn at(inputs: &[f64], formula: impl FnOnce(Expr) -> Expr) -> [Vec<f64>; 2] {
    let x = tracked(tensor(inputs, inputs.len(), F32));
    let y = fuse(|[x]| formula(x)).unwrap().apply([&x]).unwrap();
    [values(&y), gradient(&y, &x)]
}

#[test]
fn a_branch_that_is_not_taken_adds_nothing() -> Result<()> {
    let x = [-1.0, 0.0, 4.0];
    assert_eq!(at(&x, |x| x.gt(0.0).select(x.sqrt(), x)), [[-1.0, 0.0, 2.0], [1.0, 1.0, 0.25]]);
    let nested = |x: Expr| x.le(0.0).select(x.lt(0.0).select((-x).sqrt(), 0.0), 4.0 / x);
    assert_eq!(at(&x, nested), [[1.0, 0.0, 1.0], [-0.5, 0.0, -0.25]]);
    // One value in two branches, neither of which is taken at 0.
    let shared =
        |x: Expr| x.gt(1.0).select(x.recip(), 0.0) + x.lt(0.0).select(x.recip() * 2.0, 0.0);
    assert_eq!(at(&x, shared), [[-2.0, 0.0, 0.25], [-2.0, 0.0, -0.0625]]);
    // Through a reduction, and to an input that was broadcast.
    assert_eq!(
        at(&[0.0, 0.0], |x| x.ne(0.0).select(x / x.sqr().row_sum().sqrt(), x))[1],
        [1.0, 1.0]
    );
    let (x, w) =
        (tensor(&[-1.0, -2.0, 1.0, NAN], (2, 2), F32), tracked(tensor(&[0.0, 4.0], (2, 1), F32)));
    let y = fuse(|[x, w]| x.gt(0.0).select(x * w.sqrt(), 0.0))?.apply([&x, &w])?;
    assert_eq!(gradient(&y, &w), [0.0, 0.25]);
    Ok(())
}

#[test]
fn ties_and_kinks_have_the_slopes_of_pytorch() {
    let x = [-1.0, 0.0, 2.0, 2.0];
    assert_eq!(at(&x, Expr::abs)[1], [-1.0, 0.0, 1.0, 1.0]);
    assert_eq!(at(&x, Expr::relu)[1], [0.0, 0.0, 1.0, 1.0]);
    assert_eq!(at(&x, |x| x.maximum(0.0))[1], [0.0, 0.5, 1.0, 1.0]);
    assert_eq!(at(&x, |x| x.clamp(-1.0, 2.0))[1], [0.0, 1.0, 0.0, 0.0]);
    assert_eq!(at(&x, Expr::row_max), [vec![2.0], vec![0.0, 0.0, 0.5, 0.5]]);
    assert_eq!(at(&x, Expr::row_min), [vec![-1.0], vec![1.0, 0.0, 0.0, 0.0]]);
    assert_eq!(at(&x, |x| x.powf(0.0)), [[1.0; 4], [0.0; 4]]);
    assert_eq!(at(&x, |x| x.powf(5.0)), [[-1.0, 0.0, 32.0, 32.0], [5.0, 0.0, 80.0, 80.0]]);
    assert_eq!(at(&x, Expr::sign), [[-1.0, 0.0, 1.0, 1.0], [0.0; 4]]);
    let straight_through = |x: Expr| x + (x.round() - x).detach();
    assert_eq!(at(&[0.5, 1.5, -2.75], straight_through), [[0.0, 2.0, -3.0], [1.0; 3]]);
    assert_eq!(at(&[0.5, -0.5], Expr::floor), [[0.0, -1.0], [0.0; 2]]);
}

#[test]
fn nan_and_the_infinities_come_through() -> Result<()> {
    // In each place of a vector, of a tile and of a row's end.
    for (len, place) in [(3, 0), (40, 17), (200, 70), (200, 199), (5000, 2100)] {
        let mut x = vec![1.0; len];
        x[place] = NAN;
        for formula in [
            Expr::row_max,
            |x: Expr| x.maximum(2.0).row_sum(),
            |x: Expr| Expr::from(0.0).minimum(x).row_sum(),
        ] {
            assert!(at(&x, formula)[0][0].is_nan(), "{len}, {place}");
        }
    }
    assert_eq!(at(&[-INFINITY, -200.0, 100.0], Expr::exp)[0], [0.0, 0.0, INFINITY]);
    assert_eq!(at(&[0.0, INFINITY], Expr::log)[0], [-INFINITY, INFINITY]);
    let softmax = |x: Expr| (x - x.row_max()).exp() / (x - x.row_max()).exp().row_sum();
    assert_eq!(at(&[1e30, -INFINITY, 1e30], softmax), [[0.5, 0.0, 0.5], [0.0; 3]]);
    Ok(())
}

#[test]
fn each_output_has_its_own_shape_and_each_tracked_input_a_gradient() -> Result<()> {
    let op = fuse(|[x, w, _unused]| [x * w, w.sqr(), x.row_sum(), Expr::from(3.0), x])?;
    let [x, w, unused] =
        [&[2, 3][..], &[3], &[4, 1, 1]].map(|dims| tracked(filled(2.0, dims, F32)));
    let outputs = op.apply([&x, &w, &unused])?;
    let shapes: [&[usize]; 5] = [&[2, 3], &[3], &[2, 1], &[], &[2, 3]];
    assert_eq!(outputs.each_ref().map(Tensor::dims), shapes);
    let sums = outputs.iter().map(Tensor::sum_all).collect::<Result<Vec<_>, _>>()?;
    let loss = Tensor::stack(&sums, 0)?;
    for grads in [backward(&loss)?, loss.backward()?] {
        let gradients = [&x, &w, &unused].map(|input| values(grads.get(input).unwrap()));
        assert_eq!(gradients, [vec![4.0; 6], vec![8.0; 3], vec![0.0; 4]]);
    }
    // An output that the loss does not use adds nothing, though its slope is infinite.
    let zero = tracked(filled(0.0, 2, F32));
    let [doubled, _root] = fuse(|[x]| [x * 2.0, x.sqrt()])?.apply([&zero])?;
    assert_eq!(gradient(&doubled, &zero), [2.0; 2]);
    Ok(())
}

#[test]
fn what_backward_reuses_changes_no_gradient() -> Result<()> {
    // Each row's maximum must be found again, though the shares give back their parts only to a rounding.
    let x = tracked(random(0, &[500, 8], F32));
    let [_, largest] =
        fuse(|[x]| [x.sigmoid() / x.sigmoid().row_sum(), x.sigmoid().row_max()])?.apply([&x])?;
    assert!(
        gradient(&largest, &x).chunks(8).all(|row| row
            .iter()
            .filter(|slope| (0.1..0.3).contains(*slope))
            .count()
            == 1)
    );
    // The gradient of the sum alone has a step that is the other output.
    let (x, w) = (tracked(filled(0.0, 2, F32)), filled(3.0, 2, F32));
    let [sum, _] = fuse(|[x, w]| [(x.exp() * w).row_sum(), x.exp() * w])?.apply([&x, &w])?;
    assert_eq!(gradient(&sum, &x), [3.0; 2]);
    Ok(())
}

#[test]
fn extreme_values_have_finite_gradients() -> Result<()> {
    assert_close(&at(&[1e-10], |x| (x * 1e10).powf(4.0))[1], &[4e10], 1e-5);
    assert_close(&at(&[1e12], |x| (x * 1e-12).powf(4.0))[1], &[4e-12], 1e-5);
    let x = tracked(tensor(&[f32::MIN.into(), 1e30], 2, F32));
    assert_eq!(gradient(&(ops::mish(&x)? * 1024.0)?, &x), [0.0, 1024.0]);
    Ok(())
}

#[test]
fn empty_rows_and_scalars_reduce_as_in_pytorch() -> Result<()> {
    let (x, s) =
        (tracked(Tensor::zeros((2, 0), F32, &device())?), tracked(filled(3.0, (2, 1), F32)));
    let [sum, mean, scaled] =
        fuse(|[x, s]| [x.row_sum() + s, x.row_mean(), x * s])?.apply([&x, &s])?;
    assert_eq!((values(&sum), gradient(&sum, &s)), (vec![3.0; 2], vec![1.0; 2]));
    assert!(values(&mean).iter().all(|mean| mean.is_nan()) && scaled.dims() == [2, 0]);
    assert_eq!(backward(&ops::normalize(&x, 1)?)?.get(&x).unwrap().dims(), [2, 0]);
    assert_error(fuse(|[x]| x.row_max())?.apply([&x]), "expected rows that are not empty");
    let scalar = fuse(|[x]| x.row_mean() * x)?.apply([&filled(3.0, (), F64)])?;
    assert_eq!(scalar.to_scalar::<f64>()?, 9.0);
    Ok(())
}

#[test]
fn a_half_type_is_rounded_once() -> Result<()> {
    let op = fuse(|[x, w]| (x + w) - x)?;
    for dtype in [F16, BF16] {
        let y = op.apply([&filled(4096.0, 3, dtype), &filled(0.25, (), F32)])?;
        assert_eq!((y.dtype(), values(&y)), (dtype, vec![0.25; 3]));
    }
    Ok(())
}

#[test]
fn bad_inputs_and_formulas_are_errors() -> Result<()> {
    let op = fuse(|[a, b]| a + b)?.named("residual");
    let x = random(0, &[2, 3], BF16);
    assert_error(
        op.apply([&x, &random(0, &[2], BF16)]),
        "residual: the inputs have shapes [[2, 3], [2]], expected ones that broadcast",
    );
    assert_error(
        op.apply([&x, &random(0, &[3], F16)]),
        "input 1 has dtype f16 and input 0 has bf16",
    );
    assert_error(op.apply([&x, &filled(1.0, 3, U8)]), "input 1 has dtype u8");
    let huge = |dims: [usize; 2]| filled(1.0, (), F32).broadcast_as(&dims);
    assert_error(
        op.apply([&huge([1 << 30, 1])?, &huge([1, 1 << 30])?]),
        "expected at most 2^48 elements",
    );

    let chain = |steps: usize| fuse(|[x]| (0..steps).fold(x, |x, _| x.sin()));
    assert_error(chain(1_000_000), "more than 1024 steps");
    assert_error(fuse(|[x]| (0..33).fold(x, |x, _| x - x.row_mean())), "33 row reductions");
    assert_error(fuse(|xs: [Expr; 33]| xs[0]), "33 inputs");
    assert_error(fuse(|[_x]| -> [Expr; 0] { [] }), "0 outputs");
    let mut escaped = None;
    fuse(|[x]| *escaped.insert(x))?;
    assert_error(fuse(|[x]| x + escaped.unwrap()), "an Expr from another formula");
    assert_error(fuse(|[x]| std::thread::spawn(move || x.exp()).join().unwrap()), "another thread");
    Ok(())
}

#[test]
fn the_largest_formula_runs() -> Result<()> {
    let step = |at: usize| 1.0 + at as f64 / 1e4;
    let [y, slope] = at(&[0.5], |x| (1..=341).fold(x, |x, at| (x * step(at)).sin()));
    let exact = (1..=341).fold([0.5, 1.0], |[x, slope], at| {
        [(x * step(at)).sin(), slope * step(at) * (x * step(at)).cos()]
    });
    assert_close(&[y[0], slope[0]], &exact, 1e-3);
    Ok(())
}

#[test]
fn printing_shows_both_directions_without_common_or_dead_steps() -> Result<()> {
    let op = fuse(|[x, w]| {
        let _dead = x.exp();
        (x * w).tanh() + w * x
    })?;
    let expected = "\
forward(x0, x1):
    t0 = x0 * x1
    t1 = tanh(t0)
    y0 = t0 + t1
backward(x0, x1, dy0):
    t0 = x0 * x1
    t1 = tanh(t0)
    t2 = t1 * t1
    t3 = 1.0 - t2
    t4 = dy0 * t3
    t5 = dy0 + t4
    dx0 = x1 * t5
    dx1 = x0 * t5";
    assert_eq!(op.to_string(), expected);
    // Softmax keeps its output and one sum, and its maximum gets no gradient.
    let softmax =
        fuse(|[x]| (x - x.row_max()).exp() / (x - x.row_max()).exp().row_sum())?.to_string();
    assert!(softmax.contains("backward(dy0, y0, r0):") && !softmax.contains("select"), "{softmax}");
    Ok(())
}

#[test]
fn an_op_is_shared_by_threads_and_checkpoints() -> Result<()> {
    fn is_shareable<T: Clone + Send + Sync + 'static>(op: T) -> T {
        op
    }
    // One formula may be traced inside another.
    let mut inner = None;
    let outer: Fused<1> = is_shareable(fuse(|[x]| {
        inner = Some(fuse(|[y]| y * 3.0));
        x * 2.0
    })?);
    let (inner, x) = (inner.unwrap()?, tracked(filled(1.0, 2, F32)));
    let y = checkpoint(move |xs| outer.apply([&inner.apply([&xs[0]])?]), std::slice::from_ref(&x))?;
    assert_eq!([values(&y), gradient(&y, &x)], [[6.0; 2]; 2]);
    Ok(())
}

#[test]
fn the_functions_on_it_take_their_edge_cases() -> Result<()> {
    let zero = tracked(filled(0.0, (1, 2), F64));
    assert_close(&gradient(&ops::normalize(&zero, 1)?, &zero), &[1e12; 2], 1e-12);
    assert_eq!(values(&ops::cosine_similarity(&zero, &filled(1.0, 2, F64), 1)?), [0.0]);

    let x = tracked(tensor(&[1.0, 3.0, NAN, NAN, 5.0, 7.0], (2, 3), F32));
    let mean = ops::masked_mean(&x, &tensor(&[1.0, 1.0, 0.0, 0.0, 0.0, 0.0], (2, 3), U8), 1)?;
    assert_eq!(
        [values(&mean), gradient(&mean, &x)],
        [vec![2.0, 0.0], vec![0.5, 0.5, 0.0, 0.0, 0.0, 0.0]]
    );
    assert_error(
        ops::masked_mean(&x, &filled(1.0, 3, U8), 1),
        "expected the first 2 or more dimensions",
    );

    let (p, t) = (tracked(tensor(&[-INFINITY, -1.0], 2, F32)), tensor(&[0.0, 1.0], 2, F32));
    let divergence = KlDiv::new().reduction(Reduction::Sum).forward(&p, &t)?;
    assert_eq!([values(&divergence), gradient(&divergence, &p)], [vec![1.0], vec![0.0, -1.0]]);
    let logits = tracked(tensor(&[-200.0, 200.0], 2, F32));
    let easy = Focal::new().gamma(0.5).forward(&logits, &t)?;
    assert_eq!([values(&easy), gradient(&easy, &logits)], [vec![0.0], vec![0.0; 2]]);
    let plain =
        SmoothL1::new(0.0).reduction(Reduction::Sum).forward(&logits, &logits.detach().abs()?)?;
    assert_eq!([values(&plain), gradient(&plain, &logits)], [vec![400.0], vec![-1.0, 0.0]]);
    let of_nan = SmoothL1::new(1.0).forward(&logits, &tensor(&[NAN, 0.0], 2, F32))?;
    assert!(matches!(gradient(&of_nan, &logits)[..], [first, 0.5] if first.is_nan()));

    // The sum of the terms is past the range of f16, and their mean is not.
    let errors = filled(2.0, 100_000, F16);
    assert_eq!(values(&candle_fused::loss::l1(&errors, &errors.zeros_like()?)?), [2.0]);
    assert_eq!(values(&ops::cumsum(&filled(1.0, 1024, BF16), 0)?)[1023], 1024.0);
    Ok(())
}
