//! A whole product: who multiplies it, how it is cut into jobs, and where it goes.

use std::mem::{MaybeUninit, transmute_copy};

use candle_core::{CpuStorage, DType, Result, Storage, WithDType};

use super::bands::{Banded, Format, Source};
use super::blocks::{self, BLOCK_VECTORS, DEPTH};
use super::factor::Factor;
use super::library::Library;
use super::matrix::Matrix;
use super::pairs::Pairs;
use super::target::{Addend, Target};
use super::tile::{Destination, Grid, TILE_ROWS};
use crate::cpu::buffer::{Scratch, allocate, wide};
use crate::cpu::simd::{Half, Real};
use crate::cpu::{JOB, even_part, pitch_for, pool};

/// Multiply-adds that take about as long as one element of a memory-bound kernel.
pub(crate) const PRODUCTS_PER_ELEMENT: usize = 16;
/// More rows gain little from sharing a copy of the right operand, and let a slow thread hold up
/// the rest.
const MAX_JOB_ROWS: usize = 1024;
/// The same for a job that converts, and has more copies to keep in the caches.
const MAX_CONVERTING_ROWS: usize = 86 * TILE_ROWS;

/// `a · b`, not yet computed.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Product<'a, A> {
    pub a: Factor<'a, A>,
    pub b: Factor<'a, A>,
    /// For f32, what the operands may be rounded to. It is never integers.
    pub format: Format,
}

#[derive(Clone, Copy)]
enum Engine {
    Tiles,
    Pairs(Pairs),
    Library(Library),
}

impl<'a, A: Real> Product<'a, A> {
    pub fn of(a: Matrix<'a, A>, b: Matrix<'a, A>, format: Format) -> Self {
        Self { a: Factor::Wide(a), b: Factor::Wide(b), format }
    }

    /// The product in a new storage of `dtype`, with `bias` added to each row.
    pub fn into_storage(self, dtype: DType, bias: Option<&[A]>) -> Result<Storage> {
        let addend = bias.map_or(Addend::Nothing, Addend::EachRow);
        Ok(Storage::Cpu(match dtype {
            DType::F16 => self.stored(Target::F16, addend)?,
            DType::BF16 => self.stored(Target::BF16, addend)?,
            _ => self.stored(Target::Wide, addend)?,
        }))
    }

    /// Products of one shape, one after another in a new storage of `dtype`.
    pub fn all_into_storage(products: Vec<Self>, dtype: DType) -> Result<Storage> {
        Ok(Storage::Cpu(match dtype {
            DType::F16 => Self::all_stored(products, Target::F16)?,
            DType::BF16 => Self::all_stored(products, Target::BF16)?,
            _ => Self::all_stored(products, Target::Wide)?,
        }))
    }

    fn all_stored<T: WithDType>(
        products: Vec<Self>,
        target: fn(*mut T) -> Target<A>,
    ) -> Result<CpuStorage> {
        let (count, len, work) = (products.len(), products[0].len(), products[0].work());
        let mut values = allocate::<T>(count * len)?;
        let jobs = products.into_iter().zip(values.spare_capacity_mut().chunks_mut(len)).collect();
        // A few large products each take all threads in turn.
        let threads_each = pool::threads_for(usize::MAX, work);
        let shared_work =
            if threads_each > 1 && count < 4 * threads_each { 0 } else { count * work };
        pool::run(shared_work, jobs, &|_, (product, room): (Self, &mut [MaybeUninit<T>])| {
            // SAFETY: the room is exclusive, and of the product's size.
            unsafe { product.multiply(target(room.as_mut_ptr().cast()), Addend::Nothing) }
        });
        // SAFETY: the products have written that many.
        unsafe { values.set_len(count * len) };
        Ok(T::to_cpu_storage_owned(values))
    }

    /// Replaces the contents of `values`.
    pub fn write_to(self, values: &mut Vec<A>) {
        self.fill(values, Target::Wide, Addend::Nothing)
    }

    /// Replaces the first values of `storage`.
    pub fn write_over(self, storage: &mut CpuStorage) {
        let target = match storage {
            CpuStorage::F16(values) => Target::F16(values[..self.len()].as_mut_ptr()),
            CpuStorage::BF16(values) => Target::BF16(values[..self.len()].as_mut_ptr()),
            storage => Target::Wide(wide(storage)[..self.len()].as_mut_ptr()),
        };
        // SAFETY: the slice is exclusive, and of the product's size.
        unsafe { self.multiply(target, Addend::Nothing) }
    }

    /// Adds the product to the first rows of `total`.
    pub fn add_to(self, total: &mut [A]) {
        // SAFETY: the slice is initialised, exclusive and of the product's size.
        unsafe { self.multiply(Target::Wide(total[..self.len()].as_mut_ptr()), Addend::Total) }
    }

