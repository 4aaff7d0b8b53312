//! Users' own `Function`s, and checkpoints with several outputs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::DType::{BF16, F32, F64, U32};
use candle_core::{Result, Tensor, Var};
use candle_fused::gradcheck::GradCheck;
use candle_fused::{Function, FunctionContext, Optimizer, SGD, backward, checkpoint, no_grad, ops};

use crate::support::{
    assert_error, filled, gradient, random, runs_with_gradient_graphs, tensor, tracked, values,
};

/// The product and the sum of two tensors, and the place of the first one's maximum.
#[derive(Default)]
struct Mix {
    backwards: Arc<AtomicUsize>,
}

impl Function for Mix {
    type Input = [Tensor; 2];
    type Output = (Tensor, Tensor, Tensor);

    fn forward(
        &mut self,
        context: &mut FunctionContext,
        [a, b]: [Tensor; 2],
    ) -> Result<Self::Output> {
        assert!(!a.track_op() && !b.track_op());
        context.save(&[&a, &b]);
        Ok(((&a * &b)?, (&a + &b)?, a.argmax(0)?))
    }

    fn backward(
        &self,
        context: &FunctionContext,
        (product, sum, _): Self::Output,
    ) -> Result<Vec<Option<Tensor>>> {
        self.backwards.fetch_add(1, Ordering::Relaxed);
        let [a, b] = context.saved()?;
        let to = |input, other: Tensor| {
            context.is_wanted(input).then(|| (&product * other)? + &sum).transpose()
        };
        Ok(vec![to(0, b)?, to(1, a)?])
    }
}

/// Returns its input as it is, and whatever gradients the closure makes.
struct Rerouted<F>(F);

impl<F: Fn(Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static> Function
    for Rerouted<F>
{
    type Input = Tensor;
    type Output = Tensor;

    fn forward(&mut self, _: &mut FunctionContext, x: Tensor) -> Result<Tensor> {
        Ok(x)
    }

    fn backward(&self, _: &FunctionContext, gradient: Tensor) -> Result<Vec<Option<Tensor>>> {
        self.0(gradient)
    }

    fn name(&self) -> &'static str {
        "rerouted"
    }
}

fn pair() -> [Tensor; 2] {
    [[1.0, 2.0], [3.0, 5.0]].map(|values| tracked(tensor(&values, 2, F32)))
}

#[test]
fn backward_runs_once_for_all_outputs_under_either_pass() -> Result<()> {
    let ([a, b], mix) = (pair(), Mix::default());
    let count = Arc::clone(&mix.backwards);
    let (product, sum, place) = mix.apply(&[&a, &b])?;
    assert!(place.dtype() == U32 && !place.track_op());
    let loss = ((ops::add(&product, &sum)? + product)? + (sum * 10.0)?)?;
    for (pass, grads) in [backward(&loss)?, loss.backward()?].iter().enumerate() {
        let gradients = [&a, &b].map(|input| values(grads.get(input).unwrap()));
        assert_eq!(gradients, [[17.0, 21.0], [13.0, 15.0]], "pass {pass}");
    }
    assert_eq!(count.load(Ordering::Relaxed), 2);
    // An unused output has a gradient of zeros, and a constant needs none.
    let (product, ..) = Mix::default().apply(&[&a, &b.detach()])?;
    assert_eq!(gradient(&product, &a), [3.0, 5.0]);
    Ok(())
}

#[test]
fn it_passes_the_checker_alone_and_inside_a_checkpoint() -> Result<()> {
    let segment = |xs: &[Tensor]| Mix::default().apply(&[&xs[0].sin()?, &xs[1]]);
    for is_checkpointed in [false, true] {
        let call = |xs: &[Tensor]| {
            let (product, sum, _) =
                if is_checkpointed { checkpoint(segment, xs) } else { segment(xs) }?;
            product * sum
        };
        let report = GradCheck::new().run(call, &[random(0, &[3], F64), random(1, &[3], F64)])?;
        assert!(report.passed(), "{report}");
    }
    Ok(())
}

