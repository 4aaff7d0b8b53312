use candle_core::{CpuStorage, DType, Storage};
use half::{bf16, f16};

use super::amx::{Amx, agrees_with_model};
use super::{Banded, Format, Source, Word};
use crate::cpu::matmul::tests::{TRANSPOSES, by_definition, formats_of_pairs, numbers, view};
use crate::cpu::matmul::{Factor, Matrix};

/// On both sides of a tile, a band, a panel, a chunk, a run and a job.
const SHAPES: [[usize; 3]; 8] = [
    [1, 1, 1],
    [5, 64, 16],
    [16, 200, 1100],
    [24, 128, 32],
    [33, 65, 47],
    [58, 1600, 40],
    [50, 192, 170],
    [1560, 17, 135],
];

/// The model, and the hardware if this CPU has it.
pub(in crate::cpu::matmul) fn every_amx() -> impl Iterator<Item = Amx> {
    [Amx::Model].into_iter().chain(Amx::hardware())
}

fn formats_of_bytes() -> Vec<Format> {
    let tiles = every_amx().map(|amx| Format::Amx(amx, Word::Int8));
    tiles.chain(Format::of_vectors_of_bytes()).collect()
}

fn banded<'a>(format: Format, [a, b]: [Matrix<'a, f32>; 2]) -> Banded<'a> {
    let operands = [a, b].map(|matrix| Source::Floats(Factor::Wide(matrix)));
    Banded { format, operands, update: None, scale: 1.0 }
}

fn values(product: Banded, dtype: DType, bias: Option<&[f32]>) -> Vec<f32> {
    match product.into_storage(dtype, bias).unwrap() {
        Storage::Cpu(CpuStorage::F32(values)) => values,
        Storage::Cpu(CpuStorage::BF16(values)) => values.into_iter().map(f32::from).collect(),
        Storage::Cpu(CpuStorage::F16(values)) => values.into_iter().map(f32::from).collect(),
        _ => panic!("the product has another dtype or device"),
    }
}