    fn len(self) -> usize {
        self.a.shape()[0] * self.b.shape()[1]
    }

    /// As so many elements of a memory-bound kernel.
    fn work(self) -> usize {
        let ([rows, depth], columns) = (self.a.shape(), self.b.shape()[1]);
        (self.len().saturating_mul(depth) / PRODUCTS_PER_ELEMENT).max(rows.max(columns) * depth)
    }

    fn stored<T: WithDType>(
        self,
        target: fn(*mut T) -> Target<A>,
        addend: Addend<A>,
    ) -> Result<CpuStorage> {
        let mut values = allocate(self.len())?;
        self.fill(&mut values, target, addend);
        Ok(T::to_cpu_storage_owned(values))
    }

    fn fill<T>(self, values: &mut Vec<T>, target: fn(*mut T) -> Target<A>, addend: Addend<A>) {
        assert!(!matches!(addend, Addend::Total));
        values.clear();
        values.reserve(self.len());
        // SAFETY: there is room for that many values, and the product writes them all.
        unsafe {
            self.multiply(target(values.as_mut_ptr()), addend);
            values.set_len(self.len());
        }
    }

    /// Whether the product is too thin to repay copying panels. `gemm` reads a row-major `b` in place,
    /// and copies a transposed one as the tiles do.
    fn is_thin(self) -> bool {
        let ([rows, depth], columns) = (self.a.shape(), self.b.shape()[1]);
        rows < if self.b.is_transposed() { 2 } else { 32 } || columns < 32 || depth < 4
    }

    /// Fewer rows or terms would not repay making the words.
    fn repays_rounding(self) -> bool {
        let [rows, depth] = self.a.shape();
        !self.is_thin() && rows >= 32 && depth >= 16
    }

    fn engine(self) -> Engine {
        match self.format {
            _ if self.is_thin() => Engine::Library(Library::Gemm),
            Format::Bf16(pairs) if self.repays_rounding() => Engine::Pairs(pairs),
            _ => Library::for_large_products().map_or(Engine::Tiles, Engine::Library),
        }
    }

    /// # Safety
    /// `target` has room for the whole product, and is initialised if that is the addend.
    unsafe fn multiply(self, target: Target<A>, addend: Addend<A>) {
        let ([rows, depth], [b_depth, columns]) = (self.a.shape(), self.b.shape());
        assert!(depth == b_depth && depth > 0);
        if const { A::IS_SINGLE }
            && matches!(self.format, Format::Amx(..))
            && self.repays_rounding()
        {
            // SAFETY: `A` is f32, and the rest is the caller's promise.
            return unsafe {
                let operands =
                    [self.a, self.b].map(|factor| Source::Floats(transmute_copy(&factor)));
                Banded { format: self.format, operands, update: None, scale: 1.0 }
                    .multiply(transmute_copy(&target), transmute_copy(&addend))
            };
        }
        let (work, engine) = (self.work(), self.engine());
        let is_direct = matches!(
            (self.a, self.b, target, engine),
            (Factor::Wide(_), Factor::Wide(_), Target::Wide(_), Engine::Tiles | Engine::Library(_))
        );
        let most =
            [if is_direct { MAX_JOB_ROWS } else { MAX_CONVERTING_ROWS }, BLOCK_VECTORS * A::LANES];
        let shape @ [height, width] = match engine {
            Engine::Library(_) => {
                let longest = if self.is_thin() { 384 } else { 192 };
                let shape = library_job_shape([rows, columns], work, longest);
                if is_direct {
                    shape
                } else {
                    [0, 1].map(|side| even_part(shape[side], most[side]))
                }
            }
            _ => job_shape::<A>([rows, columns], most, pool::threads_for(usize::MAX, work)),
        };
        let corners = (0..rows)
            .step_by(height)
            .flat_map(|row| (0..columns).step_by(width).map(move |column| [row, column]));
        let target = &target;
        pool::run(work, corners.collect(), &|_, corner| {
            // SAFETY: this part lies within the product, and no other job has any of it.
            unsafe { self.multiply_part(engine, [corner, shape], *target, addend) }
        });
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply), for at most `shape` of the product from `corner` on.
    unsafe fn multiply_part(
        self,
        engine: Engine,
        [[row, column], [height, width]]: [[usize; 2]; 2],
        target: Target<A>,
        addend: Addend<A>,
    ) {
        let [depth, stride] = self.b.shape();
        let (a, b) =
            (self.a.part([row, 0], [height, depth]), self.b.part([0, column], [depth, width]));
        let ([rows, columns], start) = ([a.shape()[0], b.shape()[1]], row * stride + column);
        let sum_into = |to: Grid<A>| {
            let addend = match addend {
                Addend::Nothing => None,
                Addend::EachRow(bias) => {
                    Some(Grid { first: bias[column..][..columns].as_ptr().cast_mut(), stride: 0 })
                }
                Addend::Total => Some(to),
            };
            // SAFETY: `to` is this part of the target or new room for it, and a bias is only read.
            unsafe { engine.multiply(a, b, Destination { to, addend }) }
        };
        // SAFETY: the caller's promise.
        unsafe {
            match target {
                Target::Wide(first) => sum_into(Grid { first: first.add(start), stride }),
                Target::F16(first) => {
                    round_into(Grid { first: first.add(start), stride }, [rows, columns], &sum_into)
                }
                Target::BF16(first) => {
                    round_into(Grid { first: first.add(start), stride }, [rows, columns], &sum_into)
                }
            }
        }
    }
}

