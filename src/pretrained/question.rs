//! Asks a `VarBuilder` what stands behind it.
//!
//! Candle hides a builder's backend, and passes only keys in and tensors or errors out. So ours answer
//! a key that no file has with an error that holds them. That passes through prefixes and renamings.

use std::fmt;

use candle_core::{Error, Result, Tensor};
use candle_nn::VarBuilder;

use crate::layers::initial_values::SOURCE_QUESTION as QUESTION;

/// A backend, and what it calls the name that was asked about.
struct Answer<T>(T, String);

/// What the backend of `vb` answers with, if that is a `T`, and the key that `name` has there.
pub(super) fn ask<T: Clone + 'static>(vb: &VarBuilder, name: &str) -> Option<(T, String)> {
    let question = format!("{name}{QUESTION}");
    if !vb.contains_tensor(&question) {
        return None;
    }
    let Err(Error::WrappedContext { wrapped, .. }) = vb.get_unchecked(&question) else {
        return None;
    };
    let Answer(source, key) = wrapped.downcast_ref::<Answer<T>>()?;
    Some((source.clone(), key.clone()))
}

pub(super) fn is_question(key: &str) -> bool {
    key.ends_with(QUESTION)
}

/// What `get_unchecked` returns for such a key.
pub(super) fn answer(source: impl Send + Sync + 'static, key: &str) -> Result<Tensor> {
    let answer = Answer(source, key.trim_end_matches(QUESTION).to_owned());
    Err(Error::WrappedContext { wrapped: Box::new(answer), context: String::new() })
}

impl<T> fmt::Debug for Answer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the source of {}", self.1)
    }
}

impl<T> fmt::Display for Answer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl<T> std::error::Error for Answer<T> {}
