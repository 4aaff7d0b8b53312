//! Checks gradients against finite differences, after DeZero's `gradient_check`.
//!
//! Float inputs are cast to f64 and moved by ±1e-4, and an element passes if
//! `|numerical - backprop| <= 1e-5 + 1e-4 * |backprop|`. A wrong gradient is a [`Report`] that did
//! not pass; `Err` means that the check could not run.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_fused::gradcheck::gradient_check;
//!
//! let x = Tensor::new(&[[0.5f32, -1.0, 2.0]], &Device::Cpu)?;
//! assert!(gradient_check(candle_fused::ops::softmax_last_dim, &x)?.passed());
//!
//! let stock = gradient_check(candle_nn::ops::softmax_last_dim, &x)?;
//! assert!(!stock.passed() && stock.to_string().contains("graph is cut"));
//! # Ok::<(), candle_core::Error>(())
//! ```

mod audit;
mod compare;
mod probe;
mod report;

use candle_core::{DType, Result, Tensor, Var};
use candle_nn::VarMap;

use crate::base::{Check, is_real, require};
use crate::primitives::to_host;
pub use audit::{Audit, audit};
use compare::Tolerance;
use probe::Probe;
pub use report::{Cause, Element, InputReport, Report};

const CHECK: Check = Check("gradcheck");

/// An element-wise check runs `f` up to four times for each element.
const MAX_ELEMENTWISE: usize = 1 << 16;