/// Has `sum_into` fill a grid of the compute type, and rounds that.
///
/// # Safety
/// `rows` × `columns` of `to` are this call's to write.
unsafe fn round_into<H: Half, A: Real>(
    to: Grid<H>,
    [rows, columns]: [usize; 2],
    sum_into: &dyn Fn(Grid<A>),
) {
    let stride = pitch_for::<A>(columns);
    let mut sums = Scratch::<A>::new(rows * stride);
    sum_into(Grid { first: sums.as_mut_ptr(), stride });
    for (row, sums) in sums.chunks(stride).enumerate() {
        let first = to.at(row, 0).cast::<MaybeUninit<H>>();
        // SAFETY: the caller's promise.
        H::narrow(&sums[..columns], unsafe { std::slice::from_raw_parts_mut(first, columns) });
    }
}

impl Engine {
    /// Writes `a · b` to `destination`. Operands that it cannot read are converted a block at a time.
    ///
    /// # Safety
    /// That much of `destination` is this call's to write, and its addend is initialised.
    unsafe fn multiply<A: Real>(self, a: Factor<A>, b: Factor<A>, mut destination: Destination<A>) {
        let ([rows, depth], columns) = (a.shape(), b.shape()[1]);
        let run = match (self, a, b) {
            (Self::Pairs(_), ..) => 2 * even_part(depth.div_ceil(2), DEPTH),
            (_, Factor::Wide(_), Factor::Wide(_)) => depth,
            _ => even_part(depth, DEPTH),
        };
        for start in (0..depth).step_by(run) {
            let (a, b) = (a.part([0, start], [rows, run]), b.part([start, 0], [run, columns]));
            let [a_room, b_room] = &mut [None, None];
            let (a, b) = match self {
                Self::Pairs(_) => (a.zipped(1, a_room), b.zipped(0, b_room)),
                _ => (a.widened(a_room), b.widened(b_room)),
            };
            // SAFETY: the caller's promise, and the first run writes the addend of the next.
            unsafe {
                match self {
                    Self::Tiles => blocks::multiply(a, b, destination),
                    Self::Pairs(pairs) => blocks::multiply_words(pairs, a, b, destination),
                    Self::Library(library) => library.multiply(a, b, destination),
                }
            }
            destination = destination.continued();
        }
    }
}

/// Cuts a product into jobs of at most `most` rows and columns, as many for each thread. Each job reads its
/// own rows and columns of the operands, and a column, being copied, costs about two rows.
fn job_shape<A: Real>([rows, columns]: [usize; 2], most: [usize; 2], threads: usize) -> [usize; 2] {
    let fewest = [rows.div_ceil(most[0]), columns.div_ceil(most[1])];
    let [down, across] = (1..=threads)
        .filter(|part| threads.is_multiple_of(*part))
        .map(|part| [fewest[0].next_multiple_of(part), fewest[1].next_multiple_of(threads / part)])
        .min_by_key(|[down, across]| across * rows + 2 * down * columns)
        .unwrap_or(fewest);
    [
        rows.div_ceil(down).next_multiple_of(TILE_ROWS),
        columns.div_ceil(across).next_multiple_of(A::LANES),
    ]
}

/// Halves the longer side until it is at most `longest`, or there are jobs enough. A library orders its
/// sums by the shape that it gets, so the number of threads must have no say.
fn library_job_shape(mut shape: [usize; 2], work: usize, longest: usize) -> [usize; 2] {
    for _ in 0..(work / JOB).clamp(1, 32).ilog2() {
        let longer = usize::from(shape[0] <= shape[1]);
        let side = &mut shape[longer];
        if *side > longest {
            *side = side.div_ceil(2).next_multiple_of(16);
        }
    }
    shape
}
