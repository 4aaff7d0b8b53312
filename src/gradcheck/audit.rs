//! Finds parameters that a backward pass did not reach.

use std::fmt::{self, Display, Formatter};

use candle_core::Result;
use candle_core::backprop::GradStore;
use candle_nn::VarMap;

use crate::primitives::to_host;

/// Which parameters have a usable gradient. Each list is sorted by name.
#[derive(Clone, Debug)]
#[must_use = "a missing gradient is an audit that did not pass, not an error"]
#[non_exhaustive]
pub struct Audit {
    /// How many parameters there are.
    pub parameters: usize,
    /// Parameters with no gradient: the graph is cut above them, or the loss does not use them.
    pub missing: Vec<String>,
    /// Parameters whose gradient holds NaN or infinity.
    pub non_finite: Vec<String>,
    /// Parameters whose gradient is all zeros. That is no failure: LoRA starts with some.
    pub all_zero: Vec<String>,
}

pub(super) fn is_statistic(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"))
}

/// Looks at the gradient of every parameter in `vars`. Running statistics and integer variables
/// are not parameters.
pub fn audit(vars: &VarMap, grads: &GradStore) -> Result<Audit> {
    let mut audit =
        Audit { parameters: 0, missing: Vec::new(), non_finite: Vec::new(), all_zero: Vec::new() };
    for (name, var) in
        crate::base::float_variables(vars).into_iter().filter(|(name, _)| !is_statistic(name))
    {
        audit.parameters += 1;
        match grads.get(&var).map(to_host).transpose()? {
            None => audit.missing.push(name),
            Some(values) if values.iter().any(|value| !value.is_finite()) => {
                audit.non_finite.push(name)
            }
            Some(values) if values.iter().all(|&value| value == 0.0) => audit.all_zero.push(name),
            Some(_) => {}
        }
    }
    Ok(audit)
}

impl Audit {
    /// Whether every parameter has a finite gradient.
    pub fn passed(&self) -> bool {
        self.missing.is_empty() && self.non_finite.is_empty()
    }
}

impl Display for Audit {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let verdict = if self.passed() { "passed" } else { "FAILED" };
        let usable = self.parameters.saturating_sub(self.missing.len() + self.non_finite.len());
        write!(
            f,
            "audit {verdict}: {usable} of {} parameters have a finite gradient",
            self.parameters
        )?;
        for (label, names) in [
            ("no gradient", &self.missing),
            ("not finite", &self.non_finite),
            ("all zero", &self.all_zero),
        ] {
            names.iter().try_for_each(|name| write!(f, "\n  {label}: {name}"))?;
        }
        Ok(())
    }
}
