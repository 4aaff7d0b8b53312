//! Stands in for the dot products on a target that has none.

use std::convert::Infallible;

use fearless_simd::{Fallback, Simd};

use super::vector::{Real, Vector};

/// No value of it exists.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Instructions(Infallible);

impl Bf16Instructions {
    pub fn new() -> Option<Self> {
        None
    }

    pub fn if_fast() -> Option<Self> {
        Self::new()
    }

    pub fn vectorize(self, _: impl FnOnce(Fallback)) {
        match self.0 {}
    }

    pub fn add_pairs<S: Simd, A: Real>(
        self,
        _: Vector<S, A>,
        _: [Vector<S, A>; 2],
    ) -> Vector<S, A> {
        match self.0 {}
    }
}
