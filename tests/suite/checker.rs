//! The gradient checker must reject each planted fault, and name its cause.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::{CpuStorage, CustomOp1, Device, Layout, Module, ModuleT, Shape, Storage, Tensor};
use candle_fused::gradcheck::{
    Cause, GradCheck, Report, audit, check_backward, gradient_check, numerical_grad,
};
use candle_fused::{VarBuilder, VarMap, Window, ops};

use crate::support::{assert_close, assert_error, values};
use crate::table::{Values, device};

type Forward = fn(&Tensor) -> candle_core::Result<Tensor>;
/// From the input and the upstream gradient.
type Backward = fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>;

struct Planted(Tensor, Option<Backward>);

impl CustomOp1 for Planted {
    fn name(&self) -> &'static str {
        "planted"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        let Storage::Cpu(output) = &*self.0.storage_and_layout().0 else { unreachable!() };
        Ok((output.clone(), self.0.shape().clone()))
    }

    fn bwd(&self, x: &Tensor, _: &Tensor, grad: &Tensor) -> candle_core::Result<Option<Tensor>> {
        self.1.map(|backward| backward(&x.detach(), grad)).transpose()
    }
}

fn planted(
    forward: Forward,
    backward: Option<Backward>,
) -> impl Fn(&Tensor) -> candle_core::Result<Tensor> {
    move |x| x.apply_op1(Planted(forward(&x.detach())?, backward))
}

fn input(dims: &[usize]) -> Tensor {
    Values::Between(-1.0, 1.0).tensor(dims, 0, F32, &Device::Cpu).unwrap()
}

fn fast(f: impl Fn(&Tensor) -> candle_core::Result<Tensor>, x: &Tensor) -> Report {
    GradCheck::new().fast(true).run(|xs| f(&xs[0]), std::slice::from_ref(x)).unwrap()
}

/// The cause that both kinds of check give.
fn cause(f: impl Fn(&Tensor) -> candle_core::Result<Tensor>) -> Option<Cause> {
    let reports = [gradient_check(&f, &input(&[5, 5])).unwrap(), fast(&f, &input(&[5, 5]))];
    assert!(reports.iter().all(|report| report.passed() == report.inputs[0].cause.is_none()));
    let [elementwise, directional] = reports.map(|report| report.inputs[0].cause);
    assert_eq!(
        elementwise.map(|cause| std::mem::discriminant(&cause)),
        directional.map(|cause| std::mem::discriminant(&cause))
    );
    elementwise
}

#[test]
fn each_planted_fault_is_rejected() {
    let sine = |backward: Backward| cause(planted(Tensor::sin, Some(backward)));
    assert_eq!(sine(|x, dy| x.cos()? * dy), None);
    assert!(
        matches!(sine(|x, dy| (x.cos()? * dy)? * 1.005), Some(Cause::Factor(factor)) if (factor - 1.005).abs() < 1e-6)
    );
    assert_eq!(sine(|x, dy| (x.cos()? * dy)?.neg()), Some(Cause::Sign));
    assert_eq!(sine(|x, dy| (x.cos()? * dy)?.t()), Some(Cause::Unknown));
    assert_eq!(sine(|x, _| x.cos()), Some(Cause::Unknown));
    assert_eq!(sine(|x, _| x * f64::NAN), Some(Cause::NotFinite));
    assert_eq!(
        cause(planted(ops::softmax_last_dim, Some(|x, _| x.zeros_like()))),
        Some(Cause::AllZero)
    );
}

#[test]
fn each_kind_of_cut_is_rejected() {
    assert_eq!(cause(planted(Tensor::sin, None)), Some(Cause::GraphCut));
    assert_eq!(cause(|x| planted(Tensor::sin, None)(&x.exp()?)), Some(Cause::GraphCut));
    assert_eq!(cause(|x| x.detach().sin()), Some(Cause::GraphCut));
    assert_eq!(cause(candle_nn::ops::softmax_last_dim), Some(Cause::GraphCut));
}

#[test]
fn a_fast_check_finds_one_bad_row_in_a_thousand() {
    let backward: Backward = |x, dy| {
        let rows = Tensor::from_iter(
            (0..1000).map(|row| if row == 637 { 1.05 } else { 1.0 }),
            x.device(),
        )?;
        (x.cos()? * dy)?.broadcast_mul(&rows.unsqueeze(1)?)
    };
    let x = input(&[1000, 100]);
    assert!(fast(Tensor::sin, &x).passed());
    let (plain, mean) = (
        fast(planted(Tensor::sin, Some(backward)), &x),
        fast(|x| planted(Tensor::sin, Some(backward))(x)?.mean_all(), &x),
    );
    for report in [plain, mean] {
        assert!(!report.passed());
        assert_eq!(report.inputs[0].worst.as_ref().unwrap().index[0], 637);
    }
}

