//! The geometry of work along one dimension.

/// A row-major tensor seen as `[outer, len, inner]`. A fiber is the `len` values along the middle.
#[derive(Clone, Copy)]
pub(crate) struct Fibers {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Fibers {
    pub fn along(dims: &[usize], dim: usize) -> Self {
        Self {
            outer: dims[..dim].iter().product(),
            len: dims[dim],
            inner: dims[dim + 1..].iter().product(),
        }
    }

    pub fn rows(outer: usize, len: usize) -> Self {
        Self { outer, len, inner: 1 }
    }

    pub fn count(self) -> usize {
        self.outer * self.inner
    }
}
