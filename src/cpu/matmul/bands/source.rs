//! An operand in any stored form, read as blocks of f32.

use std::ops::Range;

use crate::base::quantized::byte_count;
use crate::cpu::dequantize::Blocks;
use crate::cpu::matmul::factor::Factor;
use crate::cpu::matmul::matrix::Matrix;
use crate::cpu::matmul::panels::{Lines, Rows};
use crate::cpu::simd::{Half, Stored, Vector, vectorized};

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Floats(Factor<'a, f32>),
    Quantized(Blocks<'a>),
}

/// Some rows and columns of a matrix, which may reach past its edges.
pub(super) type Area = [Range<usize>; 2];

/// Stored rows that need no conversion before they are packed.
pub(super) enum InPlace<'a> {
    F32(Rows<'a, f32>),
    Bf16(Rows<'a, half::bf16>),
}

impl<'a> Source<'a> {
    pub(super) fn shape(self) -> [usize; 2] {
        match self {
            Self::Floats(factor) => factor.shape(),
            Self::Quantized(Blocks { layout, .. }) => {
                let [rows, columns] = layout.shape;
                if layout.is_transposed { [columns, rows] } else { [rows, columns] }
            }
        }
    }

    pub(super) fn is_transposed(self) -> bool {
        match self {
            Self::Floats(factor) => factor.is_transposed(),
            Self::Quantized(blocks) => blocks.layout.is_transposed,
        }
    }

    /// Writes the area to `to` in row-major order, with zeros past the matrix. The area is whole vectors wide.
    /// If the matrix is transposed, the area is whole vectors high too, and `room` is as large as it.
    pub(super) fn read(self, [rows, columns]: Area, to: &mut [f32], room: &mut [f32]) {
        let (height, width) = (rows.len(), columns.len());
        if !self.is_transposed() {
            return self.read_stored([rows, columns], &mut to[..height * width]);
        }
        self.read_stored([columns, rows], &mut room[..height * width]);
        Rows { data: room, count: width, len: height, stride: height }.transpose(to, width)
    }

    /// The stored rows of an area that lies within the transpose of a bf16 matrix.
    pub(super) fn transposed_halves(self, [rows, columns]: Area) -> Option<Rows<'a, half::bf16>> {
        let (area, Self::Floats(Factor::BF16(matrix))) = ([columns, rows], self) else {
            return None;
        };
        (self.is_transposed() && self.clipped(area.clone()) == area)
            .then(|| stored_part(matrix, area))
    }

    /// `None` unless the area lies within a matrix of f32 or bf16 that is not transposed.
    pub(super) fn in_place(self, area: Area) -> Option<InPlace<'a>> {
        match self {
            _ if self.is_transposed() || self.clipped(area.clone()) != area => None,
            Self::Floats(Factor::Wide(matrix)) => Some(InPlace::F32(stored_part(matrix, area))),
            Self::Floats(Factor::BF16(matrix)) => Some(InPlace::Bf16(stored_part(matrix, area))),
            _ => None,
        }
    }

    /// The part of an area of the stored matrix that exists.
    fn clipped(self, [rows, columns]: Area) -> Area {
        let mut shape = self.shape();
        if self.is_transposed() {
            shape.reverse();
        }
        let clip = |range: Range<usize>, len: usize| range.start.min(len)..range.end.min(len);
        [clip(rows, shape[0]), clip(columns, shape[1])]
    }

    fn read_stored(self, area: Area, to: &mut [f32]) {
        let (pitch, [rows, columns]) = (area[1].len(), self.clipped(area));
        let (to, past) = to.split_at_mut(rows.len() * pitch);
        past.fill(0.0);
        if columns.len() < pitch {
            to.fill(0.0);
        }
        match self {
            _ if rows.is_empty() || columns.is_empty() => {}
            Self::Quantized(blocks) => blocks.read(rows, columns, to, pitch),
            Self::Floats(Factor::Wide(matrix)) => {
                widen(stored_part(matrix, [rows, columns]), to, pitch)
            }
            Self::Floats(Factor::BF16(matrix)) => {
                widen(stored_part(matrix, [rows, columns]), to, pitch)
            }
            Self::Floats(Factor::F16(matrix)) => {
                let from = stored_part(matrix, [rows, columns]);
                for (row, to) in to.chunks_mut(pitch).enumerate() {
                    half::f16::widen(from.row(row), &mut to[..from.len]);
                }
            }
        }
    }

    /// The cache lines of an area, to be prefetched in so many steps.
    pub(super) fn lines(self, [rows, columns]: Area, steps: usize) -> Lines {
        let [rows, columns] =
            self.clipped(if self.is_transposed() { [columns, rows] } else { [rows, columns] });
        fn in_bytes<T: Copy>(
            matrix: Matrix<T>,
            columns: Range<usize>,
        ) -> (*const u8, usize, Range<usize>) {
            let (Rows { data, stride, .. }, size) = (matrix.dense_rows(), size_of::<T>());
            (data.as_ptr().cast(), stride * size, columns.start * size..columns.end * size)
        }
        let (first, stride, bytes) = match self {
            _ if columns.is_empty() => return Lines::default(),
            Self::Floats(Factor::Wide(matrix)) => in_bytes(matrix, columns),
            Self::Floats(Factor::BF16(matrix)) => in_bytes(matrix, columns),
            Self::Floats(Factor::F16(matrix)) => in_bytes(matrix, columns),
            Self::Quantized(Blocks { bytes, layout }) => {
                let ends = [columns.start, columns.end.next_multiple_of(layout.kind.block_size())];
                let [start, end] = ends.map(|column| byte_count(layout.kind, column));
                (bytes.as_ptr(), layout.row_bytes(), start..end)
            }
        };
        Lines::new(
            first.wrapping_add(rows.start * stride + bytes.start),
            [rows.len(), bytes.len()],
            stride,
            steps,
        )
    }
}

fn stored_part<T: Copy>(matrix: Matrix<'_, T>, [rows, columns]: Area) -> Rows<'_, T> {
    let Rows { data, stride, .. } = matrix.dense_rows();
    Rows {
        data: &data[rows.start * stride + columns.start..],
        count: rows.len(),
        len: columns.len(),
        stride,
    }
}

fn widen<T: Stored<Real = f32>>(from: Rows<T>, to: &mut [f32], pitch: usize) {
    vectorized!(|simd| for (row, to) in to.chunks_exact_mut(pitch).enumerate() {
        let (whole, rest) = from.row(row).as_chunks::<16>();
        for (from, to) in whole.iter().zip(to.as_chunks_mut::<16>().0) {
            T::load(simd, from).store(to);
        }
        if !rest.is_empty() {
            let last: Vector<_, f32> = T::load_prefix(simd, rest);
            last.store(&mut to[16 * whole.len()..]);
        }
    })
}
