//! Turns a formula into an op. docs/architecture.md follows one from its closure to its kernels.

mod compiled;
mod compose;
#[allow(unsafe_code)]
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod derivative;
mod expr;
mod formula;
mod graph;
mod kernel;
mod launch;
mod plan;
mod print;
mod program;
mod recent;
mod shifts;
mod space;
mod trace;

use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};
pub use expr::Expr;
use formula::{Call, Formula};
use graph::Op;

use crate::autograd::Tensors;
use crate::base::Check;

/// Makes an op of a formula of elementwise steps and row reductions, with a backward that is derived from it.
/// Each direction is one kernel, which stores no intermediate tensor.
///
/// The closure runs once, here. It takes an array of [`Expr`], and returns one, or an array of them. The op
/// serves every shape, float dtype and device, so make it once and keep it.
///
/// ```
/// use candle_core::{DType, Device, Tensor, Var};
/// use candle_fused::{backward, fuse};
///
/// let dyt = fuse(|[x, alpha, w, b]| (x * alpha).tanh() * w + b)?;
///
/// let x = Tensor::randn(0f32, 1.0, (4, 8), &Device::Cpu)?;
/// let alpha = Var::new(0.5f32, &Device::Cpu)?;
/// let w = Var::ones(8, DType::F32, &Device::Cpu)?;
/// let b = Var::zeros(8, DType::F32, &Device::Cpu)?;
/// let y = dyt.apply([&x, &alpha, &w, &b])?;
/// let grads = backward(&y.sum_all()?)?;
/// assert_eq!(grads.get(&b).unwrap().to_vec1::<f32>()?, [4.0; 8]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// A formula may have 32 inputs, 32 outputs, 32 row reductions, and 1,024 different steps. Inputs, constants and unused
/// steps count too.
/// A larger one is an error.
pub fn fuse<const N: usize, Out: Outputs>(
    formula: impl FnOnce([Expr; N]) -> Out,
) -> Result<Fused<N, Out>> {
    let check = Check("fuse");
    let formula = traced(check, N, Box::new(|| formula(inputs()).into_exprs()))?;
    Ok(Fused { formula: Arc::new(formula), check, outputs: PhantomData })
}

fn inputs<const N: usize>() -> [Expr; N] {
    std::array::from_fn(|position| Expr(trace::record(Op::Input(position), &[])))
}

fn traced(
    check: Check,
    inputs: usize,
    closure: Box<dyn FnOnce() -> Vec<Expr> + '_>,
) -> Result<Formula> {
    let steps = Box::new(|| closure().iter().map(|output| output.0).collect());
    let (graph, outputs) = trace::trace(check, inputs, steps)?;
    Ok(Formula::new(&graph, &outputs, inputs))
}

/// What a formula may return: an [`Expr`], or an array of them.
pub trait Outputs: sealed::Exprs {
    /// What [`Fused::apply`] then returns: a `Tensor`, or an array of as many.
    type Tensors: Tensors;
}

impl Outputs for Expr {
    type Tensors = Tensor;
}

impl<const M: usize> Outputs for [Expr; M] {
    type Tensors = [Tensor; M];
}

mod sealed {
    use super::Expr;

    pub trait Exprs {
        fn into_exprs(self) -> Vec<Expr>;
    }

    impl Exprs for Expr {
        fn into_exprs(self) -> Vec<Expr> {
            vec![self]
        }
    }

    impl<const M: usize> Exprs for [Expr; M] {
        fn into_exprs(self) -> Vec<Expr> {
            self.into()
        }
    }
}

/// An op of `N` inputs that [`fuse`] has made. A clone is cheap.
///
/// Printing it shows its forward and its backward, as they run for f32 variables of one shape. The
/// inputs are called `x`, the outputs `y`, and the reductions that forward keeps for backward `r`.
pub struct Fused<const N: usize, Out = Expr> {
    formula: Arc<Formula>,
    check: Check,
    outputs: PhantomData<fn() -> Out>,
}

impl<const N: usize, Out: Outputs> Fused<N, Out> {
    /// Runs the formula on inputs that broadcast, as in NumPy. Each that requires a gradient gets it, summed
    /// over the dimensions that it was broadcast along.
    ///
    /// The outputs have the dtype of the first input. The inputs have one float dtype, except that f32 may
    /// stand beside a half type. Convert a mask of integers with `to_dtype`.
    pub fn apply(&self, inputs: [&Tensor; N]) -> Result<Out::Tensors> {
        let call = Call { check: self.check, inputs: &inputs, settings: &[], sum_to: None };
        let outputs = Tensors::from_tensors(kernel::apply(&self.formula, &call)?);
        Ok(outputs.expect("there is a tensor for each output"))
    }

    /// The same op under the name that errors and profiles then call it by, in place of `fuse`.
    #[must_use]
    pub fn named(self, name: &'static str) -> Self {
        Self { check: Check(name), ..self }
    }
}

impl<const N: usize, Out> Clone for Fused<N, Out> {
    fn clone(&self) -> Self {
        Self { formula: Arc::clone(&self.formula), ..*self }
    }
}

impl<const N: usize, Out> std::fmt::Display for Fused<N, Out> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        print::print(&self.formula, f)
    }
}

impl<const N: usize, Out> std::fmt::Debug for Fused<N, Out> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        print::print(&self.formula, f)
    }
}

/// One of the crate's own formulas, for a `static`. It is traced when it is first used, and may read numbers
/// that come with each call through [`Expr::setting`].
pub(crate) struct Builtin<const N: usize> {
    closure: fn([Expr; N]) -> Expr,
    formula: OnceLock<Formula>,
}

impl<const N: usize> Builtin<N> {
    pub const fn new(closure: fn([Expr; N]) -> Expr) -> Self {
        Self { closure, formula: OnceLock::new() }
    }

    pub fn apply(&self, check: Check, inputs: [&Tensor; N], settings: &[f64]) -> Result<Tensor> {
        self.run(&Call { check, inputs: &inputs, settings, sum_to: None })
    }

    /// The output summed to `dims`, which broadcast to its shape, and then rounded. The formula has no row
    /// reduction, and uses every input.
    pub fn sum(
        &self,
        check: Check,
        inputs: [&Tensor; N],
        settings: &[f64],
        dims: &[usize],
    ) -> Result<Tensor> {
        self.run(&Call { check, inputs: &inputs, settings, sum_to: Some(dims) })
    }

    fn run(&self, call: &Call) -> Result<Tensor> {
        let formula = self.formula.get_or_init(|| {
            let closure = Box::new(|| vec![(self.closure)(inputs())]);
            traced(call.check, N, closure).expect("the crate's formulas are within the limits")
        });
        Ok(kernel::apply(formula, call)?.remove(0))
    }
}
