//! An operand of a product as it is stored, and the parts of it that a job converts.

use half::{bf16, f16};

use super::matrix::Matrix;
use super::pairs::{zip, zip_rows};
use super::panels::Rows;
use crate::cpu::buffer::{Elements, Input, Reader, Scratch};
use crate::cpu::simd::{Half, Real};
use crate::cpu::{fits_cache, pitch_for};

/// How many rows ahead a conversion prefetches.
const AHEAD: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum Factor<'a, A> {
    Wide(Matrix<'a, A>),
    F16(Matrix<'a, f16>),
    BF16(Matrix<'a, bf16>),
}

macro_rules! with_matrix {
    ($factor:expr, |$matrix:ident| $body:expr) => {
        match $factor {
            Factor::Wide($matrix) => $body,
            Factor::F16($matrix) => $body,
            Factor::BF16($matrix) => $body,
        }
    };
}

impl<'a, A: Real> Factor<'a, A> {
    /// `input` as a row-major matrix, or the transpose of that.
    pub fn new(input: &'a Input, shape: [usize; 2], transposes: bool) -> Self {
        Self::in_batch(input, 0, shape, transposes)
    }

    /// The same for one of several matrices that follow each other.
    pub fn in_batch(
        input: &'a Input,
        matrix: usize,
        [rows, columns]: [usize; 2],
        transposes: bool,
    ) -> Self {
        let start = matrix * rows * columns;
        match input.elements() {
            Elements::Same(data) => {
                Self::Wide(Matrix::new(&data[start..], rows, columns).t_if(transposes))
            }
            Elements::F16(data) => {
                Self::F16(Matrix::new(&data[start..], rows, columns).t_if(transposes))
            }
            Elements::BF16(data) => {
                Self::BF16(Matrix::new(&data[start..], rows, columns).t_if(transposes))
            }
            Elements::Absent => unreachable!("a product has both operands"),
        }
    }

    pub(super) fn shape(self) -> [usize; 2] {
        with_matrix!(self, |matrix| matrix.shape)
    }

    pub(super) fn is_transposed(self) -> bool {
        with_matrix!(self, |matrix| matrix.is_transposed())
    }

    /// At most `shape` of the matrix, from `corner` on.
    pub(super) fn part(self, corner: [usize; 2], shape: [usize; 2]) -> Self {
        match self {
            Self::Wide(matrix) => Self::Wide(matrix.part(corner, shape)),
            Self::F16(matrix) => Self::F16(matrix.part(corner, shape)),
            Self::BF16(matrix) => Self::BF16(matrix.part(corner, shape)),
        }
    }

    /// The matrix in the compute type. `room` gets the copy, if one is needed.
    pub(super) fn widened<'r>(self, room: &'r mut Option<Scratch<A>>) -> Matrix<'r, A>
    where
        'a: 'r,
    {
        match self {
            Self::Wide(matrix) => matrix,
            Self::F16(matrix) => widen(matrix, room),
            Self::BF16(matrix) => widen(matrix, room),
        }
    }

    /// The matrix as words: the first half of `axis` is paired with the second.
    pub(super) fn zipped(self, axis: usize, room: &mut Option<Scratch<A>>) -> Matrix<'_, A> {
        if let Self::Wide(matrix) = self
            && fits_cache(matrix.shape[0] * matrix.shape[1])
        {
            return zipped_in_cache(matrix, axis, room);
        }
        let (count, len, stride) = with_matrix!(self, |matrix| {
            let Rows { count, len, stride, .. } = matrix.dense_rows();
            (count, len, stride)
        });
        let elements = match self {
            Self::Wide(matrix) => Elements::Same(matrix.data),
            Self::F16(matrix) => Elements::F16(matrix.data),
            Self::BF16(matrix) => Elements::BF16(matrix.data),
        };
        let [mut low, mut high] = [elements; 2].map(Reader::new);
        let transposes = self.is_transposed();
        if axis == usize::from(!transposes) {
            let half = len.div_ceil(2);
            copy([count, half], transposes, room, |row, words| {
                low.prefetch((row + AHEAD) * stride, len);
                let (low, high) = low.read(row * stride, len).split_at(half);
                zip(low, high, words)
            })
        } else {
            let half = count.div_ceil(2);
            copy([half, len], transposes, room, |row, words| {
                low.prefetch((row + AHEAD) * stride, len);
                high.prefetch((half + row + AHEAD) * stride, len);
                let high =
                    if half + row < count { high.read((half + row) * stride, len) } else { &[] };
                zip(low.read(row * stride, len), high, words)
            })
        }
    }
}

/// Without prefetching, and with one choice of instructions for all rows, which in attention are short.
fn zipped_in_cache<'r, A: Real>(
    matrix: Matrix<A>,
    axis: usize,
    room: &'r mut Option<Scratch<A>>,
) -> Matrix<'r, A> {
    let (all, transposes) = (matrix.dense_rows(), matrix.is_transposed());
    let (lows, highs) = if axis == usize::from(!transposes) {
        let half = all.len.div_ceil(2);
        (Rows { len: half, ..all }, Rows { data: &all.data[half..], len: all.len - half, ..all })
    } else {
        let half = all.count.div_ceil(2);
        let data = all.data.get(half * all.stride..).unwrap_or_default();
        (Rows { count: half, ..all }, Rows { data, count: all.count - half, ..all })
    };
    let pitch = pitch_for::<A>(lows.len);
    let words = room.insert(Scratch::new(lows.count * pitch));
    zip_rows(lows, highs, words, pitch);
    Matrix { data: &words[..], shape: [lows.count, lows.len], strides: [pitch, 1] }.t_if(transposes)
}

fn widen<'r, H: Half, A: Real>(
    matrix: Matrix<H>,
    room: &'r mut Option<Scratch<A>>,
) -> Matrix<'r, A> {
    let rows = matrix.dense_rows();
    copy([rows.count, rows.len], matrix.is_transposed(), room, |row, to| {
        rows.prefetch_row(row + AHEAD);
        H::widen(rows.row(row), &mut to[..rows.len])
    })
}

/// A matrix of `count` dense rows, which `fill` writes one by one.
fn copy<A: Real>(
    [count, len]: [usize; 2],
    transposes: bool,
    room: &mut Option<Scratch<A>>,
    mut fill: impl FnMut(usize, &mut [A]),
) -> Matrix<'_, A> {
    let pitch = pitch_for::<A>(len);
    let data = room.insert(Scratch::new(count * pitch));
    data.chunks_mut(pitch).enumerate().for_each(|(row, to)| fill(row, to));
    Matrix { data: &data[..], shape: [count, len], strides: [pitch, 1] }.t_if(transposes)
}