/// Checks the gradient of `f` at `x`, under a seeded random upstream gradient.
pub fn gradient_check(f: impl Fn(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Report> {
    check_backward(|xs| f(&xs[0]), std::slice::from_ref(x), None)
}

/// Checks the gradient of each float input of `f`. Integer inputs are passed on as they are.
///
/// Without `y_grad` the upstream gradient is seeded, random and signed. All ones would be a weak
/// test: under it softmax's gradient is zero, and a backward that returns zeros passes.
pub fn check_backward(
    f: impl Fn(&[Tensor]) -> Result<Tensor>,
    xs: &[Tensor],
    y_grad: Option<&Tensor>,
) -> Result<Report> {
    GradCheck::new().run_inputs(f, xs, y_grad)
}

/// The gradient of `sum(f(x))` by central differences, in f64.
pub fn numerical_grad(f: impl Fn(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Tensor> {
    CHECK.float("x", x)?;
    require_elementwise_size("x", x)?;
    let var = variable(x, DType::F64)?;
    let evaluate = || f(&var);
    let probe = Probe::new(&evaluate, |y| Ok(vec![1.0; y.elem_count()]))?;
    let (mut input, step) = (probe.input(&var)?, Tolerance::of(DType::F64).step);
    let slopes = (0..x.elem_count()).map(|index| Ok(input.along(&[(index, 1.0)], step)?.central));
    Tensor::from_vec(slopes.collect::<Result<Vec<f64>>>()?, x.shape(), x.device())
}

/// A gradient check with options.
#[derive(Clone, Debug)]
#[must_use]
pub struct GradCheck {
    eps: Option<f64>,
    rtol: Option<f64>,
    atol: Option<f64>,
    seed: u64,
    fast: bool,
    stock_backward: bool,
    dtype: DType,
}

impl Default for GradCheck {
    fn default() -> Self {
        Self::new()
    }
}

impl GradCheck {
    /// An element-wise check in f64.
    pub fn new() -> Self {
        Self {
            eps: None,
            rtol: None,
            atol: None,
            seed: 0,
            fast: false,
            stock_backward: false,
            dtype: DType::F64,
        }
    }

    /// Sets the step of the finite differences.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// Sets the tolerance relative to the backpropagated gradient.
    pub fn rtol(self, rtol: f64) -> Self {
        Self { rtol: Some(rtol), ..self }
    }

    /// Sets the absolute tolerance.
    pub fn atol(self, atol: f64) -> Self {
        Self { atol: Some(atol), ..self }
    }

    /// Seeds the upstream gradient, and the directions of a fast check.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Compares derivatives along a few random directions, instead of element by element.
    ///
    /// A direction that disagrees is halved until one element is left, and that element decides.
    /// So the tolerance does not grow with size, and a failure still names an element. Inputs of
    /// more than 65,536 elements can only be checked this way.
    pub fn fast(self, fast: bool) -> Self {
        Self { fast, ..self }
    }

    /// Checks the gradients of Candle's `loss.backward()`, instead of those of
    /// [`backward`](crate::backward). They differ where `f` ends in Candle's own ops.
    pub fn stock_backward(self, stock_backward: bool) -> Self {
        Self { stock_backward, ..self }
    }

    /// Checks in this dtype, for an op that has no f64 path. Unless they are set, the step and the
    /// tolerances are widened to suit, and allow for the rounding of the output.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Checks the gradient of each float input of `f`. Integer inputs are passed on as they are.
    pub fn run(&self, f: impl Fn(&[Tensor]) -> Result<Tensor>, xs: &[Tensor]) -> Result<Report> {
        self.run_inputs(f, xs, None)
    }

    /// Checks the gradient of each parameter in `vars`, and leaves every variable as it was.
    ///
    /// Parameters are moved in place, so build the layer in f64, or set [`dtype`](Self::dtype).
    /// Running statistics are not parameters; they are put back before each call of `f`.
    pub fn run_vars(&self, f: impl Fn() -> Result<Tensor>, vars: &VarMap) -> Result<Report> {
        let (statistics, parameters): (Vec<_>, Vec<_>) = crate::base::float_variables(vars)
            .into_iter()
            .partition(|(name, _)| audit::is_statistic(name));
        for (name, var) in &parameters {
            require!(
                CHECK,
                var.dtype() == self.dtype
                    || var.dtype().size_in_bytes() > self.dtype.size_in_bytes(),
                "parameter {name} has dtype {0}, expected {1}: build the layer in {1}, or set `.dtype(DType::{2:?})` and give it {0} input",
                var.dtype().as_str(),
                self.dtype.as_str(),
                var.dtype()
            );
        }
        let statistics = statistics
            .iter()
            .map(|(_, var)| probe::Restore::new(var))
            .collect::<Result<Vec<_>>>()?;
        let evaluate = || {
            statistics.iter().try_for_each(probe::Restore::now)?;
            f()
        };
        self.run_named(&evaluate, &parameters, None)
    }

    fn run_inputs(
        &self,
        f: impl Fn(&[Tensor]) -> Result<Tensor>,
        xs: &[Tensor],
        y_grad: Option<&Tensor>,
    ) -> Result<Report> {
        self.tolerance()?;
        let (mut arguments, mut named) = (xs.to_vec(), Vec::new());
        for (position, x) in arguments.iter_mut().enumerate().filter(|(_, x)| x.dtype().is_float())
        {
            let name = format!("input {position}");
            self.require_size(&name, x)?;
            let var = variable(x, self.dtype)?;
            *x = var.as_tensor().clone();
            named.push((name, var));
        }
        self.run_named(&|| f(&arguments), &named, y_grad)
    }

    fn run_named(
        &self,
        f: &dyn Fn() -> Result<Tensor>,
        inputs: &[(String, Var)],
        y_grad: Option<&Tensor>,
    ) -> Result<Report> {
        let tolerance = self.tolerance()?;
        require!(
            CHECK,
            !inputs.is_empty(),
            "there is no float input or parameter, expected at least one"
        );
        inputs.iter().try_for_each(|(name, var)| self.require_size(name, var))?;
        let mut random = probe::Random::new(self.seed);
        let probe = Probe::new(f, |y| {
            let Some(y_grad) = y_grad else { return random.upstream(y) };
            CHECK.shape("y_grad", y_grad, y.dims())?;
            to_host(&y_grad.detach().to_dtype(y.dtype())?)
        })?;
        let gradients = probe.backprop(self.stock_backward)?;
        let reports = inputs.iter().map(|(name, var)| {
            let backprop =
                gradients.as_ref().and_then(|all| all.get(var)).map(to_host).transpose()?;
            let comparison = compare::Comparison::new(name, probe.input(var)?, backprop, tolerance);
            if self.fast { comparison.directional(&mut random) } else { comparison.elementwise() }
        });
        Ok(Report { inputs: reports.collect::<Result<_>>()? })
    }

    fn require_size(&self, name: &str, x: &Tensor) -> Result<()> {
        CHECK.size(name, x.dims())?;
        if self.fast {
            crate::cpu::allocate::<f64>(x.elem_count()).map(drop)
        } else {
            require_elementwise_size(name, x)
        }
    }

    fn tolerance(&self) -> Result<Tolerance> {
        require!(
            CHECK,
            is_real(self.dtype),
            "dtype is {}, expected f16, bf16, f32 or f64",
            self.dtype.as_str()
        );
        let default = Tolerance::of(self.dtype);
        let tolerance = Tolerance {
            step: self.eps.unwrap_or(default.step),
            relative: self.rtol.unwrap_or(default.relative),
            absolute: self.atol.unwrap_or(default.absolute),
            allows_noise: default.allows_noise && self.atol.is_none(),
        };
        require!(
            CHECK,
            tolerance.step > 0.0 && tolerance.step.is_finite(),
            "eps is {}, expected a finite number above 0",
            tolerance.step
        );
        CHECK.nonnegative("rtol", tolerance.relative)?;
        CHECK.nonnegative("atol", tolerance.absolute)?;
        Ok(tolerance)
    }
}

fn require_elementwise_size(name: &str, x: &Tensor) -> Result<()> {
    require!(
        CHECK,
        x.elem_count() <= MAX_ELEMENTWISE,
        "{name} has {} elements, expected at most {MAX_ELEMENTWISE}; use `GradCheck::new().fast(true)` for large inputs",
        x.elem_count()
    );
    Ok(())
}

/// A variable with a copy of `x`, so that the caller's tensor is never moved.
fn variable(x: &Tensor, dtype: DType) -> Result<Var> {
    if x.elem_count() == 0 {
        return Var::zeros(x.shape(), dtype, x.device());
    }
    Var::from_tensor(&x.detach().to_dtype(dtype)?)
}
