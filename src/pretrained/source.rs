//! Which of the crate's backends stands behind a `VarBuilder`.

use std::sync::{Arc, Mutex};

use candle_nn::VarBuilder;

use super::question::ask;
use super::{Weights, lora};
use crate::base::lock;

pub(super) enum Source {
    Weights(Weights),
    Lora(Arc<Mutex<lora::State>>),
}

impl Source {
    /// The backend of `vb` if it is ours, with the key that `name` has there.
    pub fn of(vb: &VarBuilder, name: &str) -> Option<(Self, String)> {
        let weights = ask(vb, name).map(|(weights, key)| (Self::Weights(weights), key));
        weights.or_else(|| ask(vb, name).map(|(state, key)| (Self::Lora(state), key)))
    }

    /// The weights that it is, or that it adapts.
    pub fn weights(self) -> Option<Weights> {
        match self {
            Self::Weights(weights) => Some(weights),
            Self::Lora(state) => lock(&state).weights.clone(),
        }
    }
}
