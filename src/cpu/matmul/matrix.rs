//! A view of a matrix in a slice.

use super::panels::Rows;

/// A row-major matrix or the transpose of one, whose elements all lie in `data`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    pub(super) data: &'a [T],
    pub(super) shape: [usize; 2],
    pub(super) strides: [usize; 2],
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// The first `rows` × `columns` values of `data`, in row-major order.
    pub fn new(data: &'a [T], rows: usize, columns: usize) -> Self {
        Self { data: &data[..rows * columns], shape: [rows, columns], strides: [columns, 1] }
    }

    pub fn t(self) -> Self {
        let Self { data, shape: [rows, columns], strides: [down, across] } = self;
        Self { data, shape: [columns, rows], strides: [across, down] }
    }

    pub(super) fn t_if(self, transposes: bool) -> Self {
        if transposes { self.t() } else { self }
    }

    /// At most `shape` of the matrix, from `corner` on.
    #[inline(always)]
    pub(super) fn part(self, [row, column]: [usize; 2], [rows, columns]: [usize; 2]) -> Self {
        Self {
            data: &self.data[row * self.strides[0] + column * self.strides[1]..],
            shape: [rows.min(self.shape[0] - row), columns.min(self.shape[1] - column)],
            ..self
        }
    }

    #[inline(always)]
    pub(super) fn is_transposed(self) -> bool {
        self.strides[1] != 1
    }

    /// The rows of the matrix or of its transpose, whichever are contiguous.
    #[inline(always)]
    pub(super) fn dense_rows(self) -> Rows<'a, T> {
        let Self { data, shape: [count, len], strides: [stride, _] } =
            self.t_if(self.is_transposed());
        Rows { data, count, len, stride }
    }
}
