//! Rows are mixed as they lie. A vector's worth of the results is then transposed, so that mixing the
//! columns works on whole vectors too.

use candle_core::{Result, Storage, Tensor};

use super::mix::Sum;
use super::{Mix, Resample};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{
    Input, JOB, LongSum, Output, Reader, Real, Rows, SHORT_SUM, Scratch, Simd, Vector, map, pool,
    vectorized,
};

impl<A: Real> CpuKernel<A> for Resample {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        let size = self.scales.map(|scale| scale.inputs);
        Ok((mixed::<A>(&self.x, size, &self.mixes()?)?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        let size = self.scales.map(|scale| scale.outputs);
        Ok(vec![Some(mixed::<A>(grad, size, &self.transposed_mixes()?)?)])
    }
}

pub(super) fn working_memory(op: &Resample) -> usize {
    let [rows, columns] = op.scales;
    let tables = 64 * (rows.inputs + rows.outputs + columns.inputs + columns.outputs);
    let threads = pool::threads_for(op.planes() * rows.inputs.max(rows.outputs), usize::MAX);
    // A vector for each column on both sides of each transposition, and a row of totals.
    let sheets = threads.saturating_mul(160 * (columns.inputs + columns.outputs));
    // Rows of a half type are widened several at a time, and at most a plane.
    let plane = (rows.inputs * columns.inputs).max(rows.outputs * columns.outputs);
    let widened =
        if op.x.dtype().size_in_bytes() == 2 { threads.saturating_mul(8 * plane) } else { 0 };
    tables.saturating_add(sheets).saturating_add(widened)
}

/// The planes of `source`, which are `height` × `width`, mixed along both axes.
fn mixed<A: Real>(
    source: &Tensor,
    [height, width]: [usize; 2],
    [rows, columns]: &[Mix; 2],
) -> Result<Storage> {
    let (lines, line_len) =
        (source.elem_count() / (height * width) * rows.outputs(), columns.outputs());
    let (mut target, input) = (Output::new(source.dtype(), lines * line_len)?, Input::new(source)?);
    let terms = |mix: &Mix| mix.sums.iter().map(|sum| sum.count).sum::<usize>();
    let line_work = line_len.max(terms(columns)) + terms(rows).div_ceil(rows.outputs()) * width;
    let per_job = JOB.div_ceil(line_work).next_multiple_of(A::LANES);
    let [pitch, mixed_pitch] = [width, line_len].map(|len| len.next_multiple_of(A::LANES));
    pool::run(
        lines.saturating_mul(line_work),
        target.split::<A>(per_job * line_len),
        &|job, mut writer| {
            let (mut input, mut long, writer) = (input.reader(), LongSum::default(), &mut writer);
            let mut room = Scratch::<A>::new(2 * A::LANES * pitch.max(mixed_pitch));
            let (by_line, by_column) = room.split_at_mut(A::LANES * pitch.max(mixed_pitch));
            let end = lines.min((job + 1) * per_job);
            let (mut plane, mut row) =
                (job * per_job / rows.outputs(), job * per_job % rows.outputs());
            vectorized!(|simd| for first in (job * per_job..end).step_by(A::LANES) {
                let count = A::LANES.min(end - first);
                for line in by_line.chunks_mut(pitch).take(count) {
                    let plane_start = plane * height * width;
                    mix_rows(
                        simd,
                        (&mut input, plane_start, width),
                        (rows, rows.sums[row]),
                        line,
                        &mut long,
                    );
                    (plane, row) =
                        if row + 1 == rows.outputs() { (plane + 1, 0) } else { (plane, row + 1) };
                }
                Rows { data: by_line, count, len: pitch, stride: pitch }
                    .transpose(by_column, A::LANES);
                let sums = &mut *by_line;
                for (&terms, sum) in columns.sums.iter().zip(sums.chunks_exact_mut(A::LANES)) {
                    mix_vectors(simd, by_column, (columns, terms), sum, &mut long);
                }
                let results = &mut *by_column;
                Rows { data: sums, count: line_len, len: A::LANES, stride: A::LANES }
                    .transpose(results, mixed_pitch);
                for line in results.chunks(mixed_pitch).take(count) {
                    let line = &line[..line_len];
                    map!(simd, [writer], |line| [line]);
                }
            })
        },
    );
    Ok(target.finish())
}

/// Writes the weighted sum of some rows of the plane that starts at `start` to `sum`, which is whole
/// vectors long.
#[inline(always)]
fn mix_rows<S: Simd, A: Real>(
    simd: S,
    (input, start, width): (&mut Reader<A>, usize, usize),
    (mix, terms): (&Mix, Sum),
    sum: &mut [A],
    long: &mut LongSum,
) {
    if terms.count == 0 {
        return sum.fill(A::default());
    }
    // Neighbouring rows are read together.
    let (most, mut done) = (if mix.step == 1 { SHORT_SUM } else { 1 }, 0);
    while done < terms.count {
        let count = most.min(terms.count - done);
        let rows = input.read(start + mix.term(terms, done).0 * width, count * width);
        long.make_room(sum, count);
        for column in (0..width).step_by(A::LANES) {
            let sum = &mut sum[column..];
            let mut total =
                if done > 0 { Vector::load_whole(simd, sum) } else { Vector::splat(simd, 0.0) };
            for row in 0..count {
                // Past the end of a row this reads the next, into lanes that nothing uses.
                let values = Vector::load(simd, &rows[row * width + column..]);
                total = values.mul_add(mix.term(terms, done + row).1, total);
            }
            total.store(sum);
        }
        done += count;
    }
    long.finish(sum);
}

/// Writes the weighted sum of some of the `vectors` to `sum`.
#[inline(always)]
fn mix_vectors<S: Simd, A: Real>(
    simd: S,
    vectors: &[A],
    (mix, terms): (&Mix, Sum),
    sum: &mut [A],
    long: &mut LongSum,
) {
    let zero = Vector::splat(simd, 0.0);
    macro_rules! plus {
        ($total:expr, $terms:expr) => {{
            let mut total = $total;
            for term in $terms {
                let (column, weight) = mix.term(terms, term);
                total =
                    Vector::load_whole(simd, &vectors[column * A::LANES..]).mul_add(weight, total);
            }
            total
        }};
    }
    if terms.count <= SHORT_SUM {
        return plus!(zero, 0..terms.count).store(sum);
    }
    zero.store(sum);
    for first in (0..terms.count).step_by(SHORT_SUM) {
        long.make_room(sum, SHORT_SUM);
        plus!(Vector::load_whole(simd, sum), first..terms.count.min(first + SHORT_SUM)).store(sum);
    }
    long.finish(sum);
}
