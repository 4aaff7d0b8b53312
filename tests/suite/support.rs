//! Small helpers for tests that name their own inputs.

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Shape, Tensor, Var};
use candle_fused::VarMap;

use crate::table::results::host;
use crate::table::{Values, device, variable};

pub fn tensor(values: &[f64], shape: impl Into<Shape>, dtype: DType) -> Tensor {
    let on_host = Tensor::from_slice(values, shape.into(), &candle_core::Device::Cpu).unwrap();
    on_host.to_dtype(dtype).unwrap().to_device(&device()).unwrap()
}

pub fn filled(value: f64, shape: impl Into<Shape>, dtype: DType) -> Tensor {
    let shape = shape.into();
    tensor(&vec![value; shape.elem_count()], shape, dtype)
}

pub fn random(seed: u64, dims: &[usize], dtype: DType) -> Tensor {
    Values::Between(-1.0, 1.0).tensor(dims, seed, dtype, &device()).unwrap()
}

pub fn tracked(tensor: Tensor) -> Tensor {
    variable(&tensor).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    host(tensor).unwrap()
}

/// The norm of the difference, relative to that of `expected`.
pub fn gap(actual: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(actual.dims(), expected.dims());
    let (actual, expected) = (values(actual), values(expected));
    let squares: f64 = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let gap = (squares / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(gap.is_finite());
    gap
}

/// The gradient of the sum of `output`.
pub fn gradient(output: &Tensor, of: &Tensor) -> Vec<f64> {
    values(output.backward().unwrap().get(of).expect("a gradient"))
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], relative: f64) {
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            approx::relative_eq!(actual, expected, epsilon = 0.0, max_relative = relative),
            "{actual} at {at}, expected {expected}"
        );
    }
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected: &str) {
    let message =
        result.err().unwrap_or_else(|| panic!("no error, expected {expected:?}")).to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

pub fn store<'a>(entries: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = GradStore::default();
    entries.into_iter().for_each(|(var, gradient)| drop(store.insert(var, gradient)));
    store
}

pub fn named(dtype: DType, names: &[(&str, usize)]) -> VarMap {
    let vars = VarMap::new();
    let entries = names.iter().map(|&(name, len)| {
        (name.to_owned(), Var::from_tensor(&random(0, &[len], dtype)).unwrap())
    });
    vars.data().lock().unwrap().extend(entries);
    vars
}

pub fn get(vars: &VarMap, name: &str) -> Var {
    vars.data().lock().unwrap()[name].clone()
}

/// Whether Candle keeps the graphs of gradients here. If not, this runs `test` in a process where it does.
pub fn runs_with_gradient_graphs(test: &str) -> anyhow::Result<bool> {
    const KEEP_GRAPHS: &str = "CANDLE_GRAD_DO_NOT_DETACH";
    if std::env::var_os(KEEP_GRAPHS).is_some() {
        return Ok(true);
    }
    let mut child = test_support::process::this_program()?;
    let output = child.args(["--exact", test]).env(KEEP_GRAPHS, "1").output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    anyhow::ensure!(printed.contains("1 passed"), "{printed}");
    Ok(false)
}
