//! Finds out what stands behind a `VarBuilder`.
//!
//! Candle hides a builder's backend, and passes only keys in and tensors or errors out. So ours answer
//! a key that no file has with an error that holds them. That passes through prefixes and renamings.

use std::fmt;
use std::sync::{Arc, Mutex};

use candle_core::{Error, Result, Tensor};
use candle_nn::VarBuilder;

use super::{Weights, lora};
use crate::base::lock;
use crate::layers::initial_values::SOURCE_QUESTION as QUESTION;

#[derive(Clone)]
pub(super) enum Source {
    Weights(Weights),
    Lora(Arc<Mutex<lora::State>>),
}

/// A backend, and what it calls the name that was asked about.
#[derive(Clone)]
struct Answer(Source, String);

impl Source {
    /// The backend of `vb` if it is ours, with the key that `name` has there.
    pub fn of(vb: &VarBuilder, name: &str) -> Option<(Self, String)> {
        let question = format!("{name}{QUESTION}");
        if !vb.contains_tensor(&question) {
            return None;
        }
        let Err(Error::WrappedContext { wrapped, .. }) = vb.get_unchecked(&question) else {
            return None;
        };
        let Answer(source, key) = wrapped.downcast_ref::<Answer>()?.clone();
        Some((source, key))
    }

    /// The weights that it is, or that it adapts.
    pub fn weights(self) -> Option<Weights> {
        match self {
            Self::Weights(weights) => Some(weights),
            Self::Lora(state) => lock(&state).weights.clone(),
        }
    }

    pub fn is_asked_for(key: &str) -> bool {
        key.ends_with(QUESTION)
    }

    /// What `get_unchecked` returns for such a key.
    pub fn answer(self, key: &str) -> Result<Tensor> {
        let answer = Answer(self, key.trim_end_matches(QUESTION).to_owned());
        Err(Error::WrappedContext { wrapped: Box::new(answer), context: String::new() })
    }
}

/// The `Weights` behind `vb`, with the key that `name` has there.
pub(super) fn weights_of(vb: &VarBuilder, name: &str) -> Option<(Weights, String)> {
    match Source::of(vb, name)? {
        (Source::Weights(weights), key) => Some((weights, key)),
        (Source::Lora(_), _) => None,
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the source of {}", self.1)
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Answer {}
