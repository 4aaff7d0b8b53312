//! Copies fibers that lie along an inner dimension into strips, and back.

use super::intrinsics::prefetch;
use super::{Input, Stored, Writer, vectorized};

/// How many rows ahead the copies prefetch.
const AHEAD: usize = 4;

/// `width` neighbouring fibers whose elements lie `inner` apart.
pub(super) struct Slab {
    pub len: usize,
    pub inner: usize,
    pub width: usize,
}

impl Slab {
    pub fn gather<T: Stored, U: Stored<Real = T::Real>>(
        &self,
        input: &Input,
        start: usize,
        strips: &mut [T],
    ) {
        let mut input = input.reader::<U>();
        vectorized!(|simd| for at in 0..self.len {
            let row = input.read(start + at * self.inner, self.width);
            let (whole, mut to) = (row.chunks_exact(T::LANES), at * T::LANES);
            let rest = whole.remainder();
            for values in whole {
                prefetch(values.as_ptr().wrapping_add(AHEAD * self.inner));
                T::store(U::load(simd, values), &mut strips[to..]);
                to += self.len * T::LANES;
            }
            if !rest.is_empty() {
                T::store(U::load_prefix(simd, rest), &mut strips[to..]);
            }
        })
    }

    pub fn scatter<T: Stored, U: Stored<Real = T::Real>>(
        &self,
        strips: &[T],
        writer: &mut Writer<'_, U>,
    ) {
        vectorized!(|simd| for at in 0..self.len {
            let room = writer.reserve(self.width);
            for column in (0..self.width).step_by(T::LANES) {
                let vector = T::load(simd, &strips[column * self.len + at * T::LANES..]);
                prefetch(room.wrapping_add(AHEAD * self.inner + column));
                // SAFETY: there is room for `width` values.
                unsafe {
                    match self.width - column {
                        count if count < T::LANES => {
                            U::write_prefix(vector, room.add(column), count)
                        }
                        _ => U::write(vector, room.add(column)),
                    }
                }
            }
            // SAFETY: they have all been written.
            unsafe { writer.commit(self.width) };
        })
    }
}

/// Appends the columns of a matrix of `rows` rows to `writer`.
pub(super) fn transpose<T: Stored>(matrix: &[T], rows: usize, writer: &mut Writer<'_, T>) {
    let (room, columns) = (writer.reserve(matrix.len()), matrix.len() / rows);
    assert_eq!(rows * columns, matrix.len());
    for (row, values) in matrix.chunks_exact(columns).enumerate() {
        for (column, &value) in values.iter().enumerate() {
            // SAFETY: there is room for the whole matrix.
            unsafe { room.add(column * rows + row).write(value) };
        }
    }
    // SAFETY: all of it has been written.
    unsafe { writer.commit(matrix.len()) };
}