/// Between -1 and 1, with all bits in use.
fn noise(len: usize, seed: u64) -> Vec<f32> {
    use rand::{Rng, SeedableRng};
    let mut random = rand::rngs::StdRng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let squares: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn floats_are_exact_in_every_layout_with_a_bias_an_update_and_a_scale() {
    for (case, [rows, depth, columns]) in SHAPES.into_iter().enumerate() {
        let (a, b, rank) =
            (numbers::<f32>(rows * depth, 1), numbers::<f32>(depth * columns, 2), 3 + 5 * case);
        let (narrow, wide, bias) =
            (numbers(rows * rank, 3), numbers(rank * columns, 4), numbers::<f32>(columns, 5));
        let [a_bf16, b_bf16] =
            [&a, &b].map(|all| all.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>());
        let b_f16: Vec<_> = b.iter().map(|&value| f16::from_f32(value)).collect();
        for [left, right] in TRANSPOSES {
            let (a_shape, b_shape) = ([rows, depth], [depth, columns]);
            let main = [view(&a, a_shape, left), view(&b, b_shape, right)];
            let update = [view(&narrow, [rows, rank], left), view(&wide, [rank, columns], right)];
            let [first, second] = [main, update].map(|[a, b]| by_definition(a, b));
            let terms = first.iter().zip(second).zip(bias.iter().cycle());
            let expected: Vec<f32> =
                terms.map(|((main, update), bias)| (main + update + bias) / 2.0).collect();
            let forms = [
                (main.map(Factor::Wide), DType::F32),
                (
                    [view(&a_bf16, a_shape, left), view(&b_bf16, b_shape, right)].map(Factor::BF16),
                    DType::BF16,
                ),
                ([Factor::Wide(main[0]), Factor::F16(view(&b_f16, b_shape, right))], DType::F16),
            ];
            for format in formats_of_pairs().chain([Format::F32]) {
                // The software models are slow, so a large case takes one form there.
                let count = if matches!(format, Format::F32) || rows * depth * columns < 1 << 21 {
                    3
                } else {
                    1
                };
                for (operands, dtype) in
                    forms.into_iter().cycle().skip(case + usize::from(left)).take(count)
                {
                    let update = Some(banded(format, update).operands);
                    let product = Banded {
                        format,
                        operands: operands.map(Source::Floats),
                        update,
                        scale: 0.5,
                    };
                    let round = |&value: &f32| match dtype {
                        DType::BF16 => bf16::from_f32(value).into(),
                        DType::F16 => f16::from_f32(value).into(),
                        _ => value,
                    };
                    let actual = values(product, dtype, Some(&bias));
                    assert!(
                        actual.into_iter().eq(expected.iter().map(round)),
                        "{rows} x {depth} x {columns}, {left}, {right}, {dtype:?}"
                    );
                }
            }
        }
    }
}

/// The product after each row of `a` and each column of `b` has been rotated and rounded, a run at a time.
fn in_integers(a: Matrix<f32>, b: Matrix<f32>) -> Vec<f32> {
    let ([rows, depth], columns) = (a.shape, b.shape[1]);
    let run = crate::cpu::even_part(depth, Word::Int8.longest_run()).next_multiple_of(64);
    let rounded = |matrix: Matrix<f32>, row: usize| {
        let term = |at: usize| {
            if at < depth { matrix.part([row, at], [1, 1]).data[0].into() } else { 0f64 }
        };
        let sign = |a: usize, b: usize| {
            if (a & b & 63).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
        };
        let rotate =
            |at: usize| (at / 64 * 64..).take(64).map(|other| sign(at, other) * term(other)).sum();
        let mut values: Vec<f64> = (0..depth.next_multiple_of(64)).map(rotate).collect();
        for values in values.chunks_mut(run) {
            let unit = values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
            values.iter_mut().for_each(|value| *value = (*value / unit).round() * unit);
        }
        values
    };
    let columns: Vec<_> = (0..columns).map(|column| rounded(b.t(), column)).collect();
    let dot =
        |a: &[f64], b: &[f64]| (a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>() / 64.0) as f32;
    let row_of_product = |row: Vec<f64>| columns.iter().map(move |column| dot(&row, column));
    (0..rows).map(|row| rounded(a, row)).flat_map(row_of_product).collect()
}

#[test]
fn all_instructions_for_integers_give_the_same_bits_which_are_those_of_the_definition() {
    for [rows, depth, columns] in &SHAPES[1..7] {
        let (a, b) = (noise(rows * depth, 1), noise(depth * columns, 2));
        for [left, right] in TRANSPOSES {
            let operands @ [a, b] =
                [view(&a, [*rows, *depth], left), view(&b, [*depth, *columns], right)];
            let results = formats_of_bytes()
                .into_iter()
                .map(|format| values(banded(format, operands), DType::F32, None));
            let results: Vec<_> = results.collect();
            // A few values lie so close to a half that f32 rounds them the other way. The rounding itself makes 1e-2.
            let error = relative_error(&results[0], &in_integers(a, b));
            assert!(error < 3e-4, "{rows} x {depth} x {columns}: {error}");
            assert!(results.iter().all(|result| *result == results[0]));
        }
    }
}

/// Without the rotation, one feature of 100 would leave the others a single step, and an error of 40% in their part.
#[test]
fn the_rotation_keeps_small_terms_beside_an_outlier() {
    let (mut a, mut b) = (noise(32 * 512, 1), noise(512 * 32, 2));
    a.iter_mut().step_by(512).for_each(|value| *value = 100.0);
    b[..32].fill(0.0);
    let operands @ [a, b] = [Matrix::new(&a, 32, 512), Matrix::new(&b, 512, 32)];
    for format in formats_of_bytes() {
        let error = relative_error(
            &values(banded(format, operands), DType::F32, None),
            &by_definition(a, b),
        );
        assert!(error < 0.1, "{error}");
    }
}

#[test]
fn integers_keep_zeros_and_extreme_sizes_and_pass_on_what_is_not_finite() {
    let (rows, depth, columns) = (32, 130, 32);
    let (mut a, mut b) = (noise(rows * depth, 1), noise(depth * columns, 2));
    for (row, factor) in a.chunks_mut(depth).zip([0.0, 1e-30, 1e30]) {
        row.iter_mut().for_each(|value| *value *= factor);
    }
    (a[3 * depth + 70], a[4 * depth + 129], b[5 * columns + 31]) =
        (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    let operands @ [a, b] = [Matrix::new(&a, rows, depth), Matrix::new(&b, depth, columns)];
    let expected = by_definition(a, b);
    for format in formats_of_bytes() {
        let actual = values(banded(format, operands), DType::F32, None);
        assert!(actual.iter().zip(&expected).all(|(a, b)| a.is_finite() == b.is_finite()));
        assert_eq!(actual[..31], [0.0; 31]);
        for (row, factor) in [(1, 1e30), (2, 1e-30)] {
            let [actual, expected] = [&actual, &expected].map(|all| {
                all[row * columns..][..31].iter().map(|sum| sum * factor).collect::<Vec<_>>()
            });
            assert!(relative_error(&actual, &expected) < 0.02);
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let (a, b) = (noise(130 * 300, 1), noise(300 * 200, 2));
    let operands = [Matrix::new(&a, 130, 300), Matrix::new(&b, 200, 300).t()];
    for word in [Word::F32, Word::Bf16, Word::Int8] {
        let results = [1, 2, 7].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| values(banded(Format::fastest(word), operands), DType::F32, None))
        });
        assert!(results[0] == results[1] && results[0] == results[2], "{word:?}");
    }
}

#[test]
fn amx_is_trusted_only_if_it_gives_the_results_of_its_model() {
    assert!(agrees_with_model(|word, band, panel| Amx::Model.multiply(word, band, panel)));
    for faulty in [Word::Bf16, Word::Int8] {
        assert!(!agrees_with_model(|word, band, panel| {
            Amx::Model.multiply(word, &band[usize::from(word == faulty)..], panel)
        }));
    }
    assert_eq!(Amx::trusted().is_some(), Amx::hardware().is_some());
}
