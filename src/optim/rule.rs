//! What tells one optimizer from another.

use candle_core::Result;

use crate::primitives::step::Formula;

/// The hyperparameters of an optimizer, and its update. Users cannot name this trait.
pub trait Rule: Clone + Default {
    /// What `Optimizer::new` takes.
    type Config;
    /// For errors.
    const NAME: &str;
    const LOAD: &str;
    /// In a state file: its format, and the keys of the moments.
    const FORMAT: &str;
    const MOMENTS: &[&str];
    /// Whether a variable can have been stepped without them.
    const MAY_LACK_MOMENTS: bool = false;

    fn from_config(config: Self::Config) -> Self;

    fn lr(&self) -> f64;

    fn with_lr(&self, lr: f64) -> Self;

    /// The hyperparameters, under their keys in a state file.
    fn numbers(&self) -> Vec<(&'static str, f64)>;

    fn from_numbers(number: &dyn Fn(&str) -> f64) -> Self;

    fn check(&self, caller: &'static str) -> Result<()>;

    /// The update of a variable at its `step`, which counts from 1.
    fn formula(&self, step: u64) -> Formula;
}
