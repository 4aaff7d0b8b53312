//! The variables of a `VarMap` in an order that does not change from run to run.

use candle_core::Var;
use candle_nn::VarMap;

use super::lock;

/// The float variables, sorted by name.
pub(crate) fn float_variables(vars: &VarMap) -> Vec<(String, Var)> {
    let all = lock(vars.data()).clone();
    let mut floats: Vec<_> = all.into_iter().filter(|(_, var)| var.dtype().is_float()).collect();
    floats.sort_by(|a, b| a.0.cmp(&b.0));
    floats
}