#[test]
fn a_failure_shows_both_gradients_and_the_worst_element() -> Result<()> {
    let text = gradient_check(
        planted(Tensor::sin, Some(|x, dy| (x.cos()? * dy)? * 2.0)),
        &input(&[3, 4]),
    )?
    .to_string();
    for part in [
        "FAILED",
        "numerical shape [3, 4]:",
        "backprop  shape [3, 4]:",
        " ...",
        "worst element [",
        "2.0000 times",
    ] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}

#[test]
fn a_given_upstream_gradient_is_used_and_an_ignored_input_passes() -> Result<()> {
    let (blind, xs) = (planted(Tensor::sin, Some(|x, _| x.cos())), [input(&[4]), input(&[2])]);
    assert!(check_backward(|xs| blind(&xs[0]), &xs, Some(&xs[0].ones_like()?))?.passed());
    assert!(!check_backward(|xs| blind(&xs[0]), &xs, None)?.passed());
    assert_error(
        check_backward(|xs| blind(&xs[0]), &xs, Some(&xs[1])),
        "y_grad has shape [2], expected [4]",
    );
    assert_close(
        &values(&numerical_grad(Tensor::sin, &xs[0])?),
        &values(&xs[0].to_dtype(F64)?.cos()?),
        1e-8,
    );
    Ok(())
}

#[test]
fn kinks_are_counted_and_prove_nothing() -> Result<()> {
    let pool = |values: &[f64]| {
        gradient_check(
            |x| ops::max_pool2d(x, Window::new((1, 2), 2)),
            &Tensor::from_slice(values, (1, 1, 1, 4), &Device::Cpu)?,
        )
    };
    let (some, all) = (pool(&[1.0, 1.0, 0.0, 2.0])?, pool(&[1.0; 4])?);
    assert!(some.passed() && some.kinks() == 2 && some.to_string().contains("2 at a kink"));
    assert!(!all.passed() && all.to_string().contains("every element is a kink"));
    Ok(())
}

#[test]
fn narrow_dtypes_tell_right_from_wrong() -> Result<()> {
    for dtype in [F32, F16, BF16] {
        let passes = |backward| {
            GradCheck::new()
                .dtype(dtype)
                .run(|xs| planted(Tensor::sin, Some(backward))(&xs[0]), &[input(&[20])])
                .map(|report| report.passed())
        };
        assert!(passes(|x, dy| x.cos()? * dy)? && !passes(|x, dy| (x.cos()? * dy)? * 1.5)?);
    }
    Ok(())
}

#[test]
fn a_check_that_cannot_run_is_an_error() {
    let run = |check: GradCheck| check.run(|xs| xs[0].sin(), &[input(&[2])]);
    assert_error(run(GradCheck::new().eps(0.0)), "eps is 0");
    assert_error(run(GradCheck::new().rtol(-1.0)), "rtol is -1");
    assert_error(GradCheck::new().run(|_| Ok(input(&[2])), &[]), "no float input");
    assert_error(gradient_check(|x| ops::dropout(x, 0.5), &input(&[64])), "turn dropout off");
}

#[test]
fn run_vars_leaves_every_variable_as_it_was() -> Result<()> {
    for dtype in [F64, F32] {
        let vars = VarMap::new();
        let norm =
            candle_fused::batch_norm(3, 1e-5, VarBuilder::from_varmap(&vars, dtype, &device()))?;
        let (x, state) = (crate::support::random(0, &[4, 3], F64), || {
            vars.all_vars().iter().map(|var| values(var)).collect::<Vec<_>>()
        });
        let (before, report) =
            (state(), GradCheck::new().run_vars(|| norm.forward_t(&x, true), &vars));
        match dtype {
            F64 => assert!(report.is_ok_and(|report| report.passed() && report.inputs.len() == 2)),
            _ => assert_error(report, "build the layer in f64"),
        }
        assert_eq!(state(), before);
    }
    Ok(())
}

#[test]
fn an_audit_names_missing_spoiled_and_zero_gradients() -> Result<()> {
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, F32, &Device::Cpu);
    let layer = |name| candle_fused::linear_no_bias(2, 2, vb.pp(name))?.forward(&input(&[3, 2]));
    let norm = candle_fused::batch_norm(2, 1e-5, vb.pp("norm"))?;
    let healthy = (norm.forward_t(&layer("fine")?, true)?.exp()?
        + (layer("idle")? * input(&[3, 2]).zeros_like()?)?)?;
    let report = audit(&vars, &healthy.backward()?)?;
    assert!(
        report.passed() && report.parameters == 4 && report.all_zero == ["idle.weight"],
        "{report}"
    );
    let loss = ((healthy + candle_nn::ops::softmax_last_dim(&layer("cut")?)?)?
        + (layer("spoiled")? * f64::INFINITY)?)?;
    let report = audit(&vars, &loss.backward()?)?;
    assert!(
        !report.passed()
            && report.missing == ["cut.weight"]
            && report.non_finite == ["spoiled.weight"],
        "{report}"
    );
    Ok(())
}