#[test]
fn it_copies_no_result_and_obeys_no_grad() -> Result<()> {
    let x = tracked(random(0, &[2, 3], BF16));
    let reversal = || Rerouted(|gradient: Tensor| Ok(vec![Some(gradient.to_dtype(F32)?.neg()?)]));
    let y = reversal().apply(&[&x.t()?])?;
    assert!(std::ptr::eq(&*y.storage_and_layout().0, &*x.storage_and_layout().0));
    assert_eq!((values(&y), gradient(&y, &x)), (values(&x.t()?), vec![-1.0; 6]));
    no_grad(|| assert!(!reversal().apply(&[&x]).unwrap().track_op()));
    Ok(())
}

#[test]
fn a_saved_tensor_that_has_changed_is_an_error() -> Result<()> {
    let [a, b] = pair();
    let (product, ..) = Mix::default().apply(&[&a, &b])?;
    SGD::new(vec![Var::from_tensor(&b)?], 0.1)?.backward_step(&b.sqr()?)?;
    assert_error(backward(&product), "was changed in place after forward");
    Ok(())
}

#[test]
fn what_would_lose_a_gradient_is_an_error() -> Result<()> {
    struct Scaled(Tensor);

    impl Function for Scaled {
        type Input = Tensor;
        type Output = Tensor;

        fn forward(&mut self, _: &mut FunctionContext, x: Tensor) -> Result<Tensor> {
            ops::broadcast_mul(&x, &self.0)
        }

        fn backward(&self, _: &FunctionContext, gradient: Tensor) -> Result<Vec<Option<Tensor>>> {
            Ok(vec![Some((gradient * &self.0)?)])
        }
    }

    let [x, w] = pair();
    assert_error(
        Scaled(w.clone()).apply(&[&x]),
        "Scaled: forward used a tensor that requires a gradient but is not among its inputs",
    );
    assert_eq!(gradient(&Scaled(w.detach()).apply(&[&x])?, &x), [3.0, 5.0]);
    // Candle tracks a comparison, but it is a constant.
    let mask = x.gt(0.0)?.to_dtype(F32)?;
    assert!(!Rerouted(|_| Ok(vec![None])).apply(&[&mask])?.track_op());
    assert_error(
        Mix::default().apply(&[&x]),
        "got 1 tensors, expected the number in a [Tensor; 2]",
    );
    let refused = |gradients: Vec<Option<Tensor>>, cause| {
        assert_error(
            backward(&Rerouted(move |_| Ok(gradients.clone())).apply(&[&x]).unwrap()),
            cause,
        )
    };
    refused(vec![], "rerouted: backward returned 0 gradients, expected 1");
    refused(vec![None], "the gradient of input 0 is None, but that input requires a gradient");
    refused(vec![Some(filled(1.0, 3, F32))], "the gradient of input 0 has shape [3], expected [2]");
    Ok(())
}

#[test]
fn a_second_derivative_is_an_error() -> anyhow::Result<()> {
    if runs_with_gradient_graphs("functions::a_second_derivative_is_an_error")? {
        let [a, b] = pair();
        let first = backward(&Mix::default().apply(&[&a, &b])?.0)?.get(&a).unwrap().clone();
        assert_eq!(values(&first), [3.0, 5.0]);
        assert_error(backward(&first), "a Function has no second derivative");
    }
    Ok(())
}

#[test]
fn a_checkpoint_returns_any_tensors_and_runs_again_only_once() -> Result<()> {
    let ([a, b], runs) = (pair(), Arc::new(AtomicUsize::new(0)));
    let (counted, captured) = (Arc::clone(&runs), b.clone());
    let segment = move |xs: &[Tensor]| {
        counted.fetch_add(1, Ordering::Relaxed);
        let square = xs[0].sqr()?;
        Ok([
            (&square * &captured)?,
            square.clone(),
            square,
            xs[0].ones_like()?,
            xs[0].clone(),
            xs[0].sqrt()?,
        ])
    };
    let [product, square, again, constant, input, _unused] =
        checkpoint(segment, std::slice::from_ref(&a))?;
    assert!(!constant.track_op());
    let loss = Tensor::stack(&[product, square, again, constant, input], 0)?;
    for grads in [backward(&loss)?, loss.backward()?] {
        assert_eq!(
            [&a, &b].map(|input| values(grads.get(input).unwrap())),
            [[11.0, 29.0], [1.0, 4.0]]
        );
    }
    assert_eq!(runs.load(Ordering::Relaxed), 3);
    Ok(())
}
